"""Running a sequence of steps on one sample, by their `exact` rules and tails where they have any.

Steps are looked at anew for each sample, so a dataset may build or change them as it goes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from ..._compat.torch_core import has_own_hooks
from ..._deferred.images import image_of, record_of
from ..._deferred.kernels import can_run
from ..._deferred.scope import Scope, in_turn
from ..._tree.identify import Unrecognised
from ..._util.stopwatch import STOCK_STEPS, call_step, timed
from ..identify import METHODS, is_v2, library_name
from ..spec import TransformSpec
from ..table import SPECS
from . import draws
from .tails import Tail, layout_of, numbers_in, record_of_value

_UNKNOWN = TransformSpec()
_MAX_TAILS = 256
_GATE, _TO_PILLOW = "torchvision.RandomApply", "torchvision.ToPILImage"
_TO_IMAGE = "torchvision.ToImage"
_IS_NEW: Any = object()


class _Known(NamedTuple):
    name: str
    spec: TransformSpec


_NOT_KNOWN = _Known("", _UNKNOWN)


class StepRunner:
    """One fetcher's way to run steps, which remembers their classes and their tails."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._classes: dict[type, _Known] = {}
        self._tails: dict[Hashable, Tail | None] = {}

    def known(self, step: Any) -> _Known:
        """Return a step's name and spec, which are empty unless it is a library's, unaltered."""
        known = self._classes.get(type(step))
        if known is None:
            try:
                name = library_name(step)
                known = self._classes[type(step)] = _Known(name, SPECS.get(name, _UNKNOWN))
            except Unrecognised:
                if not str(type(step).__module__).startswith(("torchvision.", "timm.")):
                    self._classes[type(step)] = _NOT_KNOWN
                return _NOT_KNOWN
        if known.spec is _UNKNOWN:
            return known
        attributes = vars(step)
        is_altered = has_own_hooks(attributes) or not attributes.keys().isdisjoint(METHODS)
        return _NOT_KNOWN if is_altered else known

    @timed(STOCK_STEPS)
    def run(self, steps: Sequence[Any], value: Any) -> Any:
        if torch.get_default_dtype() is not torch.float32:  # which changes draws and conversions
            return in_turn(steps, value)
        at = 0
        while at < len(steps):
            step = steps[at]
            name, spec = self.known(step)
            is_image = isinstance(value, Image.Image)
            if spec.converts or (spec.only_moves and not is_image):
                value, at = self._run_tail(steps, at, value)
                continue
            if is_image and name == _GATE:
                drawn, odds = draws.uniform(), draws.as_float32(step.p)
                if drawn < odds or (drawn == odds and not is_v2(step)):
                    value = self.run(step.transforms, value)
            elif is_image and spec.exact and (result := spec.exact(step, value)) is not None:
                value = result
            else:
                value = call_step(step, value)
            at += 1
        return value

    def to_tensor(self, function: Any, image: Any) -> Any:
        """Return what a library's function that converts an image gives."""
        layout = layout_of(image) if torch.get_default_dtype() is torch.float32 else None
        return (
            function(image)
            if layout is None
            else self._converted((layout, function), [function], [], image)
        )

    def _run_tail(self, steps: Sequence[Any], at: int, value: Any) -> tuple[Any, int]:
        """Run the steps that make one tail, or else one. Return the result and the next step."""
        layout = layout_of(value)
        key: list[Any] = [layout]
        moves, stop, has_values = [], at, False
        is_tensor, is_pure = isinstance(value, torch.Tensor), type(value) is torch.Tensor
        for place, step in enumerate(steps[at:] if layout is not None else (), at):
            name, spec = self.known(step)
            if spec.converts and name != _TO_PILLOW and (settings := _settings(step)) is not None:
                key.append((type(step), settings))
                stop, has_values = place + 1, has_values or not spec.retypes
                is_tensor, is_pure = is_tensor or name == _TO_IMAGE, is_pure and name != _TO_IMAGE
                continue
            # v1 drops the type of a tv_tensors.Image, or keeps it, depending on what it draws.
            is_move = not has_values and spec.only_moves and spec.only_moves(step)
            if not (is_move and (is_tensor if is_v2(step) else is_pure)):
                break
            key.append((type(step), repr(getattr(step, "padding", None))))
            moves.append(place)
        if stop == at or (moves and moves[0] < stop and not has_values):
            return steps[at](value), at + 1
        moving = [steps[place] for place in moves if place < stop]
        return self._converted(tuple(key[: stop - at + 1]), steps[at:stop], moving, value), stop

    def _converted(self, key: Hashable, steps: Sequence[Any], moves: list[Any], value: Any) -> Any:
        tail = self._tails.get(key, _IS_NEW)
        if (
            tail is not None
            and tail is not _IS_NEW
            and (record := record_of_value(self._scope, value))
        ):
            if moves:
                record = record_of(self.run(moves, image_of(record)), adopt=True)
            assert record is not None
            return tail(self._scope, record)
        # The library shows what type and layout its result has, or raises its own error.
        result = in_turn(steps, value)
        if tail is _IS_NEW and len(self._tails) < _MAX_TAILS and can_run(self._scope, "layout"):
            conversions = [step for step in steps if not any(step is move for move in moves)]
            is_telling = isinstance(result, torch.Tensor) and min(result.shape[1:], default=0) > 1
            tail = self._tails[key] = Tail.learn(conversions, value, result) if is_telling else None
            if tail is not None:  # tensors find their rows of the batch by being counted
                tail.empty(self._scope, *result.shape)
        return result


def _settings(step: Any) -> Hashable:
    """Return the parameters of a conversion, or None if it does not treat all pixels alike."""
    attributes = vars(step)
    if "mean" in attributes:
        terms = numbers_in(step.mean), numbers_in(step.std)
        return None if None in terms else terms
    dtype = attributes.get("dtype")
    return tuple(dtype.items()) if isinstance(dtype, dict) else dtype, attributes.get("scale")
