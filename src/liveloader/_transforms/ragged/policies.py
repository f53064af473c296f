"""AutoAugment and its relatives: in each round, every image takes one action by some amount."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..._kernels import codes
from ..._types import Array, Integers
from .batch import RaggedImageBatch
from .colour import adjust
from .counter_rng import CounterRNG, pick
from .ops import RaggedOp
from .warps import Interpolation


class Action(enum.IntEnum):
    """The actions that warp an image. The colour kernel's codes are actions too."""

    ROTATE = 100
    """A rotation, whose amount is in degrees anticlockwise."""
    SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y = range(101, 105)
    """The shears and shifts, whose amounts are entries of the matrix."""


Actions: TypeAlias = tuple[Integers, Array]
"""The actions and their amounts, each by round and row."""


@dataclass(frozen=True)
class Policy(RaggedOp):
    draw_actions: Callable[[Integers, Integers, Integers, CounterRNG], Actions]
    interpolation: Interpolation
    KERNELS = ("colour", "warp")

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        actions, amounts = self.draw_actions(rows, *images.sizes(rows), rng.part(0))
        return actions, amounts, pick(rng.uniform(rows, len(actions)), self.interpolation.filters)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        actions, amounts, filters = params
        is_warp = actions >= Action.ROTATE
        is_colour = ~is_warp & (actions != codes.IDENTITY)
        matrices = _matrices(actions, amounts, *images.sizes(rows))
        for turn, (colours, warps) in enumerate(zip(is_colour, is_warp, strict=True)):
            adjustments = actions[None, turn, colours], amounts[None, turn, colours]
            adjust(images, rows[colours], self.interpolation.library, *adjustments)
            if warps.any():
                own = matrices[:, turn, warps]
                self.interpolation.warp(images, rows[warps], own, filters[turn, warps])


_WARPS = np.array(list(Action))[:, None, None]


def _matrices(actions: Integers, amounts: Array, heights: Array, widths: Array) -> Array:
    """Return the six entries of a matrix, by round and row."""
    turn, shear_x, shear_y, shift_x, shift_y = (actions == _WARPS) * amounts
    angle, x, y = -np.radians(turn), widths / 2, heights / 2
    cos, sin = np.cos(angle), np.sin(angle)
    across, down = x - cos * x - sin * y, y + sin * x - cos * y
    return np.array([cos, sin + shear_x, across + shift_x, shear_y - sin, cos, down + shift_y])
