"""Keys as arrays of integers."""

from __future__ import annotations

import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._types import Integers
from .arrays import numbers_of

GIL_KEPT_UP_TO = 500
"""Items for which NumPy's arithmetic and indexing keep the GIL, as `arange` and `take` never do.

While the training loop runs, getting it back costs a hundred times what such a call does.
"""
_COUNTING = np.arange(GIL_KEPT_UP_TO, dtype=np.int64)


def as_indices(keys: Any) -> Integers | None:
    """`keys` as an array, if each of them acts as an integer does. It may be the array given."""
    if type(keys) is range:
        if keys.step == 1 and len(keys) <= GIL_KEPT_UP_TO:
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
