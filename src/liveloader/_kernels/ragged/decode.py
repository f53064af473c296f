"""The kernels that find the JPEGs among a batch's files, and that decode a box of one."""

from __future__ import annotations

from ..addresses import signed_longs_at
from ..codes import (
    ADDRESS,
    CHANNEL_STEP,
    CHANNELS,
    COLUMNS,
    DECODING_SCRATCH,
    ENCODED,
    FILE,
    FILE_SIZE,
    HEIGHT,
    PLACE,
    UNOPENED,
    WIDTH,
    X_STEP,
    Y_STEP,
)
from ..jit import as_helper, kernel
from ..jpeg.decode import check_jpeg, decode_jpeg

_check, _decode = as_helper(check_jpeg), as_helper(decode_jpeg)


@kernel
def open_files(table: int, count: int, max_pixels: float) -> None:
    """Describe the images that `run` can decode, and mark the others as unopened."""
    for n in range(count):
        image = signed_longs_at(table + 8 * COLUMNS * n)
        checked = _check(image[FILE], image[FILE_SIZE]) if image[FILE_SIZE] > 0 else 0
        height, width = checked >> 2 & 0xFFFF, checked >> 18 & 0xFFFF
        image[ADDRESS], image[HEIGHT], image[WIDTH], image[CHANNELS] = 0, height, width, 3
        image[Y_STEP], image[X_STEP] = width, 1
        image[CHANNEL_STEP] = height * width if checked & 3 == 3 else 0
        image[PLACE] = ENCODED if checked and height * width <= max_pixels else UNOPENED
        image[DECODING_SCRATCH] = (checked >> 34) + 64


@kernel
def run(source_at: int, target_at: int, parameters_at: int, scratch: int) -> int:
    """Decode a box. This fails if the data is so irregular that only Pillow can say its pixels."""
    source, out = signed_longs_at(source_at), signed_longs_at(target_at)[ADDRESS]
    top, left = divmod(source[ADDRESS], source[Y_STEP])
    box = left, top, source[WIDTH], source[HEIGHT]
    return _decode(source[FILE], source[FILE_SIZE], *box, out, (scratch + 63) & -64)
