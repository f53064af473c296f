"""The reader of HDF5 files. h5py is used only while indexing, so no handle crosses a fork."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from .._types import Array
from .arrays import Rows, chunks_of
from .cells import Chunk, Name
from .column_types import check_columns
from .source import Malformed, SourceFile

_CHUNKS_A_READ = 4096
"""HDF5 takes several kB of memory for each stored chunk that one read touches."""


def read_hdf5(source: SourceFile) -> Iterator[Chunk]:
    with h5py.File(source.path, "r") as file:
        links: list[str] = []
        file.visit_links(links.append)
        groups = {name.rpartition("/")[0] for name in links}
        names = source.select(name for name in links if name not in groups)
        check_columns(len(names))
        if not source.parsing.columns:
            names = [name for name in names if _is_column(file, name, source)]
        arrays: dict[Name, Rows] = {(name,): _rows(name, file, source) for name in names}
        yield from chunks_of(arrays, source)


def _is_column(file: Any, name: str, source: SourceFile) -> bool:
    try:
        target = _target(file, name)
    except Malformed as dangling:
        source.warn(f"a link is left out, since {dangling}")
        return False
    return target is None or isinstance(target, h5py.Dataset)


def _target(file: Any, name: str) -> Any:
    """Return the object that a link points to, or None if that is in another file."""
    link = file.get(name, getlink=True)
    if isinstance(link, h5py.ExternalLink):
        return None
    try:
        target = file[name]
    except (KeyError, RuntimeError):  # the second for a loop of links
        if not isinstance(link, h5py.SoftLink):
            raise
        raise Malformed(f"{name!r} links to {link.path!r}, which the file does not have.") from None
    return target if target.id.fileno == file.id.fileno else None


def _rows(name: str, file: Any, source: SourceFile) -> Rows:
    dataset = _target(file, name)
    if dataset is not None and not isinstance(dataset, h5py.Dataset):
        raise Malformed(f"{name!r} is no array. Leave it out of columns=.")
    if dataset is None or dataset.is_virtual or dataset.external:
        raise Malformed(
            f"its array {name!r} keeps its values in other files. Give those files instead, or "
            "leave it out of columns=."
        )
    shape, dtype = dataset.shape or (), dataset.dtype
    offset = dataset.id.get_offset()
    is_plain = dtype.kind in "biuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if offset is not None and is_plain and shape and dataset.id.get_storage_size():
        return Rows.of(np.ndarray(shape, dtype, source.memory.data, offset))
    if not dataset.chunks:
        return Rows(shape, dtype, functools.partial(_values, dataset))
    source.check_size(math.prod(dataset.chunks) * dtype.itemsize)  # it may exceed the array
    return Rows(shape, dtype, functools.partial(_chunked, name, dataset), None, dataset.chunks[0])


def _chunked(name: str, dataset: Any, start: int, stop: int) -> Array:
    rows, *chunk = dataset.chunks
    across = math.prod(
        -(-size // part) for size, part in zip(dataset.shape[1:], chunk, strict=True)
    )
    step = rows * max(1, _CHUNKS_A_READ // max(1, across))
    if _missing_filter(dataset):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # which registers its filters
    try:
        parts = [_values(dataset, n, min(stop, n + step)) for n in range(start, stop, step)]
    except OSError as error:
        if not (missing := _missing_filter(dataset)):
            raise
        raise Malformed(
            f"its array {name!r} is compressed with the filter {missing}, which h5py lacks. "
            "`pip install hdf5plugin` adds Blosc, LZ4, Zstandard and others."
        ) from error
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _missing_filter(dataset: Any) -> str | None:
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            return f"{code} ({name.decode(errors='replace')})" if name else str(code)
    return None


def _values(dataset: Any, start: int, stop: int) -> Array:
    """Read rows. Strings are UTF-8, or else bytes: h5py labels both of those ASCII."""
    if h5py.check_string_dtype(dataset.dtype):
        with contextlib.suppress(UnicodeDecodeError):
            return np.asarray(dataset.asstr("utf-8")[start:stop])
    return np.asarray(dataset[start:stop])
