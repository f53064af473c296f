"""SPDL's threads, over batches made by hand or by its own decoder, which needs FFmpeg."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from functools import partial

import numpy as np
from spdl import io
from spdl.pipeline import PipelineBuilder

from ..harness import WORKERS
from .by_hand import Arrays, Normalize, random_box
from .work import PIXEL_MEAN, PIXEL_STD, Endless, Loader, Shuffled, Ways, Work, tensors


def _loader(work: Work, make: Callable[[np.ndarray], Arrays], threads: int) -> Loader:
    pipeline = (
        PipelineBuilder()
        .add_source(itertools.chain.from_iterable(itertools.repeat(Shuffled(work))))
        .pipe(make, concurrency=threads, output_order="input")
        .add_sink(2 * threads)
        .build(
            num_threads=threads,
            max_failures=0,
            task_hook_factory=lambda _: [],
            use_thread_output_queue=True,
        )
    )
    pipeline.start()
    return Endless(map(tensors, pipeline), work)


def _decoded(work: Work, indices: np.ndarray) -> Arrays:
    frames = []
    for index in indices:
        packets = io.demux_image(work.dataset.samples[index][0])
        left, top, width, height = random_box(packets.width, packets.height)
        flip = ",hflip" if random.random() < 0.5 else ""
        steps = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,format=rgb24"
        frames.append(io.decode_packets(packets, filter_desc=steps + flip))
    images = io.to_numpy(io.convert_frames(frames)).transpose(0, 3, 1, 2)
    batch, normalize = np.empty(images.shape, np.float32), Normalize(PIXEL_MEAN, PIXEL_STD)
    for image, out in zip(images, batch, strict=True):
        normalize(image, out)
    return batch, work.keys[indices]


def batched(work: Work) -> Ways:
    make = work.by_hand().__getitem__
    return {f"concurrency={count}": partial(_loader, work, make, count) for count in (1, WORKERS)}


def photos(work: Work) -> Ways:
    makers = {"spdl.io": partial(_decoded, work), "OpenCV": work.by_hand().__getitem__}
    return {
        f"{name}, concurrency={WORKERS}": partial(_loader, work, make, WORKERS)
        for name, make in makers.items()
    }
