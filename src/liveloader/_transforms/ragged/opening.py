"""Opening images as ragged batches: from files, from their bytes, or as arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._kernels.codes import COLUMNS, FILE, FILE_SIZE, HEIGHT, PLACE, UNOPENED, WIDTH
from ..._types import Array, Integers
from ..._util.addresses import address_of
from .batch import BLANK, RaggedImageBatch, describe
from .decoders import decode, max_pixels
from .files import read_file, read_files
from .kernels import load_kernel
from .scratch import ScratchMemory

CHUNK_BYTES = 10 << 20
"""The most bytes of files, and of pixels, that a thread holds at a time, apart from one image."""
_file_memory = ScratchMemory()


class Opener:
    """The maker of consecutive batches, each of which must be used up before the next is made.

    If images will be `decoded_whole`, a batch holds as few as keep their pixels within a chunk.
    """

    def __init__(self, memory: ScratchMemory, *, decoded_whole: bool) -> None:
        self._memory, self._decoded_whole = memory, decoded_whole

    def files(self, paths: Sequence[Any]) -> Iterator[RaggedImageBatch]:
        """Read files without the GIL. Python reads again any that fail, to raise its own error."""
        start = 0
        while start < len(paths):
            _file_memory.reset()
            table = np.empty((len(paths) - start, COLUMNS), np.int64)
            count = read_files(paths[start:], table, _file_memory.take(CHUNK_BYTES))
            yield from self._encoded(table[:count], paths[start:], read_file)
            start += count

    def encoded(self, files: Iterable[bytes | Exception]) -> Iterator[RaggedImageBatch]:
        group: list[bytes | Exception] = []
        size = 0
        for data in files:
            group.append(data)
            size += 0 if isinstance(data, Exception) else len(data)
            if size >= CHUNK_BYTES:
                yield from self._of_bytes(group)
                group, size = [], 0
        if group:
            yield from self._of_bytes(group)

    def _of_bytes(self, files: list[bytes | Exception]) -> Iterator[RaggedImageBatch]:
        table = np.empty((len(files), COLUMNS), np.int64)
        table[:, FILE : FILE_SIZE + 1] = [
            (np.frombuffer(data, np.uint8).ctypes.data, len(data))
            if type(data) is bytes
            else (0, -1)
            for data in files
        ]
        return self._encoded(table, files, _bytes_or_raise)

    def arrays(self, images: list[Array]) -> Iterator[RaggedImageBatch]:
        """Open `[H, W, 3]` bytes."""
        yield RaggedImageBatch(
            np.array(list(map(describe, images)), np.int64), self._memory, images
        )

    def _encoded(
        self, table: Integers, files: Sequence[Any], read: Callable[[Any], bytes]
    ) -> Iterator[RaggedImageBatch]:
        """Open some files. `read` gives the bytes of each one that `table` does not locate."""
        open_files = load_kernel("decode").functions["open_files"]
        open_files(address_of(table, 1), len(table), max_pixels())
        is_unopened = table[:, PLACE] == UNOPENED
        owners: list[Any] = [files]
        failures: dict[int, Exception] = {}
        start = size = 0
        for row in np.flatnonzero(is_unopened | self._decoded_whole).tolist():
            if is_unopened[row]:
                address, length = table[row, FILE : FILE_SIZE + 1].tolist()
                try:
                    pixels = decode(
                        read(files[row]) if length < 0 else ctypes.string_at(address, length)
                    )
                except Exception as error:
                    pixels, failures[row - start] = BLANK, error
                table[row] = describe(pixels)
                owners.append(pixels)
            size += 3 * int(table[row, HEIGHT] * table[row, WIDTH])
            if size >= CHUNK_BYTES:
                yield self._batch(table[start : row + 1], owners, failures)
                owners, failures, start, size = [files], {}, row + 1, 0
        if start < len(table):
            yield self._batch(table[start:], owners, failures)

    def _batch(
        self, table: Integers, owner: Any, failures: dict[int, Exception]
    ) -> RaggedImageBatch:
        images = RaggedImageBatch(table, self._memory, owner)
        images.failures = failures
        return images


def _bytes_or_raise(data: bytes | Exception) -> bytes:
    if isinstance(data, Exception):
        raise data
    return data
