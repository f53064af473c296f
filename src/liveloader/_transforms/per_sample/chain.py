"""Running steps on one sample, with a compiled equivalent for each run of known ones.

The equivalent takes its random numbers from torch's generator in the library's order and looks its
values up in torchvision's own results, so it can take over at any sample unnoticed.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.loading import kernels_loaded
from ..._util.arrays import as_array
from ..compile import lower_dense
from ..dense.fused_pass import FusedPass, load_kernels, single_layout
from ..dense.ops import IndexMap
from ..dense.program import Program
from ..table import exact_equivalent, spec_of
from ..value_specs import ValueKind, ValueSpec, image_kind
from .exact import agrees_with_pillow

WORTH_LOADING = 2000
"""The number of samples that a process runs as written before it spends a second on Numba."""
_WORTH_LOWERING = 3
_MAX_SHAPES = 1024
_SMALL_IMAGE = 128 * 128
_samples_seen = itertools.count()


class _CompiledRun(NamedTuple):
    length: int
    apply: Callable[[Any], Any]


class Chain:
    """A callable that does to one value what `steps` do."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self._steps = steps
        known = [spec_of(step).dense is not None for step in steps]
        # A single step gains less than it costs to get its image in and out.
        self._starts_run = [a and b for a, b in itertools.pairwise([*known, False])]
        self._exact = [exact_equivalent(step) for step in steps]
        self._runs: dict[object, _CompiledRun | None] = {}
        self._sightings: Counter[object] = Counter()

    def compilable(self) -> list[bool]:
        """Return for each step whether it is in a run of dense steps or has an exact equivalent."""
        in_runs = [a or b for a, b in itertools.pairwise([False, *self._starts_run])]
        return [a or b is not None for a, b in zip(in_runs, self._exact, strict=True)]

    def load_kernels(self) -> None:
        load_kernels()
        if any(self._exact):
            agrees_with_pillow()

    def __call__(self, value: Any) -> Any:
        at = 0
        while at < len(self._steps):
            run = self._run_for(at, value) if self._starts_run[at] else None
            if run is not None:
                value = run.apply(value)
            elif (exact := self._exact[at]) is not None and _is_worth_loading():
                value = exact(value)
            else:
                value = self._steps[at](value)
            at += 1 if run is None else run.length
        return value

    def _run_for(self, at: int, value: Any) -> _CompiledRun | None:
        kind = image_kind(value)
        if kind is None:
            return None
        key: tuple[Any, ...]
        if kind is ValueKind.PIL_IMAGE:
            key = (at, type(value), value.mode, value.size)
        elif kind is ValueKind.NUMPY_IMAGE:
            key = (at, value.shape, value.strides)
        elif value.dtype == torch.uint8:
            key = (at, kind, value.shape, value.stride())
        else:
            return None
        if key in self._runs:
            return self._runs[key]

        if not _is_worth_loading():
            return None
        # Decoded images come in many sizes, and most sizes never come again.
        if len(self._sightings) >= _MAX_SHAPES:
            self._sightings.clear()
        self._sightings[key] += 1
        if self._sightings[key] >= _WORTH_LOWERING and len(self._runs) < _MAX_SHAPES:
            self._runs[key] = _compile(self._steps[at:], value)
        return self._runs.get(key)


def _is_worth_loading() -> bool:
    return kernels_loaded() or next(_samples_seen) >= WORTH_LOADING


def _compile(steps: Sequence[Any], like: Any) -> _CompiledRun | None:
    steps = list(itertools.takewhile(lambda step: spec_of(step).dense, steps))
    given = ValueSpec.of_image(like)
    ops, taken, example, _ = lower_dense(steps, like)
    if taken < 2:
        return None
    stages = Program(ops, given.shape, torch.uint8, exact=True).stages
    if len(stages) > 1:
        return _compile(steps[: taken - 1], like)
    fused_pass, result = stages[0], ValueSpec.of_image(example)
    assert isinstance(fused_pass, FusedPass)

    # Pillow crops and flips a large image sooner than it hands over all of its pixels.
    area, left = given.shape[1] * given.shape[2], result.shape[1] * result.shape[2]
    large = given.kind is ValueKind.PIL_IMAGE and area > _SMALL_IMAGE
    pillow_is_quicker = large and (result.kind is ValueKind.PIL_IMAGE or area > 2 * left)
    if pillow_is_quicker or result.kind is ValueKind.NUMPY_IMAGE:
        return None

    read, draws = _reader(given), [_choice_drawer(move) for move in fused_pass.moves]
    # Later steps can see the memory layout: `randn_like` fills in its order, for one.
    relaid = isinstance(example, Tensor) and not torch.empty_like(example).is_contiguous()

    passes_info = result.kind is ValueKind.PIL_IMAGE and bool(example.info)

    def apply(image: Any) -> Any:
        value = result.value(fused_pass.apply(*read(image), [draw() for draw in draws]))
        if passes_info:
            value.info = image.info.copy()
        return torch.empty_like(example).copy_(value).as_subclass(type(value)) if relaid else value

    return _CompiledRun(taken, apply)


def _reader(spec: ValueSpec) -> Callable[[Any], tuple[Any, Any]]:
    """Return a function that gives an image's bytes and their layout."""
    channels, height, width = spec.shape
    if spec.kind in (ValueKind.PIL_IMAGE, ValueKind.NUMPY_IMAGE):
        interleaved = single_layout(1, width * channels, channels)
        return lambda image: (np.frombuffer(image.tobytes(), np.uint8), interleaved)
    planar = single_layout(height * width, width, 1)
    return lambda image: (np.frombuffer(as_array(image).tobytes(), np.uint8), planar)


def _choice_drawer(move: IndexMap) -> Callable[[], int]:
    """Return a function that draws as `torch.rand(1)` or `torch.randint` do, into one tensor."""
    odds, choices = move.odds, move.choices
    if not move.draws:
        return lambda: 0
    with torch.inference_mode(False):
        drawn = torch.empty(1, dtype=torch.int64 if odds is None else None)
    if odds is not None:
        return lambda: drawn.uniform_().item() < odds
    return lambda: int(drawn.random_(choices).item())
