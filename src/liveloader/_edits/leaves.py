"""The values without fields of their own, and their conversion to and from stored arrays."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat.torch_tensors import converted, has_python_state
from .._types import Array
from .._util.arrays import IN_NUMPY, as_array, as_tensor, numbers_of
from .column import boxed
from .packed_images import pack_image, unpack_image

KINDS = ("tensor", "array", "scalar", "python", "image", "opened", "object")
BATCHES = (Tensor, np.ndarray)
_OBJECTS = np.dtype(object)
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_HELD_AS = {"image": "uint8", "opened": "uint8", "object": "object"}
_IMAGE_CHANNELS = {"L": (), "RGB": (3,), "RGBA": (4,)}


class Leaf(NamedTuple):
    """The type of a value without fields. All kinds but "object" are held as arrays of numbers."""

    kind: str
    dtype: str
    """The name of the dtype in torch or NumPy, or else an image's mode or an object's class."""
    subclass: type | None = None

    @classmethod
    def of(cls, value: Any) -> Leaf:
        kind = type(value)
        if isinstance(value, Tensor) and _is_numbers(value):
            name = str(value.dtype).removeprefix("torch.")
            return cls("tensor", name, None if kind is Tensor else kind)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return cls("array" if isinstance(value, np.ndarray) else "scalar", value.dtype.name)
        if kind in _NUMBERS:
            return cls("python", _NUMBERS[kind])
        if kind is list and len(kinds := set(map(type, value))) == 1 and kinds <= set(_NUMBERS):
            return cls("python", _NUMBERS[kinds.pop()])
        if is_image(value):
            known = value.mode in _IMAGE_CHANNELS
            return cls("image", value.mode) if known else cls("object", "Image")
        is_subclass = isinstance(value, Tensor) and kind is not Tensor
        return cls("object", kind.__name__, kind if is_subclass else None)

    @property
    def array_type(self) -> np.dtype[Any]:
        if self.kind == "tensor":
            return _ARRAY_TYPES[self.dtype]
        return np.dtype(_HELD_AS.get(self.kind, self.dtype))

    @property
    def has_shape(self) -> bool:
        return self.kind not in ("opened", "object")

    def shape_of(self, value: Any) -> tuple[int, ...]:
        if self.kind == "image":
            return (value.height, value.width, *_IMAGE_CHANNELS[value.mode])
        return tuple(np.shape(value)) if self.has_shape else ()

    def build(self, stored: Iterator[Any]) -> Any:
        """Return a new object, which the receiver may change, for the next stored value."""
        if self.kind == "object":
            return _copied(next(stored))
        if self.kind == "opened":
            return unpack_image(next(stored))
        array = np.array(next(stored))
        if self.kind == "tensor":
            tensor = as_tensor(array, getattr(torch, self.dtype))
            return tensor if self.subclass is None else tensor.as_subclass(self.subclass)
        if self.kind == "image":
            from PIL import Image

            return Image.fromarray(array)
        if self.kind == "python":
            return array.tolist()
        return array if self.kind == "array" else array[()]

    def convert(self, values: Any) -> Array:
        """Convert a batch or a list of values to one array, of objects if their shapes differ."""
        if self.kind == "object":
            return boxed([self._copy_object(value) for value in values])
        if self.kind == "opened":
            return boxed([pack_image(_as_image(value)) for value in values])
        if isinstance(values, BATCHES) and values.dtype is not _OBJECTS:
            return self._cast(self._numbers(values, batched=True))
        if all(kind in _NUMBERS for kind in set(map(type, values))):
            return self._cast(np.array(values))
        arrays = [self._cast(self._numbers(value, batched=False)[None])[0] for value in values]
        is_even = len({array.shape for array in arrays}) == 1
        return np.stack(arrays) if is_even else boxed([np.array(array) for array in arrays])

    def _copy_object(self, value: Any) -> Any:
        names = [kind.__name__ for kind in type(value).__mro__]
        if self.dtype not in names and self.dtype != "NoneType" and value is not None:
            raise TypeError(f"the dataset gives a {self.dtype}, but got a {names[0]}")
        return _copied(value)

    def _numbers(self, value: Any, *, batched: bool) -> Array:
        if is_image(value):
            if self.kind == "image" and value.mode != self.dtype:
                raise ValueError(f"the dataset gives {self.dtype} images, but got {value.mode}")
            if self.kind == "tensor":
                raise TypeError("the dataset gives a tensor, but got a PIL image")
        if not isinstance(value, Tensor):
            return np.asarray(value)
        array = numbers_of(value)
        if self.kind == "image" and array.ndim == 3 + batched:  # a tensor has its channels first
            array = np.moveaxis(array, -3, -1)
            return array[..., 0] if array.shape[-1] == 1 else array
        return array

    def _cast(self, given: Array) -> Array:
        wanted = self.array_type
        is_bit_cast = self.kind == "tensor" and getattr(torch, self.dtype) not in IN_NUMPY
        if given.dtype == wanted and not is_bit_cast:
            return given
        if given.dtype.kind not in "biufc" or (given.dtype.kind == "c" and wanted.kind != "c"):
            raise TypeError(f"the dataset gives {self.dtype} numbers, but got {given.flat[0]!r}")
        if is_bit_cast:
            tensor = torch.tensor(given.astype(np.float64)).to(getattr(torch, self.dtype))
            cast, seen = as_array(tensor), tensor.float().numpy()
        else:
            with np.errstate(all="ignore"):
                cast = seen = given.astype(wanted)
        rounds = seen.dtype.kind in "fc"
        changed = np.isfinite(seen) != np.isfinite(given) if rounds else seen != given
        if changed.any():
            value, name = given[changed].flat[0], "uint8" if self.kind == "image" else self.dtype
            raise ValueError(f"{value} does not fit the dataset's {name} without changing")
        return cast


OPENED_IMAGE = Leaf("opened", "Image")
"""What `Image.open` gives a dataset: an image of any mode and size, with its metadata."""


def _as_image(value: Any) -> Any:
    if is_image(value):
        return value
    if not isinstance(value, BATCHES):
        raise TypeError(f"the dataset opens a PIL image, but got a {type(value).__name__}")
    leaf = Leaf("image", "RGB")
    (array,) = leaf.convert([value])
    if array.ndim < 2 or array.shape[2:] not in _IMAGE_CHANNELS.values():
        raise ValueError(
            f"the shape {tuple(value.shape)} is not an image's. A tensor has its channels first, "
            "and an array last"
        )
    return leaf.build(iter([array]))


def copy_on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _copied(value: Any) -> Any:
    """Return a deep copy with tensors on the CPU. `deepcopy` refuses most tensor subclasses."""
    tensors = {id(leaf): converted(leaf, copy_on_cpu, deep=True) for leaf in _tensors_in(value)}
    return copy.deepcopy(value, tensors)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _is_numbers(tensor: Tensor) -> bool:
    """Return whether an array can hold the tensor, unlike a sparse one or boxes with a format."""
    known = str(tensor.dtype).removeprefix("torch.") in _ARRAY_TYPES
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return known and is_dense and not has_python_state(tensor)


def is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


_ARRAY_TYPES = {
    str(dtype).removeprefix("torch."): as_array(torch.empty(1, dtype=dtype, device="cpu")).dtype
    for dtype in (*IN_NUMPY, torch.bfloat16)
}
