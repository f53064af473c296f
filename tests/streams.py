"""The seeded streams that are released, each as a function that makes its loaders."""

import hashlib
import random
import warnings

import numpy as np
import torch
from helpers import TESTS, seed_all
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision import MEAN, STD, cifar, recipe

from liveloader import (
    BlockShuffleSampler,
    DataLoader,
    Negatives,
    RandomIdentitySampler,
    TransformedDataset,
)

PHOTOS = TESTS / "fixtures" / "photos"


def images(transform, count=24):
    """CIFAR's layout, with pixels from plain arithmetic, which no library's release can change."""
    n, y, x, c = np.ogrid[:count, :32, :32, :3]
    pixels = (n * 37 + y * (5 + c) + x * (3 + n % 5) + (x * y + n) % 7 * 9 + c * 61) % 256
    return cifar(transform, data=pixels.astype(np.uint8))


def table(count=60):
    rows = torch.arange(count)
    return data.TensorDataset(rows, rows * 7 % 9)


class HandWritten(data.Dataset):
    def __init__(self):
        self.pixels, self.transform = images(None).data, recipe()

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        image = self.transform(Image.fromarray(self.pixels[index]))
        return image, np.random.randint(1000), random.getrandbits(20)


class Counting(data.IterableDataset):
    def __iter__(self):
        return ((n, torch.randint(1000, ()), random.getrandbits(20)) for n in range(10))


class Flaky(data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return 1 // (index % 17) * 0 + index, random.getrandbits(20)


def shuffled(dataset, path="fused", **options):
    loader = DataLoader(dataset, 5, shuffle=True, **{"seed": 1, **options})
    assert loader.report().path == path
    return [loader]


def augmented(*steps):
    return shuffled(images(v1.Compose([*steps, v1.PILToTensor()])))


def photos():
    steps = [v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.PILToTensor()]
    return shuffled(datasets.ImageFolder(PHOTOS, v1.Compose(steps)))


def two_views():
    colour = [v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v1.RandomGrayscale(0.2)]
    view = images(v1.Compose([v1.RandomResizedCrop(16), *colour, v1.PILToTensor()]))
    return shuffled(data.StackDataset(view, view))


def erasing(value):
    return shuffled(images(v1.Compose([*recipe().transforms, v1.RandomErasing(value=value)]), 10))


def tensor_images():
    stored = data.TensorDataset(torch.from_numpy(images(None).data).permute(0, 3, 1, 2))
    steps = [v2.RandomCrop(28, padding=2, padding_mode="reflect"), v2.RandomVerticalFlip()]
    return shuffled(TransformedDataset(stored, v2.Compose(steps)))


def identities(**options):
    dataset = table()
    sampler = RandomIdentitySampler(dataset, 6, 2)
    return [DataLoader(dataset, 6, sampler=sampler, **{"seed": 1, **options})]


def weights(replacement, *, reweighted):
    sampler = data.WeightedRandomSampler([1 + n % 4 for n in range(60)], 40, replacement)
    loader = DataLoader(table(), 6, sampler=sampler, seed=1)
    if reweighted:
        loader.reweight(range(10), 9.0)
    return [loader]


def with_exclusions(loaders):
    for loader in loaders:
        loader.exclude(range(0, 60, 4))
    return loaders


def blocks():
    dataset = table(20_000)
    return [DataLoader(dataset, 999, sampler=BlockShuffleSampler(dataset, blocks_open=2), seed=1)]


def two_ranks(make):
    return [loader for rank in range(2) for loader in make(distributed=(rank, 2))]


STREAMS = {
    "cifar": lambda: shuffled(images(recipe())),
    "cifar v2": lambda: shuffled(images(recipe(v2))),
    "cifar by the global seed": lambda: shuffled(images(recipe()), seed=None),
    "tensor images": tensor_images,
    "photos": photos,
    "RandAugment": lambda: augmented(v1.RandAugment()),
    "TrivialAugmentWide": lambda: augmented(v1.TrivialAugmentWide()),
    "AutoAugment": lambda: augmented(v1.AutoAugment(v1.AutoAugmentPolicy.CIFAR10)),
    "erasing": lambda: erasing(0),
    "erasing with noise": lambda: erasing("random"),
    "two views": two_views,
    "per sample": lambda: shuffled(HandWritten(), "compiled per sample"),
    "per sample with kernels": lambda: shuffled(
        HandWritten(), "compiled per sample", num_workers=2, timeout=60
    ),
    "long shuffle": lambda: [DataLoader(table(5000), 500, shuffle=True, seed=1)],
    "iterable": lambda: [DataLoader(Counting(), 4, num_workers=2, seed=1)],
    "own sampler": lambda: [
        DataLoader(table(), 7, sampler=data.SubsetRandomSampler(range(10, 50)), seed=1)
    ],
    "substitutes": lambda: shuffled(Flaky(), "as written", on_error="substitute"),
    "identities": identities,
    "identities with exclusions": lambda: with_exclusions(identities()),
    "weights": lambda: weights(True, reweighted=False),
    "weights with exclusions": lambda: with_exclusions(weights(True, reweighted=False)),
    "new weights": lambda: weights(True, reweighted=True),
    "new weights with exclusions": lambda: with_exclusions(weights(True, reweighted=True)),
    "new weights without replacement": lambda: weights(False, reweighted=True),
    "negatives": lambda: shuffled(table(), negatives=Negatives(3, differ="label")),
    "augmented negatives": lambda: shuffled(images(recipe()), negatives=Negatives(2)),
    "shared negatives": lambda: shuffled(table(), negatives=Negatives(4, shared=True)),
    "blocks": blocks,
    "two ranks": lambda: two_ranks(lambda **rank: shuffled(images(recipe()), **rank)),
    "identities on two ranks": lambda: two_ranks(identities),
}


def whole_numbers(batch):
    """Floats are normalised images. They go back to bytes, since CPUs differ in their last bit."""
    if isinstance(batch, list | tuple):
        return [array for part in batch for array in whole_numbers(part)]
    if batch.is_floating_point():
        std, mean = (torch.tensor(each).double().view(3, 1, 1) for each in (STD, MEAN))
        batch = ((batch.double() * std + mean) * 255).round()
    return [np.array(batch.shape, "<i8"), batch.numpy().astype("<i8")]


def digest(batches):
    arrays = (array for batch in batches for array in whole_numbers(batch))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def two_epochs(name):
    """The digest of each."""
    seed_all()
    loaders = STREAMS[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [digest(batch for loader in loaders for batch in loader) for _ in range(2)]


def resumable():
    """Unseeded loaders with fused augmentation, for the states in `states-fused.pt`."""
    steps = [v1.RandomResizedCrop(16), v1.TrivialAugmentWide(), v1.PILToTensor()]
    return {
        "cifar": DataLoader(images(recipe()), 5, shuffle=True),
        "cifar without a seed": DataLoader(images(recipe()), 5, shuffle=True),
        "policy": DataLoader(images(v1.Compose(steps)), 5, shuffle=True),
    }
