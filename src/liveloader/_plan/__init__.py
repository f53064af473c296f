"""From a sampler to positions, and from positions to tasks. No I/O and no threads."""

from .arranged import Arranged, Arranger, Grouping, arranger_of
from .blocks import Blocked, Blocks, BlockShuffler
from .choice import order_of
from .dealing import Rank
from .orders import Known, Order, draw_seed
from .plan import Plan
from .samplers import (
    NOT_RANDOM,
    SIZE_NAME,
    nested_samplers,
    rank_of,
    resize_obstacle,
    restore_sampler,
    save_sampler,
)
from .weights import Weights, is_weighted

__all__ = [
    "NOT_RANDOM",
    "SIZE_NAME",
    "Arranged",
    "Arranger",
    "BlockShuffler",
    "Blocked",
    "Blocks",
    "Grouping",
    "Known",
    "Order",
    "Plan",
    "Rank",
    "Weights",
    "arranger_of",
    "draw_seed",
    "is_weighted",
    "nested_samplers",
    "order_of",
    "rank_of",
    "resize_obstacle",
    "restore_sampler",
    "save_sampler",
]
