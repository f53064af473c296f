"""Real tokenised text that needs no download: the source of Python's standard library."""

from __future__ import annotations

import collections
import functools
import itertools
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PAD, EOS, UNKNOWN, VOCABULARY = 0, 1, 2, 32_000
_TOKEN = re.compile(r" ?[A-Za-z][a-z]*| ?\d{1,3}|\s+(?!\S)|\s+| ?.")
_DEFINITION = re.compile(r"\n(?=(?: {4})?(?:def|class) )")
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


@functools.cache
def _all_documents() -> list[np.ndarray]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(p for p in root.rglob("*.py") if _LEFT_OUT.isdisjoint(p.relative_to(root).parts))
    texts = (text for path in paths for text in _DEFINITION.split(path.read_text("latin-1")))
    words = [_TOKEN.findall(text) for text in texts if text]
    common = collections.Counter(itertools.chain.from_iterable(words)).most_common(VOCABULARY - 3)
    ids = collections.defaultdict(lambda: UNKNOWN, {w: n for n, (w, _) in enumerate(common, 3)})
    return [np.fromiter(map(ids.__getitem__, each), np.int32, len(each)) for each in words]


def documents(max_length: int | None = None) -> list[np.ndarray]:
    """The int32 tokens of each function, method and class head, cut off at `max_length`.

    A token is a word, up to three digits, a run of spaces or a mark, with the space before it.
    """
    return [tokens[:max_length] for tokens in _all_documents()]


def write_parquet(folder: Path, rows: Sequence[np.ndarray], files: int = 4) -> list[str]:
    """The paths of new Parquet files that hold `rows` as the column "input_ids"."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(folder / f"{number}.parquet") for number in range(files)]
    for number, path in enumerate(paths):
        part = rows[len(rows) * number // files : len(rows) * (number + 1) // files]
        offsets = np.cumsum([0, *map(len, part)], dtype=np.int32)
        column = pa.ListArray.from_arrays(offsets, np.concatenate(part))
        pq.write_table(pa.table({"input_ids": column}), path)
    return paths
