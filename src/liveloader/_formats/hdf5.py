"""The reader of HDF5 files. h5py is used only while indexing, so no handle crosses a fork."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from .._types import Array
from .cells import Chunk
from .numpy_files import Rows, chunks_of
from .source import Malformed, SourceFile


def read_hdf5(source: SourceFile) -> Iterator[Chunk]:
    with h5py.File(source.path, "r") as file:
        links: list[str] = []
        file.visit_links(links.append)
        found = {name: _target(file, name) for name in links}
        names = source.select(
            n for n in links if found[n] is None or isinstance(found[n], h5py.Dataset)
        )
        yield from chunks_of({(name,): _rows(name, found[name], source) for name in names}, source)


def _target(file: Any, name: str) -> Any:
    """Return the object that a link points to, or None if the link is external or dangling."""
    is_external = isinstance(file.get(name, getlink=True), h5py.ExternalLink)
    target = None if is_external else file.get(name)
    return target if target is not None and target.file == file else None


def _rows(name: str, dataset: Any, source: SourceFile) -> Rows:
    if dataset is None or dataset.is_virtual or dataset.external:
        raise Malformed(
            f"its array {name!r} keeps its values in other files. Give those files instead, or "
            "leave it out of columns=."
        )
    shape, dtype = dataset.shape or (), dataset.dtype
    if h5py.check_string_dtype(dtype):
        return Rows(shape, dtype, lambda start, stop: _text(dataset, start, stop))
    offset = dataset.id.get_offset()
    is_plain = dtype.kind in "biuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if offset is not None and is_plain and shape and dataset.id.get_storage_size():
        return Rows.of(np.ndarray(shape, dtype, source.memory.data, offset))
    return Rows(shape, dtype, lambda start, stop: dataset[start:stop])


def _text(dataset: Any, start: int, stop: int) -> Array:
    """Read strings as UTF-8, or else as bytes. h5py labels both of those ASCII."""
    try:
        values: Array = dataset.asstr("utf-8")[start:stop]
    except UnicodeDecodeError:
        values = dataset[start:stop]
    return values
