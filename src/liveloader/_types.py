"""What the packages hand to each other. This module imports none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Integers: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = Integers | Sequence[Any]
"""What a dataset is indexed with. A foreign sampler's keys need not be integers."""
OnError: TypeAlias = Literal["raise", "skip", "substitute"]


class Task(NamedTuple):
    """A cut of the epoch: the positions `start:stop`, less the holes among them."""

    start: int
    stop: int
    positions: range | Integers
    keys: Keys
    seed: int
    pad_to: int = 0
    spares: Keys = ()
    """Other keys of the epoch, to stand in for a bad sample."""


class StreamTask(NamedTuple):
    """The next `size` samples of one worker's copy of an iterable dataset."""

    epoch: int
    number: int
    """Counts this worker's batches. A number asked for again is cut anew, as are all later ones."""
    delivered: int
    size: int
    pad_to: int = 0
    pipe_seed: int | None = None


class BadSample(NamedTuple):
    """A sample that raised, and what it raised."""

    key: Any
    error: str


class Made(NamedTuple):
    """The result of a task."""

    batch: Any
    size: int
    """The real rows. With none, there is no batch."""
    keys: Keys | None = None
    """The keys of those rows, if they are not the task's."""
    bad_samples: Sequence[BadSample] = ()


Maker: TypeAlias = Callable[[Any], Made]


class Watch(Protocol):
    """Lets a worker's parent see which sample is being read, and call the task off."""

    def __call__(self, items: Iterable[T], /) -> Iterator[T]: ...


class Cursor(NamedTuple):
    """What an iterator has delivered."""

    position: int = 0
    batches: int = 0
    ahead: tuple[tuple[int, int], ...] = ()
    """Spans beyond `position` that were delivered out of turn."""

    def after(self, task: Task, batches: int = 1) -> Cursor:
        if not self.ahead and task.start <= self.position:
            return Cursor(task.stop, self.batches + batches)
        spans = [(0, self.position)]
        for start, stop in sorted([*self.ahead, (task.start, task.stop)]):
            if start <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
            else:
                spans.append((start, stop))
        return Cursor(spans[0][1], self.batches + batches, tuple(spans[1:]))


@dataclass(slots=True)
class Settings:
    """What can change under a running iterator. A loader and its iterators share one."""

    batch_sampler: BatchSampler | None
    """None where the size of a batch is not ours to choose."""

    @property
    def batch_size(self) -> int:
        # Read through the sampler, since code written for torch assigns its size directly.
        return 1 if self.batch_sampler is None else self.batch_sampler.batch_size

    @property
    def drop_last(self) -> bool:
        return self.batch_sampler is not None and self.batch_sampler.drop_last


def listed(keys: Keys) -> Sequence[Any]:
    """Keys as the Python objects that a dataset expects."""
    return keys.tolist() if isinstance(keys, np.ndarray) else keys
