"""Parsing the parameters that many transforms share."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ..._compat.torchvision import fills_by_type
from ..._kernels import codes
from ..._tree.identify import Unrecognised
from ..._util.arrays import as_array
from ..identify import is_v2
from ..ragged.warps import Interpolation
from ..value_specs import ValueKind, image_kind

_FILTERS = {
    **dict.fromkeys(["nearest", 0], codes.NEAREST),
    **dict.fromkeys(["bilinear", 2], codes.BILINEAR),
    **dict.fromkeys(["bicubic", 3], codes.BICUBIC),
    "nearest-exact": codes.NEAREST_EXACT,
}
"""The kernels' filter codes, by torchvision's names and Pillow's numbers."""


def image_size(step: Any, example: Any) -> tuple[int, int]:
    """Return the height and width of an image that `step` treats in the usual way."""
    kind = image_kind(example)
    # v1 drops the type of a tv_tensors.Image, or keeps it, depending on what it draws.
    usual = kind is not ValueKind.NUMPY_IMAGE and (kind is not ValueKind.TV_IMAGE or is_v2(step))
    if not (kind and usual) or (isinstance(example, Tensor) and example.ndim != 3):
        raise Unrecognised("its input is not an image that we handle")
    return tuple(example.shape[1:]) if isinstance(example, Tensor) else example.size[::-1]  # type: ignore[return-value]


def fill_of(step: Any, example: Any) -> Any:
    if not is_v2(step):
        return step.fill
    fills = fills_by_type(step)
    if any(str(getattr(key, "__module__", "")).startswith("PIL.") for key in fills):
        raise Unrecognised("its fill depends on the class of a PIL image")
    return fills.get(type(example), fills.get("others"))


def pair(values: Any) -> tuple[float, float]:
    first, second = values
    return float(first), float(second)


def library_of(example: Any) -> int:
    return codes.PILLOW if image_kind(example) is ValueKind.PIL_IMAGE else codes.TORCH


def filter_of(mode: Any) -> int:
    name = getattr(mode, "value", mode)
    if name not in _FILTERS:
        raise Unrecognised(f"there is no kernel for its interpolation, {name}")
    return _FILTERS[name]


def filters_of(modes: Any) -> tuple[int, ...]:
    return tuple(map(filter_of, modes if isinstance(modes, list | tuple) else [modes]))


def as_rgb(fill: Any) -> tuple[float, ...] | None:
    if fill is None:
        return None
    values = [fill] if isinstance(fill, numbers.Real) else list(fill)
    are_bytes = all(isinstance(v, numbers.Real) and 0 <= float(v) <= 255 for v in values)
    if len(values) not in (1, 3) or not are_bytes:
        raise Unrecognised("its fill is not of bytes")
    return tuple(map(float, values * (3 // len(values))))


def interpolation_of(step: Any, example: Any) -> Interpolation:
    kind, library = filter_of(step.interpolation), library_of(example)
    if kind == codes.NEAREST_EXACT or (kind, library) == (codes.BICUBIC, codes.TORCH):
        raise Unrecognised("there is no kernel for its interpolation")
    return Interpolation((kind,), library, as_rgb(fill_of(step, example)))


def erase_fill(step: Any, example: Any, values: Any) -> Any:
    """Return an erasing step's `values` in the batch's type. A string names a kind of noise."""
    image_size(step, example)
    if not isinstance(example, Tensor):
        raise Unrecognised("its input is not a tensor")
    if isinstance(values, str):
        if example.dtype not in (torch.float16, torch.float32, torch.float64):
            raise Unrecognised(f"it writes random floats into {example.dtype}")
        return values
    fill = torch.tensor(values, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
    return as_array(fill.to(example.dtype).expand(len(example), 1, 1))
