"""The specs of torchvision's pads, crops, flips, resizes and warps.

A dense rule has torchvision itself transform the example wherever that takes no random number. So
fills, types and rejections are torchvision's own, and a map that does not reproduce its output is
never used.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...._kernels import codes
from ...._tree.identify import Unrecognised
from ...._types import Integers
from ...._util.arrays import as_array
from ...dense.ops import COLUMNS, ROWS, IndexMap, Op
from ...identify import is_v2
from ...per_sample import rules
from ...ragged.geometry import Crop, Flip, Pad, Resize, ResizedCrop
from ...ragged.ops import OpSequence, RaggedOp, maybe
from ...ragged.warps import Affine, Perspective
from ...spec import TransformSpec
from ...value_specs import planes_of
from ..parameters import as_rgb, fill_of, filter_of, image_size, interpolation_of, library_of, pair

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
"""torchvision's names for the kernels' padding modes, in the order of their codes."""


def _sides(padding: Any) -> tuple[int, ...]:
    """Return a padding of one, two or four numbers as left, top, right and bottom."""
    sides = (padding,) if isinstance(padding, int) else tuple(padding)
    return sides * (4 // len(sides))


def _crop_paddings(step: Any) -> list[tuple[Any, tuple[int, int]]]:
    """Return the pads that a `RandomCrop` makes in turn: each one's padding and its least size."""
    least = tuple(step.size) if step.pad_if_needed else (0, 0)
    if not is_v2(step):  # its second pad reflects what its first one made
        return [(step.padding, (0, 0)), (None, least)]
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    return [((left, top, right, bottom) if left or right or top or bottom else None, least)]


def _functional(step: Any) -> Any:
    from torchvision import transforms

    return transforms.v2.functional if is_v2(step) else transforms.functional


def _fixed_maps(example: Any, result: Any, ys: Integers, xs: Integers) -> list[Op]:
    """Return the index maps that take `example` to `result`, with the fill that it shows."""
    wanted = planes_of(result)
    filled = (ys < 0)[:, None] | (xs < 0)
    got = as_array(planes_of(example))[:, ys][:, :, xs]
    fill = None
    if filled.any() and wanted.shape == got.shape:
        y, x = divmod(int(filled.argmax()), len(xs))
        fill = wanted[:, y, x].clone()
        got = np.where(filled, as_array(fill)[:, None, None], got)
    if not np.array_equal(got, as_array(wanted)):
        raise Unrecognised("it treats these parameters in a way that no kernel follows")
    return [IndexMap.fixed(ROWS, ys, fill), IndexMap.fixed(COLUMNS, xs, fill)]


def _padded(length: int, before: int, after: int, mode: Any) -> Integers:
    inner = np.arange(max(0, -before), length - max(0, -after), dtype=np.int64)
    widths = (max(0, before), max(0, after))
    if mode == "constant":
        return np.concatenate([np.full(widths[0], -1), inner, np.full(widths[1], -1)])
    padded: Integers = np.pad(inner, widths, mode)
    return padded


def _dense_pad(step: Any, example: Any, padding: Any = None) -> tuple[list[Op], Any]:
    height, width = image_size(step, example)
    padding = step.padding if padding is None else padding
    result = _functional(step).pad(example, padding, fill_of(step, example), step.padding_mode)
    left, top, right, bottom = _sides(padding)
    ys = _padded(height, top, bottom, step.padding_mode)
    xs = _padded(width, left, right, step.padding_mode)
    return _fixed_maps(example, result, ys, xs), result


def _pad(step: Any, example: Any, padding: Any = None, least: Any = (0, 0)) -> RaggedOp:
    sides = _sides(step.padding if padding is None else padding)
    if min(sides) < 0:
        raise Unrecognised("its padding is negative")
    fill = as_rgb(fill_of(step, example)) or (0, 0, 0)
    return Pad(sides, _PADDING_MODES.index(step.padding_mode), fill, least)


def _dense_center_crop(step: Any, example: Any) -> tuple[list[Op], Any]:
    def centred(length: int, size: int) -> Integers:
        before = (size - length) // 2 if size > length else -round((length - size) / 2)
        return _padded(length, before, size - length - before, "constant")

    ys, xs = map(centred, image_size(step, example), step.size)
    result = step(example)
    return _fixed_maps(example, result, ys, xs), result


def _center_crop(step: Any, example: Any) -> RaggedOp:
    return Crop(tuple(step.size), anywhere=False)


