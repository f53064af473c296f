"""The iterator that `iter(loader)` returns, and the epoch that it delivers."""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._compat import xla
from .._compat.torch_data import BaseIterator
from .._engine.base import Engine, Progress
from .._types import Cursor, FetchResult
from .._util.messages import name_key
from .._workers.base import Job
from .batch_info import BatchInfo
from .options import Options
from .report import Statistics
from .stated_length import StatedLength, warn_if_short
from .worker_setup import WorkerSetup


@dataclass(eq=False, slots=True)
class Epoch:
    """One pass over the data: its engine and workers, and what it has yielded."""

    progress: Progress
    engine: Engine
    setup: WorkerSetup
    stats: Statistics
    options: Options
    revision: int
    """The revision of the loader's settings that the epoch has followed."""
    follow_changes: Callable[[Epoch], None]
    at_end: Callable[[], None]
    promised_samples: int | None
    """The length that an iterable dataset gave to `len(loader)`."""
    stated: StatedLength | None = None
    guess_ahead: Callable[[Epoch, int], None] | None = None
    """The call that starts on the next epoch, which is made once this one's end is planned."""
    release_workers: Callable[[WorkerSetup], None] | None = None
    """The call that lets the workers finish their guesses, if they were given any."""
    elders: list[weakref.ref[LoaderIterator]] = field(default_factory=list)
    """The iterators that were unfinished when this epoch began."""
    finished: bool = False
    overtaken: bool = False
    """Whether a later epoch has ended since this one was last used, as after a peek."""
    step_size: int = 0
    """The real rows of the last batch, with those of the other ranks."""
    yielded: int = 0
    put_back: int = 0
    """The number of yielded batches that were put back, and so no longer count as delivered."""
    is_moving: bool = False
    """Whether the epoch is getting another progress than the one that its engine has."""
    failed: tuple[Job[Any], Cursor] | None = None
    """The job whose error the latest `offer` raised, and the cursor after it."""
    _bad_negatives: set[int] = field(default_factory=set)
    last_used: float = field(default_factory=lambda: time.perf_counter())

    def offer(self) -> tuple[Job[Any], Cursor, Any]:
        """Return the next batch's job, the cursor after it and the item to yield, uncounted."""
        engine, settings, started = self.engine, self.progress.settings, time.perf_counter()
        self.failed = None
        while True:
            if (self.is_moving or self.revision != settings.revision) and not self.finished:
                self.follow_changes(self)
            progress = engine.progress
            delivery = None if self.finished or engine.workers.closed else engine.next()
            while engine.deaths:
                self.stats.record_death(engine.deaths.pop(0))
            if self.is_moving and not self.finished:  # by another thread, meanwhile
                continue
            if engine.planned_end is not None and self.guess_ahead and not self.finished:
                guess_ahead, self.guess_ahead = self.guess_ahead, None
                guess_ahead(self, engine.planned_end)
            if delivery is None:
                self._finish()
                raise StopIteration
            job, cursor, keys, pad_to, is_filler, step_size = delivery
            if type(job.outcome) is not FetchResult:
                self.failed = job, cursor
                raise job.outcome
            result: FetchResult = job.outcome
            if result.bad_samples:
                cursor = self._count_errors(job, result, cursor)
            if result.size or not result.bad_samples:
                break
            progress.cursor = cursor

        stats = self.stats
        if result.generator_uses and not self.setup.persistent:
            stats.repeats.record(result.generator_uses, progress.epoch)
        stats.observe(result)
        if self.setup.prefetcher is not None:
            result = self.setup.prefetcher.receive(result)
        item = result.batch if result.negatives is None else tuple(result.batch)
        if self.options.with_info:
            info = BatchInfo(keys, pad_to, progress, cursor, result.negatives, is_filler, job.task)
            item = (item, info) if result.negatives is None else (*item, info)
        self.step_size, self.overtaken = step_size or result.size, False
        self.yielded += 1
        if (
            self.promised_samples is not None
            and self.yielded - self.put_back > self.promised_samples
        ):
            warnings.warn(
                f"Length of IterableDataset was reported to be {self.promised_samples} (when "
                f"accessing len(dataloader)), but {self.yielded} batches have been fetched. "
                "If every worker yields the whole dataset, split it by get_worker_info().",
                stacklevel=3,
            )
        stats.batches += 1
        stats.samples += 0 if is_filler else result.size
        now = time.perf_counter()
        stats.count_wait(started, now, self.last_used)
        self.last_used = now
        return job, cursor, item

    def _count_errors(self, job: Job[Any], result: FetchResult, cursor: Cursor) -> Cursor:
        # One bad row may be drawn as a negative any number of times.
        new = [
            b for b in result.bad_samples if not (b.is_negative and b.key in self._bad_negatives)
        ]
        self._bad_negatives.update(bad.key for bad in new if bad.is_negative)
        self.stats.record(new)
        cursor = cursor._replace(errors=cursor.errors + len(new))
        if not result.size:
            self.stats.shortfall = (
                f"Epoch {self.progress.epoch} ended short of len(loader): "
                "a batch in which every sample was bad was left out."
            )
        if cursor.errors > self.options.max_errors:
            key, error, _ = result.bad_samples[-1]
            self.failed = job, cursor
            raise RuntimeError(
                f"{cursor.errors} samples have failed in this epoch, more than max_errors="
                f"{self.options.max_errors}. The last was at index {name_key(key)}, with {error}. "
                "loader.report() lists them. Repair the data, or raise max_errors."
            )
        return cursor

    def _finish(self) -> None:
        progress = self.progress
        if has_ended := not (self.finished or self.engine.workers.closed):
            progress.end = progress.cursor
            for reference in self.elders:
                if (elder := reference()) is not None:
                    elder.epoch.overtaken = True
        self.finished = True
        if has_ended and self.release_workers is not None:
            self.release_workers(self.setup)
        if not self.setup.persistent:
            self.setup.workers.close()
        if has_ended:
            self.stats.repeats.finished = progress.epoch
            if not self.stats.has_warned_of_length:
                self.stats.has_warned_of_length = warn_if_short(progress, self.stated)
            self.stats.judge_cache()
            self.at_end()

    def has_more(self) -> bool:
        """Return whether another batch is to come, waiting for the workers if need be."""
        if self.is_moving:
            self.follow_changes(self)
        return self.engine.has_more()

    def move_to(self, progress: Progress) -> None:
        """Have the next batch come from another progress. The caller holds the session's lock."""
        self.is_moving, self.progress, self.stated = True, progress, None
        progress.settings.revision += 1

    def note_length(self, batches: int) -> int:
        """Remember the first length that is given out under the current settings."""
        if self.stated is None or not self.stated.holds_under(self.progress.settings):
            self.stated = StatedLength.of(batches, self.progress.settings)
        return batches

    def stop(self) -> None:
        """End the epoch, and stop its workers even if they are persistent."""
        self.finished = True
        self.setup.workers.close()
        if self.progress.plan is not None:
            self.progress.plan.stop()


