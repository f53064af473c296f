"""A drop-in PyTorch `DataLoader` that is much faster and can be changed while it runs."""

from ._datasets import TransformedDataset
from ._loader import BatchInfo, DataLoader

__all__ = ["BatchInfo", "DataLoader", "TransformedDataset"]
