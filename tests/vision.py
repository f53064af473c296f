"""Real torchvision datasets over random pixels, laid out in memory as their constructors do."""

import numpy as np
import torch
from torchvision import datasets
from torchvision import transforms as v1

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)


def recipe(t=v1):
    to_float = [t.ToTensor()] if t is v1 else [t.ToImage(), t.ToDtype(torch.float32, scale=True)]
    moves = [t.RandomCrop(32, padding=4), t.RandomHorizontalFlip()]
    return t.Compose([*moves, *to_float, t.Normalize(MEAN, STD)])


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def _made(kind, transform, target_transform, **attributes):
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, "", None, transform, target_transform)
    vars(dataset).update(attributes)
    return dataset


def cifar(transform=None, target_transform=None, count=20, kind=datasets.CIFAR10, data=None):
    data = pixels(count, 3, 32, 32).transpose(0, 2, 3, 1) if data is None else data
    targets = [index % 10 for index in range(len(data))]
    return _made(kind, transform, target_transform, data=data, targets=targets)


def mnist(transform=None, target_transform=None, count=20, kind=datasets.MNIST):
    data, targets = torch.from_numpy(pixels(count, 28, 28)), torch.arange(count) % 10
    return _made(kind, transform, target_transform, data=data, targets=targets)


def qmnist(transform=None, compat=True):
    data, targets = torch.from_numpy(pixels(20, 28, 28)), torch.arange(160).view(20, 8)
    return _made(datasets.QMNIST, transform, None, data=data, targets=targets, compat=compat)


def svhn(transform=None):
    data = np.asfortranarray(pixels(32, 32, 3, 20)).transpose(3, 2, 0, 1)
    return _made(datasets.SVHN, transform, None, data=data, labels=np.arange(20) % 10)


def stl10(transform=None):
    data, labels = pixels(9, 3, 96, 96).transpose(0, 1, 3, 2), np.arange(9, dtype=np.uint8)
    return _made(datasets.STL10, transform, None, data=data, labels=labels)
