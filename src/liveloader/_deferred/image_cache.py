"""The cache's entries for opened files: their decoded pixels, or a resize of those."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from .._kernels.codes import SLACK
from .._types import Array, CacheReader

_MIN_SIGHTINGS, _MIN_SHARE, _MAX_FILES = 4, 0.4, 4096
_MAX_GROWTH = 4
"""The factor by which a resize may enlarge an image, and still be worth its room."""


class ImageKey(NamedTuple):
    """The name of some pixels, and the hash of the file's bytes that they were made from."""

    name: str
    version: str

    def then(self, operation: str) -> ImageKey:
        return ImageKey(f"{self.name}\0{operation}", self.version)


class ImageCache:
    """A cache of pixels, which also tells the resizes that will be asked for again.

    An entry's key spells out how it was made, so a wrong guess costs room and nothing else.
    """

    def __init__(self, entries: CacheReader) -> None:
        self._entries = entries
        self._files: Counter[str] = Counter()
        self._resizes: Counter[object] = Counter()

    @property
    def has_room(self) -> bool:
        return not self._entries.is_full

    def get(self, key: ImageKey) -> Array | None:
        """Return an entry's read-only bytes, with `SLACK` after them."""
        return self._entries.get(*key, lambda size: np.empty(size + SLACK, np.uint8)[:size])

    def put(self, key: ImageKey, data: Array) -> None:
        self._entries.put(*key, data)

    def count_file(self, mode: str) -> None:
        if self._files.total() >= _MAX_FILES:  # a pipeline may change, as in progressive resizing
            self._files.clear()
            self._resizes.clear()
        self._files[mode] += 1

    def will_repeat(self, mode: str, old: tuple[int, int], new: tuple[int, int], kind: int) -> bool:
        """Count a resize of a whole file, and return whether most files get one like it."""
        rules = new, ("short", min(new)), ("long", max(new)), round(old[0] / new[0], 2)
        seen = [(mode, kind, rule) for rule in rules]
        self._resizes.update(seen)
        most = max(map(self._resizes.__getitem__, seen))
        is_usual = most >= max(_MIN_SIGHTINGS, _MIN_SHARE * self._files[mode])
        return is_usual and new[0] * new[1] <= _MAX_GROWTH * old[0] * old[1]
