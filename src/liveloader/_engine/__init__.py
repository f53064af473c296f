"""Cursor, prefetch and invalidation."""

from .base import Delivery, Engine
from .indexed import IndexedEngine
from .streamed import StreamedEngine

__all__ = ["Delivery", "Engine", "IndexedEngine", "StreamedEngine"]
