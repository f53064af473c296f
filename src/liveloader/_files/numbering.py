"""Which row of which file each index of a dataset means, and where a change of files moves it."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._tree.identify import origin
from .._tree.nodes import Concat, Map, Node, Select
from .._tree.resolve import FILES, resolve_as_written
from .._tree.search import nested_datasets
from .._types import Integers
from .._util.keys import as_indices
from .file_list import FileList

GONE = -1
"""The index of a row that is no longer there."""
_COMPARED_INDICES = 1024
_LENGTH = FILES + ".__len__"
RowRange: TypeAlias = tuple[int, str, int]
"""Rows that stay together: their part's number, their file or "" for all the part, their count."""


class DatasetPart(NamedTuple):
    """One of the datasets that transforms and concatenations put end to end."""

    length: int
    files: tuple[FileList, ...]
    """The files of each `FileDataset` that it is or holds."""
    is_direct: bool
    """Whether it is a `FileDataset`, and not a wrapper that chooses among the rows of one."""
    selection: int | None = None
    """For a `Subset` of a `FileDataset`, a checksum of some of its indices."""


class FileTree:
    """The parts of a dataset, and the concatenations that hold them."""

    def __init__(self, dataset: Any) -> None:
        self.leaves: list[Any] = []
        self._concats: list[tuple[Any, int, list[int]]] = []
        """Each concatenation, the number of its first leaf, and that after each of its parts."""
        self._add(resolve_as_written(dataset))
        self.is_direct = list(map(_is_direct, self.leaves))
        self.held = [
            [leaf] if is_direct else file_datasets_in(leaf)
            for leaf, is_direct in zip(self.leaves, self.is_direct, strict=True)
        ]
        """The `FileDataset`s of each leaf."""

    @classmethod
    def of(cls, dataset: Any) -> FileTree | None:
        """Return the tree of a dataset that holds a `FileDataset`, and otherwise None."""
        return cls(dataset) if file_datasets_in(dataset) else None

    def _add(self, node: Node) -> None:
        if isinstance(node, Map) and _length(node.dataset) == _length(node.inner):
            self._add(node.child())
        elif isinstance(node, Concat) and _is_end_to_end(node):
            first, stops = len(self.leaves), []
            for child in node.children():
                self._add(child)
                stops.append(len(self.leaves))
            self._concats.append((node.dataset, first, stops))
        else:
            self.leaves.append(node.dataset)

    def datasets(self, *, direct: bool) -> list[Any]:
        """Return each `FileDataset` that is a part itself, or else each that a wrapper holds."""
        pairs = zip(self.held, self.is_direct, strict=True)
        return list({id(d): d for held, kind in pairs if kind == direct for d in held}.values())

    def has_parts_of(self, other: FileTree) -> bool:
        return list(map(id, self.leaves)) == list(map(id, other.leaves))

    def parts(self, replaced: Mapping[int, FileList] = {}) -> tuple[DatasetPart, ...]:
        """Describe the parts, as if the `FileDataset`s of these ids had those files."""
        parts = []
        for leaf, held, is_direct in zip(self.leaves, self.held, self.is_direct, strict=True):
            files = tuple(replaced.get(id(each)) or each._file_set.listed for each in held)
            if is_direct:
                parts.append(DatasetPart(files[0].length, files, True))
            else:
                selection = _selection(resolve_as_written(leaf)) if held else None
                parts.append(DatasetPart(_length(leaf), files, False, selection))
        return tuple(parts)

    def ends(self, parts: Sequence[DatasetPart]) -> list[tuple[Any, list[int]]]:
        """Return each concatenation, with the `cumulative_sizes` that these parts give it."""
        starts = [0, *itertools.accumulate(part.length for part in parts)]
        return [
            (concat, [starts[stop] - starts[first] for stop in stops])
            for concat, first, stops in self._concats
        ]


def file_datasets_in(dataset: Any) -> list[Any]:
    return [each for each in nested_datasets([dataset]) if hasattr(type(each), "_file_set")]


def _length(dataset: Any) -> int:
    return len(dataset) if isinstance(dataset, Sized) else 0


def _is_end_to_end(node: Concat) -> bool:
    ends = list(itertools.accumulate(map(_length, node.inner)))
    return ends == list(node.ends) and ends[-1:] == [len(node.dataset)]


