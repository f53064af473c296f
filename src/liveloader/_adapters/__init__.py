"""Recognising datasets and transforms. Only this package imports torchvision, and on demand."""

from .._fusion import load_kernels
from .chain import WORTH_LOADING
from .columns import as_indices
from .datasets import Recognition, recognise
from .sources import Draws, Source
from .stand_ins import StandIns
from .stock import Note, Unrecognised, reads_in_batches

__all__ = [
    "WORTH_LOADING",
    "Draws",
    "Note",
    "Recognition",
    "Source",
    "StandIns",
    "Unrecognised",
    "as_indices",
    "load_kernels",
    "reads_in_batches",
    "recognise",
]
