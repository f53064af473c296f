"""Turning one 8-bit image into a tensor in one pass, however many conversions that stands for.

Values are looked up in a table of what the library itself makes of each byte, so they are exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._deferred.events import TENSORS
from ..._deferred.images import is_sound, record_of
from ..._deferred.kernels import can_run, kernels
from ..._deferred.records import ImageRecord, Planes, allocate
from ..._deferred.scope import Scope, in_turn
from ..._kernels.codes import TERM_LANES
from ..._util.arrays import check_storage
from ..value_specs import ValueKind, image_kind

_MODES = {1: "L", 3: "RGB"}
_NUMBERS = {int, float, np.float64}
_WORTH_STREAMING = 1 << 15
_TINY = 1e-30
"""The size below which a `std` is left to torchvision, which refuses one that rounds to 0."""


class Tail(NamedTuple):
    """What some conversions make of an image: each byte's value, and the tensor's layout."""

    table: Tensor
    is_interleaved: bool
    subclass: type[Tensor] | None
    terms: Tensor | None
    """The terms of a formula that gives the same values, and is quicker than the table."""
    normalises: bool
    grey_stride: int | None
    """The stride of a single channel, if the library leaves it as that of an array's last axis."""

    @classmethod
    def learn(
        cls, conversions: Sequence[Callable[[Any], Any]], given: Any, result: Any
    ) -> Tail | None:
        """Return the tail that gave `result` for `given`, or None if no kernel can be one."""
        kind = image_kind(given)
        if image_kind(result) not in (ValueKind.TENSOR, ValueKind.TV_IMAGE) or result.ndim != 3:
            return None
        # Bytes that were an array's or a tensor's may still be a view of it.
        sizes = (1, 2, 4) if kind is ValueKind.PIL_IMAGE else (2, 4)
        if result.itemsize not in sizes or len(result) not in _MODES:
            return None
        ramp = _ramp(given, len(result))
        table = in_turn(conversions, ramp)
        if table.shape != (len(result), 16, 16) or table.dtype != result.dtype:
            return None
        table = table.as_subclass(Tensor).reshape(-1, 256).contiguous()
        if result.itemsize == 1 and table.tolist() != [list(range(256))] * len(table):
            return None
        order = np.argsort(result.stride())[::-1].tolist()
        if len(result) > 1 and order not in ([0, 1, 2], [1, 2, 0]):
            return None
        subclass = None if type(result) is Tensor else type(result)
        is_interleaved = len(result) > 1 and order == [1, 2, 0]
        last = conversions[-1]
        mean, std = getattr(last, "mean", (0,)), getattr(last, "std", (1,))
        terms = _terms_for(table, numbers_in(mean), numbers_in(std), is_interleaved)
        grey_stride = result.stride(0) if len(result) == 1 and result.stride(0) <= 1 else None
        return cls(table, is_interleaved, subclass, terms, hasattr(last, "std"), grey_stride)

    def empty(self, scope: Scope, channels: int, height: int, width: int) -> Tensor:
        shape = channels, height, width
        return _empty(scope, id(self.table), shape, self.table.dtype, self.is_interleaved)

    def __call__(self, scope: Scope, record: ImageRecord) -> Tensor:
        table, is_interleaved, subclass, terms, normalises, grey_stride = self
        (width, height), channels = record.size, record.channels
        scope.counts[TENSORS] += 1
        out = self.empty(scope, channels, height, width)
        address, y_step, plane_step, _owner = record.whole()
        image, to = (address, y_step, plane_step, width, height, channels), out.data_ptr()
        plane = width * height
        if terms is not None:
            if is_interleaved or y_step != width:
                (address, _copy), plane_step = allocate(plane * channels), plane
                _copy_bytes(image, address, is_interleaved)
            runs = (plane * channels, 1) if is_interleaved else (plane, channels)
            # What is normalised is seldom read again soon, and would empty the processor's cache.
            streams = normalises and plane * channels >= _WORTH_STREAMING
            kernels.scale(address, plane_step, *runs, to, terms.data_ptr(), 1, streams)
        elif table.itemsize > 1:
            kernels.convert(*image, to, table.data_ptr(), table.itemsize, is_interleaved)
        else:
            _copy_bytes(image, to, is_interleaved)
        if grey_stride is not None:
            out.as_strided_(out.shape, (grey_stride, width, 1))
        return out if subclass is None else out.as_subclass(subclass)


def _copy_bytes(image: tuple[int, ...], out: int, is_interleaved: bool) -> None:
    if is_interleaved:
        kernels.interleave(*image, out)
    else:
        kernels.copy_into(*image, out, image[3], image[3] * image[4])


def _terms_for(table: Tensor, mean: Any, std: Any, is_interleaved: bool) -> Tensor | None:
    """Return terms with which the `scale` kernel gives exactly a table, if there are such."""
    channels = len(table)
    if table.dtype != torch.float32 or not (
        mean and std and {len(mean), len(std)} <= {1, channels}
    ):
        return None
    ramp, out = np.arange(256, dtype=np.uint8), np.empty((channels, 256), np.float32)
    high = float(np.float32(1 / 255))
    for factor in ((high, 1 / 255 - high), (high, 0), (1, 0)):
        terms = _terms((*factor, mean, std), channels, False)
        kernels.scale(ramp.ctypes.data, 0, 256, channels, out.ctypes.data, terms.data_ptr(), 1, 0)
        if out.tobytes() == table.numpy().tobytes():
            return _terms((*factor, mean, std), channels, is_interleaved)
    return None


