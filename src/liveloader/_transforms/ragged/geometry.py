"""The ragged ops that pad, crop, flip and resize."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._kernels.codes import CONSTANT, PILLOW
from ..._types import Array, Integers
from .batch import RaggedImageBatch
from .counter_rng import CounterRNG, below, between, pick
from .ops import RaggedOp, Size

ATTEMPTS = 10


@dataclass(frozen=True)
class Flip(RaggedOp):
    vertically: bool

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        images.flip(rows, vertically=self.vertically)


@dataclass(frozen=True)
class Pad(RaggedOp):
    sides: tuple[int, ...]
    """The padding on the left, top, right and bottom."""
    mode: int
    fill: tuple[float, ...]
    at_least: tuple[int, int] = (0, 0)
    """The least height and width. In a smaller result, each side also gets what is missing."""

    def _margins(self, heights: Any, widths: Any) -> tuple[Any, Any, Any, Any]:
        """Return the padding above and to the left, and the new height and width."""
        left, top, right, bottom = self.sides
        heights, widths = heights + top + bottom, widths + left + right
        higher = np.maximum(0, self.at_least[0] - heights)
        wider = np.maximum(0, self.at_least[1] - widths)
        return top + higher, left + wider, heights + 2 * higher, widths + 2 * wider

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        _pad(images, rows, *self._margins(*images.sizes(rows)), self.mode, self.fill)

    def size_after(self, size: Size) -> Size:
        return size and _as_size(self._margins(*size)[2:])


def _as_size(size: Any) -> Size:
    return int(size[0]), int(size[1])


def _pad(
    images: RaggedImageBatch,
    rows: Integers,
    top: Array,
    left: Array,
    heights: Array,
    widths: Array,
    mode: int = CONSTANT,
    fill: tuple[float, ...] = (0, 0, 0),
) -> None:
    old_heights, old_widths = images.sizes(rows)
    grown = (heights != old_heights) | (widths != old_widths)
    parameters = np.empty((len(rows), 3 + len(fill)))
    parameters[:, 0], parameters[:, 1], parameters[:, 2:] = top, left, (mode, *fill)
    images.run("arrange", rows[grown], parameters[grown], (heights[grown], widths[grown]))


@dataclass(frozen=True)
class Crop(RaggedOp):
    size: tuple[int, int]
    anywhere: bool
    """Whether the crop is random. A centre crop pads an image that is too small."""

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        spare = np.maximum(0, np.stack(images.sizes(rows)) - np.array(self.size)[:, None])
        return below(rng.uniform(rows, 2), spare + 1) if self.anywhere else _rounded(spare / 2)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        (height, width), (heights, widths) = self.size, images.sizes(rows)
        if (small := (heights < height) | (widths < width)).any():
            for place in np.flatnonzero(small).tolist() if self.anywhere else ():
                found = int(heights[place]), int(widths[place])
                error = ValueError(f"a crop of {self.size} does not fit in an image of {found}")
                images.failures.setdefault(int(rows[place]), error)
            higher, wider = np.maximum(0, height - heights), np.maximum(0, width - widths)
            _pad(images, rows, higher // 2, wider // 2, heights + higher, widths + wider)
        top, left = params
        images.crop(rows, top, left, height, width)

    def size_after(self, size: Size) -> Size:
        return self.size


def _rounded(values: Array) -> Integers:
    return np.rint(values).astype(np.int64)


def _resample(
    images: RaggedImageBatch, rows: Integers, sizes: Any, filters: Any, library: int
) -> None:
    heights, widths = images.sizes(rows)
    parameters = np.empty((len(rows), 2))
    parameters[:, 0], parameters[:, 1] = filters, library
    if library == PILLOW and int(sys.modules["PIL"].__version__.partition(".")[0]) >= 13:
        # It goes down first where the height shrinks by far the most, which rounds differently.
        early = heights - sizes[0] > np.maximum(0, 2 * (widths - sizes[1]))
        if early.any():
            lower = np.broadcast_to(sizes[0], early.shape)[early], widths[early]
            _passes(images, rows[early], lower, parameters[early])
    _passes(images, rows, sizes, parameters)


def _passes(images: RaggedImageBatch, rows: Integers, sizes: Any, parameters: Array) -> None:
    heights, widths = images.sizes(rows)
    between_passes = (heights + 64) * (3 * sizes[1] + 64)
    # Two strips of 32 rows; and at most 5 taps of 12 bytes for each pixel of the longer side.
    taps = 256 * (heights + widths + sizes[0] + sizes[1] + 32)
    images.run("resample", rows, parameters, sizes, int((between_passes + taps).max()))


@dataclass(frozen=True)
class Resize(RaggedOp):
    size: tuple[int, ...]
    """The height and width, or the shorter side, or nothing if the longer side is `longest`."""
    longest: int | None
    filter: int
    library: int
    KERNELS = ("resample",)

    def _sizes(self, heights: Any, widths: Any) -> tuple[Any, Any]:
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        short, long = np.minimum(heights, widths), np.maximum(heights, widths)
        if self.size:
            short, long = self.size[0], self.size[0] * long // short
        if self.longest is not None:
            is_cut = (long > self.longest) | (not self.size)
            short = np.where(is_cut, self.longest * short // long, short)
            long = np.where(is_cut, self.longest, long)
        short = np.maximum(short, 1)
        return np.where(widths <= heights, long, short), np.where(widths <= heights, short, long)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        _resample(images, rows, self._sizes(*images.sizes(rows)), self.filter, self.library)

    def size_after(self, size: Size) -> Size:
        known = self.size if len(self.size) == 2 else size
        return _as_size(self._sizes(*known)) if known else None


def candidate_sides(
    uniforms: Array, area: Any, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[Integers, Integers]:
    """Return two sides for each of the `ATTEMPTS`, the first being `ratio` times the second."""
    areas = between(uniforms[:ATTEMPTS], scale) * area
    logs = math.log(ratio[0]), math.log(ratio[1])
    ratios = np.exp(between(uniforms[ATTEMPTS : 2 * ATTEMPTS], logs))
    return _rounded(np.sqrt(areas * ratios)), _rounded(np.sqrt(areas / ratios))


@dataclass(frozen=True)
class ResizedCrop(RaggedOp):
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    filters: tuple[int, ...]
    """The filters, of which each image draws one."""
    library: int
    KERNELS = ("resample",)

    def boxes(self, heights: Integers, widths: Integers, uniforms: Array) -> tuple[Integers, ...]:
        """Return top, left, height and width of the first attempt that fits, or of the centre."""
        wide, high = candidate_sides(uniforms, heights * widths, self.scale, self.ratio)
        fits = (wide > 0) & (wide <= widths) & (high > 0) & (high <= heights)
        first = fits.argmax(axis=0), np.arange(len(heights))
        high, wide, found = high[first], wide[first], fits[first]
        top, left = below(uniforms[-1], heights - high + 1), below(uniforms[-2], widths - wide + 1)
        if found.all():
            return top, left, high, wide
        high = np.where(found, high, _rounded(widths / min(self.ratio)).clip(1, heights))
        wide = np.where(found, wide, _rounded(heights * max(self.ratio)).clip(1, widths))
        top, left = np.where(found, (top, left), ((heights - high) // 2, (widths - wide) // 2))
        return top, left, high, wide

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        uniforms = rng.uniform(rows, 2 * ATTEMPTS + 3)
        return self.boxes(*images.sizes(rows), uniforms), pick(uniforms[-3], self.filters)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        boxes, filters = params
        images.crop(rows, *boxes)
        _resample(images, rows, self.size, filters, self.library)

    def size_after(self, size: Size) -> Size:
        return self.size
