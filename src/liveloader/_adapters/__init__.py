"""Recognising datasets and transforms. Only this package imports torchvision, and on demand."""

from .._fusion import load_kernels
from .chain import WORTH_LOADING
from .datasets import Recognition, recognise
from .opening import Opened, open_sample
from .parts import part_finder
from .search import random_step_in, reseeders_in, tell_epoch
from .sources import Draws, Input, Source
from .stand_ins import StandIns
from .stock import Note, Unrecognised, reads_in_batches

__all__ = [
    "WORTH_LOADING",
    "Draws",
    "Input",
    "Note",
    "Opened",
    "Recognition",
    "Source",
    "StandIns",
    "Unrecognised",
    "load_kernels",
    "open_sample",
    "part_finder",
    "random_step_in",
    "reads_in_batches",
    "recognise",
    "reseeders_in",
    "tell_epoch",
]
