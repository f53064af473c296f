"""The types in which a dataset or a step hands a value on."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat.torchvision import TV_IMAGE_MODULE
from .._tree.identify import Unrecognised
from .._types import Array
from .._util.arrays import as_array, as_tensor, is_viewable


class ValueKind(enum.Enum):
    TENSOR = enum.auto()
    TV_IMAGE = enum.auto()
    PIL_IMAGE = enum.auto()
    NUMPY_IMAGE = enum.auto()
    """An array of bytes with its channels last."""
    NUMPY = enum.auto()
    PYTHON = enum.auto()
    """A Python number, or any object if the array's dtype is `object`."""
    STRINGS = enum.auto()
    """Text or bytes, which collate to a list."""
    SLICES = enum.auto()
    """A sequence that is not read yet, as a row of the table in `_tree/slices.py`."""


def image_kind(value: Any) -> ValueKind | None:
    """Return the kind of image that `value` is, or None if no kernel takes it."""
    kind = type(value)
    if kind is np.ndarray:
        return ValueKind.NUMPY_IMAGE if value.dtype == np.uint8 and value.ndim in (2, 3) else None
    if isinstance(value, Tensor):
        if not is_viewable(value) or value.ndim not in (2, 3):
            return None
        if kind is Tensor:
            return ValueKind.TENSOR
        return ValueKind.TV_IMAGE if kind.__module__ == TV_IMAGE_MODULE else None
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(value, pillow.Image) and str(kind.__module__).startswith("PIL."):
        return ValueKind.PIL_IMAGE if value.mode in ("L", "RGB") else None
    return None


def planes_of(image: Any) -> Tensor:
    """Return an image of any kind as a `[C, H, W]` tensor."""
    if image_kind(image) is None:
        raise Unrecognised("its input is not an image that we handle")
    if isinstance(image, Tensor):
        return image.as_subclass(Tensor).reshape(-1, *image.shape[-2:])
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


class ValueSpec(NamedTuple):
    """One value's kind, and the shape and types in which an array holds it."""

    kind: ValueKind
    shape: tuple[int, ...]
    array_type: np.dtype[Any]
    dtype: torch.dtype | None = None
    """The dtype of an image or tensor, and None for other values."""
    item_shape: tuple[int, ...] = ()
    """For `SLICES`, the shape of one item of a sequence."""

    @classmethod
    def of_image(cls, image: Any) -> ValueSpec:
        planes, kind = planes_of(image), image_kind(image)
        assert kind is not None
        return cls(kind, tuple(planes.shape), as_array(planes).dtype, planes.dtype)

    def value(self, array: Array) -> Any:
        """Return `array` as an image or tensor of this spec, as a step would hand it on."""
        if self.kind in (ValueKind.PIL_IMAGE, ValueKind.NUMPY_IMAGE):
            pixels = array[0] if len(array) == 1 else _interleaved(array)
            return pixels if self.kind is ValueKind.NUMPY_IMAGE else _pil_image(pixels)
        assert self.dtype is not None
        tensor = as_tensor(array, self.dtype)
        if self.kind is ValueKind.TV_IMAGE:
            from torchvision import tv_tensors

            return tensor.as_subclass(tv_tensors.Image)
        return tensor

    def values(self, batch: Array) -> Sequence[Any]:
        if self.kind in (ValueKind.PYTHON, ValueKind.STRINGS):
            numbers: list[Any] = batch.tolist()
            return numbers
        if self.kind is ValueKind.NUMPY:
            return list(batch)
        if self.kind is ValueKind.TENSOR:
            tensors: Sequence[Tensor] = self.value(batch).unbind()
            return tensors
        return [self.value(array) for array in batch]

    def stacks(self) -> bool:
        """Return whether torch's default collation of such values gives what `batch` does."""
        if self.kind is ValueKind.STRINGS:
            return True
        if self.kind is ValueKind.TV_IMAGE:
            return type(torch.stack([self.value(np.zeros((1, 1, 1), self.array_type))])) is Tensor
        return self.kind is not ValueKind.PIL_IMAGE and self.array_type != np.dtype(object)

    def batch(self, array: Array) -> Tensor | list[Any]:
        if self.kind is ValueKind.STRINGS:
            return list(array)
        return torch.from_numpy(array) if self.dtype is None else as_tensor(array, self.dtype)


def _interleaved(planes: Array) -> Array:
    pixels = np.empty((*planes.shape[1:], len(planes)), planes.dtype)
    for channel, plane in enumerate(planes):  # NumPy's transposing copy is several times slower
        pixels[..., channel] = plane
    return pixels


def _pil_image(pixels: Array) -> Any:
    from PIL import Image

    return Image.frombytes("L" if pixels.ndim == 2 else "RGB", pixels.shape[1::-1], pixels.data)
