"""The public class: options and delegation."""

from .info import BatchInfo
from .loader import DataLoader
from .report import Report

__all__ = ["BatchInfo", "DataLoader", "Report"]
