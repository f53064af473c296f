"""Choosing and starting the workers for a loader's options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._fetch.spec import ExecutionPath, FetchSpec
from .._negatives.live_pool import negative_spec
from .._transforms.per_sample.chain import WORTH_LOADING
from .._types import Fetcher, FetchResult
from .._workers.base import WorkerPool
from .._workers.devices import DevicePrefetcher, prefetcher_for
from .._workers.inline import InlinePool
from .._workers.pinning import choose_pinning
from .._workers.processes import ProcessPool
from .._workers.threads import ThreadPool
from .._workers.worker_main import WorkerSpec
from . import datapipes

if TYPE_CHECKING:
    from .loader import DataLoader


_SEEDERS = {
    "lightning.fabric.utilities.seed.pl_worker_init_function",
    "lightning_fabric.utilities.seed.pl_worker_init_function",
    "transformers.trainer_utils.seed_worker",
}
"""Init functions that only seed the global generators, which fused steps do not use."""


class WorkerSetup(NamedTuple):
    """Running workers. A loader with persistent ones keeps this as its `_iterator`."""

    workers: WorkerPool
    execution: ExecutionPath
    description: str
    persistent: bool
    base_seed: int
    inline_fetcher: Fetcher | None
    prefetcher: DevicePrefetcher | None

    # The names by which code written for torch reaches the workers.

    @property
    def _workers(self) -> list[Any]:
        return self.workers.processes

    def _shutdown_workers(self) -> None:
        self.workers.close()


def fetch_spec_of(loader: DataLoader[Any]) -> FetchSpec:
    batched, sample_cache = loader._auto_collation, loader._session.sample_cache(loader)
    if sample_cache is not None:
        sample_cache.begin()
    return FetchSpec(
        loader.dataset,
        loader.collate_fn,
        batched,
        loader.drop_last,
        loader._options.fuse,
        loader._options.on_error,
        loader._session.settings.epoch_stamp,
        negative_spec(loader),
        cache=sample_cache,
    )


def seeded_rank(init: Any) -> int | None:
    """The rank for which `init` seeds a worker, if that is all that it does."""
    function = getattr(init, "func", init)
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
    return getattr(init, "keywords", {}).get("rank") or 0 if name in _SEEDERS else None


def choose_workers(
    loader: DataLoader[Any], execution: ExecutionPath
) -> tuple[type[WorkerPool], str]:
    """The user's code runs where torch would run it. Without any, threads do, and copy nothing."""
    count, plural = loader.num_workers, loader.num_workers != 1
    if not count:
        return InlinePool, "in the calling thread"
    init = loader.worker_init_fn
    if execution.path == "fused" and (init is None or seeded_rank(init) is not None):
        return ThreadPool, f"on {count} thread{'s' * plural}"
    reason = ", since there is a worker_init_fn to run" if execution.path == "fused" else ""
    return ProcessPool, f"in {count} worker process{'es' * plural}{reason}"


def start_workers(loader: DataLoader[Any], base_seed: int) -> WorkerSetup:
    """Workers for the dataset as it is now."""
    prefetcher = prefetcher_for(loader._options.device, loader.pin_memory)
    pin = choose_pinning(loader.pin_memory, loader.pin_memory_device, loader.num_workers > 0)
    if prefetcher is not None and prefetcher.sends_ahead:
        pin = prefetcher.send  # which pins as well
    spec = fetch_spec_of(loader)
    prepared = spec.prepare(loader._session.buffers)
    if (sample_cache := loader._session.sample_cache(loader)) is not None:
        sample_cache.open()
    kind, description = choose_workers(loader, prepared.execution)
    # Workers inherit what is loaded here, and so need not load it on the timeout's clock.
    prepared.warm_up(bool(loader.timeout) or loader._session.stats.samples >= WORTH_LOADING)
    workers: WorkerPool
    if kind is InlinePool:
        workers = InlinePool(_pinning(prepared.fetcher, pin))
    else:
        prefetch_factor, count = loader.prefetch_factor, loader.num_workers
        if not prefetch_factor:
            raise AssertionError(f"prefetch_factor must be greater than 0, not {prefetch_factor}")
        loader.check_worker_number_rationality()
        if kind is ThreadPool:
            workers = ThreadPool(prepared.fetcher, count, prefetch_factor, loader.timeout, pin)
        else:
            init = datapipes.sharding_init(loader.dataset, loader.worker_init_fn)
            worker_spec = WorkerSpec(spec, count, base_seed, init)
            context = loader.multiprocessing_context
            workers = ProcessPool(worker_spec, prefetch_factor, loader.timeout, context, pin)
    persistent = loader.persistent_workers and kind is not InlinePool
    inline_fetcher = prepared.fetcher if kind is InlinePool else None
    return WorkerSetup(
        workers, prepared.execution, description, persistent, base_seed, inline_fetcher, prefetcher
    )


def _pinning(fetcher: Fetcher, pin: Callable[[FetchResult], FetchResult] | None) -> Fetcher:
    return fetcher if pin is None else lambda task: pin(fetcher(task))
