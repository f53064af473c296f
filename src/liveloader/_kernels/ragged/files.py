"""The kernels that read or examine all of a batch's files, with one release of the GIL.

They take the address of the files' paths, as C strings that lie end to end.
"""

from __future__ import annotations

import sys

import numpy as np
from numba import types

from ..addresses import bytes_at, call_at, longs_at, signed_longs_at
from ..codes import COLUMNS, FILE, FILE_SIZE
from ..hashing import GOLDEN, mix
from ..jit import helper, kernel
from ..jpeg.instructions import on_stack, write64

_open = types.ExternalFunction("fopen", types.intp(types.intp, types.intp))
_read = types.ExternalFunction("fread", types.intp(*[types.intp] * 4))
_has_failed = types.ExternalFunction("ferror", types.intc(types.intp))
_close = types.ExternalFunction("fclose", types.intc(types.intp))
_mode_space, _status_space = on_stack(8), on_stack(256)

_MODE = int.from_bytes(b"rbe" if sys.platform == "linux" else b"rb", "little")
"""The mode of `fopen`. With `e`, a program that is started meanwhile does not inherit the file."""
_AT_FDCWD, _STATX_BASIC_STATS = -100, 0x7FF
_VERSION_WORDS = 4, 5, 12, 13, 14, 15
"""The 64-bit words of Linux's `struct statx` that hold the inode, the size, ctime and mtime."""


@helper
def _next(path: int) -> int:
    while bytes_at(path)[0]:
        path += 1
    return path + 1


@kernel
def read_files(path: int, count: int, table: int, memory: int, room: int) -> int:
    """Read files end to end into `memory`, note where they lie, and return how many fit.

    A file that cannot be read, or that comes first and does not fit, gets a size of -1.
    """
    mode = _mode_space()
    write64(mode, _MODE)
    for n in range(count):
        image, size = signed_longs_at(table + 8 * COLUMNS * n), -1
        file = _open(path, mode)
        if file:
            size = _read(memory, 1, room, file)
            if _has_failed(file):
                size = -1
            _close(file)
        if size == room and n:
            return n
        image[FILE], image[FILE_SIZE] = memory, size if size < room else -1
        taken = max(image[FILE_SIZE], 0)
        path, memory, room = _next(path), memory + taken, room - taken
    return count


@kernel
def hash_versions(path: int, count: int, statx: int, out: int) -> None:
    """Write a hash of each file's path, inode, size and times, or 0 if `statx` fails for it."""
    status = _status_space()
    for n in range(count):
        following, hashed = _next(path), np.uint64(0)
        if not call_at(statx, (_AT_FDCWD, path, 0, _STATX_BASIC_STATS, status)) & 0xFFFFFFFF:
            for at in range(path, following):
                hashed = mix(hashed + GOLDEN + np.uint64(bytes_at(at)[0]))
            for word in _VERSION_WORDS:
                hashed = mix(hashed + GOLDEN + longs_at(status)[word])
        longs_at(out)[n], path = hashed, following
