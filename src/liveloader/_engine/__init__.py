"""Cursor, prefetch and invalidation."""

from .base import Engine, Progress
from .indexed import IndexedEngine
from .streamed import StreamedEngine

__all__ = ["Engine", "IndexedEngine", "Progress", "StreamedEngine"]
