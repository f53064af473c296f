"""AutoAugment and its relatives: in each round, every image takes one action by some amount."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..._kernels import codes
from ..._types import Array, Integers
from .batch import RaggedImageBatch
from .colour import adjust
from .counter_rng import CounterRNG
from .ops import Step
from .warps import Interpolation, undoing


class Action(enum.IntEnum):
    """The warps. The codes of the colour kernel are actions too."""

    ROTATE = 100
    """By degrees, anticlockwise."""
    SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y = range(101, 105)
    """By the entry of the matrix."""


Actions: TypeAlias = Callable[[Integers, Integers, Integers, CounterRNG], tuple[Integers, Array]]
"""From the rows, their heights and widths, and dice: the actions and amounts, by round and row."""


@dataclass(frozen=True)
class Policy(Step):
    draw: Actions
    sampling: Interpolation
    KERNELS = ("colour", "warp")

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        heights, widths = images.sizes(rows)
        rounds = self.draw(rows, heights, widths, rng.part(0))
        for actions, amounts, rolled in zip(*rounds, rng.roll(rows, len(rounds[0])), strict=True):
            warps = actions >= Action.ROTATE
            colours = ~warps & (actions != codes.IDENTITY)
            library = self.sampling.library
            adjust(images, rows[colours], library, actions[None, colours], amounts[None, colours])
            if warps.any():
                matrices = _matrices(actions[warps], amounts[warps], heights[warps], widths[warps])
                self.sampling.warp(images, rows[warps], matrices, rolled[warps])


def _matrices(
    actions: Integers, amounts: Array, heights: Integers, widths: Integers
) -> list[Array]:
    turn, shear_x, shear_y, shift_x, shift_y = (
        actions == np.array(list(Action))[:, None]
    ) * amounts
    a, b, c, d, e, f = undoing(-np.radians(turn), (0, 0), 1, (0, 0), (widths / 2, heights / 2))
    return [a, b + shear_x, c + shift_x, d + shear_y, e, f + shift_y]
