"""Beginning an epoch. Random numbers are drawn in torch's order, so a seed gives torch's epochs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, IterableDataset

from .._engine.base import Engine, Progress
from .._engine.indexed import IndexedEngine
from .._engine.streamed import StreamedEngine
from .._fetch.stream import StreamFetcher
from .._plan.choice import order_of
from .._plan.orders.identity import IdentityOrder, arranger_of
from .._plan.orders.permutations import Order, draw_seed
from .._plan.plan import Plan
from .._plan.sampler_state import rank_of
from .._tree.search import with_set_epoch
from .._types import LiveSettings
from .._util.rng import mix
from .._workers.processes import ProcessPool
from . import datapipes
from .iterator import Epoch
from .ranks import communicates, rank_in, shares_batches
from .worker_setup import WorkerSetup, seeded_rank, start_workers

if TYPE_CHECKING:
    from .loader import DataLoader

_ORDER, _SAMPLES, _PIPE = range(3)
"""What a seed is derived for. These are part of the stored format."""


def batch_sampler_of(loader: DataLoader[Any]) -> Any:
    """The batch sampler, read as torch reads it, since subclasses swap or override it."""
    return loader._index_sampler if loader._auto_collation else None


def plain_batch_sampler(loader: DataLoader[Any]) -> BatchSampler | None:
    """The batch sampler, if it is one whose work the plan can do."""
    groups = batch_sampler_of(loader)
    return groups if type(groups) is BatchSampler else None


def sampler_of(loader: DataLoader[Any]) -> Any:
    """What gives the keys, or groups of them."""
    stock = plain_batch_sampler(loader)
    return loader._index_sampler if stock is None else stock.sampler


def new_progress(
    loader: DataLoader[Any],
    epoch: int,
    seed: int | None,
    shared_seed: int | None,
    length: int | None = None,
) -> Progress:
    """An epoch that has not begun. This draws nothing."""
    plan, settings = None, loader._session.settings
    with loader._session.lock:  # or this could undo another thread's resize
        stock = plain_batch_sampler(loader)
        grouped = stock is None and loader._auto_collation
        if not grouped:
            settings.batch_sampler = stock
        elif isinstance(loader.dataset, IterableDataset) and loader.batch_size is not None:
            settings.batch_sampler = BatchSampler([], loader.batch_size, loader.drop_last)
    if not isinstance(loader.dataset, IterableDataset):
        sampler, session, rank = sampler_of(loader), loader._session, rank_in(loader)
        common_seed = shared_seed if seed is None else seed
        order_seed = None if common_seed is None else mix(common_seed, epoch, _ORDER)
        order: Order
        if stock is not None and (arranger := arranger_of(sampler)):
            order = IdentityOrder(
                session.grouping(loader), arranger, order_seed, settings, rank.world_size
            )
        else:
            order = order_of(sampler, order_seed, length, session.weights, grouped=grouped)
        plan = Plan(order, settings, loader.dataset, rank)
    progress = Progress(epoch, seed, settings, plan, loader.num_workers, shared_seed=shared_seed)
    progress.told_epoch = settings.epoch_stamp[1] if settings.epoch_stamp[0] else None
    progress.dataset_epochs = dataset_epochs(loader)
    return progress


def begin_epoch(loader: DataLoader[Any], progress: Progress, kept: WorkerSetup | None) -> Epoch:
    """Start workers, unless persistent ones were `kept`, and give them their first jobs."""
    if loader.timeout and not loader.num_workers:
        raise AssertionError(
            f"timeout={loader.timeout} needs workers to wait for: "
            "pass num_workers > 0, or timeout == 0"
        )
    session, is_sharded = loader._session, bool(loader._options.distributed)
    rank_sync, settings, plan = session.rank_sync, session.settings, progress.plan
    forecast = session.epochs.forecast
    if forecast is not None and forecast.holds_for(progress):
        forecast.draw(functools.partial(count_batches, loader, progress))
    else:
        _seed(loader, progress)
    assert progress.base_seed is not None
    if communicates(loader):
        rank_sync.compare_orders(loader, progress)
    # Or the workers of all ranks would draw the same numbers.
    seed = mix(progress.base_seed, plan.rank.number) if plan and is_sharded else progress.base_seed
    crew = _crew_for(loader, progress, seed, kept)

    engine: Engine
    if plan is None:
        options = {"in_order": loader.in_order, "pad_last": loader._options.pad_last}
        engine = StreamedEngine(progress, crew.workers, **options)
        if isinstance(crew.inline_fetcher, StreamFetcher):
            crew.inline_fetcher.begin(engine.first_task())
    else:
        engine = IndexedEngine(progress, crew.workers, in_order=loader.in_order or is_sharded)
    engine.prefetch()
    return Epoch(
        progress,
        engine,
        crew,
        session.stats,
        loader._options.with_info,
        loader._options.max_errors,
        functools.partial(_stream_length, loader.dataset, settings),
        loader._IterableDataset_len_called,
        functools.partial(rank_sync.warn_if_waiting, "by the end of the epoch"),
    )


def count_batches(loader: DataLoader[Any], progress: Progress) -> int:
    """Draw an epoch's seeds and its order, and give its length."""
    assert progress.plan is not None
    _seed(loader, progress)
    return progress.plan.batches(progress.cursor)


