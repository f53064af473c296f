"""The specs of torchvision's colour adjustments and blur."""

from __future__ import annotations

import functools
from typing import Any

from ...._kernels import codes
from ...._tree.identify import Unrecognised
from ...identify import is_v2
from ...per_sample.exact import apply_to_pillow, on_pillow_rgb
from ...ragged.colour import JITTERS, Adjust, Blur, Grey, Jitter
from ...ragged.ops import OpSequence, RaggedOp, maybe
from ...spec import TransformSpec
from ...value_specs import planes_of
from ..parameters import library_of, pair


def _jitter(step: Any, example: Any) -> RaggedOp:
    ranges = {code: pair(r) for name, code in JITTERS.items() if (r := getattr(step, name))}
    op = Jitter(tuple(ranges), tuple(ranges.values()), library_of(example))
    return op if ranges else OpSequence()


def _exact_jitter(step: Any, image: Any) -> Any:
    ranges = [getattr(step, name) for name in JITTERS]
    params = step.make_params([image]).values() if is_v2(step) else step.get_params(*ranges)
    (order, *factors), names = params, list(JITTERS)
    drawn = {names[n]: factors[n] for n in order.tolist() if factors[n] is not None}
    if not drawn:
        return image
    op = Adjust(tuple(JITTERS[name] for name in drawn), tuple(drawn.values()), codes.PILLOW)
    result = apply_to_pillow(op, image)
    if not all(map(_passes_info_on, drawn)):
        result.info = {}
    return result


@functools.cache
def _passes_info_on(adjustment: str) -> bool:
    """Return whether an adjustment of torchvision's gives its result the image's metadata."""
    from PIL import Image
    from torchvision.transforms import functional

    image = Image.new("RGB", (1, 1))
    image.info["marker"] = True
    return bool(getattr(functional, f"adjust_{adjustment}")(image, 0.25).info)


def _grey(step: Any, example: Any) -> RaggedOp:
    return Grey(len(planes_of(step(example))), library_of(example))


def _adjustment_spec(
    code: int, amount: str | None = None, most: int | None = None
) -> TransformSpec:
    """Return the spec of one adjustment with probability `p`, by the attribute named `amount`."""

    def ragged(step: Any, example: Any) -> RaggedOp:
        value = 0.0 if amount is None else float(getattr(step, amount))
        if most is not None and not 0 <= value <= most:
            raise Unrecognised(f"its {amount} is out of range")
        return maybe(Adjust((code,), (value,), library_of(example)), step.p)

    return TransformSpec(ragged=ragged)


def _blur(step: Any, example: Any) -> RaggedOp:
    across, down = step.kernel_size
    return Blur((across // 2, down // 2), pair(step.sigma))


SPECS = {
    "torchvision.ColorJitter": TransformSpec(ragged=_jitter, exact=on_pillow_rgb(_exact_jitter)),
    "torchvision.Grayscale": TransformSpec(ragged=_grey, deterministic=True),
    "torchvision.RGB": TransformSpec(deterministic=True),
    "torchvision.RandomGrayscale": _adjustment_spec(codes.SATURATION),
    "torchvision.RandomInvert": _adjustment_spec(codes.INVERT),
    "torchvision.RandomPosterize": _adjustment_spec(codes.POSTERIZE, "bits", 8),
    "torchvision.RandomSolarize": _adjustment_spec(codes.SOLARIZE, "threshold", 255),
    "torchvision.RandomAdjustSharpness": _adjustment_spec(codes.SHARPNESS, "sharpness_factor"),
    "torchvision.RandomAutocontrast": _adjustment_spec(codes.AUTOCONTRAST),
    "torchvision.RandomEqualize": _adjustment_spec(codes.EQUALIZE),
    "torchvision.GaussianBlur": TransformSpec(ragged=_blur),
}
