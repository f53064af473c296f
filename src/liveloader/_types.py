"""The records that the packages exchange, above all `Task`, `FetchResult` and `Cursor`.

An epoch is a sequence of *keys*, which index the dataset; a key's place in it is its *position*.
A *task* is the keys of one batch. Its *rows* count through those keys and then through its
*spares*, which are other keys that may replace a bad sample.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch.nn import Module

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Integers: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = Integers | Sequence[Any]
"""The values that a dataset is indexed with. Those of a user's sampler need not be integers."""
NO_INDICES: Integers = np.empty(0, np.int64)
OnError: TypeAlias = Literal["raise", "skip", "substitute"]
EpochStamp: TypeAlias = tuple[int, int]
"""The number of calls of `set_epoch` so far, and the epoch given in the last."""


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


OPEN_BLOCKS, NEARBY_BLOCKS, ALL_BLOCKS = range(3)
"""The *reach* of a batch's spares or negatives. The nearby blocks are its rank's last and next."""


class NegativeCandidates(NamedTuple):
    """The negatives that were drawn for a task."""

    indices: Integers
    """The indices, with a row for each of the task's or just one if shared. -1 marks a shortage."""
    wanted: int
    """The number of negatives to deliver per anchor. Further columns replace bad ones."""
    patches: Sequence[Patch] = ()
    """The edits of the negatives, whose rows count through the flattened `indices`."""
    reach: int = ALL_BLOCKS


class Task(NamedTuple):
    """The work order for one batch: the positions `start:stop`, less those that are left out."""

    start: int
    stop: int
    positions: range | Integers
    keys: Keys
    seed: int
    seeded: bool = False
    """Whether the global generators are seeded for each sample, as under `seed=`."""
    pad_to: int = 0
    spares: Keys = ()
    """Other keys of the epoch, which may replace a bad sample."""
    epoch_stamp: EpochStamp = (0, 0)
    patches: Sequence[Patch] = ()
    negatives: NegativeCandidates | None = None
    group_size: int = 0
    """The number of consecutive keys of one identity, among which a substitute is sought first."""
    rank: int = 0
    """The rank whose shard of the step this task is."""
    is_filler: bool = False
    """Whether the keys only repeat another rank's, so that all ranks take the same steps."""
    step_size: int = 0
    """The number of samples of all ranks in this step, or 0 if there is only one rank."""
    widened: tuple[int, int] = (0, 0)
    """How many times the spare samples, and the spare negatives, ran out and were increased."""
    is_isolated: bool = False
    """Whether to read the samples one at a time, because one of them may kill the worker."""
    fatal: Mapping[int, str] | None = None
    """The rows that are known to kill a worker, each with how the worker died."""
    source_ends: tuple[int, ...] = ()
    """The index at which each source of a mixture ends, for a substitute of the same source."""
    dataset_epochs: Mapping[int, int] | None = None
    """The epoch of each dataset whose samples change with it, by the dataset's key."""
    pad_lengths: Mapping[Any, int] | None = None
    """The length to pad each field to under `num_shapes`, by the keys that lead to the field."""
    is_guess: bool = False
    """Whether the task is of an epoch that has not begun, so that only its images are made."""
    filler: Callable[..., None] | None = None
    """The function that stands in for the source's `fill`, while a guess is made or used."""

    @property
    def batch_number(self) -> int:
        """Return a number that differs for each batch of the epoch, across all ranks."""
        return self.stop + (self.rank << 44)

    def key_at(self, row: int) -> Any:
        """Return the key of a row, which may be a spare."""
        count = len(self.keys)
        keys, place = (self.keys, row) if row < count else (self.spares, row - count)
        return listed(keys[place : place + 1])[0]


MAX_WIDENINGS = 4, 2
"""The most times that a task's spare samples, and its spare negatives, are multiplied by four."""


class OutOfSpares(Exception):
    """A fetcher's request for the same task with more spare samples."""


class OutOfSpareNegatives(Exception):
    """A fetcher's request for the same task with more spare negatives."""


class NeedsCaller(BaseException):
    """A request to redo a task on the caller's thread, where the global generators may be used.

    No `except Exception` may take it for a bad sample.
    """


