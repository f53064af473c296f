"""The part of a loader that runs: its epochs, iterators and workers."""

from __future__ import annotations

import copy
import functools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch.utils.data import BatchSampler

from .._compat.frames import users_line
from .._compat.xla import XlaReader
from .._edits.editor import Editor, EditScope
from .._edits.weights import Weights
from .._engine.base import EarlierPasses, Engine, Progress
from .._engine.indexed import IndexedEngine
from .._engine.streamed import StreamedEngine
from .._fetch.stream import StreamFetcher
from .._negatives.live_pool import LivePool
from .._plan.batchers import EpochSpec, Rank
from .._plan.plan import Plan
from .._plan.rebuilding.resizing import UNBATCHED
from .._plan.sampler_state import nested_samplers
from .._plan.samplers import as_planned, batcher_for, check_fit
from .._plan.settings import LiveSettings, TaskOptions
from .._tree.search import propagate_set_epoch
from .._util.rng import preserve_rng
from .._workers.processes import ProcessPool
from . import datapipes
from .advice import advice
from .budgets import live_budget
from .config import WORKER_OPTIONS, LoaderConfig
from .epoch_counter import EpochCounter, epoch_numbers, fix_dataset_epochs
from .file_watch import FileWatch
from .iterator import Epoch, LoaderIterator
from .next_epoch import NextEpochPrefetcher, may_guess
from .observations import Observations
from .own_samplers import OwnSamplers
from .ranks import RankSync, check_shardable, communicates, rank_in, warn_if_uneven
from .report import Report, Statistics
from .sampler_description import SamplerDescriptions
from .seeds import order_seed, restart_seed, seed_epoch, worker_seed
from .stated_length import StatedLength
from .worker_setup import WorkerManager, WorkerSetup, choose_workers


