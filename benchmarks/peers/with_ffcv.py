"""FFCV, from a file of its own format that is written beforehand."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import ffcv
import numpy as np
from ffcv import fields, transforms
from ffcv.fields import decoders
from ffcv.loader import OrderOption
from torchvision.datasets import ImageFolder

from ..harness import WORKERS
from .work import PIXEL_MEAN, PIXEL_STD, Batch, Ways, Work


class _Loader:
    def __init__(
        self, work: Work, name: str, samples: Any, columns: dict[str, Any], threads: int
    ) -> None:
        """`columns` gives each field's type and then its steps."""
        path = work.scratch / f"{name}.beton"
        if not path.exists():
            types = {key: column[0] for key, column in columns.items()}
            writer = ffcv.DatasetWriter(str(path), types, num_workers=WORKERS)
            writer.from_indexed_dataset(samples, chunksize=max(len(work) // 100, 1))
        self._loader = ffcv.Loader(
            str(path),
            work.batch_size,
            num_workers=threads,
            os_cache=True,
            order=OrderOption.RANDOM,
            drop_last=False,
            pipelines={key: column[1:] for key, column in columns.items()},
        )

    def __iter__(self) -> Iterator[Batch]:
        epoch = iter(self._loader)
        try:
            for batch in epoch:  # noqa: UP028, since `yield from` would close the epoch
                yield batch
        except GeneratorExit:
            deque(epoch, 0)  # its thread would otherwise run beside the next epoch's


def _images(mode: str, *crop: Any) -> dict[str, Any]:
    image = [
        fields.RGBImageField(write_mode=mode, jpeg_quality=95),
        *crop,
        transforms.RandomHorizontalFlip(),
        # On the CPU this takes arrays, so it cannot come last as in FFCV's GPU recipe.
        transforms.NormalizeImage(PIXEL_MEAN, PIXEL_STD, np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    label = [fields.IntField(), decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)]
    return {"image": image, "label": label}


def _ways(work: Work, name: str, samples: Any, columns: dict[str, Any], *threads: int) -> Ways:
    return {
        f"num_workers={count}": partial(_Loader, work, name, samples, columns, count)
        for count in threads
    }


def cifar(work: Work) -> Ways:
    samples = list(zip(np.ascontiguousarray(work.dataset.data), work.keys, strict=True))
    columns = _images("raw", decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4))
    return _ways(work, "raw", samples, columns, 1, WORKERS)


def photos(work: Work, mode: str = "raw") -> Ways:
    columns = _images(mode, decoders.RandomResizedCropRGBImageDecoder((224, 224)))
    return _ways(work, mode, ImageFolder(work.dataset.root), columns, WORKERS)


def jpegs(work: Work) -> Ways:
    return photos(work, "jpg")


def table(work: Work) -> Ways:
    field = fields.NDArrayField(np.dtype(np.float32), work.shape)
    columns = {"row": [field, decoders.NDArrayDecoder(), transforms.ToTensor()]}
    return _ways(work, "raw", work.dataset.tensors[0].numpy()[:, None], columns, WORKERS)
