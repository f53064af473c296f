"""Keeping an identity sampler's labels in step with the loader's edits."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._edits.edited_fields import EditedField, agrees
from .._edits.probe import SampleProbe
from .._edits.store import Edits
from .._plan.orders.identity import Arranger, Grouping, arranger_of
from .._plan.sampler_state import nested_samplers
from .._types import Array, LiveSettings


def check_fit(loader: Any) -> None:
    """Raise unless an identity sampler's groups would line up with the loader's batches."""
    groups = loader.batch_sampler
    if isinstance(groups, Arranger) and arranger_of(groups):
        raise ValueError(
            f"A {type(groups).__name__} gives indices, not lists of them. "
            f"Pass it as sampler=, with batch_size={groups.batch_size}."
        )
    sampler = arranger_of(loader.sampler if groups is None else getattr(groups, "sampler", None))
    outer, *inner = nested_samplers(getattr(groups, "sampler", None))
    is_wrapped = type(outer).__name__ == "DistributedSamplerWrapper"
    if is_wrapped and outer.num_replicas > 1 and any(map(arranger_of, inner)):
        raise ValueError(
            "A DistributedSamplerWrapper deals out single indices, which would tear the identity "
            "batches apart. Make the loader with distributed=True in its place."
        )
    size = getattr(groups, "batch_size", None)
    if sampler is not None and size is not None and size != sampler.batch_size:
        raise ValueError(
            f"The loader has batch_size={size}, but its {type(sampler).__name__} arranges batches "
            f"of {sampler.batch_size}. Give the loader batch_size={sampler.batch_size}."
        )
    sized = sampler is not None and hasattr(loader.dataset, "__len__")
    if sampler is not None and sized and len(sampler.data_source) != len(loader.dataset):
        raise ValueError(
            f"The {type(sampler).__name__} was made for {len(sampler.data_source)} samples, but "
            f"the loader's dataset has {len(loader.dataset)}. Give both the same dataset."
        )


class LiveGrouping:
    """Gives the grouping of the moment, which is the same object until it changes."""

    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings

    def refresh(self, loader: Any) -> None:
        """Take in the sampler's labels as they are now."""
        self._sampler: Arranger = loader.batch_sampler.sampler
        self._dataset, self._label = loader.dataset, loader._options.label_field
        self._stored: Array = self._sampler._read_labels()
        self._field: tuple[EditedField | None, bool] | None = None
        self._latest: tuple[Edits, int, Grouping] | None = None

    def __call__(self) -> Grouping:
        edits: Edits = self._settings.edits  # type: ignore[assignment]
        latest, revision = self._latest, edits.revision
        if latest is None or latest[:2] != (edits, revision):
            grouping = self._sampler._grouping(self._labels(edits), edits.excluded())
            latest = self._latest = edits, revision, grouping
        return latest[2]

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
