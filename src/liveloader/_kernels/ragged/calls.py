"""Recording the kernel calls of a batch, and then making them one image after the other.

So a whole batch releases the GIL once, and an image stays in the processor's cache from its
decoding to its last step.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._types import Array, Integers
from ..addresses import call_at, signed_longs_at
from ..codes import (
    ADDRESS,
    CALL_COLUMNS,
    CHANNEL_STEP,
    CHANNELS,
    COLUMNS,
    ENCODED,
    FIRST_BUFFER,
    FUNCTION,
    HEIGHT,
    PARAMETERS,
    PLACE,
    ROW,
    SECOND_BUFFER,
    SOURCE,
    TARGET,
    WIDTH,
    WITH_SLACK,
    WITHOUT_SLACK,
    X_STEP,
    Y_STEP,
)
from ..jit import helper, kernel, short_kernel


@helper
def _add(
    call: Integers, function: int, row: int, parameters: int, image: Integers, height: int,
    width: int,
) -> None:  # fmt: skip
    """Write a call whose source is `image`, which then becomes its target."""
    call[FUNCTION], call[ROW], call[PARAMETERS] = function, row, parameters
    for column in range(COLUMNS):
        call[SOURCE + column] = image[column]
    image[PLACE] = SECOND_BUFFER if image[PLACE] == FIRST_BUFFER else FIRST_BUFFER
    image[ADDRESS], image[HEIGHT], image[WIDTH] = 0, height, width
    image[Y_STEP], image[X_STEP], image[CHANNEL_STEP] = width, 1, height * width
    for column in range(COLUMNS):
        call[TARGET + column] = image[column]


@helper
def _add_decoding(call: Integers, decode: int, row: int, image: Integers) -> None:
    """Write the call that decodes what crops have left of an image. Its flips stay to be done."""
    height, width, channels = image[HEIGHT], image[WIDTH], image[CHANNELS]
    is_upturned, is_mirrored, is_grey = (
        image[Y_STEP] < 0,
        image[X_STEP] < 0,
        not image[CHANNEL_STEP],
    )
    if is_upturned:
        image[ADDRESS] += (height - 1) * image[Y_STEP]
    if is_mirrored:
        image[ADDRESS] -= width - 1
    image[Y_STEP], image[X_STEP], image[CHANNELS] = abs(image[Y_STEP]), 1, 1 if is_grey else 3
    _add(call, decode, row, 0, image, height, width)
    image[CHANNELS] = channels
    if is_grey:
        image[CHANNEL_STEP] = 0
    if is_upturned:
        image[ADDRESS], image[Y_STEP] = (height - 1) * width, -width
    if is_mirrored:
        image[ADDRESS], image[X_STEP] = image[ADDRESS] + width - 1, -1


@short_kernel
def record(
    table: Array, rows: Integers, sizes: Array, functions: tuple[int, int, int], parameters: Array,
    out: int, calls: Array,
) -> tuple[int, int]:  # fmt: skip
    """Write a call for each of the `rows`, after those that decode and arrange its source.

    `functions` are the addresses of its kernel, of `decode` and of `arrange`. `sizes` holds the
    targets' heights and widths, or nothing to keep them. Targets lie end to end from `out`, unless
    that is 0. Returns the number of calls, and the bytes of the largest image in a buffer.
    """
    (function, decode, arrange), count, largest = functions, 0, 0
    for n in range(len(rows)):
        row = rows[n]
        image, first = table[row], count
        height, width = image[HEIGHT], image[WIDTH]
        if image[PLACE] == ENCODED:
            _add_decoding(calls[count], decode, row, image)
            count += 1
        if function != arrange and (image[X_STEP] != 1 or image[PLACE] == WITHOUT_SLACK):
            _add(calls[count], arrange, row, 0, image, height, width)
            count += 1
        if count > first:
            largest = max(largest, image[CHANNELS] * height * width)
        if sizes.size:
            height, width = sizes[0, n], sizes[1, n]
        own: Any = np.int64(parameters[n].ctypes.data) if parameters.size else 0
        _add(calls[count], function, row, own, image, height, width)
        if out:
            image[ADDRESS] = calls[count, TARGET + ADDRESS] = out
            image[PLACE] = calls[count, TARGET + PLACE] = WITH_SLACK
            out += image[CHANNELS] * height * width
        else:
            largest = max(largest, image[CHANNELS] * height * width)
        count += 1
    return count, largest


@kernel
def run(calls: Array, order: Integers, first_buffer: int, second_buffer: int, scratch: int) -> int:
    """Make the calls in the given order. Return how many succeeded before one failed."""
    for n in range(len(order)):
        at = np.int64(calls.ctypes.data) + 8 * CALL_COLUMNS * order[n]
        call = signed_longs_at(at)
        for image in (SOURCE, TARGET):
            if call[image + PLACE] <= SECOND_BUFFER:
                is_first = call[image + PLACE] == FIRST_BUFFER
                call[image + ADDRESS] += first_buffer if is_first else second_buffer
                call[image + PLACE] = WITH_SLACK
        arguments = at + 8 * SOURCE, at + 8 * TARGET, call[PARAMETERS], scratch
        if not call_at(call[FUNCTION], arguments):
            return n
    return len(order)
