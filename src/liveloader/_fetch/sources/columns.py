"""Reading the attributes of torch's and torchvision's datasets as columns."""

from __future__ import annotations

import array
import contextlib
import functools
import marshal
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._transforms.dense.borrowed import borrow
from ..._transforms.dense.stored import Stored
from ..._transforms.ragged.columns import ImageColumn
from ..._transforms.value_specs import ValueKind, ValueSpec
from ..._tree.identify import Unrecognised, attribute
from ..._tree.nodes import Node
from ..._tree.resolve import FOLDER, IN_MEMORY_IMAGES, TENSORS
from ..._types import Array
from ..._util.arrays import check_storage, is_viewable
from ..._util.keys import as_indices
from .base import SourceColumn
from .encoded_images import FolderImages

_ARRAYS = (np.ndarray, np.memmap)
ARRAYS = (Tensor, *_ARRAYS)


def tensor_column(tensor: Any) -> SourceColumn:
    if type(tensor) is not Tensor or not is_viewable(tensor) or tensor.ndim == 0:
        raise Unrecognised("it holds something other than plain CPU tensors")
    check_storage(tensor)
    if 0 in tensor.shape[1:] or (tensor.ndim > 4 and not tensor[:1].is_contiguous()):
        raise Unrecognised("torch would give its batches strides of their own")
    stored = borrow(tensor)
    return SourceColumn(
        stored, ValueSpec(ValueKind.TENSOR, tensor.shape[1:], stored.array.dtype, tensor.dtype)
    )


def array_column(values: Any) -> SourceColumn:
    """Return the column of a tensor or an array that serves as a dataset."""
    if isinstance(values, Tensor):
        return tensor_column(values)
    if values.dtype.kind not in "biuf" or not values.dtype.isnative or not values.ndim:
        raise Unrecognised("it holds something other than plain numbers")
    if 0 in values.shape[1:] or min(values.strides) < 0 or not values[:1].flags.c_contiguous:
        raise Unrecognised("torch would give its batches strides of their own")
    return label_column(values)


def label_column(labels: Any) -> SourceColumn:
    """Return a column that gives `labels[index]`."""
    if isinstance(labels, Tensor):
        return tensor_column(labels)
    if type(labels) in _ARRAYS and labels.dtype.kind in "biuf" and labels.dtype.isnative:
        return SourceColumn(
            borrow(labels), ValueSpec(ValueKind.NUMPY, labels.shape[1:], labels.dtype)
        )
    if type(labels) not in (list, tuple):
        raise Unrecognised(f"its labels are a {type(labels).__name__}")
    values = None
    if labels and type(labels[0]) in (int, float):
        with contextlib.suppress(ValueError):
            values = _numbers(marshal.dumps(labels, 2))
    elif labels and isinstance(labels[0], np.integer | np.floating) and _all_alike(labels):
        return label_column(np.array(labels))
    if values is None:
        values = np.fromiter(labels, dtype=object, count=len(labels))
    return SourceColumn(Stored(values), ValueSpec(ValueKind.PYTHON, (), values.dtype))


@functools.lru_cache(maxsize=4)
def _numbers(marshalled: bytes) -> Array | None:
    """Return a marshalled list of all ints or all floats as an array, or else None.

    Every epoch has to notice any edit to the list, and marshalling is by far the quickest way.
    """
    labels = marshal.loads(marshalled)
    try:
        code = "q" if type(labels[0]) is int else "d"
        return np.asarray(array.array(code, labels)) if _all_alike(labels) else None
    except OverflowError:
        return None


def _all_alike(values: Sequence[Any]) -> bool:
    return len(set(map(type, values))) == 1


def integer_column(labels: Any) -> SourceColumn:
    """Return a column that gives `int(labels[index])`."""
    stored = label_column(labels).stored
    assert isinstance(stored, Stored)
    if stored.array.ndim != 1 or stored.array.dtype.kind not in "biu" or _is_float(labels):
        raise Unrecognised("its labels are not integers")
    return SourceColumn(stored, ValueSpec(ValueKind.PYTHON, (), np.dtype(np.int64)))


def _is_float(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.is_floating_point()


def stored_indices(given: Any) -> Stored:
    """Wrap a `Select`'s indices. Those in an array are not copied, so that writes to them show."""
    is_array = type(given) in _ARRAYS or (type(given) is Tensor and is_viewable(given))
    if is_array and given.ndim == 1:
        stored = borrow(given)
        if stored.array.dtype.kind in "iu" and not _is_float(given):
            return stored
    elif (indices := as_indices(given)) is not None:
        return Stored(indices)
    raise Unrecognised("its indices are not plain integers")


def encoded_column(images: ImageColumn) -> SourceColumn:
    """Return a column of RGB images whose size is not known yet."""
    return SourceColumn(
        images, ValueSpec(ValueKind.PIL_IMAGE, (3, 0, 0), np.dtype(np.uint8), torch.uint8)
    )


def _pil_column(dataset: Any, holder: type, channel_axis: int | None) -> SourceColumn:
    """Return the column of bytes from which the dataset's `__getitem__` makes PIL images."""
    data = attribute(dataset, "data")
    if holder is Tensor:
        usable = type(data) is Tensor and is_viewable(data) and data.dtype == torch.uint8
    else:
        usable = type(data) in _ARRAYS and data.dtype == np.uint8
    if usable and holder is Tensor:
        check_storage(data)
    if usable and data.ndim == 3 and channel_axis != 1:
        planes = data[:, None]
    elif usable and data.ndim == 4 and channel_axis and data.shape[channel_axis] == 3:
        planes = np.moveaxis(data, channel_axis, 1)
    else:
        raise Unrecognised("its data is not the usual array of grey or RGB bytes")
    spec = ValueSpec(ValueKind.PIL_IMAGE, tuple(planes.shape[1:]), np.dtype(np.uint8), torch.uint8)
    return SourceColumn(borrow(planes), spec, is_pil=True)


def columns_of(node: Node) -> list[SourceColumn]:
    """Return the columns of a known leaf dataset other than a `FileDataset`."""
    dataset = node.dataset
    if type(dataset) in ARRAYS:
        return [array_column(dataset)]
    if node.owner == TENSORS:
        return [tensor_column(tensor) for tensor in attribute(dataset, "tensors")]
    if node.owner == FOLDER:
        files = FolderImages(dataset)
        return [encoded_column(files), label_column(files.labels)]
    layout = IN_MEMORY_IMAGES[node.owner]
    images = _pil_column(dataset, layout.holder, layout.channel_axis)
    labels = attribute(dataset, layout.labels)
    if layout.first_column_if:
        if type(labels) is not Tensor or labels.ndim != 2:
            raise Unrecognised(f"its {layout.labels} are not the usual table")
        if not attribute(dataset, layout.first_column_if):
            return [images, tensor_column(labels)]
        labels = labels[:, 0]
    return [images, integer_column(labels) if layout.casts_labels else label_column(labels)]
