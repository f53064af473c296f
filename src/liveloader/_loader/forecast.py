"""Telling the length of an epoch that has not begun, where that depends on its random order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._engine.base import Progress
from .._util.rng import on_main_thread


class LengthForecast(NamedTuple):
    """The state of torch's global generator from which `len(loader)` drew the next epoch's order.

    That epoch draws from the same state, so that the length is true, unless torch is seeded anew.
    """

    initial_seed: int
    state: torch.Tensor

    @classmethod
    def now(cls) -> LengthForecast:
        return cls(torch.initial_seed(), torch.get_rng_state())

    @property
    def is_current(self) -> bool:
        return self.initial_seed == torch.initial_seed() and on_main_thread()

    def holds_for(self, progress: Progress) -> bool:
        is_undrawn = progress.base_seed is None and progress.plan is not None
        return is_undrawn and self.is_current

    def draw(self, count: Callable[[], int]) -> int:
        """Draw the epoch for good. If nothing was drawn meanwhile, this is what torch would do."""
        if torch.equal(self.state, torch.get_rng_state()):
            return count()
        return self.preview(count, ())

    def preview(self, count: Callable[[], int], generators: Sequence[object]) -> int:
        """Draw the epoch, and put the global generator and these others back as they were."""
        kept = [g for g in (torch.default_generator, *generators) if isinstance(g, torch.Generator)]
        states = [generator.get_state() for generator in kept]
        try:
            torch.set_rng_state(self.state)
            return count()
        finally:
            for generator, state in zip(kept, states, strict=True):
                generator.set_state(state)
