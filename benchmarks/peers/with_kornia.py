"""Kornia on whole batches, in torch's loader."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from kornia import augmentation as k
from torchvision.io import decode_image

from .with_torch import by_batch
from .work import PIXEL_MEAN, PIXEL_STD, Batch, Ways, Work


class _Batches:
    def __init__(self, work: Work, crops: Callable[[np.ndarray], torch.Tensor]) -> None:
        self._crops, self._labels = crops, torch.from_numpy(work.keys)
        # Normalising by pixel values saves the pass that divides by 255.
        normalize = k.Normalize(PIXEL_MEAN.tolist(), PIXEL_STD.tolist())
        self._rest = torch.nn.Sequential(k.RandomHorizontalFlip(), normalize)

    @torch.no_grad()
    def __getitem__(self, indices: np.ndarray) -> Batch:
        return self._rest(self._crops(indices)), self._labels[indices]


def _ways(work: Work, crops: dict[str, Callable[[np.ndarray], torch.Tensor]]) -> Ways:
    return {
        f"{label}, {name}": way
        for label, crop in crops.items()
        for name, way in by_batch(work, _Batches(work, crop)).items()
    }


def cifar(work: Work) -> Ways:
    images = np.ascontiguousarray(work.dataset.data.transpose(0, 3, 1, 2))

    def crops(mode: str) -> Callable[[np.ndarray], torch.Tensor]:
        crop = k.RandomCrop((32, 32), padding=4, resample="nearest", cropping_mode=mode)
        return lambda indices: crop(torch.from_numpy(images[indices]).float())

    return _ways(work, {mode: crops(mode) for mode in ("slice", "resample")})


def photos(work: Work) -> Ways:
    crop = k.RandomResizedCrop((224, 224))

    def read(indices: np.ndarray) -> list[torch.Tensor]:
        return [decode_image(work.dataset.samples[index][0], "RGB") for index in indices]

    def singly(indices: np.ndarray) -> torch.Tensor:
        return torch.cat([crop(image.float()) for image in read(indices)])

    def stacked(indices: np.ndarray) -> torch.Tensor:
        images, out = read(indices), torch.empty(len(indices), *work.shape)
        for shape in {image.shape for image in images}:
            places = [place for place, image in enumerate(images) if image.shape == shape]
            out[places] = crop(torch.stack([images[place] for place in places]).float())
        return out

    return _ways(work, {"cropped singly": singly, "stacked by size": stacked})
