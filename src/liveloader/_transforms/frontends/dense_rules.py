"""Lowering torchvision's index and table steps to ops.

A rule works on an example image, and has torchvision itself transform it wherever that takes no
random number. So fills, types and rejections are torchvision's own, and a map that does not
reproduce its output is never used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tree.identify import Unrecognised
from ..._types import Integers
from ..._util.arrays import as_array
from ..dense.ops import COLUMNS, ROWS, ConvertOp, IndexMap, Op
from ..identify import V1, V2, is_v2, library_name
from ..value_specs import ValueKind, ValueSpec, image_kind, planes_of
from .erase_rules import PAINTS
from .parameters import given_fill, image_size

Rule = Callable[[Any, Any], tuple[list[Op], Any]]
"""`rule(step, example)` gives the step's ops and an example of its output."""


class Lowered(NamedTuple):
    ops: list[Op]
    taken: int
    """How many of the steps the ops stand for."""
    example: Any
    obstacle: str | None
    """Why the next step was not taken."""


def why_unknown(step: Any) -> str | None:
    """Why a step is not an index map or a table whatever its input, or None."""
    try:
        return None if library_name(step) in _RULES else "there is no kernel for it"
    except Unrecognised as reason:
        return str(reason)


def _rule(step: Any) -> Rule | None:
    try:
        name = library_name(step)
    except Unrecognised:
        return None
    return _RULES.get(name) or PAINTS.get(name)


def converts(step: Any) -> bool:
    return _rule(step) in (_convert, _normalize)


def paints(step: Any) -> bool:
    return _rule(step) in PAINTS.values()


def lower(steps: Sequence[Any], like: Any) -> Lowered:
    """The ops for as many of `steps` as we know, on images of the type and shape of `like`."""
    ops: list[Op] = []
    example = None
    for taken, step in enumerate(steps):
        try:
            if (rule := _rule(step)) is None:
                raise Unrecognised(why_unknown(step))
            given = _noise(like) if example is None else example
            step_ops, result = rule(step, given)
            if not planes_of(result).numel():
                raise Unrecognised("its output is empty")
        except Unrecognised as reason:
            return Lowered(ops, taken, example, str(reason))
        except Exception as error:  # run as written, the step raises it where torch's loader would
            return Lowered(ops, taken, example, f"it rejects its input: {error}")
        ops += step_ops
        example = result
    return Lowered(ops, len(steps), example, None)


def _noise(like: Any) -> Any:
    form = ValueSpec.of_image(like)
    if form.dtype is None or form.dtype.is_complex or form.dtype == torch.bool:
        raise Unrecognised(f"its input is of type {form.dtype}")
    noise = np.random.default_rng(0).integers(1, 128, form.shape, dtype=np.uint8)
    if isinstance(like, Tensor):  # keep the memory layout, which steps pass on
        copy = torch.empty_like(like).copy_(torch.from_numpy(noise).view(like.shape))
        return copy.as_subclass(type(like))
    example = form.value(noise)
    if form.kind is ValueKind.PIL_IMAGE:
        example.info["kept"] = True  # shows whether the steps hand an image's metadata on
    return example


def _functional(step: Any) -> Any:
    from torchvision import transforms

    return transforms.v2.functional if is_v2(step) else transforms.functional


def _fixed_moves(example: Any, result: Any, ys: Integers, xs: Integers) -> list[Op]:
    """The moves that take `example` to `result` by these maps, with the fill that it shows."""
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
    kept = np.arange(max(0, -before), length - max(0, -after), dtype=np.int64)
    widths = (max(0, before), max(0, after))
    if mode == "constant":
        return np.concatenate([np.full(widths[0], -1), kept, np.full(widths[1], -1)])
    padded: Integers = np.pad(kept, widths, mode)
    return padded


