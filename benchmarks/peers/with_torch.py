"""torch's loader, on a user's usual code and on batches made by hand."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..harness import WORKERS, TorchLoader
from .work import Loader, Shuffled, Ways, Work


def by_workers(work: Work, dataset: Any, kind: type = TorchLoader, **arguments: Any) -> Ways:
    # Decoding photos always gains from a second core.
    counts = [WORKERS] if work.name == "photos" else [0, WORKERS]
    return {
        f"{count} workers": partial(
            kind, dataset, num_workers=count, persistent_workers=count > 0, **arguments
        )
        for count in counts
    }


def by_sample(work: Work, dataset: Any, kind: type = TorchLoader, **arguments: Any) -> Ways:
    return by_workers(work, dataset, kind, batch_size=work.batch_size, shuffle=True, **arguments)


def by_batch(work: Work, dataset: Any, kind: type[Loader] = TorchLoader) -> Ways:
    return by_workers(work, dataset, kind, batch_size=None, sampler=Shuffled(work))


def usual(work: Work) -> Ways:
    return by_sample(work, work.dataset)


def batched(work: Work) -> Ways:
    return by_batch(work, work.by_hand())
