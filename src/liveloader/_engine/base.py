"""The interface of an engine, and the progress of the epoch that it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from .._files.numbering import Numbering
from .._plan.plan import Plan
from .._plan.settings import LiveSettings, TaskOptions
from .._types import Cursor, Keys, Task
from .._workers.base import Job, WorkerPool

Delivery: TypeAlias = tuple[Job[Any], Cursor, Keys, int, bool, int]
"""A finished job, the cursor after it, its keys, and its `pad_to`, `is_filler` and `step_size`."""


class EpochNumbers(NamedTuple):
    """The epoch numbers that `set_epoch` has given to a loader's samplers and datasets."""

    by_loader: int | None
    """The number that the loader's `set_epoch` last passed on."""
    of_datasets: list[int | None]
    """The integer `epoch` attribute, if any, of each dataset that has a `set_epoch`."""


class EarlierPasses(NamedTuple):
    """What an epoch has delivered from the samplers that `set_sampler` has since replaced."""

    positions: int = 0
    batches: int = 0


@dataclass(slots=True, eq=False)
class Progress:
    """An epoch and how far it has come. It holds no workers, so it may outlive its iterator.

    Only delivery moves its cursor. To go on from elsewhere an epoch takes a new `Progress`, which
    a `next()` that is under way on another thread cannot overwrite.
    """

    epoch: int
    seed: int | None
    """The loader's seed when the epoch began."""
    settings: LiveSettings
    plan: Plan | None
    """The plan of the epoch's tasks, or None for an iterable dataset."""
    num_workers: int
    numbers: EpochNumbers
    """The epoch numbers that the samplers and datasets had when the epoch began."""
    shared_seed: int | None = None
    """The seed that the ranks had agreed on when the epoch began, in place of `seed`."""
    sampler: Any = None
    passes: EarlierPasses = EarlierPasses()  # noqa: RUF009 (it is immutable)
    cursor: Cursor = Cursor()  # noqa: RUF009
    """What was delivered of this sampler's pass."""
    base_seed: int | None = None
    pipe_seed: int | None = None
    end: Cursor | None = None
    """The cursor at which the iterator stopped for good."""
    earlier: tuple[Cursor, ...] = ()
    """The cursors before the last batch, and before the one before it, as far as there are any."""
    successor: tuple[Progress, Cursor] | None = None
    """The progress that has taken this one's place, and what stays delivered of this one."""
    is_sampler_rebuilt: bool = False
    """Whether the loader has made its sampler anew, for another size, since the last batch."""
    files: Numbering | None = None
    """The rows of files that the indices meant when the pass began."""
    is_outdated: bool = False
    """Whether those files have since changed in a way that the pass cannot go on with."""

    @property
    def batches(self) -> int:
        """Return the number of batches that the epoch has delivered."""
        return self.passes.batches + self.cursor.batches

    @property
    def position(self) -> int:
        """Return how far into the epoch the cursor is, counting from its first sampler's pass."""
        return self.passes.positions + self.cursor.position

    def length(self) -> int:
        """Return the batches delivered and to come, in an epoch that has a plan."""
        assert self.plan is not None
        return self.passes.batches + self.plan.batches(self.cursor)

    def rewound(self, cursor: Cursor) -> Progress:
        return replace(self, cursor=cursor, earlier=())

    def __post_init__(self) -> None:
        if self.plan is not None:
            self.plan.order.serve(self)

    def is_over(self, cursor: Cursor) -> bool:
        if self.end is not None and cursor.batches == self.end.batches:
            return True
        return cursor.streams == () if self.plan is None else self.plan.is_over(cursor)


class Engine(ABC):
    """The scheduler of one epoch, which submits tasks to the workers and hands over the results.

    The cursor alone says what was delivered, and the iterator moves it as the last act of `next()`.
    An engine that is interrupted anywhere before that goes on from the cursor.
    """

    def __init__(self, progress: Progress, workers: WorkerPool, options: TaskOptions) -> None:
        self.progress, self.workers, self.options = progress, workers, options
        self.deaths: list[str] = []
        """The messages of the workers that died and were replaced without an error."""
        self.planned_end: int | None = None
        """The position at which the epoch will end, once its last task has gone to a worker."""

    def pending_tasks(self) -> list[Task]:
        """Return the tasks of a map-style dataset that the workers have, and are not delivered."""
        return []

    def reconfigure(self, workers: WorkerPool, options: TaskOptions) -> None:
        """Make the batches to come with these workers and options."""
        self.workers, self.options = workers, options

    @abstractmethod
    def move_to(self, progress: Progress) -> None:
        """Go on from the cursor of another progress of the same epoch."""

    @abstractmethod
    def prefetch(self) -> None:
        """Give the workers all the jobs that they may have ahead of time."""

    @abstractmethod
    def next(self) -> Delivery | None:
        """Offer the next result, or None at the end. After an error, the next call goes on."""

    @abstractmethod
    def has_more(self) -> bool:
        """Return whether `next` has anything to give, waiting for the workers if need be."""
