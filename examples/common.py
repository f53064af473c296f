"""The data, net and training steps that the examples share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision.transforms import v2

from examples.cifar import LAYOUTS, open_cifar10
from liveloader import TransformedDataset

TO_FLOAT = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45], [0.27])]
)
AUGMENT_DIGIT = v2.Compose([v2.RandomCrop(8, padding=1), TO_FLOAT])
AUGMENT_PHOTO = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), TO_FLOAT])
CIFAR_HELP = f"a folder that holds {LAYOUTS}"


def raw_digits() -> tuple[TensorDataset, TensorDataset]:
    """scikit-learn's 8×8 digits (Alpaydin and Kaynak), split at random into training and test."""
    from sklearn.datasets import load_digits

    source = load_digits()
    images = torch.tensor(source.images * 15, dtype=torch.uint8).unsqueeze(1)
    labels = torch.tensor(source.target)
    training, test = torch.randperm(len(labels)).tensor_split([len(labels) * 4 // 5])
    return tuple(TensorDataset(images[rows], labels[rows]) for rows in (training, test))


def pictures(cifar10: Path | None = None) -> tuple[Dataset, Dataset]:
    """An augmented training set and a plain test set: the digits, or CIFAR-10 from a folder."""
    if cifar10:
        return open_cifar10(cifar10, AUGMENT_PHOTO), open_cifar10(cifar10, TO_FLOAT, train=False)
    training, test = raw_digits()
    return TransformedDataset(training, AUGMENT_DIGIT), TransformedDataset(test, TO_FLOAT)


def at_most(count: int, dataset: Dataset) -> Subset:
    return Subset(dataset, torch.randperm(len(dataset))[:count].tolist())


def small_net(shape: Sequence[int], outputs: int = 10) -> nn.Module:
    """For images of `shape`. Early pooling and channels-last make it quicker on a CPU."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for given, made in ((channels, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(given, made, 3, padding=1), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(made), nn.ReLU()]
    head = nn.Linear(64 * (height // 8) * (width // 8), outputs)
    return nn.Sequential(*layers, nn.Flatten(), head).to(memory_format=torch.channels_last)


def learn(model: nn.Module, optimiser: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    """One step of training. Returns which samples the model had right."""
    logits = model.train()(x)
    optimiser.zero_grad()
    nn.functional.cross_entropy(logits, y).backward()
    optimiser.step()
    return logits.argmax(1) == y


@torch.no_grad()
def accuracy(model: nn.Module, batches: Iterable) -> float:
    model.eval()
    return torch.cat([model(x).argmax(1) == y for x, y in batches]).double().mean().item()
