"""The specs of torchvision's colour adjustments and blur."""

from __future__ import annotations

from typing import Any

from ...._kernels import codes
from ...._tree.identify import Unrecognised
from ...per_sample import rules
from ...ragged.colour import JITTERS, Adjust, Blur, Grey, Jitter
from ...ragged.ops import OpSequence, RaggedOp, maybe
from ...spec import TransformSpec
from ...value_specs import planes_of
from ..parameters import library_of, pair


def _jitter(step: Any, example: Any) -> RaggedOp:
    ranges = {code: pair(r) for name, code in JITTERS.items() if (r := getattr(step, name))}
    op = Jitter(tuple(ranges), tuple(ranges.values()), library_of(example))
    return op if ranges else OpSequence()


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
    "torchvision.ColorJitter": TransformSpec(ragged=_jitter, exact=rules.jitter),
    "torchvision.Grayscale": TransformSpec(ragged=_grey, deterministic=True),
    "torchvision.RGB": TransformSpec(deterministic=True),
    "torchvision.RandomGrayscale": _adjustment_spec(codes.SATURATION)._replace(
        exact=rules.random_grey
    ),
    "torchvision.RandomInvert": _adjustment_spec(codes.INVERT),
    "torchvision.RandomPosterize": _adjustment_spec(codes.POSTERIZE, "bits", 8),
    "torchvision.RandomSolarize": _adjustment_spec(codes.SOLARIZE, "threshold", 255),
    "torchvision.RandomAdjustSharpness": _adjustment_spec(codes.SHARPNESS, "sharpness_factor"),
    "torchvision.RandomAutocontrast": _adjustment_spec(codes.AUTOCONTRAST),
    "torchvision.RandomEqualize": _adjustment_spec(codes.EQUALIZE),
    "torchvision.GaussianBlur": TransformSpec(ragged=_blur),
}
