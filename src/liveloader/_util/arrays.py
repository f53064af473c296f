"""Tensors and other numbers as NumPy arrays, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._types import Array

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_WEIGHT = 1e280
"""The largest weight, small enough that any number of weights can be added up."""
IN_NUMPY = {
    *_SAME_SIZE.values(),
    *(torch.bool, torch.int8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is just numbers in this process's memory."""
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def is_viewable(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def check_storage(tensor: Tensor) -> None:
    """Refuse a strided tensor whose storage was freed or shrunk, which torch itself would read."""
    if not (count := tensor.numel()):
        return
    if not tensor.is_contiguous():
        count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + count) * tensor.element_size()
    if (size := tensor.untyped_storage().nbytes()) < needed:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} needs {needed} bytes, but its storage was "
            f"resized to {size}. Give it its data again, and in mid-epoch call loader.refresh()."
        )


def as_array(tensor: Tensor) -> Array:
    """Return a view of a viewable tensor. Types that NumPy lacks show as integers.

    The view does not hold the memory: use it before the user's code runs again, or see `borrow`.
    """
    check_storage(tensor)
    if tensor.dtype not in IN_NUMPY:
        tensor = tensor.view(_SAME_SIZE[tensor.element_size()])
    return np.from_dlpack(tensor)  # `.numpy()` would forbid the user to resize the tensor


def as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """Return a tensor of `dtype` on the array's memory, as the inverse of `as_array`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def tensor_on(buffer: Array, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return a tensor on all of a buffer. It is no view, since a view refuses `detach_()`."""
    return torch.frombuffer(buffer, dtype=dtype).resize_(shape)


def numbers_of(given: Any) -> Array:
    """Return any tensor, or whatever NumPy takes, as an array that may share its memory."""
    if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
        given = [item.tolist() if isinstance(item, Tensor) else item for item in given]
    if not isinstance(given, Tensor):
        return np.asarray(given)
    if given.is_cpu and given.layout == torch.strided and not given.is_nested:
        check_storage(given)
    return (given if given.dtype in IN_NUMPY else given.float()).numpy(force=True)


def check_weights(
    weights: Array, name: str, indices: Array | None = None, *, all_of_them: bool = True
) -> None:
    if weights.ndim != 1:
        raise ValueError(f"{name} should be flat, but got the shape {weights.shape}")
    if len(weights) and not 0 <= weights.min() <= weights.max() <= _MAX_WEIGHT:
        place = int(np.argmin((weights >= 0) & (weights <= _MAX_WEIGHT)))
        raise ValueError(
            f"{name} should lie between 0 and {_MAX_WEIGHT}, but that of index "
            f"{place if indices is None else indices[place]} is {weights[place]}"
        )
    if all_of_them and not weights.any():
        raise ValueError(f"at least one of {name} should be positive")
