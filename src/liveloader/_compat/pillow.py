"""Pillow's private names: an image's core, and what loading a file leaves behind.

None of these is used unless `why_unusable` has returned None.
"""

from __future__ import annotations

import operator
from typing import Any

from .versions import obstacle

core_of = operator.attrgetter("_im")
"""The object that holds an image's pixels, or None if its file is not loaded yet."""
OPEN_METHOD = "_open"
"""The method of a format's class that parses a file's header."""


def why_unusable() -> str | None:
    """Return why images of the imported Pillow cannot be deferred, or None if they can."""
    import PIL.JpegImagePlugin

    names = "_im", "_new", "_mode", "_size"
    of_files = f"JpegImagePlugin.JpegImageFile.{OPEN_METHOD}", "ImageFile._Tile._replace"
    return obstacle("PIL", PIL.Image.Image(), *names) or obstacle("PIL", PIL, *of_files)


def derived(image: Any, core: Any) -> Any:
    """Return a new image on `core`, with the metadata that Pillow passes on from `image`."""
    return image._new(core)


def is_closed(image: Any) -> bool:
    return type(core_of(image)).__name__ == "DeferredError"


def finish_loading(image: Any) -> None:
    """Leave an opened JPEG or PNG as `load()` does, apart from its pixels."""
    if getattr(image, "png", None) is not None:
        image._text, image.png = image.png.im_text, None
    if getattr(image, "_exclusive_fp", False):
        image.fp.close()
    image.tile, image.readonly, image.map, image.fp = [], 0, None, None


def resize_header(image: Any, size: tuple[int, int]) -> None:
    """Give a file that was just opened another size."""
    image._size = size
    image.tile = [tile._replace(extents=(0, 0, *size)) for tile in image.tile]
