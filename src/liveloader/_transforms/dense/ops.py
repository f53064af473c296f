"""The ops that dense rules give. They hold parameters and not code, so they can be merged."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
from torch import Tensor

from ..._types import Array, Integers
from ..ragged.counter_rng import CounterRNG, below
from ..ragged.geometry import ATTEMPTS, candidate_sides
from ..ragged.kernels import box_filler, load_kernel, tables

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


@dataclass(frozen=True)
class EraseOp:
    """Random erasing, which writes over rectangles of the finished batch, whatever its type."""

    odds: float
    scale: tuple[float, float]
    ratio: tuple[float, float]
    fill: Array | Literal["pixels", "colour"]
    """The `[C, 1, 1]` values to write, or whether normal noise is drawn by pixel or by box."""
    counts: tuple[int, int] = (1, 1)
    """The fewest and the most rectangles, which share the area."""

    def run(self, batch: Array, slots: Integers, seed: int, positions: Integers) -> None:
        """Erase parts of `batch[slots]`, drawing from `seed` and the slots' `positions`."""
        rng = CounterRNG.of(seed, positions)
        for boxes in self.draw(batch.shape[2], batch.shape[3], rng):
            self.apply(batch, slots, boxes, rng.streams)

    def apply(self, batch: Array, slots: Integers, boxes: Integers, noise_seeds: Array) -> None:
        if not isinstance(self.fill, str):
            bits, fill_boxes = f"u{batch.itemsize}", box_filler(batch.itemsize)
            fill_boxes(batch.view(bits), slots, boxes, self.fill.flatten().view(bits))
            return
        channels, is_by_pixel = batch.shape[1], self.fill == "pixels"
        counts = channels * (boxes[:, 3] * boxes[:, 4] if is_by_pixel else np.ones(len(boxes), int))
        noise = _normal_noise(noise_seeds[boxes[:, 0]], boxes[:, 1], boxes[:, 2], counts)
        for (row, top, left, high, wide), count in zip(
            boxes.tolist(), counts.tolist(), strict=True
        ):
            shape = (channels, high, wide) if is_by_pixel else (channels, 1, 1)
            batch[slots[row], :, top : top + high, left : left + wide] = noise[:count].reshape(
                shape
            )
            noise = noise[count:]

    def prepare(self) -> None:
        tables()
        if isinstance(self.fill, str):
            load_kernel("noise")
        else:
            box_filler(self.fill.itemsize)

    def draw(self, height: int, width: int, rng: CounterRNG) -> Iterator[Integers]:
        """Yield each image's first rectangle, then its second, as row, top, left, height, width."""
        rows, (fewest, most) = np.arange(len(rng.streams)), self.counts
        gate, uniforms = rng.uniform(rows, 2)
        counts = np.where(gate < self.odds, fewest + below(uniforms, most - fewest + 1), 0)
        for number in range(most):
            rows = np.flatnonzero(counts > number)
            uniforms = rng.part(number).uniform(rows, 2 * ATTEMPTS + 2)
            area = height * width / counts[rows]
            high, wide = candidate_sides(uniforms, area, self.scale, self.ratio)
            fits = (high < height) & (wide < width)
            first = fits.argmax(axis=0), np.arange(len(rows))
            high, wide = high[first], wide[first]
            top = below(uniforms[-1], height - high + 1)
            left = below(uniforms[-2], width - wide + 1)
            yield np.stack([rows, top, left, high, wide], axis=1)[fits[first]]


def _normal_noise(seeds: Array, tops: Integers, lefts: Integers, counts: Integers) -> Array:
    """Return each box's `counts` float32 values, end to end."""
    requests = np.column_stack([seeds.view(np.int64), tops, lefts, counts])
    noise = np.empty(counts.sum(), np.float32)
    load_kernel("noise").functions["draw"](requests.ctypes.data, len(requests), noise.ctypes.data)
    return noise


Op: TypeAlias = IndexMap | ConvertOp | EraseOp
