"""The seeding that gives the user's code a random stream for each sample, under `seed=`."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from .._tree.private_generators import private_generators
from .._tree.search import reseeders_in
from .._types import RowMonitor, T, unmonitored
from .._util.patching import Patches, Replacement
from .._util.rng import (
    call_preserving_rng,
    global_states,
    mix,
    numpy_draws,
    on_main_thread,
    seed_globals,
    seed_torch,
    set_global_states,
)

SAMPLE, BATCH, STREAM = range(3)
"""The purposes of random streams, which keep those of one position apart."""
Seed: TypeAlias = Callable[[int], None]
"""A function that seeds the generators which the user's code draws from."""
_WATCHED_SAMPLES = 32
_SLOW_SAMPLE = 1e-3
"""The seconds from which seeding is too small a part of a sample to be worth sparing."""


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
        self.apply(mix(*numbers))

    def apply(self, seed: int) -> None:
        seed_globals(seed)
        if self._reseeders is None:
            self._reseeders = reseeders_in(self._dataset)
        for number, reseed in enumerate(self._reseeders):
            reseed(mix(seed, number) >> 31)


class SparingSeeding(Seeding):
    """Seeding that leaves out Python's and NumPy's generators while the dataset does not use them.

    They take longer to seed than a simple sample does to read. Once the first samples have not used
    them, a batch is read with torch's generator alone. If that batch does use them, it is read
    again with all three, and so is every later batch at once. So no result ever differs.
    """

    def __init__(self, dataset: Any, monitor: RowMonitor) -> None:
        super().__init__(dataset, monitor)
        self._to_watch, self._may_spare = _WATCHED_SAMPLES, True
        self._seeded: object = None
        """The generators' state after the latest seeding of a watched sample."""

    def fetch(self, function: Callable[[Seed], T]) -> T:
        """Return `function(seed)`, which makes a batch and calls `seed` before each part of it."""
        if self._may_spare and self._to_watch > 0:
            return self.run(lambda: self._watched(function))
        if self._may_spare and (on_main_thread() or not self._shares_process):
            states = global_states()
            has_gaussian = bool(states[1]["has_gauss"])
            unused = _state_reads.uses(has_gaussian, states[0])
            try:
                result = _state_reads.during(function, seed_torch)
                if _state_reads.uses(has_gaussian) == unused:
                    torch.set_rng_state(states[2])
                    return result
                set_global_states(states)
            except BaseException as error:
                is_final = _state_reads.uses(has_gaussian) == unused or not isinstance(
                    error, Exception
                )
                set_global_states(states)
                if is_final:
                    raise
            self._may_spare = False
        return self.run(lambda: function(self.apply))

    def _watched(self, function: Callable[[Seed], T]) -> T:
        seeds: list[int] = []

        def seed(value: int) -> None:
            self._check()
            self.apply(value)
            seeds.append(value)
            self._seeded = _state_reads.uses() if self._may_spare else None

        self._seeded, started = None, time.thread_time()
        result = _state_reads.during(function, seed)
        self._check()
        self._to_watch -= len(seeds)
        if self._may_spare and self._to_watch <= 0:
            is_slow = time.thread_time() - started > _SLOW_SAMPLE * len(seeds)
            # A second reading would take other numbers from a generator that the dataset holds.
            self._may_spare = not (
                is_slow or self._reseeders or private_generators({"dataset": self._dataset})
            )
        return result

    def _check(self) -> None:
        if self._seeded is not None and self._seeded != _state_reads.uses():
            self._may_spare = False


class _StateReads:
    """A count of the calls that read a generator's state, by which code could hide its draws."""

    def __init__(self) -> None:
        self.count = 0
        owners = {"getstate": random, "get_state": np.random}
        self._patches = Patches(self._counting(owner, name) for name, owner in owners.items())

    def _counting(self, owner: Any, name: str) -> Replacement:
        def read(*args: Any, **kwargs: Any) -> Any:
            self.count += 1
            return original(*args, **kwargs)

        original = getattr(owner, name)
        return Replacement.of(owner, name, read)

    def during(self, function: Callable[[Any], T], argument: Any) -> T:
        try:
            if not self._patches.apply(self):
                self.count += 1
            return function(argument)
        finally:
            self._patches.release(self)

    def uses(self, has_gaussian: bool = False, python: object = None) -> object:
        """Return a value that stays equal until something draws, seeds or reads a state.

        If NumPy `has_gaussian`, that spare number can be taken without a draw.
        """
        count = self.count
        draws = python or random.getstate(), numpy_draws(has_gaussian)
        self.count = count
        return draws, count


_state_reads = _StateReads()
