"""Timing the pipelines in torch's loader and in ours, with the same arguments."""

from __future__ import annotations

import statistics
import time
import warnings
from typing import Any

from liveloader import DataLoader

from ..footprint import apart, megabytes
from ..harness import WORKERS, Options, TorchLoader, epoch_of, race, show
from ..processes import OwnCifar
from . import PIPELINES, Pipeline
from .corpus import stored_corpus

NAMES = [*PIPELINES, "first-epoch", "memory"]
_CONTENDERS: dict[str, tuple[type, dict[str, Any]]] = {
    "torch": (TorchLoader, {}),
    "liveloader": (DataLoader, {}),
    "cached": (DataLoader, {"cache": "2GB"}),
}
_SHORT_EPOCH = 10_000


def wild(options: Options) -> None:
    names = options.pipelines or NAMES
    stored_corpus()
    if pipelines := [PIPELINES[name] for name in names if name in PIPELINES]:
        _table(pipelines, options.rounds)
    if "first-epoch" in names:
        _first_epochs(options)
    if "memory" in names:
        _memory()


def _loader(contender: str, pipeline: Pipeline) -> Any:
    """Each has a dataset of its own, so that nothing that one does to it can reach another."""
    kind, more = _CONTENDERS[contender]
    dataset, arguments = pipeline.make()
    return kind(dataset, num_workers=WORKERS, **arguments, **more)


def _rates(pipeline: Pipeline, rounds: int) -> list[float]:
    """The samples a second of each contender."""
    loaders = {contender: _loader(contender, pipeline) for contender in _CONTENDERS}
    epochs = {contender: epoch_of(loader) for contender, loader in loaders.items()}
    for contender in ("liveloader", "cached"):
        epochs[contender]()  # compiles the kernels, and fills the cache
    seconds = race(epochs, rounds)
    for contender in ("liveloader", "cached"):
        loaders[contender].close()
    return [pipeline.samples / time_taken for time_taken in seconds.values()]


def _table(pipelines: list[Pipeline], rounds: int) -> None:
    print(f"\nPipelines as people write them, in samples a second with {WORKERS} workers")
    print(f"  {'':<57}{'torch':>8}{'liveloader':>19}{'with cache=':>19}")
    ratios = []
    for pipeline in pipelines:
        if missing := pipeline.missing():
            print(f"  {pipeline.name:<16}skipped: it needs {' and '.join(missing)}")
            continue
        with warnings.catch_warnings(record=True) as caught:
            baseline, *rates = _rates(pipeline, rounds)
        ratios.append([rate / baseline for rate in rates])
        ours = "".join(f"{rate:11,.0f}{rate / baseline:7.2f}×" for rate in rates)
        print(f"  {pipeline.name:<16}{pipeline.summary:<41}{baseline:8,.0f}{ours}", flush=True)
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            print(f"  {'':<16}warned: {message}")
    if ratios:
        means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
        title = f"Geometric mean of {len(ratios)}"
        print(f"  {title:<65}" + "".join(f"{mean:18.2f}×" for mean in means))


def _first_epoch(contender: str, options: Options) -> float:
    dataset = OwnCifar(options)
    dataset.images, dataset.labels = dataset.images[:_SHORT_EPOCH], dataset.labels[:_SHORT_EPOCH]
    kind, _ = _CONTENDERS[contender]
    started = time.perf_counter()
    epoch_of(kind(dataset, 128, True, num_workers=WORKERS))()
    return time.perf_counter() - started


def _first_epochs(options: Options) -> None:
    apart(_first_epoch, "liveloader", options)  # leaves the kernels on disk
    times: dict[str, list[float]] = {"torch": [], "liveloader": []}
    for _ in range(options.rounds):
        for contender, seconds in times.items():
            seconds.append(apart(_first_epoch, contender, options))
    medians = {contender: statistics.median(seconds) for contender, seconds in times.items()}
    title = f"A new process's first epoch: {_SHORT_EPOCH:,} samples of hand-written CIFAR"
    show(title, medians, "torch", _SHORT_EPOCH)


def _peak(contender: str) -> tuple[float, float]:
    """The megabytes before the first epoch, and the most at any batch of three."""
    loader = _loader(contender, PIPELINES["paths"])
    return megabytes(), max(megabytes() for _ in range(3) for _ in loader)


def _memory() -> None:
    print("\nMemory of `paths` with its workers (proportional set size): the peak, and the rise")
    for contender in _CONTENDERS:
        before, peak = apart(_peak, contender)
        print(f"  {contender:<46}{peak:8.0f} MB{peak - before:8.0f} MB", flush=True)
