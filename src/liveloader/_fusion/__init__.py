"""Folding a list of steps into kernel calls."""

from .borrowed import borrow
from .ops import COLUMNS, ROWS, Convert, Move, Op, Paint
from .program import Program
from .stored import Stored, load_taking_kernel, within
from .sweep import Sweep, kernels_loaded, load_kernels, single_layout

__all__ = [
    "COLUMNS",
    "ROWS",
    "Convert",
    "Move",
    "Op",
    "Paint",
    "Program",
    "Stored",
    "Sweep",
    "borrow",
    "kernels_loaded",
    "load_kernels",
    "load_taking_kernel",
    "single_layout",
    "within",
]
