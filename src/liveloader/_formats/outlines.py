"""A file's row count, types and blocks, from the few bytes that tell them, and reading a block."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .cells import Chunk, Name
from .column_types import Type
from .source import Parsing, SourceFile, optional_import

BLOCK_BYTES = 32 << 20
"""The size that a block should have, fetched or decoded, where the format leaves a choice."""
_FORMATS = {
    # format: its module here, its function that outlines, and the module with its `read_block`
    "npy": ("numpy_files", "outline_npy", "stored_arrays"),
    "bin": ("tokens", "outline_bin", "stored_arrays"),
    "safetensors": ("safetensors_files", "outline_safetensors", "stored_arrays"),
    "parquet": ("parquet", "outline_parquet", "parquet"),
    "tar": ("shards", None, "shards"),
}

ReadRange: TypeAlias = Callable[[int, int], bytes]


class Block(NamedTuple):
    """Consecutive rows of a file that can be read without the rest of it."""

    rows: int
    ranges: tuple[tuple[int, int], ...]
    """The start and stop of each range of the file's bytes that is needed, in ascending order."""
    heap_bytes: int
    """An estimate of the decoded size of the values that have no fixed size, such as text."""
    where: Any = None
    """What else `read_block` needs to know, as plain values that survive a trip through JSON."""


class Outline(NamedTuple):
    types: dict[Name, Type]
    """The types of the columns that `columns=` asks for, by their trimmed names."""
    blocks: list[Block]
    """All rows in order. No block is empty."""
    guessed: tuple[Name, ...] = ()
    """The columns whose values may need a wider type, so that each block read must be checked.

    A Parquet footer counts lists of 1 and 3 items as it does lists of 2 and 2, and an empty list
    as it does a missing item. Joining the types of one block that was read corrects most guesses.
    """


def outline_of(format_name: str, read: ReadRange, size: int, parsing: Parsing) -> Outline | None:
    """Outline an uncompressed file through `read(start, stop)`, or return None if it cannot be."""
    module, function, _ = _FORMATS.get(format_name, ("", None, ""))
    if function is None or not size:
        return None
    unread = SourceFile("", np.empty(0, np.uint8), parsing, sys.maxsize, [])
    outline: Outline | None = getattr(_module(module), function)(read, size, unread)
    if outline is None:
        return None
    types = {_trimmed(name): kind for name, kind in outline.types.items()}
    return Outline(types, outline.blocks, tuple(map(_trimmed, outline.guessed)))


def _trimmed(name: Name) -> Name:
    return tuple(map(str.strip, name))


def rows_between(outline: Outline, start: int, stop: int) -> Block:
    """Return the block of these rows of a .npy or .bin file, which can be cut anywhere."""
    rows, ((first, last),), heap_bytes, where = outline.blocks[0]
    row_size = (last - first) // rows
    span = first + start * row_size, first + stop * row_size
    return Block(stop - start, (span,), heap_bytes // rows * (stop - start), where)


def read_block(format_name: str, block: Block, source: SourceFile) -> Iterator[Chunk]:
    """Yield a block's rows from a `source` that holds only its ranges, back to back.

    A tar's block is a range from `shards.cut_points`. It may lack extensions that others have.
    """
    yield from _module(_FORMATS[format_name][2]).read_block(block, source)


def merged(ranges: Iterable[tuple[int, int]], slack: float = 0) -> tuple[tuple[int, int], ...]:
    """Sort ranges, and join neighbours whose gap is at most `slack` times the longer of them."""
    joined: list[tuple[int, int]] = []
    last_size = 0
    for start, stop in sorted(ranges):
        if joined and start - joined[-1][1] <= slack * max(last_size, stop - start):
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif stop > start:
            joined.append((start, stop))
        last_size = stop - start
    return tuple(joined)


def _module(name: str) -> Any:
    if name == "parquet":
        optional_import("pyarrow", "Reading parquet files")
    return importlib.import_module(f"{__package__}.{name}")
