"""Mapping files without keeping them open, and copying from many of them in one call."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._types import Array, Integers
from .._util.libc import MAP_FAILED, libc

_LARGE_ROW = 8 << 10


def map_file(path: str) -> Array:
    """Map a file as read-only bytes, which stay mapped until the last view of them is gone."""
    with open(path, "rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.empty(0, np.uint8)
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        address = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map it into memory ({os.strerror(code)})", path)
    memory = np.asarray(_window(address, size, "|u1"))
    weakref.finalize(memory, libc().munmap, address, size).atexit = False
    return memory


def trim_heap() -> None:
    """Give freed memory back to the system, which glibc does not do by itself."""
    if sys.platform == "linux" and hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)


def _window(address: int, length: int, item: str) -> Any:
    """Return a NumPy array interface whose overlapping items start at every byte."""
    interface = {"data": (address, True), "shape": (length,), "strides": (1,), "typestr": item}
    return SimpleNamespace(__array_interface__={"version": 3, **interface})


def read_at(addresses: Integers, size: int, out: Array | None = None) -> Array:
    """Copy `size` bytes from each address into a row of a new array, or of the contiguous `out`.

    The caller keeps them mapped. This spares a call for each file, and needs no compiled kernel.
    """
    if size >= _LARGE_ROW:  # indexing would copy twice
        out = np.empty((len(addresses), size), np.uint8) if out is None else out
        first = out.ctypes.data
        for row, address in enumerate(addresses.tolist()):
            ctypes.memmove(first + row * size, address, size)
        return out
    # The window spans unmapped memory too, so it gets no name by which a debugger could print it.
    rows = np.asarray(_window(1, 1 << 49, f"|V{size}"))[addresses - 1].view(np.uint8)
    if out is None:
        return rows.reshape(len(addresses), size)
    out.reshape(-1).view(np.uint8)[:] = rows
    return out
