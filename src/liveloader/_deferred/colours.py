"""Pillow's calls that change or read pixels' values, on deferred images.

Each takes the arguments of Pillow's own, and returns None for Pillow to handle what it does not.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from .._compat.pillow import core_of
from .files import OpenedFile
from .geometry import copy
from .images import image_of, record_of
from .kernels import kernels
from .records import Constant, GreyAsRgb, ImageRecord, Planes, address_of, allocate, pixel_count
from .scope import current

_CONVERSIONS = {("RGB", "L"): "grey", ("RGB", "HSV"): "to_hsv", ("HSV", "RGB"): "from_hsv"}
_CONVERTIBLE = ("1", "P", "LA", "RGBA", "CMYK")
"""The other modes of files that Pillow converts to grey or RGB without fail."""
_MAX_RADIUS = 1000


def convert(image: Any, mode: Any = None) -> Any:
    if type(mode) is not str or current.scope is None:
        return None
    if mode == image.mode:
        return copy(image)
    if core_of(image) is None:
        image.load()
    if "transparency" in image.info:
        return None
    pair, record = (image.mode, mode), core_of(image)
    if pair in _CONVERSIONS:
        record = record_of(image, "colour", adopt="HSV" in pair)
        if record is not None:
            record = record.through(getattr(kernels, _CONVERSIONS[pair]), mode)
    elif pair == ("L", "RGB") and (record := record_of(image)):
        if type(record) is Constant:
            return image_of(Constant(mode, record.size, record.colour * 0x010101), image)
        record = GreyAsRgb(record)
    elif type(record) is OpenedFile and record.is_unchanged(image) and image.mode in _CONVERTIBLE:
        record = record.converted(mode) if mode in ("L", "RGB") else None
    else:
        return None
    return record and image_of(record, image)


def point(image: Any, lut: Any, mode: Any = None) -> Any:
    if mode is not None or image.mode == "P" or isinstance(lut, Image.ImagePointHandler):
        return None
    if not (callable(lut) or type(lut) in (list, tuple)) or not (
        record := record_of(image, "colour")
    ):
        return None
    # Pillow must not call the function again, since it may draw random numbers.
    values = [lut(level) for level in range(256)] * record.channels if callable(lut) else lut
    try:
        table = bytes(values)
    except (TypeError, ValueError):
        table = bytes(min(max(round(value), 0), 255) for value in values if abs(value) < 1 << 31)
    if len(table) != len(values) or len(table) != 256 * record.channels:
        return image.point(np.array(values, object))
    after = (address_of(table),)
    return image_of(record.through(kernels.point, record.mode, record.channels, after=after), image)


def histogram(image: Any, mask: Any = None, extrema: Any = None) -> Any:
    if mask is not None or (record := record_of(image, "colour")) is None:
        return None
    *source, _owner = record.whole()
    out, counts = allocate(1024 * record.channels)
    kernels.histogram(*source, *record.size, record.channels, out)
    return counts.view(np.int32)[: 256 * record.channels].tolist()


def split(image: Any) -> Any:
    if (record := record_of(image)) is None or record.channels == 1:
        return None
    address, y_step, plane_step, owner = record.whole()
    windows = ((address + band * plane_step, y_step, 0, owner) for band in range(3))
    return tuple(image_of(Planes("L", record.size, window), image) for window in windows)


def _records_of(images: Any, family: str) -> list[ImageRecord] | None:
    """Return the records of like images, if at least one of them is deferred."""
    if not all(isinstance(each, Image.Image) for each in images):
        return None
    if len({(each.mode, each.size) for each in images}) != 1 or images[0].mode == "P":
        return None
    if not any(record_of(each, family) for each in images):
        return None
    records = [record for each in images if (record := record_of(each, family, adopt=True))]
    return records if len(records) == len(images) else None


def merge(mode: Any, bands: Any) -> Any:
    if mode not in ("RGB", "HSV") or type(bands) not in (tuple, list) or len(bands) != 3:
        return None
    if (records := _records_of(bands, "layout")) is None or records[0].mode != "L":
        return None
    merged = Planes.empty(mode, size := records[0].size)
    for band, record in enumerate(records):
        *source, _owner = record.whole()
        kernels.copy_into(*source, *size, 1, merged.address + band * pixel_count(size), size[0], 0)
    return image_of(merged, bands[0])


def blend(im1: Any, im2: Any, alpha: Any) -> Any:
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e6:
        return None
    if (records := _records_of((im1, im2), "colour")) is None:
        return None
    first, second = records
    if type(first) is Constant:
        return image_of(blended_with(first.colour, second, alpha), im1)
    (*one, _owner), (*other, _other) = first.whole(), second.whole()
    out = Planes.empty(first.mode, first.size)
    kernels.blend(*one, *other, *first.size, first.channels, out.address, alpha)
    return image_of(out, im1)


def blended_with(colour: int, record: ImageRecord, alpha: float) -> ImageRecord:
    return record.through(
        kernels.blend_constant, record.mode, record.channels, after=(colour, alpha)
    )


def filter(image: Any, filter: Any) -> Any:
    kind = filter if isinstance(filter, type) else type(filter)
    if kind.__module__ != ImageFilter.__name__ or image.mode not in ("L", "RGB"):
        return None
    if kind is ImageFilter.GaussianBlur or kind is ImageFilter.BoxBlur:
        return _blur(image, kind, getattr(filter, "radius", None))
    arguments: Any = getattr(filter, "filterargs", (0, 0, 0, ()))
    size, scale, offset, weights = arguments
    numbers: list[Any] = (
        [scale, offset, *weights] if size == (3, 3) and len(weights) == 9 else [None]
    )
    if not (all(type(n) in (int, float) and abs(n) < 1e4 for n in numbers) and abs(scale) > 1e-3):
        return None
    if (record := record_of(image, "filters", adopt=True)) is None:
        return None
    divided = np.array(weights, np.float32) / np.float32(scale)
    after = divided.ctypes.data, offset
    return image_of(
        record.through(kernels.filter3, record.mode, record.channels, after=after), image
    )


def _blur(image: Any, kind: type, radius: Any) -> Any:
    radii = radius if type(radius) is tuple and len(radius) == 2 else (radius, radius)
    if not all(isinstance(each, int | float) and 0 < each <= _MAX_RADIUS for each in radii):
        return None
    if (record := record_of(image, "filters", adopt=True)) is None:
        return None
    scratch, _owner = allocate(4 * (image.width + 128) * (image.height + 128) + 64)
    passes = () if kind is ImageFilter.GaussianBlur else (1,)
    kernel = kernels.box_blur if passes else kernels.gaussian_blur
    after = (*radii, *passes, (scratch + 63) & -64)
    return image_of(record.through(kernel, record.mode, record.channels, after=after), image)
