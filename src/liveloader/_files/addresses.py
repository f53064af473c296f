"""Mapping files without keeping them open."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref

import numpy as np

from .._types import Array
from .._util.addresses import window
from .._util.libc import MAP_FAILED, libc


def map_file(path: str) -> Array:
    """Map a file as read-only bytes, which stay mapped until the last view of them is gone."""
    with open(path, "rb", 0) as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.empty(0, np.uint8)
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        address = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map it into memory ({os.strerror(code)})", path)
    memory = np.asarray(window(address, size, "|u1"))
    weakref.finalize(memory, libc().munmap, address, size).atexit = False
    return memory


def mapping_limit() -> int:
    """Return how many mappings Linux allows a process. Other systems get about its default."""
    try:
        with open("/proc/sys/vm/max_map_count") as setting:
            return int(setting.read())
    except (OSError, ValueError):
        return 1 << 16


@functools.cache
def all_memory() -> memoryview:
    """Return the process's bytes from address 1 on, since NumPy takes address 0 for no buffer.

    The caller keeps what it reads mapped.
    """
    return memoryview((ctypes.c_ubyte * (1 << 49)).from_address(1)).cast("B").toreadonly()


def trim_heap() -> None:
    """Give freed memory back to the system, which glibc does not do by itself."""
    if sys.platform == "linux" and hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)