class Session:
    """The running state of one loader, which it knows only by its latest config.

    Every change arrives as a new revision of the settings, which each epoch follows at its next
    `next()`, on the thread that iterates. So a change may be made from any thread, at any time.
    """

    lock = threading.RLock()
    """The lock under which a config is published. Loaders share it, so that a fork can renew it."""
    alive: ClassVar[weakref.WeakSet[Session]] = weakref.WeakSet()
    """The sessions of this process, which all follow when a dataset's files change."""

    def __init__(self, config: LoaderConfig, next_epoch: int, weights: Weights | None) -> None:
        self.settings, self.stats = LiveSettings(None, config.options.edits), Statistics()
        self.workers = WorkerManager(self.settings, self.stats)
        self.ahead = NextEpochPrefetcher(self.workers.guesses)
        self.editor, self.rank_sync, self.xla = Editor(), RankSync(), XlaReader()
        self.weights = weights or Weights()
        self.own_samplers, self._made_at = OwnSamplers(), users_line()
        self.epochs = EpochCounter(next_epoch)
        self.descriptions, self.files = SamplerDescriptions(), FileWatch()
        self.is_superseded = False
        """Whether a trainer has made a copy to train on, and this loader has not run since."""
        self._negative_pool: tuple[int, LivePool] | None = None
        self._iterators: list[weakref.ref[LoaderIterator]] = []
        self.stated: StatedLength | None = None
        """The length that `len(loader)` has given for the next epoch."""
        self._beginning = 0
        """The number of calls of `iter()` that are under way."""
        self.check(config)
        self._publish(config)
        with self.lock:
            self.alive.add(self)

    def check(self, config: LoaderConfig) -> None:
        check_fit(config.dataset, config.sampler, config.batch_sampler)
        check_shardable(config, self.rank_sync.seed)

    def inheritance(self) -> tuple[int, Weights, list[bytes]]:
        """Return what a loader that takes this one's place begins with."""
        self.own_samplers.follow_epochs(self.config)
        return self.epochs.next_epoch, copy.copy(self.weights), list(self.rank_sync.waiting)

    # Changes

    def configure(self, config: LoaderConfig) -> None:
        """Take in the loader's attributes, if they have changed. The caller holds the lock."""
        if not all(map(operator.is_, config, self.config)):
            if not config.starts_same_workers(self.config):
                self.stats.seen = None
            self._publish(config)

    def _publish(self, config: LoaderConfig) -> None:
        self.config, plain = config, config.plain_batch_sampler
        if plain is not None or not config.is_batched:
            self.settings.batch_sampler = plain
        elif config.is_iterable and config.batch_size is not None:
            self.settings.batch_sampler = BatchSampler([], config.batch_size, config.drop_last)
        options, sampling = config.options, (config.key_sampler, self.weights)
        self.settings.edits = edits = options.edits
        self.settings.budget = budget = live_budget(config, self.settings.budget)
        self.edit_scope = EditScope(
            config.dataset, edits, options.label_field, options.seed, *sampling, budget
        )
        self.workers.follow_cache(config)
        self.settings.revision += 1

    def check_option(self, name: str, config: LoaderConfig) -> None:
        """Raise `ValueError` unless an option's new value could show in the very next batch."""
        if name == "negatives":
            self.workers.fetch_spec(config)
        needs_workers = name in WORKER_OPTIONS and name not in ("cache", "label_field")
        is_fixed = name in ("seed", "distributed") or (config.is_iterable and needs_workers)
        begun = [each.epoch.progress for each in self.running() if not each.epoch.overtaken]
        if name in ("seed", "distributed") and self.epochs.restored is not None:
            begun.append(self.epochs.restored)
        if is_fixed and not all(progress.is_over(progress.cursor) for progress in begun):
            raise ValueError(
                f"{name} cannot be changed in the middle of this epoch, since its "
                f"{'workers read a stream' if needs_workers else 'order depends on it'}. Assign it "
                "between epochs, or end this one with close() and set_epoch()."
            )
        if begun:
            check_shardable(config, self.rank_sync.seed)
            self._task_options(config)

    def resized(self, size: int) -> tuple[Any, bool]:
        """Return a batch sampler of this size, and whether running epochs begin anew with it.

        It is a new one, since wrappers and other loaders may share the old one.
        """
        config, begins_anew = self.config, False
        if not config.is_batched:
            raise ValueError(f"batch_size cannot be set to {size}: {UNBATCHED}")
        if (planned := as_planned(config.key_sampler)) is not None:
            sampler = planned._resized(size, self._epoch_spec(config, None, None, Rank()))
        else:
            running = [each.epoch.progress for each in self.running()]
            sampler, begins_anew = self.own_samplers.resized(config, size, running, self.epochs)
        if config.has_own_batches:
            return sampler, begins_anew
        return BatchSampler(sampler, size, config.index_sampler.drop_last), begins_anew

    def set_epoch(self, epoch: int) -> None:
        with self.lock:
            self.epochs.set_epoch(epoch)
        self.propagate_epoch(self.epochs.next_epoch)

    def propagate_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the samplers and datasets that have one, in the workers too."""
        config = self.config
        for sampler in nested_samplers(config.sampler, config.batch_sampler):
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)
        count = self.settings.epoch_stamp[0] + 1
        source = getattr(config.options.negatives, "source", None)
        if propagate_set_epoch([config.dataset, source], epoch) or count == 1:
            self.editor.forget()
            with self.lock:
                self.settings.epoch_stamp = count, epoch
                self.settings.revision += 1

    def refresh(self, *, rereads: bool = True) -> None:
        """Outdate all that was read from the dataset, and read what the samplers need again."""
        with self.lock:
            running = self.running()
            if (running or self._beginning) and self.config.is_iterable:
                raise RuntimeError(
                    "refresh() cannot reach an iterable dataset in mid-epoch, because its samples "
                    "cannot be read again. Call it between epochs, or after close()."
                )
            if rereads and self.settings.budget is not None:
                self.settings.budget.source.refresh()
            for progress in (iterator.epoch.progress for iterator in running if rereads):
                if progress.plan is not None and not progress.is_outdated:
                    progress.plan.order.refresh(self.config.options.label_field)
            self.outdate()

    def outdate(self) -> None:
        """Drop what was learnt from the dataset, and the workers' copies of it. Hold the lock."""
        self.editor.forget()
        if self.workers.cache is not None:
            self.workers.cache.renew()
        self.workers.guesses.clear()
        self.workers.refreshes += 1
        self.settings.revision += 1
        self.stats.seen = None
        if not (self._beginning or self._user_of(self.workers.persistent, self.running())):
            self.workers.stop_persistent()

    def _follow_changes(self, epoch: Epoch) -> None:
        """Bring a running epoch up to the latest config, with new workers if it takes them."""
        with self.lock:
            config, revision, old = self.config, self.settings.revision, epoch.setup
            progress, epoch.is_moving = epoch.progress, False
        if progress.is_outdated:
            raise RuntimeError(
                f"This iterator cannot go on with epoch {progress.epoch}, since the dataset has "
                "other files now. Finish an epoch before the next begins, or use the newer one."
            )
        if progress is not epoch.engine.progress:
            if progress.plan is not epoch.engine.progress.plan and communicates(config):
                self.rank_sync.compare_orders(config, progress)
            epoch.engine.move_to(progress)
        if progress.plan is not None and not old.workers.closed:
            if old.refreshes == self.workers.refreshes:  # the order is that of the old dataset
                config = config._replace(dataset=old.config.dataset)
            if config.options.label_field != old.config.options.label_field:
                progress.plan.order.refresh(config.options.label_field)
            if not self.workers.is_current(old, config):
                setup = self.workers.start(config, restart_seed(old.base_seed))
                epoch.setup = self.workers.keep(setup)
        stale = epoch.engine.workers
        epoch.engine.reconfigure(epoch.setup.workers, self._task_options(config))
        if stale is not epoch.setup.workers:
            stale.close()
        epoch.options, epoch.revision = config.options, revision
        epoch.guess_ahead = self._guess_ahead  # again, since the change may spoil a guess

    def _guess_ahead(self, epoch: Epoch, stop: int) -> None:
        """Have the workers start on the next epoch, now that they have all the tasks of this."""
        progress, setup, epochs = epoch.engine.progress, epoch.setup, self.epochs
        if may_guess(progress, setup) and epochs.current in (progress, None):
            epoch.release_workers = self.ahead.end_epoch
            after = stop, epochs.next_epoch, self.weights
            self.ahead.begin(self.config, progress, *after, setup.workers)

    def _task_options(self, config: LoaderConfig, *, rereads: bool = False) -> TaskOptions:
        options, pool = config.options, None
        if options.negatives is not None:
            refreshes, pool = self._negative_pool or (None, None)
            if (
                refreshes != self.workers.refreshes
                or not pool
                or pool.options is not options.negatives
            ):
                pool = LivePool(options.negatives, config.dataset)
            if rereads or pool.read_for != (options.label_field,):
                with preserve_rng():
                    pool.refresh(options.label_field, options.with_info)
        self._negative_pool = None if pool is None else (self.workers.refreshes, pool)
        # A mixture's place, like that of all ranks, is one position.
        in_order = config.in_order or bool(options.distributed) or config.mixes
        return TaskOptions(options.pad_last, options.on_error, options.max_errors, in_order, pool)

    def edit(self, method: str, *arguments: object) -> None:
        """Check an edit, and apply it: at once, or in a process group at the next `sync`."""
        if communicates(self.config):
            self.rank_sync.defer(self.editor, self.edit_scope, method, *arguments)
        else:
            getattr(self.editor, method)(self.edit_scope, *arguments)()
        if method == "exclude":
            warn_if_uneven(self.config)
        self.own_samplers.warn_of_edit(self.config, method, *arguments)

    def sync(self) -> None:
        if communicates(self.config):
            self.rank_sync.sync(self.config, self.epochs, self.editor, self.edit_scope)

    # Epochs

    def _epoch_spec(
        self, config: LoaderConfig, seed: int | None, length: int | None, rank: Rank
    ) -> EpochSpec:
        label_field = config.options.label_field
        return EpochSpec(
            config.dataset, self.settings, rank, seed, length, self.weights, label_field
        )

    def new_progress(
        self,
        epoch: int,
        seed: int | None,
        shared_seed: int | None,
        length: int | None = None,
        passes: EarlierPasses = EarlierPasses(),  # noqa: B008 (it is immutable)
    ) -> Progress:
        """Return a pass over the sampler that has not begun. No random number is drawn."""
        config, plan = self.config, None
        if not config.is_iterable:
            own_seed = order_seed(shared_seed if seed is None else seed, epoch, passes.positions)
            spec = self._epoch_spec(config, own_seed, length, rank_in(config))
            plan = Plan(batcher_for(config.key_sampler, spec, gives_batches=config.has_own_batches))
        numbers = epoch_numbers(self.settings, config.dataset)
        rest = config.num_workers, numbers, shared_seed, config.key_sampler, passes
        files = self.files.look(config, again=False)
        return Progress(epoch, seed, self.settings, plan, *rest, files=files)

    def iterate(
        self,
        promised: int | None,
        rewound: LoaderIterator | None,
        before_epoch: Callable[[Session], None],
    ) -> LoaderIterator:
        """Begin an epoch, with a new iterator unless one is to be `rewound`.

        `before_epoch` is called first, unless the epoch is a loaded one that goes on.
        """
        with self.lock:
            self._beginning += 1
        try:
            # No local holds the iterator, since an error that a dataset keeps holds this frame.
            return self._iterator_for(
                self._usable_workers(), self._begin(promised, before_epoch), rewound
            )
        finally:
            with self.lock:
                self._beginning -= 1

    def _usable_workers(self) -> WorkerSetup | None:
        if (kept := self.workers.persistent) is not None and not kept.workers.usable:
            self.workers.stop_persistent()
        return self.workers.persistent

    def _begin(self, promised: int | None, before_epoch: Callable[[Session], None]) -> Epoch:
        self.is_superseded, started = False, time.perf_counter()
        if self.epochs.restored is None:
            before_epoch(self)
        with self.lock:
            config, revision, epochs = self.config, self.settings.revision, copy.copy(self.epochs)
        self.own_samplers.follow_epochs(config)
        self.xla.begin_epoch(config.persistent_workers)
        self.check(config)
        warn_if_uneven(config)
        self.descriptions.warn_unless_same(epochs.restored_sampler, config.key_sampler)
        restored = epochs.restored
        if self.rank_sync.agree_on_seed(config, epochs.next_epoch) and restored is not None:
            # An order that is yet to be drawn now has a seed.
            restored = restored if restored.cursor.delivered else None
        options = self._task_options(config, rereads=True)
        progress = restored or self.new_progress(
            epochs.next_epoch, config.options.seed, self.rank_sync.seed
        )
        engine, setup = self._start(config, progress, options, is_restored=restored is not None)
        with self.lock:
            if self.epochs.calls == epochs.calls:  # or else another thread has set the next epoch
                self.epochs.begin(progress)
        self.editor.forget()
        if restored is not None and restored.position and not engine.has_more():
            # It was saved after its last batch, at a time when nobody could know that.
            if not setup.persistent:
                setup.workers.close()
            if self.settings.epoch_stamp[0]:
                self.set_epoch(self.epochs.next_epoch)
            self.stated = None
            return self._begin(promised, before_epoch)

        self.stats.count_epoch(time.perf_counter() - started)
        at_end = functools.partial(self.rank_sync.warn_if_waiting, "by the end of the epoch")
        hooks, stated, self.stated = (self._follow_changes, at_end), self.stated, None
        epoch = Epoch(
            progress, engine, setup, self.stats, config.options, revision, *hooks, promised, stated
        )
        epoch.guess_ahead = self._guess_ahead
        return epoch

    def _start(
        self, config: LoaderConfig, progress: Progress, options: TaskOptions, *, is_restored: bool
    ) -> tuple[Engine, WorkerSetup]:
        """Seed an epoch, start workers unless persistent ones serve, and give them jobs."""
        plan, kept, forecast = progress.plan, self.workers.persistent, self.epochs.forecast
        if kept is not None:
            kept.workers.discard_all()
        if plan is None and progress.num_workers != config.num_workers:
            raise ValueError(
                f"The loaded state needs num_workers={progress.num_workers}, as when it was saved."
            )
        fix_dataset_epochs(progress, config.dataset, is_restored=is_restored)
        if plan is not None:
            plan.options = options
            if is_restored:
                plan.order.refresh(config.options.label_field)
        if forecast is not None and forecast.is_current and progress.base_seed is None:
            forecast.draw(functools.partial(self.draw_and_count, progress))
        else:
            seed_epoch(config, progress, self.persistent_seed())
        if communicates(config):
            self.rank_sync.compare_orders(config, progress)

        # Threads cost nothing to start, and new ones see today's dataset.
        if kept and isinstance(kept.workers, ProcessPool) and self.workers.is_current(kept, config):
            setup = kept._replace(base_seed=worker_seed(config, progress, is_new=False))
        else:
            if kept is not None:
                self.ahead.release(kept.workers)
            self.workers.stop_persistent()
            if not config.num_workers:
                datapipes.shard_in_place(config.dataset)
            setup = self.workers.start(config, worker_seed(config, progress, is_new=True))
        self.workers.keep(setup)
        engine = (StreamedEngine if plan is None else IndexedEngine)(
            progress, setup.workers, options
        )
        if isinstance(engine, StreamedEngine) and isinstance(setup.inline_fetcher, StreamFetcher):
            setup.inline_fetcher.begin(engine.first_task())
        engine.prefetch()
        self.ahead.keep_only(engine.pending_tasks() if setup.has_pipelines else ())
        return engine, setup

    def persistent_seed(self) -> int | None:
        """Return the base seed of persistent workers, for which no new one may be drawn."""
        if (kept := self.workers.persistent) is not None:
            is_stale = kept.refreshes != self.workers.refreshes
            return restart_seed(kept.base_seed) if is_stale else kept.base_seed
        return self.epochs.restored_seed if self.config.persistent_workers else None

    # Iterators

    def _iterator_for(
        self, kept: WorkerSetup | None, epoch: Epoch, rewound: LoaderIterator | None
    ) -> LoaderIterator:
        live = self._live()
        # As in torch, persistent workers serve one iterator, which each iter() rewinds.
        iterator = next(iter(self._user_of(kept, live)), rewound)
        if iterator is not None:
            epoch.elders, iterator.epoch = iterator.epoch.elders, epoch
            return iterator
        epoch.elders, iterator = list(map(weakref.ref, self.running())), LoaderIterator(epoch)
        self._iterators = [weakref.ref(each) for each in (*live, iterator)]
        return iterator

    @staticmethod
    def _user_of(setup: WorkerSetup | None, among: list[LoaderIterator]) -> list[LoaderIterator]:
        return [each for each in among if setup and each.epoch.setup.workers is setup.workers]

    def _live(self) -> list[LoaderIterator]:
        """Return the iterators that someone still holds, oldest first."""
        return [iterator for ref in self._iterators if (iterator := ref()) is not None]

    def running(self) -> list[LoaderIterator]:
        return [iterator for iterator in self._live() if not iterator.epoch.finished]

    def is_between_epochs(self) -> bool:
        is_running = any(not iterator.epoch.overtaken for iterator in self.running())
        return not (is_running or self._beginning or self.epochs.restored)

    def close(self) -> None:
        self.ahead.close()
        for iterator in self._live():
            iterator.epoch.stop()
        self.workers.stop_persistent()
        self.workers.buffers.clear()
        self.workers.spares.clear()

    def draw_and_count(self, progress: Progress) -> int:
        """Draw an epoch's seeds and its order, and return its length."""
        assert progress.plan is not None
        seed_epoch(self.config, progress, self.persistent_seed())
        return progress.plan.batches(progress.cursor)

    def report(self) -> Report:
        config, seen, workers = self.config, self.stats.seen, self.stats.workers
        if seen is None:
            execution = self.workers.fetch_spec(config).prepare(self.workers.buffers).execution
            seen = Observations(execution, self.workers.cache, fuse=config.options.fuse)
            workers = choose_workers(config, execution)[1]
        suggestions = advice(seen, config.dataset, self._made_at)
        return self.stats.report(seen, workers, config.options.edits, suggestions)


if hasattr(os, "register_at_fork"):  # another thread may hold it, and the child has no such thread
    os.register_at_fork(after_in_child=lambda: setattr(Session, "lock", threading.RLock()))
