"""The part of a loader that runs: its epochs, iterators, workers and memory."""

from __future__ import annotations

import copy
import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from .._cache.sample_cache import SampleCache
from .._compat.xla import XlaReader
from .._edits.editor import Editor
from .._edits.store import Edits
from .._engine.base import Progress
from .._engine.indexed import IndexedEngine
from .._fetch.buffers import BufferPool
from .._negatives.live_pool import LivePool, negative_spec
from .._plan.orders.identity import arranger_of
from .._plan.sampler_state import nested_samplers, resize_obstacle
from .._plan.weights import Weights, is_weighted
from .._samplers.live_grouping import LiveGrouping, check_fit
from .._tree.search import propagate_set_epoch
from .._types import Cursor, LiveSettings
from .._util.rng import mix, on_main_thread, preserve_rng
from .._workers.processes import ProcessPool
from .epochs import (
    batch_sampler_of,
    begin_epoch,
    count_batches,
    new_progress,
    plain_batch_sampler,
    sampler_of,
)
from .forecast import LengthForecast
from .iterator import Epoch, LoaderIterator, StatedLength, length_settings
from .rank_sync import RankSync
from .ranks import check_shardable, communicates, warn_if_uneven
from .report import Report, Statistics
from .timeline import EpochCounter
from .worker_setup import WorkerSetup, choose_workers, fetch_spec_of, start_workers

if TYPE_CHECKING:
    from .loader import DataLoader


