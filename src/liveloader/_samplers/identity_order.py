"""The order and the batcher of `RandomIdentitySampler`, which follow the loader's edits."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._edits.changes import Derived
from .._edits.edited_fields import EditedField, agrees
from .._edits.probe import SampleProbe
from .._edits.store import Edits
from .._plan.batchers import EpochSpec, FixedSizeBatcher
from .._plan.orders.base import Order, draw_seed
from .._plan.orders.key_buffer import KeyBuffer
from .._types import Array, Cursor, Integers
from .._util.rng import mix, set_state, state_of
from .identity_batches import Identities


class LiveIdentities(Derived[Identities]):
    """A sampler's identities under the current edits, which are one object until they change."""

    def __init__(self, sampler: Any, spec: EpochSpec) -> None:
        self._sampler, self._dataset, self._settings = sampler, spec.dataset, spec.settings
        self.refresh(spec.label_field)

    def refresh(self, label_field: Any) -> None:
        """Read the sampler's labels again."""
        current = getattr(self._settings.batch_sampler, "sampler", None)
        if type(current) is type(self._sampler):  # a resize gives the loader a copy
            self._sampler = current
        self._label = label_field
        self._stored: Array = self._sampler._read_labels()
        self._field: tuple[EditedField | None, bool] | None = None
        self._latest = None

    def _compute(self, edits: Edits) -> Any:
        return self._sampler._sorted_identities(self._labels(edits), edits.excluded())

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


class IdentityOrder(Order):
    """An order that leaves out what is excluded, and fills batches of P identities exactly."""

    kind, is_live = "identity-sampled", True

    def __init__(
        self, sampler: Any, spec: EpochSpec, identities: LiveIdentities | None = None
    ) -> None:
        self.identities = LiveIdentities(sampler, spec) if identities is None else identities
        self._generator, self._settings = sampler.generator, spec.settings
        self._seed, self._world_size = spec.seed, spec.rank.world_size
        self.carried = 0
        """The correction to the count of batches, for steps taken on another world size."""
        self._buffer = KeyBuffer()
        self._first: Identities | None = None
        """The identities to begin with, since the seed is drawn only at the first key."""
        self._planned: tuple[int, int] | None = None
        """The batch size and the identities' fingerprint, as of the last arrangement."""
        self._since = 0
        """The number of keys that were delivered before the last arrangement."""
        self._generator_state: Any = None
        self.batch_size = spec.settings.batch_size

    def basis(self) -> Identities:
        return self.identities.current(self._settings.edits)

    def refresh(self, label_field: Any) -> None:
        self.identities.refresh(label_field)

    def facts(self) -> dict[str, Any]:
        return {"the labels (a checksum)": self.basis().fingerprint}

    def batches_done(self, cursor: Cursor) -> int:
        """Return the batches that all ranks together have been given."""
        return cursor.batches * self._world_size + self.carried

    def follow(self, cursor: Cursor, seed: int) -> None:
        if self._generator_state is not None and self._generator is not None:
            set_state(self._generator, self._generator_state)
        self._generator_state = None
        identities, size = self.basis(), self._settings.batch_size
        if self._planned is None:
            identities.check(size)
            self._first = identities
        elif not self._is_current(identities, size, cursor):
            self._arrange(identities, size, cursor)
        self.batch_size = size

    def _is_current(self, identities: Identities, size: int, cursor: Cursor) -> bool:
        # A state may have been saved as of a batch before the last arrangement.
        return self._planned == (size, identities.fingerprint) and cursor.delivered >= self._since

    def _arrange(self, identities: Identities, size: int, cursor: Cursor) -> None:
        delivered = self._buffer.delivered(cursor)
        if identities.batches(size, delivered, self.batches_done(cursor)):
            identities.check(size)
        if self._seed is None:
            self._seed = draw_seed(self._generator)
        seed = mix(self._seed, len(delivered)) if len(delivered) else self._seed
        keys = identities.arrange(size, delivered, self.batches_done(cursor), seed)
        self._planned, self._first = (0, 0), None  # so that an interrupt here has it done again
        self._buffer.rewind(cursor)
        self._buffer.extend(keys)
        self._planned, self._since = (size, identities.fingerprint), len(delivered)

    def keys(self, start: int, stop: int) -> Integers:
        if self._first is not None:
            self._arrange(self._first, self.batch_size, Cursor())
        return self._buffer.keys(start, stop)

    def left(self, cursor: Cursor) -> int:
        identities, size = self.basis(), self._settings.batch_size
        if self._is_current(identities, size, cursor) and not cursor.ahead:
            return max(0, self._buffer.end - cursor.position)
        delivered = self._buffer.delivered(cursor)
        return size * identities.batches(size, delivered, self.batches_done(cursor))

    def length(self) -> int:
        return self.left(Cursor())

    def save(self, position: int) -> Any:
        if self._planned is None:
            return None
        generator = self._generator_state
        if generator is None and self._generator not in (None, torch.default_generator):
            generator = state_of(self._generator)
        plan = {"seed": self._seed, "planned": self._planned, "since": self._since}
        return {**plan, "ledger": self._buffer.save(), "generator": generator}

    def restore(self, saved: Any, position: int) -> None:
        if saved is not None:
            self._seed, self._since = saved["seed"], saved["since"]
            self._planned, self._buffer = tuple(saved["planned"]), KeyBuffer.load(saved["ledger"])
            self._generator_state = saved["generator"]


class IdentityBatcher(FixedSizeBatcher):
    """A batcher that takes an identity order's batches as arranged, and gives ranks whole ones."""

    order: IdentityOrder

    def __init__(
        self, sampler: Any, spec: EpochSpec, identities: LiveIdentities | None = None
    ) -> None:
        super().__init__(IdentityOrder(sampler, spec, identities), spec)
        self.group_size = sampler.num_instances

    def _batch_size(self) -> int:
        return self.order.batch_size  # another thread may have changed the loader's since

    def _has_holes(self) -> bool:
        return False

    def save(self, cursor: Cursor) -> int:
        return self.order.batches_done(cursor)

    def restore(self, cursor: Cursor, all_batches: int) -> None:
        self.order.carried += all_batches - self.order.batches_done(cursor)
