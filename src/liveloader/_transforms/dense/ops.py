"""The ops that dense rules give. They hold parameters and not code, so they can be merged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from torch import Tensor

from ..._types import Integers
from .erasing import EraseOp

ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class IndexMap:
    """A pad, crop or flip along one axis.

    Under choice `k`, output pixel `i` is input pixel `map[k * spacing + i]`, or `fill` where that
    is negative.
    """

    axis: int
    size: int
    map: Integers
    fill: Tensor | None = None
    """The padding value of each channel."""
    choices: int = 1
    spacing: int = 0
    odds: float | None = None
    """The probability of the second of two choices. None makes all choices equally likely."""
    draws: bool = False
    """Whether the library's step takes a random number here, as it may without any choice."""

    @classmethod
    def fixed(cls, axis: int, map: Integers, fill: Tensor | None = None) -> IndexMap:
        return cls(axis, len(map), map, fill if (map < 0).any() else None)

    @classmethod
    def window(cls, axis: int, length: int, size: int, *, draws: bool) -> IndexMap:
        """Return a crop of `size` neighbouring pixels, anywhere in `length`."""
        pixels = np.arange(length, dtype=np.int64)
        return cls(axis, size, pixels, choices=length - size + 1, spacing=1, draws=draws)

    @classmethod
    def mirror(cls, axis: int, length: int, odds: float) -> IndexMap:
        pixels = np.arange(length, dtype=np.int64)
        both = np.concatenate([pixels, pixels[::-1]])
        return cls(axis, length, both, choices=2, spacing=length, odds=odds, draws=True)

    def after(self, fixed: IndexMap) -> IndexMap:
        """Return this map merged with a fixed one that comes before it."""
        return replace(self, map=np.where(self.map < 0, -1, fixed.map[self.map]))


@dataclass(frozen=True)
class ConvertOp:
    """A function of each value and its channel, on `[..., C, H, W]` tensors."""

    function: Callable[[Tensor], Tensor]


Op: TypeAlias = IndexMap | ConvertOp | EraseOp
