"""The record of a resize."""

from __future__ import annotations

from .._compat.versions import is_older
from .._kernels import codes
from .._util.stopwatch import RESIZING, timed
from .kernels import kernels
from .records import (
    Box,
    Computed,
    DerivedRecord,
    ImageRecord,
    Window,
    allocate,
    cache_entry,
    cached_window,
)
from .scope import current

FILTERS = {
    0: (codes.NEAREST, 1.0),
    1: (codes.LANCZOS, 3.0),
    2: (codes.BILINEAR, 1.0),
    3: (codes.BICUBIC, 2.0),
    4: (codes.BOX, 0.5),
    5: (codes.HAMMING, 1.0),
}
"""The code and the radius of each of Pillow's filters, by its number."""
_MAY_GO_DOWN_FIRST = not is_older("PIL", "13")


class Resized(Computed, DerivedRecord):
    def __init__(self, source: ImageRecord, size: tuple[int, int], resample: int) -> None:
        super().__init__(source, source.mode, size)
        self._kind, self._radius = FILTERS[resample]
        self.key = source.key and source.key.then(f"resize {size} {resample}")
        self.file_size: tuple[int, int] = getattr(source, "file_size", source.size)
        """The size before this resize, and before any that it directly follows."""

    @timed(RESIZING)
    def compute(self, box: Box, keep: bool) -> tuple[Box, Window]:
        scope = current.scope
        if scope is None or scope.cache is None or self.key is None or not keep:
            return box, self._resized(box, keep)
        cache = scope.cache
        repeats = cache.will_repeat(self.mode, self.file_size, self.size, self._kind)
        if held := cached_window(self, cache.get(self.key)):
            scope.counts["cached"] += 1
            return held
        if not (repeats and cache.has_room):
            return box, self._resized(box, keep)
        box = (0, 0, *self.size)
        window = self._resized(box, keep=False)
        cache.put(self.key, cache_entry(self, window))
        return box, window

    def _inputs(self, axis: int, begin: int, count: int) -> tuple[int, int, int]:
        """Return the first input that some outputs need, how many, and the size of their taps."""
        length, size = self.source.size[axis], self.size[axis]
        if length == size:
            return begin, count, 0
        step = length / size
        reach = max(step, 1.0) * self._radius + 2
        low, high = (
            max(0, int(begin * step - reach)),
            min(length, int((begin + count) * step + reach)),
        )
        return low, high - low, int(count * (24 * reach + 4)) + 16

    def _resized(self, box: Box, keep: bool) -> Window:
        left, top, width, height = box
        (old_width, old_height), (new_width, new_height) = self.source.size, self.size
        (x, wide, across), (y, high, down) = (
            self._inputs(0, left, width),
            self._inputs(1, top, height),
        )
        address, y_step, plane_step, owner = self.source.window(x, y, wide, high, keep)
        channels = self.channels
        scratch, _scratch = allocate(max(down, across + 64 * (wide + width + 256)))
        # The order of the passes decides the rounding.
        shrinks_most = old_height - new_height > max(0, 2 * (old_width - new_width))
        for is_across in (False, True) if shrinks_most and _MAY_GO_DOWN_FIRST else (True, False):
            if not (across if is_across else down):
                continue
            source, _source = (address, y_step, plane_step, wide, high, channels), owner
            wide, high = (width, high) if is_across else (wide, height)
            y_step, plane_step = wide, wide * high
            address, owner = allocate(plane_step * channels)
            if is_across:
                span = old_width, x, new_width, left, left + width
                kernels.resize_across(*source, address, self._kind, codes.PILLOW, *span, scratch)
            else:
                span = old_height, y, new_height, top, top + height
                kernels.resize_down(*source, address, self._kind, codes.PILLOW, *span, scratch)
        return address, y_step, plane_step, owner
