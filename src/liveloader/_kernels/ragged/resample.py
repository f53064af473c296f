"""The resample kernel: antialiased resizing, across and then down, in fixed point."""

from __future__ import annotations

from ..addresses import doubles_at, signed_longs_at
from ..codes import ADDRESS, CHANNEL_STEP, CHANNELS, HEIGHT, SLACK, WIDTH, Y_STEP
from ..jit import as_helper, kernel
from ..planar.resample import resize_across, resize_down

_across, _down = as_helper(resize_across), as_helper(resize_down)


@kernel
def run(source_at: int, target_at: int, parameters_at: int, scratch: int) -> int:
    """Resize an image. The parameters are the filter and the library."""
    source, target = signed_longs_at(source_at), signed_longs_at(target_at)
    kind, library = int(doubles_at(parameters_at)[0]), int(doubles_at(parameters_at)[1])
    at, y_step, plane_step = source[ADDRESS], source[Y_STEP], source[CHANNEL_STEP]
    height, width, channels = source[HEIGHT], source[WIDTH], source[CHANNELS]
    out, new_height, new_width = target[ADDRESS], target[HEIGHT], target[WIDTH]
    free = (scratch + channels * height * new_width + 2 * SLACK) & -SLACK
    goes_down = height != new_height or width == new_width  # where no side changes, that copies
    if width != new_width:
        between = scratch if goes_down else out
        _across(
            at, y_step, plane_step, width, height, channels, between,
            kind, library, width, 0, new_width, 0, new_width, free,
        )  # fmt: skip
        at, y_step, plane_step = between, new_width, height * new_width
    if goes_down:
        _down(
            at, y_step, plane_step, new_width, height, channels, out,
            kind, library, height, 0, new_height, 0, new_height, free,
        )  # fmt: skip
    return 1
