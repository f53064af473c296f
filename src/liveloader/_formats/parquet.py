"""The reader of Parquet files, whole or a block of row groups at a time, and their outlines."""

from __future__ import annotations

import bisect
import functools
import io
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .._types import Array
from . import outlines
from .arrow_cells import batch_chunks, true_causes
from .cells import Chunk
from .outlines import Block, Outline, ReadRange, merged
from .parquet_footer import Footer
from .source import CHUNK_BYTES, Malformed, SourceFile

_TRAILER = struct.Struct("<I4s")
"""The end of a file: its footer's length, and the magic."""
_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_LEAST_TAIL, _MOST_TAIL, _TAIL_SHARE = 1 << 10, 64 << 10, 400
_PADDING = 100
"""The bytes that pyarrow reads past a column chunk, whose size some old writers understate."""
_SLACK = 1 / 32
"""The gap between two ranges that is fetched to save a request, as a share of the longer one."""
_BUFFER = 1 << 20
_QUICK_ROWS, _LEAST_ROOM = 1024, 256 << 20
_COPIES = 4
"""The memory that pyarrow takes to build a batch of strings, as a multiple of its size."""


def read_parquet(source: SourceFile) -> Iterator[Chunk]:
    size = len(source.memory)
    return _read(_SparseFile(source.memory, [(0, size)]), None, source)


def read_block(block: Block, source: SourceFile) -> Iterator[Chunk]:
    return _read(_SparseFile(source.memory, block.ranges), range(*block.where), source)


