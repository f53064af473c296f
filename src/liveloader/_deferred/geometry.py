"""Pillow's calls that move pixels, on deferred images.

Each takes the arguments of Pillow's own, and returns None for Pillow to handle what it does not.
"""

from __future__ import annotations

import array
import math
import operator
from typing import Any

import numpy as np
from PIL import Image

from .._compat.pillow import core_of
from .files import OpenedFile
from .images import image_of, is_sound, record_of
from .kernels import can_run, kernels
from .records import (
    CHANNELS,
    Constant,
    ImageRecord,
    Mirrored,
    Pasted,
    Planes,
    UpsideDown,
    allocate,
    pixel_count,
)
from .resizing import FILTERS, Resized
from .scope import current

_NUMBERS: Any = (int, float, np.integer, np.floating)
_FAR = 1 << 24
_TALL = 100
"""The ratio of height to width from which Pillow 12 resizes in another order."""
_MAX_PASTES = 8
"""The depth from which a paste is left to Pillow, which does not copy the image for each."""
_TRANSPOSES = {
    0: (False, True, False),
    1: (False, False, True),
    2: (True, False, True),
    3: (False, True, True),
    4: (True, True, False),
    5: (True, False, False),
    6: (True, True, True),
}
"""Whether each of Pillow's methods swaps the axes, then mirrors, then turns upside down."""


def _integers(values: Any, count: int) -> Any:
    is_plain = type(values) in (tuple, list) and len(values) == count
    if is_plain and all(isinstance(value, int | np.integer) for value in values):
        return tuple(map(operator.index, values))
    return None


def _packed(colour: Any, mode: str) -> int | None:
    """Return a plain colour as `Constant` takes it."""
    values = (colour,) if type(colour) is int else colour
    if type(values) is not tuple or (type(colour) is tuple and len(colour) != CHANNELS[mode]):
        return None
    is_plain = all(type(value) is int and 0 <= value < 256 for value in values)
    return int.from_bytes(bytes(values), "little") if is_plain else None


def new(mode: Any, size: Any, color: Any = 0) -> Any:
    if mode not in ("L", "RGB") or not is_sound(size) or (colour := _packed(color, mode)) is None:
        return None
    scope = current.scope
    return image_of(Constant(mode, size, colour)) if scope and can_run(scope, "layout") else None


def fromarray(obj: Any, mode: Any = None) -> Any:
    # Pillow copies a colour array, but shares the memory of a grey one.
    if type(obj) is not np.ndarray or obj.shape[2:] != (3,) or obj.dtype != np.uint8:
        return None
    size, scope = obj.shape[1::-1], current.scope
    if mode not in (None, "RGB") or not (scope and is_sound(size) and can_run(scope, "layout")):
        return None
    obj = obj if obj.strides[1] == 1 or obj.strides[1:] == (3, 1) else np.ascontiguousarray(obj)
    return image_of(Planes.of_memory("RGB", size, obj.__array_interface__["data"][0], *obj.strides))


def copy(image: Any) -> Any:
    record = record_of(image)
    if record is None and type(core_of(image)) is OpenedFile and not image.palette:
        record = core_of(image)  # of a mode that no kernel takes
    return record and image_of(record, image)


def crop(image: Any, box: Any = None) -> Any:
    if type(box) not in (tuple, list) or len(box) != 4:
        return None
    left, top, right, bottom = box
    if not type(left) is type(top) is type(right) is type(bottom) is int:
        if not all(isinstance(side, _NUMBERS) and abs(side) < _FAR for side in box):
            return None
        left, top, right, bottom = (int(round(side)) for side in box)  # noqa: RUF046
    size = right - left, bottom - top
    is_usual = is_sound(size) and pixel_count(size) <= (Image.MAX_IMAGE_PIXELS or math.inf)
    if not is_usual or abs(left) + abs(top) > _FAR or (record := record_of(image)) is None:
        return None
    if left < 0 or top < 0 or right > record.size[0] or bottom > record.size[1]:
        record = Pasted(Constant(record.mode, size, 0), record, -left, -top)
    elif size != record.size:
        record = record.cropped(left, top, *size)
    return image_of(record, image)


def resize(
    image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    resample, size = 3 if resample is None else resample, _integers(size, 2)
    if not (isinstance(resample, int) and resample in FILTERS and is_sound(size)):
        return None
    if box is not None or reducing_gap is not None or image.height > _TALL * image.width:
        return None
    resample = 0 if image.mode == "P" else int(resample)
    record = record_of(image, "resample", adopt=resample != 0 and size != image.size)
    if record is not None and size != record.size:
        record = Resized(record, size, resample)
    return record and image_of(record, image)


def transpose(image: Any, method: Any) -> Any:
    if not (isinstance(method, int) and method in _TRANSPOSES and (record := record_of(image))):
        return None
    swaps, mirrors, upends = _TRANSPOSES[method]
    if swaps:
        swapped = record.through(kernels.transpose, record.mode, record.channels)
        window = swapped.address, record.size[1], pixel_count(record.size), swapped.owner
        record = Planes(record.mode, record.size[::-1], window)
    if mirrors:
        record = Mirrored(record, record.mode, record.size)
    if upends:
        record = UpsideDown(record, record.mode, record.size)
    return image_of(record, image)


def paste(image: Any, im: Any, box: Any = None, mask: Any = None) -> Any:
    """Return the record that `image` has after the paste."""
    corner = (0, 0) if box is None else _integers(box, 2) if type(box) is tuple else None
    if mask is not None or corner is None or max(map(abs, corner)) > _FAR:
        return None
    if not isinstance(im, Image.Image) or im is image or im.mode != image.mode:
        return None
    under = core_of(image)
    if not isinstance(under, ImageRecord) or under.depth >= _MAX_PASTES or image.readonly:
        return None
    over = record_of(im)
    return over and record_of(image) and Pasted(under, over, *corner)


def transform(
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = 0,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Any:
    if not (isinstance(method, int) and method in (0, 2) and is_sound(size)):
        return None
    count = 8 if method == Image.Transform.PERSPECTIVE else 6
    if type(data) not in (tuple, list) or len(data) < count or image.mode not in CHANNELS:
        return None
    if not all(isinstance(entry, _NUMBERS) and abs(entry) < _FAR for entry in data[:count]):
        return None
    colour = _packed(0 if fillcolor is None else fillcolor, image.mode)
    if not (isinstance(resample, int) and resample in (0, 2, 3)) or colour is None:
        return None
    resample = 0 if image.mode == "P" else int(resample)
    if (record := record_of(image, "warps", adopt=resample != 0)) is None:
        return None
    matrix = array.array("d", [*data[:count], 0, 0])
    *source, _owner = record.whole()
    out, (scratch, _scratch) = Planes.empty(record.mode, size), allocate(64 * (size[0] + 65))
    shape, at = (*record.size, record.channels), matrix.buffer_info()[0]
    scratch = (scratch + 63) & -64
    kernels.warp(*source, *shape, out.address, *size, at, count == 8, resample, colour, scratch)
    return image_of(out, image)