class ReplayRecord(NamedTuple):
    """The data needed to read an iterable dataset again in the same order, and to verify that."""

    at_iter: Sequence[Any] | None = None
    """The states of the global generators that `iter(dataset)` drew from."""
    at_first_sample: Sequence[Any] | None = None
    """The states of the global generators that the first batch's samples drew from."""
    checksums: tuple[tuple[int, Sequence[int]], ...] = ()
    """The numbers, from 1, of a few samples, each with a checksum of each of its values."""


class WorkerStreamState(NamedTuple):
    """The progress of delivery from one worker's copy of an iterable dataset."""

    worker: int
    samples: int = 0
    snapshot: tuple[int, Any] | None = None
    """The dataset's latest `state_dict` that is not past `samples`, and the samples before it.

    `(0, None)` says that the dataset has one, but that none is early enough yet.
    """
    replay: ReplayRecord = ReplayRecord()
    batches: int = 0
    """The number of batches delivered since the iterator was made, which is not saved."""


class StreamTask(NamedTuple):
    """The work order for the next `size` samples of one worker's copy of an iterable dataset."""

    serial: int
    """The identifier of the pass over the dataset. A worker begins anew when it changes."""
    number: int
    """The number of this worker's batch. Asking again remakes that batch and all later ones."""
    retained: int
    """The number of the first batch that may yet be asked for again."""
    size: int
    pad_to: int
    seed: int | None
    pipe_seed: int | None
    epoch_stamp: EpochStamp
    resume: WorkerStreamState | None
    """The point at which the pass begins. Only tasks that may be its first carry this."""


class BadSample(NamedTuple):
    """A sample that could not be read, with the text of its error."""

    key: Any
    error: str
    is_negative: bool = False


class GeneratorUse(NamedTuple):
    """A private generator that has changed in a worker process, with two of its `frozen_state`s."""

    path: str
    worker: int
    start: bytes
    later: bytes


class Step(NamedTuple):
    """A part of making a batch, whose time `report()` shows."""

    name: str
    place: str = ""
    """The file and line of its code."""


class FetchResult(NamedTuple):
    """The batch that a fetcher made for a task, and what the loader must know about it."""

    batch: Any
    size: int
    """The number of samples, not counting padding. With 0 there is no batch."""
    keys: Keys | None = None
    """The keys of the batch's samples, if they differ from the task's."""
    bad_samples: Sequence[BadSample] = ()
    consumed: int = 0
    """The number of samples taken from an iterable dataset so far, with those lost to errors."""
    snapshot: tuple[int, Any] | None = None
    rows: Sequence[int] | None = None
    """The task's rows that `keys` came from."""
    negatives: Integers | None = None
    """The indices of the negatives. With them, `batch` is a pair of the batch and its negatives."""
    copied: Any = None
    """The event that marks the end of the batch's copy to a device, if one has begun."""
    generator_uses: Sequence[GeneratorUse] = ()
    replay: ReplayRecord | None = None
    """The worker's updated record of an iterable dataset, if this batch has added to it."""
    image_counts: Mapping[str, int] | None = None
    """What happened to deferred images: see `Scope.counts`."""
    cache_counts: Mapping[str, int] | None = None
    """What a worker process has done with the cache: see `SampleCache.counts`."""
    step_seconds: Mapping[Step, float] | None = None
    """The time of each step, if the batch was timed."""
    timing_weight: float = 1.0
    """The number of batches that a timed one stands for."""
    compile_spans: Sequence[tuple[float, float]] = ()
    """When the worker process has compiled kernels, if it ever has: see `CompileClock.spans`."""


class CacheReader(Protocol):
    """The cache's entries for one piece of deterministic work."""

    @property
    def is_full(self) -> bool: ...

    def get(self, sample: str, version: str, empty: Callable[[int], Array] = ...) -> Array | None:
        """Return an entry's read-only bytes and some padding, perhaps in an array from `empty`."""

    def put(self, sample: str, version: str, data: Array) -> None: ...

    @property
    def is_in_memory(self) -> bool:
        """Whether `get` returns entries where they lie, so that `notes` may hold addresses."""

    def notes(self, column: int, shape: tuple[int, int]) -> tuple[Integers, object]:
        """Return a column's own table, at first of zeros, and the owner of the entries' memory.

        The table lasts as long as the entries stay where they are.
        """

    def count_hits(self, count: int) -> None:
        """Count entries that were read by their noted addresses."""


