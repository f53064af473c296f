"""A loader's view of its `BudgetSampler`: the lengths under its edits, and checks of changes."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import numpy as np

from ..._collation.padding import PadCollate
from ..._collation.sequences import FieldPath, name_field
from ..._compat.frames import warn_caller
from ..._edits.changes import Derived
from ..._edits.store import Edits, Layer
from ..._types import Array, Integers, Patch
from .buckets import Buckets
from .fields import LengthFields
from .limits import Limits, check_numbers
from .source import LengthSource

REMEDY = "leave such samples out with loader.exclude()"


class EditedLengths(Derived[Buckets]):
    """The buckets under a loader's edits, which are one object until a sample moves or leaves."""

    def __init__(self, dataset: Any, stored: Buckets, column: Any) -> None:
        self.dataset, self.stored = dataset, stored
        self.fields = LengthFields(dataset, stored.lengths, column)

    def _compute(self, edits: Edits) -> Buckets:
        known, revision, old = self._latest or (None, 0, self.stored)
        changes = edits.changes_since(revision)[1] if known is edits else None
        stored, lengths, excluded = self.stored, old.lengths, edits.excluded()
        if not edits.has_values():
            lengths = stored.lengths
        elif changes is None:
            indices = np.arange(len(lengths))
            lengths = self.fields.lengths(indices, edits.patches(indices), stored.lengths)
        else:
            indices = np.array([index for index in changes if index < len(lengths)], np.int64)
            current = self.fields.lengths(indices, edits.patches(indices), stored.lengths[indices])
            if not np.array_equal(current, lengths[indices]):
                lengths = lengths.copy()
                lengths[indices] = current
        if _is_same(lengths, old.lengths) and _is_same(excluded, old.excluded):
            return old
        return Buckets(lengths, stored, excluded)


def _is_same(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(first, second)


class LiveBudget:
    """A `BudgetSampler` as one loader uses it. The loader makes another at each of its changes."""

    def __init__(
        self,
        sampler: Any,
        dataset: Any,
        collate_fn: Any,
        pad_last: bool,
        earlier: LiveBudget | None,
    ) -> None:
        self.sampler, self._dataset, self._pad_last = sampler, dataset, pad_last
        self.source: LengthSource = sampler._source
        self._edited: EditedLengths | None = None if earlier is None else earlier._edited
        self._warnings: set[str] = set() if earlier is None else earlier._warnings
        self._padding = collate_fn if isinstance(collate_fn, PadCollate) else None

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn_caller(message)

    def check_padding(self) -> None:
        """Warn if `PadCollate` pads further than the sampler counts."""
        multiple = 1 if self._padding is None else self._padding.multiple_of
        # Lengths with fractions are in another unit than those that are padded.
        if self.sampler.multiple_of % multiple and not (self.source.latest.tops % 1).any():
            self._warn_once(
                f"PadCollate has multiple_of={multiple}, and the BudgetSampler multiple_of="
                f"{self.sampler.multiple_of}, so padded batches may be over the budget. Give both "
                "the same."
            )

    def pad_lengths(self, width: float) -> dict[FieldPath, int]:
        """Return the length to pad each field to, in a batch of one of the `num_shapes`."""
        sizes = self.fields.padded_sizes(width)
        if self._padding is not None and self._padding.multiple_of == 1:
            for field in self.fields.ragged.difference(sizes):
                self._warn_once(
                    f"num_shapes cannot bound the shapes of {name_field(field)}, whose "
                    "lengths the BudgetSampler does not know. Pad it to one length, in the dataset "
                    "or with PadCollate's multiple_of."
                )
        return sizes

    @property
    def limits(self) -> Limits:
        return self.sampler._limits(self._pad_last)  # type: ignore[no-any-return]

    def _lengths(self) -> EditedLengths:
        edited, stored = self._edited, self.source.latest
        if edited is None or edited.stored is not stored or edited.dataset is not self._dataset:
            edited = self._edited = EditedLengths(self._dataset, stored, self.source.column)
        return edited

    @property
    def fields(self) -> LengthFields:
        return self._lengths().fields

    def current(self, edits: Edits) -> Buckets:
        return self._lengths().current(edits)

    def with_budget(self, budget: Any, edits: Edits) -> Any:
        """Return a copy of the sampler, which others may share, with a budget that all fit."""
        sampler = copy.copy(self.sampler)
        sampler._budget = sampler._checked(budget, self.current(edits), REMEDY)
        return sampler

    def check_replacement(self, indices: Integers, patch: Patch) -> None:
        """Raise `ValueError` if these values would make a sample too long for the budget."""
        lengths = self.fields.lengths(indices, [patch], np.zeros(len(indices)))
        check_numbers(lengths, indices)
        self.limits.check_lengths(lengths, indices, "give shorter values")
        if self.fields.may_miss(patch):
            self._warn_once(
                "The BudgetSampler's lengths are not the sizes of any field of the samples, so it "
                "keeps them for these values, and longer ones may take a batch over the budget. "
                "Change them in what you passed as lengths=, and call loader.refresh()."
            )

    def check_revert(self, edits: Edits, indices: Integers, layers: Collection[Layer]) -> None:
        """Raise `ValueError` if undoing these edits would bring back a sample that is too long."""
        buckets = self.current(edits)
        indices = indices[indices < len(buckets.lengths)]
        if "exclusion" not in layers:
            indices = indices[~edits.are_excluded(indices)]
        lengths = (buckets.stored if "after" in layers else buckets).lengths[indices]
        self.limits.check_lengths(lengths, indices, "keep its edits")
