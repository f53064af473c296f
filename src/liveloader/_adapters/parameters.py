"""Reading the parameters that many steps share."""

from __future__ import annotations

import numbers
from typing import Any

from .._pictures import Sampling, codes
from .forms import Kind, image_kind
from .stock import Unrecognised
from .transforms import given_fill

_FILTERS = {
    **dict.fromkeys(["nearest", 0], codes.NEAREST),
    **dict.fromkeys(["bilinear", 2], codes.BILINEAR),
    **dict.fromkeys(["bicubic", 3], codes.BICUBIC),
    "nearest-exact": codes.NEAREST_EXACT,
}
"""By torchvision's names and Pillow's numbers."""


def pair(values: Any) -> tuple[float, float]:
    first, second = values
    return float(first), float(second)


def library_of(example: Any) -> int:
    return codes.PILLOW if image_kind(example) is Kind.PIL_IMAGE else codes.TORCH


def filter_of(mode: Any) -> int:
    name = getattr(mode, "value", mode)
    if name not in _FILTERS:
        raise Unrecognised(f"there is no kernel for its interpolation, {name}")
    return _FILTERS[name]


def filters_of(modes: Any) -> tuple[int, ...]:
    return tuple(map(filter_of, modes if isinstance(modes, list | tuple) else [modes]))


def as_fill(fill: Any) -> tuple[float, ...] | None:
    if fill is None:
        return None
    values = [fill] if isinstance(fill, numbers.Real) else list(fill)
    if len(values) not in (1, 3) or not all(
        isinstance(v, numbers.Real) and 0 <= float(v) <= 255 for v in values
    ):
        raise Unrecognised("its fill is not of bytes")
    return tuple(map(float, values * (3 // len(values))))


def fill_of(step: Any, example: Any) -> tuple[float, ...] | None:
    return as_fill(given_fill(step, example))


def sampling_of(step: Any, example: Any) -> Sampling:
    kind, library = filter_of(step.interpolation), library_of(example)
    if kind == codes.NEAREST_EXACT or (kind, library) == (codes.BICUBIC, codes.TORCH):
        raise Unrecognised("there is no kernel for its interpolation")
    return Sampling((kind,), library, fill_of(step, example))
