"""Tensors as NumPy arrays and back, without a copy."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ._types import Array

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
IN_NUMPY = {
    *_SAME_SIZE.values(),
    *(torch.bool, torch.int8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is just numbers in this process's memory."""
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def is_viewable(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def as_array(tensor: Tensor) -> Array:
    """A view of a viewable tensor. Types that NumPy lacks, such as bfloat16, show as integers."""
    if tensor.dtype not in IN_NUMPY:
        tensor = tensor.view(_SAME_SIZE[tensor.element_size()])
    return np.from_dlpack(tensor)  # `.numpy()` would forbid the user to resize the tensor


def as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_array`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
