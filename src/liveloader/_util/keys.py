"""Keys as arrays of integers."""

from __future__ import annotations

import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._types import Integers
from .arrays import numbers_of

GIL_HELD_UP_TO = 500
"""The most items for which NumPy's arithmetic and indexing hold the GIL (`take` never does).

While the training loop runs, getting it back costs a hundred times what such a call does.
"""
_COUNTING = np.arange(GIL_HELD_UP_TO, dtype=np.int64)


def as_indices(keys: Any) -> Integers | None:
    """Return `keys` as an array, perhaps the one given, or None unless all act as integers."""
    if type(keys) is range:
        if keys.step == 1 and len(keys) <= GIL_HELD_UP_TO:
            return _COUNTING[: len(keys)] + keys.start
        return np.arange(keys.start, keys.stop, keys.step, dtype=np.int64)
    if type(keys) is Tensor:
        # A view would dangle once the tensor moved, as `share_memory_` makes it do.
        keys = None if keys.is_floating_point() else numbers_of(keys).copy()
    if type(keys) in (np.ndarray, np.memmap):
        if keys.ndim != 1 or keys.dtype.kind not in "iu":
            return None
        # A read-only array would be another type to Numba, and need kernels of its own.
        return (
            np.ascontiguousarray(keys, np.int64)
            if keys.flags.writeable
            else np.array(keys, np.int64)
        )
    if type(keys) not in (list, tuple):
        return None
    kinds = set(map(type, keys))
    if not all(kind in (int, Tensor) or issubclass(kind, np.integer) for kind in kinds):
        return None
    if Tensor in kinds and any(_acts_otherwise(key) for key in keys):
        return None
    try:
        return np.asarray(array.array("q", keys)).view(np.int64)
    except (TypeError, OverflowError):
        return None


def _acts_otherwise(key: Any) -> bool:
    return isinstance(key, Tensor) and (key.ndim > 0 or key.dtype == torch.bool)
