"""The public class: options and delegation."""

from . import watchers
from .info import BatchInfo
from .loader import DataLoader
from .rebuilders import Traced

__all__ = ["BatchInfo", "DataLoader", "Traced", "watchers"]
