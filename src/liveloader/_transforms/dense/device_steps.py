"""The last steps of a program, which a device can do: the conversion to floats, and erasing."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from ..._types import Array, Integers
from ..._util.arrays import as_array, as_tensor
from ..ragged.counter_rng import CounterRNG
from .byte_images import ByteImages, ByteTable, ErasedPixels
from .fused_pass import FusedPass
from .ops import EraseOp

_CANVAS_BYTES = 2 << 20
_Round = tuple[EraseOp, Integers, Array]
"""An op, at most one of its boxes for each image, and the images' seeds for noise."""


class DeviceSteps:
    """The lookup table of a `conversion`, and `erasers`, each with what it adds to the seed."""

    def __init__(self, conversion: FusedPass, erasers: Sequence[tuple[EraseOp, int]]) -> None:
        self._conversion, self._erasers = conversion, erasers

    @functools.cached_property
    def key(self) -> Hashable:
        """A value that is equal only for steps that make the same of the same bytes."""
        table = self._conversion.table
        assert table is not None
        return table.dtype, as_array(table).tobytes(), pickle.dumps(self._erasers)

    @functools.cached_property
    def _table(self) -> ByteTable:
        return ByteTable(self._conversion.value_of_each_byte().tobytes(), self._conversion.dtype)

    def attach(self, pixels: Array, seed: int, positions: Integers) -> ByteImages:
        """Return a batch of bytes with these steps, which draw from `seed` and `positions`."""
        rounds: list[_Round] = []
        height, width = pixels.shape[2:]
        for op, offset in self._erasers:
            rng = CounterRNG.of((seed + offset) % 2**63, positions)
            rounds += [(op, boxes, rng.streams) for boxes in op.draw(height, width, rng)]
        erased = self._erased(rounds, pixels.shape) if rounds else None
        return ByteImages(torch.from_numpy(pixels), self._table, erased, pixels.shape)

    def _erased(self, rounds: Sequence[_Round], shape: tuple[int, ...]) -> ErasedPixels | None:
        boxes = np.concatenate([boxes for _, boxes, _ in rounds])
        boxes = boxes[boxes[:, 3] * boxes[:, 4] > 0]
        if not len(boxes):
            return None
        boxes = boxes[boxes[:, 0].argsort()]
        values = _values_of(boxes, rounds, shape, self._conversion.array_type)
        lines = torch.from_numpy(_lines_of(boxes, shape))
        return ErasedPixels(lines, as_tensor(values, self._conversion.dtype))


def _values_of(
    boxes: Integers,
    rounds: Sequence[_Round],
    shape: tuple[int, ...],
    array_type: np.dtype[np.generic],
) -> Array:
    """Return the `[C, pixels]` values of boxes that are sorted by image, after all the rounds.

    The ops write them to blank images, a few at a time, just as they would write to the batch.
    """
    count, channels, *_ = shape
    erased = np.unique(boxes[:, 0])
    at_once = min(len(erased), max(1, _CANVAS_BYTES // math.prod(shape[1:]) // array_type.itemsize))
    canvas = np.empty((at_once, *shape[1:]), array_type)
    slots = np.zeros(count, np.int64)
    slots[erased] = np.arange(len(erased)) % at_once
    values, start = np.empty((channels, boxes[:, 3] @ boxes[:, 4]), array_type), 0
    for first in range(0, len(erased), at_once):
        is_on_canvas = np.zeros(count, bool)
        is_on_canvas[erased[first : first + at_once]] = True
        for op, own, noise_seeds in rounds:
            op.apply(canvas, slots, own[is_on_canvas[own[:, 0]]], noise_seeds)
        for row, top, left, high, wide in boxes[is_on_canvas[boxes[:, 0]]].tolist():
            box = values[:, start : start + high * wide].reshape(channels, high, wide)
            box[...] = canvas[slots[row], :, top : top + high, left : left + wide]
            start += high * wide
    return values


def _lines_of(boxes: Integers, shape: tuple[int, ...]) -> Integers:
    """Return `ErasedPixels.lines` for boxes, which are given as `EraseOp.draw` gives them."""
    _, channels, height, width = shape
    heights = boxes[:, 3]
    row, top, left, _, lengths = boxes.repeat(heights, axis=0).T
    line_in_box = np.arange(len(row)) - (heights.cumsum() - heights).repeat(heights)
    in_batch = (row * channels * height + top + line_in_box) * width + left
    return np.stack([lengths, in_batch - (lengths.cumsum() - lengths)])
