"""The search for a sample that kills workers, from what they were reading when they died."""

from __future__ import annotations

from collections import Counter

from .._plan.settings import TaskOptions
from .._types import FIRST_NEGATIVE, Task, listed
from .._util.messages import name_keys
from .._workers.base import Death

_MAX_IDLE_DEATHS = 3
"""The number of deaths in a row outside any task, after which a new worker is not tried."""


class Crashes:
    """The workers' deaths in one epoch. A sample or a batch that causes two is not tried again."""

    def __init__(self) -> None:
        self._latest: Death | None = None
        self._at_samples: Counter[int | str] = Counter()
        """The deaths at each sample, by a negative's row or by a key's repr, which is hashable."""
        self._fatal: dict[int | str, str] = {}
        self._at_batches: dict[tuple[int, int], list[str]] = {}
        """The messages of the deaths outside any one sample, as in `collate_fn`."""
        self._idle = (0, 0)
        """The batches delivered before the latest death outside any task, and such deaths since."""

    def __bool__(self) -> bool:
        return self._latest is not None

    def record(self, death: Death, delivered: int, options: TaskOptions) -> bool:
        """Take in a death, and say whether the caller should now get an error for it."""
        if death is self._latest:
            return False
        self._latest, task, row = death, death.task, death.row
        tolerates = options.on_error != "raise"
        if task is None:
            self._idle = delivered, self._idle[1] + 1 if self._idle[0] == delivered else 1
            return not tolerates or self._idle[1] >= _MAX_IDLE_DEATHS
        if row is None:
            messages = self._at_batches.setdefault((task.start, task.stop), [])
            messages.append(death.message)
            return not tolerates and len(messages) == 1
        sample = row if row >= FIRST_NEGATIVE else repr(task.key_at(row))
        self._at_samples[sample] += 1
        if self._at_samples[sample] == 1:
            return not tolerates
        self._fatal[sample] = death.cause
        # Its error comes in its batch's turn, as any bad sample's does, unless there is no end.
        return tolerates and len(self._fatal) > options.max_errors + 1

    def forget_batches(self) -> None:
        """Drop what is known by position, which means other samples under another sampler."""
        self._at_batches = {}

    def error_of(self, task: Task) -> RuntimeError | None:
        """Return the error of a batch that kills workers although each sample can be read."""
        messages = self._at_batches.get((task.start, task.stop), ())
        if len(messages) < 2:
            return None
        return RuntimeError(
            f"{messages[-1]}\nThe batch of the samples {name_keys(task.keys)} has killed two "
            "workers, and is left out. No one sample is at fault: look at collate_fn, or lower "
            "batch_size."
        )

    def marked(self, task: Task) -> Task:
        """Return `task` with the rows that must not be read, and whether to read rows singly."""
        keys = map(repr, [*listed(task.keys), *listed(task.spares)]) if self._fatal else ()
        fatal = {row: self._fatal[key] for row, key in enumerate(keys) if key in self._fatal}
        if task.negatives is not None:
            rows = (task.negatives.indices.reshape(-1) + FIRST_NEGATIVE).tolist()
            fatal |= {row: self._fatal[row] for row in rows if row in self._fatal}
        is_isolated = (task.start, task.stop) in self._at_batches or any(
            not len(task.keys) <= row < FIRST_NEGATIVE for row in fatal
        )
        return task._replace(fatal=fatal or None, is_isolated=is_isolated)
