"""Values as the tensors and plain containers that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import as_array

_PRIMITIVES = (bool, int, float, str, bytes, type(None))
_TAG = "__numpy__"


def to_plain(value: Any, where: str) -> Any:
    """Return a copy in which each NumPy value is `{"__numpy__": form, "bytes": tensor}`."""
    if type(value) in _PRIMITIVES:
        return value
    if type(value) is Tensor and value.layout == torch.strided:
        return value.detach().cpu().clone(memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        flat = np.array(value, order="C").reshape(-1).view(np.uint8)
        form = [value.dtype.str, list(value.shape), isinstance(value, np.generic)]
        return {_TAG: form, "bytes": torch.from_numpy(flat)}
    if isinstance(value, Mapping):
        return {to_plain(key, where): to_plain(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_plain(item, where) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(
        f"A state holds only tensors, arrays and plain containers, so that loading it runs no "
        f"code, but there is a {type(value).__name__} in {where}."
    )


def from_plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu().clone()
    if isinstance(value, Mapping) and _TAG in value:
        code, shape, scalar = value[_TAG]
        if np.dtype(code).kind not in "biufcUS":
            raise ValueError(f"an array is of the type {code}")
        array = value["bytes"].cpu().numpy().copy().view(code).reshape(shape)
        return array[()] if scalar else array
    if isinstance(value, Mapping):
        return {key: from_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    return value


def checksum(value: Any, running: int = 0) -> int:
    """Return the CRC-32 of a plain value, which is part of the stored format."""
    if isinstance(value, Tensor):
        running = checksum([str(value.dtype), *value.shape], running)
        return zlib.crc32(as_array(value.cpu().contiguous()).reshape(-1).view("u1").data, running)
    if isinstance(value, Mapping):
        return checksum(sorted(value.items(), key=lambda item: ascii(item[0])), running)
    if isinstance(value, list | tuple):
        if all(type(item) in _PRIMITIVES for item in value):
            return zlib.crc32(ascii(list(value)).encode(), running)
        for item in value:
            running = checksum(item, running)
        return zlib.crc32(b"]", running)
    return zlib.crc32(ascii(value).encode(), running)