def outline_parquet(read: ReadRange, size: int, source: SourceFile) -> Outline | None:
    tail = _tail(read, size, min(_MOST_TAIL, max(_LEAST_TAIL, size // _TAIL_SHARE)))
    with true_causes():
        footer = Footer(_opened(tail), source)
        if not (footer.groups and footer.columns):
            return Outline({}, [])
        found = {column.name: footer.type_of(column) for column in footer.columns}
    if len(known := {name: pair for name, pair in found.items() if pair}) < len(found):
        return None
    types = {name: kind for name, (kind, _) in known.items()}
    blocks, last_size = list[Block](), 0
    for number, group in footer.groups.items():
        ranges = tuple(_range(group.column(leaf), size) for leaf in footer.leaves)
        heap = sum(footer.heap_size(group, each, types[each.name]) for each in footer.columns)
        own_size = max(footer.least_size(group), heap, sum(stop - start for start, stop in ranges))
        block = Block(group.num_rows, ranges, heap, [number, number + 1])
        if blocks and last_size + own_size <= outlines.BLOCK_BYTES:
            last, own_size = blocks.pop(), last_size + own_size
            ranges, where = (*merged(last.ranges), *ranges), [last.where[0], number + 1]
            block = Block(last.rows + block.rows, ranges, last.heap_bytes + heap, where)
        blocks.append(block)
        last_size = own_size
    end = size - len(tail), size
    blocks = [b._replace(ranges=merged([*merged(b.ranges), end], _SLACK)) for b in blocks]
    return Outline(types, blocks, tuple(name for name, (_, guess) in known.items() if guess))


def _tail(read: ReadRange, size: int, first: int) -> bytes:
    """Return a file's footer and trailer, in one read if the `first` bytes hold them."""
    tail = read(max(0, size - first), size)
    length, magic = _TRAILER.unpack(tail[-_TRAILER.size :].rjust(_TRAILER.size))
    if magic == _ENCRYPTED:
        raise Malformed("it is encrypted. Decrypt it first, or read it yourself in reader=.")
    if magic != _MAGIC or (length := length + _TRAILER.size) > size:
        raise Malformed("it is truncated, damaged or not Parquet: it does not end in a footer.")
    return tail[-length:] if length <= len(tail) else read(size - length, size - len(tail)) + tail


def _opened(tail: bytes) -> Any:
    # A footer is not compressed, so its own size bounds what it holds.
    return pq.ParquetFile(
        pa.BufferReader(_MAGIC + tail),
        thrift_string_size_limit=len(tail),
        thrift_container_size_limit=len(tail),
    )


def _range(chunk: Any, size: int) -> tuple[int, int]:
    if chunk.file_path:
        raise Malformed(f"its rows are in other files, such as {chunk.file_path!r}. Give those.")
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    if start < 0 or not start <= (stop := start + chunk.total_compressed_size) <= size:
        raise Malformed(f"it is damaged: its footer puts {chunk.path_in_schema!r} outside of it.")
    return start, min(size, stop + _PADDING)


def _read(file: _SparseFile, wanted: range | None, source: SourceFile) -> Iterator[Chunk]:
    with true_causes():
        footer = Footer(_opened(_tail(file.between, file.size, _TRAILER.size)), source)
        groups = {n: group for n, group in footer.groups.items() if wanted is None or n in wanted}
        source.check_size(sum(map(footer.least_size, groups.values())))
        if footer.columns:
            batches = _batches(file, footer, groups, max(source.max_bytes, _LEAST_ROOM))
            yield from batch_chunks(batches, source, CHUNK_BYTES // 2)


def _batches(file: _SparseFile, footer: Footer, groups: dict[int, Any], room: int) -> Iterator[Any]:
    """Yield batches that take about a chunk, and that no repeated string can make exceed `room`."""

    @functools.lru_cache(1)
    def reader(coded: tuple[int, ...]) -> Any:
        options = {"metadata": footer.metadata, "buffer_size": _BUFFER, "pre_buffer": False}
        return pq.ParquetFile(file, read_dictionary=coded, **options)

    for number, group in groups.items():
        worst = {leaf: _worst_size(file, group.column(leaf)) for leaf in footer.leaves}
        worst |= dict.fromkeys(footer.coded, 0)
        # Where a single row might be too large, its strings stay in their dictionary.
        coded = tuple(leaf for leaf, size in worst.items() if size > room * group.num_rows)
        worst_row = 1 + sum(worst[leaf] for leaf in worst.keys() - coded) // group.num_rows
        safe = max(CHUNK_BYTES // worst_row, min(_QUICK_ROWS, room // _COPIES // worst_row))
        rows = min(safe, CHUNK_BYTES * group.num_rows // max(1, footer.least_size(group)))
        batches = reader(coded).iter_batches(max(1, rows), [number], footer.names, False)
        for batch in batches:  # "a.b" also names the field b of a struct a
            yield batch if batch.schema.names == footer.names else batch.select(footer.names)


def _worst_size(file: _SparseFile, chunk: Any) -> int:
    """Return the most that a column chunk's strings can grow by where they repeat."""
    start, _ = _range(chunk, file.size)
    if chunk.physical_type != "BYTE_ARRAY":
        return 0
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        return int(chunk.num_values * chunk.total_uncompressed_size)
    if not any("DICTIONARY" in name for name in chunk.encodings):
        return 0
    # The first page is the dictionary. Its Thrift header begins with the page's type, in two bytes,
    # and after one more has the uncompressed size as a zigzag varint.
    size = 0
    for place, byte in enumerate(file.between(start + 3, start + 8)):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return int(chunk.num_values * (size >> 1))


class _SparseFile(io.RawIOBase):
    """A file of which only some ranges are at hand, back to back in `memory`. One is its end."""

    def __init__(self, memory: Array, ranges: Sequence[Sequence[int]]) -> None:
        self._memory, self._ranges, self._position = memory, ranges, 0
        self._starts = [start for start, _ in ranges]
        self._places = [0, *itertools.accumulate(stop - start for start, stop in ranges)]
        self.size = ranges[-1][1]

    def _view(self, start: int, stop: int) -> memoryview:
        number, stop = bisect.bisect(self._starts, start) - 1, min(stop, self.size)
        if number < 0 or stop > self._ranges[number][1]:
            raise Malformed("its footer has changed since its blocks were planned.")
        shift = self._places[number] - self._starts[number]
        return self._memory[start + shift : stop + shift].data

    def between(self, start: int, stop: int) -> bytes:
        return self._view(start, stop).tobytes()

    def read(self, size: int = -1) -> Any:
        view = self._view(self._position, self.size if size < 0 else self._position + size)
        self._position += len(view)
        return view

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