@functools.lru_cache(64)
def _terms(values: tuple[Any, ...], channels: int, is_interleaved: bool) -> Tensor:
    """Lay out four terms for the `scale` kernel. Each is a number, or a tuple by channel."""
    terms = np.empty((channels, 4, TERM_LANES), np.float32)
    for number, term in enumerate(values):
        terms[:, number] = np.reshape(term, (-1, 1))
    lanes = np.tile(terms[:, :, 0].T, TERM_LANES // 3) if is_interleaved else terms
    return torch.from_numpy(np.ascontiguousarray(lanes))


def _empty(
    scope: Scope, maker: Hashable, shape: tuple[int, int, int], dtype: Any, is_interleaved: bool
) -> Tensor:
    """Return an image of this shape, which lies in the batch if it is likely to end up there."""
    if is_interleaved:
        return scope.slots.apart(maker, shape, dtype).as_strided_(shape, (1, 3 * shape[2], 3))
    return scope.slots.empty(maker, shape, dtype)


def _ramp(like: Any, channels: int) -> Any:
    """Return an image of the same kind as `like`, each channel of which holds every byte."""
    from PIL import Image

    pixels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(16, 16, channels)
    if isinstance(like, Tensor):
        return torch.from_numpy(pixels).permute(2, 0, 1).as_subclass(type(like))
    if isinstance(like, np.ndarray):
        return pixels
    return Image.frombytes(_MODES[channels], (16, 16), pixels.tobytes())


def layout_of(value: Any) -> Hashable:
    """Return all that decides how conversions treat an 8-bit image, or None for anything else."""
    kind = image_kind(value)
    if kind is ValueKind.PIL_IMAGE:
        return value.mode if min(value.size) > 1 else None
    if kind is ValueKind.NUMPY_IMAGE:
        channels = math.prod(value.shape[2:])
        is_dense = value.strides[1:] == (channels, 1)[: value.ndim - 1] and value.strides[0] > 0
        is_usable = channels in _MODES and is_dense and min(value.shape[:2]) > 1
        return ("array", channels, value.strides[2:]) if is_usable else None
    if kind is None or value.dtype != torch.uint8 or value.ndim != 3 or len(value) not in _MODES:
        return None
    (channels, height, width), (plane_step, y_step, x_step) = value.shape, value.stride()
    is_planar = x_step == 1 and y_step >= width and (channels == 1 or plane_step > y_step)
    is_interleaved = (plane_step, x_step) == (1, channels) and y_step >= channels * width
    is_usable = (is_planar or is_interleaved) and min(height, width) > 1
    return (kind, channels, is_planar, min(plane_step, 2)) if is_usable else None


def record_of_value(scope: Scope, value: Any) -> ImageRecord | None:
    """Return the pixels of a value that has a `layout_of`, for use before the user's code runs."""
    if not isinstance(value, (np.ndarray, Tensor)):
        return record_of(value, adopt=True)
    if isinstance(value, np.ndarray):
        mode, size = _MODES[math.prod(value.shape[2:])], value.shape[1::-1]
        address, y_step, x_step, plane_step = value.ctypes.data, *value.strides[:2], 1
    else:
        check_storage(value)
        mode, size = _MODES[len(value)], (value.shape[2], value.shape[1])
        address, (plane_step, y_step, x_step) = value.data_ptr(), value.stride()
    if not (is_sound(size) and can_run(scope, "layout")):
        return None
    return Planes.of_memory(mode, size, address, y_step, x_step, plane_step)


def normalised(scope: Scope, tensor: Any, mean: Any, std: Any) -> Tensor | None:
    """Do what torchvision's `normalize` does, to a float32 image that has no gaps."""
    if image_kind(tensor) is not ValueKind.TENSOR or tensor.dtype != torch.float32:
        return None
    if tensor.ndim != 3 or not tensor.numel() or tensor.requires_grad:
        return None
    (channels, height, width), mean, std = tensor.shape, numbers_in(mean), numbers_in(std)
    is_interleaved = channels == 3 and tensor.stride() == (1, 3 * width, 3)
    if not (is_interleaved or tensor.stride() == (height * width, width, 1)):
        return None
    is_valid = mean and std and {len(mean), len(std)} <= {1, channels}
    if not (is_valid and min(map(abs, std)) > _TINY and can_run(scope, "layout")):
        return None
    check_storage(tensor)
    out = _empty(scope, "normalize", (channels, height, width), torch.float32, is_interleaved)
    runs = (3 * height * width, 1) if is_interleaved else (height * width, channels)
    terms = _terms((1, 0, mean, std), channels, is_interleaved)
    kernels.scale(tensor.data_ptr(), 4 * runs[0], *runs, out.data_ptr(), terms.data_ptr(), 4, 0)
    return out


def numbers_in(values: Any) -> tuple[float, ...] | None:
    """Return a flat list, array or tensor of numbers as a tuple, or None for anything else."""
    if type(values) not in (list, tuple) and isinstance(values, np.ndarray | Tensor):
        values = None if getattr(values, "requires_grad", False) else values.tolist()
    is_flat = type(values) in (list, tuple) and _NUMBERS.issuperset(map(type, values))
    return tuple(values) if is_flat else None
