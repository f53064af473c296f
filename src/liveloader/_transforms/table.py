"""The table of known transforms, and the questions that it answers.

Each front end lists its own specs. Those of transforms that hold others are here, because they
look their members up in the table.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._tree.identify import Unrecognised
from .frontends import timm
from .frontends.parameters import image_size
from .frontends.torchvision import auto_augment, colour, geometry, tensors
from .identify import flatten, library_name
from .ragged.ops import Choice, OpSequence, RaggedOp, maybe
from .spec import TransformSpec
from .value_specs import image_kind, planes_of

_UNKNOWN = TransformSpec()


def spec_of(step: Any) -> TransformSpec:
    """Return a step's spec, which is empty if its class is unknown or the step was altered."""
    try:
        return SPECS.get(library_name(step), _UNKNOWN)
    except Unrecognised:
        return _UNKNOWN


def is_deterministic(step: Any) -> bool:
    """Return whether a step is a library's that is never random, or is registered as such steps."""
    return all(spec_of(own).deterministic for own in flatten(step, translated=True))


def is_conversion(step: Any) -> bool:
    return spec_of(step).converts


def why_no_kernel(step: Any) -> str | None:
    """Return why no executor can fuse a step whatever its input, or None if one may."""
    try:
        spec = SPECS.get(library_name(step), _UNKNOWN)
    except Unrecognised as reason:
        return str(reason)
    return None if spec.dense or spec.erase or spec.ragged else "there is no kernel for it"


def lower_ragged(step: Any, example: Any) -> tuple[RaggedOp, Any]:
    """Return a step's op on 8-bit images of any size, and an example of its output."""
    spec, before = SPECS.get(library_name(step), _UNKNOWN), planes_of(example)
    if before.dtype != torch.uint8 or len(before) not in (1, 3):
        raise Unrecognised("its input is not an 8-bit grey or RGB image")
    if spec.converts:
        after = planes_of(result := step(example))
        if after.dtype != torch.uint8 or not torch.equal(after, before):
            name = type(step).__name__
            raise Unrecognised(f"it follows {name}, and its kernel needs 8-bit images")
        return OpSequence(), result
    if spec.ragged is None:
        raise Unrecognised("there is no kernel for it here")
    image_size(step, example)
    # The library itself runs the step on the example, so types and rejections are its own.
    return spec.ragged(step, example), step(example)


def _branch(steps: Sequence[Any], example: Any) -> RaggedOp:
    """Lower steps that only some images take, and which must therefore leave the type as it is."""
    ops, result = [], example
    for step in (each for part in steps for each in flatten(part, translated=True)):
        try:
            op, result = lower_ragged(step, result)
        except Unrecognised as reason:
            raise Unrecognised(f"it holds a {type(step).__name__}: {reason}") from None
        ops.append(op)
    before, after = ((image_kind(image), len(planes_of(image))) for image in (example, result))
    if before != after:
        raise Unrecognised("its steps change the type of the image")
    return OpSequence(tuple(ops))


def _random_apply(step: Any, example: Any) -> RaggedOp:
    return maybe(_branch(step.transforms, example), step.p)


def _random_choice(step: Any, example: Any) -> RaggedOp:
    options = tuple(_branch([each], example) for each in step.transforms)
    return Choice(options, tuple(step.p or [1] * len(options)))


SPECS: dict[str, TransformSpec] = {
    **geometry.SPECS,
    **colour.SPECS,
    **tensors.SPECS,
    **auto_augment.SPECS,
    **timm.SPECS,
    "torchvision.RandomApply": TransformSpec(ragged=_random_apply),
    "torchvision.RandomChoice": TransformSpec(ragged=_random_choice),
}
