"""DALI on the CPU. Its batches are shared by DLPack, where its torch iterator would copy them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from ..harness import WORKERS
from .by_hand import Arrays, padded
from .work import PIXEL_MEAN, PIXEL_STD, Batch, Endless, Loader, Shuffled, Ways, Work


def _loader(work: Work, graph: Callable[[], Any], threads: int = WORKERS) -> Loader:
    pipeline = Pipeline(work.batch_size, threads, device_id=None, exec_dynamic=True)
    with pipeline:
        pipeline.set_outputs(*graph())
    pipeline.build()

    def stream() -> Iterator[Batch]:
        for left in itertools.cycle(range(len(work), 0, -work.batch_size)):
            batch = [torch.from_dlpack(out.as_tensor()) for out in pipeline.run()]
            # The file reader pads an epoch's last batch.
            yield batch if left >= work.batch_size else [part[:left] for part in batch]

    return Endless(stream(), work)


def _gathered(work: Work, *arrays: np.ndarray, **options: Any) -> Any:
    def source() -> Iterator[Arrays]:
        while True:
            for indices in Shuffled(work):
                yield tuple(array.take(indices, axis=0) for array in arrays)

    return fn.external_source(source(), len(arrays), **options)


def _finished(images: Any, **crop: Any) -> Any:
    return fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT,
        output_layout="CHW",
        mean=PIXEL_MEAN.tolist(),
        std=PIXEL_STD.tolist(),
        mirror=fn.random.coin_flip(),
        **crop,
    )


def _by_threads(work: Work, graph: Callable[[], Any]) -> Ways:
    return {f"num_threads={count}": partial(_loader, work, graph, count) for count in (1, WORKERS)}


def cifar(work: Work) -> Ways:
    def graph() -> Any:
        images, labels = _gathered(work, padded(work.dataset.data), work.keys, layout=["CHW", ""])
        x, y = (fn.random.uniform(values=[step / 8 for step in range(9)]) for _ in range(2))
        return _finished(images, crop=(32, 32), crop_pos_x=x, crop_pos_y=y), labels

    return _by_threads(work, graph)


def photos(work: Work) -> Ways:
    def graph(antialias: bool) -> Any:
        files, targets = map(list, zip(*work.dataset.samples, strict=True))
        jpegs, labels = fn.readers.file(
            files=files, labels=targets, shuffle_after_epoch=True, pad_last_batch=True
        )
        images = fn.decoders.image_random_crop(jpegs, device="cpu", output_type=types.RGB)
        images = fn.resize(
            images, size=(224, 224), interp_type=types.INTERP_LINEAR, antialias=antialias
        )
        return _finished(images), labels

    return {
        f"num_threads={WORKERS}, {antialias=}": partial(_loader, work, partial(graph, antialias))
        for antialias in (True, False)
    }


def table(work: Work) -> Ways:
    return _by_threads(work, lambda: _gathered(work, work.dataset.tensors[0].numpy()))
