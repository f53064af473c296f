"""The fetcher that reads a batch's negatives along with the batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import (
    ALL_BLOCKS,
    MAX_WIDENINGS,
    BadSample,
    Fetcher,
    FetchResult,
    Integers,
    OutOfSpareNegatives,
    Task,
)
from .._util.keys import as_indices
from .._util.messages import add_note, name_key
from .._util.rng import mix
from .fold import Folding

_READING = 0x52454144
"""A salt that keeps the negatives' augmentation independent of the anchors'."""


class NegativeSpec(NamedTuple):
    """The source that negatives are read from, and the way to collate them."""

    source: Any
    fields: Sequence[Any] | None
    collate_fn: Callable[[Any], Any]
    shared: bool
    rule: str
    """The conditions on an anchor's negatives, in words for an error message."""


class NegativesFetcher:
    """A fetcher that adds negatives to a batch, by reading them flat and then reshaping them."""

    def __init__(
        self, spec: NegativeSpec, anchors: Fetcher, negatives: Fetcher, fold: Folding
    ) -> None:
        self._spec, self._anchors, self._negatives, self._fold = spec, anchors, negatives, fold

    def __call__(self, task: Task) -> FetchResult:
        result = self._anchors(task)
        if result.bad_samples and not result.size:
            return result
        assert task.negatives is not None
        drawn, count = task.negatives.indices, task.negatives.wanted
        rows, positions = self._rows(task, result)
        streams = np.add.outer(positions * count, np.arange(count)).reshape(-1)
        chosen = np.arange(drawn.size).reshape(drawn.shape)[rows, :count]
        bad: dict[Any, BadSample] = {}
        while True:
            indices = drawn.take(chosen)
            if indices.min() < 0:
                raise self._shortage(task, int(chosen.flat[indices.argmin()]) // drawn.shape[1])
            negatives = self._read(task, indices.reshape(-1), chosen.reshape(-1), streams)
            if not negatives.bad_samples:
                break
            # A row's spares take over from those that cannot be read.
            bad.update((b.key, b._replace(is_negative=True)) for b in negatives.bad_samples)
            unusable = np.isin(drawn[rows], [-1, *bad])
            if (~unusable).sum(axis=1).min() < count:
                if task.widened[1] < MAX_WIDENINGS[1]:
                    raise OutOfSpareNegatives
                key, error, _ = negatives.bad_samples[0]
                raise RuntimeError(
                    f"The negative at index {key} could not be read ({error}), and nor could those "
                    "drawn to take its place. Repair the data, or exclude the bad samples."
                )
            columns = unusable.argsort(axis=1, kind="stable")[:, :count]
            chosen = (np.arange(len(drawn))[rows] * drawn.shape[1])[:, None] + columns
        shared = self._spec.shared
        batch = negatives.batch if shared else self._fold(negatives.batch, len(indices), count)
        if negatives.image_counts:
            counts = Counter(result.image_counts) + Counter(negatives.image_counts)
            result = result._replace(image_counts=dict(counts))
        return result._replace(
            batch=(result.batch, batch),
            bad_samples=[*result.bad_samples, *bad.values()],
            negatives=indices[0] if shared else indices,
        )

    def _rows(self, task: Task, result: FetchResult) -> tuple[Integers | slice, Integers]:
        """Return the rows of candidates that go with the batch, and the positions they serve."""
        positions = as_indices(task.positions)
        assert positions is not None
        if self._spec.shared:
            return slice(1), positions[:1]
        if result.rows is None and task.pad_to <= result.size:
            return slice(result.size), positions
        rows = np.arange(result.size) if result.rows is None else np.array(result.rows)
        if result.size < len(positions):
            positions = positions[rows]
        if (padding := task.pad_to - result.size) > 0:
            return np.pad(rows, (0, padding), "edge"), np.pad(positions, (0, padding), "edge")
        return rows, positions

    def _read(
        self, task: Task, indices: Integers, chosen: Integers, streams: Integers
    ) -> FetchResult:
        assert task.negatives is not None
        patches = [patch.picked(chosen) for patch in task.negatives.patches]
        flat = Task(task.start, task.stop, streams, indices, mix(task.seed, _READING), task.seeded)
        flat = flat._replace(rank=task.rank, is_isolated=task.is_isolated, fatal=task.fatal)
        flat = flat._replace(dataset_epochs=task.dataset_epochs)
        try:
            return self._negatives(flat._replace(patches=[p for p in patches if len(p.rows)]))
        except Exception as error:
            add_note(error, "This was among a batch's negatives.")
            raise

    def _shortage(self, task: Task, row: int) -> ValueError:
        assert task.negatives is not None
        found, wanted = np.count_nonzero(task.negatives.indices[row] >= 0), task.negatives.wanted
        anchor = name_key(task.key_at(row))
        whom = "this batch" if self._spec.shared else f"the anchor at index {anchor}"
        if task.negatives.reach != ALL_BLOCKS:
            return ValueError(
                f"The open blocks hold {found} of the {wanted} negatives that {whom} needs, and so "
                "do those that this rank reads before and after them. A negative is a row that "
                f"{self._spec.rule}, and no other block is fetched for one. Raise blocks_open, "
                "exclude the anchor, or loosen the rule."
            )
        if found:
            return ValueError(
                f"Only {found} valid negatives exist for {whom}, but replacement=False needs "
                f"{wanted} distinct ones. Lower k, or allow replacement."
            )
        return ValueError(
            f"No valid negative exists for {whom}: no row of the source {self._spec.rule}. "
            "Exclude the anchor, or loosen the rule."
        )
