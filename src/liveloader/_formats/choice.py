"""Which reader a file's name calls for."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from .cells import Chunk
from .source import SourceFile, optional_import

_READERS = {
    # format: its module here, the function in it, and the library that it needs
    "npy": ("arrays", "read_npy", "numpy"),
    "npz": ("arrays", "read_npz", "numpy"),
    "pt": ("tensors", "read_pt", "torch"),
    "hdf5": ("hdf5", "read_hdf5", "h5py"),
    "parquet": ("arrow", "read_parquet", "pyarrow"),
    "arrow": ("arrow", "read_arrow", "pyarrow"),
    "csv": ("delimited", "read_csv", "pyarrow"),
    "tsv": ("delimited", "read_tsv", "pyarrow"),
    "jsonl": ("text", "read_jsonl", "json"),
    "txt": ("text", "read_txt", "io"),
    "tar": ("shards", "read_tar", "tarfile"),
}
TEXT_FORMATS = ("csv", "tsv", "jsonl", "txt")
"""Those of which a whole file may have no bytes."""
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
}
"""Formats by extension."""
_COMPRESSIONS = {"gz": "gzip", "tgz": "gzip", "bz2": "bz2", "xz": "lzma"}


def compression_of(name: str) -> str | None:
    """The standard library's module that unpacks a file of this name."""
    return _COMPRESSIONS.get(name.rpartition(".")[2].lower())


def format_of(name: str) -> str | None:
    extensions = name.lower().split(".")[1:]
    if extensions and extensions[-1] not in KNOWN and compression_of(name):
        extensions.pop()
    return KNOWN.get(extensions[-1]) if extensions else None


def read_chunks(format_name: str, source: SourceFile) -> Iterator[Chunk]:
    module, function, library = _READERS[format_name]
    optional_import(library, f"Reading {format_name} files")
    chunks: Iterator[Chunk] = getattr(importlib.import_module(f"{__package__}.{module}"), function)(
        source
    )
    return chunks
