"""The ragged ops that adjust colours and blur."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._kernels.codes import BRIGHTNESS, CONTRAST, HUE, SATURATION
from ..._types import Array, Integers
from .batch import RaggedImageBatch
from .counter_rng import CounterRNG, between
from .ops import RaggedOp

JITTERS = {"brightness": BRIGHTNESS, "contrast": CONTRAST, "saturation": SATURATION, "hue": HUE}
_TABLE_BYTES = 3 * (256 + 4 * 256)
"""The size of a lookup table and a histogram for each channel."""


def adjust(
    images: RaggedImageBatch, rows: Integers, library: int, codes: Array, values: Array
) -> None:
    """Apply adjustments in turn. `codes` and `values` have a column for each of the `rows`."""
    parameters = np.empty((len(rows), 2 + 2 * len(codes)))
    parameters[:, :2] = library, len(codes)
    parameters[:, 2::2], parameters[:, 3::2] = codes.T, values.T
    largest = int(np.multiply(*images.sizes(rows)).max(initial=0))
    images.run("colour", rows, parameters, scratch=max(_TABLE_BYTES, largest))


@dataclass(frozen=True)
class Adjust(RaggedOp):
    """An op that applies fixed adjustments in turn."""

    codes: tuple[int, ...]
    values: tuple[float, ...]
    library: int
    KERNELS = ("colour",)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        codes, values = np.array([self.codes, self.values])[..., None]
        adjust(images, rows, self.library, codes, values)


@dataclass(frozen=True)
class Grey(RaggedOp):
    channels: int
    library: int
    KERNELS = ("colour",)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        Adjust((SATURATION,), (0.0,), self.library).apply(images, rows, None)
        images.repeat_first_channel(rows, self.channels)


@dataclass(frozen=True)
class Jitter(RaggedOp):
    """An op that applies adjustments by random amounts, in a random order."""

    codes: tuple[int, ...]
    ranges: tuple[tuple[float, float], ...]
    library: int
    KERNELS = ("colour",)

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        count = len(self.codes)
        uniforms, (lows, highs) = rng.uniform(rows, 2 * count), np.array(self.ranges).T
        order = uniforms[:count].argsort(axis=0)
        return np.take(self.codes, order), lows[order] + uniforms[count:] * (highs - lows)[order]

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        adjust(images, rows, self.library, *params)


@dataclass(frozen=True)
class Blur(RaggedOp):
    radii: tuple[int, int]
    """The blur's radii across and down."""
    sigma: tuple[float, float]
    KERNELS = ("blur",)

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        return between(rng.uniform(rows, 1)[0], self.sigma)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        parameters = np.empty((len(rows), 3))
        parameters[:, :2], parameters[:, 2] = self.radii, params
        floats = 6 * int(images.sizes(rows)[1].max()) + 16 * sum(self.radii) + 2
        images.run("blur", rows, parameters, scratch=4 * floats)
