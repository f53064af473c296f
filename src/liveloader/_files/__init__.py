"""`FileDataset`: finding files, indexing them into a cache, and reading rows from there."""

from .dataset import FileDataset

__all__ = ["FileDataset"]
