"""The tables of known dataset classes, and the functions that make a dataset's tree from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._util.fields import INPUT, TARGET
from .identify import getitem_owner
from .nodes import Concat, Map, Node, Rule, Select, Zip
from .registry import equivalent_dataset

TENSORS = "torch.utils.data.dataset.TensorDataset"
FOLDER = "torchvision.datasets.folder.DatasetFolder"
FILES = "liveloader._files.dataset.FileDataset"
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


def resolve(dataset: Any) -> Node:
    """Return the exact tree of a dataset, with the functions of `register_dataset` applied."""
    equivalent = equivalent_dataset(dataset)
    return _node(equivalent, getitem_owner(equivalent), resolve, dataset)


def resolve_as_written(dataset: Any) -> Node:
    """Return the exact tree of the user's own objects, without calling registered functions."""
    return _node(dataset, getitem_owner(dataset), resolve_as_written, dataset)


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


def _node(dataset: Any, owner: str, resolve_child: Any, given: Any) -> Node:
    is_vision = owner == FOLDER or owner in IN_MEMORY_IMAGES
    rule = _VISION if is_vision else WRAPPERS.get(owner, _PLAIN)
    return rule.kind(dataset, owner, rule, resolve_child, given)
