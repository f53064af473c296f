"""Examples on which each family of kernels must give the installed Pillow's bytes.

Builds of Pillow round differently, so a family that fails here is never used.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from .scope import Scope, current

_SLANT = (0.9, 0.31, -2.5, -0.27, 1.1, 3.2, 0.002, -0.001)


def agrees_with_pillow(family: str) -> bool:
    """Run a family's examples in Pillow and deferred. Pillow's methods must be patched."""
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (45, 37, 3), np.uint8)
    results = []
    try:
        for current.scope in (None, Scope()):
            examples = _examples(family, Image.fromarray(noise))
            results.append([(each.size, each.tobytes()) for each in examples])
    finally:
        current.scope = None
    return results[0] == results[1]


def _examples(family: str, image: Any) -> Iterator[Any]:
    from PIL import Image, ImageFilter, features

    if family == "layout":
        yield from map(image.crop((-2, 3, 30, 50)).transpose, Image.Transpose)
    elif family == "resample":
        for kind in range(6):
            yield from (image.resize(size, kind) for size in ((23, 61), (35, 11)))
    elif family == "colour":
        yield from (image.convert("L"), hsv := image.convert("HSV"), hsv.convert("RGB"))
        for first in (Image.new("RGB", image.size, (9, 99, 199)), image.rotate(180)):
            yield from (Image.blend(first, image, alpha) for alpha in (0.37, 1.61))
    elif family == "filters":
        yield from map(image.filter, map(ImageFilter.GaussianBlur, (0.4, 1.7)))
        yield from map(image.filter, (ImageFilter.BoxBlur(1.3), ImageFilter.SMOOTH))
    elif family == "warps":
        for method in (Image.Transform.AFFINE, Image.Transform.PERSPECTIVE):
            yield from (image.transform((40, 41), method, _SLANT, kind) for kind in (0, 2, 3))
    elif features.check_codec("jpg"):
        for subsampling in range(3):
            image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
            yield Image.open(file).convert("RGB")
