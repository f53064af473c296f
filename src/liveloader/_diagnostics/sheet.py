"""Contact sheets, which show the same samples over several epochs, side by side."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._tree.search import propagate_set_epoch
from .._types import Array
from .._util.keys import as_indices
from .._util.messages import name_key, whole_number
from .._util.values import first_image
from .subprocesses import run_in_subprocess
from .target import Target

if TYPE_CHECKING:
    from PIL.Image import Image

_SHOWN, _MAX_TILES = 8, 1024
_TILE, _GAP, _LEFT, _TOP, _FOOT = 96, 6, 60, 20, 22
_RED, _NOT_FINITE = (209, 36, 47), (255, 0, 255)
_TIMEOUT = 120
Rows = tuple[list[str], list[list[Array | None]]]
"""The names of some samples, and their images in each epoch."""


def contact_sheet(loader: Any, indices: Any = None, epochs: int = 4) -> Image:
    """Return a PIL image with a column for each sample and a row for each epoch.

    An image that is the same as in the epoch before has a red frame. The loader, its dataset and
    the random state are left as they were.

    Args:
        loader: Any loader over images, or a dataset.
        indices: The samples to show. By default, eight from all over the dataset.
        epochs: The number of rows.
    """
    try:
        import PIL  # noqa: F401
    except ImportError as error:
        message = 'contact_sheet needs Pillow, which is in liveloader\'s "vision" extra.'
        raise ImportError(message) from error
    is_dataset = isinstance(loader, torch.utils.data.Dataset)
    target = Target(torch.utils.data.DataLoader(loader) if is_dataset else loader, training=False)
    if not target.is_torch or (target.is_stream and indices is not None):
        raise TypeError(f"A {type(loader).__name__} cannot be asked for the same samples again.")
    keys = None
    if indices is not None:
        keys = list(indices) if (given := as_indices(indices)) is None else given.tolist()
    if whole_number("epochs", epochs) * len(keys or range(_SHOWN)) > _MAX_TILES:
        raise ValueError(f"A sheet has room for {_MAX_TILES} images. Ask for fewer.")
    probe = functools.partial(read_images, keys=keys, epochs=epochs)
    (rows,) = run_in_subprocess(probe, target, _TIMEOUT)
    if (sheet := draw(rows)) is None:
        raise ValueError(
            "The samples hold no image: a PIL one, or an array of [C, H, W] or [H, W, C] with 1 or "
            "3 channels and sides of 8 at least."
        )
    return sheet


def read_images(target: Target, keys: list[Any] | None = None, epochs: int = 4) -> Iterator[Rows]:
    if target.is_indexed and keys is None:
        keys = target.some_keys(_SHOWN)
    reader, rows = target.reader(keys, _image_in), []
    for epoch in range(epochs):
        propagate_set_epoch([target.dataset], epoch)
        rows.append(list(itertools.islice(reader, len(keys) if keys else _SHOWN)))
        if keys and len(rows[-1]) < len(keys):
            raise ValueError("some of these samples are excluded")
        if all(image is None for image in rows[0]):
            break
    yield list(map(name_key, keys or range(len(rows[0])))), rows


def _image_in(samples: Any) -> Array | None:
    found = first_image(samples)
    return None if found is None else np.array(found[1])


def draw(rows: Rows) -> Image | None:
    """Draw the contact sheet, or return None if the samples hold no image."""
    names, epochs = rows
    images = [image for row in epochs for image in row if image is not None]
    if not images:
        return None
    from PIL import Image, ImageDraw, ImageOps

    step, repeats = _TILE + _GAP, 0
    size = max(_LEFT + step * len(names), 420), _TOP + step * len(epochs) + _FOOT
    sheet, ends = Image.new("RGB", size, "white"), _channel_ranges(images)
    pen = ImageDraw.Draw(sheet)
    for column, name in enumerate(names):
        pen.text((_LEFT + column * step, 4), ascii(name)[1:-1][:16], "black")
    for epoch, row in enumerate(epochs):
        pen.text((4, _TOP + epoch * step + _TILE // 2 - 6), f"epoch {epoch}", "black")
        for column, image in enumerate(row[: len(names)]):
            if image is None:
                continue
            left, top = _LEFT + column * step, _TOP + epoch * step
            is_small = max(image.shape[1:]) <= _TILE
            method = Image.Resampling.NEAREST if is_small else Image.Resampling.LANCZOS
            tile = ImageOps.contain(Image.fromarray(_shown(image, ends)), (_TILE, _TILE), method)
            sheet.paste(tile, (left, top))
            earlier = epochs[epoch - 1][column : column + 1] if epoch else []
            if any(each is not None and np.array_equal(each, image, True) for each in earlier):
                pen.rectangle((left - 2, top - 2, left + _TILE + 1, top + _TILE + 1), None, _RED, 4)
                repeats += 1
    later = len(images) - sum(image is not None for image in epochs[0])
    caption = f"Red frames: {repeats} of {later} images are the same as in the epoch before."
    pen.text((_LEFT, size[1] - _FOOT + 2), caption, _RED if repeats else "black")
    return sheet


def _channel_ranges(images: list[Array]) -> Array:
    """Return each channel's minimum and maximum over all images, for undoing a Normalize."""
    planes = [np.broadcast_to(image, (3, *image.shape[1:])).reshape(3, -1) for image in images]
    finite = [np.where(np.isfinite(each), each.astype(np.float32), np.nan) for each in planes]
    least = np.fmin.reduce([np.fmin.reduce(each, axis=1) for each in finite])
    greatest = np.fmax.reduce([np.fmax.reduce(each, axis=1) for each in finite])
    return np.nan_to_num([least, greatest])


def _shown(image: Array, ends: Array) -> Array:
    pixels = np.moveaxis(np.broadcast_to(image, (3, *image.shape[1:])), 0, 2)
    if image.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    scaled = (pixels - ends[0]) / np.maximum(ends[1] - ends[0], 1e-12) * 255
    is_finite = np.isfinite(scaled).all(2, keepdims=True)
    shown: Array = np.where(is_finite, scaled.round(), _NOT_FINITE).astype(np.uint8)
    return shown
