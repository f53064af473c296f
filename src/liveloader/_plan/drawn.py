"""The orders of foreign samplers, which are pulled no further than needed: they may be endless."""

from __future__ import annotations

import contextlib
import copy
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from .._keys import as_indices
from .._randomness import (
    global_states,
    globals_kept,
    on_main_thread,
    seed_globals,
    set_global_states,
)
from .._types import Keys, is_stateful
from .orders import SPARES, Order
from .samplers import fits_sampler, rank_of, restore_sampler, save_sampler, uses_globals

_HISTORY = 1 << 18
"""The delivered keys that are kept, for a state as of an earlier batch."""
_WITNESSES = 16


class Drawn(Order):
    """Resumes through the sampler's `state_dict`, or else replays it from where it began."""

    kind = "sampler-drawn"

    def __init__(self, sampler: Iterable[Any], seed: int | None, *, forgets: bool = True) -> None:
        self._sampler, self._seed, self._forgets = sampler, seed, forgets
        self._iterator: Iterator[Any] | None = None
        self._drawn: list[Any] = []
        self._first = 0
        """The position of `_drawn[0]`."""
        self._ended = False
        self._spares: Keys | None = None
        self._lock = threading.RLock()
        self._beginning: dict[str, Any] | None = None
        self._own_globals: list[Any] | None = None
        """What the global generators are for the sampler, if it has them to itself."""
        self._resume: tuple[dict[str, Any], int] | None = None

    def open(self) -> None:
        if self._resume is not None:
            return
        with self._lock, self._randomness():
            states = global_states() if uses_globals(self._sampler) else None
            self._beginning = {"sampler": save_sampler(self._sampler), "globals": states}
            self._iterator = iter(self._sampler)

    def keys(self, start: int, stop: int) -> list[Any]:
        with self._lock:
            if self._resume is not None:
                self._go_on()
            if not self._ended and stop > self._first + len(self._drawn):
                if self._iterator is None:
                    self.open()
                with self._randomness():
                    self._draw_up_to(stop)
            return self._drawn[start - self._first : stop - self._first]

    def _draw_up_to(self, stop: int) -> None:
        assert self._iterator is not None
        while not self._ended and (missing := stop - self._first - len(self._drawn)) > 0:
            self._ended = not self._draw(self._iterator, missing)

    def _draw(self, iterator: Iterator[Any], wanted: int) -> bool:
        """Draw up to `wanted` more keys. False if the sampler has ended."""
        before = len(self._drawn)
        self._drawn.extend(_taken(iterator, wanted))
        return len(self._drawn) - before == wanted

    def _randomness(self) -> contextlib.AbstractContextManager[None]:
        private = self._seed is not None or self._own_globals is not None
        if not (private and uses_globals(self._sampler)):
            return contextlib.nullcontext()
        if on_main_thread():
            return self._private_globals()
        warnings.warn(
            f"Off the main thread, the global generators cannot be set for the sampler "
            f"{type(self._sampler).__name__}. If it draws from them, its order follows neither "
            "seed= nor a loaded state: give it a generator of its own.",
            stacklevel=2,
        )
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _private_globals(self) -> Iterator[None]:
        with globals_kept():
            if self._own_globals is not None:
                set_global_states(self._own_globals)
            elif self._seed is not None:
                seed_globals(self._seed)
            try:
                yield
            finally:
                self._own_globals = global_states()

    def length(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def spares(self) -> Keys:
        if self._resume is not None:
            self.keys(self._resume[1], self._resume[1])
        if self._spares is None:
            self._spares = self.keys(self._first, self._first + SPARES)
        return self._spares

    def forget(self, position: int) -> None:
        if self._forgets and position - self._first > 2 * _HISTORY:
            with self._lock:
                self._drop_before(position - _HISTORY)

    def _drop_before(self, position: int) -> None:
        del self._drawn[: position - self._first]
        self._first = position

    # Saving and resuming

    def save(self, position: int) -> Any:
        with self._lock:
            if self._resume is not None:
                return self._resume[0]
            if self._beginning is None:
                return None
            if self._beginning and not any(map(is_stateful, (self._sampler, self._iterator))):
                witnesses = self._witnesses(position)
                return {**self._beginning, "witnesses": witnesses, "rank": rank_of(self._sampler)}
            if position < self._first:
                raise ValueError(
                    f"after= names a batch more than {_HISTORY} samples back, and the sampler's "
                    "keys since then are no longer kept. Pass a more recent info."
                )
            saved = self._snapshot(position)
            # A sampler that has given its last key may take its own state for a new beginning.
            beyond = self._first + len(self._drawn)
            self.keys(beyond, beyond + 1)
            return self._snapshot(position) if self._ended else saved

    def _states(self) -> dict[str, Any]:
        holders: dict[str, Any] = {"sampler": self._sampler, "iterator": self._iterator}
        return {name: each.state_dict() for name, each in holders.items() if is_stateful(each)}

    def _snapshot(self, position: int) -> dict[str, Any]:
        return {
            "states": copy.deepcopy(self._states()),
            "undelivered": self._undelivered(position),
            "ended": self._ended,
            "globals": self._own_globals,
        }

    def _witnesses(self, position: int) -> list[int]:
        """The last keys delivered, by which a replay is checked."""
        start, stop = max(0, position - _WITNESSES) - self._first, position - self._first
        indices = as_indices(self._drawn[start:stop]) if start >= 0 else None
        return [] if indices is None else indices.tolist()

    def _undelivered(self, position: int) -> list[Any]:
        return self._drawn[position - self._first :]

    def restore(self, saved: Any, position: int) -> None:
        if saved is None and not position:
            return
        if "sampler" in saved.get("states", ()) and not is_stateful(self._sampler):
            raise ValueError("it was saved with a sampler that has a state_dict, and this has none")
        replayable = "sampler" in saved and fits_sampler(self._sampler, saved["sampler"])
        if "states" not in saved and not replayable:
            raise ValueError("it was saved with another kind of sampler")
        self._resume = saved, position

    def _go_on(self) -> None:
        assert self._resume is not None
        (saved, position), self._resume = self._resume, None
        self._own_globals = saved["globals"]
        if "states" not in saved:
            self._replay(saved, position)
            return
        states = saved["states"]
        if "sampler" in states:
            self._sampler.load_state_dict(states["sampler"])  # type: ignore[attr-defined]
        self._first, self._beginning = position, {}
        undelivered = iter(saved["undelivered"])
        while self._draw(undelivered, _HISTORY):
            pass
        self._ended = saved["ended"]
        if not self._ended:
            self.open()
            if "iterator" in states:
                self._iterator.load_state_dict(states["iterator"])  # type: ignore[union-attr]

    def _replay(self, saved: dict[str, Any], position: int) -> None:
        restore_sampler(self._sampler, saved["sampler"])
        self.open()
        with self._randomness():
            for stop in range(_HISTORY, position, _HISTORY):
                self._draw_up_to(stop)
                self._spares = self._spares or self._drawn[:SPARES]
                self.forget(min(stop, self._first + len(self._drawn)))
            self._draw_up_to(position)
        comparable = saved["witnesses"] and saved["rank"] == rank_of(self._sampler)
        if comparable and saved["witnesses"] != self._witnesses(position):
            warnings.warn(
                f"The sampler {type(self._sampler).__name__} did not repeat the order that was "
                "saved, so this epoch may repeat some samples and miss others. Give it state_dict "
                f"and load_state_dict{', or pass seed=' if self._seed is None else ''}.",
                stacklevel=2,
            )


EMPTY_GROUP: Any = object()
"""Holds the one position that a group without keys takes up."""


class Grouped(Drawn):
    """A foreign batch sampler. Its groups are the batches, so `length` counts groups."""

    kind = "batch-sampler-drawn"

    def __init__(self, batch_sampler: Iterable[Iterable[Any]], seed: int | None) -> None:
        super().__init__(batch_sampler, seed)
        self._stops: dict[int, int] = {}

    def group_stop(self, start: int) -> int:
        """Where the group that begins at `start` ends: at `start`, if the epoch is over."""
        if not self.keys(start, start + 1):
            return start
        # After a replay that went differently, `start` may lie inside a group.
        return self._stops.get(start) or next(s for s in self._stops.values() if s > start)

    def _draw(self, iterator: Iterator[Any], wanted: int) -> bool:
        for group in _taken(iterator, 1):
            start = self._first + len(self._drawn)
            self._drawn.extend(list(group) or [EMPTY_GROUP])
            self._stops[start] = self._first + len(self._drawn)
            return True
        return False

    def spares(self) -> Keys:
        return [key for key in super().spares() if key is not EMPTY_GROUP]

    def _drop_before(self, position: int) -> None:
        super()._drop_before(position)
        self._stops = {start: stop for start, stop in self._stops.items() if stop > position}

    def _undelivered(self, position: int) -> list[Any]:
        groups = []
        while (stop := self._stops.get(position)) is not None:
            keys = self._drawn[position - self._first : stop - self._first]
            groups.append([key for key in keys if key is not EMPTY_GROUP])
            position = stop
        return groups


def _taken(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """Unlike `islice`, it never calls `__iter__`, with which some samplers begin again."""
    return map(next, itertools.repeat(iterator, count))
