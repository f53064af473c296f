"""Downloading the bytes of a block, or a whole file, into memory or into room in the cache."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, cast

import numpy as np

from ..._formats.cells import Chunk
from ..._formats.outlines import Block, read_block
from ..._formats.readers import read_chunks
from ..._formats.source import SourceFile
from ..._types import Array
from .. import remote
from ..addresses import map_file
from ..file import File
from ..staging import source_of, staged, temporary
from .folder import Reservation
from .settings import FetchSettings

_MOST_IN_MEMORY = 40 << 20


class _DownloadBuffer(threading.local):
    """A thread's memory for one download after another. New pages cost as much as the download."""

    _memory, _position = np.empty(0, np.uint8), 0

    def of_size(self, size: int) -> Array:
        """Return the memory that the next `size` bytes will be written to."""
        if size > len(self._memory):
            self._memory = np.empty(size + size // 4, np.uint8)
        self._position = 0
        return self._memory[:size]

    def write(self, data: bytes) -> None:
        start, self._position = self._position, self._position + len(data)
        self._memory[start : self._position] = np.frombuffer(data, np.uint8)


_download_buffer = _DownloadBuffer()


@contextlib.contextmanager
def staged_block(
    file: File,
    part: Block | None,
    settings: FetchSettings,
    room: Reservation,
    advance: Callable[[int], None] = lambda rows: None,
) -> Iterator[tuple[SourceFile, Callable[[SourceFile], Iterable[Chunk]]]]:
    """Yield a part of a file, or all of it, as a local file with the function that reads it."""
    name, limit = settings.format_of(file), settings.decoded_limit(file)
    options, read = settings.storage_options, functools.partial(read_chunks, name)
    if part is None:
        with staged(file, name, room.prefix, limit, options, advance, room.create) as path:
            yield source_of(file, name, path, settings.parsing, limit), read
        return
    read = functools.partial(read_block, name, part)
    if not staged_size(part):
        memory = _download_buffer.of_size(fetched_size(part))
        remote.fetch(file, part.ranges, cast("IO[bytes]", _download_buffer), options)
        yield SourceFile("", memory, settings.parsing, limit, []), read
        return
    with temporary(f"{room.prefix}.copy") as path:
        with room.create(path) as stream:
            remote.fetch(file, part.ranges, stream, options)
        yield SourceFile(path, map_file(path), settings.parsing, limit, []), read


def fetched_size(part: Block) -> int:
    return sum(stop - start for start, stop in part.ranges)


def staged_size(part: Block) -> int:
    """Return the room that a part's bytes take in the cache. Most stay in memory."""
    return size if (size := fetched_size(part)) > _MOST_IN_MEMORY else 0
