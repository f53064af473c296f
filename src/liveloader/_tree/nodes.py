"""The kinds of node in a dataset's tree.

A node is a view. It copies nothing and resolves a child only when asked, so following one index
costs the same however many parts a dataset has.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """The kind of node that a dataset class is, and the attributes that hold the node's data."""

    kind: type[Node]
    inner: str = ""
    """The attribute with the wrapped dataset, or for `Concat` and `Zip` with all of them."""
    indices: str = ""
    """The attribute with a `Select`'s indices, or with the end of each part of a `Concat`."""
    transforms: Mapping[int | None, str] = {}
    """The attribute with each field's transform, in running order. None means the whole sample."""
    deterministic: str = ""
    """The attribute by which the user declares a `Map`, and all within it, deterministic."""


@dataclass(slots=True, eq=False)
class Node:
    """One dataset of the tree. A plain `Node` is a leaf, and its subclasses are the wrappers."""

    dataset: Any
    owner: str
    """The full name of the class by which the rule was chosen."""
    rule: Rule
    resolve: Callable[[Any], Node]
    given: Any
    """The user's object, which differs from `dataset` where `register_dataset` replaced it."""

    @property
    def inner(self) -> Any:
        """The wrapped dataset or datasets, as the user gave them."""
        return getattr(self.dataset, self.rule.inner)

    def child(self) -> Node:
        """Return the only child of a `Select` or a `Map`."""
        return self.resolve(getattr(self.dataset, self.rule.inner))

    def children(self) -> Iterator[Node]:
        """Yield the children of any wrapper, each resolved only when it is reached."""
        inner = self.inner if isinstance(self, (Concat, Zip)) else [self.inner]
        return map(self.resolve, inner.values() if isinstance(inner, dict) else inner)

    def locate(self, index: Any) -> tuple[list[Node], Any]:
        """Return the nodes from this one down to a sample's source, and the index in the source."""
        path = [node := self]
        while isinstance(node, (Select, Concat, Map)):
            inner = getattr(node.dataset, node.rule.inner)
            if isinstance(node, Select):
                index = node.indices[index]
            elif isinstance(node, Concat):
                part, index = node.part_and_index(index)
                inner = inner[part]
            path.append(node := node.resolve(inner))
        return path, index

    def transforms(self) -> list[tuple[int | None, Any]]:
        """Return the dataset's own transforms in running order, each after its field."""
        named = self.rule.transforms.items()
        return [(f, step) for f, name in named if (step := getattr(self.dataset, name)) is not None]

    def untransformed(self) -> Any:
        """Return the dataset, or a shallow copy without transforms if its rule names some."""
        dataset = copy.copy(self.dataset) if self.rule.transforms else self.dataset
        for name in self.rule.transforms.values():
            setattr(dataset, name, None)
        return dataset


class Select(Node):
    """A dataset whose sample `i` is sample `indices[i]` of its child."""

    @property
    def indices(self) -> Any:
        return getattr(self.dataset, self.rule.indices)


class Concat(Node):
    """A dataset that puts its children end to end."""

    @property
    def ends(self) -> Any:
        return getattr(self.dataset, self.rule.indices)

    def part_and_index(self, index: int) -> tuple[int, int]:
        """Return the number of the child that holds a sample, and the index there."""
        index, ends = index + len(self.dataset) if index < 0 else index, self.ends
        part = bisect.bisect_right(ends, index)
        return part, index - (ends[part - 1] if part else 0)


class Zip(Node):
    """A dataset whose sample `i` is a tuple or a dict of each child's sample `i`."""


class Map(Node):
    """A dataset that passes its child's samples through transforms."""

    @property
    def deterministic(self) -> bool:
        return bool(getattr(self.dataset, self.rule.deterministic, False))
