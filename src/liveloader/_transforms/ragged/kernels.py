"""Loading the ragged ops' kernels, each of which is compiled when a pipeline first needs it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..._kernels.codes import CALL_COLUMNS, COLUMNS
from ..._kernels.library import Library, load_library
from ..._kernels.loading import load

KERNELS = ("arrange", "blur", "colour", "decode", "files", "noise", "resample", "warp")
_NO_ROWS, _NO_NUMBERS = np.empty(0, np.int64), np.empty((0, 1))


@functools.cache
def load_kernel(name: str) -> Library:
    """Return the library of one of the `KERNELS`, having loaded all that calling it takes."""
    tables()
    call_kernels()
    library = load_library(f"ragged.{name}", may_compile=True)
    assert library is not None
    return library


@functools.cache
def call_kernels() -> Any:
    def first_use(module: Any) -> None:
        table, calls = np.empty((0, COLUMNS), np.int64), np.empty((0, CALL_COLUMNS), np.int64)
        module.record(table, _NO_ROWS, table, (0, 0, 0), _NO_NUMBERS, 0, calls)
        module.run(calls, _NO_ROWS, 0, 0, 0)

    return load("ragged.calls", first_use)


@functools.cache
def tables() -> Any:
    streams = np.empty(0, np.uint64)
    return load("tables", lambda module: module.fill_uniform(streams, _NO_ROWS, 0, _NO_NUMBERS))


@functools.cache
def box_filler(item_size: int) -> Any:
    batch, fill = np.empty((0, 0, 0, 0), f"u{item_size}"), np.empty(0, f"u{item_size}")
    boxes = np.empty((0, 5), np.int64)
    return load("tables", lambda it: it.fill_boxes(batch, _NO_ROWS, boxes, fill)).fill_boxes
