"""Pillow's private names: an image's core, and what loading a file leaves behind.

None of these is used unless `why_unusable` has returned None.
"""

from __future__ import annotations

import operator
import sys
from typing import Any

from .versions import obstacle

core_of = operator.attrgetter("_im")
"""The object that holds an image's pixels, or None if its file is not loaded yet."""


def why_unusable() -> str | None:
    """Return why images of the imported Pillow cannot be deferred, or None if they can."""
    return obstacle("PIL", sys.modules["PIL.Image"].Image(), "_im", "_new", "_mode")


def derived(image: Any, core: Any) -> Any:
    """Return a new image on `core`, with the metadata that Pillow passes on from `image`."""
    return image._new(core)


def finish_loading(image: Any) -> None:
    """Leave an opened JPEG or PNG as `load()` does, apart from its pixels."""
    if getattr(image, "png", None) is not None:
        image._text, image.png = image.png.im_text, None
    if getattr(image, "_exclusive_fp", False):
        image.fp.close()
    image.tile, image.readonly, image.map, image.fp = [], 0, None, None
