"""What `iter(loader)` returns."""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from .._engine import Engine, Progress
from .._messages import name_key
from .._types import Cursor, Made
from . import xla
from .crew import Crew
from .info import BatchInfo
from .report import Journal


class Epoch(NamedTuple):
    """One pass, and the options that it began with."""

    progress: Progress
    engine: Engine
    crew: Crew
    with_info: bool
    max_errors: int
    length: Callable[[], int]
    """torch's answer to `len`, for when the engine has none."""
    promised_samples: int | None
    """The length that an iterable dataset gave to `len(loader)`."""
    at_end: Callable[[], None]


class LoaderIterator(_BaseDataLoaderIter):
    """Delivers an epoch. It derives from torch's class only because trainers test for that."""

    def __init__(self, epoch: Epoch, journal: Journal, elders: Sequence[LoaderIterator]) -> None:
        self._journal = journal
        self._elders = [weakref.ref(elder) for elder in elders]
        self.begin(epoch)

    def begin(self, epoch: Epoch) -> None:
        self.epoch = epoch
        self.finished = False
        self._earlier = epoch.progress.cursor, epoch.progress.cursor
        self.step_size = 0
        """The real rows of the last batch, with those of the other ranks."""
        self._num_yielded, self._last_delivery = 0, time.perf_counter()
        self._bad_negatives: set[int] = set()
        self.overtaken = False
        """Whether a later epoch has ended since this one was last used, as after a peek."""

    def __next__(self) -> Any:
        try:
            return self._deliver()
        except Exception as error:
            xla.pass_on(error)
            raise

    def _deliver(self) -> Any:
        epoch, journal, started = self.epoch, self._journal, time.perf_counter()
        cursor = epoch.progress.cursor
        while True:
            delivery = None if self.finished or epoch.crew.workers.closed else epoch.engine.next()
            if delivery is None:
                self._finish()
                raise StopIteration
            made, keys, pad_to, is_filler, step_size = delivery
            if made.bad_samples:
                self._count_errors(made)
            if made.size or not made.bad_samples:
                break

        if made.generator_uses and not epoch.crew.persistent:
            journal.repeats.record(made.generator_uses, epoch.progress.epoch)
        if epoch.crew.courier is not None:
            made = epoch.crew.courier.receive(made)
        self._earlier, self.step_size = (cursor, self._earlier[0]), step_size or made.size
        self._num_yielded += 1
        self.overtaken = False
        journal.batches += 1
        journal.samples += 0 if is_filler else made.size
        now = time.perf_counter()
        journal.waited += now - started
        journal.elapsed += now - self._last_delivery
        self._last_delivery = now
        if epoch.promised_samples is not None and self._num_yielded > epoch.promised_samples:
            warnings.warn(
                f"Length of IterableDataset was reported to be {epoch.promised_samples} (when "
                f"accessing len(dataloader)), but {self._num_yielded} batches have been fetched. "
                "If every worker yields the whole dataset, split it by get_worker_info().",
                stacklevel=3,
            )
        if not epoch.with_info:
            return made.batch if made.negatives is None else tuple(made.batch)
        info = BatchInfo(keys, pad_to, epoch.progress, made.negatives, is_filler)
        return (made.batch, info) if made.negatives is None else (*made.batch, info)

    def place_before(self, batches: int) -> tuple[Progress, Cursor]:
        """Without the last one or two batches, for a trainer that has not used them."""
        return self.epoch.progress, self._earlier[batches - 1]

    def __len__(self) -> int:
        progress = self.epoch.progress
        return (
            self.epoch.length() if progress.plan is None else progress.plan.batches(progress.cursor)
        )

    def _count_errors(self, made: Made) -> None:
        progress = self.epoch.progress
        # One bad row may be drawn as a negative any number of times.
        new = [b for b in made.bad_samples if not (b.is_negative and b.key in self._bad_negatives)]
        self._bad_negatives.update(bad.key for bad in new if bad.is_negative)
        self._journal.record(new)
        progress.errors += len(new)
        if not made.size:
            self._journal.shortfall = (
                f"Epoch {self.epoch.progress.epoch} ended short of len(loader): "
                "a batch in which every sample was bad was left out."
            )
        if progress.errors > self.epoch.max_errors:
            key, error, _ = made.bad_samples[-1]
            raise RuntimeError(
                f"{progress.errors} samples have failed in this epoch, more than max_errors="
                f"{self.epoch.max_errors}. The last was at index {name_key(key)}, with {error}. "
                "loader.report() lists them. Repair the data, or raise max_errors."
            )

    def _finish(self) -> None:
        progress, crew = self.epoch.progress, self.epoch.crew
        if has_ended := not (self.finished or crew.workers.closed):
            progress.end = progress.cursor
            self._journal.repeats.finish(progress.epoch)
            for reference in self._elders:
                if (elder := reference()) is not None:
                    elder.overtaken = True
        self.finished = True
        if not crew.persistent:
            crew.workers.close()
        if has_ended:
            self.epoch.at_end()

    # The names by which code written for torch reaches the workers.

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        loader._runtime.iterate(loader, rewound=self)

    @property
    def _workers(self) -> list[Any]:
        return self.epoch.crew._workers

    def _shutdown_workers(self) -> None:
        self.finished = True
        self.epoch.crew._shutdown_workers()
        self.epoch.engine.close()
