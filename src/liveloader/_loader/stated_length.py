"""Holding an epoch to the length that was given for it, or warning if it ends short."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._engine.base import Progress
from .._plan.settings import LiveSettings
from .._util.rng import on_main_thread


class StatedLength(NamedTuple):
    """What `len(loader)` has said of an epoch, and under which batch size and exclusions."""

    batches: int
    batch_size: int
    excluded: int

    @classmethod
    def of(cls, batches: int, settings: LiveSettings) -> StatedLength:
        return cls(batches, settings.batch_size, len(settings.edits.excluded()))

    def holds_under(self, settings: LiveSettings) -> bool:
        return self == self.of(self.batches, settings)


def warn_if_short(progress: Progress, stated: StatedLength | None) -> bool:
    """Warn, and return True, if an epoch has ended with fewer batches than `len` promised."""
    plan, delivered, left_out = progress.plan, progress.batches, progress.cursor.left_out
    promised = delivered + (left_out if plan is not None and plan.order.is_predictable else 0)
    is_estimate = plan is None or not plan.batcher.is_count_exact
    if is_estimate and stated is not None and stated.holds_under(progress.settings):
        promised = max(promised, stated.batches)
    if delivered == promised:
        return False
    if left_out:
        why = 'Batches of only bad samples were left out, as on_error="substitute" avoids.'
    elif plan is None:
        why = (
            "Each worker batches its own share of an iterable dataset, and drop_last drops from "
            "each; or the dataset's __len__ counts samples that this rank does not get."
        )
    elif progress.settings.edits.excludes_any():
        why = "How many of this sampler's indices are excluded cannot be known beforehand."
    else:
        why = "The sampler gave fewer indices than its __len__ says."
    warnings.warn(
        f"Epoch {progress.epoch} ended after {delivered} batches, but len(loader) was {promised}. "
        f"{why} A schedule that counts on the length will not end.",
        stacklevel=5,
    )
    return True


class LengthForecast(NamedTuple):
    """The state of torch's global generator from which `len(loader)` drew the next epoch's order.

    That epoch draws from the same state, so that the length is true, unless torch is seeded anew.
    """

    initial_seed: int
    state: torch.Tensor

    @property
    def is_current(self) -> bool:
        return self.initial_seed == torch.initial_seed() and on_main_thread()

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
