"""The specs of torchvision's AutoAugment, RandAugment and TrivialAugmentWide."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...._compat.torchvision import augmentation_space, policies_of
from ...._kernels import codes
from ...._tree.identify import Unrecognised
from ...._types import Array, Integers
from ...identify import is_v2
from ...ragged.counter_rng import CounterRNG, below
from ...ragged.ops import RaggedOp
from ...ragged.policies import Action, Actions, Policy
from ...spec import TransformSpec
from ..parameters import interpolation_of

_ENHANCEMENTS = {
    "Brightness": codes.BRIGHTNESS,
    "Color": codes.SATURATION,
    "Contrast": codes.CONTRAST,
    "Sharpness": codes.SHARPNESS,
}
_ACTIONS = {
    **_ENHANCEMENTS,
    "Identity": codes.IDENTITY,
    "Invert": codes.INVERT,
    "Posterize": codes.POSTERIZE,
    "Solarize": codes.SOLARIZE,
    "AutoContrast": codes.AUTOCONTRAST,
    "Equalize": codes.EQUALIZE,
    "Rotate": Action.ROTATE,
    "ShearX": Action.SHEAR_X,
    "ShearY": Action.SHEAR_Y,
    "TranslateX": Action.SHIFT_X,
    "TranslateY": Action.SHIFT_Y,
}
_AUTO_BINS = 10


class _PolicySpace:
    """A step's operations, and their amounts by bin and sign, which depend on the image's size."""

    def __init__(self, step: Any, bins: int) -> None:
        self._is_v2, self._bins = is_v2(step), bins
        self._magnitudes = functools.partial(augmentation_space, step, bins, v2=self._is_v2)
        self.names = list(self._magnitudes(1, 1))
        if unknown := set(self.names) - set(_ACTIONS):
            raise Unrecognised(f"there is no kernel for its {min(unknown)}")
        self._actions = np.array([_ACTIONS[name] for name in self.names])
        self._amounts = functools.lru_cache(maxsize=4096)(self._tabulate)

    def _tabulate(self, height: int, width: int) -> Array:
        table = np.zeros((len(self.names), 2, self._bins))
        space = self._magnitudes(height, width)
        for amounts, (name, (magnitudes, signed)) in zip(table, space.items(), strict=True):
            amounts[:] = 0 if magnitudes is None else magnitudes.numpy(force=True)
            amounts[1] *= -1 if signed else 1
            if name in _ENHANCEMENTS:
                amounts += 1
            elif name.startswith("Translate"):
                amounts[:] = -np.trunc(amounts)
            elif name == "Solarize" and self._is_v2:
                amounts *= 255
        return table

    def look_up(
        self, chosen: Integers, bins: Any, uniforms: Array, heights: Integers, widths: Integers
    ) -> Actions:
        sizes, size_of = np.unique(heights << 32 | widths, return_inverse=True)
        tables = np.stack([self._amounts(*divmod(size, 1 << 32)) for size in sizes.tolist()])
        return self._actions[chosen], tables[size_of, chosen, below(uniforms, 2), bins]


def _rand_augment(step: Any, example: Any) -> RaggedOp:
    # TrivialAugmentWide draws its magnitude, and RandAugment has one for all its rounds.
    space, rounds = _PolicySpace(step, step.num_magnitude_bins), getattr(step, "num_ops", 1)
    magnitude, count = getattr(step, "magnitude", None), step.num_magnitude_bins
    if magnitude is not None and not 0 <= magnitude < count:
        raise Unrecognised("its magnitude is out of range")

    def draw(rows: Integers, heights: Integers, widths: Integers, rng: CounterRNG) -> Actions:
        which, strength, sign = rng.uniform(rows, 3 * rounds).reshape(3, rounds, len(rows))
        bins = below(strength, count) if magnitude is None else magnitude
        return space.look_up(below(which, len(space.names)), bins, sign, heights, widths)

    return Policy(draw, interpolation_of(step, example))


def _auto_augment(step: Any, example: Any) -> RaggedOp:
    space, policies = _PolicySpace(step, _AUTO_BINS), policies_of(step, v2=is_v2(step))
    table = np.array([[(space.names.index(n), p, b or 0) for n, p, b in own] for own in policies])
    rounds = table.shape[1]

    def draw(rows: Integers, heights: Integers, widths: Integers, rng: CounterRNG) -> Actions:
        uniforms = rng.uniform(rows, 1 + 2 * rounds)
        chosen, odds, bins = table[below(uniforms[0], len(table))].T
        chosen, bins = chosen.astype(int), bins.astype(int)
        actions, amounts = space.look_up(chosen, bins, uniforms[-rounds:], heights, widths)
        return np.where(uniforms[1:-rounds] < odds, actions, codes.IDENTITY), amounts

    return Policy(draw, interpolation_of(step, example))


SPECS = {
    "torchvision.AutoAugment": TransformSpec(ragged=_auto_augment),
    "torchvision.RandAugment": TransformSpec(ragged=_rand_augment),
    "torchvision.TrivialAugmentWide": TransformSpec(ragged=_rand_augment),
}
