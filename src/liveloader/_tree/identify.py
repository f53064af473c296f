"""Telling a library's own code from code that only looks like it."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

TORCH_DATASETS = "torch.utils.data.dataset"
TRANSFORMED = "liveloader._datasets.transformed.TransformedDataset"
FILES = "liveloader._files.dataset.FileDataset"


class Unrecognised(Exception):
    """This must run as the user wrote it. The message tells why, in `report()`."""


class Note(NamedTuple):
    """How one step runs, for `report()`."""

    step: str
    how: str


def origin(function: Any) -> str:
    """Where a function was defined. `functools.wraps` cannot forge a function's globals."""
    module = getattr(function, "__globals__", {}).get("__name__")
    return f"{module}.{getattr(function, '__qualname__', '?')}"


def getitem_owner(dataset: Any) -> str:
    """The full name of the class whose `__getitem__` a dataset uses."""
    return origin(getattr(type(dataset), "__getitem__", None)).removesuffix(".__getitem__")


def attribute(dataset: Any, name: str) -> Any:
    """A plain attribute of a dataset. A property could give something else at every read."""
    if inspect.isdatadescriptor(getattr(type(dataset), name, None)):
        raise Unrecognised(f"its {name} is a property")
    if name not in vars(dataset):
        raise Unrecognised(f"it has no {name} of its own")
    return vars(dataset)[name]


def reads_in_batches(dataset: Any, *, in_any_order: bool) -> bool:
    """Whether `__getitems__` exists and may do anything but read the keys one after the other.

    Those of a `StackDataset` and a `FileDataset` only read them in another order.
    """
    read = getattr(dataset, "__getitems__", None)
    owner = getitem_owner(dataset)
    if not read or origin(read) != f"{owner}.__getitems__":
        return bool(read)
    if owner == f"{TORCH_DATASETS}.Subset":
        return reads_in_batches(dataset.dataset, in_any_order=in_any_order)
    if owner == f"{TORCH_DATASETS}.StackDataset" and in_any_order:
        parts = (
            dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        )
        return any(reads_in_batches(part, in_any_order=True) for part in parts)
    return not (owner == FILES and in_any_order)
