"""Records: immutable descriptions of pixels, which stand in a deferred image for Pillow's core.

A record is asked for a window of its pixels, and passes the window on to its source. So a decoder
or a resize makes only what a later crop keeps. Pixels are planar bytes.
"""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from .._kernels.codes import SLACK
from .._types import Array
from .image_cache import ImageKey
from .kernels import kernels

Window: TypeAlias = tuple[int, int, int, Any]
"""An address, the steps from row to row and from plane to plane, and the owner of the memory."""
Box: TypeAlias = tuple[int, int, int, int]
"""The left, top, width and height of a window."""
CHANNELS = {"L": 1, "P": 1, "RGB": 3, "HSV": 3}
"""The modes that kernels take."""
_MAX_DEPTH = 32
_first_byte = ctypes.c_char.from_buffer


def allocate(size: int) -> tuple[int, Array]:
    """Return the address of `size` new bytes with slack after them, and their owner."""
    owner = np.empty(size + SLACK, np.uint8)
    return ctypes.addressof(_first_byte(owner)), owner  # type: ignore[arg-type]


def address_of(data: bytes) -> int:
    return ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class ImageRecord:
    """The pixels of a deferred image. Pillow reads `mode`, `size` and `readonly` of any core."""

    mode: str
    size: tuple[int, int]
    channels: int
    readonly = 0
    key: ImageKey | None = None
    """The key under which the cache may hold these pixels."""
    depth = 0
    """The length of the longest chain of records behind this one."""

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        """Return some of the pixels. Unless `keep`, they are not worth a place in the cache."""
        raise NotImplementedError

    def whole(self) -> Window:
        return self.window(0, 0, *self.size)

    def cropped(self, left: int, top: int, width: int, height: int) -> ImageRecord:
        return Cropped(self, left, top, (width, height))

    def write_interleaved(self, out: int) -> None:
        address, y_step, plane_step, _owner = self.whole()
        kernels.interleave(address, y_step, plane_step, *self.size, self.channels, out)

    def interleaved(self) -> memoryview:
        size = self.size[0] * self.size[1] * self.channels
        out, owner = allocate(size)
        self.write_interleaved(out)
        return owner.data[:size]

    def in_pillow(self) -> Any:
        """Return a new image of these pixels that is not deferred."""
        image = Image.new(self.mode, self.size, None)
        image.frombytes(self.interleaved())
        return image

    def through(self, kernel: Any, mode: str, *before: Any, after: tuple[Any, ...] = ()) -> Planes:
        """Run `kernel(source, steps, width, height, *before, out, *after)` on all the pixels."""
        address, y_step, plane_step, _owner = self.whole()
        result = Planes.empty(mode, self.size)
        kernel(address, y_step, plane_step, *self.size, *before, result.address, *after)
        return result


class Planes(ImageRecord):
    """Pixels that lie in memory."""

    def __init__(self, mode: str, size: tuple[int, int], window: Window) -> None:
        self.mode, self.size, self.channels = mode, size, CHANNELS[mode]
        self.address, self._y_step, self._plane_step, self.owner = window

    @classmethod
    def empty(cls, mode: str, size: tuple[int, int]) -> Planes:
        plane = size[0] * size[1]
        address, owner = allocate(plane * CHANNELS[mode])
        return cls(mode, size, (address, size[0], plane, owner))

    @classmethod
    def of_memory(
        cls, mode: str, size: tuple[int, int], address: int, y_step: int, x_step: int, step: int = 1
    ) -> Planes:
        """Copy pixels that are interleaved, or else planar with `step` from plane to plane."""
        planes = cls.empty(mode, size)
        if x_step == 1:
            shape = *size, planes.channels
            kernels.copy_into(
                address, y_step, step, *shape, planes.address, size[0], pixel_count(size)
            )
        else:
            kernels.to_planes(address, y_step, *size, planes.address)
        return planes

    @classmethod
    def of_image(cls, image: Any) -> Planes:
        """Copy the pixels of an image that is not deferred."""
        data, channels = image.tobytes(), CHANNELS[image.mode]
        return cls.of_memory(
            image.mode, image.size, address_of(data), image.width * channels, channels
        )

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        return self.address + top * self._y_step + left, self._y_step, self._plane_step, self.owner

    def cropped(self, left: int, top: int, width: int, height: int) -> ImageRecord:
        return Planes(self.mode, (width, height), self.window(left, top, width, height))


