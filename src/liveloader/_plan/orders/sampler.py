"""The orders of users' samplers, which may be endless and so are read only as far as needed."""

from __future__ import annotations

import copy
import enum
import inspect
import itertools
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._compat.frames import was_raised_in_iterator
from ..._types import Cursor, Keys, is_stateful
from ..._util.keys import as_indices
from ..._util.rng import (
    call_preserving_rng,
    global_states,
    on_main_thread,
    seed_globals,
    set_global_states,
    states_unlike,
)
from ..groups import sizes_grouped_for
from ..sampler_state import (
    fits_sampler,
    is_plain_sampler,
    rank_of,
    restore_sampler,
    save_sampler,
    shards_of,
    uses_globals,
)
from .base import MAX_COUNTED, SPARES, Order

_HISTORY = 1 << 18
"""The number of delivered keys that are retained, for a state as of an earlier batch."""
_CHECKED_KEYS = 16


class SamplerOrder(Order):
    """A sampler's keys. Resuming uses its `state_dict`, or else replays it from the start."""

    kind = "sampler-drawn"

    def __init__(self, sampler: Iterable[Any], seed: int | None, *, forgets: bool = True) -> None:
        self._sampler, self._seed, self._forgets = sampler, seed, forgets
        self.is_predictable = is_plain_sampler(sampler)
        self._spares: Keys | None = None
        self._lock = threading.RLock()
        self._resume: tuple[dict[str, Any], int] | None = None
        self._is_drawing = False
        self._reset()

    def _reset(self) -> None:
        self._iterator: Iterator[Any] | None = None
        self._drawn: list[Any] = []
        self._first = 0
        """The position of `_drawn[0]`."""
        self._ended = self._was_interrupted = False
        self._start_state: dict[str, Any] | None = None
        self._after_iter: list[Any] | None = None
        """The global states that `iter()` left, until the first key is drawn."""
        self._own_globals: list[Any] | None = None
        """The sampler's private states of the global generators, if it has any."""

    @property
    def _end(self) -> int:
        """Return the position after the last key that was drawn."""
        return self._first + len(self._drawn)

    def open(self) -> None:
        if self._resume is None:
            with self._lock:
                self._with_own_rng(self._open)

    def _open(self) -> None:
        states = global_states() if uses_globals(self._sampler) else None
        start_state = {"sampler": save_sampler(self._sampler), "globals": states, "first_key": None}
        self._start_state, self._iterator = start_state, iter(self._sampler)
        self._after_iter = global_states()

    def keys(self, start: int, stop: int) -> list[Any]:
        with self._lock:
            if self._resume is not None:
                self._resume_from(*self._resume)
            if not self._ended and stop > self._end:
                if self._was_interrupted:
                    self._reopen()
                self._with_own_rng(lambda: self._draw_up_to(stop))
            return self._drawn[start - self._first : stop - self._first]

    def _draw_up_to(self, stop: int) -> None:
        if self._iterator is None:
            self._open()
        assert self._iterator is not None and self._start_state is not None
        if self._after_iter is not None and stop > self._end:
            # A generator runs only now, and the base seed or training may have drawn since iter().
            states = states_unlike(global_states(), self._after_iter)
            first_key = [save_sampler(self._sampler), self._start_state["globals"] and states]
            self._start_state["first_key"], self._after_iter = first_key, None
        try:
            self._is_drawing = True
            while not self._ended and (missing := stop - self._end) > 0:
                self._ended = not self._draw(self._iterator, missing)
            self._is_drawing = False
        except BaseException as error:
            self._is_drawing = False
            is_interrupt = not isinstance(error, Exception)
            self._was_interrupted = is_interrupt and was_raised_in_iterator(error)
            raise

    def _draw(self, iterator: Iterator[Any], wanted: int) -> bool:
        """Draw up to `wanted` more keys, and return False if the sampler has ended."""
        before = len(self._drawn)
        self._drawn.extend(_next_items(iterator, wanted))
        return len(self._drawn) - before == wanted

    def _with_own_rng(self, draw: Callable[[], None]) -> None:
        """Call `draw` with the sampler's own global generators in place, if it has any."""
        is_private = self._seed is not None or self._own_globals is not None
        if not (is_private and uses_globals(self._sampler)):
            return draw()
        if not on_main_thread():
            warnings.warn(
                f"Off the main thread, the global generators cannot be set for the sampler "
                f"{type(self._sampler).__name__}. If it draws from them, its order follows neither "
                "seed= nor a loaded state: give it a generator of its own.",
                stacklevel=2,
            )
            return draw()

        def with_own_globals() -> None:
            if self._own_globals is not None:
                set_global_states(self._own_globals)
            elif self._seed is not None:
                seed_globals(self._seed)
            try:
                draw()
                self._own_globals = global_states()
            except BaseException:
                if self._iterator is not None:
                    self._own_globals = global_states()
                raise

        return call_preserving_rng(with_own_globals)

    def length(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def upcoming(self, cursor: Cursor, seed: int) -> Keys | None:
        if not self.is_predictable or self.length() > MAX_COUNTED or cursor.position < self._first:
            return None
        return self.keys(cursor.position, self.length())

    def spares(self, count: int) -> Keys:
        if self._resume is not None:
            self.keys(self._resume[1], self._resume[1])
        if self._spares is None:
            self._spares = self.keys(self._first, self._first + SPARES)
        return self._spares if count == SPARES else self.keys(self._first, self._first + count)

    def forget(self, position: int) -> None:
        if self._forgets and position - self._first > 2 * _HISTORY:
            with self._lock:
                self._drop_before(position - _HISTORY)

    def retains(self, position: int) -> bool:
        return position >= self._first

    def _drop_before(self, position: int) -> None:
        self._drawn, self._first = self._drawn[position - self._first :], position

    # Saving and resuming

    def save(self, position: int) -> Any:
        with self._lock:
            if self._resume is not None:
                return self._resume[0]
            if self._start_state is None:
                return None
            saved = self._record(position)
            if "states" in saved and not self._is_drawing:  # it is, when a signal handler saves
                # A sampler that has given its last key may take its own state for a new beginning.
                self.keys(self._end, self._end + 1)
                saved = self._record(position) if self._ended else saved
            sizes = sizes_grouped_for(self._sampler)
            return {**saved, "batch_sizes": sizes} if sizes else saved

    def _record(self, position: int) -> dict[str, Any]:
        """Return the sampler's state and the undelivered keys, or else what a replay needs."""
        holders: dict[str, Any] = {"sampler": self._sampler, "iterator": self._iterator}
        stateful = {name: each for name, each in holders.items() if is_stateful(each)}
        shard = {"rank": rank_of(self._sampler), "shards": shards_of(self._sampler)}
        if self._start_state and not stateful:
            return {**self._start_state, **self._recent_keys(position), **shard}
        if position < self._first:
            raise ValueError(
                f"after= names a batch more than {_HISTORY} samples back, and the sampler's "
                "keys since then are no longer kept. Pass a more recent info."
            )
        return {
            "states": copy.deepcopy({name: each.state_dict() for name, each in stateful.items()}),
            "undelivered": self._undelivered(position),
            "ended": self._ended,
            "globals": self._own_globals,
            "shards": shard["shards"],
        }

    def _recent_keys(self, position: int) -> dict[str, Any]:
        """Return the last keys delivered, or for other keys than integers a checksum of them."""
        start, stop = max(0, position - _CHECKED_KEYS) - self._first, position - self._first
        keys = self._drawn[start:stop] if start >= 0 else []
        if (indices := as_indices(keys)) is not None:
            return {"witnesses": indices.tolist(), "key_checksum": None}
        return {"witnesses": [], "key_checksum": zlib.crc32(ascii(_plain(keys)).encode())}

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
        if position and (shards := shards_of(self._sampler)) != saved.get("shards", shards):
            raise ValueError(
                f"it was saved in the middle of an epoch that its sampler shared out over "
                f"{saved['shards']} ranks, and this one's has {shards}. Resume on as many, or use "
                "distributed=True, whose states fit any world size"
            )
        sizes = sizes_grouped_for(self._sampler)
        if position and sizes and (saved_sizes := saved.get("batch_sizes", sizes)) != sizes:
            raise ValueError(
                f"it was saved in the middle of an epoch that its sampler arranged for a batch "
                f"size of {saved_sizes[0]}, and this one's has {sizes[0]}. Before loading it, give "
                "loader.batch_size the size that it had then"
            )
        self._resume = saved, position

    def _resume_from(self, saved: dict[str, Any], position: int) -> None:
        """Bring the sampler to where it was saved. If this is interrupted, it starts over."""
        self._reset()
        self._own_globals = saved["globals"]
        if "states" in saved:
            self._load(saved, position)
            self._resume = None
        elif not self._replay(saved, position):
            raise RuntimeError(
                f"The sampler {type(self._sampler).__name__} did not repeat the order that was "
                "saved, so this epoch would repeat some samples and miss others. Give it "
                f"state_dict and load_state_dict{', or pass seed=' if self._seed is None else ''}. "
                "If it holds a batch size, that must be the one with which the state was saved. "
                "To go on with the next epoch, call set_epoch(); to go on with this one all the "
                "same, call next() again."
            )

    def _load(self, saved: dict[str, Any], position: int) -> None:
        states = copy.deepcopy(saved["states"])
        if "sampler" in states:
            self._sampler.load_state_dict(states["sampler"])  # type: ignore[attr-defined]
        self._first, self._start_state = position, {}
        self._draw_all(iter(saved["undelivered"]))
        self._ended = saved["ended"]
        if not self._ended:
            self._with_own_rng(self._open)
            if "iterator" in states:
                self._iterator.load_state_dict(states["iterator"])  # type: ignore[union-attr]

    def _replay(self, saved: dict[str, Any], position: int) -> bool:
        """Draw the keys before `position` again, and say whether they came out the same."""

        def draw() -> None:
            restore_sampler(self._sampler, saved["sampler"])
            self._open()
            generators, states = saved.get("first_key") or (None, None)
            if generators is not None:
                restore_sampler(self._sampler, generators)
            if states is not None and on_main_thread():
                set_global_states(states)
            for stop in range(_HISTORY, position, _HISTORY):
                self._draw_up_to(stop)
                self._spares = self._spares or self._drawn[:SPARES]
                self.forget(min(stop, self._end))
            self._draw_up_to(max(position, int(generators is not None)))

        self._with_own_rng(draw)
        found = self._recent_keys(position)
        agree = all(saved.get(name) in (None, [], value) for name, value in found.items())
        self._resume = None
        return agree or saved["rank"] != rank_of(self._sampler)

    def _reopen(self) -> None:
        """Replace an iterator that was interrupted, which ends a generator for good."""
        if self._iterator is not self._sampler or inspect.isgenerator(self._iterator):
            replica, saved = type(self)(self._sampler, self._seed), self._record(self._end)
            replica._own_globals = saved["globals"]
            if "states" in saved:
                replica._load(saved, self._end)
            elif not replica._replay(saved, self._end) or replica._iterator is self._iterator:
                self._ended = True
                raise RuntimeError(
                    f"An interrupt has ended the sampler {type(self._sampler).__name__}, and it "
                    "cannot repeat its order, so the rest of this epoch is lost. Give it "
                    "state_dict and load_state_dict."
                )
            self._draw_all(iter(replica._undelivered(self._end)))
            self._iterator, self._own_globals = replica._iterator, replica._own_globals
            self._ended = replica._ended
        self._was_interrupted = False

    def _draw_all(self, iterator: Iterator[Any]) -> None:
        while self._draw(iterator, _HISTORY):
            pass


def _plain(key: Any) -> Any:
    """Return a key in built-in types, without what may differ from process to process."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple | dict):
        return [_plain(part) for part in (key.values() if isinstance(key, dict) else key)]
    return key if isinstance(key, int | float | str | bytes | slice | range) else None


class _Placeholder(enum.Enum):
    EMPTY_GROUP = enum.auto()  # unlike a bare object, it prints alike on every rank


EMPTY_GROUP: Any = _Placeholder.EMPTY_GROUP
"""The placeholder for the one position that a group without keys takes up."""


class BatchSamplerOrder(SamplerOrder):
    """The keys of a user's batch sampler. Its groups are the batches, which `length` counts."""

    kind = "batch-sampler-drawn"

    def _reset(self) -> None:
        super()._reset()
        self._stops: dict[int, int] = {}
        self._arrived: list[list[Any]] = []
        """A group between the sampler and `_drawn`, where an interrupt must not lose it."""

    def group_stop(self, start: int) -> int:
        """Return the end of the group that begins at `start`, or `start` if the epoch is over."""
        if not self.keys(start, start + 1):
            return start
        # After a replay that went differently, `start` may lie inside a group.
        return self._stops.get(start) or next(s for s in self._stops.values() if s > start)

    def _draw(self, iterator: Iterator[Any], wanted: int) -> bool:
        if not self._arrived:
            self._arrived.extend(map(list, _next_items(iterator, 1)))
        if not self._arrived:
            return False
        keys, start = self._arrived[0] or [EMPTY_GROUP], self._end
        self._stops[start] = start + len(keys)
        self._drawn[len(self._drawn) :], self._arrived = keys, []
        return True

    def facts(self) -> dict[str, Any]:
        return {
            "where the batch sampler's batches end": list(self._stops.values())[-_CHECKED_KEYS:]
        }

    def spares(self, count: int) -> Keys:
        return [key for key in super().spares(count) if key is not EMPTY_GROUP]

    def _drop_before(self, position: int) -> None:
        super()._drop_before(position)
        self._stops = {start: stop for start, stop in self._stops.items() if stop > position}

    def _undelivered(self, position: int) -> list[Any]:
        groups = []
        while position < self._end and (stop := self._stops.get(position)) is not None:
            keys = self._drawn[position - self._first : stop - self._first]
            groups.append([key for key in keys if key is not EMPTY_GROUP])
            position = stop
        return [*groups, *self._arrived]


def _next_items(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """Take `count` items without calling `__iter__`, which makes some samplers begin again."""
    return map(next, itertools.repeat(iterator, count))
