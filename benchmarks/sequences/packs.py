"""Packing real text: the fill, the speed beside Grain's first-fit, and the cost of planning."""

from __future__ import annotations

import importlib.util
import tempfile
import time
import tracemalloc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from liveloader import DataLoader, FileDataset, PackedDataset

from ..harness import WORKERS, Options, TorchLoader, epoch_of, race
from .corpus import documents, write_parquet

LENGTH, BATCH_SIZE = 2048, 16


def packing(options: Options) -> None:
    rows = documents(LENGTH)
    tokens = sum(map(len, rows))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = FileDataset(write_parquet(folder / "text", rows), cache_dir=folder / "cache")

        def loader(kind: Any = DataLoader, source: Any = files, split: bool = False, **how: int):
            return kind(PackedDataset(source, LENGTH, split=split), BATCH_SIZE, True, **how)

        loaders = {
            **_grain(rows),
            "torch's loader, Parquet": loader(TorchLoader),
            "liveloader, a list of arrays": loader(source=rows),
            "liveloader, Parquet": loader(),
            f"liveloader, Parquet, {WORKERS} workers": loader(num_workers=WORKERS),
            "liveloader, Parquet, split=True": loader(split=True),
        }
        for each in loaders.values():
            for _ in range(2 * isinstance(each, DataLoader)):  # after which it loads its kernels
                _fill(each, tokens)
        fills = {name: _fill(each, tokens) for name, each in loaders.items()}
        seconds = race({name: epoch_of(each) for name, each in loaders.items()}, options.rounds)
        grains = [taken for name, taken in seconds.items() if name.startswith("Grain")]
        print(f"\nPacking {len(rows):,} documents of {tokens:,} tokens in rows of {LENGTH:,}")
        for name, taken in seconds.items():
            ratio = f"{min(grains) / taken:9.2f}×" if grains else ""
            print(f"  {name:<48}{tokens / taken:>14,.0f} tokens/s{fills[name]:9.2%} full{ratio}")
        if not grains:
            print("  Grain is not installed: see requirements-peers.txt")
        _planning(folder, np.array([len(row) for row in rows]))


def _fill(batches: Iterable[Any], tokens: int) -> float:
    room = found = 0
    for batch in batches:
        values = np.asarray(batch["input_ids"])
        room, found = room + values.size, found + np.count_nonzero(values)
    if found != tokens:
        raise AssertionError(f"An epoch had {found} tokens, and not {tokens}")
    return tokens / room


def _grain(rows: list[np.ndarray]) -> dict[str, Iterable[Any]]:
    """Grain reads from memory and with no threads, as it advises for such a source."""
    if importlib.util.find_spec("grain") is None:
        return {}
    import grain

    source = grain.MapDataset.source([{"input_ids": row} for row in rows]).shuffle(seed=0)
    stream = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return {
        f"Grain's first-fit, {bins} bins, a list of arrays": (
            grain.experimental.FirstFitPackIterDataset(
                stream, length_struct={"input_ids": LENGTH}, num_packing_bins=bins
            ).batch(BATCH_SIZE)
        )
        for bins in (32, 1000)
    }


def _planning(folder: Path, lengths: np.ndarray) -> None:
    """All lengths are divided by 32, so that ten million documents fit a small disk."""
    print("\nPlanning packs: the dataset and its first epoch; a further epoch; peak memory")
    for count in (1_000_000, 10_000_000):
        sizes = np.random.default_rng(0).choice(-(-lengths // 32), count)
        offsets = np.append(0, sizes.cumsum()).astype(np.int32)
        column = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))
        pq.write_table(pa.table({"input_ids": column}), path := folder / f"{count}.parquet")
        files = FileDataset(path, cache_dir=folder / "cache")
        for split in (True, False):
            tracemalloc.start()
            started = time.process_time()
            (packed := PackedDataset(files, LENGTH // 32, split=split))[0]
            made = time.process_time()
            packed.set_epoch(1)
            packed[0]
            again, peak = time.process_time() - made, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            name = f"{count:,} documents, split={split}"
            print(
                f"  {name:<48}{made - started:6.2f} s{again:8.2f} s{peak / count:8.1f} bytes a row"
            )
