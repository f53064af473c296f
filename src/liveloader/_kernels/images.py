"""The dense kernel, which turns stored images into a batch in one call.

Each image is first arranged (padded, cropped, flipped, split into planes) in a scratch buffer that
stays in the cache, and then converted in one pass that writes the batch from front to back.

The loops are plain and few on purpose: every user waits once for them to compile.
"""

from __future__ import annotations

import numpy as np

from .._types import Array, Integers
from . import simd
from .hashing import GOLDEN, stream, uniform
from .jit import helper, kernel
from .simd import VECTOR

FIRST, STOP, IS_LAST, START, CHOICES, SPACING = range(6)
"""The columns of `moves`, whose rows are the pipeline's moves, last first.

A move acts on one axis, `pixels[FIRST:STOP]`. Under choice `k` of its `CHOICES`, pixel `i` of its
output is pixel `maps[START + k * SPACING + i]` of its input, or the fill if that is negative.
"""

# Unsigned indices spare Numba's test for a negative one, which keeps loops from vectorising.
_u = np.uint64


@helper
def _trace(moves: Integers, maps: Integers, choices: Integers, pixels: Integers) -> bool:
    """Trace the output's rows and columns to the stored image. Return whether any is fill."""
    signs = move = 0
    while move < moves.shape[0]:
        start = moves[move, START] + choices[move] * moves[move, SPACING]
        i, stop = moves[move, FIRST], moves[move, STOP]
        if moves[move, IS_LAST]:
            start -= i
            while i < stop:
                pixels[_u(i)] = maps[_u(start + i)]
                signs |= pixels[_u(i)]
                i += 1
        while i < stop:
            if pixels[_u(i)] >= 0:
                pixels[_u(i)] = maps[_u(start + pixels[_u(i)])]
                signs |= pixels[_u(i)]
            i += 1
        move += 1
    return signs < 0


@helper
def _arrange(
    source: Array, origin: int, layout: Integers, ys: Integers, xs: Integers, image: Array
) -> None:
    """Copy the pixels at `ys` × `xs` into the planes of `image`, leaving the fill as it is."""
    channel_stride, y_stride, x_stride = layout[3], layout[4], layout[5]
    width, plane = xs.size, ys.size * xs.size
    interleaved = (image.size == 3 * plane) & (channel_stride == 1) & (x_stride == 3)
    x = run_start = run_stop = step = 0
    while x < width:
        if xs[_u(x)] < 0:
            x += 1
            continue
        if x >= run_stop:  # find the columns from here on that are neighbours in the source too
            run_start, run_stop = x, x + 1
            step = -1 if run_stop < width and xs[_u(run_stop)] < xs[_u(x)] else 1
            while run_stop < width and xs[_u(run_stop)] == xs[_u(run_stop - 1)] + step >= 0:
                run_stop += 1
        wide = (run_stop - run_start >= VECTOR) & (interleaved | (x_stride == 1))
        if wide & (x + VECTOR > run_stop):
            x = run_stop - VECTOR  # the last strip overlaps the one before it
        at, to = origin + xs[_u(x + VECTOR - 1 if wide & (step < 0) else x)] * x_stride, x
        x += VECTOR if wide else 1

        if wide & interleaved:
            if step < 0:
                simd.split_rgb_backwards(source, at, ys, y_stride, image, to, width)
            else:
                simd.split_rgb_forwards(source, at, ys, y_stride, image, to, width)
            continue
        while to < image.size:
            if not wide:
                simd.copy_column(source, at, ys, y_stride, image, to, width)
            elif step < 0:
                simd.copy_backwards(source, at, ys, y_stride, image, to, width)
            else:
                simd.copy_forwards(source, at, ys, y_stride, image, to, width)
            at, to = at + channel_stride, to + plane


@helper
def _normalise(
    image: Array, formula: Array, out: Array, to: int, streaming: bool, source: Array, upcoming: int
) -> None:
    """Convert `image` into `out[to:]`, while the next one is on its way from memory."""
    plane = image.size // (formula.size // 3)
    at = 0
    while at < image.size:
        terms, blocks = at // plane * 3, (plane - at % plane) // VECTOR
        if (blocks == 0) | (streaming & ((to + at) % VECTOR != 0)):
            simd.normalise_singles(image, at, 1, formula, terms, out, to, source, upcoming)
            at += 1
        elif streaming:
            simd.normalise_streaming(image, at, blocks, formula, terms, out, to, source, upcoming)
            at += blocks * VECTOR
        else:
            simd.normalise_blocks(image, at, blocks, formula, terms, out, to, source, upcoming)
            at += blocks * VECTOR


@kernel
def augment(
    source: Array,
    layout: Integers,
    rows: Integers,
    slots: Integers,
    positions: Integers,
    seed: int,
    choices: Integers,
    moves: Integers,
    odds: Array,
    maps: Integers,
    fill: Array,
    formula: Array | None,
    table: Array,
    out: Array,
    streaming: bool,
    height: int,
    pixels: Integers,
    image: Array,
) -> None:
    """Write stored image `rows[i]`, moved and converted, as image `slots[i]` of the flat `out`.

    Without `slots` they are written in turn. `layout` holds the number of stored images, the offset
    of the first in the flat `source`, and the strides of image, channel, y and x. Each image draws
    its `choices` from `seed` and its slot's entry in `positions`: the second of two with
    probability `odds`, or evenly where that is negative. Without positions, `choices` are used as
    given. Values pass through `formula` (three terms a channel) or `table` (256 entries a channel),
    whichever is not empty, if any. `pixels` (height + width) and `image` are scratch.
    """
    count, first, image_stride = layout[0], layout[1], layout[2]
    ys, xs = pixels[:height], pixels[height:]
    plane = ys.size * xs.size
    streaming &= out.ctypes.data % 64 == 0

    for i in range(rows.size):
        row, slot = rows[i] + count * (rows[i] < 0), slots[i] if slots.size else i
        to = slot * image.size
        if (row < 0) | (row >= count) | (to < 0) | (to + image.size > out.size):
            raise IndexError("a row or slot is out of range")
        if positions.size:
            state = stream(seed, positions[slot])
            for move in range(odds.size):
                state += GOLDEN
                drawn = uniform(state)
                evenly = np.int64(drawn * moves[move, CHOICES])
                choices[move] = evenly if odds[move] < 0 else drawn < odds[move]
        if _trace(moves, maps, choices, pixels):
            for channel in range(fill.size):
                value = fill[channel]
                for at in range(plane):
                    image[_u(channel * plane + at)] = value
        _arrange(source, first + row * image_stride, layout, ys, xs, image)

        if formula is not None:  # noqa: SIM102 (Numba drops this branch only if it stands alone)
            if formula.size:
                upcoming = first + rows[(i + 1) % rows.size] * image_stride
                _normalise(image, formula, out, to, streaming, source, upcoming)
                continue
        if table.size:
            for channel in range(fill.size):
                for at in range(channel * plane, (channel + 1) * plane):
                    out[_u(to + at)] = table[_u(channel * 256 + image[_u(at)])]
        else:
            for at in range(image.size):
                out[_u(to + at)] = image[_u(at)]
    simd.fence(out)
