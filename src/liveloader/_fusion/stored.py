"""A dataset's own memory, seen as NumPy arrays. Nothing here copies it."""

from __future__ import annotations

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from .._types import Array, Integers

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_NUMPY = {
    *_SAME_SIZE.values(),
    *(torch.bool, torch.int8, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def as_array(tensor: Tensor) -> Array:
    """A view of a CPU tensor. Types that NumPy lacks, such as bfloat16, are seen as integers."""
    if tensor.dtype not in _IN_NUMPY:
        tensor = tensor.view(_SAME_SIZE[tensor.element_size()])
    return np.from_dlpack(tensor)  # `.numpy()` would forbid the user to resize the tensor


def as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_array`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def within(rows: Integers, length: int) -> Integers:
    """`rows`, with negative ones counted from the end. Raises `IndexError` as a list would."""
    if rows.view(np.uint64).max() < length:
        return rows
    if rows.min() < -length or rows.max() >= length:
        raise IndexError("a row is out of range")
    return rows % length


class Stored:
    """Values with a row for each sample, in any strides."""

    def __init__(self, values: Tensor | Array) -> None:
        self.values = values
        self._address = 0
        self._view()

    def __len__(self) -> int:
        return len(self._array)

    @property
    def array(self) -> Array:
        # `share_memory_()` moves a tensor's data and frees the memory that our view points to.
        if isinstance(self.values, Tensor) and self.values.data_ptr() != self._address:
            self._view()
        return self._array

    def _view(self) -> None:
        self._flat: tuple[Array, Integers] | None = None
        if isinstance(self.values, Tensor):
            self._array, self._address = as_array(self.values), self.values.data_ptr()
        else:
            self._array = np.asarray(self.values)

    def gather(self, rows: Integers, slots: Integers | None, out: Array) -> None:
        """Copy `rows` to `slots` of `out`, or to the whole of it."""
        array = self.array
        if slots is not None:
            out[slots] = array[rows]
        elif array.ndim > 1 and array.flags.c_contiguous and array.flags.aligned:
            # `take` copies any other array whole, and its output too unless it may clip.
            array.take(within(rows, len(array)), axis=0, out=out, mode="clip")
        else:
            out[...] = array[rows]

    def flat(self) -> tuple[Array, Integers]:
        """The memory that the rows span, and their count, first offset and strides in it."""
        array = self.array
        if self._flat is None:
            size = array.itemsize
            strides = [stride // size for stride in array.strides]
            reach = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
            ascending = array[tuple(slice(None, None, -1 if r < 0 else 1) for r in reach)]
            span = 1 + sum(map(abs, reach)) if array.size else 0
            memory = as_strided(ascending, (span,), (size,), writeable=False).view(f"u{size}")
            first = -sum(r for r in reach if r < 0)
            self._flat = memory, np.array([len(array), first, *strides], dtype=np.int64)
        return self._flat