def _pad(step: Any, example: Any, padding: Any = None) -> tuple[list[Op], Any]:
    height, width = image_size(step, example)
    padding = step.padding if padding is None else padding
    result = _functional(step).pad(example, padding, given_fill(step, example), step.padding_mode)
    sides = [padding] if isinstance(padding, int) else list(padding)
    left, top, right, bottom = sides * (4 // len(sides))
    ys = _padded(height, top, bottom, step.padding_mode)
    xs = _padded(width, left, right, step.padding_mode)
    return _fixed_moves(example, result, ys, xs), result


def _center_crop(step: Any, example: Any) -> tuple[list[Op], Any]:
    def centred(length: int, size: int) -> Integers:
        before = (size - length) // 2 if size > length else -round((length - size) / 2)
        return _padded(length, before, size - length - before, "constant")

    ys, xs = map(centred, image_size(step, example), step.size)
    result = step(example)
    return _fixed_moves(example, result, ys, xs), result


def _random_crop(step: Any, example: Any) -> tuple[list[Op], Any]:
    height, width = image_size(step, example)
    crop_height, crop_width = step.size
    ops: list[Op] = []
    for padding in (_v2_paddings if is_v2(step) else _v1_paddings)(step, height, width):
        pad_ops, example = _pad(step, example, padding)
        ops += pad_ops

    height, width = image_size(step, example)
    if not (0 < crop_height <= height and 0 < crop_width <= width):
        raise ValueError(f"a crop of {tuple(step.size)} does not fit in {(height, width)}")
    loose = (height > crop_height, width > crop_width)
    draws = loose if is_v2(step) else (any(loose), any(loose))
    ops.append(IndexMap.window(ROWS, height, crop_height, draws=draws[ROWS]))
    ops.append(IndexMap.window(COLUMNS, width, crop_width, draws=draws[COLUMNS]))
    return ops, _functional(step).crop(example, 0, 0, crop_height, crop_width)


def _v1_paddings(step: Any, height: int, width: int) -> list[Any]:
    """v1 pads up to three times, and each reflects what the one before it made."""
    paddings = [] if step.padding is None else [step.padding]
    if step.pad_if_needed:
        sides = np.resize(step.padding or 0, 4).tolist()
        wider = step.size[1] - (width + sides[0] + sides[2])
        higher = step.size[0] - (height + sides[1] + sides[3])
        paddings += [padding for padding in ([wider, 0], [0, higher]) if max(padding) > 0]
    return paddings


def _v2_paddings(step: Any, height: int, width: int) -> list[Any]:
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    wider = max(0, step.size[1] - (width + left + right)) if step.pad_if_needed else 0
    higher = max(0, step.size[0] - (height + top + bottom)) if step.pad_if_needed else 0
    padding = [left + wider, top + higher, right + wider, bottom + higher]
    return [padding] if any(padding) else []


def _flip(axis: int, step: Any, example: Any) -> tuple[list[Op], Any]:
    odds = min(max(0.0, float(np.float32(step.p))), 1.0)  # torch compares in float32
    return [IndexMap.mirror(axis, image_size(step, example)[axis], odds)], example


def _convert(step: Any, example: Any) -> tuple[list[Op], Any]:
    """A step that changes the type of an image, or maps each value, and moves no pixel."""
    form = ValueSpec.of_image(example)
    before = planes_of(example)
    result = step(example)
    if planes_of(result).shape != form.shape:
        raise Unrecognised("it changes the number of channels")
    if isinstance(result, Tensor) and result.ndim != 3:
        raise Unrecognised("its input is not an image that we handle")
    if type(step).__name__ in _ONLY_RETYPE and planes_of(result).dtype == before.dtype:
        return [], result
    if image_kind(result) is ValueKind.PIL_IMAGE and form.kind is not ValueKind.PIL_IMAGE:
        if not before.is_floating_point():
            raise Unrecognised(f"its input is of type {before.dtype}")
        return [ConvertOp(_to_bytes)], result

    def convert(planes: Tensor) -> Tensor:
        # Older releases of torch give a read-only view, and then warn of it.
        converted = step(form.value(np.require(as_array(planes), requirements="W")))
        return converted.as_subclass(Tensor) if planes.ndim > 3 else planes_of(converted)

    return [ConvertOp(convert)], result


def _to_bytes(planes: Tensor) -> Tensor:
    return torch.from_numpy((planes.numpy() * 255).astype(np.uint8))


def _normalize(step: Any, example: Any) -> tuple[list[Op], Any]:
    if any(np.shape(values)[1:] not in ((), (1, 1)) for values in (step.mean, step.std)):
        raise Unrecognised("it has a mean or std for each pixel")
    return _convert(step, example)


_ONLY_RETYPE = (
    "MaybePILToTensor",
    "PILToTensor",
    "ToPILImage",
    "ToImage",
    "ToPureTensor",
    "Identity",
)
_RULES: dict[str, Rule] = {
    **{
        f"{module}.{name}": rule
        for module in (V1, f"{V2}._geometry")
        for name, rule in dict[str, Rule](
            Pad=_pad,
            CenterCrop=_center_crop,
            RandomCrop=_random_crop,
            RandomHorizontalFlip=functools.partial(_flip, COLUMNS),
            RandomVerticalFlip=functools.partial(_flip, ROWS),
        ).items()
    },
    **{
        f"{module}.{name}": _convert
        for module, names in {
            V1: ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype"),
            "timm.data.transforms": ("MaybeToTensor", "MaybePILToTensor"),
            f"{V2}._deprecated": ("ToTensor",),
            f"{V2}._type_conversion": ("PILToTensor", "ToPILImage", "ToImage", "ToPureTensor"),
            f"{V2}._misc": ("ToDtype", "ConvertImageDtype", "Identity"),
        }.items()
        for name in names
    },
    f"{V1}.Normalize": _normalize,
    f"{V2}._misc.Normalize": _normalize,
}
