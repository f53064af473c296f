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
from .warps import Interpolation, inverse_affine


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
        heights, widths = images.sizes(rows)
        for actions, amounts, filters in zip(*params, strict=True):
            warps = actions >= Action.ROTATE
            colours = ~warps & (actions != codes.IDENTITY)
            library = self.interpolation.library
            adjust(images, rows[colours], library, actions[None, colours], amounts[None, colours])
            if warps.any():
                matrices = _matrices(actions[warps], amounts[warps], heights[warps], widths[warps])
                self.interpolation.warp(images, rows[warps], matrices, filters[warps])


def _matrices(actions: Integers, amounts: Array, heights: Array, widths: Array) -> list[Array]:
    is_taken = actions == np.array(list(Action))[:, None]
    turn, shear_x, shear_y, shift_x, shift_y = is_taken * amounts
    centre = widths / 2, heights / 2
    a, b, c, d, e, f = inverse_affine(-np.radians(turn), (0, 0), 1, (0, 0), centre)
    return [a, b + shear_x, c + shift_x, d + shear_y, e, f + shift_y]
