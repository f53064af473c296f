"""What the packages hand to each other. This module imports none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch.nn import Module

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Integers: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = Integers | Sequence[Any]
"""What a dataset is indexed with. A foreign sampler's keys need not be integers."""
OnError: TypeAlias = Literal["raise", "skip", "substitute"]


EpochStamp: TypeAlias = tuple[int, int]
"""How often `set_epoch` was called, and the last epoch given."""


class Patch(NamedTuple):
    """The edited values of one field, for some of a task's samples."""

    before_transform: bool
    field: Any
    """The field's key or position, or None if whole samples are replaced."""
    schema: Any
    """The field's `Schema`, which builds a value from its leaves."""
    rows: Integers
    """The task's rows that are edited, in ascending order."""
    slots: Integers
    leaves: Sequence[Array]
    """An array for each leaf of the field. `leaves[j][slots[i]]` belongs to `rows[i]`."""

    def value(self, number: int) -> Any:
        """Return the new value for `rows[number]`."""
        return self.schema.build(leaf[self.slots[number]] for leaf in self.leaves)

    def picked(self, rows: Integers) -> Patch:
        """Return the patch for a task that consists of just these rows."""
        numbers = self.rows.searchsorted(rows)
        (edited,) = (self.rows.take(numbers, mode="clip") == rows).nonzero()
        return self._replace(rows=edited, slots=self.slots[numbers[edited]])

    def __reduce__(self) -> tuple[Any, ...]:
        leaves = [leaf[self.slots] for leaf in self.leaves]
        return Patch, (*self[:4], np.arange(len(self.slots)), leaves)


class NegativeCandidates(NamedTuple):
    """The negatives that were drawn for a task."""

    indices: Integers
    """A row for each key and each spare, or just one if they are shared. -1 marks a shortage."""
    wanted: int
    """Of each row. The rest are spares."""
    patches: Sequence[Patch] = ()
    """Their rows are places in the flattened `indices`."""


class Task(NamedTuple):
    """A cut of the epoch: the positions `start:stop`, less the holes among them."""

    start: int
    stop: int
    positions: range | Integers
    keys: Keys
    seed: int
    seeded: bool = False
    """Whether the global generators too are seeded for each sample."""
    pad_to: int = 0
    spares: Keys = ()
    """Other keys of the epoch, to stand in for a bad sample."""
    epoch_stamp: EpochStamp = (0, 0)
    patches: Sequence[Patch] = ()
    negatives: NegativeCandidates | None = None
    group_size: int = 0
    """Where the keys come in groups of one identity, within which a substitute should stay."""
    rank: int = 0
    """Whose share of the positions it holds."""
    is_filler: bool = False
    """Whether its keys only repeat another rank's, so that all take a step."""
    step_size: int = 0
    """Where it is a share: the samples of all ranks."""
    widened: tuple[int, int] = (0, 0)
    """How often its spare samples, and its spare negatives, ran out and were increased."""
    is_isolated: bool = False
    """Whether to read its samples one at a time, because one of them may kill the worker."""
    fatal: Mapping[int, str] | None = None
    """The rows that are known to kill a worker, each with how the worker died."""

    @property
    def batch_number(self) -> int:
        """Tells it from every other batch of the epoch, on any rank."""
        return self.stop + (self.rank << 44)

    def key_at(self, row: int) -> Any:
        """The key of a row. Rows count through the task's keys, and then through its spares."""
        count = len(self.keys)
        keys, place = (self.keys, row) if row < count else (self.spares, row - count)
        return listed(keys[place : place + 1])[0]


MAX_WIDENINGS = 4, 2
"""How often a task's spare samples, and its spare negatives, are multiplied by four."""


class OutOfSpares(Exception):
    """Asks the engine for the same task with more spare samples."""


class OutOfSpareNegatives(Exception):
    """Asks the engine for the same task with more spare negatives."""


class NeedsCaller(BaseException):
    """Hands a task from a worker thread to the caller's, where the global generators may be used.

    No `except Exception` may take it for a bad sample.
    """


class ReplayRecord(NamedTuple):
    """What it takes to read an iterable dataset again in the same order, and to check that."""

    at_iter: Sequence[Any] | None = None
    """The states of the global generators that `iter(dataset)` drew from."""
    at_first_sample: Sequence[Any] | None = None
    """The states of those that the first batch's samples drew from."""
    checksums: tuple[tuple[int, Sequence[int]], ...] = ()
    """For a few samples: the sample's number, from 1, and a checksum of each value in it."""


class WorkerStreamState(NamedTuple):
    """How far one worker's copy of an iterable dataset has been delivered."""

    worker: int
    samples: int = 0
    snapshot: tuple[int, Any] | None = None
    """The dataset's latest `state_dict` that is not past `samples`, and the samples before it.

    `(0, None)` says that the dataset has one, but that none is early enough yet.
    """
    replay: ReplayRecord = ReplayRecord()
    batches: int = 0
    """The batches delivered since the iterator was made. A state does not hold it."""


