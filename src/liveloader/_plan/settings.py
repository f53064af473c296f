"""The settings and options under which an epoch's tasks are planned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from .._edits.store import Edits
from .._negatives.live_pool import LivePool
from .._types import EpochStamp, OnError


class TaskOptions(NamedTuple):
    """The options that tasks are cut under. They change only together with the workers."""

    pad_last: bool = False
    on_error: OnError = "raise"
    max_errors: int = 0
    in_order: bool = True
    negatives: LivePool | None = None


@dataclass(slots=True)
class LiveSettings:
    """The settings that decide an epoch's length, which a loader shares with its iterators."""

    batch_sampler: BatchSampler | None
    """The holder of the batch size, or None where the user's sampler forms the batches."""
    edits: Edits
    epoch_stamp: EpochStamp = (0, 0)
    revision: int = 0
    """A count of the changes to the loader, which an iterator compares at each `next()`."""
    budget: Any = None
    """The `LiveBudget`, if a `BudgetSampler` forms the batches."""

    @property
    def batch_size(self) -> int:
        # Read through the sampler, since code written for torch assigns its size directly.
        return 1 if self.batch_sampler is None else self.batch_sampler.batch_size

    @property
    def drop_last(self) -> bool:
        return self.batch_sampler is not None and self.batch_sampler.drop_last

    def batches_of(self, samples: int, world_size: int = 1) -> int:
        whole, rest = divmod(max(0, samples), self.batch_size * world_size)
        return whole + (rest > 0 and not self.drop_last)
