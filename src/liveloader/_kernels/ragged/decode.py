"""The kernels that read a batch's files, find the JPEGs among them, and decode a box of one."""

from __future__ import annotations

from numba import types

from ..addresses import bytes_at, signed_longs_at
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
_open = types.ExternalFunction("fopen", types.intp(types.intp, types.intp))
_read = types.ExternalFunction("fread", types.intp(*[types.intp] * 4))
_has_failed = types.ExternalFunction("ferror", types.intc(types.intp))
_close = types.ExternalFunction("fclose", types.intc(types.intp))


@kernel
def read_files(table: int, count: int, mode: int, memory: int, room: int) -> int:
    """Read files end to end into `memory`, note where they lie, and return how many fit.

    At `mode` lie C strings: the mode of `fopen`, and then the paths. A file that cannot be read, or
    that comes first and does not fit, gets a size of -1.
    """
    path = mode
    for n in range(count):
        while bytes_at(path)[0]:
            path += 1
        path += 1
        image, size = signed_longs_at(table + 8 * COLUMNS * n), -1
        file = _open(path, mode)
        if file:
            size = _read(memory, 1, room, file)
            if _has_failed(file):
                size = -1
            _close(file)
        if size == room and n:
            return n
        image[FILE], image[FILE_SIZE] = memory, size if size < room else -1
        memory, room = memory + max(image[FILE_SIZE], 0), room - max(image[FILE_SIZE], 0)
    return count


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
