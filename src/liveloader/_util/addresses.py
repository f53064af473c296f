"""Reading memory by its address."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._types import Array, Integers

_LARGE_ROW = 8 << 10


def window(address: int, length: int, item: str) -> Any:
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
    rows = np.asarray(window(1, 1 << 49, f"|V{size}"))[addresses - 1].view(np.uint8)
    if out is None:
        return rows.reshape(len(addresses), size)
    out.reshape(-1).view(np.uint8)[:] = rows
    return out


def address_of(out: Array, size: int) -> int:
    """Return an array's address, faster than NumPy. Raise if it is too small or not contiguous."""
    return ctypes.addressof(ctypes.c_char.from_buffer(out, size - 1)) - size + 1  # type: ignore[arg-type]
