"""The erase family. It paints the finished batch, whatever its type."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..._types import Array, Integers
from .counter_rng import CounterRNG, below
from .geometry import ATTEMPTS, tried_boxes
from .kernels import box_filler, tables


@dataclass(frozen=True)
class Erase:
    odds: float
    scale: tuple[float, float]
    ratio: tuple[float, float]
    fill: Array | Literal["pixels", "colour"]
    """`[C, 1, 1]` values, or what gets a normal random number."""
    counts: tuple[int, int] = (1, 1)
    """The fewest and the most rectangles, which share the area."""

    def __call__(self, batch: Array, slots: Integers, seed: int, positions: Integers) -> None:
        """`positions` go with `slots`."""
        rng, bits = CounterRNG.of(seed, positions), f"u{batch.itemsize}"
        for boxes in self.boxes(batch.shape[2], batch.shape[3], rng):
            if not isinstance(self.fill, str):
                box_filler(batch.itemsize)(
                    batch.view(bits), slots, boxes, self.fill.flatten().view(bits)
                )
                continue
            for row, top, left, high, wide in boxes.tolist():
                patch = batch[slots[row], :, top : top + high, left : left + wide]
                generator = np.random.default_rng([int(rng.streams[row]), top, left])
                shape = patch.shape if self.fill == "pixels" else (len(patch), 1, 1)
                patch[...] = generator.standard_normal(shape, np.float32)

    def prepare(self) -> None:
        tables()
        if not isinstance(self.fill, str):
            box_filler(self.fill.itemsize)

    def boxes(self, height: int, width: int, rng: CounterRNG) -> Iterator[Integers]:
        """Each image's first rectangle, then its second: row, top, left, height and width."""
        rows, (fewest, most) = np.arange(len(rng.streams)), self.counts
        gate, rolled = rng.roll(rows, 2)
        counts = np.where(gate < self.odds, fewest + below(rolled, most - fewest + 1), 0)
        for number in range(most):
            rows = np.flatnonzero(counts > number)
            rolled = rng.part(number).roll(rows, 2 * ATTEMPTS + 2)
            high, wide = tried_boxes(rolled, height * width / counts[rows], self.scale, self.ratio)
            fits = (high < height) & (wide < width)
            first = fits.argmax(axis=0), np.arange(len(rows))
            high, wide = high[first], wide[first]
            top, left = below(rolled[-1], height - high + 1), below(rolled[-2], width - wide + 1)
            yield np.stack([rows, top, left, high, wide], axis=1)[fits[first]]
