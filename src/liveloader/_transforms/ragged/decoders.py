"""Decoding the images that the kernel does not take, as RGB with Pillow's pixels."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import math
from typing import Any

import numpy as np

from ..._types import Array

_JPEG = b"\xff\xd8\xff"


@functools.cache
def _simplejpeg() -> Any:
    try:
        return importlib.import_module("simplejpeg")
    except ImportError:
        return None


def max_pixels() -> float:
    """Return the size above which Pillow warns or refuses."""
    from PIL import Image

    return math.inf if Image.MAX_IMAGE_PIXELS is None else Image.MAX_IMAGE_PIXELS


def decode(data: bytes) -> Array:
    """Return `[H, W, 3]` pixels, or raise what Pillow would.

    simplejpeg takes progressive JPEGs, since Pillow would hold the GIL while it copies them twice.
    """
    if data.startswith(_JPEG) and (library := _simplejpeg()):
        # It complains of any damage, and what becomes of that is for Pillow to say.
        with contextlib.suppress(ValueError, KeyError):
            height, width, colours, _ = library.decode_jpeg_header(data)
            if colours in ("Gray", "YCbCr") and height * width <= max_pixels():
                pixels: Array = library.decode_jpeg(
                    data, "RGB", fastdct=False, fastupsample=False, strict=True
                )
                return pixels
    return decode_with_pillow(data)


def decode_with_pillow(data: bytes) -> Array:
    from PIL import Image

    with Image.open(io.BytesIO(data)) as opened:
        return np.asarray(opened.convert("RGB"))
