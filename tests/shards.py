"""Folders of small files in which each row's value says which file and row it is."""

import numpy as np


def values_of(number, rows):
    return [100 * number + row for row in range(rows)]


def write_shard(path, number, rows):
    """A file whose rows have a value `v`, one of four identities `who`, and a `size`."""
    values = np.array(values_of(number, rows), np.int64)
    table = np.zeros(rows, [("v", "i8"), ("who", "i8"), ("size", "i8"), ("label", "i8")])
    table["v"], table["who"], table["size"] = values, values % 4, 1 + values % 3
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, table)
    return values.tolist()


def delivered(batches):
    """The values of all rows, from batches with or without an info."""
    batches = (each[0] if isinstance(each, tuple) else each for each in batches)
    return [value for batch in batches for value in batch["v"].tolist()]


def index_of(dataset, value):
    return next(index for index in range(len(dataset)) if dataset[index]["v"] == value)