class StreamTask(NamedTuple):
    """The next `size` samples of one worker's copy of an iterable dataset."""

    serial: int
    """Of the pass over the dataset. A worker begins anew when this changes."""
    number: int
    """Counts this worker's batches. A number asked for again is cut anew, as are all later ones."""
    delivered: int
    size: int
    pad_to: int
    seed: int | None
    pipe_seed: int | None
    epoch_stamp: EpochStamp
    resume: WorkerStreamState | None
    """Where the pass begins. Only tasks that may be its first carry this."""


class BadSample(NamedTuple):
    """A sample that raised, and what it raised."""

    key: Any
    error: str
    is_negative: bool = False


class GeneratorUse(NamedTuple):
    """A private generator that has changed in a worker process, with two of its `frozen_state`s."""

    path: str
    worker: int
    start: bytes
    later: bytes


class FetchResult(NamedTuple):
    """The result of a task."""

    batch: Any
    size: int
    """The real rows. With none, there is no batch."""
    keys: Keys | None = None
    """The keys of those rows, if they are not the task's."""
    bad_samples: Sequence[BadSample] = ()
    consumed: int = 0
    """Of an iterable dataset: the samples up to here, with those that an error cost."""
    snapshot: tuple[int, Any] | None = None
    rows: Sequence[int] | None = None
    """The places of `keys` among the task's keys and spares."""
    negatives: Integers | None = None
    """Their indices. With them, `batch` is a pair of the batch and its negatives."""
    copied: Any = None
    """The event that follows its copy to a device, if that has begun."""
    generator_uses: Sequence[GeneratorUse] = ()
    replay: ReplayRecord | None = None
    """Of an iterable dataset: its worker's record, if this batch has added to it."""


class CacheReader(Protocol):
    """The cache's entries for one piece of deterministic work."""

    @property
    def is_full(self) -> bool: ...

    def get(self, sample: str, version: str, empty: Callable[[int], Array] = ...) -> Array | None:
        """Read-only bytes, perhaps in an array from `empty`. Some spare ones follow them."""

    def put(self, sample: str, version: str, data: Array) -> None: ...


class CacheableWork(NamedTuple):
    """What is deterministic in making a sample: `finish(read(index))`."""

    read: Callable[[Any], Any]
    finish: Callable[[Any], Any]
    identify: Callable[[Any], tuple[str, str]] | None
    """Which sample an index is, and which version. None if it is cheap to read and see."""
    depends_on: Any
    """The objects whose attributes and code decide the result."""


class CacheProvider(Protocol):
    run: str

    def namespace(self, description: str) -> CacheReader: ...

    def cached(self, work: CacheableWork) -> Callable[[Any], Any]: ...


Fetcher: TypeAlias = Callable[[Any], FetchResult]


@runtime_checkable
class BundlingFetcher(Protocol):
    """A maker that can do several tasks at the cost in Python of one."""

    def together(self, tasks: Sequence[Task]) -> list[FetchResult] | None:
        """What it would make of each, or None if they have to be done one by one."""

    def bytes_of(self, task: Task) -> int:
        """The size of its batch."""


class RowMonitor(Protocol):
    """Lets a worker's parent see which sample is being read, and call the task off."""

    def __call__(self, items: Iterable[T], rows: Iterable[int] | None = None, /) -> Iterator[T]:
        """Iterate over `items`, and show each one's row meanwhile: by default 0, 1 and so on."""


def unmonitored(items: Iterable[T], rows: Iterable[int] | None = None, /) -> Iterator[T]:
    """The `RowMonitor` of the training process, which has no parent to inform."""
    return iter(items)


FIRST_NEGATIVE = 1 << 40
"""The row that stands for a negative is this plus the negative's index."""


class Cursor(NamedTuple):
    """What an iterator has delivered."""

    position: int = 0
    batches: int = 0
    ahead: tuple[tuple[int, int], ...] = ()
    """Spans beyond `position` that were delivered out of turn."""
    streams: tuple[WorkerStreamState, ...] | None = None
    """For an iterable dataset: the workers that may have more, from the one whose turn it is."""
    errors: int = 0
    """The samples that were skipped or substituted."""

    @property
    def delivered(self) -> int:
        """The positions that are done with."""
        return self.position + sum(stop - start for start, stop in self.ahead)

    def after(self, task: Task, batches: int = 1) -> Cursor:
        if not self.ahead and task.start <= self.position:
            return Cursor(task.stop, self.batches + batches, (), None, self.errors)
        spans = [(0, self.position)]
        for start, stop in sorted([*self.ahead, (task.start, task.stop)]):
            if start <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
            else:
                spans.append((start, stop))
        return Cursor(spans[0][1], self.batches + batches, tuple(spans[1:]), None, self.errors)


def listed(keys: Keys) -> Sequence[Any]:
    """Keys as the Python objects that a dataset expects."""
    return keys.tolist() if isinstance(keys, np.ndarray) else keys


def is_stateful(value: object) -> bool:
    """Whether a sampler or dataset can save its place. A module's state is its weights instead."""
    methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return methods and not isinstance(value, Module)
