"""The fetcher that makes batches sample by sample, as torch does."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.utils.data import default_collate

from .._collation.padding import least_lengths
from .._collation.sequences import explain_unequal_lengths
from .._edits.applying import (
    RowEdits,
    edited_sample,
    edits_by_row,
    is_replaced_whole,
    needs_sample,
    read_samples,
)
from .._negatives.fetcher import NegativeSpec
from .._tree.epochs import in_epochs_of
from .._tree.parts import file_of, reads_in_batches
from .._types import (
    FIRST_NEGATIVE,
    MAX_WIDENINGS,
    BadSample,
    CacheProvider,
    EpochStamp,
    FetchResult,
    OnError,
    OutOfSpares,
    RowMonitor,
    Task,
    listed,
)
from .._util.fields import only_fields, unshared
from .._util.messages import add_note, name_key, name_keys
from .._util.rng import mix, mix_each
from .._util.stopwatch import call_step
from .deferral import collate_in_slots
from .seeding import BATCH, SAMPLE, Seed, SparingSeeding

_REMEDY = 'To go on without such samples, pass on_error="skip" or "substitute".'


@dataclasses.dataclass(frozen=True)
class FetchOptions:
    """The dataset and the loader's options, as far as fetchers need them."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    fuse: bool
    on_error: OnError
    epoch_stamp: EpochStamp
    negatives: NegativeSpec | None = None
    fields: Sequence[Any] | None = None
    """The fields to deliver, or None for all."""
    cache: CacheProvider | None = None
    reads_negatives: bool = False
    may_compile: bool = True
    """Whether a worker may take the seconds that compiling a kernel needs."""
    fuses_unlike_parts: bool = False
    """Whether a concatenation's parts are fused one by one, if they cannot be together.

    That gives their random steps the fused stream, so it is kept from released seeded streams.
    """

    def tolerated_errors(self) -> tuple[type[Exception], ...]:
        """Return the errors of a fused read after which `on_error` judges each sample alone.

        They come from a block that cannot be fetched or decoded. A changed file is neither.
        """
        return () if self.on_error == "raise" else (OSError, ValueError)


class Reading(NamedTuple):
    """The way to read a task's samples: `read(items[i])` is the sample of row `i`."""

    items: Sequence[Any]
    read: Callable[[Any], Any]
    read_instead: Callable[[Any, int], Any] | None = None
    """A function that reads a substitute key for a position, in place of the dataset."""
    read_replaced: Callable[[int, int], Any] | None = None
    """A function that reads a row with its edits before the transform, in place of the dataset."""


Reader: TypeAlias = Callable[[Task], Reading]


def plain_reader(read: Callable[[Any], Any]) -> Reader:
    return lambda task: Reading(listed(task.keys), read)


def padded(samples: list[Any], size: int) -> list[Any]:
    if size <= len(samples):
        return samples
    return [*samples, *(unshared(samples[-1]) for _ in range(size - len(samples)))]


def collate(options: FetchOptions, samples: Any, lengths: Mapping[Any, int] | None = None) -> Any:
    earlier = least_lengths.set(lengths)
    try:
        return call_step(options.collate_fn, samples if options.batched else samples[0])
    except RuntimeError as error:
        if options.collate_fn is default_collate or options.collate_fn is collate_in_slots:
            explain_unequal_lengths(error, samples)
        raise
    finally:
        least_lengths.reset(earlier)


