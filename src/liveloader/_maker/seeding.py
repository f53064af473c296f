"""Under `seed=`: giving the user's code a random stream of its own for each sample."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from .._adapters import reseeders_in
from .._randomness import globals_kept, mix, on_main_thread, seed_globals

SAMPLE, BATCH, STREAM = range(3)
"""What a stream is for, so that those of one position differ."""


class Seeding:
    def __init__(self, dataset: Any, *, shares_process: bool) -> None:
        self._dataset, self._shares_process = dataset, shares_process
        self._reseeders: list[Callable[[int], Any]] | None = None

    def scope(self, seeded: bool) -> contextlib.AbstractContextManager[Any]:
        """Surrounds all seeding for one batch."""
        if not (seeded and self._shares_process):
            return contextlib.nullcontext()
        if not on_main_thread():
            raise RuntimeError(
                "With seed=, your dataset's code can run without workers only on the main thread: "
                "seeding the global generators here would disturb training. Pass num_workers > 0."
            )
        return globals_kept()

    def seed(self, *numbers: int) -> None:
        seed = mix(*numbers)
        seed_globals(seed)
        if self._reseeders is None:
            self._reseeders = reseeders_in(self._dataset)
        for number, reseed in enumerate(self._reseeders):
            reseed(mix(seed, number) >> 31)
