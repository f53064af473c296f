from __future__ import annotations

import numpy as np

from .._types import Integers


class Holes:
    """The positions of an order's excluded indices."""

    def __init__(self, excluded: Integers, positions: Integers) -> None:
        self.excluded, self.positions = excluded, np.sort(positions)
        self._filled_before = self.positions - np.arange(len(positions))

    def filled_before(self, position: int) -> int:
        return position - int(self.positions.searchsorted(position))

    def positions_of(self, numbers: Integers) -> Integers:
        """Those of the filled positions with these numbers."""
        positions: Integers = numbers + self._filled_before.searchsorted(numbers, "right")
        return positions
