"""Compressed files: which extensions mean one, and opening it."""

from __future__ import annotations

import importlib
from typing import IO

_COMPRESSIONS = {"gz": "gzip", "tgz": "gzip", "bz2": "bz2", "xz": "lzma"}


def compression_of(name: str) -> str | None:
    """Return the compression that a file's name stands for, or None."""
    return _COMPRESSIONS.get(name.rpartition(".")[2].lower())


def open_compressed(path: str, compression: str) -> IO[bytes]:
    stream: IO[bytes] = importlib.import_module(compression).open(path)
    return stream
