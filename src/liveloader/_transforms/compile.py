"""Compiling steps to a fused program. That takes milliseconds, so programs are memoised."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._tree.identify import Unrecognised
from .._util.rng import preserve_rng
from .dense.device_steps import DeviceSteps
from .dense.ops import Op
from .dense.program import Program
from .identify import flatten
from .pipeline import Pipeline
from .ragged.ops import OpSequence, RaggedOp, Size
from .table import lower_ragged, spec_of, why_no_kernel
from .value_specs import ValueKind, ValueSpec, planes_of

_MAX_PROGRAMS = 64
_ANY_SIZE = (520, 600)


class SplitProgram(NamedTuple):
    """A program in two parts: one that writes 8-bit images, and the steps that a device does."""

    on_host: Program | Pipeline
    on_device: DeviceSteps


class Fused(NamedTuple):
    program: Program | Pipeline | None
    result: ValueSpec
    taken: int
    """The number of steps that the program replaces."""
    obstacle: str | None
    split: SplitProgram | None = None


_programs: dict[object, Fused] = {}


def fused_program(steps: Sequence[Any], spec: ValueSpec, *, encoded: bool = False) -> Fused:
    """Fuse as many of `steps` as can be. For `encoded` images of no one size, the shape is 0s."""
    try:
        # A pickle holds every parameter, where a repr leaves some out. It is only ever compared.
        pickled = pickle.dumps([_parameters(step) for step in steps])
        key = pickled, spec, encoded, torch.get_default_dtype(), _subclass_returned(steps)
        fused = _programs.get(key)
        own_steps = steps if fused else copy.deepcopy(steps)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return _fuse(steps, spec, encoded)
    if fused is None:
        if len(_programs) >= _MAX_PROGRAMS:
            _programs.clear()
        fused = _programs[key] = _fuse(own_steps, spec, encoded)
    return fused


def _subclass_returned(steps: Sequence[Any]) -> bool:
    """Return the effect of torchvision's `set_return_type`, which can decide a step's output."""
    tv_image = ValueSpec(ValueKind.TV_IMAGE, (), np.dtype("u1"), torch.uint8)
    return bool(steps) and not tv_image.stacks()


def _parameters(step: Any) -> Any:
    """Return a step together with the current translations of the steps that it holds."""
    inner = getattr(step, "transforms", ())
    return step, [_parameters(own) for each in inner for own in flatten(each, translated=True)]


def _fuse(steps: Sequence[Any], spec: ValueSpec, encoded: bool) -> Fused:
    size: Size = (spec.shape[-2], spec.shape[-1]) if all(spec.shape) else None
    shape = spec.shape if size else (spec.shape[0], *_ANY_SIZE)
    example = spec.value(np.zeros(shape, spec.array_type))
    head, example, obstacle = _head(steps, example, size)
    if head is None:
        return Fused(None, spec, 0, obstacle)
    ops, taken, result, stopped = lower_dense(steps[len(head) :], example)
    left = steps[len(head) + taken :]
    if left and not (spec_of(left[0]).dense or spec_of(left[0]).erase):
        stopped = obstacle
    if not (taken or head or encoded):
        return Fused(None, spec, 0, stopped)
    between = ValueSpec.of_image(example)
    assert between.dtype is not None
    # An empty op, as of a ColorJitter with no ranges, does not end the deterministic prefix.
    same = [op == OpSequence() or spec_of(steps[n]).deterministic for n, op in enumerate(head)]
    fixed = [*same, False].index(False)

    def after_head(ending: Program) -> Program | Pipeline:
        if not (head or encoded):
            return ending
        return Pipeline(head[:fixed], head[fixed:], between.shape, ending, decodes=encoded)

    ending = Program(ops, between.shape, between.dtype)
    parts = ending.split()
    split = None if parts is None else SplitProgram(after_head(parts[0]), parts[1])
    output = ValueSpec.of_image(result) if taken else between
    return Fused(after_head(ending), output, len(head) + taken, stopped, split)


def _head(
    steps: Sequence[Any], example: Any, size: Size
) -> tuple[list[RaggedOp] | None, Any, str | None]:
    """Return the fewest ragged ops after which images have one size and only dense steps remain.

    With them come an example of their output and why no more fit. None means sizes never agree.
    """
    lowered: list[RaggedOp] = []
    ends, needed, obstacle = {0: example} if size else {}, 0, None
    if size and all(spec_of(step).dense for step in steps):
        return [], example, None
    for step in steps:
        try:
            with preserve_rng():
                own, example = lower_ragged(step, example)
        except Exception as error:
            obstacle = _as_obstacle(error)
            break
        lowered.append(own)
        needed = needed if spec_of(step).dense else len(lowered)
        if size := own.size_after(size):
            ends[len(lowered)] = example
    if not ends:
        return None, None, "its images differ in size"
    end = min((count for count in ends if count >= needed), default=max(ends))
    return lowered[:end], ends[end], obstacle if end >= needed else "its results differ in size"


def lower_dense(steps: Sequence[Any], like: Any) -> tuple[list[Op], int, Any, str | None]:
    """Lower as many of `steps` as have dense rules, for images of the type and shape of `like`.

    Returns the ops, the number of steps taken, an example of the output, and why no more were.
    """
    ops: list[Op] = []
    example = None
    for taken, step in enumerate(steps):
        spec = spec_of(step)
        try:
            if (rule := spec.dense or spec.erase) is None:
                raise Unrecognised(why_no_kernel(step) or "there is no kernel for it")
            step_ops, result = rule(step, _noise(like) if example is None else example)
            if not planes_of(result).numel():
                raise Unrecognised("its output is empty")
        except Exception as error:
            return ops, taken, example, _as_obstacle(error)
        ops += step_ops
        example = result
    return ops, len(steps), example, None


def _as_obstacle(error: Exception) -> str:
    # Run as written, a step raises its own error again where torch's loader would.
    return str(error) if isinstance(error, Unrecognised) else f"it rejects its input: {error}"


def _noise(like: Any) -> Any:
    spec = ValueSpec.of_image(like)
    if spec.dtype is None or spec.dtype.is_complex or spec.dtype == torch.bool:
        raise Unrecognised(f"its input is of type {spec.dtype}")
    noise = np.random.default_rng(0).integers(1, 128, spec.shape, dtype=np.uint8)
    if isinstance(like, Tensor):  # keep the memory layout, which steps pass on
        noisy = torch.empty_like(like).copy_(torch.from_numpy(noise).view(like.shape))
        return noisy.as_subclass(type(like))
    example = spec.value(noise)
    if spec.kind is ValueKind.PIL_IMAGE:
        example.info["marker"] = True  # shows whether the steps hand an image's metadata on
    return example
