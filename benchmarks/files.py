"""Rows in many files."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from torch.utils.data import BatchSampler, ConcatDataset, Dataset, RandomSampler

from liveloader import BlockShuffleSampler, DataLoader, FileDataset

from .harness import WORKERS, Options, TorchLoader, epoch_of, race, show

_WIDTH, _BATCH = 32, 1024
_PRIVATE_MEMORY = """
import re, sys
from liveloader import DataLoader, FileDataset

def private():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

loader = DataLoader(FileDataset(sys.argv[1], cache_dir=sys.argv[2]), 1024, True)
print(max(private() for _ in loader))
"""


def _as_lists(rows: np.ndarray) -> Any:
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.reshape(-1), _WIDTH)})


def _as_columns(rows: np.ndarray) -> Any:
    return pa.table({f"x{number}": column for number, column in enumerate(rows.T)})


_WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "npy": np.save,
    "list.parquet": lambda path, rows: pq.write_table(_as_lists(rows), path),
    "columns.parquet": lambda path, rows: pq.write_table(_as_columns(rows), path),
    "csv": lambda path, rows: pyarrow.csv.write_csv(_as_columns(rows), path),
}


def _write(folder: Path, kind: str, files: int, rows: int) -> str:
    """The glob of some new files."""
    generator = np.random.default_rng(0)
    for number in range(files):
        values = generator.random((rows // files, _WIDTH), np.float32)
        _WRITERS[kind](folder / f"{rows}-{number}.{kind}", values)
    return str(folder / f"{rows}-*.{kind}")


class Mapped(Dataset):
    """The usual way."""

    def __init__(self, path: str) -> None:
        self.rows = np.load(path, mmap_mode="c")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.rows[index])


class Tuned(Mapped):
    """Without the cost of NumPy's `memmap` class at every row."""

    def __init__(self, path: str) -> None:
        self.rows = np.asarray(np.load(path, mmap_mode="c"))


def _hugging_face(paths: list[str], cache: Path) -> dict[str, Any]:
    """As its manual shows, and with whole batches as indices, which is quicker."""
    import datasets

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_parquet(paths, cache_dir=str(cache)).with_format("torch")
    batches = BatchSampler(RandomSampler(table), _BATCH, False)
    return {
        "datasets": TorchLoader(table, _BATCH, True, num_workers=WORKERS),
        "datasets, by batch": TorchLoader(table, None, sampler=batches, num_workers=WORKERS),
    }


def files(options: Options) -> None:
    rows = 10**6
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = {
            kind: FileDataset(_write(folder, kind, 100, rows), cache_dir=folder / "cache")
            for kind in ("npy", "list.parquet", "columns.parquet")
        }
        loaders = {}
        for count in (0, WORKERS):
            for who, part in {"torch": Mapped, "tuned maps in torch": Tuned}.items():
                maps = ConcatDataset(map(part, ours["npy"].files))
                loaders[f"{who}, {count} workers"] = TorchLoader(
                    maps, _BATCH, True, num_workers=count
                )
            for kind, dataset in ours.items():
                loader = DataLoader(dataset, _BATCH, True, num_workers=count)
                loaders[f"liveloader, {kind}, {count} workers"] = loader
        blocks = BlockShuffleSampler(ours["npy"])
        loaders["liveloader, npy, in blocks"] = DataLoader(ours["npy"], _BATCH, sampler=blocks)
        loaders["FileDataset of npy in torch's loader"] = TorchLoader(ours["npy"], _BATCH, True)
        for _ in range(2):  # the second epoch loads the kernel
            epoch_of(loaders["liveloader, npy, 0 workers"])()
        if importlib.util.find_spec("datasets"):
            loaders |= _hugging_face(list(ours["list.parquet"].files), folder / "theirs")
        seconds = race({name: epoch_of(each) for name, each in loaders.items()}, options.rounds)
    best = min((name for name in seconds if name.startswith("torch")), key=seconds.__getitem__)
    show("1M rows of 32 floats in 100 files, shuffled, batch 1024", seconds, best, rows)


def opening(options: Options) -> None:
    print("\nOpening 1M rows in 1,000 files")
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), Path(name, "cache")
        for kind in _WRITERS:
            pattern, seconds = _write(folder, kind, 1000, 10**6), []
            for _ in range(1 + options.rounds):
                started = time.perf_counter()
                FileDataset(pattern, cache_dir=cache)
                seconds.append(time.perf_counter() - started)
            print(f"  {kind:<18}{seconds[0]:6.2f} s, and again {np.median(seconds[1:]):.2f} s")
    if sys.platform == "linux":
        _growth()


def _growth() -> None:
    print("\nPrivate memory in a shuffled epoch over 100 files, from 500,000 rows to 5M")
    for kind in ("npy", "list.parquet"):
        with tempfile.TemporaryDirectory() as name:
            peaks = []
            for rows in (500_000, 5_000_000):
                pattern = _write(Path(name), kind, 100, rows)
                command = [sys.executable, "-c", _PRIVATE_MEMORY, pattern, f"{name}/cache"]
                peaks.append([int(subprocess.check_output(command)) for _ in range(2)])
        first, again = np.subtract(peaks[1], peaks[0]) / 4_500_000
        print(
            f"  {kind:<18}{first:6.1f} bytes a row more after indexing, {again:.1f} in later runs"
        )
