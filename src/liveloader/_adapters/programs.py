"""The program for some steps. Lowering takes milliseconds, so each epoch asks here first."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._fusion import Program
from .forms import Form, Kind
from .transforms import lower

_REMEMBERED = 64


class Fused(NamedTuple):
    program: Program | None
    result: Form
    taken: int
    """How many of the steps the program stands for."""
    obstacle: str | None


_remembered: dict[object, Fused] = {}


def fused_program(steps: Sequence[Any], form: Form) -> Fused:
    """For stock `steps`, on stored images of this form."""
    try:
        # A pickle holds every parameter, where a repr leaves some out. It is only ever compared.
        key = (pickle.dumps(steps), form, torch.get_default_dtype(), _subclass_returned(steps))
        fused = _remembered.get(key)
        own_steps = steps if fused else copy.deepcopy(steps)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return _fuse(steps, form)
    if fused is None:
        if len(_remembered) >= _REMEMBERED:
            _remembered.clear()
        fused = _remembered[key] = _fuse(own_steps, form)
    return fused


def _subclass_returned(steps: Sequence[Any]) -> bool:
    """torchvision's `set_return_type`, which can decide the type that a step hands on."""
    return bool(steps) and not Form(Kind.TV_IMAGE, (), np.dtype("u1"), torch.uint8).stacks()


def _fuse(steps: Sequence[Any], form: Form) -> Fused:
    ops, taken, example, obstacle = lower(steps, form.value(np.zeros(form.shape, form.array_type)))
    if not taken:
        return Fused(None, form, 0, obstacle)
    assert form.dtype is not None
    planes = form.shape if len(form.shape) == 3 else (1, *form.shape)
    return Fused(Program(ops, planes, form.dtype), Form.of_image(example), taken, obstacle)
