"""Start-up time and memory, each measured in a new interpreter."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from torchvision.datasets import ImageFolder

from liveloader import DataLoader

from .data import cifar10, recipe
from .harness import WORKERS, Options, TorchLoader
from .pictures import photo_recipe, photo_root
from .processes import ready_made

_IMPORT = """
import time, torch
started = time.perf_counter()
import liveloader
imported = time.perf_counter()
liveloader.install(cache="8GB", seed=0)
print(imported - started, time.perf_counter() - imported)
"""


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new interpreter."""
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    process = context.Process(target=_answer, args=(results, function, arguments))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{function.__name__} failed")
    return results.get()


def _answer(results: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    multiprocessing.set_start_method(None, force=True)
    results.put(function(*arguments))


def _first_batch(kernel_cache: str, photos: Path | None) -> float:
    os.environ["NUMBA_CACHE_DIR"] = kernel_cache
    dataset = ImageFolder(photos, photo_recipe()) if photos else cifar10(None, recipe())
    started = time.perf_counter()
    next(iter(DataLoader(dataset, 64 if photos else 128, True, num_workers=WORKERS)))
    return time.perf_counter() - started


def startup(options: Options) -> None:
    rounds = range(options.rounds)
    lines = [subprocess.check_output([sys.executable, "-c", _IMPORT]) for _ in rounds]
    imports, installs = zip(*(map(float, line.split()) for line in lines), strict=True)
    print("\nStart-up")
    print(f"  import, after torch: {statistics.median(imports) * 1e3:.0f} ms")
    print(f"  install(), after that: {statistics.median(installs) * 1e3:.0f} ms")
    for title, photos in (("CIFAR-10", None), ("photos", photo_root(options))):
        with tempfile.TemporaryDirectory() as cache:
            cold = apart(_first_batch, cache, photos)
            warm = statistics.median(apart(_first_batch, cache, photos) for _ in rounds)
        print(f"  first batch of {title}: {warm:.2f} s; the first time ever: {cold:.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        command, started = [sys.executable, "-m", "liveloader", "compile"], time.perf_counter()
        subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": cache})
        print(f"  python -m liveloader compile: {time.perf_counter() - started:.0f} s")


def megabytes() -> float:
    """Of this process and its children, with shared pages counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # a worker may end before its epoch
            total += process.memory_full_info().pss
    return total / 2**20


def _peaks(kind: type, workload: str) -> tuple[float, float]:
    """The memory added at its peak, over the first tenth of a run and over the rest."""
    if workload == "fused":
        dataset, size, epochs = cifar10(None, recipe()), 128, 10
    else:
        dataset, size, epochs = ready_made(1920, 3, 224, 224), 64, 10
    loader = kind(dataset, size, True, num_workers=WORKERS)
    before, peaks = megabytes(), []
    for _ in range(epochs):
        middle = range(5, len(loader) - 10, len(loader) // 10)
        peaks.append(max(megabytes() for step, _ in enumerate(loader) if step in middle))
    return peaks[0] - before, max(peaks[1:]) - before


def memory(options: Options) -> None:
    print("\nMemory added (proportional set size): first epoch, and the nine after it")
    for title, kind, workload in (
        ("3×224×224 floats, torch", TorchLoader, "large"),
        ("3×224×224 floats, liveloader", DataLoader, "large"),
        ("CIFAR-10 recipe, liveloader, with Numba", DataLoader, "fused"),
    ):
        first, later = apart(_peaks, kind, workload)
        print(f"  {title:<46}{first:8.0f} MB{later:8.0f} MB", flush=True)
    for title, cache in (("uncached", None), ("with a budget of 200 MB", "200MB")):
        first, later = apart(_photo_peaks, photo_root(options), cache)
        print(f"  {f'Photos, liveloader, {title}':<46}{first:8.0f} MB{later:8.0f} MB", flush=True)


def _photo_peaks(root: Path, cache: str | None) -> tuple[float, float]:
    loader = DataLoader(
        ImageFolder(root, photo_recipe()), 64, True, num_workers=WORKERS, cache=cache
    )
    before = megabytes()
    peaks = [max(megabytes() for _ in loader) for _ in range(10)]
    return peaks[0] - before, max(peaks[1:]) - before
