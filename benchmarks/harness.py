"""Timing contenders in turn, so that a noisy machine is unfair to none of them."""

from __future__ import annotations

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

TorchLoader = torch.utils.data.DataLoader
Run = Callable[[], object]
WORKERS = 2
_MIN_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    data: Path | None
    rounds: int
    ratings: Path | None = None
    photos: Path | None = None
    pipelines: tuple[str, ...] = ()


def hardware() -> str:
    import numba
    import torchvision

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, "
        f"{platform.system()}; Python {platform.python_version()}, torch {torch.__version__}, "
        f"torchvision {torchvision.__version__}, Numba {numba.__version__}"
    )


def epoch_of(loader: Iterable[Any]) -> Callable[[], None]:
    """A whole epoch, from `iter()` to the workers' end."""

    def run() -> None:
        for _ in loader:
            pass

    return run


def race(contenders: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """The median seconds of each contender. A round repeats a quick one for a second."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            started, runs = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < _MIN_SECONDS:
                run()
                runs += 1
            seconds[name].append(elapsed / runs)
    return {name: statistics.median(times) for name, times in seconds.items()}


def show(title: str, seconds: Mapping[str, float], baseline: str, samples: int = 0) -> None:
    print(f"\n{title}")
    for name, time_taken in seconds.items():
        amount = (
            f"{samples / time_taken:,.0f} samples/s" if samples else f"{time_taken * 1e3:.2f} ms"
        )
        print(f"  {name:<46}{amount:>22}{seconds[baseline] / time_taken:9.2f}×", flush=True)


def behind_wrapper(
    title: str, samples: int, rounds: int, *, alone: Run, ready: Run, wrapped: Run
) -> None:
    """Our loader behind a framework's wrapper, beside the slower of the two on its own."""
    contenders = {
        "liveloader alone": alone,
        "the wrapper over ready-made batches": ready,
        "the wrapper over liveloader": wrapped,
    }
    for warm_up in contenders.values():
        warm_up()
    *apart, _ = seconds = race(contenders, rounds)
    show(title, seconds, max(apart, key=seconds.__getitem__), samples)


def against_torch(title: str, dataset: Any, options: Options, **arguments: Any) -> None:
    """Both loaders with the same arguments."""
    from liveloader import DataLoader

    kinds = {"torch": TorchLoader, "liveloader": DataLoader}
    loaders = {
        name: kind(dataset, num_workers=WORKERS, **arguments) for name, kind in kinds.items()
    }
    seconds = race({name: epoch_of(loader) for name, loader in loaders.items()}, options.rounds)
    show(title, seconds, "torch", len(dataset))