class SampleFetcher:
    """A fetcher that reads a task's samples, handles the bad ones and collates the rest."""

    def __init__(self, options: FetchOptions, reader: Reader | None, monitor: RowMonitor) -> None:
        """Read with `reader`, or else from the dataset itself."""
        self.options, self._dataset = options, options.dataset
        self._reader = reader or plain_reader(functools.partial(operator.getitem, self._dataset))
        self._monitor = monitor
        self._seeding = SparingSeeding(self._dataset, monitor)
        may_batch = reader is None and options.batched
        self._reads_batches = {
            seeded: may_batch and reads_in_batches(self._dataset, in_any_order=seeded)
            for seeded in (False, True)
        }

    def __call__(self, task: Task) -> FetchResult:
        return in_epochs_of(task, self._seeded) if task.dataset_epochs else self._seeded(task)

    def _seeded(self, task: Task) -> FetchResult:
        if not task.seeded:
            return self._fetch(task)
        return self._seeding.fetch(functools.partial(self._fetch, task))

    def _fetch(self, task: Task, seed: Seed | None = None) -> FetchResult:
        read = self._read_batch if self._reads_batches[task.seeded] else self._read_singly
        samples, rows, bad = read(task, seed)
        keys = None if rows is None else [task.key_at(row) for row in rows]
        if bad and not keys:
            return FetchResult(None, 0, [], bad)
        if seed is not None:
            seed(mix(task.seed, BATCH, task.batch_number))
        if (fields := self.options.fields) is not None:
            samples = [only_fields(sample, fields) for sample in samples]
        try:
            batch = collate(self.options, samples, task.pad_lengths)
        except Exception as error:
            add_note(error, f"Raised while collating the samples {name_keys(keys or task.keys)}.")
            if task.patches:
                add_note(error, "Some are edited. If the dataset has changed since, revert them.")
            raise
        return FetchResult(batch, len(task.keys if keys is None else keys), keys, bad, rows=rows)

    def _read_singly(
        self, task: Task, seed: Seed | None
    ) -> tuple[Any, list[int] | None, list[BadSample]]:
        """Return what to collate, its rows if bad samples changed them, and the bad samples."""
        items, read, read_instead, read_replaced = reading = self._reader(task)
        edits = edits_by_row(task.patches) if task.patches else {}
        seeds = mix_each(task.seed, SAMPLE, last=task.positions) if seed else []

        def read_seeded(row: int) -> Any:
            seed(seeds[row])  # type: ignore[misc]
            return read(items[row])

        def read_row(row: int, place: int | None = None) -> Any:
            """Read a row, perhaps as the substitute for the row `place`."""
            position = int(task.positions[row if place is None else place])
            if seed is not None:
                seed(seeds[row if place is None else place])
            if task.fatal:
                self._refuse_fatal(task, row, edits.get(row, ()))

            def plainly() -> Any:
                if place is None:
                    return read(items[row])
                key = task.key_at(row)
                return self._dataset[key] if read_instead is None else read_instead(key, position)

            if row not in edits:
                return plainly()
            replaced = read_replaced and functools.partial(read_replaced, row, position)
            return edited_sample(self._dataset, task.key_at(row), edits[row], plainly, replaced)

        if edits or seed or task.fatal:
            reading = Reading(range(len(items)), read_row if edits or task.fatal else read_seeded)
        samples, rows, bad = self._read_each(task, reading, read_row)
        return padded(samples, task.pad_to) if samples else samples, rows, bad

    def _read_batch(
        self, task: Task, seed: Seed | None
    ) -> tuple[Any, list[int] | None, list[BadSample]]:
        """Read through `__getitems__`, whose result perhaps only `collate_fn` understands."""
        edits = edits_by_row(task.patches)

        def read_rows(rows: list[int]) -> Any:
            if seed is not None:
                seed(mix(task.seed, SAMPLE, task.batch_number))
            keys = [task.key_at(row) for row in rows]
            if edits.keys().isdisjoint(rows):
                return self._dataset.__getitems__(keys)
            needed = [row for row in rows if needs_sample(edits.get(row, ()))]
            take = iter(read_samples(self._dataset, [task.key_at(r) for r in needed])).__next__
            return [
                edited_sample(self._dataset, key, edits.get(row, ()), take, in_batches=True)
                for row, key in zip(rows, keys, strict=True)
            ]

        rows = list(range(len(task.keys)))
        try:
            if not task.is_isolated:
                return read_rows(padded(rows, task.pad_to)), None, []
        except Exception as error:
            if self.options.on_error == "raise":
                which = name_keys(task.keys)
                add_note(error, f"Raised while reading the samples {which}. {_REMEDY}")
                raise

        def read_alone(row: int, place: int | None = None) -> Any:
            self._refuse_fatal(task, row, edits.get(row, ()))
            return read_rows([row])

        _, usable, bad = self._read_each(task, Reading(rows, read_alone), read_alone)
        rows = rows if usable is None else usable
        return read_rows(padded(rows, task.pad_to)) if rows else None, usable, bad

    def _monitored_row(self, task: Task, row: int) -> int:
        """Return the number by which the training process knows a row."""
        return FIRST_NEGATIVE + int(task.keys[row]) if self.options.reads_negatives else row

    def _refuse_fatal(self, task: Task, row: int, edits: RowEdits) -> None:
        cause = task.fatal and task.fatal.get(self._monitored_row(task, row))
        if cause and not is_replaced_whole(edits):
            raise RuntimeError(
                "DataLoader worker exited unexpectedly twice while reading the sample at index "
                f"{name_key(task.key_at(row))}: {cause}"
            )

    def _read_each(
        self, task: Task, reading: Reading, read_instead: Callable[[int, int], Any]
    ) -> tuple[list[Any], list[int] | None, list[BadSample]]:
        samples: list[Any] = []
        errors: dict[int, Exception] = {}
        read, monitored = reading.read, None
        if self.options.reads_negatives:
            monitored = (self._monitored_row(task, row) for row in range(len(task.keys)))
        for item in self._monitor(reading.items, monitored):
            try:
                samples.append(read(item))
            except Exception as error:
                if self.options.on_error == "raise":
                    key = task.key_at(len(samples))
                    which = name_key(key) + self._file_note(key, error)
                    add_note(error, f"Raised while reading the sample at index {which}. {_REMEDY}")
                    raise
                errors[len(samples)] = error.with_traceback(None)
                samples.append(None)
        if not errors:
            return samples, None, []

        rows = list(range(len(samples)))
        good = [row for row in rows if row not in errors]
        bad = [self._bad_sample(task.key_at(row), error) for row, error in errors.items()]
        if self.options.on_error == "skip":
            return [samples[row] for row in good], good, bad
        for row, failure in errors.items():
            rows[row], samples[row] = self._substitute(task, row, good, read_instead, failure)
        return samples, rows, bad

    def _bad_sample(self, key: Any, error: Exception) -> BadSample:
        return BadSample(key, f"{type(error).__name__}: {error}{self._file_note(key, error)}")

    def _file_note(self, key: Any, error: Exception) -> str:
        path = file_of(self._dataset, key)
        return "" if path is None or path in str(error) else f", from {path}"

    def _substitute(
        self,
        task: Task,
        row: int,
        good: Sequence[int],
        read: Callable[[int, int], Any],
        error: Exception,
    ) -> tuple[int, Any]:
        """Return a row and its sample to replace a bad one, from keys that the sampler gave."""
        spares = range(len(task.keys), len(task.keys) + len(task.spares))
        # A group that has no good sample takes one spare for all, and so is still of one identity.
        group = range(start := row - row % (task.group_size or 1), start + task.group_size)
        first = mix(task.seed, int(task.positions[start])) % max(1, len(spares))
        mates = [other for other in (*group[row - start :], *group) if other in good]
        others = [*mates, *spares[first:], *spares[:first], *good]
        if ends := task.source_ends:
            source = bisect.bisect_right(ends, task.key_at(row))
            others.sort(key=lambda other: bisect.bisect_right(ends, task.key_at(other)) != source)
        for other in self._monitor(others, others):
            try:
                return other, read(other, row)
            except Exception:
                continue
        if task.widened[0] < MAX_WIDENINGS[0]:
            raise OutOfSpares
        key = name_key(task.key_at(row))
        add_note(error, f"Raised at index {key}, and no sample tried in its place could be read.")
        raise error
