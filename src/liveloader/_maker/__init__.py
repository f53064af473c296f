"""From a task to a batch: fused, or sample by sample."""

from .buffers import BufferPool
from .recipe import Prepared, Recipe, Route
from .stream import StreamMaker

__all__ = ["BufferPool", "Prepared", "Recipe", "Route", "StreamMaker"]
