"""Tracking which epoch a loader is at, and what a loaded state leaves for the next one."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from .._engine.base import EpochNumbers, Progress
from .._plan.settings import LiveSettings
from .._tree.epochs import EpochDataset
from .._tree.search import with_set_epoch
from .._types import Cursor
from .stated_length import LengthForecast


def epoch_numbers(settings: LiveSettings, dataset: Any) -> EpochNumbers:
    """Return the epoch numbers that the samplers and datasets have been given."""
    found = (getattr(each, "epoch", None) for each in with_set_epoch([dataset]))
    count, latest = settings.epoch_stamp
    return EpochNumbers(latest if count else None, [n if type(n) is int else None for n in found])


def dataset_settings(dataset: Any) -> list[str]:
    """Describe, for each `EpochDataset`, what decides its samples."""
    found = with_set_epoch([dataset])
    return [each._settings() for each in found if isinstance(each, EpochDataset)]


def fix_dataset_epochs(progress: Progress, dataset: Any, *, is_restored: bool) -> None:
    """Bring each `EpochDataset` to an epoch that begins, and have all its tasks name that."""
    if progress.plan is None or not progress.numbers.of_datasets:
        return
    numbers, by_key = list(progress.numbers.of_datasets), dict[int, int]()
    for place, each in enumerate(itertools.islice(with_set_epoch([dataset]), len(numbers))):
        if isinstance(each, EpochDataset):
            saved = numbers[place] if is_restored else None
            numbers[place] = each._begin_epoch(progress.epoch, saved, by_key)
    progress.numbers = progress.numbers._replace(of_datasets=numbers)
    progress.plan.dataset_epochs = by_key or None


@dataclass
class EpochCounter:
    next_epoch: int
    latest: Progress | None = None
    """The epoch that was begun last, unless another has been set or restored since."""
    restored: Progress | None = None
    """A loaded epoch, with which the next iterator goes on."""
    restored_after: int | None = None
    """The epoch at whose end a loaded state was saved."""
    restored_seed: int | None = None
    """The base seed of the persistent workers that a loaded state was saved with."""
    restored_sampler: Any = None
    """The description of the sampler that a state from between epochs was saved with."""
    forecast: LengthForecast | None = None
    calls: int = 0
    """A count of the calls of `set_epoch`."""

    @property
    def is_restored(self) -> bool:
        return self.restored is not None or self.restored_after is not None

    @property
    def current(self) -> Progress | None:
        return self.restored or self.latest

    def begin(self, progress: Progress) -> None:
        self.latest, self.next_epoch = progress, progress.epoch + 1
        self.restored = self.restored_after = self.restored_seed = self.forecast = None
        self.restored_sampler = None

    def replace(self, progress: Progress, successor: Progress, kept: Cursor) -> None:
        """Put `successor` in the place of `progress`, of which `kept` stays delivered."""
        progress.successor = successor, kept
        if self.latest is progress:
            self.latest = successor
        if self.restored is progress:
            self.restored = successor

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch. A loaded state keeps its place if its own epoch is named."""
        if epoch == self.restored_after:
            epoch += 1
        elif epoch != self.next_epoch:
            self.restored = self.restored_after = None
        self.next_epoch, self.latest, self.calls = epoch, None, self.calls + 1

    def give_up_restored(self) -> None:
        """Go on with the next epoch, and not with the rest of the loaded one."""
        if self.restored is not None and self.restored.batches:
            self.restored, self.next_epoch = None, self.next_epoch + 1

    def unused_epoch(self) -> int | None:
        """Return the number of the epoch that was begun last, if nothing of it was delivered."""
        return self.latest.epoch if self.latest and not self.latest.batches else None
