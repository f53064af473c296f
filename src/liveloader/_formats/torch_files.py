"""The reader of files written by `torch.save`."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat.torch_core import checkpoint_offset
from .._types import Array
from .._util.arrays import IN_NUMPY, as_array
from .arrays import Rows, chunks_of
from .cells import Chunk, Name
from .column_types import BFLOAT16, check_columns
from .source import MAX_NESTING, Malformed, SourceFile, too_deep

_WITH_ROWS = (Tensor, list, tuple, Mapping)
_PROTOCOLS = (b"\x80\x02", b"\x80\x03")
"""The first bytes of the pickles that `weights_only` can load."""
_SAFE_TORCH = "2.10"
"""The first torch whose `weights_only` is safe. `torch.__version__` compares as a version."""


def read_pt(source: SourceFile) -> Iterator[Chunk]:
    if torch.__version__ < _SAFE_TORCH:
        warnings.warn(
            f"torch {torch.__version__} cannot load a .pt file safely: a crafted one can run code "
            "in spite of weights_only=True (CVE-2026-24747). Read only files that you trust, or "
            "upgrade to torch 2.10.",
            stacklevel=1,
        )
    stored = _is_stored_zip(source)
    content = _load(source, "cpu", mmap=stored)
    # Loaded onto the meta device, a storage tells where in the file it lies.
    placed = _load(source, "meta", mmap=False) if stored else content
    if isinstance(content, Tensor):
        return chunks_of({(): _tensor_rows(content, placed, source)}, source)
    if not isinstance(content, Mapping):
        raise Malformed(
            f"it holds a {type(content).__name__}, and not a tensor or a dict of them. Save it as "
            "one of those, or load it yourself in reader=."
        )
    keys = {str(key): key for key, value in content.items() if isinstance(value, _WITH_ROWS)}
    arrays: dict[Name, Rows] = {}
    for name in source.select(keys):
        for path, rows in _arrays_in((name,), content[keys[name]], placed[keys[name]], source):
            arrays[path] = rows
            check_columns(len(arrays))
    return chunks_of(arrays, source)


def _arrays_in(
    name: Name, value: Any, placed: Any, source: SourceFile
) -> Iterator[tuple[Name, Rows]]:
    if len(name) > MAX_NESTING:
        raise too_deep()
    if isinstance(value, Mapping):
        for key in value:
            yield from _arrays_in((*name, str(key)), value[key], placed[key], source)
    elif isinstance(value, Tensor):
        yield name, _tensor_rows(value, placed, source)
    elif isinstance(value, _WITH_ROWS):
        yield name, _list_rows(list(value), source)


def _is_stored_zip(source: SourceFile) -> bool:
    """Check that `weights_only` can load a file. Return whether it is an uncompressed archive."""
    if (head := source.memory[:2].tobytes()) != b"PK":
        if head in (b"\x80\x04", b"\x80\x05"):
            raise _other_protocol()
        return False
    with zipfile.ZipFile(source.path) as archive:
        source.check_size(sum(info.file_size for info in archive.infolist()))
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise Malformed("it is a TorchScript model, and not data. Leave it out.")
        if "data.pkl" in members:
            with archive.open(members["data.pkl"]) as pickled:
                if pickled.read(2) not in _PROTOCOLS:
                    raise _other_protocol()
        return all(info.compress_type == zipfile.ZIP_STORED for info in archive.infolist())


def _other_protocol() -> Malformed:
    return Malformed(
        "it was pickled with a protocol that torch's safe loader does not read. Save it with "
        "torch.save and no pickle_protocol=; or if you trust it, load it yourself in reader=."
    )


def _load(source: SourceFile, device: str, *, mmap: bool) -> Any:
    try:
        return torch.load(source.path, map_location=device, weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):  # as torch 2.16 says
            raise Malformed(
                f"it is not a zip archive, and torch {torch.__version__} loads no other .pt file "
                "safely. If it has the format from before torch 1.6 and you trust it, load it with "
                "weights_only=False and save it again."
            ) from error
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        found = f"holds {refused[1]}, one of the" if refused else "is damaged, or holds"
        raise Malformed(
            f"it {found} objects that are no tensors or plain values, and loading those can run "
            "any code. Save tensors; or if you trust it, load it yourself in reader=."
        ) from error


def _array(tensor: Tensor) -> tuple[Array, str | None]:
    known = tensor.dtype in IN_NUMPY or tensor.dtype == torch.bfloat16
    if not known or tensor.layout != torch.strided or tensor.is_nested:
        raise Malformed(
            f"it holds a tensor of {tensor.dtype} in the layout {tensor.layout}. Save dense ones "
            "of a usual type, or load it yourself in reader=."
        )
    array = as_array(tensor.detach().resolve_conj().resolve_neg())
    return array, BFLOAT16 if tensor.dtype == torch.bfloat16 else None


def _tensor_rows(tensor: Tensor, placed: Tensor, source: SourceFile) -> Rows:
    array, dtype_name = _array(tensor)
    offset = checkpoint_offset(placed)
    if offset is not None and array.size and array.ndim and not tensor.is_complex():
        offset += tensor.storage_offset() * array.itemsize
        mapped = np.ndarray(array.shape, array.dtype, source.memory.data, offset, array.strides)
        if all(mapped[row].tobytes() == array[row].tobytes() for row in (0, -1)):
            array = mapped
    return Rows.of(array, dtype_name)


def _list_rows(values: list[Any], source: SourceFile) -> Rows:
    if not values or not all(isinstance(value, Tensor) for value in values):
        return Rows.of(np.fromiter(values, object, len(values)))
    source.check_size(sum(value.numel() * value.element_size() for value in values))
    if len({value.shape for value in values}) == 1:
        return Rows.of(*_array(torch.stack(values)))
    if len({value.shape[1:] if value.ndim else None for value in values}) > 1:
        raise Malformed(
            "it has a list of tensors that differ beyond their first dimension. Load it yourself "
            "in reader=."
        )
    lengths = np.cumsum([len(value) for value in values])
    items, dtype_name = _array(torch.cat(values))
    return Rows.of(np.fromiter(np.split(items, lengths[:-1]), object, len(values)), dtype_name)
