"""The ragged ops for rotations, affine maps and perspectives.

A matrix takes a point of the output to the input. Pixel centres lie at the halves, and y is down.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array, Integers
from .batch import RaggedImageBatch
from .counter_rng import CounterRNG, below, between, pick
from .ops import RaggedOp

_NONE = (0.0, 0.0)


class Interpolation(NamedTuple):
    filters: tuple[int, ...]
    """The filters, of which each image draws one."""
    library: int
    fill: tuple[float, ...] | None

    def warp(self, images: RaggedImageBatch, rows: Integers, matrices: Any, filters: Any) -> None:
        """Warp images by six or eight matrix entries, each a number or an array by row."""
        parameters = np.zeros((len(rows), 14))
        for place, entry in enumerate(matrices):
            parameters[:, place] = entry
        parameters[:, 8] = filters
        parameters[:, 9:] = self.library, self.fill is not None, *(self.fill or (0, 0, 0))
        widest = int(images.sizes(rows)[1].max())
        images.run("warp", rows, parameters, scratch=64 * (widest + 64))


def inverse_affine(turn: Any, shear: Any, scale: Any, shift: Any, centre: Any) -> list[Any]:
    """Return the matrix that undoes a shear and clockwise turn (in radians), scale and shift."""
    slant, lean = np.tan(shear[0]), turn - shear[1]
    xx, yx = np.cos(lean) / np.cos(shear[1]), np.sin(lean) / np.cos(shear[1])
    xy, yy = -xx * slant - np.sin(turn), -yx * slant + np.cos(turn)
    a, b, c, d = yy / scale, -xy / scale, -yx / scale, xx / scale  # the determinant is 1
    x, y = centre[0] + shift[0], centre[1] + shift[1]
    return [a, b, centre[0] - a * x - b * y, c, d, centre[1] - c * x - d * y]


@dataclass(frozen=True)
class _Warp(RaggedOp):
    interpolation: Interpolation
    KERNELS = ("warp",)

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        self.interpolation.warp(images, rows, *params)


@dataclass(frozen=True)
class Affine(_Warp):
    degrees: tuple[float, float]
    """The range of the clockwise rotation."""
    centre: tuple[float, float] | None
    shift: tuple[float, float] = _NONE
    """The largest shifts across and down, as fractions of the size."""
    scale: tuple[float, float] = (1.0, 1.0)
    shear: tuple[tuple[float, float], tuple[float, float]] = (_NONE, _NONE)

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        uniforms, (heights, widths) = rng.uniform(rows, 7), images.sizes(rows)
        turn = np.radians(between(uniforms[0], self.degrees))
        shear = [np.radians(between(uniforms[1 + axis], self.shear[axis])) for axis in range(2)]
        shift = np.rint((2 * uniforms[3:5] - 1) * (self.shift[0] * widths, self.shift[1] * heights))
        centre = self.centre or (widths / 2, heights / 2)
        matrices = inverse_affine(turn, shear, between(uniforms[5], self.scale), shift, centre)
        return matrices, pick(uniforms[6], self.interpolation.filters)


@dataclass(frozen=True)
class Perspective(_Warp):
    """A warp that moves each corner inwards, by up to `distortion` of half the size."""

    distortion: float

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        uniforms, sizes = rng.uniform(rows, 9), np.stack(images.sizes(rows)[::-1])
        is_far = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])[..., None]
        most = (self.distortion * (sizes // 2)).astype(np.int64)
        corners = is_far * (sizes - 1)
        moved = corners + (1 - 2 * is_far) * below(uniforms[:8].reshape(4, 2, -1), most + 1)
        return homography(moved, corners), pick(uniforms[8], self.interpolation.filters)


def homography(points: Array, targets: Array) -> Array:
    """Return each image's eight matrix entries, from `[4, (x, y), images]` points and targets."""
    points, targets = points.transpose(2, 0, 1), targets.transpose(2, 0, 1)
    equations = np.zeros((len(points), 4, 2, 8))
    for axis in range(2):
        equations[:, :, axis, 3 * axis : 3 * axis + 2] = points
        equations[:, :, axis, 3 * axis + 2] = 1
        equations[:, :, axis, 6:] = -targets[:, :, axis, None] * points
    square, sides = equations.reshape(-1, 8, 8), targets.reshape(-1, 8, 1).astype(float)
    square[np.linalg.det(square) == 0] = np.eye(8)  # three corners in a line, on a tiny image
    entries: Array = np.linalg.solve(square, sides)[..., 0].T
    return entries
