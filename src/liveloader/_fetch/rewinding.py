"""The undoing of a state loaded into an iterable dataset, so that it ends with its epoch.

Some datasets, Hugging Face's among them, begin every later pass where the state was saved. Such a
pass shows by its state after one sample. The loading is then undone, and the pass begun again.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._tree.search import objects_in
from .._util.rng import global_states, on_main_thread, set_global_states

_END: Any = object()


@dataclass
class _Loading:
    """The changes that one `load_state_dict` made to a dataset."""

    assigned: list[tuple[int, str, Any, Any]]
    """The attributes that were set, each as its object's id, its name, its old and new value."""
    start: str | None = None
    """The dataset's state after the first sample that followed."""

    def undo(self, dataset: Any) -> None:
        holders = _attributes_in(dataset)
        for holder, name, old, new in self.assigned:
            attributes = holders.get(holder, {})
            if attributes.get(name, _END) is new:
                attributes[name] = old
                if old is _END:
                    del attributes[name]


_loadings: dict[int, _Loading] = {}
"""The latest loading of each dataset, by id: it may outlive its loader, or be unhashable."""


class _FirstSample:
    """An iterator that shows its first sample to `check`, which may return another to use."""

    def __init__(self, iterator: Iterator[Any], check: Callable[[Any], Iterator[Any] | None]):
        self._iterator = iterator
        self._check: Callable[[Any], Iterator[Any] | None] | None = check

    def __iter__(self) -> _FirstSample:
        return self

    def __next__(self) -> Any:
        if (check := self._check) is None:
            return next(self._iterator)
        states = global_states()
        self._check, first = None, next(self._iterator, _END)
        if (other := check(first)) is not None:
            self._iterator = other
            _draw_again(states)
            return next(other)
        if first is _END:
            raise StopIteration
        return first


def _draw_again(states: list[Any]) -> None:
    """Give a pass that is begun again the random numbers that the discarded one took."""
    if on_main_thread():
        set_global_states(states)


def _attributes_in(dataset: Any) -> dict[int, dict[str, Any]]:
    found = {id(each): getattr(each, "__dict__", None) for each in objects_in(dataset)}
    return {holder: attributes for holder, attributes in found.items() if type(attributes) is dict}


def _place(dataset: Any, first: Any) -> str | None:
    with contextlib.suppress(Exception):
        return "" if first is _END else repr(dataset.state_dict())
    return None


def iterate_from(dataset: Any, state: Any) -> Iterator[Any]:
    """Iterate over the rest of the pass in which `state` was taken."""
    if id(dataset) in _loadings:
        _loadings[id(dataset)].undo(dataset)
    else:
        weakref.finalize(dataset, _loadings.pop, id(dataset), None)
    before = [(holder, now, dict(now)) for holder, now in _attributes_in(dataset).items()]
    dataset.load_state_dict(state)
    loading = _loadings[id(dataset)] = _Loading(
        [
            (holder, name, old.get(name, _END), value)
            for holder, now, old in before
            for name, value in now.items()
            if value is not old.get(name, _END)
        ]
    )

    def note_start(first: Any) -> None:
        loading.start = _place(dataset, first)

    return _FirstSample(iter(dataset), note_start)


def iterate_anew(dataset: Any) -> Iterator[Any]:
    """Iterate over a whole pass, whatever was loaded before."""
    if (loading := _loadings.get(id(dataset))) is None:
        return iter(dataset)  # type: ignore[no-any-return]

    states = global_states()

    def from_the_top() -> Iterator[Any]:
        loading.undo(dataset)
        _loadings.pop(id(dataset), None)
        _draw_again(states)
        return iter(dataset)  # type: ignore[no-any-return]

    def check(first: Any) -> Iterator[Any] | None:
        return from_the_top() if _place(dataset, first) == loading.start else None

    return from_the_top() if loading.start is None else _FirstSample(iter(dataset), check)