def _is_direct(dataset: Any) -> bool:
    """Say whether this is a `FileDataset` whose rows can change with nothing else changing."""
    if origin(getattr(type(dataset), "__len__", None)) != _LENGTH:
        return False
    return bool(dataset._can_change_files())


def _selection(node: Node) -> int | None:
    """Return a checksum of the rows that `Subset`s take from one `FileDataset`, or else None."""
    path = [node]
    while isinstance(path[-1], Select | Map):
        path.append(path[-1].child())
    if not _is_direct(path[-1].dataset):
        return None
    length = len(node.dataset)
    picked: Any = range(0, length, length // _COMPARED_INDICES + 1)
    for select in (each for each in path if isinstance(each, Select)):
        picked = as_indices([select.indices[index] for index in picked])
        if picked is None or picked.min(initial=0) < 0:
            return None
        picked = picked.tolist()
    return zlib.crc32(ascii(list(picked)).encode())


class Numbering:
    """The meaning of a dataset's indices. Rows that wait to join are numbered after its end."""

    def __init__(self, parts: tuple[DatasetPart, ...]) -> None:
        self.parts, self.length = parts, sum(part.length for part in parts)
        self.successor: Renumbering | None = None
        """The change that has ended this numbering."""
        self.saved: Any = None
        """The numbering as a state holds it, once one has."""

    @functools.cached_property
    def shown(self) -> list[RowRange]:
        """The rows of the dataset, in order."""
        return [
            (number, path, rows)
            for number, part in enumerate(self.parts)
            for path, rows in (
                part.files[0].counts(only_shown=True) if part.is_direct else {"": part.length}
            ).items()
        ]

    @functools.cached_property
    def starts(self) -> dict[RowRange, int]:
        """The first index of each range of rows, in order."""
        ranges = list(self.shown)
        for number, part in enumerate(self.parts):
            for files in part.files if part.is_direct else ():
                waiting = zip(files.paths[files.shown :], files.rows[files.shown :], strict=True)
                ranges += [(number, path, rows) for path, rows in waiting if rows]
        starts = itertools.accumulate((rows for _, _, rows in ranges), initial=0)
        return dict(zip(ranges, starts, strict=False))

    def latest(self, indices: Integers) -> Integers:
        """Return what these indices have become, through all changes since."""
        numbering = self
        while (change := numbering.successor) is not None:
            indices, numbering = change(indices), change.new
        return indices


class Renumbering:
    """The function from the indices of one numbering to those of the same rows in another."""

    def __init__(self, old: Numbering, new: Numbering, unknown: Collection[int] = ()) -> None:
        """`unknown` has the numbers of the parts whose rows cannot be found again."""
        self.new, self._ranges = new, list(old.starts)
        self.appends = new.shown[: len(old.shown)] == old.shown
        """Whether all the old rows stay where they are."""
        self.truncates = old.shown[: len(new.shown)] == new.shown
        targets = [GONE if key[0] in unknown else new.starts.get(key, GONE) for key in self._ranges]
        end = sum(rows for _, _, rows in self._ranges)
        self._starts = np.array([*old.starts.values(), end], np.int64)
        self._targets = np.array([*targets, GONE], np.int64)
        self.moves = not np.array_equal(self._starts[:-1], self._targets[:-1])

    def __call__(self, indices: Integers) -> Integers:
        ranges = self._starts.searchsorted(indices, "right") - 1
        targets = self._targets[ranges]
        return np.where(targets == GONE, GONE, indices - self._starts[ranges] + targets)

    def lost(self, indices: Integers) -> tuple[list[RowRange], list[RowRange]]:
        """Return where those of these rows lie that get no index: what is gone, and what differs.

        A file with another row count differs, since nobody can tell where its rows went.
        """
        numbers = self._starts.searchsorted(indices[self(indices) == GONE], "right") - 1
        ranges = [self._ranges[n] for n in np.unique(numbers).tolist() if n < len(self._ranges)]
        there = {key[:2] for key in self.new.starts} if ranges else set()
        return [r for r in ranges if r[:2] not in there], [r for r in ranges if r[:2] in there]
