"""The order of a sampler that arranges whole batches by their labels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.data import Sampler

from ..._types import Array, Cursor, Integers, LiveSettings
from ..._util.rng import mix, set_state, state_of
from .live import KeyBuffer, LiveOrder
from .permutations import draw_seed


class Grouping(Protocol):
    """Labelled samples. `delivered` and `done` are the keys and batches of the epoch so far."""

    @property
    def fingerprint(self) -> int: ...

    def check(self, batch_size: int) -> None: ...

    def batches(self, batch_size: int, delivered: Integers, done: int) -> int: ...

    def arrange(self, batch_size: int, delivered: Integers, done: int, seed: int) -> Array: ...


class Arranger(Sampler[int], ABC):
    """A sampler that lets a loader plan for it, with the loader's labels and batch size."""

    data_source: Any
    batch_size: int
    num_instances: int
    generator: torch.Generator | None

    @property
    @abstractmethod
    def _label_field(self) -> int | str | None:
        """The field that its labels are, if it was told."""

    @abstractmethod
    def _read_labels(self) -> Array: ...

    @abstractmethod
    def _grouping(self, labels: Array, excluded: Integers) -> Grouping: ...

    @abstractmethod
    def _resized(self, batch_size: int) -> Arranger:
        """A copy that shares its generator."""


def iterates_as_shipped(sampler: Any) -> bool:
    """A subclass that iterates in its own way is a foreign sampler."""
    return str(type(sampler).__iter__.__module__).startswith("liveloader.")


def arranger_of(sampler: Any) -> Arranger | None:
    return sampler if isinstance(sampler, Arranger) and iterates_as_shipped(sampler) else None


class IdentityOrder(LiveOrder):
    """Its keys leave out what is excluded, and fill batches of `batch_size` exactly."""

    kind = "identity-sampled"

    def __init__(
        self,
        grouping: Callable[[], Grouping],
        sampler: Arranger,
        seed: int | None,
        settings: LiveSettings,
        world_size: int,
    ) -> None:
        self._grouping, self._generator, self._settings = grouping, sampler.generator, settings
        self.group_size = sampler.num_instances
        self._seed, self._world_size = seed, world_size
        self._carried = 0
        """Corrects the count of batches for the steps that were taken on another world size."""
        self._buffer = KeyBuffer()
        self._first: Grouping | None = None
        """What to begin with. Like torch's samplers, it draws its seed at the first key."""
        self._planned: tuple[int, int] | None = None
        """The batch size and the fingerprint of the grouping, as of the last arrangement."""
        self._since = 0
        """The keys that were delivered before it."""
        self._generator_state: Any = None
        self.batch_size = settings.batch_size

    def basis(self) -> Grouping:
        return self._grouping()

    def batches_done(self, cursor: Cursor) -> int:
        """By all ranks."""
        return cursor.batches * self._world_size + self._carried

    def carry(self, cursor: Cursor, batches_done: int) -> None:
        self._carried += batches_done - self.batches_done(cursor)

    def follow(self, cursor: Cursor, seed: int) -> None:
        if self._generator_state is not None and self._generator is not None:
            set_state(self._generator, self._generator_state)
        self._generator_state = None
        grouping, size = self._grouping(), self._settings.batch_size
        if self._planned is None:
            grouping.check(size)
            self._first = grouping
        elif not self._is_current(grouping, size, cursor):
            self._arrange(grouping, size, cursor)
        self.batch_size = size

    def _is_current(self, grouping: Grouping, size: int, cursor: Cursor) -> bool:
        # A state may have been saved as of a batch before the last arrangement.
        return self._planned == (size, grouping.fingerprint) and cursor.delivered >= self._since

    def _arrange(self, grouping: Grouping, size: int, cursor: Cursor) -> None:
        delivered = self._buffer.delivered(cursor)
        if grouping.batches(size, delivered, self.batches_done(cursor)):
            grouping.check(size)
        if self._seed is None:
            self._seed = draw_seed(self._generator)
        seed = mix(self._seed, len(delivered)) if len(delivered) else self._seed
        keys = grouping.arrange(size, delivered, self.batches_done(cursor), seed)
        self._planned, self._first = (0, 0), None  # so that an interrupt here has it done again
        self._buffer.rewind(cursor)
        self._buffer.extend(keys)
        self._planned, self._since = (size, grouping.fingerprint), len(delivered)

    def keys(self, start: int, stop: int) -> Integers:
        if self._first is not None:
            self._arrange(self._first, self.batch_size, Cursor())
        return self._buffer.keys(start, stop)

    def left(self, cursor: Cursor) -> int:
        grouping, size = self._grouping(), self._settings.batch_size
        if self._is_current(grouping, size, cursor) and not cursor.ahead:
            return max(0, self._buffer.end - cursor.position)
        return size * grouping.batches(
            size, self._buffer.delivered(cursor), self.batches_done(cursor)
        )

    def length(self) -> int:
        return self.left(Cursor())

    def spares(self, count: int) -> Integers:
        return self.keys(0, count)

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
