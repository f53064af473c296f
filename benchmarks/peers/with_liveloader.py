"""The dataset and the arguments that torch's loader gets."""

from __future__ import annotations

from typing import Any

from liveloader import DataLoader

from ..harness import epoch_of
from .with_torch import by_sample
from .work import Loader, Ways, Work


def _warm(*arguments: Any, **options: Any) -> Loader:
    loader = DataLoader(*arguments, **options)
    for _ in range(2):  # some kernels are loaded only at the second epoch
        epoch_of(loader)()
    return loader


def usual(work: Work) -> Ways:
    return by_sample(work, work.dataset, _warm)


def cached(work: Work) -> Ways:
    return by_sample(work, work.dataset, _warm, cache="8GB")
