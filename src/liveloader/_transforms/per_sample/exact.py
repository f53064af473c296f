"""Running one ragged op on one of Pillow's images, for the specs' `exact` rules.

Such a rule has the library draw the parameters, and takes only what a kernel computes bit for bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._kernels import codes
from ..ragged.batch import RaggedImageBatch, ScratchMemory
from ..ragged.colour import JITTERS, Adjust
from ..ragged.geometry import Resize
from ..ragged.jpeg import with_slack
from ..ragged.ops import RaggedOp
from ..spec import Apply
from ..value_specs import ValueKind, image_kind

PILLOW_FILTERS = {codes.BILINEAR: 2, codes.BICUBIC: 3}
_scratch = ScratchMemory()


def on_pillow_rgb(
    function: Callable[[Any, Any], Any], is_quicker: Callable[[Any], bool] = lambda step: True
) -> Callable[[Any], Apply | None]:
    """Return an `exact` rule that calls `function(step, image)` on RGB images, else the step."""

    def apply(step: Any, image: Any) -> Any:
        is_rgb = image_kind(image) is ValueKind.PIL_IMAGE and image.mode == "RGB"
        return function(step, image) if is_rgb and agrees_with_pillow() else step(image)

    return lambda step: functools.partial(apply, step) if is_quicker(step) else None


def apply_to_pillow(op: RaggedOp, image: Any) -> Any:
    """Return what an op that draws nothing makes of an RGB image."""
    from PIL import Image

    _scratch.reset()
    source = with_slack(image.tobytes(), (image.height, image.width, 3))
    images = RaggedImageBatch.of_images([source], _scratch)
    op.apply(images, images.rows, None)
    (pixels,) = images.arrays(images.rows)
    result = Image.frombytes("RGB", pixels.shape[1::-1], pixels.data)
    result.info = image.info.copy()
    return result


@functools.cache
def agrees_with_pillow() -> bool:
    """Return whether the kernels round as this build of Pillow does. This loads Numba."""
    from PIL import Image
    from torchvision.transforms import functional

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 67, 3), np.uint8))
    pairs: list[tuple[RaggedOp, Any]] = [
        (Resize(size, None, kind, codes.PILLOW), image.resize(size[::-1], PILLOW_FILTERS[kind]))
        for size, kind in (((40, 90), codes.BILINEAR), ((70, 30), codes.BICUBIC))
    ]
    for name, code in JITTERS.items():
        for value in (-0.21, 0.37) if name == "hue" else (0.7, 1.3):
            wanted = getattr(functional, f"adjust_{name}")(image, value)
            pairs.append((Adjust((code,), (value,), codes.PILLOW), wanted))
    return all(apply_to_pillow(op, image).tobytes() == wanted.tobytes() for op, wanted in pairs)
