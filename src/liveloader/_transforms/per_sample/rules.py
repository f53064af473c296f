"""The specs' `exact` rules: torchvision's steps on one of Pillow's images, with far less Python.

A rule takes the library's random numbers in its order. It returns None, before it has drawn any,
for the library to run the step. Pillow is imported only once there is an image.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ..._compat.torchvision import fills_by_type, log_ratio_of
from ..identify import is_v2
from . import draws

_RESAMPLINGS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_ATTEMPTS = 10


def flip(method: int, step: Any, image: Any) -> Any:
    return image.transpose(method) if draws.happens(step.p) else image


def pads_with_zeros(step: Any) -> bool:
    """Return whether all that a `Pad` or `RandomCrop` may add is a fixed border of zeros."""
    if getattr(step, "pad_if_needed", False) or step.padding_mode != "constant":
        return False
    return all(map(_is_zero, fills_by_type(step).values())) if is_v2(step) else _is_zero(step.fill)


def _is_zero(fill: Any) -> bool:
    return fill is None or (type(fill) in (int, float) and fill == 0)


def _border(step: Any, image: Any, padding: Any) -> tuple[int, ...] | None:
    """Return the zeros that a step adds on the left, top, right and bottom of an image."""
    sides = (padding,) if type(padding) is int else padding
    if type(sides) not in (tuple, list) or len(sides) not in (1, 2, 4):
        return None
    if set(map(type, sides)) != {int} or min(sides) < 0 or not pads_with_zeros(step):
        return None
    is_plain = image.mode in ("L", "RGB") and "transparency" not in image.info
    return tuple(sides) * (4 // len(sides)) if is_plain else None


def pad(step: Any, image: Any) -> Any:
    if (border := _border(step, image, step.padding)) is None:
        return None
    left, top, right, bottom = border
    padded = image.crop((-left, -top, image.width + right, image.height + bottom))
    padded.info = {}
    return padded


def random_crop(step: Any, image: Any) -> Any:
    v2, padding = is_v2(step), step.padding
    if padding is not None and v2:
        padding = padding[0], padding[2], padding[1], padding[3]
    if (border := _border(step, image, 0 if padding is None else padding)) is None:
        return None
    (left, top, right, bottom), (height, width), (wide, high) = border, step.size, image.size
    spare_x, spare_y = left + wide + right - width, top + high + bottom - height
    if min(spare_x, spare_y) < 0 or not (spare_x or spare_y):
        return None
    y = (draws.below(spare_y + 1) if spare_y or not v2 else 0) - top
    x = (draws.below(spare_x + 1) if spare_x or not v2 else 0) - left
    cropped = image.crop((x, y, x + width, y + height))
    if any(border) if v2 else padding is not None:
        cropped.info = {}
    return cropped


def _resampling(step: Any) -> int | None:
    name = getattr(step.interpolation, "value", step.interpolation if is_v2(step) else None)
    return _RESAMPLINGS.get(name) if type(name) is str and step.antialias is not False else None


def resize(step: Any, image: Any) -> Any:
    sides = (step.size,) if type(step.size) is int else step.size
    if (resample := _resampling(step)) is None or step.max_size is not None:
        return None
    if type(sides) not in (tuple, list) or len(sides) not in (1, 2) or not min(image.size):
        return None
    size = tuple(sides[::-1])
    if len(size) == 1:
        long = int(size[0] * max(image.size) / min(image.size))
        size = (size[0], long) if image.width <= image.height else (long, size[0])
    return image if size == image.size else image.resize(size, resample)


@functools.lru_cache(64)
def _logs(low: float, high: float) -> list[float]:
    return torch.log(torch.tensor((low, high))).tolist()


def resized_crop(step: Any, image: Any) -> Any:
    (width, height), size = image.size, tuple(step.size)[::-1]
    if (resample := _resampling(step)) is None or len(size) != 2 or not width * height:
        return None
    logs = log_ratio_of(step) if is_v2(step) else _logs(step.ratio[0], step.ratio[1])
    if logs is None:
        return None
    for _ in range(_ATTEMPTS):
        area = width * height * draws.uniform(step.scale[0], step.scale[1])
        ratio = draws.exp_of_uniform(*logs)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            top, left = draws.below(height - high + 1), draws.below(width - wide + 1)
            break
    else:  # the centre, cut to the nearest ratio that is allowed
        wide = round(height * max(step.ratio)) if width / height > max(step.ratio) else width
        high = round(width / min(step.ratio)) if width / height < min(step.ratio) else height
        top, left = (height - high) // 2, (width - wide) // 2
    cropped = image.crop((left, top, left + wide, top + high))
    return cropped if size == (wide, high) else cropped.resize(size, resample)


def random_grey(step: Any, image: Any) -> Any:
    if image.mode != "RGB" or "transparency" in image.info:
        return None
    if not draws.happens(step.p):
        return image
    grey = image.convert("L").convert("RGB")
    grey.info = {}
    return grey


def jitter(step: Any, image: Any) -> Any:
    from ..._deferred import adjustments

    ranges = step.brightness, step.contrast, step.saturation, step.hue
    is_valid = step.hue is None or -0.5 <= step.hue[0] <= step.hue[1] <= 0.5
    if not is_valid or (record := adjustments.adjustable(image)) is None:
        return None
    order = torch.randperm(4).tolist()
    amounts = [None if each is None else draws.uniform(each[0], each[1]) for each in ranges]
    return adjustments.adjusted(image, record, [(n, amounts[n]) for n in order])
