"""Self-supervised recipes, which make several views of each image."""

from __future__ import annotations

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms
from torchvision.datasets import CIFAR10, VisionDataset

from .common import MEAN, STD, Built, image_folder


class Blur:
    def __init__(self, radii=(0.1, 2.0)):
        self.radii = radii

    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(*self.radii)))


class Solarize:
    def __call__(self, image):
        return ImageOps.solarize(image)


class QueryAndKey:
    def __init__(self, query, key):
        self.query, self.key = query, key

    def __call__(self, image):
        return [self.query(image), self.key(image)]


def moco(root: Path, count: int) -> Built:
    """MoCo v3, whose two views are BYOL's."""

    def view(*effects):
        return transforms.Compose(
            [
                transforms.RandomResizedCrop(224, scale=(0.2, 1.0)),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                transforms.RandomGrayscale(p=0.2),
                *(transforms.RandomApply([effect], p=p) for effect, p in effects),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(mean=MEAN, std=STD),
            ]
        )

    both = QueryAndKey(view((Blur(), 1.0)), view((Blur(), 0.1), (Solarize(), 0.2)))
    return image_folder(root, count, both), {"batch_size": 32, "shuffle": True, "drop_last": True}


class SometimesBlur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        if random.random() > self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class SometimesSolarize:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return ImageOps.solarize(image) if random.random() < self.p else image


class MultiCrop:
    def __init__(self, global_scale, local_scale, local_views):
        colour = transforms.Compose(
            [
                transforms.RandomHorizontalFlip(p=0.5),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                transforms.RandomGrayscale(p=0.2),
            ]
        )
        finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

        def view(size, scale, *effects):
            crop = transforms.RandomResizedCrop(size, scale=scale, interpolation=Image.BICUBIC)
            return transforms.Compose([crop, colour, *effects, finish])

        self.first = view(224, global_scale, SometimesBlur(1.0))
        self.second = view(224, global_scale, SometimesBlur(0.1), SometimesSolarize(0.2))
        self.local, self.local_views = view(96, local_scale, SometimesBlur(0.5)), local_views

    def __call__(self, image):
        views = [self.first(image), self.second(image)]
        views.extend(self.local(image) for _ in range(self.local_views))
        return views


def dino(root: Path, count: int) -> Built:
    """DINO's two global and eight local views."""
    dataset = image_folder(root, count, MultiCrop((0.4, 1.0), (0.05, 0.4), 8))
    return dataset, {"batch_size": 16, "shuffle": True, "drop_last": True}


class CifarPairs(CIFAR10):
    def __init__(self, images, transform):
        VisionDataset.__init__(self, "", transform=transform)  # CIFAR10's own wants the download
        self.data, self.targets = images, [index % 10 for index in range(len(images))]

    def __getitem__(self, index):
        image = Image.fromarray(self.data[index])
        return self.transform(image), self.transform(image), self.targets[index]


def simclr(root: Path, count: int) -> Built:
    """SimCLR on CIFAR-10, in a subclass that transforms each image twice."""
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(32),
            transforms.RandomHorizontalFlip(p=0.5),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            transforms.RandomGrayscale(p=0.2),
            transforms.ToTensor(),
            transforms.Normalize([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]),
        ]
    )
    # torchvision holds CIFAR as a view of planes.
    planes = np.load(root / "tiny.npy")[:count].transpose(0, 3, 1, 2).copy()
    dataset = CifarPairs(planes.transpose(0, 2, 3, 1), transform)
    return dataset, {"batch_size": 256, "shuffle": True, "drop_last": True}
