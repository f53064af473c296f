"""Loading the ragged ops' kernels, each of which is compiled when a pipeline first needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._kernels.loading import load
from ..._types import Array

_NOTHING, _NO_ROWS = np.empty((0, 7), np.int64), np.empty(0, np.int64)
_NO_NUMBERS = np.empty((0, 1))


@functools.cache
def load_kernel(name: str) -> Callable[[Array, Array, Array, int], None]:
    tables()
    module = load(name, lambda module: module.run(_NOTHING, _NOTHING, _NO_NUMBERS, 0))
    run: Callable[[Array, Array, Array, int], None] = module.run
    return run


@functools.cache
def tables() -> Any:
    def first_use(module: Any) -> None:
        module.lay_out(_NOTHING, _NOTHING)
        module.fill_uniform(np.empty(0, np.uint64), _NO_ROWS, 0, _NO_NUMBERS)

    return load("tables", first_use)


@functools.cache
def box_filler(item_size: int) -> Any:
    batch, fill = np.empty((0, 0, 0, 0), f"u{item_size}"), np.empty(0, f"u{item_size}")
    return load("tables", lambda it: it.fill_boxes(batch, _NO_ROWS, _NOTHING, fill)).fill_boxes
