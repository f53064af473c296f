"""What steps are lowered to: parameters, which compose, and not code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from torch import Tensor

from ..._types import Array, Integers

ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class IndexMap:
    """The index family: a pad, crop or flip along one axis.

    Under choice `k`, output pixel `i` is input pixel `map[k * spacing + i]`, or `fill` where that
    is negative.
    """

    axis: int
    size: int
    map: Integers
    fill: Tensor | None = None
    """A value for each channel."""
    choices: int = 1
    spacing: int = 0
    odds: float | None = None
    """The probability of the second of two choices. None makes all choices equally likely."""
    draws: bool = False
    """Whether the stock step takes a random number here, which it may do without any choice."""

    @classmethod
    def fixed(cls, axis: int, map: Integers, fill: Tensor | None = None) -> IndexMap:
        return cls(axis, len(map), map, fill if (map < 0).any() else None)

    @classmethod
    def window(cls, axis: int, length: int, size: int, *, draws: bool) -> IndexMap:
        """`size` neighbouring pixels, anywhere in `length`."""
        pixels = np.arange(length, dtype=np.int64)
        return cls(axis, size, pixels, choices=length - size + 1, spacing=1, draws=draws)

    @classmethod
    def mirror(cls, axis: int, length: int, odds: float) -> IndexMap:
        pixels = np.arange(length, dtype=np.int64)
        both = np.concatenate([pixels, pixels[::-1]])
        return cls(axis, length, both, choices=2, spacing=length, odds=odds, draws=True)

    def after(self, fixed: IndexMap) -> IndexMap:
        """This move and a fixed one before it, as one."""
        return replace(self, map=np.where(self.map < 0, -1, fixed.map[self.map]))


@dataclass(frozen=True)
class ConvertOp:
    """The table family: a function of each value and its channel, on `[..., C, H, W]` tensors."""

    function: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class EraseOp:
    """The erase family: `function(batch, slots, seed, positions)` writes over parts of images."""

    function: Callable[[Array, Integers, int, Integers], None]
    prepare: Callable[[], None]


Op: TypeAlias = IndexMap | ConvertOp | EraseOp