def _dense_random_crop(step: Any, example: Any) -> tuple[list[Op], Any]:
    ops: list[Op] = []
    for padding, least in _crop_paddings(step):
        height, width = image_size(step, example)
        left, top, right, bottom = _sides(padding or 0)
        higher = max(0, least[0] - (height + top + bottom)) if least[0] else 0
        wider = max(0, least[1] - (width + left + right)) if least[1] else 0
        if higher or wider:
            padding = [left + wider, top + higher, right + wider, bottom + higher]
        if padding is not None:
            pad_ops, example = _dense_pad(step, example, padding)
            ops += pad_ops

    (height, width), (crop_height, crop_width) = image_size(step, example), step.size
    if not (0 < crop_height <= height and 0 < crop_width <= width):
        raise ValueError(f"a crop of {tuple(step.size)} does not fit in {(height, width)}")
    loose = (height > crop_height, width > crop_width)
    draws = loose if is_v2(step) else (any(loose), any(loose))
    ops.append(IndexMap.window(ROWS, height, crop_height, draws=draws[ROWS]))
    ops.append(IndexMap.window(COLUMNS, width, crop_width, draws=draws[COLUMNS]))
    return ops, _functional(step).crop(example, 0, 0, crop_height, crop_width)


def _random_crop(step: Any, example: Any) -> RaggedOp:
    pads = [_pad(step, example, padding or 0, least) for padding, least in _crop_paddings(step)]
    return OpSequence((*pads, Crop(tuple(step.size), anywhere=True)))


def _flip_spec(axis: int) -> TransformSpec:
    def dense(step: Any, example: Any) -> tuple[list[Op], Any]:
        odds = min(max(0.0, float(np.float32(step.p))), 1.0)  # torch compares in float32
        return [IndexMap.mirror(axis, image_size(step, example)[axis], odds)], example

    return TransformSpec(
        dense=dense,
        ragged=lambda step, _: maybe(Flip(axis == ROWS), step.p),
        exact=functools.partial(rules.flip, int(axis == ROWS)),
        only_moves=lambda step: True,
    )


def _resampling(step: Any, example: Any) -> tuple[int, int]:
    kind, library = filter_of(step.interpolation), library_of(example)
    if library == codes.TORCH and kind in (codes.BILINEAR, codes.BICUBIC) and not step.antialias:
        raise Unrecognised("it is not antialiased")
    if library == codes.TORCH and kind == codes.BICUBIC and not is_v2(step):
        raise Unrecognised("it resamples a tensor in floats, which overshoot")
    return kind, library


def _resize(step: Any, example: Any) -> RaggedOp:
    size = [step.size] if isinstance(step.size, int) else step.size or ()
    return Resize(tuple(map(int, size)), step.max_size, *_resampling(step, example))


def _resized_crop(step: Any, example: Any) -> RaggedOp:
    kind, library = _resampling(step, example)
    return ResizedCrop(tuple(step.size), pair(step.scale), pair(step.ratio), (kind,), library)


def _centre(step: Any) -> tuple[float, float] | None:
    return None if step.center is None else pair(step.center)


def _rotation(step: Any, example: Any) -> RaggedOp:
    if step.expand:
        raise Unrecognised("it expands the image")
    low, high = pair(step.degrees)
    return Affine(interpolation_of(step, example), (-high, -low), _centre(step))


def _affine(step: Any, example: Any) -> RaggedOp:
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    shift, scale = pair(step.translate or (0, 0)), pair(step.scale or (1, 1))
    amounts = pair(step.degrees), _centre(step), shift, scale, (pair(shear[:2]), pair(shear[2:4]))
    return Affine(interpolation_of(step, example), *amounts)


def _perspective(step: Any, example: Any) -> RaggedOp:
    return maybe(Perspective(interpolation_of(step, example), step.distortion_scale), step.p)


SPECS = {
    "torchvision.Pad": TransformSpec(
        dense=_dense_pad,
        ragged=_pad,
        exact=rules.pad,
        only_moves=rules.pads_with_zeros,
        deterministic=True,
    ),
    "torchvision.CenterCrop": TransformSpec(
        dense=_dense_center_crop, ragged=_center_crop, deterministic=True
    ),
    "torchvision.FiveCrop": TransformSpec(deterministic=True),
    "torchvision.TenCrop": TransformSpec(deterministic=True),
    "torchvision.RandomCrop": TransformSpec(
        dense=_dense_random_crop,
        ragged=_random_crop,
        exact=rules.random_crop,
        only_moves=rules.pads_with_zeros,
    ),
    "torchvision.RandomHorizontalFlip": _flip_spec(COLUMNS),
    "torchvision.RandomVerticalFlip": _flip_spec(ROWS),
    "torchvision.Resize": TransformSpec(ragged=_resize, exact=rules.resize, deterministic=True),
    "torchvision.RandomResizedCrop": TransformSpec(ragged=_resized_crop, exact=rules.resized_crop),
    "torchvision.RandomRotation": TransformSpec(ragged=_rotation),
    "torchvision.RandomAffine": TransformSpec(ragged=_affine),
    "torchvision.RandomPerspective": TransformSpec(ragged=_perspective),
}
