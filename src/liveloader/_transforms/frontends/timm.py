"""The specs of the steps that timm's `create_transform` builds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._compat.timm import level_kind
from ..._kernels import codes
from ..._tree.identify import Unrecognised, origin
from ..._types import Array, Integers
from ..dense.ops import EraseOp, Op
from ..identify import library_name
from ..ragged.counter_rng import CounterRNG, below, normal
from ..ragged.geometry import ResizedCrop
from ..ragged.ops import RaggedOp
from ..ragged.policies import Action, Actions, Policy
from ..ragged.warps import Interpolation
from ..spec import TransformSpec
from ..value_specs import planes_of
from .parameters import as_rgb, erase_fill, filters_of, library_of, pair
from .torchvision.tensors import CONVERSION, RETYPING

_TOP_LEVEL = 10.0
_ACTIONS = {
    "auto_contrast": codes.AUTOCONTRAST,
    "equalize": codes.EQUALIZE,
    "invert": codes.INVERT,
    "posterize": codes.POSTERIZE,
    "solarize": codes.SOLARIZE,
    "solarize_add": codes.SOLARIZE_ADD,
    "color": codes.SATURATION,
    "contrast": codes.CONTRAST,
    "brightness": codes.BRIGHTNESS,
    "sharpness": codes.SHARPNESS,
    "rotate": Action.ROTATE,
    "shear_x": Action.SHEAR_X,
    "translate_x_abs": Action.SHIFT_X,
    "translate_x_rel": Action.SHIFT_X,
    "shear_y": Action.SHEAR_Y,
    "translate_y_abs": Action.SHIFT_Y,
    "translate_y_rel": Action.SHIFT_Y,
}
_AMOUNTS: dict[str, Callable[[Array, Array, Any], Array]] = {
    # From a share of the top level, a random sign and the hyperparameters.
    "rotate": lambda share, sign, given: 30 * share * sign,
    "enhance": lambda share, sign, given: 0.1 + 1.8 * share,
    "enhance_increasing": lambda share, sign, given: np.maximum(0.1, 1 + 0.9 * share * sign),
    "shear": lambda share, sign, given: 0.3 * share * sign,
    "translate_abs": lambda share, sign, given: given["translate_const"] * share * sign,
    "translate_rel": lambda share, sign, given: given.get("translate_pct", 0.45) * share * sign,
    "posterize": lambda share, sign, given: np.floor(4 * share),
    "posterize_increasing": lambda share, sign, given: 4 - np.floor(4 * share),
    "posterize_original": lambda share, sign, given: 4 + np.floor(4 * share),
    "solarize": lambda share, sign, given: np.minimum(256, np.floor(256 * share)),
    "solarize_increasing": lambda share, sign, given: 256 - np.minimum(256, np.floor(256 * share)),
    "solarize_add": lambda share, sign, given: np.minimum(128, np.floor(110 * share)),
}


class _Operation:
    def __init__(self, op: Any) -> None:
        self._op, self._name = op, origin(op.aug_fn).removeprefix("timm.data.auto_augment.")
        level = level_kind(origin(op.level_fn))
        known = self._name in _ACTIONS and (op.level_fn is None or level in _AMOUNTS)
        if library_name(op) != "timm.AugmentOp" or not known:
            raise Unrecognised(f"there is no kernel for its {op.name}")
        self._amount = _AMOUNTS.get(level)

    def draw(self, uniforms: Array, heights: Integers, widths: Integers) -> Actions:
        op, (gate, first, second, sign) = self._op, uniforms
        actions = np.where(gate < op.prob, _ACTIONS[self._name], codes.IDENTITY)
        if self._amount is None:
            return actions, gate
        if math.isinf(op.magnitude_std):
            level = first * op.magnitude
        else:
            level = op.magnitude + max(0, op.magnitude_std) * normal(first, second)
        share = level.clip(0, op.magnitude_max or _TOP_LEVEL) / _TOP_LEVEL
        side = {"translate_x_rel": widths, "translate_y_rel": heights}.get(self._name, 1)
        return actions, side * self._amount(share, np.where(sign < 0.5, -1, 1), op.hparams)


def _policy(
    ops: Sequence[Any], choose: Callable[[Integers, CounterRNG], Integers], example: Any
) -> RaggedOp:
    """Return a policy over `ops`. `choose` draws the number of an op for each round and row."""
    operations = [_Operation(op) for op in ops]
    if library_of(example) != codes.PILLOW or len(planes_of(example)) != 3:
        raise Unrecognised("its input is not an RGB image of Pillow's")
    if any(op.kwargs != ops[0].kwargs for op in ops):
        raise Unrecognised("its operations differ in fill or interpolation")

    def draw(rows: Integers, heights: Integers, widths: Integers, rng: CounterRNG) -> Actions:
        chosen = choose(rows, rng.part(0))
        uniforms = rng.uniform(rows, 4 * len(chosen)).reshape(4, *chosen.shape)
        actions, amounts = np.zeros_like(chosen), np.zeros(chosen.shape)
        for number in np.unique(chosen).tolist():
            rounds, own = np.nonzero(chosen == number)
            drawn = operations[number].draw(uniforms[:, rounds, own], heights[own], widths[own])
            actions[rounds, own], amounts[rounds, own] = drawn
        return actions, amounts

    fill, filters = as_rgb(ops[0].kwargs["fillcolor"]), filters_of(ops[0].kwargs["resample"])
    return Policy(draw, Interpolation(filters, codes.PILLOW, fill))


def _rand_augment(step: Any, example: Any) -> RaggedOp:
    def choose(rows: Integers, rng: CounterRNG) -> Integers:
        if step.choice_weights is None:
            return below(rng.uniform(rows, step.num_layers), len(step.ops))
        # Without replacement: the first to arrive, each at the rate of its weight.
        with np.errstate(divide="ignore"):
            waits = -np.log1p(-rng.uniform(rows, len(step.ops))) / np.c_[step.choice_weights]
        order: Integers = waits.argsort(axis=0)[: step.num_layers]
        return order

    return _policy(step.ops, choose, example)


def _auto_augment(step: Any, example: Any) -> RaggedOp:
    rounds = len(step.policy[0])
    if any(len(own) != rounds for own in step.policy):
        raise Unrecognised("its policies differ in length")

    def choose(rows: Integers, rng: CounterRNG) -> Integers:
        return rounds * below(rng.uniform(rows, 1), len(step.policy)) + np.arange(rounds)[:, None]

    return _policy([op for own in step.policy for op in own], choose, example)


def _resized_crop(step: Any, example: Any) -> RaggedOp:
    if library_of(example) != codes.PILLOW:
        raise Unrecognised("its input is not an image of Pillow's")
    amounts = pair(step.scale), pair(step.ratio), filters_of(step.interpolation)
    return ResizedCrop(tuple(step.size), *amounts, codes.PILLOW)


def _erase(step: Any, example: Any) -> tuple[list[Op], Any]:
    values = "pixels" if step.per_pixel else "colour" if step.rand_color else 0
    fill = erase_fill(step, example, values)
    if step.device != "cpu":
        raise Unrecognised("it draws on another device")
    low, high = np.exp(step.log_aspect_ratio).tolist()
    areas, counts = (step.min_area, step.max_area), (step.min_count, step.max_count)
    return [EraseOp(step.probability, areas, (low, high), fill, counts)], example


SPECS = {
    "timm.RandAugment": TransformSpec(ragged=_rand_augment),
    "timm.AutoAugment": TransformSpec(ragged=_auto_augment),
    "timm.RandomResizedCropAndInterpolation": TransformSpec(ragged=_resized_crop),
    "timm.RandomErasing": TransformSpec(erase=_erase),
    "timm.MaybeToTensor": CONVERSION,
    "timm.MaybePILToTensor": RETYPING,
}
