"""Downloading the bytes of a block, or a whole file, into room that is reserved in the cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from ..._formats.cells import Chunk
from ..._formats.outlines import Block, read_block
from ..._formats.readers import read_chunks
from ..._formats.source import SourceFile
from .. import remote
from ..addresses import map_file
from ..file import File
from ..staging import source_of, staged, temporary
from .folder import Reservation
from .settings import FetchSettings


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
    with temporary(f"{room.prefix}.copy") as path:
        with room.create(path) as stream:
            remote.fetch(file, part.ranges, stream, options)
        read = functools.partial(read_block, name, part)
        yield SourceFile(path, map_file(path), settings.parsing, limit, []), read
