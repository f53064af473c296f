"""A sample as bytes, without pickle: its values' memory, then a JSON tree. A stored format."""

from __future__ import annotations

import importlib
import json
import struct
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat.torch_tensors import has_python_state
from .._types import Array
from .._util.arrays import as_array, as_tensor, is_viewable

_LENGTH = struct.Struct("<Q")
_SEQUENCES = {"tuple": tuple, "list": list}
_OF_FILES = ("filename", "format")
_TV_TENSORS = ("Image", "Mask", "Video")


class Unpackable(Exception):
    """The error for a value that cannot be cached. Its message names the type."""


def pack(sample: Any) -> Array:
    blobs: list[bytes] = []

    def blob(data: bytes) -> int:
        blobs.append(data)
        return len(data)

    def array(values: Any) -> list[Any]:
        # Values are stored in the order of their memory, which later steps can notice.
        if values.dtype.kind not in "biufc":
            raise Unpackable(f"an array of {values.dtype}")
        axes = sorted(range(values.ndim), key=lambda axis: -values.strides[axis])
        return [values.dtype.str, values.shape, axes, blob(values.transpose(axes).tobytes())]

    def tree(value: Any) -> Any:
        kind, pillow = type(value), sys.modules.get("PIL.Image")
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (tuple, list):
            return [kind.__name__, *map(tree, value)]
        if kind is dict:
            return ["dict", *(tree(each) for item in value.items() for each in item)]
        if kind is bytes:
            return ["bytes", blob(value)]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return [
                "array" if isinstance(value, np.ndarray) else "scalar",
                *array(np.asarray(value)),
            ]
        is_known = kind is Tensor or (
            kind.__module__.startswith("torchvision.") and kind.__name__ in _TV_TENSORS
        )
        if is_known and has_python_state(value):
            raise Unpackable(f"a {kind.__name__} with attributes")
        if is_known and is_viewable(value):
            return [
                "tensor",
                kind.__name__,
                str(value.dtype)[6:],
                *array(as_array(value.as_subclass(Tensor))),
            ]
        if pillow and isinstance(value, pillow.Image):
            palette = value.palette and [value.palette.mode, value.getpalette(value.palette.mode)]
            return [
                "image",
                value.mode,
                value.size,
                palette,
                blob(value.tobytes()),
                metadata(value.info),
                metadata({name: getattr(value, name, None) for name in _OF_FILES}),
            ]
        raise Unpackable(f"a {kind.__name__}")

    def metadata(info: dict[Any, Any]) -> Any:
        plain = (bytes, str, int, float)
        return tree(
            {
                k: v
                for k, v in info.items()
                if all(type(x) in plain for x in (v if type(v) is tuple else [v]))
            }
        )

    text = json.dumps(tree(sample)).encode()
    return np.frombuffer(b"".join([*blobs, text, _LENGTH.pack(len(text))]), np.uint8)


def unpack(data: Array) -> Any:
    """Decode a sample, which then shares no memory with `data`."""
    end, at = len(data) - _LENGTH.size, 0
    (length,) = _LENGTH.unpack(data[end:].tobytes())

    def blob(size: int) -> Array:
        nonlocal at
        at += size
        return data[at - size : at]

    def array(dtype: str, shape: list[int], axes: list[int], size: int) -> Array:
        values = blob(size).copy().view(dtype).reshape([shape[axis] for axis in axes])
        return values.transpose(np.argsort(axes))

    def value(tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        kind, *rest = tree
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(value, rest))
        if kind == "dict":
            items = list(map(value, rest))
            return dict(zip(items[::2], items[1::2], strict=True))
        if kind == "bytes":
            return blob(*rest).tobytes()
        if kind == "tensor":
            return _tensor(rest[0], as_tensor(array(*rest[2:]), _DTYPES[rest[1]]))
        if kind == "image":
            from PIL import Image

            mode, size, palette, length, info, origin = rest
            image = Image.frombytes(mode, tuple(size), blob(length).data)
            if palette:
                image.putpalette(palette[1], palette[0])
            image.info = value(info)
            vars(image).update(value(origin))
            return image
        return array(*rest) if kind == "array" else array(*rest)[()]

    return value(json.loads(data[end - length : end].tobytes()))


def _tensor(name: str, tensor: Tensor) -> Tensor:
    if name not in _TV_TENSORS:
        return tensor
    tv_tensors = importlib.import_module("torchvision.tv_tensors")
    typed: Tensor = tensor.as_subclass(getattr(tv_tensors, name))
    return typed


_DTYPES = {str(kind)[6:]: kind for kind in vars(torch).values() if type(kind) is torch.dtype}
