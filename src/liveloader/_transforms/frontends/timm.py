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
_SIDES = {"translate_x_rel": 1, "translate_y_rel": 2}
"""The operations whose amounts are shares of the width and of the height."""


class _Operations:
    """A policy's operations as a table, so that a batch takes one draw, whichever they are."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._amounts: list[tuple[str, Any]] = []
        """The distinct ways to find an amount: a kind of level, and the hyperparameters."""
        self._table = np.array([self._row(op) for op in ops], float).T

    def _row(self, op: Any) -> tuple[float, ...]:
        name = origin(op.aug_fn).removeprefix("timm.data.auto_augment.")
        level = level_kind(origin(op.level_fn))
        known = name in _ACTIONS and (op.level_fn is None or level in _AMOUNTS)
        if library_name(op) != "timm.AugmentOp" or not known:
            raise Unrecognised(f"there is no kernel for its {op.name}")
        amount = level, op.hparams
        if level in _AMOUNTS and amount not in self._amounts:
            self._amounts.append(amount)
        kind = self._amounts.index(amount) if level in _AMOUNTS else -1
        is_uniform = math.isinf(op.magnitude_std)
        spread = 0 if is_uniform else max(0, op.magnitude_std)
        levels = op.magnitude, spread, is_uniform, op.magnitude_max or _TOP_LEVEL
        return _ACTIONS[name], op.prob, *levels, kind, _SIDES.get(name, 0)

    def draw(
        self, chosen: Integers, uniforms: Array, heights: Integers, widths: Integers
    ) -> Actions:
        action, odds, magnitude, spread, is_uniform, top, kind, side = self._table[:, chosen]
        gate, first, second, sign = uniforms
        level = np.where(is_uniform, first * magnitude, magnitude + spread * normal(first, second))
        share, sign = (
            np.minimum(np.maximum(level, 0), top) / _TOP_LEVEL,
            np.where(sign < 0.5, -1, 1),
        )
        amounts = np.zeros(chosen.shape)
        for number, (name, given) in enumerate(self._amounts):
            np.copyto(amounts, _AMOUNTS[name](share, sign, given), where=kind == number)
        amounts *= np.where(side == 1, widths, np.where(side == 2, heights, 1))
        return np.where(gate < odds, action, codes.IDENTITY).astype(np.int64), amounts


def _policy(
    ops: Sequence[Any], choose: Callable[[Integers, CounterRNG], Integers], example: Any
) -> RaggedOp:
    """Return a policy over `ops`. `choose` draws the number of an op for each round and row."""
    operations = _Operations(ops)
    if library_of(example) != codes.PILLOW or len(planes_of(example)) != 3:
        raise Unrecognised("its input is not an RGB image of Pillow's")
    if any(op.kwargs != ops[0].kwargs for op in ops):
        raise Unrecognised("its operations differ in fill or interpolation")

    def draw(rows: Integers, heights: Integers, widths: Integers, rng: CounterRNG) -> Actions:
        chosen = choose(rows, rng.part(0))
        uniforms = rng.uniform(rows, 4 * len(chosen)).reshape(4, *chosen.shape)
        return operations.draw(chosen, uniforms, heights, widths)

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
