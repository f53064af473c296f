"""Quicker equivalents of single steps on Pillow's images, for the per-sample tier.

They have the stock step draw the parameters, and take only what the kernels compute bit for bit.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._kernels import codes
from ..._tree.identify import Unrecognised
from ..frontends.parameters import filter_of
from ..frontends.ragged_rules import JITTERS
from ..identify import V1, V2, is_v2, library_name
from ..ragged.batch import RaggedImageBatch, ScratchMemory
from ..ragged.colour import Adjust
from ..ragged.counter_rng import CounterRNG
from ..ragged.geometry import Resize
from ..ragged.jpeg import with_slack
from ..ragged.ops import Step
from ..value_specs import ValueKind, image_kind

Apply = Callable[[Any], Any]
_WORTH_RESIZING = 128 * 128
"""Pillow resizes a smaller result sooner than it hands over the pixels and takes them back."""
_TALL = 100
"""Pillow 12 resizes an image that is this many times as high as wide in another order."""
_GATES = (f"{V1}.RandomApply", f"{V2}._container.RandomApply")
_space = ScratchMemory()
_PILLOWS_FILTERS = {codes.BILINEAR: 2, codes.BICUBIC: 3}


def exact_step(step: Any) -> Apply | None:
    """It takes any input, and leaves to the step what it cannot do."""
    try:
        name = library_name(step)
        if name in _GATES:
            return _gate(step)
        if name not in _RULES or (hasattr(step, "interpolation") and not _is_large(step)):
            return None
    except Unrecognised:
        return None

    def apply(image: Any) -> Any:
        is_ours = (
            image_kind(image) is ValueKind.PIL_IMAGE
            and image.mode == "RGB"
            and agrees_with_pillow()
        )
        return _RULES[name](step, image) if is_ours else step(image)

    return apply


def _is_large(step: Any) -> bool:
    sides = np.resize(step.size or 0, 2)
    return (
        filter_of(step.interpolation) in (codes.BILINEAR, codes.BICUBIC)
        and sides.prod() >= _WORTH_RESIZING
    )


def _gate(step: Any) -> Apply | None:
    inner = [exact_step(each) for each in step.transforms]
    if not any(inner):
        return None
    gate = copy.copy(step)
    vars(gate)["transforms"] = [
        own or each for own, each in zip(inner, step.transforms, strict=True)
    ]
    return gate  # type: ignore[no-any-return]


def _run(step: Step, image: Any) -> Any:
    from PIL import Image

    _space.reset()
    images = RaggedImageBatch.of_pictures(
        [with_slack(image.tobytes(), (image.height, image.width, 3))], _space
    )
    step.apply(images, images.rows, CounterRNG(images.rows))
    (pixels,) = images.arrays(images.rows)
    result = Image.frombytes("RGB", pixels.shape[1::-1], pixels.data)
    result.info = image.info.copy()
    return result


def _resized(image: Any, step: Any) -> Any:
    sides = (step.size,) if isinstance(step.size, int) else tuple(step.size)
    return _run(Resize(sides, None, filter_of(step.interpolation), codes.PILLOW), image)


def _is_usual(image: Any) -> bool:
    return bool(0 < image.height <= _TALL * image.width and image.width <= _TALL * image.height)


def _resize(step: Any, image: Any) -> Any:
    is_ours = step.max_size is None and step.antialias is not False and _is_usual(image)
    return _resized(image, step) if is_ours else step(image)


def _resized_crop(step: Any, image: Any) -> Any:
    if step.antialias is False:
        return step(image)
    if is_v2(step):
        drawn = step.make_params([image])
        top, left, height, width = (int(drawn[key]) for key in ("top", "left", "height", "width"))
    else:
        top, left, height, width = step.get_params(image, step.scale, step.ratio)
    crop = image.crop((left, top, left + width, top + height))
    if _is_usual(crop):
        return _resized(crop, step)
    return crop.resize(tuple(step.size[::-1]), _PILLOWS_FILTERS[filter_of(step.interpolation)])


def _jitter(step: Any, image: Any) -> Any:
    ranges = [getattr(step, name) for name in JITTERS]
    order, *factors = (
        step.make_params([image]).values() if is_v2(step) else step.get_params(*ranges)
    )
    kinds, order = list(JITTERS.values()), [n for n in order.tolist() if factors[n] is not None]
    if not order:
        return image
    result = _run(
        Adjust(tuple(kinds[n] for n in order), tuple(factors[n] for n in order), codes.PILLOW),
        image,
    )
    if not all(_keeps_info(list(JITTERS)[n]) for n in order):
        result.info = {}
    return result


@functools.cache
def _keeps_info(adjustment: str) -> bool:
    """Whether torchvision hands an image's metadata on through it."""
    from PIL import Image
    from torchvision.transforms import functional

    image = Image.new("RGB", (1, 1))
    image.info["kept"] = True
    return bool(getattr(functional, f"adjust_{adjustment}")(image, 0.25).info)


@functools.cache
def agrees_with_pillow() -> bool:
    """Other builds of it, with SIMD or fused multiply-adds, round differently. This loads Numba."""
    from PIL import Image
    from torchvision.transforms import functional

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 67, 3), np.uint8))
    pairs = [
        (Resize(size, None, kind, codes.PILLOW), image.resize(size[::-1], _PILLOWS_FILTERS[kind]))
        for size, kind in (((40, 90), codes.BILINEAR), ((70, 30), codes.BICUBIC))
    ]
    adjusted: list[tuple[Step, Any]] = [
        (
            Adjust((code,), (value,), codes.PILLOW),
            getattr(functional, f"adjust_{name}")(image, value),
        )
        for name, code in JITTERS.items()
        for value in ((-0.21, 0.37) if name == "hue" else (0.7, 1.3))
    ]
    return all(
        _run(step, image).tobytes() == wanted.tobytes() for step, wanted in [*pairs, *adjusted]
    )


_RULES: dict[str, Callable[[Any, Any], Any]] = {
    f"{module}.{name}": rule
    for name, own, rule in (
        ("Resize", "_geometry", _resize),
        ("RandomResizedCrop", "_geometry", _resized_crop),
        ("ColorJitter", "_color", _jitter),
    )
    for module in (V1, f"{V2}.{own}")
}
