"""Choosing and starting the workers for a loader's options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._adapters import WORTH_LOADING
from .._maker import Recipe, Route
from .._types import Made, Maker
from .._workers import (
    Courier,
    Inline,
    Launch,
    Processes,
    Threads,
    Workers,
    choose_pinning,
    courier_to,
)
from . import datapipes
from .negatives import negative_recipe

if TYPE_CHECKING:
    from .loader import DataLoader


_SEEDERS = {
    "lightning.fabric.utilities.seed.pl_worker_init_function",
    "lightning_fabric.utilities.seed.pl_worker_init_function",
    "transformers.trainer_utils.seed_worker",
}
"""Init functions that only seed the global generators, which fused steps do not use."""


class Crew(NamedTuple):
    """Running workers. A loader with persistent ones keeps this as its `_iterator`."""

    workers: Workers
    route: Route
    description: str
    persistent: bool
    base_seed: int
    inline_maker: Maker | None
    courier: Courier | None

    # The names by which code written for torch reaches the workers.

    @property
    def _workers(self) -> list[Any]:
        return self.workers.processes

    def _shutdown_workers(self) -> None:
        self.workers.close()


def recipe_of(loader: DataLoader[Any]) -> Recipe:
    batched, keeper = loader._auto_collation, loader._runtime.keeper(loader)
    if keeper is not None:
        keeper.begin()
    return Recipe(
        loader.dataset,
        loader.collate_fn,
        batched,
        loader.drop_last,
        loader._options.fuse,
        loader._options.on_error,
        loader._runtime.settings.told,
        negative_recipe(loader),
        shelves=keeper,
    )


def seeded_rank(init: Any) -> int | None:
    """The rank for which `init` seeds a worker, if that is all that it does."""
    function = getattr(init, "func", init)
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
    return getattr(init, "keywords", {}).get("rank") or 0 if name in _SEEDERS else None


def choose_workers(loader: DataLoader[Any], route: Route) -> tuple[type[Workers], str]:
    """The user's code runs where torch would run it. Without any, threads do, and copy nothing."""
    count, plural = loader.num_workers, loader.num_workers != 1
    if not count:
        return Inline, "in the calling thread"
    init = loader.worker_init_fn
    if route.path == "fused" and (init is None or seeded_rank(init) is not None):
        return Threads, f"on {count} thread{'s' * plural}"
    reason = ", since there is a worker_init_fn to run" if route.path == "fused" else ""
    return Processes, f"in {count} worker process{'es' * plural}{reason}"


def start_crew(loader: DataLoader[Any], base_seed: int) -> Crew:
    """Workers for the dataset as it is now."""
    courier = courier_to(loader._options.device, loader.pin_memory)
    pin = choose_pinning(loader.pin_memory, loader.pin_memory_device, loader.num_workers > 0)
    if courier is not None and courier.sends_ahead:
        pin = courier.send  # which pins as well
    recipe = recipe_of(loader)
    prepared = recipe.prepare(loader._runtime.buffers)
    if (keeper := loader._runtime.keeper(loader)) is not None:
        keeper.open()
    kind, description = choose_workers(loader, prepared.route)
    # Workers inherit what is loaded here, and so need not load it on the timeout's clock.
    prepared.warm_up(bool(loader.timeout) or loader._runtime.journal.samples >= WORTH_LOADING)
    workers: Workers
    if kind is Inline:
        workers = Inline(_pinning(prepared.maker, pin))
    else:
        prefetch_factor, count = loader.prefetch_factor, loader.num_workers
        if not prefetch_factor:
            raise AssertionError(f"prefetch_factor must be greater than 0, not {prefetch_factor}")
        loader.check_worker_number_rationality()
        if kind is Threads:
            workers = Threads(prepared.maker, count, prefetch_factor, loader.timeout, pin)
        else:
            init = datapipes.sharding_init(loader.dataset, loader.worker_init_fn)
            launch = Launch(recipe, count, base_seed, init)
            context = loader.multiprocessing_context
            workers = Processes(launch, prefetch_factor, loader.timeout, context, pin)
    persistent = loader.persistent_workers and kind is not Inline
    inline_maker = prepared.maker if kind is Inline else None
    return Crew(workers, prepared.route, description, persistent, base_seed, inline_maker, courier)


def _pinning(maker: Maker, pin: Callable[[Made], Made] | None) -> Maker:
    return maker if pin is None else lambda task: pin(maker(task))
