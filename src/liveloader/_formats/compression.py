"""Compressed files: which extensions mean one, and opening it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import IO

from .source import Malformed, optional_import

_COMPRESSIONS = {
    **dict.fromkeys(["gz", "tgz"], "gzip"),
    **dict.fromkeys(["zst", "zstd", "tzst"], "zstd"),
    "bz2": "bz2",
    "xz": "lzma",
}


def compression_of(name: str) -> str | None:
    """Return the compression that a file's name stands for, or None."""
    return _COMPRESSIONS.get(name.rpartition(".")[2].lower())


@contextlib.contextmanager
def open_compressed(path: str, compression: str) -> Iterator[IO[bytes]]:
    if compression != "zstd":
        with importlib.import_module(compression).open(path) as stream:
            yield stream
        return
    pyarrow = optional_import("pyarrow", "Reading .zst files")
    try:
        with pyarrow.input_stream(path, "zstd") as stream:
            yield stream
    except OSError as error:
        if "too much memory" not in str(error):  # pyarrow passes on only libzstd's text
            raise
        raise Malformed(
            "it was compressed with a window above 128 MiB (zstd --long), the limit. Decompress "
            "it with `zstd -d --long=31`, and compress it again without --long."
        ) from None