class Constant(ImageRecord):
    """One colour, whose channels are the bytes of `colour`, lowest first."""

    def __init__(self, mode: str, size: tuple[int, int], colour: int) -> None:
        self.mode, self.size, self.channels, self.colour = mode, size, CHANNELS[mode], colour

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        address, owner = allocate(width * height * self.channels)
        kernels.fill(width * height, self.channels, address, self.colour)
        return address, width, width * height, owner

    def in_pillow(self) -> Any:
        image = Image.new(self.mode, self.size, None)
        image.paste(tuple(self.colour.to_bytes(self.channels, "little")), (0, 0, *self.size))
        return image


class DerivedRecord(ImageRecord):
    """A record that is made from one other."""

    def __init__(self, source: ImageRecord, mode: str, size: tuple[int, int]) -> None:
        if source.depth >= _MAX_DEPTH:  # asking for a window recurses
            source = Planes(source.mode, source.size, source.whole())
        self.source, self.depth = source, source.depth + 1
        self.mode, self.size, self.channels = mode, size, CHANNELS[mode]


class Cropped(DerivedRecord):
    def __init__(self, source: ImageRecord, left: int, top: int, size: tuple[int, int]) -> None:
        super().__init__(source, source.mode, size)
        self._left, self._top = left, top

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        return self.source.window(self._left + left, self._top + top, width, height)


class GreyAsRgb(DerivedRecord):
    def __init__(self, source: ImageRecord) -> None:
        super().__init__(source, "RGB", source.size)
        self.key = source.key and source.key.then("RGB")

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        address, y_step, _, owner = self.source.window(left, top, width, height, keep)
        return address, y_step, 0, owner


class UpsideDown(DerivedRecord):
    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        top = self.size[1] - top - height
        address, y_step, plane_step, owner = self.source.window(left, top, width, height)
        return address + (height - 1) * y_step, -y_step, plane_step, owner


class Computed(ImageRecord):
    """A record that keeps the window it has made, and makes all if asked for more than that."""

    _held: tuple[Box, Window] | None = None

    def compute(self, box: Box, keep: bool) -> tuple[Box, Window]:
        """Make at least `box`, and return what was made."""
        raise NotImplementedError

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        if self._held is None:
            self._held = self.compute((left, top, width, height), keep)
        (x, y, wide, high), (address, y_step, plane_step, owner) = self._held
        if x <= left and y <= top and left + width <= x + wide and top + height <= y + high:
            return address + (top - y) * y_step + left - x, y_step, plane_step, owner
        self._held = self.compute((0, 0, *self.size), keep)
        return self.window(left, top, width, height)


class Mirrored(Computed, DerivedRecord):
    def compute(self, box: Box, keep: bool) -> tuple[Box, Window]:
        left, top, width, height = box
        *source, _owner = self.source.window(self.size[0] - left - width, top, width, height)
        out, owner = allocate(width * height * self.channels)
        kernels.mirror(*source, width, height, self.channels, out)
        return box, (out, width, width * height, owner)


class Pasted(Computed, DerivedRecord):
    """A source with another record over it, whose corner may lie outside."""

    def __init__(self, source: ImageRecord, over: ImageRecord, left: int, top: int) -> None:
        super().__init__(source, source.mode, source.size)
        if over.depth >= _MAX_DEPTH:
            over = Planes(over.mode, over.size, over.whole())
        self._over, self._left, self._top = over, left, top
        self.depth = max(self.depth, over.depth + 1)

    def compute(self, box: Box, keep: bool) -> tuple[Box, Window]:
        left, top, width, height = box
        steps = width, width * height
        if type(self.source) is Constant:
            out, _, _, owner = self.source.window(*box)
        else:
            *under, _owner = self.source.window(*box)
            out, owner = allocate(steps[1] * self.channels)
            kernels.copy_into(*under, width, height, self.channels, out, *steps)
        x, y = max(left, self._left), max(top, self._top)
        wide = min(left + width, self._left + self._over.size[0]) - x
        high = min(top + height, self._top + self._over.size[1]) - y
        if wide > 0 and high > 0:
            *over, _owner = self._over.window(x - self._left, y - self._top, wide, high)
            to = out + (y - top) * width + x - left
            kernels.copy_into(*over, wide, high, self.channels, to, *steps)
        return box, (out, *steps, owner)


def pixel_count(size: tuple[int, int]) -> int:
    return size[0] * size[1]


def cached_window(record: ImageRecord, data: Array | None) -> tuple[Box, Window] | None:
    """Return a cache's entry as all of a record's pixels, if there is one."""
    plane = pixel_count(record.size)
    if data is None or len(data) != plane * record.channels:
        return None
    return (0, 0, *record.size), (data.__array_interface__["data"][0], record.size[0], plane, data)


def cache_entry(record: ImageRecord, window: Window) -> Array:
    """Return the bytes of a window that was made anew for all of a record's pixels."""
    entry: Array = window[3][: pixel_count(record.size) * record.channels]
    return entry
