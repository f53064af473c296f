"""Patching the unaltered `Compose` objects that a hand-written dataset calls.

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
from ..identify import COMPOSE, class_key, contents, flatten
from ..table import exact_equivalent, spec_of, why_no_kernel
from .chain import Chain

_MAX_REBUILDS = 4

_active: dict[int, _PatchedCompose] = {}


class ComposePatches:
    """The patches of a dataset's `Compose` objects, which are in place inside a `with` block."""

    def __init__(self, dataset: Any) -> None:
        loaded = "torchvision.transforms" in sys.modules
        found = map(_PatchedCompose, _composes_in(dataset) if loaded else ())
        self._patches = [patch for patch in found if any(patch.chain.compilable())]

    def __bool__(self) -> bool:
        return bool(self._patches)

    def load_kernels(self) -> None:
        for patch in self._patches:
            patch.chain.load_kernels()

    def notes(self) -> list[Note]:
        return list(dict.fromkeys(note for s in self._patches for note in s.notes()))

    def __enter__(self) -> None:
        for patch in self._patches:
            if _active.setdefault(id(patch.compose), patch) is patch:
                object.__setattr__(patch.compose, "__class__", _patched_class(patch.original))

    def __exit__(self, *exception: object) -> None:
        for patch in self._patches:
            if _active.get(id(patch.compose)) is patch:
                object.__setattr__(patch.compose, "__class__", patch.original)
                del _active[id(patch.compose)]


class _PatchedCompose:
    def __init__(self, compose: Any) -> None:
        self.compose = compose
        self.original: type = _original_class(compose)
        self._rebuilds = 0
        self._build()

    def _build(self) -> None:
        self._watched = [vars(part) for part in _known_parts(self.compose)]
        self._as_built = [_frozen(attributes) for attributes in self._watched]
        self._steps = flatten(self.compose)
        self.chain = Chain(self._steps)

    def is_current(self) -> bool:
        """Follow changes to the steps. Return False if they change too often for that to pay."""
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
            inexact = not spec_of(step).dense and "its kernel would not be quicker, or not exact"
            reason = why_no_kernel(step) or inexact or "it has no known step next to it"
            how = "compiled per sample" if compilable else f"as written: {reason}"
            yield Note(name_callable(step), how)


@functools.cache
def _patched_class(original: Any) -> type:
    def call(compose: Any, *inputs: Any, **options: Any) -> Any:
        patch = _active.get(id(compose))
        if patch is not None and len(inputs) == 1 and not options and patch.is_current():
            return patch.chain(inputs[0])
        return original.__call__(compose, *inputs, **options)

    def reduce(compose: Any, protocol: int) -> Any:
        return object.__new__, (original,), dict(vars(compose))

    members = {"__module__": original.__module__, "__call__": call, "__reduce_ex__": reduce}
    return type(original.__name__, (original,), {**members, "_liveloader_original": original})


def _original_class(compose: Any) -> type:
    return vars(type(compose)).get("_liveloader_original", type(compose))  # type: ignore[no-any-return]


def _known_parts(transform: Any) -> Iterator[Any]:
    inner = contents(transform)
    if inner is not None or spec_of(transform).dense or exact_equivalent(transform):
        yield transform
    is_gate = inner is None and exact_equivalent(transform)
    for part in getattr(transform, "transforms", ()) if is_gate else inner or ():
        yield from _known_parts(part)


def _frozen(value: Any) -> Any:
    """Copy the lists and dicts in `value`, so that a later change inside one shows."""
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return [_frozen(item) for item in value] if isinstance(value, list) else value


def _composes_in(dataset: Any) -> Iterator[Any]:
    """Yield the outermost unaltered `Compose` objects that `dataset` can call."""

    def unknown_steps(value: Any) -> list[Any] | None:
        return [s for s in flatten(value) if not spec_of(s).dense] if _is_compose(value) else None

    return filter(_is_compose, objects_in(dataset, unknown_steps))


def _is_compose(value: Any) -> bool:
    return class_key(_original_class(value)) == COMPOSE and contents(value) is not None
