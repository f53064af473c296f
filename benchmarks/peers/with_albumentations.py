"""Albumentations in torch's loader: OpenCV without its threads, and bytes until the last step."""

from __future__ import annotations

from collections.abc import Callable

import albumentations as a
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from torch.utils.data import Dataset

from ..data import MEAN, STD
from .with_torch import by_sample
from .work import Ways, Work


class _Images(Dataset):
    def __init__(
        self, work: Work, read: Callable[[int], np.ndarray], crop: a.BasicTransform
    ) -> None:
        cv2.setNumThreads(0)
        self._read, self._labels = read, work.dataset.targets
        self._steps = a.Compose([crop, a.HorizontalFlip(), a.Normalize(MEAN, STD), ToTensorV2()])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._steps(image=self._read(index))["image"], self._labels[index]


def cifar(work: Work) -> Ways:
    images = np.pad(np.ascontiguousarray(work.dataset.data), ((0, 0), (4, 4), (4, 4), (0, 0)))
    return by_sample(work, _Images(work, images.__getitem__, a.RandomCrop(32, 32)))


def photos(work: Work) -> Ways:
    def read(index: int) -> np.ndarray:
        return cv2.imread(work.dataset.samples[index][0], cv2.IMREAD_COLOR_RGB)

    return by_sample(work, _Images(work, read, a.RandomResizedCrop((224, 224))))
