"""Real torchvision datasets over random pixels, laid out in memory as their constructors do."""

import numpy as np
import torch
from PIL import Image
from torchvision import datasets
from torchvision import transforms as v1

from liveloader import DataLoader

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


def scene(height, width, seed=0):
    """`[H, W, 3]` bytes with both smooth parts and sharp edges, and a lopsided histogram."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width][..., None] / max(height, width)
    waves = np.sin(rng.uniform(2, 9, 3) * y + rng.uniform(2, 9, 3) * x**2 + rng.uniform(0, 6, 3))
    patches = rng.integers(-40, 40, (height // 4 + 1, width // 4 + 1, 3)).repeat(4, 0).repeat(4, 1)
    return (120 + 70 * waves + patches[:height, :width] + rng.integers(-6, 6, waves.shape)).astype(
        np.uint8
    )


def photo_folder(root, sizes, extension="jpg", **options):
    """An `ImageFolder` root with two classes."""
    for number, size in enumerate(sizes):
        path = root / f"class{2 * number // len(sizes)}" / f"{number:03}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(*size, seed=number)).save(path, **options)
    return root


def fused(dataset):
    """All the images of a dataset that must be fused."""
    loader = DataLoader(dataset, len(dataset))
    assert loader.report().path == "fused", loader.report()
    return next(iter(loader))[0]


def assert_same_distribution(dataset):
    """Compares torch's images with ours along random directions, and in their mean and contrast."""
    from scipy.stats import ks_2samp

    both = [fused(dataset).float(), torch.stack([sample[0] for sample in dataset]).float()]
    coarse = torch.randn(8, both[0].shape[1], 3, 3)
    directions = torch.nn.functional.interpolate(coarse, both[0].shape[2:]).flatten(1)

    def features(images):
        flat, edges = images.flatten(1), images.diff(dim=3).abs().mean((1, 2, 3))
        found = torch.cat(
            [directions @ flat.T / flat.shape[1], torch.stack([flat.mean(1), flat.std(1), edges])]
        )
        # Noise keeps a difference in rounding from parting two values that many images share.
        return found + torch.randn_like(found) * both[1].abs().max() / 255

    for ours, theirs in zip(*map(features, both), strict=True):
        assert ks_2samp(ours, theirs).pvalue > 1e-4
