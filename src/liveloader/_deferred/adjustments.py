"""Brightness, contrast, saturation and hue, as torchvision adjusts them through Pillow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .colours import blended_with
from .images import image_of, record_of
from .kernels import kernels
from .records import ImageRecord, Planes, pixel_count

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def adjustable(image: Any) -> ImageRecord | None:
    is_plain = image.mode == "RGB" and "transparency" not in image.info
    return record_of(image, "colour", adopt=True) if is_plain else None


def adjusted(image: Any, record: ImageRecord, amounts: Sequence[tuple[int, float | None]]) -> Any:
    """Apply adjustments in turn to an image and its record. An amount of None skips one."""
    made = [(kind, amount) for kind, amount in amounts if amount is not None]
    for kind, amount in made:
        if kind == BRIGHTNESS:
            record = blended_with(0, record, amount)
        elif kind == CONTRAST:
            *source, _owner = record.whole()
            mean = kernels.grey_sum(*source, *record.size, 3) / pixel_count(record.size)
            record = blended_with(int(mean + 0.5) * 0x010101, record, amount)
        elif kind == SATURATION:
            grey, (*source, _owner) = record.through(kernels.grey, "L"), record.whole()
            record = out = Planes.empty("RGB", size := record.size)
            kernels.blend(grey.address, size[0], 0, *source, *size, 3, out.address, amount)
        else:
            record = record.through(kernels.shift_hue, "RGB", after=(int(amount * 255) % 256,))
    keeps_info = all(kind == SATURATION for kind, _ in made)
    return image_of(record, image if keeps_info else None) if made else image
