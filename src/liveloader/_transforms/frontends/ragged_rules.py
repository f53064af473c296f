"""Lowering the steps that work on 8-bit images of any size.

As in `transforms.py`, torchvision itself runs each step on an example, so that its types and its
rejections are its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._kernels import codes
from ..._tree.identify import Unrecognised
from ..containers import flatten
from ..identify import V1, V2, is_v2, library_name
from ..ragged.colour import Adjust, Blur, Grey, Jitter
from ..ragged.geometry import Crop, Flip, Pad, Resize, ResizedCrop
from ..ragged.ops import Choice, Step, Steps, maybe
from ..ragged.warps import Affine, Perspective
from ..value_specs import image_kind, planes_of
from . import auto_augment, timm
from .dense_rules import converts, paints, why_unknown
from .parameters import fill_of, filter_of, image_size, library_of, pair, sampling_of

Rule = Callable[[Any, Any], Step]
"""`rule(step, example)`"""
_PADDINGS = {
    "constant": codes.CONSTANT,
    "edge": codes.EDGE,
    "reflect": codes.REFLECT,
    "symmetric": codes.SYMMETRIC,
}


def why_unfused(step: Any) -> str | None:
    """Why a step cannot be fused whatever its input, or None."""
    reason = why_unknown(step)
    try:
        return None if library_name(step) in _RULES or paints(step) else reason
    except Unrecognised:
        return reason


def lower_pixels(step: Any, example: Any) -> tuple[Step, Any]:
    """Also an example of its output."""
    name, before = library_name(step), planes_of(example)
    if before.dtype != torch.uint8 or len(before) not in (1, 3):
        raise Unrecognised("its input is not an 8-bit grey or RGB image")
    if converts(step):
        result = step(example)
        if planes_of(result).dtype != torch.uint8 or not torch.equal(planes_of(result), before):
            raise Unrecognised(
                f"it follows {type(step).__name__}, and its kernel needs 8-bit images"
            )
        return Steps(), result
    if name not in _RULES:
        raise Unrecognised("there is no kernel for it here")
    image_size(step, example)
    return _RULES[name](step, example), step(example)


def _inner(steps: Sequence[Any], example: Any) -> Step:
    """Steps that only some images take, and which therefore must leave the type as it is."""
    lowered, result = [], example
    for step in (each for part in steps for each in flatten(part, translated=True)):
        try:
            own, result = lower_pixels(step, result)
        except Unrecognised as reason:
            raise Unrecognised(f"it holds a {type(step).__name__}: {reason}") from None
        lowered.append(own)
    if (image_kind(result), len(planes_of(result))) != (
        image_kind(example),
        len(planes_of(example)),
    ):
        raise Unrecognised("its steps change the type of the image")
    return Steps(tuple(lowered))


def _apply(step: Any, example: Any) -> Step:
    return maybe(_inner(step.transforms, example), step.p)


def _choice(step: Any, example: Any) -> Step:
    options = tuple(_inner([each], example) for each in step.transforms)
    return Choice(options, tuple(step.p or [1] * len(options)))


def _padding(step: Any, example: Any, sides: Any, at_least: Any = (0, 0)) -> Step:
    sides = [sides] if isinstance(sides, int) else list(sides)
    if min(sides) < 0:
        raise Unrecognised("its padding is negative")
    fill = fill_of(step, example) or (0, 0, 0)
    return Pad(tuple(sides * (4 // len(sides))), _PADDINGS[step.padding_mode], fill, at_least)


def _random_crop(step: Any, example: Any) -> Step:
    crop, least = (
        Crop(tuple(step.size), anywhere=True),
        tuple(step.size) if step.pad_if_needed else (0, 0),
    )
    if is_v2(step):
        left, right, top, bottom = step.padding or (0, 0, 0, 0)
        return Steps((_padding(step, example, (left, top, right, bottom), least), crop))
    return Steps(
        (_padding(step, example, step.padding or 0), _padding(step, example, 0, least), crop)
    )


def _resampling(step: Any, example: Any) -> tuple[int, int]:
    kind, library = filter_of(step.interpolation), library_of(example)
    if library == codes.TORCH and kind in (codes.BILINEAR, codes.BICUBIC) and not step.antialias:
        raise Unrecognised("it is not antialiased")
    if library == codes.TORCH and kind == codes.BICUBIC and not is_v2(step):
        raise Unrecognised("it resamples a tensor in floats, which overshoot")
    return kind, library


def _resize(step: Any, example: Any) -> Step:
    size = [step.size] if isinstance(step.size, int) else step.size or ()
    return Resize(tuple(map(int, size)), step.max_size, *_resampling(step, example))


def _resized_crop(step: Any, example: Any) -> Step:
    kind, library = _resampling(step, example)
    return ResizedCrop(tuple(step.size), pair(step.scale), pair(step.ratio), (kind,), library)


def _centre(step: Any) -> tuple[float, float] | None:
    return None if step.center is None else pair(step.center)


def _rotation(step: Any, example: Any) -> Step:
    if step.expand:
        raise Unrecognised("it expands the image")
    low, high = pair(step.degrees)
    return Affine(sampling_of(step, example), (-high, -low), _centre(step))


def _affine(step: Any, example: Any) -> Step:
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    shift, scale = pair(step.translate or (0, 0)), pair(step.scale or (1, 1))
    amounts = pair(step.degrees), _centre(step), shift, scale, (pair(shear[:2]), pair(shear[2:4]))
    return Affine(sampling_of(step, example), *amounts)


def _perspective(step: Any, example: Any) -> Step:
    return maybe(Perspective(sampling_of(step, example), step.distortion_scale), step.p)


JITTERS = {
    "brightness": codes.BRIGHTNESS,
    "contrast": codes.CONTRAST,
    "saturation": codes.SATURATION,
    "hue": codes.HUE,
}


def _jitter(step: Any, example: Any) -> Step:
    ranges = {code: pair(r) for name, code in JITTERS.items() if (r := getattr(step, name))}
    return Jitter(tuple(ranges), tuple(ranges.values()), library_of(example)) if ranges else Steps()


def _grey(step: Any, example: Any) -> Step:
    return Grey(len(planes_of(step(example))), library_of(example))


def _sometimes(code: int, amount: str | None, step: Any, example: Any) -> Step:
    value = 0.0 if amount is None else float(getattr(step, amount))
    most = {codes.POSTERIZE: 8, codes.SOLARIZE: 255}.get(code)
    if most is not None and not 0 <= value <= most:
        raise Unrecognised(f"its {amount} is out of range")
    return maybe(Adjust((code,), (value,), library_of(example)), step.p)


def _blur(step: Any, example: Any) -> Step:
    across, down = step.kernel_size
    return Blur((across // 2, down // 2), pair(step.sigma))


def _flip(vertically: bool, step: Any, example: Any) -> Step:
    return maybe(Flip(vertically), step.p)


_BY_V2_MODULE: dict[str, dict[str, Rule]] = {
    "_container": {"RandomApply": _apply, "RandomChoice": _choice},
    "_geometry": {
        "Pad": lambda step, example: _padding(step, example, step.padding),
        "CenterCrop": lambda step, example: Crop(tuple(step.size), anywhere=False),
        "RandomCrop": _random_crop,
        "RandomHorizontalFlip": functools.partial(_flip, False),
        "RandomVerticalFlip": functools.partial(_flip, True),
        "Resize": _resize,
        "RandomResizedCrop": _resized_crop,
        "RandomRotation": _rotation,
        "RandomAffine": _affine,
        "RandomPerspective": _perspective,
    },
    "_color": {
        "ColorJitter": _jitter,
        "Grayscale": _grey,
        "RandomGrayscale": functools.partial(_sometimes, codes.SATURATION, None),
        "RandomInvert": functools.partial(_sometimes, codes.INVERT, None),
        "RandomPosterize": functools.partial(_sometimes, codes.POSTERIZE, "bits"),
        "RandomSolarize": functools.partial(_sometimes, codes.SOLARIZE, "threshold"),
        "RandomAdjustSharpness": functools.partial(_sometimes, codes.SHARPNESS, "sharpness_factor"),
        "RandomAutocontrast": functools.partial(_sometimes, codes.AUTOCONTRAST, None),
        "RandomEqualize": functools.partial(_sometimes, codes.EQUALIZE, None),
    },
    "_misc": {"GaussianBlur": _blur},
}
_RULES: dict[str, Rule] = {
    **{
        f"{module}.{name}": rule
        for own, rules in _BY_V2_MODULE.items()
        for module in (V1, f"{V2}.{own}")
        for name, rule in rules.items()
    },
    **auto_augment.RULES,
    **timm.RULES,
}
