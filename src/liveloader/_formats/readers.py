"""The table of file formats, and the choice of a reader from a file's name."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator

from .cells import Chunk
from .compression import compression_of
from .source import SourceFile, optional_import

_READERS = {
    # format: its module here, the function in it, and the library that it needs
    "npy": ("numpy_files", "read_npy", "numpy"),
    "npz": ("numpy_files", "read_npz", "numpy"),
    "bin": ("tokens", "read_bin", "numpy"),
    "pt": ("torch_files", "read_pt", "torch"),
    "safetensors": ("safetensors_files", "read_safetensors", "safetensors"),
    "hdf5": ("hdf5", "read_hdf5", "h5py"),
    "parquet": ("parquet", "read_parquet", "pyarrow"),
    "arrow": ("arrow", "read_arrow", "pyarrow"),
    "csv": ("delimited", "read_csv", "pyarrow"),
    "tsv": ("delimited", "read_tsv", "pyarrow"),
    "jsonl": ("text", "read_jsonl", "json"),
    "json": ("json_files", "read_json", "json"),
    "txt": ("text", "read_txt", "io"),
    "tar": ("shards", "read_tar", "tarfile"),
}
MAY_BE_EMPTY = ("csv", "tsv", "jsonl", "json", "txt", "bin")
"""The formats in which a file of zero bytes is valid."""
REVISIONS = {"csv": 1, "tsv": 1, "jsonl": 1, "txt": 1, "tar": 1}
"""A number to raise when a format's rows or warnings change, so that its entries are remade."""
KNOWN = {
    **{name: name for name in _READERS},
    "pth": "pt",
    "h5": "hdf5",
    "pq": "parquet",
    "feather": "arrow",
    "ipc": "arrow",
    "arrows": "arrow",
    "ndjson": "jsonl",
    "tgz": "tar",
    "tzst": "tar",
}
"""The format that each file extension stands for."""


def format_of(name: str) -> str | None:
    extensions = name.lower().split(".")[1:]
    if extensions and extensions[-1] not in KNOWN and compression_of(name):
        extensions.pop()
    return KNOWN.get(extensions[-1]) if extensions else None


def load_reader(format_name: str) -> Callable[[SourceFile], Iterator[Chunk]]:
    module, function, library = _READERS[format_name]
    optional_import(library, f"Reading {format_name} files")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)  # type: ignore[no-any-return]


def read_chunks(format_name: str, source: SourceFile) -> Iterator[Chunk]:
    if len(source.memory):
        yield from load_reader(format_name)(source)
