"""Starting the workers that a config asks for, and keeping the persistent ones."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._cache.sample_cache import SampleCache
from .._fetch.buffers import BufferPool
from .._fetch.deferral import Deferral
from .._fetch.guesses import Guesses
from .._fetch.spec import ExecutionPath, FetchSpec
from .._negatives.live_pool import negative_spec
from .._plan.settings import LiveSettings
from .._types import Fetcher
from .._workers.base import WorkerPool
from .._workers.devices import DevicePrefetcher, choose_pinning, choose_prefetcher, takes_bytes
from .._workers.inline import InlinePool
from .._workers.processes import ProcessPool
from .._workers.shared_memory import SpareSegments
from .._workers.threads import ThreadPool
from .._workers.worker_main import WorkerSpec
from . import datapipes
from .config import LoaderConfig
from .report import Statistics
from .seeds import seeded_rank

_WORTH_LOADING = 2000
"""The number of samples after which a kernel that is optional is worth a second for Numba."""


class WorkerSetup(NamedTuple):
    """A running worker pool, and what it was started from. Persistent ones are `_iterator`."""

    workers: WorkerPool
    config: LoaderConfig
    refreshes: int
    epochs_set: int
    base_seed: int
    inline_fetcher: Fetcher | None
    prefetcher: DevicePrefetcher | None
    has_pipelines: bool
    """Whether the workers run fused image pipelines, on which a guess can save time."""

    @property
    def persistent(self) -> bool:
        return self.config.persistent_workers and self.inline_fetcher is None

    # The names by which code written for torch reaches the workers.

    @property
    def _workers(self) -> list[Any]:
        return self.workers.processes

    def _shutdown_workers(self) -> None:
        self.workers.close()


class WorkerManager:
    """Starts a loader's workers, and holds what outlives an epoch: buffers, cache, processes."""

    def __init__(self, settings: LiveSettings, stats: Statistics) -> None:
        self._settings, self._stats = settings, stats
        self.buffers, self.spares = BufferPool(), SpareSegments()
        self.guesses = Guesses()
        """The images that one epoch's threads have made for the threads of the next."""
        self.cache: SampleCache | None = None
        self.persistent: WorkerSetup | None = None
        self.refreshes = 0
        """A count of the calls of `refresh`, each of which outdates all workers."""

    def follow_cache(self, config: LoaderConfig) -> None:
        """Keep the cache that the config names. One that is replaced gives its memory back."""
        if (options := config.options.cache) != (self.cache and self.cache.options):
            self.cache = None if options is None else SampleCache(options)

    def fetch_spec(self, config: LoaderConfig) -> FetchSpec:
        options = config.options
        if self.cache is not None:
            self.cache.begin()
        return FetchSpec(
            config.dataset,
            config.collate_fn,
            config.is_batched,
            config.drop_last,
            options.fuse,
            options.on_error,
            self._settings.epoch_stamp,
            negative_spec(
                options.negatives, config.dataset, config.collate_fn, options.label_field
            ),
            cache=self.cache,
            may_compile=not config.timeout,
            fuses_unlike_parts=config.mixes,
            sends_bytes=takes_bytes(options.device),
        )

    def is_current(self, setup: WorkerSetup, config: LoaderConfig) -> bool:
        """Say whether running workers still make the batches that the config asks for."""
        # Processes hear of set_epoch with their next job. Other workers may hold what is stale.
        knows_epoch = isinstance(setup.workers, ProcessPool)
        knows_epoch |= setup.epochs_set == self._settings.epoch_stamp[0]
        is_fresh = knows_epoch and setup.refreshes == self.refreshes
        return is_fresh and config.starts_same_workers(setup.config)

    def start(self, config: LoaderConfig, base_seed: int) -> WorkerSetup:
        """Start workers for the dataset as it is now."""
        count, timeout, prefetch_factor = config.num_workers, config.timeout, config.prefetch_factor
        if timeout and not count:
            raise AssertionError(
                f"timeout={timeout} needs workers to wait for: "
                "pass num_workers > 0, or timeout == 0"
            )
        if count and not prefetch_factor:
            raise AssertionError(f"prefetch_factor must be greater than 0, not {prefetch_factor}")
        versions = self.refreshes, self._settings.epoch_stamp[0]
        prefetcher = choose_prefetcher(config.options.device, config.pin_memory)
        pin = choose_pinning(config.pin_memory, config.pin_memory_device, count > 0)
        if prefetcher is not None and prefetcher.sends_ahead:
            pin = prefetcher.send  # which pins as well
        spec = self.fetch_spec(config)
        compiled = spec.prepare(self.buffers)
        if self.cache is not None:
            self.cache.open()
        kind, self._stats.workers = choose_workers(config, compiled.execution)
        self._stats.expect(compiled.execution, self.cache, fuse=config.options.fuse)
        # Workers inherit what is loaded here, and so need not load it on the timeout's clock.
        compiled.warm_up(bool(timeout) or self._stats.samples >= _WORTH_LOADING)
        for deferral in compiled.deferrals if count else ():
            deferral.load_kernels(self._stats.image_counts)
        workers: WorkerPool
        if not count or not prefetch_factor:
            fetch = compiled.timed()
            workers = InlinePool(fetch if pin is None else lambda task: pin(fetch(task)))
        elif kind is ThreadPool:
            fetch = compiled.guessing(self.guesses)
            workers = ThreadPool(fetch, count, prefetch_factor, timeout, pin)
        else:
            init = datapipes.sharding_init(config.dataset, config.worker_init_fn)
            worker_spec = WorkerSpec(spec, count, base_seed, init)
            context = config.multiprocessing_context
            workers = ProcessPool(worker_spec, prefetch_factor, timeout, context, pin, self.spares)
        inline_fetcher = None if count else compiled.fetcher
        if isinstance(inline_fetcher, Deferral):
            inline_fetcher = inline_fetcher.fetcher
        has_pipelines = compiled.fill is not None
        return WorkerSetup(
            workers, config, *versions, base_seed, inline_fetcher, prefetcher, has_pipelines
        )

    def keep(self, setup: WorkerSetup) -> WorkerSetup:
        """Remember an epoch's workers for the next, if they are persistent."""
        self.persistent = setup if setup.persistent else None
        return setup

    def stop_persistent(self) -> None:
        setup, self.persistent = self.persistent, None
        if setup is not None:
            setup.workers.close()


def choose_workers(config: LoaderConfig, execution: ExecutionPath) -> tuple[type[WorkerPool], str]:
    """Return the kind of pool, and its description: the user's code runs where torch runs it."""
    count, plural = config.num_workers, config.num_workers != 1
    if not count:
        return InlinePool, "in the calling thread"
    init = config.worker_init_fn
    if execution.path == "fused" and (init is None or seeded_rank(init) is not None):
        return ThreadPool, f"on {count} thread{'s' * plural}"
    reason = ", since there is a worker_init_fn to run" if execution.path == "fused" else ""
    return ProcessPool, f"in {count} worker process{'es' * plural}{reason}"
