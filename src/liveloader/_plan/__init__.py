"""From a sampler to positions, and from positions to tasks. No I/O and no threads."""

from .choice import order_of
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

__all__ = [
    "NOT_RANDOM",
    "SIZE_NAME",
    "Known",
    "Order",
    "Plan",
    "draw_seed",
    "nested_samplers",
    "order_of",
    "rank_of",
    "resize_obstacle",
    "restore_sampler",
    "save_sampler",
]
