"""From a sampler to positions, and from positions to tasks. No I/O and no threads."""

from .orders import Order, draw_seed, order_of
from .plan import Plan
from .resizing import resize_obstacle

__all__ = ["Order", "Plan", "draw_seed", "order_of", "resize_obstacle"]
