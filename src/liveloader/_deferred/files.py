"""The record of an opened file, and the decision whether its decoding may wait.

Pillow raises a damaged file's error at `load()`, where people catch it. So decoding waits only if
it cannot fail: for a JPEG that our decoder has checked, or a file that the cache has seen decoded.
"""

from __future__ import annotations

import copy
import io
import os
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from .._compat.pillow import finish_loading
from .._util.stopwatch import DECODING, OPENING, timed
from .events import BY_KERNEL, BY_PILLOW
from .image_cache import ImageKey
from .kernels import can_run, kernels
from .records import (
    CHANNELS,
    Box,
    Computed,
    Planes,
    Window,
    address_of,
    allocate,
    cache_entry,
    cached_window,
)
from .scope import Scope, current

_CLASSES = {("PIL.JpegImagePlugin", "JpegImageFile"), ("PIL.PngImagePlugin", "PngImageFile")}
_MAX_BYTES = 256 << 20
_WHOLE_DECODES = 64
_NOTHING = np.empty(0, np.uint8)


class OpenedFile(Computed):
    """The pixels of a file's bytes, perhaps converted to another mode."""

    def __init__(
        self, data: bytes, kind: type, mode: str, size: tuple[int, int], key: ImageKey | None
    ) -> None:
        self.mode, self.size, self.channels, self.key = mode, size, CHANNELS.get(mode, 0), key
        self._data, self._kind = data, kind
        self._may_be_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
        self.scratch = 0
        """The working memory that our decoder needs, or 0 if only Pillow can decode the file."""
        self.decoded: Any = None
        """Pillow's image of the file, once there is one. Nobody else may see it."""
        self.palette: bytes | None = None
        self._first: Box | None = None

    def is_unchanged(self, image: Any) -> bool:
        """Return whether an image of this record still has the file's mode and palette."""
        palette = image.palette and bytes(image.palette.palette)
        return image.mode == self.mode and palette == self.palette

    def converted(self, mode: str) -> OpenedFile:
        """Return the record of this file as Pillow converts it to one of the kernels' modes."""
        key = self.key and self.key.then(mode)
        converted = OpenedFile(self._data, self._kind, mode, self.size, key)
        converted.decoded, converted._may_be_truncated = self.decoded, self._may_be_truncated
        return converted

    def window(self, left: int, top: int, width: int, height: int, keep: bool = True) -> Window:
        box = left, top, width, height
        if self._first is None:
            self._first = box
        elif box != self._first and current.scope is not None:
            current.scope.whole_decodes = _WHOLE_DECODES
        return super().window(left, top, width, height, keep)

    def compute(self, box: Box, keep: bool) -> tuple[Box, Window]:
        scope, whole = current.scope, (0, 0, *self.size)
        if scope is None:
            return box, self._decode(box)
        if (cache := scope.cache) is not None and self.key is not None:
            if held := cached_window(self, cache.get(self.key)):
                scope.counts["cached"] += 1
                return held
            if keep and cache.has_room:
                cache.put(self.key, cache_entry(self, window := self._decode(whole)))
                return whole, window
        if scope.whole_decodes:
            scope.whole_decodes, box = scope.whole_decodes - 1, whole
        return box, self._decode(box)

    @timed(DECODING)
    def _decode(self, box: Box) -> Window:
        left, top, width, height = box
        counts = current.scope.counts if current.scope else Counter()
        counts["decoded"] += 1
        if self.scratch:
            planes, (scratch, _owner) = (
                Planes.empty(self.mode, box[2:]),
                allocate(self.scratch + 64),
            )
            source = address_of(self._data), len(self._data)
            if kernels.decode_jpeg(*source, *box, planes.address, (scratch + 63) & -64):
                counts[BY_KERNEL] += 1
                return planes.whole()
        counts[BY_PILLOW] += 1
        outer, current.scope = current.scope, None
        try:
            image = self._by_pillow()
            if box[2:] != self.size:
                image = image.crop((left, top, left + width, top + height))
            return Planes.of_image(image).whole()
        finally:
            current.scope = outer

    def _by_pillow(self) -> Any:
        if self.decoded is None:
            with warnings.catch_warnings():  # the user's own call of open() has given them
                warnings.simplefilter("ignore")
                opened = self._kind(io.BytesIO(self._data))  # and has checked the size
            # The user may have allowed truncated files only while loading this one.
            is_revoked = self._may_be_truncated and not ImageFile.LOAD_TRUNCATED_IMAGES
            try:
                if is_revoked:
                    ImageFile.LOAD_TRUNCATED_IMAGES = True
                opened.load()
            finally:
                if is_revoked:
                    ImageFile.LOAD_TRUNCATED_IMAGES = False
            self.decoded = opened
        if self.decoded.mode != self.mode:
            self.decoded = self.decoded.convert(self.mode)
        return self.decoded

    def in_pillow(self) -> Any:
        if self.channels and (self.decoded is None or self.key is not None):
            return super().in_pillow()
        outer, current.scope = current.scope, None
        try:
            return self._by_pillow().copy()
        finally:
            current.scope = outer


