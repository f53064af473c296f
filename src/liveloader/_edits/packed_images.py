"""A Pillow image of any mode as one array of bytes. Saved states hold it, so it is a stored format.

a Python literal: (mode, size, palette's mode, palette, info) | a newline | `tobytes()`
"""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from .._types import Array

_LITERALS = (bytes, str, int)


def pack_image(image: Any) -> Array:
    """Return an image's pixels, its palette, and plain metadata such as EXIF and transparency."""
    image = image.copy()  # which loads it, and gives the palette its final form
    mode = image.palette.mode if image.palette else None
    palette = mode and bytes(image.getpalette(mode))
    info = {k: v for k, v in image.info.items() if type(k) is str and _is_literal(v)}
    header = ascii((image.mode, image.size, mode, palette, info))
    return np.frombuffer(header.encode() + b"\n" + image.tobytes(), np.uint8).copy()


def unpack_image(packed: Array) -> Any:
    from PIL import Image

    header, _, pixels = packed.tobytes().partition(b"\n")
    mode, size, palette_mode, palette, info = ast.literal_eval(header.decode())
    image = Image.frombytes(mode, size, pixels)
    if palette_mode is not None:
        image.putpalette(palette, palette_mode)
    image.info = info
    return image


def _is_literal(value: Any) -> bool:
    return all(type(each) in _LITERALS for each in (value if type(value) is tuple else [value]))
