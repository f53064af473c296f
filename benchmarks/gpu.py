"""Training a ResNet-50 on photos behind each loader, and the loaders alone with more workers.

The idle share is the part of the time that the GPU would not need with ready-made batches. So it
counts waiting for data, copies on the training stream, and a training thread that is held up.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet50

from liveloader import DataLoader

from .data import plain
from .harness import TorchLoader, hardware
from .wild.corpus import stored_corpus

Step = Callable[[Tensor, Tensor], object]
_EPOCH = 500_000
"""The samples in an epoch, which repeats the photos so that no measurement sees it end."""
_WARM_UP_STEPS = 5
_LOADERS = (
    "torch, pin_memory=True",
    "liveloader, pin_memory=True",
    "liveloader, device=",
    "liveloader, device= and cache=",
)


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device(options.device)
        self.deadline = time.monotonic() + options.limit
        self.root = stored_corpus() / "train"

    def recipes(self) -> dict[str, Any]:
        size = self.options.size
        moves = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
        recipes = {"RandomResizedCrop and a flip": transforms.Compose([*moves, plain()])}
        if importlib.util.find_spec("timm"):
            from timm.data import create_transform

            erasing = {"re_prob": 0.25, "re_mode": "pixel"}
            policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
            recipes["timm's recipe"] = create_transform(size, True, **policy, **erasing)
        return recipes

    def dataset(self, recipe: Any) -> Subset[Any]:
        photos, rng = ImageFolder(self.root, recipe), np.random.default_rng(0)
        chosen = rng.permutation(len(photos))[: self.options.photos]
        return Subset(photos, np.resize(chosen, _EPOCH))

    def loader(self, name: str, dataset: Any, workers: int) -> Any:
        is_cuda = self.device.type == "cuda"
        options = {"device": self.device} if "device=" in name else {"pin_memory": is_cuda}
        options |= {"cache": "4GB"} if "cache=" in name else {}
        kind = TorchLoader if name.startswith("torch") else DataLoader
        return kind(
            dataset, self.options.batch_size, num_workers=workers, drop_last=True, **options
        )

    def compile_kernels(self, dataset: Any) -> None:
        for name in _LOADERS[1:3]:
            with contextlib.closing(self.loader(name, dataset, 0)) as loader:
                next(iter(loader))

    def training_step(self) -> Step:
        torch.backends.cudnn.benchmark = True
        model = resnet50(weights=None).to(self.device, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step(images: Tensor, labels: Tensor) -> None:
            # Many CPUs only emulate half precision.
            with torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
                scores = model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return step

    def rate(
        self, batches: Iterator[Any], step: Step, seconds: float, *, warm_up: int, at_once: int = 1
    ) -> float:
        """Images a second, over whole rounds of `at_once` batches. NaN if time has run out."""

        def run(count: int) -> bool:
            for _ in range(count):
                if time.monotonic() > self.deadline:
                    return False
                step(*(each.to(self.device, non_blocking=True) for each in next(batches)))
            return True

        def now() -> float:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return time.perf_counter()

        if not run(warm_up):
            return math.nan
        started, count = now(), 0
        while not count or time.perf_counter() - started < seconds:
            if not run(at_once):
                return math.nan
            count += at_once
        return count * self.options.batch_size / (now() - started)

    def rate_behind(
        self, name: str, dataset: Any, workers: int, step: Step, seconds: float
    ) -> float:
        loader = self.loader(name, dataset, workers)
        # Workers finish their batches at about the same time, so only whole rounds are fair.
        filling = self.options.photos / self.options.batch_size if "cache=" in name else 1
        rounds = math.ceil(filling / workers)
        with contextlib.ExitStack() as stack:
            if isinstance(loader, DataLoader):
                stack.callback(loader.close)
            batches = stack.enter_context(contextlib.closing(_endless(loader)))
            return self.rate(batches, step, seconds, warm_up=rounds * workers, at_once=workers)

    def training(self, datasets: dict[str, Any]) -> None:
        options, step = self.options, self.training_step()
        workers, seconds = options.training_workers, options.seconds
        first = next(iter(TorchLoader(next(iter(datasets.values())), options.batch_size)))
        ready = itertools.repeat([each.to(self.device) for each in first])
        ceiling = self.rate(ready, step, seconds, warm_up=_WARM_UP_STEPS)
        print(f"\n{f'ResNet-50, {workers} workers':<36}{'images/s':>10}{'GPU idle':>10}")
        print(f"{'Ready-made batches':<36}{_cell(ceiling)}", flush=True)
        for title, dataset in datasets.items():
            print(title)
            for name in _LOADERS:
                rate = self.rate_behind(name, dataset, workers, step, seconds)
                idle = "" if math.isnan(rate) else f"{max(0, 1 - rate / ceiling):>10.0%}"
                print(f"  {name:<34}{_cell(rate)}{idle}", flush=True)

    def scaling(self, title: str, dataset: Any) -> None:
        counts, seconds = self.options.workers, self.options.seconds / 2
        print(f"\nImages/s that reach the device, with no model: {title}")
        print(f"  {'workers':<34}{''.join(f'{count:>10}' for count in counts)}")
        for name in _LOADERS:
            print(f"  {name:<34}", end="", flush=True)
            for count in counts:
                rate = self.rate_behind(name, dataset, count, lambda *batch: None, seconds)
                print(_cell(rate), end="", flush=True)
            print()


def _endless(loader: Iterable[Any]) -> Any:
    while True:
        yield from loader


def _cell(rate: float) -> str:
    return f"{'no time':>10}" if math.isnan(rate) else f"{rate:>10,.0f}"


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"should be at least 1, but is {number}")
    return number


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, cores = parser.add_argument, os.cpu_count() or 1
    add("--device", default="cuda", help="a CUDA device, or cpu to try the benchmark itself")
    add("--batch-size", type=_positive, default=128, help="the images in a batch")
    add("--size", type=_positive, default=224, help="the side of an image")
    add("--photos", type=_positive, default=1536, help="the most photos to use")
    add("--training-workers", type=_positive, default=min(8, cores), help="workers in training")
    add("--workers", type=_positive, nargs="+", default=[1, 2, 4, 8, 16], help="those without it")
    add("--seconds", type=float, default=8, help="for each measurement, and half without training")
    add("--limit", type=float, default=430, help="the seconds after which nothing is measured")
    options = parser.parse_args(arguments)
    is_cuda = torch.device(options.device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} finds no CUDA device. To try the benchmark without one, "
            "pass --device cpu --batch-size 4 --size 32 --photos 16 --seconds 0.2 --workers 1 2"
        )

    benchmark = Benchmark(options)
    print(hardware())
    device = torch.cuda.get_device_name(benchmark.device) if is_cuda else options.device
    print(f"{device}; batches of {options.batch_size} images, {options.size}×{options.size}")
    datasets = {title: benchmark.dataset(recipe) for title, recipe in benchmark.recipes().items()}
    for dataset in datasets.values():
        benchmark.compile_kernels(dataset)
    benchmark.training(datasets)
    benchmark.scaling(*next(iter(datasets.items())))


if __name__ == "__main__":
    main()
