"""The store of all the edits of a dataset, with a column for each edited field."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._types import Array, Integers, Patch, T
from .changes import ChangeLog
from .column import NO_SLOT, EditColumn
from .schema import Schema

Layer: TypeAlias = Literal["before", "after", "labels", "exclusion"]
LAYERS: tuple[Layer, ...] = ("before", "after", "labels", "exclusion")
"""The kinds of edit, in the order of application. The first two lie around the transform."""
_MAX_LOGGED = 4096

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Place(NamedTuple):
    """The part of a sample that one column of edits covers."""

    layer: Layer
    field: Any = None
    """The field's key or position, or None for the whole sample."""
    schema: Schema | None = None


Contents: TypeAlias = list[tuple[Place, Integers, list[Array]]]
"""Each column of edits, with its indices and an array for each leaf of its values."""
_EXCLUSION = Place("exclusion")


class Edits(ChangeLog[tuple[bool, list[int]]]):
    """A loader's replacements, labels and exclusions.

    To users it is opaque: they change it through a loader, and pass it to another as `edits=`.
    """

    lock = _lock
    """The lock to hold so that several changes show at once."""

    def __init__(self) -> None:
        super().__init__(capacity=256)
        self.length = 0
        """The length of the dataset when it was last edited."""
        self._columns: dict[Place, EditColumn] = {}
        self._derived: dict[object, Any] = {}

    def __repr__(self) -> str:
        counts = dict.fromkeys(LAYERS, 0)
        for place, indices, _ in self.contents():
            counts[place.layer] += len(indices)
        return (
            f"Edits(values={counts['before'] + counts['after']}, labels={counts['labels']}, "
            f"excluded={counts['exclusion']})"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return self.contents(), self.length

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Edits.__init__(self)
        self.reset(*state)

    def is_empty(self) -> bool:
        return not self._columns

    # Changing

    def put(
        self,
        place: Place,
        indices: Integers,
        leaves: Sequence[Array],
        length: int,
        hidden: Callable[[Place], bool] = lambda place: False,
    ) -> None:
        """Store values, and drop the older edits of these indices that would have `hidden` them."""
        with _lock:
            self.length = max(length, self.length)
            known = self._columns.get(place)
            column = known or EditColumn(self.length)
            column.put(indices, leaves, self.length)
            if known is None:
                self._columns = dict(
                    sorted([*self._columns.items(), (place, column)], key=_precedence)
                )
            if len(self._columns) > 1:
                self._remove([p for p in self._columns if p != place and hidden(p)], indices)
            self._changed(indices, excluded=place is _EXCLUSION)

    def exclude(self, indices: Integers, length: int) -> None:
        self.put(_EXCLUSION, indices, [], length)

    def revert(self, indices: Integers, layers: Collection[Layer]) -> None:
        with _lock:
            removed = self._remove([p for p in self._columns if p.layer in layers], indices)
            if removed:  # a hole that is filled again may lie in any task
                self._changed(None if _EXCLUSION in removed else indices, excluded=False)

    def reset(self, contents: Contents, length: int) -> None:
        length = max([length, *(int(indices.max()) + 1 for _, indices, _ in contents)])
        columns = {place: EditColumn(length) for place, _, _ in contents}
        for place, indices, leaves in contents:
            columns[place].put(indices, leaves, length)
        with _lock:
            self._columns, self.length = dict(sorted(columns.items(), key=_precedence)), length
            self._changed(None, excluded=False)

    def _remove(self, places: list[Place], indices: Integers) -> list[Place]:
        removed = [place for place in places if self._columns[place].remove(indices, self.length)]
        for place in removed:
            if self._columns[place].is_empty():
                del self._columns[place]
        return removed

    def _changed(self, indices: Integers | None, *, excluded: bool) -> None:
        listable = indices is not None and len(indices) <= _MAX_LOGGED
        self._derived = {}
        self._record((excluded, indices.tolist()) if listable else None)  # type: ignore[union-attr]

    # Reading

    def changes_since(self, revision: int) -> tuple[int, dict[int, bool] | None]:
        """Return the current revision, and for each index changed since whether it was excluded.

        None stands for changes that may concern any index.
        """
        with _lock:
            current, entries = self.revision, self.logged_since(revision)
        if entries is None:
            return current, None
        changes: dict[int, bool] = {}
        for excluded, indices in sorted(entries):
            changes.update(dict.fromkeys(indices, excluded))
        return current, changes

    def excludes_any(self) -> bool:
        return _EXCLUSION in self._columns

    def are_excluded(self, indices: Integers) -> Array:
        with _lock:
            column = self._columns.get(_EXCLUSION)
            return np.zeros(len(indices), bool) if column is None else column.contains(indices)

    def has_values(self) -> bool:
        return len(self._columns) > self.excludes_any()

    def are_relabelled(self, indices: Integers) -> Array:
        relabelled = np.zeros(len(indices), dtype=bool)
        with _lock:
            for place, column in self._columns.items():
                if place.layer == "labels":
                    relabelled |= column.contains(indices)
        return relabelled

    def excluded(self) -> Integers:
        """Return the excluded indices, as the same array until the next change."""

        def find() -> Integers:
            column = self._columns.get(_EXCLUSION)
            return np.empty(0, np.int64) if column is None else column.items()[0]

        return self.derive("excluded", find)

    def patches(self, indices: Integers) -> list[Patch]:
        patches = []
        with _lock:
            for (layer, field, schema), column in self._columns.items():
                if layer != "exclusion":
                    slots = column.slots.get(indices)
                    (rows,) = (slots != NO_SLOT).nonzero()
                    if len(rows):
                        own = rows, slots[rows], column.leaves
                        patches.append(Patch(layer == "before", field, schema, *own))
        return patches

    def contents(self) -> Contents:
        with _lock:
            every = [(place, *column.items()) for place, column in self._columns.items()]
        return [entry for entry in every if len(entry[1])]

    def derive(self, name: object, compute: Callable[[], T]) -> T:
        """Return the result of `compute()`, which is cached until the next change."""
        with _lock:
            if name not in self._derived:
                self._derived[name] = compute()
            return self._derived[name]  # type: ignore[no-any-return]


def renumbered(contents: Contents, new_indices: Callable[[Integers], Integers]) -> Contents:
    """Return edits under other indices, without those that get a negative one."""
    moved = []
    for place, indices, leaves in contents:
        new = new_indices(indices)
        if len(kept := np.flatnonzero(new >= 0)):
            moved.append((place, new[kept], [leaf[kept] for leaf in leaves]))
    return moved


def _precedence(entry: tuple[Place, EditColumn]) -> tuple[int, bool]:
    return LAYERS.index(entry[0].layer), entry[0].field is not None
