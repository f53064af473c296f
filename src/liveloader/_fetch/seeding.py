"""The seeding that gives the user's code a random stream for each sample, under `seed=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._tree.search import reseeders_in
from .._types import RowMonitor, T, unmonitored
from .._util.rng import call_preserving_rng, mix, on_main_thread, seed_globals

SAMPLE, BATCH, STREAM = range(3)
"""The purposes of random streams, which keep those of one position apart."""


class Seeding:
    def __init__(self, dataset: Any, monitor: RowMonitor) -> None:
        self._dataset, self._shares_process = dataset, monitor is unmonitored
        self._reseeders: list[Callable[[int], Any]] | None = None

    def run(self, function: Callable[[], T]) -> T:
        """Call a function that seeds the global generators, without disturbing training's draws."""
        if not self._shares_process:
            return function()
        if not on_main_thread():
            raise RuntimeError(
                "With seed=, your dataset's code can run without workers only on the main thread: "
                "seeding the global generators here would disturb training. Pass num_workers > 0."
            )
        return call_preserving_rng(function)

    def seed(self, *numbers: int) -> None:
        seed = mix(*numbers)
        seed_globals(seed)
        if self._reseeders is None:
            self._reseeders = reseeders_in(self._dataset)
        for number, reseed in enumerate(self._reseeders):
            reseed(mix(seed, number) >> 31)
