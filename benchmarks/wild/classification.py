"""Datasets that open a file and pass it to `self.transform`."""

from __future__ import annotations

import math
import os
import random
from pathlib import Path

import torch
import torchvision.transforms as T
from PIL import Image
from torch.utils.data import Dataset

from .common import MEAN, STD, Built
from .corpus import read_index


class ImageList(Dataset):
    def __init__(self, root, rows, transform=None):
        self.root, self.rows, self.transform = root, rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        name, label = self.rows[index]
        path = os.path.join(self.root, name)
        image = Image.open(path).convert("RGB")
        if self.transform is not None:
            image = self.transform(image)
        return image, label, index, path


def paths(root: Path, count: int) -> Built:
    """The ImageNet recipe of PyTorch's examples, over a list of files."""
    transform = T.Compose(
        [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    )
    rows = [(row["file"], row["label"]) for row in read_index(root, count)]
    return ImageList(str(root), rows, transform), {"batch_size": 64, "shuffle": True}


def read_patiently(path, attempts=10):
    if not os.path.exists(path):
        raise FileNotFoundError(path)
    for _ in range(attempts):
        try:
            return Image.open(path).convert("RGB")
        except OSError:
            print(f"Reading {path} again")
    raise OSError(f"{path} cannot be read")


class People(Dataset):
    def __init__(self, records, transform):
        self.records, self.transform = records, transform

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        path, identity, camera = self.records[index]
        return self.transform(read_patiently(path)), identity, camera, path


class EraseRectangle:
    def __init__(self, probability, fill, areas=(0.02, 0.4), flattest=0.3):
        self.probability, self.fill, self.areas, self.flattest = probability, fill, areas, flattest

    def __call__(self, tensor):
        if random.uniform(0, 1) < self.probability:
            for _ in range(100):
                area = random.uniform(*self.areas) * tensor.size(1) * tensor.size(2)
                aspect = random.uniform(self.flattest, 1 / self.flattest)
                rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
                if rows < tensor.size(1) and columns < tensor.size(2):
                    top = random.randint(0, tensor.size(1) - rows)
                    left = random.randint(0, tensor.size(2) - columns)
                    for channel, value in enumerate(self.fill):
                        tensor[channel, top : top + rows, left : left + columns] = value
                    break
        return tensor


def stack_people(samples):
    images, identities, _, _ = zip(*samples, strict=True)
    return torch.stack(images, dim=0), torch.tensor(identities, dtype=torch.int64)


def reid(root: Path, count: int) -> Built:
    """The "bag of tricks" baseline for re-identification, on files like Market-1501's."""
    transform = T.Compose(
        [
            T.Resize([256, 128]),
            T.RandomHorizontalFlip(p=0.5),
            T.Pad(10),
            T.RandomCrop([256, 128]),
            T.ToTensor(),
            T.Normalize(mean=MEAN, std=STD),
            EraseRectangle(0.5, MEAN),
        ]
    )
    files = sorted((root / "people").iterdir())[:count]
    records = [(str(file), int(file.name[:4]), int(file.name[6])) for file in files]
    arguments = {"batch_size": 64, "shuffle": True, "collate_fn": stack_people}
    return People(records, transform), arguments


class Unlabelled(Dataset):
    def __init__(self, files, size):
        self.files = files
        self.transform = T.Compose(
            [
                T.Lambda(lambda image: image if image.mode == "RGB" else image.convert("RGB")),
                T.RandomResizedCrop(size, (0.2, 1.0), interpolation=T.InterpolationMode.BICUBIC),
                T.RandomHorizontalFlip(),
                T.ToTensor(),
                T.Normalize(mean=MEAN, std=STD),
            ]
        )

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(Image.open(self.files[index]))


def mae(root: Path, count: int) -> Built:
    """MAE's pre-training as Transformers' example spells it, over `pathlib` paths."""
    files = sorted(root.glob("train/**/*.jpg"))[:count]
    return Unlabelled(files, 224), {"batch_size": 64, "shuffle": True, "drop_last": True}
