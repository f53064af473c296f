"""What `report()` says of the `Compose` objects that a hand-written dataset holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ..._tree.identify import Note
from ..._tree.search import objects_in
from ..._util.messages import name_callable
from ..identify import COMPOSE, class_key, contents, flatten
from ..table import spec_of, why_no_kernel

COMPILED = "compiled per sample"
_GATE = "torchvision.RandomApply"


def step_notes(dataset: Any) -> list[Note]:
    """Return a note on each step of each unaltered `Compose` that the dataset can call."""
    composes = _composes_in(dataset) if "torchvision.transforms" in sys.modules else ()
    steps = (step for compose in composes for step in _ungated(compose))
    return list(dict.fromkeys(Note(name_callable(step), _how(step)) for step in steps))


def _ungated(transform: Any) -> Iterator[Any]:
    """Yield a transform's steps, with those inside a `RandomApply` in its place."""
    for step in flatten(transform):
        inner = vars(step).get("transforms") if class_key(type(step)) == _GATE else None
        if isinstance(inner, list | tuple):
            yield from (each for part in inner for each in _ungated(part))
        else:
            yield step


def _how(step: Any) -> str:
    spec = spec_of(step)
    if spec.exact or spec.converts:
        return COMPILED
    reason = why_no_kernel(step)
    return "as written" if reason is None else f"as written: {reason}"


def _composes_in(dataset: Any) -> Iterator[Any]:
    def unknown_steps(value: Any) -> list[Any] | None:
        return [s for s in flatten(value) if not spec_of(s).dense] if _is_compose(value) else None

    return filter(_is_compose, objects_in(dataset, unknown_steps))


def _is_compose(value: Any) -> bool:
    return class_key(type(value)) == COMPOSE and contents(value) is not None
