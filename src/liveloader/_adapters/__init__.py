"""Recognising datasets and transforms. torchvision is imported on demand."""

from .chain import WORTH_LOADING
from .containers import contents
from .datasets import Recognition, recognise
from .generators import private_generators, private_generators_kept
from .keeping import Keeping
from .opening import file_of, open_sample
from .parts import part_finder
from .registry import register_dataset, register_transform
from .search import objects_in, random_step_in, reseeders_in, tell_epoch, with_set_epoch
from .sources import Draws, Input, Source
from .stand_ins import StandIns
from .stock import Note, Unrecognised, reads_in_batches
from .streams import resumes_by_state, shard_of

__all__ = [
    "WORTH_LOADING",
    "Draws",
    "Input",
    "Keeping",
    "Note",
    "Recognition",
    "Source",
    "StandIns",
    "Unrecognised",
    "contents",
    "file_of",
    "objects_in",
    "open_sample",
    "part_finder",
    "private_generators",
    "private_generators_kept",
    "random_step_in",
    "reads_in_batches",
    "recognise",
    "register_dataset",
    "register_transform",
    "reseeders_in",
    "resumes_by_state",
    "shard_of",
    "tell_epoch",
    "with_set_epoch",
]
