"""FFCV and DALI on the ImageNet recipe, where they are installed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.datasets import ImageFolder

_SIDE = 224


def photo_loaders(
    root: Path,
    scratch: Path,
    batch_size: int,
    workers: int,
    mean: Sequence[float],
    std: Sequence[float],
) -> dict[str, Iterable[Any]]:
    """Loaders of `(images, labels)`. `mean` and `std` are for pixels from 0 to 1."""
    dataset = ImageFolder(root)
    recipe = (batch_size, workers, 255 * np.array(mean), 255 * np.array(std))
    loaders: dict[str, Iterable[Any]] = {}
    if find_spec("ffcv"):
        # FFCV sets both thread counts on import, which would change the other contenders.
        import numba

        threads = torch.get_num_threads(), numba.get_num_threads()
        for name, mode in (("FFCV, JPEG", "jpg"), ("FFCV, raw", "raw")):
            loaders[name] = _ffcv(_beton(dataset, scratch, mode, workers), *recipe)
        torch.set_num_threads(threads[0])
        numba.set_num_threads(threads[1])
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        loaders["DALI"] = _Dali(dataset, *recipe)
    return loaders


def _beton(dataset: ImageFolder, scratch: Path, mode: str, workers: int) -> Path:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    scratch.mkdir(parents=True, exist_ok=True)
    path = scratch / f"photos-{mode}.beton"
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=95), "label": IntField()}
    DatasetWriter(str(path), fields, num_workers=workers).from_indexed_dataset(dataset)
    return path


def _ffcv(
    path: Path, batch_size: int, workers: int, mean: np.ndarray, std: np.ndarray
) -> Iterable[Any]:
    from ffcv import transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    image = [
        RandomResizedCropRGBImageDecoder((_SIDE, _SIDE)),
        transforms.RandomHorizontalFlip(),
        # On the CPU this takes arrays, so it cannot come last as in FFCV's GPU recipe.
        transforms.NormalizeImage(mean, std, np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    label = [IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)]
    return Loader(
        str(path),
        batch_size,
        num_workers=workers,
        os_cache=True,
        order=OrderOption.RANDOM,
        drop_last=False,
        pipelines={"image": image, "label": label},
    )


class _Dali:
    """Shares DALI's batches, which its torch iterator copies. Each pass must run to its end."""

    def __init__(
        self, dataset: ImageFolder, batch_size: int, workers: int, mean: np.ndarray, std: np.ndarray
    ) -> None:
        from nvidia.dali import Pipeline, fn, types

        files, targets = map(list, zip(*dataset.samples, strict=True))
        self._count, self._batch_size = len(files), batch_size
        self._pipeline = Pipeline(batch_size, workers, device_id=None, exec_dynamic=True)
        with self._pipeline:
            jpegs, labels = fn.readers.file(
                files=files, labels=targets, shuffle_after_epoch=True, pad_last_batch=True
            )
            images = fn.decoders.image_random_crop(jpegs, device="cpu", output_type=types.RGB)
            images = fn.resize(
                images, size=(_SIDE, _SIDE), interp_type=types.INTERP_LINEAR, antialias=True
            )
            images = fn.crop_mirror_normalize(
                images,
                dtype=types.FLOAT,
                output_layout="CHW",
                mean=mean.tolist(),
                std=std.tolist(),
                mirror=fn.random.coin_flip(),
            )
            self._pipeline.set_outputs(images, labels)
        self._pipeline.build()

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for left in range(self._count, 0, -self._batch_size):
            images, labels = (torch.from_dlpack(out.as_tensor()) for out in self._pipeline.run())
            yield images[:left], labels[:left, 0]
