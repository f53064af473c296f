"""The program for some steps. Lowering takes milliseconds, so each epoch asks here first."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._tree.identify import Unrecognised
from .._util.rng import preserve_rng
from .containers import flatten
from .dense.program import Program
from .frontends.dense_rules import lower, paints, why_unknown
from .frontends.ragged_rules import lower_pixels
from .pipeline import Pipeline
from .ragged.ops import Size, Step
from .value_specs import ValueKind, ValueSpec

_REMEMBERED = 64
_ANY_SIZE = (520, 600)


class Fused(NamedTuple):
    program: Program | Pipeline | None
    result: ValueSpec
    taken: int
    """How many of the steps the program stands for."""
    obstacle: str | None


_remembered: dict[object, Fused] = {}


def fused_program(steps: Sequence[Any], form: ValueSpec, *, encoded: bool = False) -> Fused:
    """For stock `steps`, on images of this form. `encoded` of no one size have a shape of zeros."""
    try:
        # A pickle holds every parameter, where a repr leaves some out. It is only ever compared.
        held = pickle.dumps([_parameters(step) for step in steps])
        key = held, form, encoded, torch.get_default_dtype(), _subclass_returned(steps)
        fused = _remembered.get(key)
        own_steps = steps if fused else copy.deepcopy(steps)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return _fuse(steps, form, encoded)
    if fused is None:
        if len(_remembered) >= _REMEMBERED:
            _remembered.clear()
        fused = _remembered[key] = _fuse(own_steps, form, encoded)
    return fused


def _subclass_returned(steps: Sequence[Any]) -> bool:
    """torchvision's `set_return_type`, which can decide the type that a step hands on."""
    return (
        bool(steps) and not ValueSpec(ValueKind.TV_IMAGE, (), np.dtype("u1"), torch.uint8).stacks()
    )


def _parameters(step: Any) -> Any:
    """With what a gate's registered steps are now translated to."""
    inner = getattr(step, "transforms", ())
    return step, [_parameters(own) for each in inner for own in flatten(each, translated=True)]


def _fuse(steps: Sequence[Any], form: ValueSpec, encoded: bool) -> Fused:
    size: Size = (form.shape[-2], form.shape[-1]) if all(form.shape) else None
    shape = form.shape if size else (form.shape[0], *_ANY_SIZE)
    example = form.value(np.zeros(shape, form.array_type))
    head, example, obstacle = _head(steps, example, size)
    if head is None:
        return Fused(None, form, 0, obstacle)
    ops, taken, result, stopped = lower(steps[len(head) :], example)
    left = steps[len(head) + taken :]
    stopped = obstacle if left and why_unknown(left[0]) and not paints(left[0]) else stopped
    if not (taken or head or encoded):
        return Fused(None, form, 0, stopped)
    between = ValueSpec.of_image(example)
    assert between.dtype is not None
    program = Program(ops, between.shape, between.dtype)
    whole = Pipeline(head, between.shape, program) if head or encoded else program
    return Fused(
        whole, ValueSpec.of_image(result) if taken else between, len(head) + taken, stopped
    )


def _head(
    steps: Sequence[Any], example: Any, size: Size
) -> tuple[list[Step] | None, Any, str | None]:
    """The fewest steps after which only index maps and tables are left and images have one size.

    Also an example of their output, and what stopped further ones. None if sizes never agree.
    """
    lowered: list[Step] = []
    ends, needed, obstacle = {0: example} if size else {}, 0, None
    if size and not any(map(why_unknown, steps)):
        return [], example, None
    for step in steps:
        try:
            with preserve_rng():
                own, example = lower_pixels(step, example)
        except Unrecognised as reason:
            obstacle = str(reason)
            break
        except Exception as error:  # run as written, the step raises it where torch's loader would
            obstacle = f"it rejects its input: {error}"
            break
        lowered.append(own)
        needed = len(lowered) if why_unknown(step) else needed
        if size := own.size_after(size):
            ends[len(lowered)] = example
    if not ends:
        return None, None, "its images differ in size"
    end = min((count for count in ends if count >= needed), default=max(ends))
    return lowered[:end], ends[end], obstacle if end >= needed else "its results differ in size"
