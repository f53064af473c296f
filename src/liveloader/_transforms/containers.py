"""Opening `Compose` and its like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._tree.identify import Unrecognised
from .identify import library_name
from .registry import equivalent_step

COMPOSE = "torchvision.Compose"
_SEQUENTIAL = "torch.nn.modules.container.Sequential"


def flatten(transform: Any, *, translated: bool = False) -> list[Any]:
    """The steps of a transform, with stock containers opened, and perhaps registered ones too."""
    if transform is None:
        return []
    inner = contents(transform := equivalent_step(transform) if translated else transform)
    if inner is None:
        return [transform]
    return [step for part in inner for step in flatten(part, translated=translated)]


def contents(transform: Any) -> Sequence[Any] | None:
    """What a stock container holds, or None for anything else."""
    try:
        name = library_name(transform)
    except Unrecognised:
        return None
    if name == _SEQUENTIAL:
        return list(transform)
    steps = transform.transforms if name == COMPOSE else None
    return steps if isinstance(steps, list | tuple) and all(map(callable, steps)) else None
