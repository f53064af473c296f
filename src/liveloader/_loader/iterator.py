"""What `iter(loader)` returns."""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._compat import xla
from .._compat.torch_data import BaseIterator
from .._engine.base import Engine, Progress
from .._types import Cursor, FetchResult, LiveSettings
from .._util.messages import name_key
from .._workers.base import Job
from .batch_info import BatchInfo
from .report import Statistics
from .worker_setup import WorkerSetup


class StatedLength(NamedTuple):
    """What `len(loader)` has said of an epoch, and the settings under which it said so."""

    batches: int
    settings: object


@dataclass(eq=False, slots=True)
class Epoch:
    """One pass, and the options that it began with."""

    progress: Progress
    engine: Engine
    crew: WorkerSetup
    stats: Statistics
    with_info: bool
    max_errors: int
    length: Callable[[], int]
    """torch's answer to `len`, for when the engine has none."""
    promised_samples: int | None
    """The length that an iterable dataset gave to `len(loader)`."""
    at_end: Callable[[], None]
    stated: StatedLength | None = None
    elders: list[weakref.ref[LoaderIterator]] = field(default_factory=list)
    """The iterators that were unfinished when it began."""
    finished: bool = False
    overtaken: bool = False
    """Whether a later epoch has ended since this one was last used, as after a peek."""
    step_size: int = 0
    """The real rows of the last batch, with those of the other ranks."""
    earlier: tuple[Cursor, Cursor] = field(init=False)
    """The cursors before the last batch, and before the one before it."""
    yielded: int = 0
    failed: tuple[Job[Any], Cursor] | None = None
    """The job whose error the latest `offer` raised, and the cursor after it."""
    _left_out: int = 0
    _bad_negatives: set[int] = field(default_factory=set)
    _last_delivery: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self.earlier = self.progress.cursor, self.progress.cursor

    def offer(self) -> tuple[Job[Any], Cursor, Any]:
        """The next batch's job, the cursor after it, and what to yield. The cursor stays put."""
        engine, progress, started = self.engine, self.progress, time.perf_counter()
        self.failed = None
        while True:
            delivery = None if self.finished or engine.closed else engine.next()
            while engine.deaths:
                self.stats.record_death(engine.deaths.pop(0))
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
            progress.cursor, self._left_out = cursor, self._left_out + 1

        stats = self.stats
        if result.generator_uses and not self.crew.persistent:
            stats.repeats.record(result.generator_uses, progress.epoch)
        if self.crew.prefetcher is not None:
            result = self.crew.prefetcher.receive(result)
        item = result.batch if result.negatives is None else tuple(result.batch)
        if self.with_info:
            info = BatchInfo(keys, pad_to, progress, cursor, result.negatives, is_filler)
            item = (item, info) if result.negatives is None else (*item, info)
        self.step_size, self.overtaken = step_size or result.size, False
        self.yielded += 1
        if self.promised_samples is not None and self.yielded > self.promised_samples:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self.promised_samples} (when "
                f"accessing len(dataloader)), but {self.yielded} batches have been fetched. "
                "If every worker yields the whole dataset, split it by get_worker_info().",
                stacklevel=3,
            )
        stats.batches += 1
        stats.samples += 0 if is_filler else result.size
        now = time.perf_counter()
        stats.waited += now - started
        stats.elapsed += now - self._last_delivery
        self._last_delivery = now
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
        if cursor.errors > self.max_errors:
            key, error, _ = result.bad_samples[-1]
            self.failed = job, cursor
            raise RuntimeError(
                f"{cursor.errors} samples have failed in this epoch, more than max_errors="
                f"{self.max_errors}. The last was at index {name_key(key)}, with {error}. "
                "loader.report() lists them. Repair the data, or raise max_errors."
            )
        return cursor

    def _finish(self) -> None:
        progress = self.progress
        if has_ended := not (self.finished or self.engine.closed):
            progress.end = progress.cursor
            for reference in self.elders:
                if (elder := reference()) is not None:
                    elder.epoch.overtaken = True
        self.finished = True
        if not self.crew.persistent:
            self.crew.workers.close()
        if has_ended:
            self.stats.repeats.finish(progress.epoch)
            self._warn_if_short()
            self.at_end()

    def note_length(self, batches: int) -> int:
        """Remember the first length that is given out under the current settings."""
        settings = self.progress.settings
        if self.stated is None or self.stated.settings != length_settings(settings):
            self.stated = StatedLength(batches, length_settings(settings))
        return batches

    def _warn_if_short(self) -> None:
        plan, settings = self.progress.plan, self.progress.settings
        delivered = stated = self.progress.cursor.batches
        if plan is not None and plan.order.is_predictable:
            stated += self._left_out
        is_estimate = plan is None or not plan.is_length_exact
        if is_estimate and self.stated and self.stated.settings == length_settings(settings):
            stated = max(stated, self.stated.batches)
        if delivered < stated and not self.stats.has_warned_of_length:
            self.stats.has_warned_of_length = True
            warnings.warn(
                f"Epoch {self.progress.epoch} ended after {delivered} batches, but len(loader) was "
                f"{stated}. {self._why_short()} A schedule that counts on the length will not end.",
                stacklevel=5,
            )

    def _why_short(self) -> str:
        if self._left_out:
            return 'Batches of only bad samples were left out, as on_error="substitute" avoids.'
        if self.progress.plan is None:
            return (
                "Each worker batches its own share of an iterable dataset, and drop_last drops "
                "from each; or the dataset's __len__ counts samples that this rank does not get."
            )
        if self.progress.settings.edits.excludes_any():
            return "How many of this sampler's indices are excluded cannot be known beforehand."
        return "The sampler gave fewer indices than its __len__ says."


