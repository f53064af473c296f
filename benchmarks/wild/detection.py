"""An image and its boxes, with DETR's steps, sizes and padded batches."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision.transforms as T
import torchvision.transforms.functional as F
from PIL import Image
from torch.utils.data import BatchSampler, Dataset, RandomSampler

from .common import MEAN, STD, Built, JointCompose
from .corpus import read_index


class Mirror:
    def __call__(self, image, target):
        if random.random() >= 0.5:
            return image, target
        left, top, right, bottom = target["boxes"].unbind(1)
        boxes = torch.stack([image.width - right, top, image.width - left, bottom], dim=1)
        return F.hflip(image), {**target, "boxes": boxes}


class ResizeToAny:
    def __init__(self, short_sides, longest=None):
        self.short_sides, self.longest = short_sides, longest

    def __call__(self, image, target):
        width, height = image.size
        factor = random.choice(self.short_sides) / min(width, height)
        if self.longest is not None:
            factor = min(factor, self.longest / max(width, height))
        resized = F.resize(image, (round(height * factor), round(width * factor)))
        across, down = resized.width / width, resized.height / height
        return resized, {
            **target,
            "boxes": target["boxes"] * torch.as_tensor([across, down, across, down]),
            "area": target["area"] * (across * down),
            "size": torch.tensor([resized.height, resized.width]),
        }


class CropToAny:
    def __init__(self, smallest, largest):
        self.smallest, self.largest = smallest, largest

    def __call__(self, image, target):
        width, height = (random.randint(self.smallest, min(n, self.largest)) for n in image.size)
        top, left, height, width = T.RandomCrop.get_params(image, [height, width])
        corners = target["boxes"].reshape(-1, 2, 2) - torch.as_tensor([left, top])
        corners = torch.min(corners, torch.as_tensor([width, height])).clamp(min=0)
        extents = corners[:, 1] - corners[:, 0]
        visible = (extents > 0).all(dim=1)
        return F.crop(image, top, left, height, width), {
            **target,
            "boxes": corners.reshape(-1, 4)[visible],
            "labels": target["labels"][visible],
            "area": extents.prod(dim=1)[visible],
            "size": torch.tensor([height, width]),
        }


class Either:
    def __init__(self, one, other):
        self.one, self.other = one, other

    def __call__(self, image, target):
        return (self.one if random.random() < 0.5 else self.other)(image, target)


class ToTensor:
    def __call__(self, image, target):
        return F.to_tensor(image), target


class Normalize:
    def __call__(self, image, target):
        image = F.normalize(image, mean=MEAN, std=STD)
        height, width = image.shape[-2:]
        low, high = target["boxes"].split(2, dim=1)
        boxes = torch.cat([(low + high) / 2, high - low], dim=1)
        return image, {**target, "boxes": boxes / torch.tensor([width, height, width, height])}


class Objects(Dataset):
    def __init__(self, root, rows, transforms):
        self.root, self.rows, self._transforms = root, rows, transforms

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        image = Image.open(os.path.join(self.root, self.rows[index]["file"])).convert("RGB")
        width, height = image.size
        objects = self.rows[index]["objects"]
        boxes = torch.as_tensor([each["bbox"] for each in objects], dtype=torch.float32)
        boxes[:, 2:] += boxes[:, :2]
        boxes[:, 0::2].clamp_(0, width)
        boxes[:, 1::2].clamp_(0, height)
        target = {
            "boxes": boxes,
            "labels": torch.tensor([each["category_id"] for each in objects]),
            "area": torch.tensor([each["area"] for each in objects]),
            "image_id": torch.tensor([index]),
            "orig_size": torch.as_tensor([height, width]),
            "size": torch.as_tensor([height, width]),
        }
        return self._transforms(image, target)


@dataclass
class PaddedImages:
    pixels: torch.Tensor
    is_padding: torch.Tensor


def collate(samples):
    images, targets = zip(*samples, strict=True)
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    pixels = torch.zeros((len(images), 3, height, width), dtype=images[0].dtype)
    is_padding = torch.ones((len(images), height, width), dtype=torch.bool)
    for row, image in enumerate(images):
        pixels[row, :, : image.shape[1], : image.shape[2]].copy_(image)
        is_padding[row, : image.shape[1], : image.shape[2]] = False
    return PaddedImages(pixels, is_padding), targets


def detr(root: Path, count: int) -> Built:
    final = ResizeToAny(list(range(480, 801, 32)), longest=1333)
    zoom = JointCompose([ResizeToAny([400, 500, 600]), CropToAny(384, 600), final])
    steps = JointCompose([Mirror(), Either(final, zoom), JointCompose([ToTensor(), Normalize()])])
    dataset = Objects(root, read_index(root, count), steps)
    batches = BatchSampler(RandomSampler(dataset), 2, drop_last=True)
    return dataset, {"batch_sampler": batches, "collate_fn": collate}
