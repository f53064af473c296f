"""The fetcher that makes batches from one copy of an iterable dataset."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data.graph_settings import apply_random_seed

from .._tree.streams import resumes_by_state
from .._types import (
    FetchResult,
    ReplayRecord,
    RowMonitor,
    StreamTask,
    T,
    WorkerStreamState,
    unmonitored,
)
from .._util.fields import all_unshared
from .._util.messages import add_note
from .._util.rng import (
    call_preserving_rng,
    global_states,
    on_main_thread,
    set_global_states,
    states_unlike,
)
from .per_sample import FetchOptions, collate, padded
from .replay import ReplayCheck, checks_any, checksums, is_checked
from .rewinding import iterate_anew, iterate_from
from .seeding import BATCH, SAMPLE, STREAM, Seeding

_MAX_SKIPPED_ERRORS = 1000
_ENDED: Iterator[Any] = iter(())


class _Raised(NamedTuple):
    """An error, held at the point of the stream where it happened."""

    error: Exception


class StreamFetcher:
    """A fetcher that retains the samples of undelivered batches, so as to batch them anew."""

    def __init__(self, options: FetchOptions, monitor: RowMonitor) -> None:
        self.options, self._dataset = options, options.dataset
        self._monitor = monitor
        self._seeding = Seeding(self._dataset, monitor)
        self._prefetches = monitor is not unmonitored
        self._stateful = resumes_by_state(options.dataset)
        self._serial: int | None = None
        self._iterator: Iterator[Any] = _ENDED
        self._seed: int | None = None
        self._read = self._to_skip = 0
        self._undelivered: deque[tuple[int, list[Any]]] = deque()
        self._put_back: deque[Any] = deque()
        self._replay, self._check = ReplayRecord(), ReplayCheck(())
        self._has_begun = self._is_resumed = False

    def begin(self, task: StreamTask) -> None:
        """Open the dataset for the pass that `task` belongs to."""
        self._serial, self._seed, self._iterator = task.serial, task.seed, _ENDED
        self._undelivered.clear()
        self._put_back.clear()
        stream = task.resume or WorkerStreamState(0)
        self._read, self._to_skip = 0, stream.samples
        self._has_begun, self._is_resumed = False, bool(stream.samples)
        self._replay = stream.replay
        self._check = ReplayCheck([c for c in stream.replay.checksums if c[0] <= stream.samples])
        opening = functools.partial(self._open, task, stream)
        drawn_from = self._in_random_states(opening, stream.replay.at_iter)[1]
        self._replay = self._replay._replace(at_iter=drawn_from)

    def _open(self, task: StreamTask, stream: WorkerStreamState) -> None:
        self._reseed(STREAM)
        if task.pipe_seed is not None:
            apply_random_seed(self._dataset, torch.Generator().manual_seed(task.pipe_seed))
        if stream.snapshot is not None and stream.snapshot[1] is not None:
            self._read, self._to_skip = stream.snapshot[0], stream.samples - stream.snapshot[0]
            self._iterator = iterate_from(self._dataset, copy.deepcopy(stream.snapshot[1]))
        else:
            self._iterator = iterate_anew(self._dataset)

    def _in_random_states(
        self, function: Callable[[], T], saved: Sequence[Any] | None
    ) -> tuple[T, Sequence[Any] | None]:
        """Run a step in which the dataset may shuffle, from the states that it had the first time.

        Return the result, and the starting states of the global generators that it drew from.
        """
        if self._seed is not None:
            return self._seeding.run(function), None
        if not self._is_resumed:
            before = global_states()
            return function(), states_unlike(before, global_states())
        if saved is None or not (self._prefetches or on_main_thread()):
            return function(), saved

        def repeated() -> T:
            set_global_states(saved)
            return function()

        return repeated() if self._prefetches else call_preserving_rng(repeated), saved

    def __call__(self, task: StreamTask) -> FetchResult:
        if task.serial != self._serial:
            self.begin(task)
        while self._undelivered and self._undelivered[0][0] < task.retained:
            self._undelivered.popleft()
        while self._undelivered and self._undelivered[-1][0] >= task.number:
            self._put_back.extendleft(reversed(self._undelivered.pop()[1]))
        samples: list[Any] = []
        self._undelivered.append((task.number, samples))
        if self._seed is not None:
            return self._seeding.run(lambda: self._collate(task, self._filled(samples, task.size)))
        if self._has_begun:
            return self._collate(task, self._filled(samples, task.size))
        self._has_begun, filling = True, functools.partial(self._filled, samples, task.size)
        drawn_from = self._in_random_states(filling, self._replay.at_first_sample)[1]
        self._replay = self._replay._replace(at_first_sample=drawn_from)
        return self._collate(task, samples)

    def _filled(self, samples: list[Any], size: int) -> list[Any]:
        if self._to_skip:
            self._skip()
        self._take(size, samples)
        return samples

    def _collate(self, task: StreamTask, samples: list[Any]) -> FetchResult:
        if samples and type(samples[-1]) is _Raised:
            # Without prefetching it is not needed again, and it would hold the caller's frames.
            raise (samples[-1] if self._prefetches else samples.pop()).error
        if len(samples) < (task.size if self.options.drop_last else 1):
            return FetchResult(None, 0)
        size, snapshot = len(samples), None
        # A dataset that has run out may have reset itself for another pass.
        if self._stateful and not self._put_back and self._iterator is not _ENDED:
            snapshot = self._snapshot()
        elif self._stateful and task.resume and not task.resume.snapshot:
            snapshot = (0, None) if task.number == task.resume.batches else None
        # This batch may have to be made again, from samples that `collate_fn` has not touched.
        kept, samples = samples, samples.copy()
        if self.options.collate_fn is not default_collate:
            kept[:] = all_unshared(samples)
        consumed = self._read
        if self._put_back:
            consumed -= sum(type(sample) is not _Raised for sample in self._put_back)
        replay = self._replay if checks_any(consumed - size, consumed) else None
        self._reseed(BATCH, consumed - self._read)
        batch = collate(self.options, padded(samples, task.pad_to))
        return FetchResult(batch, size, consumed=consumed, snapshot=snapshot, replay=replay)

    def _snapshot(self) -> tuple[int, Any] | None:
        """Return the dataset's state, or None on failure, which must not stop the epoch."""
        try:
            return self._read, pickle.loads(pickle.dumps(self._dataset.state_dict()))
        except Exception:
            self._stateful = False
            return None

    def _skip(self) -> None:
        failure = None
        for _ in self._monitor(range(self._to_skip + _MAX_SKIPPED_ERRORS)):
            if not self._to_skip:
                return
            skipped: list[Any] = []
            try:
                if not self._read_into(skipped):
                    break
                self._to_skip -= 1
            except Exception as error:  # the caller has presumably seen it, before saving
                failure = error
            if skipped and is_checked(self._read):
                self._compare(skipped[0])
        if self._to_skip:
            missing, self._to_skip = self._to_skip, 0
            raise RuntimeError(
                f"The dataset gave out {missing} samples before the place where the state was "
                "saved. Resume over the same data, or begin the epoch anew with set_epoch()."
            ) from failure

    def _compare(self, sample: Any) -> None:
        if self._check.differs(self._read, checksums(sample)):
            raise RuntimeError(
                f"{type(self._dataset).__name__} was read again to find its place, but its sample "
                f"number {self._read} is another than before, so this epoch would repeat some "
                "samples and miss others. Give it state_dict and load_state_dict"
                f"{', or pass seed=' if self._seed is None else ''}. To go on with the next epoch, "
                "call set_epoch(); to go on with this one all the same, call next() again."
            )

    def _take(self, size: int, samples: list[Any]) -> None:
        while self._put_back and len(samples) < size:
            samples.append(self._put_back.popleft())
            if type(samples[-1]) is _Raised:
                return
        has_checksums = checks_any(self._read, self._read + size)
        try:
            if self._seed is None and not has_checksums:
                self._read_many(size - len(samples), samples)
                return
            for _ in self._monitor(itertools.repeat(None, size - len(samples))):
                if not self._read_into(samples):
                    return
                if has_checksums and is_checked(self._read):
                    self._record(samples[-1])
        except Exception as error:
            note = f"Raised while reading sample {self._read} of this copy of the dataset."
            add_note(error, note)
            samples.append(_Raised(error))

    def _record(self, sample: Any) -> None:
        earlier = [each for each in self._replay.checksums if each[0] < self._read]
        with contextlib.suppress(Exception):  # a container of the user's may not be readable
            latest = self._read, checksums(sample)
            self._replay = self._replay._replace(checksums=(*earlier, latest))

    def _read_into(self, samples: list[Any]) -> bool:
        if self._seed is not None:
            self._reseed(SAMPLE)
        try:
            samples.append(next(self._iterator))
        except StopIteration:
            self._iterator = _ENDED  # some iterators start over when they are asked again
            return False
        self._read += 1
        return True

    def _read_many(self, count: int, samples: list[Any]) -> None:
        before = len(samples)
        try:
            # Not `islice`, whose call of `iter` makes some iterators start over.
            samples.extend(map(next, self._monitor(itertools.repeat(self._iterator, count))))
        finally:
            self._read += len(samples) - before
        if len(samples) < before + count:
            self._iterator = _ENDED

    def _reseed(self, purpose: int, offset: int = 0) -> None:
        if self._seed is not None:
            self._seeding.seed(self._seed, purpose, self._read + offset)
