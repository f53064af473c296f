"""Colour adjustments and blur."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._kernels.codes import SATURATION
from ..._types import Array, Integers
from .batch import RaggedImageBatch
from .counter_rng import CounterRNG, between
from .ops import Step

_TABLE_BYTES = 1024


def adjust(
    images: RaggedImageBatch, rows: Integers, library: int, codes: Array, values: Array
) -> None:
    """`codes` and `values` have a column for each of the rows, and are applied downwards."""
    parameters = np.empty((len(rows), 1 + 2 * len(codes)))
    parameters[:, 0], parameters[:, 1::2], parameters[:, 2::2] = library, codes.T, values.T
    largest = 3 * int(np.multiply(*images.sizes(rows)).max(initial=0))
    images.run("colour", rows, parameters, scratch=max(_TABLE_BYTES, largest))


@dataclass(frozen=True)
class Adjust(Step):
    """Fixed adjustments, in turn."""

    codes: tuple[int, ...]
    values: tuple[float, ...]
    library: int
    KERNELS = ("colour",)

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        codes, values = np.array([self.codes, self.values])[..., None]
        adjust(images, rows, self.library, codes, values)

    def is_random(self) -> bool:
        return False


@dataclass(frozen=True)
class Grey(Step):
    channels: int
    library: int
    KERNELS = ("colour",)

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        Adjust((SATURATION,), (0.0,), self.library).apply(images, rows, rng)
        images.repeat_first_channel(rows, self.channels)

    def is_random(self) -> bool:
        return False


@dataclass(frozen=True)
class Jitter(Step):
    """Adjustments by random amounts, in a random order."""

    codes: tuple[int, ...]
    ranges: tuple[tuple[float, float], ...]
    library: int
    KERNELS = ("colour",)

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        count = len(self.codes)
        rolled, (lows, highs) = rng.roll(rows, 2 * count), np.array(self.ranges).T
        order = rolled[:count].argsort(axis=0)
        values = lows[order] + rolled[count:] * (highs - lows)[order]
        adjust(images, rows, self.library, np.take(self.codes, order), values)


@dataclass(frozen=True)
class Blur(Step):
    radii: tuple[int, int]
    """Across and down."""
    sigma: tuple[float, float]
    KERNELS = ("blur",)

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        parameters = np.empty((len(rows), 3))
        parameters[:, :2], parameters[:, 2] = self.radii, between(rng.roll(rows, 1)[0], self.sigma)
        floats = 6 * int(images.sizes(rows)[1].max()) + 8 * sum(self.radii) + 2
        images.run("blur", rows, parameters, scratch=4 * floats)
