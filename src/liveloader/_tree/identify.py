"""Telling a library's own code from code that only looks like it."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch.nn.modules import module as modules

from .._compat.versions import can_use

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
_LIBRARIES = ("torch.", "torchvision.", "timm.data.", "liveloader.")
V1, V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"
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


def library_name(step: Any) -> str:
    """The full name of a transform's class, if the transform does just what that class does."""
    kind = type(step)
    if not str(kind.__module__).startswith(_LIBRARIES):
        base = next((b for b in kind.__mro__ if str(b.__module__).startswith("torchvision.")), None)
        raise Unrecognised(f"a subclass of {base.__name__}" if base else "your own code")
    attributes = getattr(step, "__dict__", {})
    if not can_use("torch", modules, *_GLOBAL_HOOKS, otherwise="Transforms run as written."):
        raise Unrecognised("this version of torch does not show whether it has hooks")
    if any(map(attributes.get, _HOOKS)) or any(getattr(modules, name) for name in _GLOBAL_HOOKS):
        raise Unrecognised("it has hooks")
    for name in ("__call__", "forward", "transform", "make_params", "get_params"):
        method = getattr(kind, name, None)
        if name in attributes or (method and not origin(method).startswith(_LIBRARIES)):
            raise Unrecognised(f"its {name} was replaced")
    return f"{kind.__module__}.{kind.__name__}"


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
