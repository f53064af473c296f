"""The source's rows, sorted so that those forbidden to an anchor lie in a few runs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._tree.field_values import factorize, joined, sorted_by, spans
from .._types import Array, Integers

_MAX_RUNS = 1 << 27
_PAIR = np.arange(2)


class Fields(NamedTuple):
    """The values that the rules compare, for all rows of dataset and source; None where unused."""

    labels: Array | None = None
    users: Array | None = None
    items: Array | None = None
    source_labels: Array | None = None
    source_items: Array | None = None


class PoolLayout:
    """The source's rows sorted by label and then by item. A *place* is a rank in that order."""

    def __init__(self, length: int, fields: Fields, *, is_own: bool) -> None:
        self.length, self.is_own = length, is_own
        self.order: Integers | None = None
        """The row at each place, or None if the rows are in order already."""
        self._labels: Integers | None = None
        self._users: Integers | None = None
        self.seen_runs = np.empty((2, 0), np.int64)
        """The first and last place of each run of rows that a user has seen, user by user."""
        self.run_counts = np.empty(0, np.int64)
        if fields.labels is None and fields.users is None:
            return
        source_labels = source_items = np.zeros(length, np.int64)
        item_count = 1
        if fields.labels is not None:
            self._labels, source_labels, label_count = _codes(fields.labels, fields.source_labels)
            self._label_spans = _spans(np.bincount(source_labels, minlength=label_count))
        if fields.items is not None:
            items, source_items, item_count = _codes(fields.items, fields.source_items)
        kinds, _ = factorize(source_labels * item_count + source_items)
        self.order, kind_sizes = sorted_by(kinds, np.arange(length), length)
        self._source_labels, self._source_items = source_labels, source_items
        if fields.users is not None:
            self._users, user_count = factorize(fields.users)
            self._item_count, self._pairs = item_count, _distinct(self._users * item_count + items)
            self._list_seen(_edges(kind_sizes), user_count)

    def _list_seen(self, kind_edges: Integers, user_count: int) -> None:
        """List the runs that each user has seen. An item has one for each label it comes with."""
        assert self.order is not None
        kind_items = self._source_items[self.order[kind_edges[:-1]]]
        kinds_of = np.bincount(kind_items, minlength=self._item_count)
        users, items = np.divmod(self._pairs, self._item_count)
        counts = kinds_of[items]
        if (total := int(counts.sum())) > max(_MAX_RUNS, 16 * len(items)):
            raise ValueError(
                f"differ and unseen together would need {total:,} entries, more than the limit of "
                f"{_MAX_RUNS:,}, because items come with many values of the differ field. "
                "Drop one of the two."
            )
        kinds = kind_items.argsort(kind="stable")[spans(_edges(kinds_of)[items], counts)]
        keys = np.sort(np.repeat(users, counts) * len(kind_items) + kinds)
        users, kinds = np.divmod(keys, max(1, len(kind_items)))
        self.seen_runs = np.stack([kind_edges[kinds], kind_edges[kinds + 1]])
        self.run_counts = np.bincount(users, minlength=user_count)
        self._user_spans = _spans(self.run_counts)

    def own(self, anchors: Integers) -> Integers:
        """Return for each anchor the span of places with its label, or else of its own row."""
        if self._labels is not None:
            return self._label_spans.take(self._labels.take(anchors), axis=0)
        if self.is_own and self.order is None:
            return anchors[:, None] + _PAIR
        return np.zeros((len(anchors), 2), np.int64)  # its own row holds an item that it has seen

    def seen(self, anchors: Integers) -> Integers:
        """Return for each anchor the span of `seen_runs` that belongs to its user."""
        if self._users is None:
            return np.zeros((len(anchors), 2), np.int64)
        return self._user_spans.take(self._users.take(anchors), axis=0)

    def allows(self, anchors: Integers, rows: Integers) -> Array:
        """Return whether each of `rows` may serve each of `anchors`."""
        allowed: Array = (anchors[:, None] != rows) | (not self.is_own)
        if self._labels is not None:
            allowed &= self._labels[anchors, None] != self._source_labels[rows]
        if self._users is not None:
            pairs = self._users[anchors, None] * self._item_count + self._source_items[rows]
            allowed &= self._pairs.take(self._pairs.searchsorted(pairs), mode="clip") != pairs
        return allowed


def _spans(counts: Integers) -> Integers:
    ends = np.cumsum(counts)
    return np.stack([ends - counts, ends], axis=1)


def _edges(counts: Integers) -> Integers:
    return np.append(0, np.cumsum(counts))


def _distinct(numbers: Integers) -> Integers:
    numbers = np.sort(numbers)
    return numbers.compress(np.diff(numbers, prepend=-1))


def _codes(own: Array, of_source: Array | None) -> tuple[Integers, Integers, int]:
    """Return the dataset's and the source's values as common codes, and the number of codes."""
    if of_source is None or of_source is own:
        codes, count = factorize(own)
        return codes, codes, count
    codes, count = factorize(joined([own, of_source]))
    return codes[: len(own)], codes[len(own) :], count
