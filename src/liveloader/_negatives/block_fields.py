"""The values that `differ` and `unseen` compare, for the rows of the open blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch.utils.data import Subset

from .._edits.edited_fields import EditedField
from .._edits.store import Edits
from .._tree.blocks import OpenBlocks
from .._tree.field_values import as_values, factorize, joined, sorted_by, spans
from .._tree.nodes import Concat, Map, Node, Select
from .._tree.resolve import resolve_by_class
from .._tree.stored_fields import Relabelling, stored_values
from .._types import Array, Integers, Patch
from .._util.recent import recent
from .layout import Fields

KEPT_POOLS = 4
"""Enough for the batches before, across and after the end of a window, and for a wider pool."""


class FieldsByBlock(Protocol):
    def of(self, blocks: OpenBlocks) -> Fields: ...


class WholeFields:
    """The fields of all rows, from which those of some blocks are picked."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    def of(self, blocks: OpenBlocks) -> Fields:
        if self.fields.labels is None and self.fields.users is None:
            return Fields()
        indices = blocks.indices()
        labels = None if self.fields.labels is None else self.fields.labels[indices]
        if self.fields.users is None:
            return Fields(labels)
        # Rows after the anchors' tell which of these items their users have seen elsewhere.
        users, items, by_user, edges = self._histories
        present = np.unique(users[indices])
        history = by_user[spans(edges[present], edges[present + 1] - edges[present])]
        rows = np.append(indices, history[np.isin(items[history], items[indices])])
        return Fields(labels, users[rows], items[rows], None, items[indices])

    @functools.cached_property
    def _histories(self) -> tuple[Integers, Integers, Integers, Integers]:
        """Each row's user and item as codes, the rows by user, and where each user's begin."""
        assert self.fields.users is not None and self.fields.items is not None
        users, items = factorize(self.fields.users)[0], factorize(self.fields.items)[0]
        by_user, counts = sorted_by(users.copy(), np.arange(len(users)), len(users))
        return users, items, by_user, np.append(0, np.cumsum(counts))


class BlockLabels:
    """The labels of a dataset that is fetched on demand, read from the open blocks alone."""

    def __init__(self, dataset: Any, read: Callable[[Any], EditedField]) -> None:
        """`read` finds the labels of a part of the dataset."""
        self._dataset, self._read = dataset, read
        self._kept: dict[OpenBlocks, tuple[EditedField, _BlockEdits]] = {}

    def of(self, blocks: OpenBlocks, edits: Edits) -> Array:
        def read() -> tuple[EditedField, _BlockEdits]:
            return self._read(_BlockRows(self._dataset, blocks)), _BlockEdits(edits, blocks)

        field, view = recent(self._kept, blocks, read, KEPT_POOLS)
        if view.edits is not edits:
            _, view = self._kept[blocks] = field, _BlockEdits(edits, blocks)
        return field.values(view)  # type: ignore[arg-type]


class EditedLabels:
    """Those labels under one loader's edits."""

    def __init__(self, labels: BlockLabels, edits: Edits) -> None:
        self._labels, self._edits = labels, edits

    def of(self, blocks: OpenBlocks) -> Fields:
        return Fields(self._labels.of(blocks, self._edits))


class _BlockEdits:
    """What `EditedField` reads of the edits, by the numbers of the rows of some blocks."""

    def __init__(self, edits: Edits, blocks: OpenBlocks) -> None:
        self.edits, self._blocks = edits, blocks

    @property
    def revision(self) -> int:
        return self.edits.revision

    def changes_since(self, revision: int) -> tuple[int, Integers | None]:
        revision, changes = self.edits.changes_since(revision)
        if changes is None:
            return revision, None
        numbers = self._blocks.numbers_of(np.array(list(changes), np.int64))
        return revision, numbers[numbers >= 0]

    def patches(self, numbers: Integers) -> list[Patch]:
        return self.edits.patches(self._blocks.at(numbers))


class _BlockRows(Subset[Any]):
    """The rows of some blocks as a dataset, whose stored values are found without any others."""

    def __init__(self, dataset: Any, blocks: OpenBlocks) -> None:
        super().__init__(dataset, blocks.indices())  # type: ignore[arg-type]

    def _stored_values(self, field: Any, find: Callable[[Any], Array | None]) -> Array | None:
        return _stored_at(resolve_by_class(self.dataset), np.asarray(self.indices), field)


def _stored_at(node: Node, rows: Integers, key: Any) -> Array | None:
    """Return a field of some rows as it is stored, which the caller compares with a few samples."""
    if isinstance(node, Map):
        return _stored_at(node.child(), rows, key)
    if isinstance(node, Select):
        given = node.indices
        picked = given[rows] if hasattr(given, "ndim") else [given[row] for row in rows.tolist()]
        return _stored_at(node.child(), np.asarray(picked, np.int64) % len(node.inner), key)
    if isinstance(node, Concat):
        starts = np.array([0, *node.ends])
        part_of = starts.searchsorted(rows, "right") - 1
        found = [
            _stored_at(node.resolve(node.inner[n]), rows[part_of == n] - starts[n], key)
            for n in np.unique(part_of).tolist()
        ]
        if len(parts := [part for part in found if part is not None]) < len(found):
            return None
        return joined(parts)[part_of.argsort(kind="stable").argsort()]
    if (table := getattr(node.dataset, "_on_demand", None)) is None:
        values = stored_values(node.dataset, key, Relabelling())
        return None if values is None else values[rows]
    if (field := next((each for each in table.fields if each.name == (key,)), None)) is None:
        return None
    out = np.empty((len(rows), *field.shape), field.array_type)
    table.gather(rows, [out if each is field else None for each in table.fields])
    return as_values(out)
