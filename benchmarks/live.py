"""Changing a loader while it runs."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import WORKERS, Options, TorchLoader, epoch_of, race, show
from .pictures import photo_recipe, photo_root
from .processes import Computed

Edit = Callable[[DataLoader, torch.Tensor, torch.Tensor, torch.Tensor], None]


def _busy(index: int) -> tuple[torch.Tensor, int]:
    until = time.thread_time() + 1e-3
    while time.thread_time() < until:
        pass
    return torch.ones(128), index % 10


def _editing(dataset: Any, edit: Edit | None) -> Callable[[], None]:
    """An epoch of a new loader, in which a tenth of every batch is edited."""

    def run() -> None:
        loader = DataLoader(dataset, 128, True, num_workers=WORKERS, with_info=True)
        for (inputs, labels), info in loader:
            if edit is not None:
                edit(loader, info.indices[:13], inputs, labels)

    return run


def edits(options: Options) -> None:
    cifar = cifar10(options.data, recipe())
    stored = cifar.data[:13]
    kinds: dict[str, Edit | None] = {
        "unedited": None,
        "relabel": lambda loader, at, x, y: loader.relabel(at, y[:13]),
        "replace": lambda loader, at, x, y: loader.replace(at, x[:13], 0, before_transform=False),
    }
    before = {
        "replace before the transform": lambda loader, at, x, y: loader.replace(
            at, stored, 0, before_transform=True
        )
    }
    for title, dataset, every in (
        ("1 ms samples in processes", Computed(6400, _busy), kinds),
        ("fused CIFAR-10", cifar, {**kinds, **before}),
    ):
        seconds = race({name: _editing(dataset, e) for name, e in every.items()}, options.rounds)
        show(f"Editing a tenth of every batch: {title}", seconds, "unedited", len(dataset))


def _cost(action: Callable[[], object]) -> str:
    """Its time, and in a second call its peak of memory."""
    started = time.perf_counter()
    action()
    seconds = time.perf_counter() - started
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds * 1e3:.1f} ms, {peak / 2**20:.1f} MB"


def scale(options: Options) -> None:
    count = 10**6
    table = TensorDataset(torch.rand(count, 8), torch.zeros(count, dtype=torch.int64))
    indices, labels = torch.randperm(count), torch.ones(count, dtype=torch.int64)
    print(f"\nA million relabels: {_cost(lambda: DataLoader(table).relabel(indices, labels))}")

    loaders = {name: DataLoader(table, 1024, True) for name in ("a thousand", "a million")}
    loaders["a thousand"].relabel(indices[:1000], labels[:1000])
    loaders["a million"].relabel(indices, labels)
    calls = {n: lambda e=e: e.relabel(indices[:13], labels[:13]) for n, e in loaders.items()}
    show("Relabelling 13 more, after", race(calls, options.rounds), "a thousand")
    epochs = {name: epoch_of(loader) for name, loader in loaders.items()}
    show("An epoch, with this many relabelled", race(epochs, options.rounds), "a thousand", count)

    def huge(size: int) -> DataLoader:
        return DataLoader(TensorDataset(torch.ones(1).expand(10**9)), size, True, seed=0)

    def resume(state: dict[str, Any]) -> None:
        loader = huge(128)
        loader.load_state_dict(state)
        next(iter(loader))

    start = _cost(lambda: next(iter(huge(128))))
    print(f"\nA seeded shuffle of 10^9 items, to its first batch: {start}")
    for size, steps in ((128, 1), (10**5, 1000)):
        loader = huge(size)
        for _ in zip(range(steps), loader, strict=False):
            pass
        state = loader.state_dict()
        print(f"  resumed at position {state['position']:,}: {_cost(lambda s=state: resume(s))}")


def _first_batch_after(title: str, change: Callable[[DataLoader], None], rounds: int) -> None:
    """With a full pipeline, against the time in which one worker makes one batch."""
    loader = DataLoader(Computed(10**6, _busy), 64, num_workers=WORKERS, prefetch_factor=4)
    iterator, waits = iter(loader), []
    pids = {worker.pid for worker in iterator._workers}
    for _ in range(5 * rounds):
        for _ in range(6):
            next(iterator)
        started = time.perf_counter()
        change(loader)
        next(iterator)
        waits.append((time.perf_counter() - started) / (loader.batch_size * 1e-3))
    restarted = len({worker.pid for worker in iterator._workers} - pids)
    print(
        f"\nThe first batch after {title} takes {statistics.median(waits):.2f}× one batch's time; "
        f"{restarted} workers were restarted"
    )


def resize(options: Options) -> None:
    def change(loader: DataLoader) -> None:
        loader.batch_size = 129 - loader.batch_size

    _first_batch_after("a resize", change, options.rounds)


def put_back(options: Options) -> None:
    _first_batch_after("put_back", DataLoader.put_back, options.rounds)


def set_sampler(options: Options) -> None:
    def change(loader: DataLoader) -> None:
        loader.set_sampler(SubsetRandomSampler(range(10_000)))

    _first_batch_after("set_sampler", change, options.rounds)


def _wait_for_first_batch(loader: Any) -> float:
    """From `iter()` to the first batch, after a pause such as validation makes."""
    time.sleep(0.5)
    started = time.perf_counter()
    iterator = iter(loader)
    next(iterator)
    waited = time.perf_counter() - started
    epoch_of(iterator)()
    return waited


def next_epoch(options: Options) -> None:
    photos = ImageFolder(photo_root(options), photo_recipe())
    dataset = Subset(photos, range(min(len(photos), 384)))  # only an epoch's start is timed

    def loader(kind: type = DataLoader, **more: Any) -> Any:
        return kind(dataset, 64, True, num_workers=WORKERS, **more)

    loaders = {
        "torch, with persistent workers": loader(TorchLoader, persistent_workers=True),
        "liveloader": loader(),
        "liveloader, with seed=": loader(seed=0),
    }
    for each in loaders.values():
        epoch_of(each)()
    rounds = [list(map(_wait_for_first_batch, loaders.values())) for _ in range(options.rounds)]
    seconds = dict(zip(loaders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    show("The wait for an epoch's first batch of 64 photos", seconds, next(iter(loaders)))