def _seed(loader: DataLoader[Any], progress: Progress) -> None:
    """Give an epoch its seeds and its plan the options. This may raise, so it precedes any fork."""
    plan, is_sharded = progress.plan, bool(loader._options.distributed)
    if progress.seed is not None:
        rank = 0 if plan is None or is_sharded else rank_of(sampler_of(loader))
        progress.base_seed = mix(progress.seed, progress.epoch, _SAMPLES, rank)
        if datapipes.is_shuffled_by_seed(loader.dataset):
            progress.pipe_seed = mix(progress.seed, progress.epoch, _PIPE)
    elif progress.base_seed is None and progress.shared_seed is not None:
        progress.base_seed = mix(progress.shared_seed, progress.epoch, _SAMPLES)
    elif progress.base_seed is None:
        _draw_as_torch(loader, progress)
    assert progress.base_seed is not None
    if plan is not None:
        # Ranks that must get one batch cannot draw from their own global generators.
        plan.seed = progress.base_seed
        plan.seeded = progress.seed is not None or shares_batches(loader)
        if not (plan.seeded or is_sharded) and (rank := seeded_rank(loader.worker_init_fn) or 0):
            plan.seed = mix(plan.seed, rank)  # the ranks differ in fused steps, as in its workers
        plan.pad_last, plan.on_error = loader._options.pad_last, loader._options.on_error
        plan.max_errors = loader._options.max_errors
        plan.follow(progress.cursor)


def dataset_epochs(loader: DataLoader[Any]) -> tuple[int | None, ...]:
    """The `epoch` attribute, if it is an integer, of each dataset that has a `set_epoch`."""
    epochs = (getattr(each, "epoch", None) for each in with_set_epoch([loader.dataset]))
    return tuple(epoch if type(epoch) is int else None for epoch in epochs)


def _draw_as_torch(loader: DataLoader[Any], progress: Progress) -> None:
    # A stock BatchSampler is lazy. Anything else torch opens here, and again as workers start.
    eager = progress.plan if plain_batch_sampler(loader) is None else None
    progress.pipe_seed = datapipes.shared_seed(loader.dataset, loader.generator)
    if eager is not None:
        eager.order.open()
    if (kept_seed := loader._session.kept_seed(loader)) is not None:
        progress.base_seed = mix(kept_seed, 1)
        return
    progress.base_seed = draw_seed(loader.generator)
    if loader.num_workers:
        if eager is not None:
            eager.order.open()
        datapipes.shared_seed(loader.dataset, loader.generator)  # a second, which torch never uses


def _crew_for(
    loader: DataLoader[Any], progress: Progress, seed: int, kept: WorkerSetup | None
) -> WorkerSetup:
    if kept is not None and isinstance(kept.workers, ProcessPool):
        return kept._replace(base_seed=seed)
    if kept is not None:
        kept.workers.close()  # threads cost nothing to start, and new ones see today's dataset
    if not loader.num_workers:
        datapipes.shard_in_place(loader.dataset)
    # A stream is replayed from its start. Other resumed workers must not repeat their draws.
    if progress.plan is not None and progress.cursor.position:
        seed = mix(seed, progress.cursor.position)
    return start_workers(loader, seed)


def _stream_length(dataset: Any, settings: LiveSettings) -> int:
    return settings.batches_of(len(dataset))
