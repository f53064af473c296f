"""From a task to a batch: fused, or sample by sample."""

from .buffers import BufferPool
from .negatives import NegativeRecipe
from .reading import edited_sample, edits_by_row, overlaid
from .recipe import Recipe, Route
from .stream import StreamMaker

__all__ = [
    "BufferPool",
    "NegativeRecipe",
    "Recipe",
    "Route",
    "StreamMaker",
    "edited_sample",
    "edits_by_row",
    "overlaid",
]
