"""Going between Pillow's images and records.

A deferred image is an object of Pillow's own class, with a record where Pillow keeps its core.
"""

from __future__ import annotations

import weakref
from typing import Any

from PIL import Image

from .._compat.frames import entry_into, users_line
from .._compat.pillow import core_of, derived, is_closed
from .._util.stopwatch import running
from .events import LOADED
from .kernels import can_run
from .records import CHANNELS, ImageRecord, Planes
from .scope import Scope, current

MAX_PIXELS = 1 << 26


def record_of(image: Any, family: str = "layout", *, adopt: bool = False) -> ImageRecord | None:
    """Load an image, and return its record if a family's kernels may work on it now.

    With `adopt`, an image that is not deferred is copied into a record, which slow calls repay.
    """
    scope = current.scope
    if scope is None:
        return None
    if core_of(image) is None:
        image.load()
    record = core_of(image)
    if isinstance(record, ImageRecord):
        is_plain = record.channels and record.mode == image.mode
        is_plain = is_plain and not (image.palette and image.palette.dirty)
        return record if is_plain and can_run(scope, family) else None
    if not (adopt and image.mode in CHANNELS and image.mode != "P" and is_sound(image.size)):
        return None
    is_pillows = type(image).__module__.startswith("PIL.")
    return Planes.of_image(image) if is_pillows and can_run(scope, family) else None


def is_sound(size: Any) -> bool:
    """Return whether this is the size of an image that is neither empty nor huge."""
    is_pair = type(size) is tuple and len(size) == 2 and type(size[0]) is type(size[1]) is int
    return is_pair and size[0] > 0 and 0 < size[0] * size[1] <= MAX_PIXELS


def image_of(record: ImageRecord, like: Any = None) -> Any:
    """Return a new deferred image, with the metadata of the image `like`."""
    image = derived(_BLANK if like is None else like, record)
    watch(current.scope, image)
    return image


def watch(scope: Scope | None, image: Any) -> None:
    if scope is not None and scope.images is not None:
        scope.images.append(weakref.ref(image))


def materialise(image: Any) -> None:
    """Give an image a real core, if it is deferred. From then on it is an ordinary image."""
    record = core_of(image)
    if isinstance(record, ImageRecord):
        if running.stopwatch and current.scope and (call := entry_into("PIL")):
            current.scope.counts[f"{LOADED}{call} ({users_line() or 'in a library'})"] += 1
        core, palette = core_of(record.in_pillow()), image.palette
        image.im = core
        if record.mode == "P" and palette and not palette.dirty:
            palette.dirty = 1
            Image.Image.load(image)


class DeferredPixelAccess:
    """What `load()` returns for a deferred image: its pixels, which are made at the first use."""

    # Each object has its own methods, which soon are Pillow's: loops over pixels call no Python.
    __slots__ = ("__getitem__", "__setitem__", "__weakref__")

    def __init__(self, image: Any) -> None:
        record, this = core_of(image), weakref.ref(self)

        def loaded() -> Any:
            # Pillow's own keeps the pixels of an image that is then closed or shrunk in place.
            is_gone = image.size != record.size or is_closed(image)
            source = record.in_pillow() if is_gone else image
            materialise(source)
            pixels = source.load()
            if (access := this()) is not None:
                access.__getitem__, access.__setitem__ = pixels.__getitem__, pixels.__setitem__
            return pixels

        self.__getitem__: Any = lambda xy: loaded()[xy]
        self.__setitem__: Any = lambda xy, colour: loaded().__setitem__(xy, colour)


_BLANK = Image.Image()
