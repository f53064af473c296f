"""Datasets whose samples change with the epoch, and how a loader keeps an epoch's samples fixed.

Each task names the epoch of every such dataset. So a running epoch is not disturbed by
`set_epoch` or by another loader over the same dataset, and workers need no message of their own.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from torch.utils.data import Dataset

from .._types import T, Task
from .._util.messages import epoch_number

_of_task: ContextVar[Mapping[int, int] | None] = ContextVar("dataset_epochs", default=None)


class EpochDataset(Dataset[Any]):
    """A dataset that follows its loader's epoch, until the user calls its own `set_epoch`."""

    def __init__(self) -> None:
        self.epoch, self._is_set_by_user = 0, False
        self._renew_key()

    def set_epoch(self, epoch: int) -> None:
        """Give the samples of this epoch, and stop following the epochs of liveloader's loaders."""
        self.epoch, self._is_set_by_user = epoch_number(epoch), True

    def _renew_key(self) -> None:
        """Take a number by which tasks name the dataset, and its copies in worker processes."""
        self._epoch_key = uuid.uuid4().int >> 66

    def _follow(self, epoch: int) -> None:
        """Call `set_epoch` on behalf of a loader."""
        was_set = self._is_set_by_user
        self.set_epoch(epoch)
        self._is_set_by_user = was_set

    def _begin_epoch(self, epoch: int, saved: int | None, by_key: dict[int, int]) -> int:
        """Return the epoch to give in a loader's `epoch`, and enter it in `by_key`."""
        if saved is not None or not self._is_set_by_user:
            self._follow(epoch if saved is None else saved)
        if self._epoch_key in by_key:  # it is a copy of another part of the same dataset
            self._renew_key()
        by_key[self._epoch_key] = self.epoch
        self._prepare_epoch()
        return self.epoch

    def _epoch_to_read(self, of_task: Mapping[int, int] | None = None) -> int:
        epochs = of_task or _of_task.get()
        return epochs.get(self._epoch_key, self.epoch) if epochs else self.epoch

    def _settings(self) -> str:
        """Describe what decides an epoch's samples, for a saved state to compare."""
        raise NotImplementedError

    def _prepare_epoch(self) -> None:
        """Do an epoch's common work now, so that the workers that start next need not repeat it."""


def give_epoch(dataset: Any, epoch: int) -> None:
    """Call a dataset's `set_epoch` on behalf of a loader."""
    (dataset._follow if isinstance(dataset, EpochDataset) else dataset.set_epoch)(epoch)


def in_epochs_of(task: Task, fetch: Callable[[Task], T]) -> T:
    """Call `fetch(task)`, with each `EpochDataset` at the epoch that the task names."""
    earlier = _of_task.get()
    try:
        _of_task.set(task.dataset_epochs)
        return fetch(task)
    finally:
        _of_task.set(earlier)