class LoaderIterator(BaseIterator):
    """The iterator over an epoch, which derives from torch's class since trainers test for that."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch

    def __next__(self) -> Any:
        epoch = self.epoch
        del self  # an error that a dataset keeps holds this frame, and must not hold the iterator
        try:
            job, cursor, item = epoch.offer()
        except Exception as error:
            xla.pass_on(error)
            # It is this call that `put_back` undoes, and not the one that gave a batch before.
            progress = epoch.engine.progress
            if not isinstance(error, StopIteration):
                progress.earlier = progress.cursor, *progress.earlier[:1]
            if epoch.failed is None:
                raise
            # In one line, or an interrupt could take the place of the error of a counted batch.
            job, cursor = epoch.failed
            job.outcome, progress.cursor = None, cursor; raise  # noqa: E702 # fmt: skip
        progress = epoch.engine.progress
        earlier = progress.cursor, *progress.earlier[:1]
        # One line without a call: no interrupt comes between counting a batch and returning it.
        job.outcome, progress.earlier, progress.cursor = None, earlier, cursor; return item  # noqa: E702 # fmt: skip

    def __len__(self) -> int:
        progress, dataset = self.epoch.progress, self.epoch.setup.config.dataset
        if progress.plan is None:
            return self.epoch.note_length(progress.settings.batches_of(len(dataset)))
        return self.epoch.note_length(progress.length())

    # The names by which code written for torch reaches the workers.

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        loader._get_iterator(rewound=self)

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return self.epoch.yielded

    @property
    def _workers(self) -> list[Any]:
        return self.epoch.setup._workers

    def _shutdown_workers(self) -> None:
        self.epoch.stop()
