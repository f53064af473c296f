"""Recognising datasets and transforms. Only this package imports torchvision, and on demand."""

from .._fusion import load_kernels
from .chain import WORTH_LOADING
from .datasets import Recognition, recognise
from .sources import Draws, Source
from .stand_ins import StandIns
from .stock import Note, reads_in_batches

__all__ = [
    "WORTH_LOADING",
    "Draws",
    "Note",
    "Recognition",
    "Source",
    "StandIns",
    "load_kernels",
    "reads_in_batches",
    "recognise",
]