def length_settings(settings: LiveSettings, batch_size: int | None = None) -> object:
    """What the user may change that makes an earlier `len(loader)` out of date."""
    return batch_size or settings.batch_size, len(settings.edits.excluded())


class LoaderIterator(BaseIterator):
    """Delivers an epoch. It derives from torch's class only because trainers test for that."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch

    def __next__(self) -> Any:
        epoch = self.epoch
        del self  # an error that a dataset keeps holds this frame, and must not hold the iterator
        try:
            job, cursor, item = epoch.offer()
        except Exception as error:
            xla.pass_on(error)
            if epoch.failed is None:
                raise
            # In one line, or an interrupt could take the place of the error of a counted batch.
            job, cursor = epoch.failed
            job.outcome, epoch.progress.cursor = None, cursor; raise  # noqa: E702 # fmt: skip
        progress, earlier = epoch.progress, (epoch.progress.cursor, epoch.earlier[0])
        # One line without a call: no interrupt comes between counting a batch and returning it.
        job.outcome, epoch.earlier, progress.cursor = None, earlier, cursor; return item  # noqa: E702 # fmt: skip

    @property
    def finished(self) -> bool:
        return self.epoch.finished

    @property
    def step_size(self) -> int:
        return self.epoch.step_size

    def place_before(self, batches: int) -> tuple[Progress, Cursor]:
        """Without the last one or two batches, for a trainer that has not used them."""
        return self.epoch.progress, self.epoch.earlier[batches - 1]

    def __len__(self) -> int:
        epoch, plan = self.epoch, self.epoch.progress.plan
        length = epoch.length() if plan is None else plan.batches(epoch.progress.cursor)
        return epoch.note_length(length)

    # The names by which code written for torch reaches the workers.

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        loader._session.iterate(loader, rewound=self)

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return self.epoch.yielded

    @property
    def _workers(self) -> list[Any]:
        return self.epoch.crew._workers

    def _shutdown_workers(self) -> None:
        self.epoch.finished = True
        self.epoch.crew._shutdown_workers()
        self.epoch.engine.close()
