"""The probe for 16-bit, 32-bit and float images that Pillow's `convert` clips to 8 bits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._compat.torch_data import set_worker_info
from .._tree.parts import file_of
from .results import Finding
from .samples import name_sample
from .target import Target, within

_SECONDS = 0.7
_MAX_SAMPLES = 2000
_GIVE_UP_AFTER = 32
"""The number of samples after which a dataset that has made no use of Pillow is left."""
_FILE = "liveloader: file"
"""A key of an image's `info`, which Pillow hands on to its crops and resized copies."""
_REMEDY = (
    "Scale the values before convert, as in Image.fromarray((np.asarray(image) / {top} * 255)"
    ".astype(np.uint8)), or keep their depth with torch.from_numpy(np.asarray(image, np.float32) "
    "/ {top}). ImageFolder takes such a function as loader=. With FileDataset, leave the column "
    "out of images=, and open its bytes in your transform."
)


class _Clipping(NamedTuple):
    """One call of `convert` that lost values."""

    file: str | None
    source_mode: str
    target_mode: str
    least: float
    greatest: float
    share: float


class _PillowWatcher:
    """Patches that record what `convert` clips. They stay, since the probe has its own process."""

    def __init__(self) -> None:
        from PIL import Image, ImageFile

        self.clippings: list[_Clipping] = []
        self.has_seen_images = False
        construct, convert = ImageFile.ImageFile.__init__, Image.Image.convert

        def opening(image: Any, fp: Any, *arguments: Any, **named: Any) -> None:
            construct(image, fp, *arguments, **named)
            self.has_seen_images = True
            path = image.filename or getattr(fp, "name", None)
            if _is_deep(image) and isinstance(path, str | bytes | os.PathLike):
                image.info[_FILE] = os.fsdecode(path)

        def converting(image: Any, *arguments: Any, **named: Any) -> Any:
            converted = convert(image, *arguments, **named)
            self.has_seen_images = True
            if _is_deep(image) and not _is_deep(converted):
                self._check(image, converted.mode)
            return converted

        ImageFile.ImageFile.__init__ = opening  # type: ignore[method-assign, assignment]
        Image.Image.convert = converting  # type: ignore[method-assign, assignment]

    def _check(self, image: Any, target_mode: str) -> None:
        values = np.asarray(image)
        outside = (values <= -1) | (values >= 256)  # floats are rounded towards zero
        is_binary_mask = np.isin(values, (0, 65535)).all()
        if outside.any() and not is_binary_mask:
            span = float(np.nanmin(values)), float(np.nanmax(values))
            share = float(outside.mean())
            self.clippings.append(
                _Clipping(image.info.get(_FILE), image.mode, target_mode, *span, share)
            )


def _is_deep(image: Any) -> bool:
    """Return whether an image has over 8 bits a value. Pillow has such modes only for grey."""
    return bool(image.mode.partition(";")[0] in ("I", "F"))


def find_clipping(target: Target) -> Iterator[Finding]:
    """Read samples as written, and report the images whose values `convert` cut off."""
    try:
        watcher = _PillowWatcher()
    except ImportError:  # Pillow is optional
        return
    clipped: list[tuple[str, _Clipping]] = []
    count = 0
    with contextlib.suppress(Exception):  # `scan` reports a stream that raises
        for count, key in enumerate(within(_read_each(target), _SECONDS, at_least=4), start=1):
            if watcher.clippings:
                clipping = max(watcher.clippings, key=lambda each: each.share)
                clipped.append((_name(target, key, clipping), clipping))
                watcher.clippings.clear()
            if count >= _GIVE_UP_AFTER and not watcher.has_seen_images:
                break
    if not clipped:
        return
    where, worst = max(clipped, key=lambda each: each[1].share)
    depth = {"I": "integer", "F": "float"}.get(worst.source_mode, "16-bit")
    what = "samples" if target.is_torch else "batches"
    is_16_bit = worst.source_mode != "F" and 0 <= worst.least <= worst.greatest <= 65535
    remedy = _REMEDY.format(top=65535 if is_16_bit else "largest_value")
    yield Finding(
        "clipped-images",
        f'convert("{worst.target_mode}") does not scale {depth} images (Pillow\'s mode '
        f"{worst.source_mode}), but clips them to 0 to 255. At {where} the values run from "
        f"{worst.least:g} to {worst.greatest:g}, and {worst.share * 100:.3g}% of the pixels are "
        f"clipped. That happened in {len(clipped):,} of the {count:,} {what} read.",
        remedy + " Shift negative values up to 0 first." * (worst.least < 0),
    )


def _name(target: Target, key: Any, clipping: _Clipping) -> str:
    if target.is_indexed:
        return name_sample(target, key, clipping.file)
    place = f"{'sample' if target.is_stream else 'batch'} {key}"
    return f"{place} ({clipping.file})" if clipping.file else place


def _read_each(target: Target) -> Iterator[Any]:
    """Make samples in this process, and yield the key of each, or its number in a stream."""
    if not target.is_torch:
        yield from (number for number, _ in enumerate(target.loader))
        return
    loader, dataset = target.loader, target.dataset
    if loader.num_workers:  # the dataset may depend on that, or on its worker_init_fn
        set_worker_info(id=0, num_workers=1, seed=0, dataset=dataset)
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(0)

    def collate(sample: Any) -> None:  # which is where some code opens its images
        loader.collate_fn(sample if loader.batch_sampler is None else [sample])

    if target.is_stream:
        for number, sample in enumerate(dataset):
            with contextlib.suppress(Exception):  # it may need a whole batch
                collate(sample)
            yield number
        return
    # A JPEG has 8 bits, so the few other files among many photos are read first.
    for key in sorted(target.some_keys(_MAX_SAMPLES), key=lambda key: _is_jpeg(dataset, key)):
        with contextlib.suppress(Exception):  # `scan` reports unreadable samples
            collate(dataset[key])
        yield key


def _is_jpeg(dataset: Any, key: Any) -> bool:
    return (file_of(dataset, key) or "").lower().endswith((".jpg", ".jpeg"))