@timed(OPENING)
def defer_loading(scope: Scope, image: Any, load: Callable[[Any], Any]) -> OpenedFile | None:
    """Do all that `load(image)` does but make the pixels. Return None if Pillow must load it."""
    kind = type(image)
    is_known = (kind.__module__, kind.__name__) in _CLASSES and len(image.tile) == 1
    if not is_known or image.decoderconfig or getattr(image, "n_frames", 1) != 1:
        return None
    is_jpeg, cache = kind.format == "JPEG", scope.cache
    if not ((is_jpeg or cache) and can_run(scope, "layout") and (data := _bytes_of(image))):
        return None
    address = address_of(data)
    file = OpenedFile(
        data, kind, image.mode, image.size, _key(image, address, len(data)) if cache else None
    )
    scope.counts["files"] += 1
    if cache is not None:
        cache.count_file(image.mode)
    if is_jpeg and can_run(scope, "jpeg"):
        checked = kernels.check_jpeg(address, len(data))
        found = (checked >> 18 & 0xFFFF, checked >> 2 & 0xFFFF), checked & 3
        if found == (file.size, file.channels):
            file.scratch = max(1, checked >> 34)
            finish_loading(image)
            return file
    if cache is None or file.key is None:
        return None
    is_sound = file.key.then("decodes")
    if cache.get(is_sound) is not None:
        if image.palette:
            image.im = Image.new("P", (1, 1), None).im
            Image.Image.load(image)  # which puts the palette into its final form
            file.palette = bytes(image.palette.palette)
        finish_loading(image)
        return file
    metadata = _metadata(image)
    before = copy.deepcopy(metadata)
    load(image)
    if metadata == before:  # a PNG may have more of it after its pixels
        cache.put(is_sound, _NOTHING)
    file.decoded, file.palette = image.copy(), image.palette and bytes(image.palette.palette)
    return file


def _bytes_of(image: Any) -> bytes | None:
    try:
        image.fp.seek(0, os.SEEK_END)
        size = image.fp.tell()
        image.fp.seek(0)
        data = image.fp.read(size) if size <= _MAX_BYTES else None
    except Exception:  # Pillow will meet the same, if it matters
        return None
    return data if type(data) is bytes and len(data) == size else None


def _key(image: Any, address: int, size: int) -> ImageKey:
    out, digest = allocate(64)
    kernels.digest(address, size, out)
    version = digest.data[:64].hex()
    path = image.filename or version
    return ImageKey(
        f"{path!r} {image.mode} {image.size} {ImageFile.LOAD_TRUNCATED_IMAGES}", version
    )


def _metadata(image: Any) -> list[Any]:
    stream = getattr(image, "png", None)
    return [image.info, getattr(image, "private_chunks", None), stream and stream.im_text]
