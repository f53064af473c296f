"""Cursor, prefetch and invalidation."""

from .base import Delivery, Engine, Progress
from .indexed import IndexedEngine
from .streamed import StreamedEngine

__all__ = ["Delivery", "Engine", "IndexedEngine", "Progress", "StreamedEngine"]
