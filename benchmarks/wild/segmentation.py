"""An image and its mask, with the steps and sizes of torchvision's segmentation reference."""

from __future__ import annotations

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as T
from torchvision.transforms import functional as F

from .common import MEAN, STD, Built, JointCompose
from .corpus import read_index

UNLABELLED = 255


class Rescale:
    def __init__(self, shortest, longest):
        self.shortest, self.longest = shortest, longest

    def __call__(self, image, mask):
        side = random.randint(self.shortest, self.longest)
        nearest = T.InterpolationMode.NEAREST
        return F.resize(image, side), F.resize(mask, side, interpolation=nearest)


class Mirror:
    def __call__(self, image, mask):
        return (F.hflip(image), F.hflip(mask)) if random.random() < 0.5 else (image, mask)


class PadAndCrop:
    def __init__(self, side):
        self.side = side

    def __call__(self, image, mask):
        if min(image.size) < self.side:
            border = [0, 0, *(max(self.side - length, 0) for length in image.size)]
            image, mask = F.pad(image, border, fill=0), F.pad(mask, border, fill=UNLABELLED)
        window = T.RandomCrop.get_params(image, (self.side, self.side))
        return F.crop(image, *window), F.crop(mask, *window)


class ToTensors:
    def __call__(self, image, mask):
        image = F.convert_image_dtype(F.pil_to_tensor(image), torch.float)
        image = F.normalize(image, mean=MEAN, std=STD)
        return image, torch.as_tensor(np.array(mask), dtype=torch.int64)


class Scenes(Dataset):
    def __init__(self, pairs, transforms):
        self.pairs, self.transforms = pairs, transforms

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        photo, mask = self.pairs[index]
        return self.transforms(Image.open(photo).convert("RGB"), Image.open(mask))


def padded_stack(tensors, fill):
    largest = [max(lengths) for lengths in zip(*(each.shape for each in tensors), strict=True)]
    batch = tensors[0].new_full((len(tensors), *largest), fill)
    for place, tensor in zip(batch, tensors, strict=True):
        place[..., : tensor.shape[-2], : tensor.shape[-1]].copy_(tensor)
    return batch


def collate(samples):
    images, targets = zip(*samples, strict=True)
    return padded_stack(images, 0), padded_stack(targets, UNLABELLED)


def masks(root: Path, count: int) -> Built:
    steps = JointCompose([Rescale(260, 1040), Mirror(), PadAndCrop(480), ToTensors()])
    pairs = [(str(root / row["file"]), str(root / row["mask"])) for row in read_index(root, count)]
    arguments = {"batch_size": 8, "shuffle": True, "drop_last": True, "collate_fn": collate}
    return Scenes(pairs, steps), arguments
