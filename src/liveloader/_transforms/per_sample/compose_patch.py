"""Standing in for the stock `Compose` objects that a hand-written dataset calls.

While a batch is made, such an object's class is a subclass whose call runs a `Chain`. Its
attributes are never touched, so the dataset may read and change its steps as it likes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from ..._tree.identify import Note
from ..._tree.search import objects_in
from ..._util.messages import name_callable
from ..containers import COMPOSES, contents, flatten
from ..frontends.dense_rules import why_unknown
from ..frontends.ragged_rules import why_unfused
from .chain import Chain
from .exact import exact_step

_MAX_REBUILDS = 4

_active: dict[int, _PatchedCompose] = {}


class ComposePatches:
    """The stand-ins for a dataset. They are in place inside a `with` block."""

    def __init__(self, dataset: Any) -> None:
        loaded = "torchvision.transforms" in sys.modules
        found = map(_PatchedCompose, _composes_in(dataset) if loaded else ())
        self._compose_patches = [
            compose_patch for compose_patch in found if any(compose_patch.chain.compilable())
        ]

    def __bool__(self) -> bool:
        return bool(self._compose_patches)

    def load_kernels(self) -> None:
        for compose_patch in self._compose_patches:
            compose_patch.chain.load_kernels()

    def notes(self) -> list[Note]:
        return list(dict.fromkeys(note for s in self._compose_patches for note in s.notes()))

    def __enter__(self) -> None:
        for compose_patch in self._compose_patches:
            if _active.setdefault(id(compose_patch.compose), compose_patch) is compose_patch:
                object.__setattr__(
                    compose_patch.compose, "__class__", _standing_in(compose_patch.stock)
                )

    def __exit__(self, *exception: object) -> None:
        for compose_patch in self._compose_patches:
            if _active.get(id(compose_patch.compose)) is compose_patch:
                object.__setattr__(compose_patch.compose, "__class__", compose_patch.stock)
                del _active[id(compose_patch.compose)]


class _PatchedCompose:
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
        compose_patch = _active.get(id(compose))
        if (
            compose_patch is not None
            and len(inputs) == 1
            and not options
            and compose_patch.is_current()
        ):
            return compose_patch.chain(inputs[0])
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
