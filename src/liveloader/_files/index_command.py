"""`python -m liveloader index`, which reads files once and writes their counts and types."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

from .._formats.source import optional_import
from .dataset import FileDataset
from .on_demand.catalog import NoIndexWarning
from .on_demand.settings import UNLIMITED
from .on_demand.table import OnDemandTable


def write_index(paths: Sequence[str], output: str, **options: Any) -> str:
    """Write the index of a `FileDataset` with these options. Return a line that describes it."""
    if "://" not in output and not os.path.isdir(folder := os.path.dirname(output) or "."):
        raise FileNotFoundError(f"There is no folder {folder} to write the index into")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NoIndexWarning)
        dataset = FileDataset(paths, **{"cache_size": UNLIMITED, **options})
    if os.path.abspath(output) in dataset.files or output in dataset.files:
        raise ValueError(f"{output} is one of the data files. Give the index another name.")
    table = dataset._on_demand
    assert isinstance(table, OnDemandTable)
    text = table.index_text().encode()
    if "://" in output:
        storage = options.get("storage_options") or {}
        with optional_import("fsspec", "Writing to a URL").open(output, "wb", **storage) as stream:
            stream.write(text)
    else:
        with open(part := f"{output}.part", "wb") as stream:
            stream.write(text)
        os.replace(part, output)
    return f"Indexed {len(dataset):,} rows in {len(dataset.files):,} files."
