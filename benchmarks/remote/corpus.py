"""Seeded, made-up shards, with the same rows in each library's format.

KIND/parquet/N.parquet          one row group each
KIND/tar/N.tar, index.json      WebDataset's layout, and liveloader's index of it
KIND/litdata/                   a chunk for each shard, and litdata's index

Every row holds its own number, as an image's label or in the first two tokens.
"""

from __future__ import annotations

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

_VERSION = 1  # in the folder's name: raise it with any change to the files
_IMAGE_BYTES = 20_000
_VOCABULARY = 50_257
TOKENS = 2048
_ROWS = {"images": 96, "tokens": 256}
KINDS = tuple(_ROWS)


@dataclass(frozen=True)
class Corpus:
    kind: str
    shards: int

    @property
    def root(self) -> Path:
        return Path(tempfile.gettempdir(), f"liveloader-remote-{_VERSION}-{self.shards}", self.kind)

    @property
    def shard_rows(self) -> int:
        return _ROWS[self.kind]

    @property
    def rows(self) -> int:
        return self.shards * self.shard_rows

    @property
    def row_bytes(self) -> int:
        """The mean size of a row's values."""
        return _IMAGE_BYTES if self.kind == "images" else 2 * TOKENS

    @property
    def cache_size(self) -> int:
        """A tenth of 200 shards. A smaller corpus gets as much, to hold the open shards."""
        return max(self.shards, 200) * self.shard_rows * self.row_bytes // 10

    def files(self, format: str) -> list[str]:
        """The shards' paths within the root."""
        paths = sorted((self.root / format).iterdir())
        return [f"{format}/{path.name}" for path in paths if path.suffix != ".json"]

    def size(self, format: str) -> int:
        return sum((self.root / name).stat().st_size for name in self.files(format))

    def store(self, format: str) -> None:
        """Write the shards in this format, unless an earlier run has."""
        folder, partial = self.root / format, self.root / "partial"
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.root}.lock"):
            if not folder.exists():
                print(f"Writing {folder}, once", flush=True)
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                _WRITERS[format](self, partial)
                partial.rename(folder)

    def write_index(self) -> None:
        """Index the tars. Each run does, since an index goes stale when the tar reader changes."""
        with tempfile.TemporaryDirectory() as cache:
            shards, index = self.root / "tar" / "*.tar", self.root / "tar" / "index.json"
            command = "liveloader", "index", shards, "-o", index, "--cache-dir", cache
            subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Each shard's row numbers and values."""
        for shard, numbers in enumerate(np.arange(self.rows).reshape(self.shards, -1)):
            rng = np.random.default_rng(shard)
            yield numbers, (_images if self.kind == "images" else _tokens)(rng, numbers)


def numbers_in(batch: Any) -> np.ndarray:
    """The numbers of a batch's rows, after a look at its types that takes no time to speak of."""
    if isinstance(batch, dict) and "image" in batch:
        numbers = batch["label"].numpy()
        assert all(type(image) is bytes for image in batch["image"])
        assert list(map(len, batch["image"])) == _image_sizes(numbers).tolist()
        return numbers.copy()
    tokens = (batch["tokens"] if isinstance(batch, dict) else batch).numpy()
    assert tokens.shape[1:] == (TOKENS,)
    return tokens[:, 0].astype(np.int64) * _VOCABULARY + tokens[:, 1]


def _image_sizes(numbers: np.ndarray) -> np.ndarray:
    return _IMAGE_BYTES // 2 + numbers * 7919 % _IMAGE_BYTES


def _images(rng: np.random.Generator, numbers: np.ndarray) -> list[bytes]:
    """Random bytes. No loader decodes them, and JPEGs would compress no better."""
    return [rng.bytes(size) for size in _image_sizes(numbers).tolist()]


def _tokens(rng: np.random.Generator, numbers: np.ndarray) -> np.ndarray:
    """Tokens whose frequencies follow Zipf's law, which decides how well Parquet encodes them."""
    tokens = (_VOCABULARY ** rng.random((len(numbers), TOKENS))).astype(np.uint16)
    tokens[:, 0], tokens[:, 1] = divmod(numbers, _VOCABULARY)
    return tokens


def _write_parquet(corpus: Corpus, folder: Path) -> None:
    for shard, (numbers, values) in enumerate(corpus):
        if corpus.kind == "images":
            columns = {"image": values, "label": numbers}
        else:
            columns = {"tokens": pa.FixedSizeListArray.from_arrays(values.reshape(-1), TOKENS)}
        pq.write_table(pa.table(columns), folder / f"{shard:05}.parquet")


def _write_npy(corpus: Corpus, folder: Path) -> None:
    for shard, (_, values) in enumerate(corpus):
        np.save(folder / f"{shard:05}.npy", values)


def _write_tar(corpus: Corpus, folder: Path) -> None:
    for shard, (numbers, values) in enumerate(corpus):
        with tarfile.open(folder / f"{shard:05}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, value in zip(numbers.tolist(), values, strict=True):
                if corpus.kind == "images":
                    members = {"jpg": value, "cls": b"%d" % number}
                else:
                    members = {"bin": value.tobytes()}
                for extension, data in members.items():
                    member = tarfile.TarInfo(f"{number:08}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def _write_litdata(corpus: Corpus, folder: Path) -> None:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    if corpus.kind == "images":
        chunks = Cache(str(folder), chunk_size=corpus.shard_rows)
    else:
        size = corpus.shard_rows * TOKENS
        chunks = Cache(str(folder), chunk_size=size, item_loader=TokensLoader())
    for numbers, values in corpus:
        for number, value in zip(numbers.tolist(), values, strict=True):
            chunks[number] = {"image": value, "label": number} if corpus.kind == "images" else value
    chunks.done()
    chunks.merge()


_WRITERS: dict[str, Callable[[Corpus, Path], None]] = {
    "parquet": _write_parquet,
    "npy": _write_npy,
    "tar": _write_tar,
    "litdata": _write_litdata,
}
