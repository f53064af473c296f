"""Beginning an epoch. Random numbers are drawn in torch's order, so a seed gives torch's epochs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from .._engine import Engine, IndexedEngine, StreamedEngine
from .._maker import StreamMaker
from .._plan import Order, Plan, draw_seed, order_of
from .._workers import Processes, choose_pinning
from . import datapipes
from .crew import Crew, recipe_of, start_crew
from .iterator import Epoch

if TYPE_CHECKING:
    from .loader import DataLoader

_SEED_STEP = 0x5851F42D4C957F2D


def next_order(loader: DataLoader[Any]) -> Order:
    stock = loader._runtime.settings.batch_sampler
    if stock is not None:
        return order_of(stock.sampler, grouped=False)
    if loader.batch_sampler is not None:
        return order_of(loader.batch_sampler, grouped=True)
    return order_of(loader.sampler, grouped=False)


def begin_epoch(loader: DataLoader[Any], number: int, kept: Crew | None) -> Epoch:
    """Start workers, unless persistent ones were `kept`, and give them their first jobs."""
    if loader.timeout and not loader.num_workers:
        raise AssertionError(
            f"timeout={loader.timeout} needs workers to wait for: "
            "pass num_workers > 0, or timeout == 0"
        )
    pipe_seed = datapipes.shared_seed(loader.dataset, loader.generator)
    order = None if isinstance(loader.dataset, IterableDataset) else next_order(loader)
    # A stock BatchSampler is lazy. Anything else torch opens here, and again as workers start.
    eager = order is not None and loader._runtime.settings.batch_sampler is None
    if order is not None and eager:
        order.open()
    crew = _crew_for(loader, kept, number, pipe_seed)
    if kept is None and loader.num_workers:
        if order is not None and eager:
            order.open()
        datapipes.shared_seed(loader.dataset, loader.generator)  # torch draws a second, unused

    engine: Engine
    if order is None:
        engine = StreamedEngine(
            loader._runtime.settings,
            crew.workers,
            epoch=number,
            pipe_seed=pipe_seed,
            in_order=loader.in_order,
            pad_last=loader.pad_last,
        )
    else:
        plan = Plan(
            order,
            loader._runtime.settings,
            seed=(crew.base_seed + crew.epochs_served * _SEED_STEP) % 2**63,
            pad_last=loader.pad_last,
            substitutes=loader.on_error == "substitute",
        )
        engine = IndexedEngine(plan, crew.workers, in_order=loader.in_order)
    engine.prefetch()
    return Epoch(
        number,
        engine,
        crew,
        loader.with_info,
        loader.max_errors,
        functools.partial(_stream_length, loader.dataset, loader._runtime.settings),
        loader._IterableDataset_len_called,
    )


def _crew_for(
    loader: DataLoader[Any], kept: Crew | None, number: int, pipe_seed: int | None
) -> Crew:
    if kept is not None and isinstance(kept.workers, Processes):
        return kept._replace(epochs_served=kept.epochs_served + 1)
    pin = choose_pinning(loader.pin_memory, loader.pin_memory_device)
    base_seed = draw_seed(loader.generator) if kept is None else kept.base_seed
    prepared = recipe_of(loader).prepare(loader._runtime.buffers)
    if not loader.num_workers:
        datapipes.shard_in_place(loader.dataset)
        if isinstance(prepared.maker, StreamMaker):
            prepared.maker.begin(number, pipe_seed)
    if kept is None:
        return start_crew(loader, prepared, base_seed, pin)
    # Threads cost nothing to start, and new ones see the dataset as it is now.
    kept.workers.close()
    crew = start_crew(loader, prepared, base_seed, pin)
    return crew._replace(epochs_served=kept.epochs_served + 1)


def _stream_length(dataset: Any, settings: Any) -> int:
    whole, rest = divmod(len(dataset), settings.batch_size)
    return int(whole + (rest > 0 and not settings.drop_last))
