"""The public class: options and delegation."""

from .info import BatchInfo
from .loader import DataLoader

__all__ = ["BatchInfo", "DataLoader"]
