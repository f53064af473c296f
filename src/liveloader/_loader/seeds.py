"""Deriving an epoch's seeds. The derivations are part of the stored format.

Without `seed=`, random numbers are drawn in torch's order, so that its seed gives its epochs.
"""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterDataPipe

from .._engine.base import Progress
from .._plan.orders.base import draw_seed
from .._plan.sampler_state import rank_of
from .._util.rng import mix
from . import datapipes
from .config import LoaderConfig
from .ranks import shares_batches

_ORDER, _SAMPLES, _PIPE = range(3)
_SEEDERS = {
    "lightning.fabric.utilities.seed.pl_worker_init_function",
    "lightning_fabric.utilities.seed.pl_worker_init_function",
    "transformers.trainer_utils.seed_worker",
}
"""The init functions that only seed the global generators, which fused steps do not use."""


def seeded_rank(init: Any) -> int | None:
    """Return the rank for which a `worker_init_fn` seeds a worker, if that is all that it does."""
    function = getattr(init, "func", init)
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
    return getattr(init, "keywords", {}).get("rank") or 0 if name in _SEEDERS else None


def pass_seed(seed: int, start: int) -> int:
    """Return the seed for a sampler's pass that `set_sampler` begins at this position."""
    return mix(seed, start) if start else seed


def order_seed(seed: int | None, epoch: int, start: int) -> int | None:
    """Return the seed of a pass's order, or None if the sampler draws as in torch."""
    return None if seed is None else pass_seed(mix(seed, epoch, _ORDER), start)


def seed_epoch(config: LoaderConfig, progress: Progress, persistent_seed: int | None) -> None:
    """Give an epoch its seeds and bring its plan up to date, which may raise."""
    plan, is_sharded = progress.plan, bool(config.options.distributed)
    if progress.seed is not None:
        rank = 0 if plan is None or is_sharded else rank_of(config.key_sampler)
        of_epoch = mix(progress.seed, progress.epoch, _SAMPLES, rank)
        progress.base_seed = pass_seed(of_epoch, progress.passes.positions)
        if isinstance(config.dataset, IterDataPipe):
            progress.pipe_seed = mix(progress.seed, progress.epoch, _PIPE)
    elif progress.base_seed is None and progress.shared_seed is not None:
        progress.base_seed = mix(progress.shared_seed, progress.epoch, _SAMPLES)
    elif progress.base_seed is None:
        progress.base_seed = _draw_as_torch(config, progress, persistent_seed)
    if plan is not None:
        # Ranks that must get one batch cannot draw from their own global generators.
        plan.seed = progress.base_seed
        plan.seeded = progress.seed is not None or shares_batches(config)
        if not (plan.seeded or is_sharded) and (rank := seeded_rank(config.worker_init_fn) or 0):
            plan.seed = mix(plan.seed, rank)  # the ranks differ in fused steps, as in its workers
        plan.follow(progress.cursor)


def _draw_as_torch(config: LoaderConfig, progress: Progress, persistent_seed: int | None) -> int:
    # torch's BatchSampler is lazy. Anything else it opens here, and again as workers start.
    eager = progress.plan if config.plain_batch_sampler is None else None
    progress.pipe_seed = datapipes.shared_seed(config.dataset, config.generator)
    if eager is not None:
        eager.order.open()
    if persistent_seed is not None:
        return mix(persistent_seed, 1)
    base_seed = draw_seed(config.generator)
    if config.num_workers:
        if eager is not None:
            eager.order.open()
        datapipes.shared_seed(config.dataset, config.generator)  # a second, which torch never uses
    return base_seed


def worker_seed(config: LoaderConfig, progress: Progress, *, is_new: bool) -> int:
    """Return the base seed for an epoch's workers, which differs by rank and by resume point."""
    seed, plan = progress.base_seed, progress.plan
    assert seed is not None
    if plan is not None and config.options.distributed:
        seed = mix(seed, plan.rank.number)
    # A stream is replayed from its start. Other resumed workers must not repeat their draws.
    is_resumed = is_new and plan is not None and progress.cursor.position
    return mix(seed, progress.cursor.position) if is_resumed else seed


def restart_seed(base_seed: int) -> int:
    """Return the base seed for workers that take over in the middle of an epoch."""
    return mix(base_seed, 2)
