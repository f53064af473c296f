"""Keeping an identity sampler's labels in step with the loader's edits."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._edits.changes import Derived
from .._edits.edited_fields import EditedField, agrees
from .._edits.probe import SampleProbe
from .._edits.store import Edits
from .._plan.batchers import EpochSpec
from .._types import Array
from .identity_batches import Identities


class LiveIdentities(Derived[Identities]):
    """Gives a sampler's identities under the edits of the moment: one object until they change."""

    def __init__(self, sampler: Any, spec: EpochSpec) -> None:
        self._sampler, self._dataset, self._settings = sampler, spec.dataset, spec.settings
        self.refresh(spec.label_field)

    def refresh(self, label_field: Any) -> None:
        """Take in the sampler's labels as they are now."""
        current = getattr(self._settings.batch_sampler, "sampler", None)
        if type(current) is type(self._sampler):  # a resize gives the loader a copy
            self._sampler = current
        self._label = label_field
        self._stored: Array = self._sampler._read_labels()
        self._field: tuple[EditedField | None, bool] | None = None
        self._latest = None

    def _compute(self, edits: Edits) -> Any:
        return self._sampler._grouping(self._labels(edits), edits.excluded())

    def _labels(self, edits: Edits) -> Array:
        if not edits.has_values():
            return self._stored
        edited, is_comparable = self._field = self._field or self._find_field()
        if edited is None:
            return self._stored
        if not is_comparable:
            # The sampler goes by other labels than the samples hold, so the two cannot be mixed.
            relabelled = edits.are_relabelled(everything := np.arange(len(self._stored)))
            if not relabelled.any():
                return self._stored
            if len(missing := np.flatnonzero(~relabelled & ~edits.are_excluded(everything))):
                raise ValueError(
                    "The sampler's labels are not those that the samples hold, so it can follow "
                    f"relabel only for all samples. {len(missing)} were left out, such as index "
                    f"{missing[0]}. Relabel them too, or give the sampler the samples' own labels."
                )
        return edited.values(edits)

    def _find_field(self) -> tuple[EditedField | None, bool]:
        probe, named = SampleProbe(self._dataset, 0), self._sampler._label_field
        field = probe.label_field(self._label)
        if named is not None:
            own = probe.find_field(named)
            if own is None or own != field:
                return None if own is None else EditedField(probe, own, self._stored), True
        if field is None:
            return None, True
        return EditedField(probe, field, self._stored), agrees(probe, field, self._stored)
