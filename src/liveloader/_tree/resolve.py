"""The known and the registered dataset classes, and the functions that make a tree from them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._util.fields import INPUT, TARGET
from .._util.messages import name_callable
from .identify import origin
from .nodes import Concat, Map, Node, Rule, Select, Zip

TENSORS = "torch.utils.data.dataset.TensorDataset"
FOLDER = "torchvision.datasets.folder.DatasetFolder"
FILES = "liveloader._files.dataset.FileDataset"
PACKED = "liveloader._datasets.packed.PackedDataset"
_TRANSFORMS: dict[int | None, str] = {INPUT: "transform", TARGET: "target_transform"}
_PLAIN, _VISION = Rule(Node), Rule(Node, transforms=_TRANSFORMS)

WRAPPERS = {
    "torch.utils.data.dataset.Subset": Rule(Select, "dataset", "indices"),
    "torch.utils.data.dataset.ConcatDataset": Rule(Concat, "datasets", "cumulative_sizes"),
    "torch.utils.data.dataset.StackDataset": Rule(Zip, "datasets"),
    "liveloader._datasets.transformed.TransformedDataset": Rule(
        Map, "dataset", transforms={None: "joint", **_TRANSFORMS}, deterministic="deterministic"
    ),
}
"""The datasets that wrap others, by the class that defines `__getitem__`."""


class ImageArrays(NamedTuple):
    """The layout of a vision dataset that makes PIL images of the bytes in its `data`."""

    holder: type
    channel_axis: int | None
    """The axis of `data` with the three colours, or None for grey images."""
    labels: str
    """The attribute that holds the labels."""
    casts_labels: bool = True
    """Whether a sample's label is `int(labels[index])`."""
    first_column_if: str = ""
    """For labels that are rows of a table, the attribute that asks for the first column only."""


IN_MEMORY_IMAGES = {
    "torchvision.datasets.cifar.CIFAR10": ImageArrays(np.ndarray, 3, "targets", casts_labels=False),
    "torchvision.datasets.mnist.MNIST": ImageArrays(Tensor, None, "targets"),
    "torchvision.datasets.mnist.QMNIST": ImageArrays(Tensor, None, "targets", True, "compat"),
    "torchvision.datasets.svhn.SVHN": ImageArrays(np.ndarray, 1, "labels"),
    "torchvision.datasets.stl10.STL10": ImageArrays(np.ndarray, 1, "labels"),
}
"""The vision datasets that hold their images in an array, by the class with the `__getitem__`."""

_registered: dict[type, Callable[[Any], Any]] = {}


def register_dataset(cls: type, fn: Callable[[Any], Any]) -> None:
    """Put datasets of exactly this class on the fast path.

    Args:
        cls: Your dataset's class.
        fn: Called at each `iter()` with a dataset. It returns one that the loader recognises and
            that gives the same samples, such as a `TensorDataset`, or None if there is none.
    """
    if not isinstance(cls, type) or not callable(fn):
        raise TypeError(
            f"register_dataset takes a class and a function, but got {cls!r} and {fn!r}"
        )
    _registered[cls] = fn


def resolve(dataset: Any) -> Node:
    """Return the exact tree of a dataset, with the functions of `register_dataset` applied."""
    translate = _registered.get(type(dataset))
    if (other := translate and translate(dataset)) is None or type(other) is type(dataset):
        return _exact_node(dataset, resolve)
    if not hasattr(other, "__len__") or len(other) != len(dataset):
        raise ValueError(
            f"{name_callable(translate)}, registered for {type(dataset).__name__}, should return "
            f"None or a dataset of {len(dataset)} samples, not this {type(other).__name__}"
        )
    return dataclasses.replace(resolve(other), given=dataset)


def resolve_as_written(dataset: Any) -> Node:
    """Return the exact tree of the user's own objects, without calling registered functions."""
    return _exact_node(dataset, resolve_as_written)


def resolve_by_class(dataset: Any) -> Node:
    """Return a lenient tree, in which a wrapper's subclass counts despite its own `__getitem__`.

    That suits labels and blocks, but not the making of samples. Registered functions are not
    called, because saved states rely on the blocks that a class has without them.
    """
    for owner in class_names(dataset):
        if rule := WRAPPERS.get(owner):
            return rule.kind(dataset, owner, rule, resolve_by_class, dataset)
    return Node(dataset, "", _PLAIN, resolve_by_class, dataset)


def class_names(dataset: Any) -> list[str]:
    """Return the full names of a dataset's class and of its bases, nearest first."""
    return [f"{kind.__module__}.{kind.__qualname__}" for kind in type(dataset).__mro__]


def _exact_node(dataset: Any, resolve_child: Callable[[Any], Node]) -> Node:
    owner = origin(getattr(type(dataset), "__getitem__", None)).removesuffix(".__getitem__")
    is_vision = owner == FOLDER or owner in IN_MEMORY_IMAGES
    rule = _VISION if is_vision else WRAPPERS.get(owner, _PLAIN)
    return rule.kind(dataset, owner, rule, resolve_child, dataset)
