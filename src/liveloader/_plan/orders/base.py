"""The interface of an order, which gives an epoch's dataset keys by position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from ..._types import Cursor, Integers, Keys

SPARES = 64
MAX_COUNTED = 1 << 24
"""The most keys that are drawn ahead of time, to count those that are excluded."""


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one seed from a generator, as torch's loader and its `RandomSampler` do."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class RunningEpoch(Protocol):
    """What an order may know of the epoch that it serves."""

    seed: int | None
    """The loader's `seed=`."""
    cursor: Cursor


class Order(ABC):
    """The keys of one epoch. An order draws random numbers exactly when torch's sampler would."""

    kind: ClassVar[str]
    """The name by which a saved state knows this class of order."""
    is_pure = False
    """Whether reading keys ahead of time has no effect that the user could see."""
    is_predictable = True
    """Whether the order runs no code of the user's, and so gives as many keys as it says."""
    is_local = False
    """Whether keys that are close in the epoch lie in a few blocks of the dataset."""
    dataset: Any = None
    """The dataset whose blocks the order follows, which the loader's own may hide in a wrapper."""
    is_live = False
    """Whether a change of labels or weights plans the undelivered keys again."""
    stored_length: int | None = None
    """The length to keep in a state, since the dataset may grow before the epoch ends."""

    def serve(self, epoch: RunningEpoch) -> None:  # noqa: B027
        """Learn which epoch reads this order, if later epochs go on where that one stops."""

    def carried_over(self, position: int) -> Any:
        """Return what a later epoch would begin with, if this one stopped at `position`."""
        return None

    def open(self) -> None:  # noqa: B027
        """Call `iter()` on the user's sampler now, and not when the first key is needed."""

    @abstractmethod
    def keys(self, start: int, stop: int) -> Keys:
        """Return the keys at these positions, or fewer if the epoch ends among them."""

    @abstractmethod
    def length(self) -> int:
        """Return the sampler's length, or raise `TypeError` if the sampler has none."""

    def left(self, cursor: Cursor) -> int:
        """Return how many keys are still to come, excluded ones too."""
        return self.length() - cursor.delivered

    def spares(self, count: int) -> Keys:
        """Return about `count` keys of this epoch, which can take the place of bad samples."""
        return self.keys(0, count)

    def upcoming(self, cursor: Cursor, seed: int) -> Keys | None:
        """Return all keys from the cursor on, or None if looking so far ahead could change them."""
        return None

    def basis(self) -> object:
        """Return a cheap value that changes whenever the undelivered keys may be out of date."""
        return None

    def follow(self, cursor: Cursor, seed: int) -> None:  # noqa: B027
        """Bring the undelivered keys up to date. `seed` serves an order that has none."""

    def refresh(self, label_field: Any) -> None:  # noqa: B027
        """Read again what the order took from the dataset, which the user may have changed."""

    def facts(self) -> dict[str, Any]:
        """Return what must be equal on all ranks besides the keys, by its name in an error."""
        return {}

    def forget(self, position: int) -> None:  # noqa: B027
        """Allow the keys before `position` to be dropped, since no task will begin there."""

    def retains(self, position: int) -> bool:
        """Say whether the keys from a delivered `position` on can be read again."""
        return True

    def save(self, position: int) -> Any:
        """Return what another order of this kind needs in order to go on from `position`."""
        return None

    def save_at(self, cursor: Cursor) -> Any:
        """Return the same, for an order that must also know what was delivered out of turn."""
        return self.save(cursor.position)

    def restore(self, saved: Any, position: int) -> None:  # noqa: B027
        """Check and keep what `save` gave, touching no object of the user's until a key is read."""


class RandomAccessOrder(Order):
    """A permutation of a dataset's indices, any part of which can be looked up at little cost."""

    is_pure = True

    def __init__(self, length: int) -> None:
        self._length = self.stored_length = length

    @property
    def is_drawn(self) -> bool:
        """Whether looking up an index draws from no generator of the user's."""
        return True

    @abstractmethod
    def at(self, positions: Integers) -> Integers:
        """Return the indices at these positions."""

    @abstractmethod
    def positions_of(self, indices: Integers) -> Integers:
        """Return the positions of these indices, in any order."""

    def length(self) -> int:
        return self._length

    def spares(self, count: int) -> Keys:
        return self.at(np.arange(0, self._length, max(1, self._length // count), dtype=np.int64))
