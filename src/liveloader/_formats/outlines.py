"""A file's row count, types and blocks, from the few bytes that tell them, and reading a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .cells import Chunk, Name
from .column_types import Type
from .source import Parsing, SourceFile

BLOCK_BYTES = 32 << 20
"""The size that a block should have, fetched or decoded, where the format leaves a choice."""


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


def outline_of(
    format_name: str, read: Callable[[int, int], bytes], size: int, parsing: Parsing
) -> Outline | None:
    """Outline an uncompressed file through `read(start, stop)`, or return None if it cannot be."""
    return None


def rows_between(outline: Outline, start: int, stop: int) -> Block:
    """Return the block of these rows of a .npy or .bin file, which can be cut anywhere."""
    raise NotImplementedError


def read_block(format_name: str, block: Block, source: SourceFile) -> Iterator[Chunk]:
    """Yield a block's rows from a `source` that holds only its ranges, back to back."""
    raise NotImplementedError
