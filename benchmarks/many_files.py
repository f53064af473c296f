"""The same rows in 2,000 files and in 100,000."""

from __future__ import annotations

import io
import json
import pickle
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from liveloader import DataLoader, FileDataset

from .harness import WORKERS, Options, epoch_of

_FEW, _MANY, _BATCH, _WIDTH = 2000, 100_000, 1024, 32
_SINGLE_ROWS = 100_000


def _npy(stream: io.BytesIO, rows: int) -> None:
    np.save(stream, np.random.default_rng(0).random((rows, _WIDTH), np.float32))


def _parquet(stream: io.BytesIO, rows: int) -> None:
    values = np.random.default_rng(0).random(rows * _WIDTH, np.float32)
    pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(values, _WIDTH)}), stream)


def _jsonl(stream: io.BytesIO, rows: int) -> None:
    lines = (json.dumps({"label": row, "text": f"sentence {row} " * 8}) for row in range(rows))
    stream.write("\n".join(lines).encode())


def _tar(stream: io.BytesIO, rows: int) -> None:
    archive = tarfile.TarFile(fileobj=stream, mode="w")
    for row in range(rows):
        member = tarfile.TarInfo(f"{row}.bin")
        member.size = 400
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    stream.write(bytes(2 * tarfile.BLOCKSIZE))  # the end, without padding to 10 kB


_FORMATS: dict[str, tuple[Callable[[io.BytesIO, int], None], int]] = {
    "npy": (_npy, 10),
    "parquet": (_parquet, 10),
    "jsonl": (_jsonl, 3),
    "tar": (_tar, 2),
}
"""Each format's writer, and the rows in each of the many files."""


def _write(folder: Path, kind: str, files: int, rows: int) -> Path:
    """Write equal files, which is quicker than encoding each, and reads no faster."""
    _FORMATS[kind][0](stream := io.BytesIO(), rows // files)
    folder.mkdir()
    for number in range(files):
        with open(f"{folder}/{number}.{kind}", "wb", 0) as file:
            file.write(stream.getbuffer())
    return folder


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = run()
    return time.perf_counter() - started, result


def _measure(folder: Path, cache: Path, rounds: int) -> dict[str, float]:
    """Return the seconds that opening takes, and those of each way of reading."""
    seconds = {}
    seconds["index"], dataset = _timed(lambda: FileDataset(folder, cache_dir=cache))
    del dataset
    seconds["again"], dataset = _timed(lambda: FileDataset(folder, cache_dir=cache))
    for workers in (0, WORKERS):
        dataset = pickle.loads(pickle.dumps(dataset))  # with nothing mapped
        epoch = epoch_of(DataLoader(dataset, _BATCH, True, num_workers=workers))
        first, *later = (_timed(epoch)[0] for _ in range(1 + rounds))
        seconds[f"first epoch, {workers} workers"] = first
        seconds[f"later epochs, {workers} workers"] = statistics.median(later)
    indices = np.random.default_rng(0).integers(len(dataset), size=_SINGLE_ROWS).tolist()
    single = _timed(lambda: sum(dataset[index] is None for index in indices))[0]
    seconds["dataset[i]"] = single * len(dataset) / len(indices)
    return seconds


def many_files(options: Options) -> None:
    """Formats that take minutes to index in 100,000 files get 20,000, still past the limit."""
    _compare({kind: _MANY if kind == "npy" else _MANY // 5 for kind in _FORMATS}, options.rounds)


def many_files_in_full(options: Options) -> None:
    _compare(dict.fromkeys(_FORMATS, _MANY), options.rounds)


def _compare(counts: dict[str, int], rounds: int) -> None:
    for kind, count in counts.items():
        rows = _FORMATS[kind][1] * count
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            small = FileDataset(_write(folder / "warm", kind, 2, 2 * _BATCH), cache_dir=name)
            small._rows.load_kernel()  # so that no first epoch waits for an import
            few, many = (
                _measure(_write(folder / str(files), kind, files, rows), folder, rounds)
                for files in (_FEW, count)
            )
        print(f"\n{rows:,} rows in .{kind} files, shuffled, batch {_BATCH}")
        print(f"  {'':<28}{f'{_FEW:,} files':>22}{f'{count:,} files':>22}")
        for step, title in (("index", "opening"), ("again", "opening again")):
            each = few[step] / _FEW, many[step] / count
            amounts = [f"{1e6 * seconds:,.0f} µs a file" for seconds in each]
            _line(title, amounts, each[0] / each[1])
        for step in list(few)[2:]:
            amounts = [f"{rows / seconds[step]:,.0f} samples/s" for seconds in (few, many)]
            _line(step, amounts, few[step] / many[step])


def _line(title: str, amounts: list[str], ratio: float) -> None:
    print(f"  {title:<28}{amounts[0]:>22}{amounts[1]:>22}{ratio:9.2f}×", flush=True)
