"""The public class: options and delegation."""

from .info import BatchInfo
from .loader import DataLoader
from .rebuilders import Traced

__all__ = ["BatchInfo", "DataLoader", "Traced"]
