"""Photos, the cache, and stronger augmentation."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, StackDataset, Subset
from torchvision import transforms as t
from torchvision.datasets import ImageFolder

from liveloader import Cache, DataLoader

from .data import cifar10, plain
from .harness import WORKERS, Options, TorchLoader, against_torch, epoch_of, race, show

_BATCH = 64


@contextlib.contextmanager
def photo_root(options: Options) -> Iterator[Path]:
    """The given one, or 1,000 clouds of noise with the size and bulk of ImageNet's median."""
    if options.photos is not None:
        yield options.photos
        return
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        for number in range(1000):
            coarse = Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8))
            grain = generator.integers(-4, 5, (375, 500, 1))
            pixels = np.array(coarse.resize((500, 375), Image.Resampling.BICUBIC)) + grain
            (folder := Path(name, str(number % 10))).mkdir(exist_ok=True)
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(folder / f"{number}.jpg", quality=95, subsampling=0)
        yield Path(name)


def photo_recipe() -> t.Compose:
    return t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), *plain().transforms])


def photos(options: Options) -> None:
    with photo_root(options) as root, tempfile.TemporaryDirectory() as scratch:
        dataset = ImageFolder(root, photo_recipe())

        def loader(kind: type = DataLoader, **more: Any) -> Any:
            return kind(dataset, _BATCH, True, num_workers=WORKERS, **more)

        loaders = {
            "torch": loader(TorchLoader),
            "liveloader": loader(),
            "liveloader, cached in memory": loader(cache="8GB"),
            "liveloader, cached in a folder": loader(cache=Cache("8GB", scratch)),
        }
        print("\nThe first epoch, which compiles and fills caches")
        for name, each in loaders.items():
            started = time.perf_counter()
            epoch_of(each)()
            print(f"  {name:<46}{time.perf_counter() - started:6.2f} s")
        contenders = {name: epoch_of(each) for name, each in loaders.items()}
        seconds = race(contenders, options.rounds)
    show("Photos with RandomResizedCrop(224), batch 64", seconds, "torch", len(dataset))


def simclr(size: int) -> t.Compose:
    jitter = t.RandomApply([t.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    blur = t.RandomApply([t.GaussianBlur(size // 20 * 2 + 1)], 0.5)
    crop = t.RandomResizedCrop(size, (0.2, 1))
    steps = [crop, t.RandomHorizontalFlip(), jitter, t.RandomGrayscale(0.2), blur]
    return t.Compose([*steps, *plain().transforms])


def strong(options: Options) -> None:
    moves = [t.RandomCrop(32, padding=4), t.RandomHorizontalFlip(), t.TrivialAugmentWide()]
    trivial = t.Compose([*moves, *plain().transforms, t.RandomErasing()])
    view = Subset(cifar10(options.data, simclr(32)), range(10_000))
    datasets = {
        "TrivialAugmentWide and RandomErasing": Subset(
            cifar10(options.data, trivial), range(20_000)
        ),
        "SimCLR's recipe, two views": StackDataset(view, view),
    }
    for title, dataset in datasets.items():
        next(iter(DataLoader(dataset)))  # loads the kernels
        against_torch(
            f"CIFAR-10 with {title}, batch 128", dataset, options, batch_size=128, shuffle=True
        )


class Handwritten(Dataset):
    def __init__(self, root: Path, transform: Any) -> None:
        self.paths, self.transform = [path for path, _ in ImageFolder(root).samples], transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def samplewise(options: Options) -> None:
    crop, *rest = photo_recipe().transforms
    jittered = t.Compose([crop, t.ColorJitter(0.4, 0.4, 0.4, 0.1), *rest])
    with photo_root(options) as root:
        dataset = Handwritten(root, jittered)
        next(iter(DataLoader(dataset, num_workers=1, timeout=99)))  # a timeout loads the kernels
        title = "A hand-written dataset of photos with ColorJitter, batch 64"
        against_torch(title, dataset, options, batch_size=_BATCH, shuffle=True)
