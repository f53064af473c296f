"""Documents whose tokens say where they belong, and the reading of their packs."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from liveloader import FileDataset

PAD, EOS, STEP = 0, 1, 1000


def documents(lengths, first=0):
    """Token j of document i is 1000 × (first + i + 1) + j."""
    return [[STEP * (first + i + 1) + j for j in range(n)] for i, n in enumerate(lengths)]


def uneven(count, longest, first=0):
    return documents(np.random.default_rng(first).integers(0, longest + 1, count), first)


def stored(folder, rows, name="input_ids", kind=None):
    """A `FileDataset` of two Parquet files, with a column of text beside the tokens."""
    folder.mkdir(exist_ok=True)
    for number, part in enumerate([rows[: len(rows) // 2], rows[len(rows) // 2 :]]):
        columns = {"title": ["a"] * len(part), name: pa.array(part, pa.list_(kind or pa.int32()))}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")
    return FileDataset(folder / "*.parquet", cache_dir=folder / "cache")


def packs_in(batches):
    """Each pack as a pair of lists: its tokens and its positions."""
    columns = ([values.tolist() for values in batch.values()] for batch in batches)
    return [pack for tokens, positions in columns for pack in zip(tokens, positions, strict=True)]


def packs_of(dataset):
    return [tuple(values.tolist() for values in dataset[i].values()) for i in range(len(dataset))]


def tokens_in(packs):
    return sorted(token for tokens, _ in packs for token in tokens if token not in (PAD, EOS))


def all_tokens(rows):
    return sorted(token for row in rows for token in row)