class Session:
    """Holds no reference to its loader, so that dropping the loader stops the workers at once."""

    lock = threading.RLock()
    """Keeps changes apart from `iter()`. All loaders share it, so that a fork can renew it."""

    def __init__(self, edits: Edits, next_epoch: int, weights: Weights | None) -> None:
        self.settings = LiveSettings(None, edits)
        self.stats = Statistics()
        self.buffers = BufferPool()
        self.editor, self.rank_sync, self._xla = Editor(), RankSync(), XlaReader()
        self.weights = weights or Weights()
        self._grouping: LiveGrouping | None = None
        self._pool: LivePool | None = None
        self._sample_cache: SampleCache | None = None
        self.epochs = EpochCounter(next_epoch)
        self.is_superseded = False
        """Whether a trainer has made a copy to train on, and this one has not run since."""
        self._iterators: list[weakref.ref[LoaderIterator]] = []
        self._stated: StatedLength | None = None
        """What `len(loader)` has said of the next epoch."""
        self._beginning = 0
        """The calls of `iter()` that are under way."""
        self._deferred: list[Callable[[], None]] = []

    def inheritance(self) -> tuple[int, Weights, list[bytes]]:
        """What a loader that takes this one's place begins with."""
        return self.epochs.next_epoch, copy.copy(self.weights), list(self.rank_sync.waiting)

    def resize(self, loader: DataLoader[Any], size: Any) -> None:
        BatchSampler([], size, False)  # rejects what torch rejects, in torch's words
        current = plain_batch_sampler(loader)
        if current is not None and size == current.batch_size == loader.batch_size:
            return
        if obstacle := resize_obstacle(batch_sampler_of(loader)):
            raise ValueError(f"batch_size cannot be set to {size}: {obstacle}")
        assert current is not None
        # New ones, since wrappers and other loaders may share the old.
        sampler = current.sampler
        if arranger := arranger_of(sampler):
            self.grouping(loader)().check(size)
            sampler = arranger._resized(size)
        resized = BatchSampler(sampler, size, current.drop_last)
        with self.lock:
            vars(loader).update(
                batch_size=size,
                batch_sampler=resized,
                sampler=resized.sampler,
                drop_last=resized.drop_last,
            )
            self.settings.batch_sampler = resized

    def set_option(self, loader: DataLoader[Any], name: str, value: Any) -> None:
        before = getattr(loader._options, name)
        loader._set_options(**{name: value})
        self.settings.edits = loader._options.edits
        self.sample_cache(loader)  # a cache that is replaced gives its memory back
        if name == "negatives" and value is not before:
            try:
                negative_spec(loader)
                self.refresh(loader)
            except BaseException:
                loader._set_options(negatives=before)
                raise

    def sample_cache(self, loader: DataLoader[Any]) -> SampleCache | None:
        if (options := loader._options.cache) != (
            self._sample_cache and self._sample_cache.options
        ):
            self._sample_cache = None if options is None else SampleCache(options)
        return self._sample_cache

    def grouping(self, loader: DataLoader[Any]) -> LiveGrouping:
        if self._grouping is None:
            self._grouping = LiveGrouping(self.settings)
            self._grouping.refresh(loader)
        return self._grouping

    def _read_dataset(self, loader: DataLoader[Any]) -> None:
        """Have identities and negatives follow changes made directly to the dataset."""
        if self._grouping is not None:
            self._grouping.refresh(loader)
        negatives, pool = loader._options.negatives, self._pool
        if negatives is None:
            pool = None
        else:
            if pool is None or pool.options is not negatives:
                pool = LivePool(negatives, loader.dataset, self.settings)
            with preserve_rng():
                pool.refresh(loader)
        self.settings.negatives = self._pool = pool

    def iterate(
        self, loader: DataLoader[Any], rewound: LoaderIterator | None = None
    ) -> LoaderIterator:
        """Begin an epoch, with a new iterator unless one is to be `rewound`."""
        with self.lock:
            self._beginning += 1
        try:
            # No local holds the iterator, since an error that a dataset keeps holds this frame.
            return self._iterator_for(*self._begin(loader), rewound)
        finally:
            with self.lock:
                self._beginning -= 1
                while self._deferred and not self._beginning:
                    self._deferred.pop(0)()

    def _change(self, action: Callable[[], None]) -> None:
        """Make a change that restarts workers: now, or as soon as `iter()` has started its own."""
        with self.lock:
            if self._beginning:
                self._deferred.append(action)
            else:
                action()

    def _begin(self, loader: DataLoader[Any]) -> tuple[Epoch, WorkerSetup | None]:
        """The new epoch, and the persistent workers that it has taken the place of or over."""
        self.is_superseded, started = False, time.perf_counter()
        self._xla.begin_epoch(loader.persistent_workers)
        check_fit(loader)
        check_shardable(loader, self.rank_sync.seed)
        warn_if_uneven(loader)
        self._meet(loader)
        self._read_dataset(loader)
        kept: WorkerSetup | None = loader._iterator
        if kept is not None and not kept.workers.usable:
            kept.workers.close()
            kept = vars(loader)["_iterator"] = None
        if kept is not None:
            kept.workers.discard_all()

        restored = self.epochs.restored
        progress = restored or new_progress(
            loader, self.epochs.next_epoch, loader._options.seed, self.rank_sync.seed
        )
        epoch = begin_epoch(loader, progress, kept)
        self.epochs.begin(progress)
        self.editor.forget()
        vars(loader)["_iterator"] = epoch.crew if epoch.crew.persistent else None
        if restored is not None and restored.cursor.position and not epoch.engine.has_more():
            # It was saved after its last batch, at a time when nobody could know that.
            if not epoch.crew.persistent:
                epoch.crew.workers.close()
            if self.settings.epoch_stamp[0]:
                self._set_epoch(loader, self.epochs.next_epoch)
            self._stated = None
            return self._begin(loader)[0], kept

        self.stats.epochs += 1
        self.stats.waited += (setting_up := time.perf_counter() - started)
        self.stats.elapsed += setting_up
        self.stats.execution, self.stats.workers = epoch.crew.execution, epoch.crew.description
        epoch.stated, self._stated = self._stated, None
        return epoch, kept

    def _iterator_for(
        self, epoch: Epoch, kept: WorkerSetup | None, rewound: LoaderIterator | None
    ) -> LoaderIterator:
        # As in torch, persistent workers serve one iterator, which each iter() rewinds.
        live = self._live()
        iterator = next((i for i in live if kept and i.epoch.crew.workers is kept.workers), rewound)
        if iterator is not None:
            epoch.elders, iterator.epoch = iterator.epoch.elders, epoch
            return iterator
        epoch.elders, iterator = list(map(weakref.ref, self.running())), LoaderIterator(epoch)
        self._iterators = [weakref.ref(each) for each in (*live, iterator)]
        return iterator

    def _meet(self, loader: DataLoader[Any]) -> None:
        if communicates(loader):
            had_seed = self.rank_sync.seed is not None
            self.rank_sync.meet(loader, self.epochs.next_epoch)
            is_new = self.rank_sync.seed is not None and not had_seed
            if (
                is_new
                and self.epochs.restored is not None
                and not self.epochs.restored.cursor.delivered
            ):
                self.epochs.restored = None  # its order is yet to be drawn, and now has a seed

    def kept_seed(self, loader: DataLoader[Any]) -> int | None:
        """Persistent workers draw no new base seed, and must not on resuming either."""
        if loader._iterator is not None:
            return loader._iterator.base_seed
        return self.epochs.restored_seed if loader.persistent_workers else None

    def _live(self) -> list[LoaderIterator]:
        """The iterators that someone still holds, oldest first."""
        return [iterator for ref in self._iterators if (iterator := ref()) is not None]

    def running(self) -> list[LoaderIterator]:
        return [iterator for iterator in self._live() if not iterator.finished]

    def length(self, loader: DataLoader[Any], as_torch: Callable[[], int]) -> int:
        """The batches of the newest running epoch, or of the next."""
        running = [i.epoch for i in self.running() if not i.epoch.overtaken]
        progress = running[-1].progress if running else self.epochs.restored
        if progress is None:
            batches = self._next_length(loader)
        else:
            batches = None if progress.plan is None else progress.plan.batches(progress.cursor)
        batches = as_torch() if batches is None else batches
        if running:
            return running[-1].note_length(batches)
        size = getattr(plain_batch_sampler(loader), "batch_size", 1)
        self._stated = StatedLength(batches, length_settings(self.settings, size))
        return batches

    def _next_length(self, loader: DataLoader[Any]) -> int | None:
        """The batches of an epoch that has not begun. None leaves it to torch."""
        options, sampler, epochs = loader._options, sampler_of(loader), self.epochs
        shortened = self.settings.edits.excludes_any() or self.weights.tree is not None
        if not (shortened or options.distributed or arranger_of(sampler)):
            return None
        progress = new_progress(loader, epochs.next_epoch, options.seed, self.rank_sync.seed)
        if (plan := progress.plan) is None:
            return None
        count = functools.partial(count_batches, loader, progress)
        if plan.length_needs_order and (options.seed, self.rank_sync.seed) != (None, None):
            return count()
        if not (plan.length_needs_order and on_main_thread()) or communicates(loader):
            return plan.batches(progress.cursor, may_draw=False)
        forecast = epochs.forecast
        forecast = (
            forecast if forecast is not None and forecast.is_current else LengthForecast.now()
        )
        if isinstance(sampler, RandomSampler) or is_weighted(sampler):  # the others repeat no index
            epochs.forecast = forecast
        return forecast.preview(count, [loader.generator, getattr(sampler, "generator", None)])

    def set_epoch(self, loader: DataLoader[Any], epoch: int) -> None:
        self._change(functools.partial(self._set_epoch, loader, epoch))

    def _set_epoch(self, loader: DataLoader[Any], epoch: int) -> None:
        self.epochs.set_epoch(epoch)
        self.tell_epoch(loader, self.epochs.next_epoch)

    def tell_epoch(self, loader: DataLoader[Any], epoch: int) -> None:
        """Call `set_epoch` on the samplers and datasets that have one, in the workers too."""
        for sampler in nested_samplers(loader.sampler, loader.batch_sampler):
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)
        count = self.settings.epoch_stamp[0] + 1
        source = getattr(loader._options.negatives, "source", None)
        if propagate_set_epoch([loader.dataset, source], epoch) or count == 1:
            self.settings.epoch_stamp = count, epoch
            self.editor.forget()
            # Processes hear of it with their next job. Other workers may hold what is now stale.
            for iterator in self.running():
                if not isinstance(iterator.epoch.crew.workers, ProcessPool):
                    self._restart(loader, iterator)

    def refresh(self, loader: DataLoader[Any]) -> None:
        if (self._beginning or self.running()) and isinstance(loader.dataset, IterableDataset):
            raise RuntimeError(
                "refresh() cannot reach an iterable dataset in mid-epoch, because its samples "
                "cannot be read again. Call it between epochs, or after close()."
            )
        self._change(functools.partial(self._refresh, loader))

    def _refresh(self, loader: DataLoader[Any]) -> None:
        running = self.running()
        self.editor.forget()
        if self._sample_cache is not None:
            self._sample_cache.renew()
        self._pool = None  # and with it the fields that were found by reading every sample
        if running or self._grouping:
            self._read_dataset(loader)
        kept = loader._iterator
        vars(loader)["_iterator"] = None
        if kept is not None and not any(i.epoch.crew.workers is kept.workers for i in running):
            kept.workers.close()
        for iterator in running:
            self._restart(loader, iterator)
        if not running:
            self.stats.execution = None

    def _restart(self, loader: DataLoader[Any], iterator: LoaderIterator) -> None:
        epoch = iterator.epoch
        if isinstance(epoch.engine, IndexedEngine):
            crew = start_workers(loader, mix(epoch.crew.base_seed, 2))
            epoch.engine.successors, epoch.crew = crew.workers, crew
            self.stats.execution, self.stats.workers = crew.execution, crew.description
            if crew.persistent:
                vars(loader)["_iterator"] = crew

    def place(self) -> tuple[Progress, Cursor] | None:
        """Where a state saved now would stand. None before an epoch that has not begun."""
        if self.epochs.latest is not None:
            self._xla.warn_if_ahead()
        running = self.running()
        if len(running) > 1 or self.epochs.latest is None:
            progresses = [iterator.epoch.progress for iterator in running]
            running = [
                i for i, p in zip(running, progresses, strict=True) if not p.is_over(p.cursor)
            ]
        if len(running) > 1:
            raise RuntimeError(
                f"{len(running)} iterators of this loader are unfinished, so it is not clear which "
                "to save. Delete those that you are done with, or make the loader with "
                "with_info=True and call state_dict(after=info)."
            )
        if running and running[0].epoch.overtaken:
            warnings.warn(
                "Saving the place of an unfinished iterator, though a later epoch has ended. "
                "If it was only a peek, delete it first.",
                stacklevel=3,
            )
        if running:
            return running[0].epoch.progress, running[0].epoch.progress.cursor
        progress = self.epochs.current
        return None if progress is None else (progress, progress.cursor)

    def report(self, loader: DataLoader[Any]) -> Report:
        execution, workers = self.stats.execution, self.stats.workers
        if execution is None:
            execution = fetch_spec_of(loader).prepare(self.buffers).execution
            workers = choose_workers(loader, execution)[1]
        return self.stats.report(
            execution, workers, loader._options.edits, self.sample_cache(loader)
        )

    def load_kernels(self, loader: DataLoader[Any]) -> None:
        """Also those that would otherwise be loaded only once a run proves long."""
        fetch_spec_of(loader).prepare(self.buffers).warm_up(True)

    def close(self, loader: DataLoader[Any]) -> None:
        for iterator in self._live():
            iterator._shutdown_workers()
        if loader._iterator is not None:
            loader._iterator.workers.close()
            vars(loader)["_iterator"] = None
        self.buffers.clear()


if hasattr(os, "register_at_fork"):  # another thread may hold it, and the child has no such thread
    os.register_at_fork(after_in_child=lambda: setattr(Session, "lock", threading.RLock()))