class CacheableWork(NamedTuple):
    """The deterministic part of making a sample, which is `finish(read(index))`."""

    read: Callable[[Any], Any]
    finish: Callable[[Any], Any]
    identify: Callable[[Any], tuple[str, str]] | None
    """A function from an index to its sample's name and version, or None if reading is cheap."""
    depends_on: Any
    """The objects whose attributes and code decide the result."""


class CacheProvider(Protocol):
    run: str

    def take_counts(self) -> Mapping[str, int]: ...

    def namespace(self, description: str, user: str = "") -> CacheReader: ...

    def cached(self, work: CacheableWork) -> Callable[[Any], Any]: ...


Fetcher: TypeAlias = Callable[[Any], FetchResult]


class BatchMemory(Protocol):
    """The memory in which batches are delivered. What is made there needs no further copy."""

    def allocate(self, size: int) -> Array:
        """Return so many bytes for a part of the current batch."""

    def empty(self, site: Hashable, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a tensor, in this memory if those from the same site are delivered as they are."""

    def collating(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a `collate_fn` whose large new tensors come from `empty`."""


@runtime_checkable
class BundlingFetcher(Protocol):
    """A fetcher that can do several tasks for the Python overhead of one."""

    def together(self, tasks: Sequence[Task]) -> list[FetchResult] | None:
        """Return each task's result, or None if the tasks have to be done one by one."""

    def bytes_of(self, task: Task) -> int:
        """Return the size in bytes of the task's batch."""


class RowMonitor(Protocol):
    """A loop wrapper that shows a worker's parent which sample is being read, and can cancel."""

    def __call__(self, items: Iterable[T], rows: Iterable[int] | None = None, /) -> Iterator[T]:
        """Iterate over `items`, and show each one's row meanwhile: by default 0, 1 and so on."""


def unmonitored(items: Iterable[T], rows: Iterable[int] | None = None, /) -> Iterator[T]:
    """Iterate over `items` as the `RowMonitor` of the training process, which informs nobody."""
    return iter(items)


FIRST_NEGATIVE = 1 << 40
"""The offset added to a negative's index, where a row number has to stand for that negative."""


class Cursor(NamedTuple):
    """The record of what an iterator has delivered, which is all positions before `position`."""

    position: int = 0
    batches: int = 0
    ahead: tuple[tuple[int, int], ...] = ()
    """The spans of positions beyond `position` that were delivered out of turn."""
    streams: tuple[WorkerStreamState, ...] | None = None
    """The workers whose copy of an iterable dataset may have more, in the order of their turns."""
    errors: int = 0
    """The number of samples that were skipped or substituted."""
    left_out: int = 0
    """The number of batches in which every sample was skipped, which is not saved."""

    @property
    def delivered(self) -> int:
        """Return the number of positions that are done with, in or out of turn."""
        return self.position + sum(stop - start for start, stop in self.ahead)

    def after(self, task: Task, *, is_left_out: bool = False) -> Cursor:
        batches, left_out = self.batches + (not is_left_out), self.left_out + is_left_out
        if not self.ahead and task.start <= self.position:
            return Cursor(task.stop, batches, (), None, self.errors, left_out)
        spans = [(0, self.position)]
        for start, stop in sorted([*self.ahead, (task.start, task.stop)]):
            if start <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
            else:
                spans.append((start, stop))
        return Cursor(spans[0][1], batches, tuple(spans[1:]), None, self.errors, left_out)


def is_guess(task: object) -> bool:
    """Return whether a worker's task is for an epoch that has not begun."""
    return isinstance(task, Task) and task.is_guess


def listed(keys: Keys) -> Sequence[Any]:
    """Return keys as the Python objects that a dataset expects."""
    return keys.tolist() if isinstance(keys, np.ndarray) else keys


def is_stateful(value: object) -> bool:
    """Return whether a sampler or dataset can save its place. A module's state is its weights."""
    methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return methods and not isinstance(value, Module)
