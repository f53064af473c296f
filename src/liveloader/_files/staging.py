"""Getting a file ready for its format's reader: local, decompressed, and named in errors."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from .._formats.compression import compression_of, open_compressed
from .._formats.readers import MAY_BE_EMPTY
from .._formats.source import Malformed, Parsing, SourceFile, check_size
from . import remote
from .addresses import map_file
from .file import File
from .replacing import free_name, remove

_LEAST_LIMIT = 1 << 30
_MAX_RATIO = 200
_BLOCK = 1 << 20
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}
_TAR_COMPRESSIONS = {
    rb"\x1f\x8b\x08": "gz",
    rb"BZh[1-9]1AY&SY": "bz2",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x28\xb5\x2f\xfd": "zst",
}
"""By their first bytes. WebDataset opens a compressed shard whatever its name."""


class Busy(Exception):
    """What is needed from the cache is taken at the moment, such as an entry's lock."""


def decoded_limit(file: File, max_bytes: int | None) -> int:
    return max_bytes or max(_LEAST_LIMIT, _MAX_RATIO * file.size)


def private(path: str, flags: int) -> int:
    """Open a file that only this user can read, as the `opener` of `open`."""
    return os.open(path, flags, 0o600)


def _create(path: str) -> IO[bytes]:
    return open(path, "wb", opener=private)


@contextlib.contextmanager
def staged(
    file: File,
    format_name: str,
    prefix: str,
    limit: int,
    storage_options: Mapping[str, Any],
    advance: Callable[[int], None],
    create: Callable[[str], IO[bytes]] = _create,
) -> Iterator[str]:
    """Yield the path of a local, decompressed version of the file. Copies begin with `prefix`."""
    local = file.path
    with contextlib.ExitStack() as copies:
        if file.is_remote:
            local = copies.enter_context(temporary(free_name(f"{prefix}.copy")))
            with create(local) as stream:
                remote.fetch(file, None, stream, storage_options)
        if compression := _compression(file, format_name, local):
            plain = copies.enter_context(temporary(free_name(f"{prefix}.plain")))
            with open_compressed(local, compression) as packed, create(local := plain) as unpacked:
                while data := packed.read(_BLOCK):
                    check_size(unpacked.tell() + len(data), limit)
                    unpacked.write(data)
                    advance(0)
        yield local


def _compression(file: File, format_name: str, local: str) -> str | None:
    if format_name != "tar" or compression_of(file.name):
        return compression_of(file.name)
    with open(local, "rb") as stream:
        start = stream.read(16)
    found = [name for magic, name in _TAR_COMPRESSIONS.items() if re.match(magic, start)]
    return compression_of(found[0]) if found else None


def source_of(file: File, format_name: str, path: str, parsing: Parsing, limit: int) -> SourceFile:
    """Return the reader's input for a file that is staged at `path`."""
    source = SourceFile(path, map_file(path), parsing, limit, [])
    is_whole = file.size or not compression_of(file.name)
    if not len(source.memory) and not (format_name in MAY_BE_EMPTY and is_whole):
        raise Malformed("it is empty, which is not valid in its format.")
    return source


@contextlib.contextmanager
def naming_errors(file: File, folder: str) -> Iterator[None]:
    """Turn what goes wrong while `file` is read into the cache `folder` into an error naming it."""
    try:
        yield
    except Malformed as error:
        line = "" if error.line is None else f", line {error.line}"
        raise ValueError(f"{file.path}{line}: {error}") from error.__cause__
    except (Busy, ImportError, MemoryError, Warning):  # a warning that a filter made an error
        raise
    except Exception as error:
        code, about = getattr(error, "errno", None), str(getattr(error, "filename", ""))
        in_cache = about.startswith(folder) or folder.startswith(about or "\0")
        if code in _NO_ROOM or (code and in_cache):
            raise OSError(
                code,
                f"{os.strerror(code)}: cannot write the cache of {file.path} in {folder}. "
                "Make room, or choose another folder with cache_dir= or LIVELOADER_CACHE.",
            ) from error
        if code or file.path in "".join([str(error), *getattr(error, "__notes__", ())]):
            raise
        file.check()
        raise ValueError(
            f"{file.path}: it is truncated, damaged or not what its name says "
            f"({type(error).__name__}: {error})"
        ) from error


@contextlib.contextmanager
def temporary(path: str) -> Iterator[str]:
    """Delete `path` on exit. Its name is fixed, so a later run cleans up after a killed one."""
    try:
        yield path
    finally:
        if not remove(path):  # on Windows, a view in a traceback or a cycle still maps it
            _clear_tracebacks(sys.exc_info()[1])
            gc.collect()
            remove(path)


def _clear_tracebacks(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
