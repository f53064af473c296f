"""Warning of a private generator from which worker processes draw the same numbers each epoch."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compat.frames import warn_caller
from .._types import GeneratorUse

_EPOCHS = 3
"""The equal starts that it takes to warn of epochs left early, which may have been peeks."""
_MAX_DRAWS, _CHUNK = 1 << 24, 1 << 15
"""How far a generator's stream is searched for a later state, which takes up to 60 ms."""
_MAX_NAMED = 3


class RepeatDetector:
    """Compares the workers' reports from epoch to epoch, and warns at most once."""

    def __init__(self) -> None:
        self._uses: dict[int, dict[tuple[str, int], GeneratorUse]] = {}
        """The generators' uses in the latest epochs, by attribute path and worker."""
        self.finished: int | None = None
        """The latest epoch that has run to its end."""
        self._reseeded: set[str] = set()
        self._has_warned = False

    def record(self, uses: Sequence[GeneratorUse], epoch: int) -> None:
        """Take in the generator uses that a worker, started for this epoch, sent with a batch."""
        if self._has_warned:
            return
        self._uses.setdefault(epoch, {}).update(((use.path, use.worker), use) for use in uses)
        self._uses = dict(list(self._uses.items())[-_EPOCHS:])
        if paths := [use.path for use in uses if self._repeats(use)]:
            self._has_warned, self._uses = True, {}
            warn_caller(_message(paths))

    def _repeats(self, use: GeneratorUse) -> bool:
        alike = {
            epoch: other
            for epoch, uses in self._uses.items()
            if (other := uses.get((use.path, use.worker))) and other.start == use.start
        }
        is_often = len(alike) >= (2 if self.finished in alike else _EPOCHS)
        if not is_often or use.path in self._reseeded:
            return False
        if all(map(_was_only_drawn_from, reversed(alike.values()))):
            return True
        self._reseeded.add(use.path)
        return False


def _was_only_drawn_from(use: GeneratorUse) -> bool:
    """Say whether a generator's later state follows from its first, so it was not reseeded."""
    (seed, start), (later_seed, later) = pickle.loads(use.start), pickle.loads(use.later)
    if seed is not None:
        return bool(seed == later_seed)
    if start["bit_generator"] != later["bit_generator"]:
        return False
    if not hasattr(np.random, start["bit_generator"]):  # another library's
        return False
    stream, wanted = _bit_generator(start), _bit_generator(later).random_raw(3)
    numbers = stream.random_raw(2)
    for _ in range(_MAX_DRAWS // _CHUNK):
        numbers = np.append(numbers[-2:], stream.random_raw(_CHUNK))
        places = np.flatnonzero(numbers[:-2] == wanted[0])
        if any((numbers[place : place + 3] == wanted).all() for place in places):
            return True
    return False


def _bit_generator(state: dict[str, Any]) -> Any:
    generator = getattr(np.random, state["bit_generator"])(0)
    generator.state = state
    return generator


def _message(paths: Sequence[str]) -> str:
    named, rest = ", ".join(paths[:_MAX_NAMED]), len(paths) - _MAX_NAMED
    named += f" and {rest} more" * (rest > 0)
    target = f"generators {named} give" if len(paths) > 1 else f"generator {named} gives"
    return (
        f"The random {target} the same numbers in every epoch, because each epoch's worker "
        "processes start from the same state. Draw from the global generators (random, np.random "
        "or torch), or seed yours in worker_init_fn from get_worker_info().seed. seed= reaches "
        "only the global generators and those of the dataset's Albumentations or MONAI pipelines."
    )
