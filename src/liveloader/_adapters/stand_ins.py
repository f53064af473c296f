"""Standing in for the stock `Compose` objects that a hand-written dataset calls.

While a batch is made, such an object's class is a subclass whose call runs a `Chain`. Its
attributes are never touched, so the dataset may read and change its steps as it likes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from .._messages import name_callable
from .chain import Chain
from .containers import COMPOSES, contents, flatten
from .exact import exact_step
from .pixel_rules import why_unfused
from .search import objects_in
from .stock import Note
from .transforms import why_unknown

_MAX_REBUILDS = 4

_active: dict[int, _StandIn] = {}


class StandIns:
    """The stand-ins for a dataset. They are in place inside a `with` block."""

    def __init__(self, dataset: Any) -> None:
        loaded = "torchvision.transforms" in sys.modules
        found = map(_StandIn, _composes_in(dataset) if loaded else ())
        self._stand_ins = [stand_in for stand_in in found if any(stand_in.chain.compilable())]

    def __bool__(self) -> bool:
        return bool(self._stand_ins)

    def load_kernels(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.chain.load_kernels()

    def notes(self) -> list[Note]:
        return list(dict.fromkeys(note for s in self._stand_ins for note in s.notes()))

    def __enter__(self) -> None:
        for stand_in in self._stand_ins:
            if _active.setdefault(id(stand_in.compose), stand_in) is stand_in:
                object.__setattr__(stand_in.compose, "__class__", _standing_in(stand_in.stock))

    def __exit__(self, *exception: object) -> None:
        for stand_in in self._stand_ins:
            if _active.get(id(stand_in.compose)) is stand_in:
                object.__setattr__(stand_in.compose, "__class__", stand_in.stock)
                del _active[id(stand_in.compose)]


class _StandIn:
    def __init__(self, compose: Any) -> None:
        self.compose = compose
        self.stock: type = _stock_class(compose)
        self._rebuilds = 0
        self._build()

    def _build(self) -> None:
        self._watched = [vars(part) for part in _known_parts(self.compose)]
        self._as_built = [_frozen(attributes) for attributes in self._watched]
        self._steps = flatten(self.compose)
        self.chain = Chain(self._steps)

    def is_current(self) -> bool:
        """Follow changes to the steps. False if they change too often for that to pay."""
        try:
            if self._watched == self._as_built:
                return True
        except (ValueError, RuntimeError):  # an array was replaced, and has no single truth value
            pass
        self._rebuilds += 1
        if self._rebuilds > _MAX_REBUILDS or contents(self.compose) is None:
            return False
        self._build()
        return True

    def notes(self) -> Iterator[Note]:
        for step, compilable in zip(self._steps, self.chain.compilable(), strict=True):
            inexact = why_unknown(step) and "its kernel would not be quicker, or not exact"
            reason = why_unfused(step) or inexact or "it has no known step next to it"
            how = "compiled per sample" if compilable else f"as written: {reason}"
            yield Note(name_callable(step), how)


@functools.cache
def _standing_in(stock: Any) -> type:
    def call(compose: Any, *inputs: Any, **options: Any) -> Any:
        stand_in = _active.get(id(compose))
        if stand_in is not None and len(inputs) == 1 and not options and stand_in.is_current():
            return stand_in.chain(inputs[0])
        return stock.__call__(compose, *inputs, **options)

    def reduce(compose: Any, protocol: int) -> Any:
        return object.__new__, (stock,), dict(vars(compose))

    members = {"__module__": stock.__module__, "__call__": call, "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), {**members, "_liveloader_stock": stock})


def _stock_class(compose: Any) -> type:
    return vars(type(compose)).get("_liveloader_stock", type(compose))  # type: ignore[no-any-return]


def _known_parts(transform: Any) -> Iterator[Any]:
    inner = contents(transform)
    if inner is not None or why_unknown(transform) is None or exact_step(transform):
        yield transform
    is_gate = inner is None and exact_step(transform)
    for part in getattr(transform, "transforms", ()) if is_gate else inner or ():
        yield from _known_parts(part)


def _frozen(value: Any) -> Any:
    """A copy of the lists and dicts in `value`, so that a change inside one shows."""
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return [_frozen(item) for item in value] if isinstance(value, list) else value


def _composes_in(dataset: Any) -> Iterator[Any]:
    """The outermost stock `Compose` objects that `dataset` can call."""

    def unknown_steps(value: Any) -> list[Any] | None:
        return (
            [step for step in flatten(value) if why_unknown(step)] if _is_compose(value) else None
        )

    return filter(_is_compose, objects_in(dataset, unknown_steps))


def _is_compose(value: Any) -> bool:
    kind = _stock_class(value)
    return f"{kind.__module__}.{kind.__name__}" in COMPOSES and contents(value) is not None
