"""Reading and examining many files in one call.

Python would release the GIL at each system call, and many threads would then queue for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._types import Array, Integers
from ..._util.addresses import address_of
from ..._util.libc import libc
from .kernels import load_kernel


def read_file(path: Any) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def read_files(paths: Sequence[Any], table: Integers, memory: Array) -> int:
    """Read files into `memory`, note in `table` where they lie, and return how many fit."""
    names, read = _c_strings(paths), load_kernel("files").functions["read_files"]
    places = address_of(table, 1), address_of(memory, 1)
    count: int = read(address_of(names, 1), len(paths), *places, len(memory))
    return count


def hash_versions(paths: Sequence[Any]) -> Integers | None:
    """Return a number for each file that changes with it, or is 0. None means that all would be."""
    if (statx := _statx()) is None:
        return None
    names, hashes = _c_strings(paths), np.empty(len(paths), np.int64)
    examine = load_kernel("files").functions["hash_versions"]
    examine(address_of(names, 1), len(paths), statx, address_of(hashes, 1))
    return hashes


@functools.cache
def _statx() -> int | None:
    """Return the address of `statx`, whose result, unlike `stat`'s, is alike on all processors."""
    is_there = sys.platform == "linux" and hasattr(libc(), "statx")
    return ctypes.cast(libc().statx, ctypes.c_void_p).value if is_there else None


def _c_strings(paths: Sequence[Any]) -> Any:
    """Return paths end to end. If any is no path, all are empty, and so are left to Python."""
    with contextlib.suppress(TypeError, ValueError):
        names = bytearray(b"\0").join([*map(os.fsencode, paths), b""])
        if names.count(0) == len(paths):
            return names
    return bytearray(len(paths))
