"""Photos, the cache, and stronger augmentation."""

from __future__ import annotations

import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import Dataset, StackDataset, Subset
from torchvision import transforms as t
from torchvision.datasets import ImageFolder

from liveloader import Cache, DataLoader

from .data import cifar10, plain
from .gil import show_gil
from .harness import WORKERS, Options, Run, TorchLoader, against_torch, epoch_of, race, show
from .wild.corpus import stored_corpus

_BATCH = 64


def photo_root(options: Options) -> Path:
    """The given folder, or made-up photos with ImageNet's sizes and encodings."""
    return options.photos or stored_corpus() / "train"


def photo_recipe() -> t.Compose:
    return t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), *plain().transforms])


def timm_recipe() -> Any:
    """The training transform of DeiT, Swin and ConvNeXt."""
    from timm.data import create_transform

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
    return create_transform(224, is_training=True, re_prob=0.25, re_mode="pixel", **policy)


def photos(options: Options) -> None:
    _against_torch("RandomResizedCrop(224)", photo_recipe(), options)


def timm(options: Options) -> None:
    if importlib.util.find_spec("timm") is None:
        print("\ntimm is not installed. `make test-frameworks` installs it.")
        return
    _against_torch("timm's RandAugment and erasing", timm_recipe(), options)


def _against_torch(title: str, transform: Any, options: Options) -> None:
    dataset = ImageFolder(photo_root(options), transform)

    def epoch(kind: type = DataLoader, **more: Any) -> Run:
        return epoch_of(kind(dataset, _BATCH, True, num_workers=WORKERS, **more))

    next(iter(DataLoader(dataset)))  # loads the kernels
    with tempfile.TemporaryDirectory() as scratch:
        ours = {
            "liveloader": epoch(),
            "liveloader, cached in memory": epoch(cache="8GB"),
            "liveloader, cached in a folder": epoch(cache=Cache("8GB", scratch)),
        }
        contenders = {"torch": epoch(TorchLoader), **ours}
        print("\nThe first epoch, which fills caches")
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            print(f"  {name:<46}{time.perf_counter() - started:6.2f} s")
        seconds = race(contenders, options.rounds)
        show(f"Photos with {title}, batch {_BATCH}", seconds, "torch", len(dataset))
        show_gil(ours)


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
        show_gil({"liveloader": epoch_of(DataLoader(dataset, 128, True, num_workers=WORKERS))})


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
    dataset = Handwritten(photo_root(options), jittered)
    next(iter(DataLoader(dataset, num_workers=1, timeout=99)))  # a timeout loads the kernels
    title = "A hand-written dataset of photos with ColorJitter, batch 64"
    against_torch(title, dataset, options, batch_size=_BATCH, shuffle=True)
