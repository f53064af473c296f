"""Finding a loader's `BudgetSampler`, and giving it another budget."""

from __future__ import annotations

from typing import Any

from .._plan.sampler_state import nested_samplers
from .._plan.samplers import as_planned
from .._plan.settings import LiveSettings
from .._samplers.budget.live import LiveBudget
from .._samplers.budget.sampler import BudgetSampler
from .config import LoaderConfig


def live_budget(config: LoaderConfig, earlier: LiveBudget | None) -> LiveBudget | None:
    """Return the loader's budget, unless its batches are formed in another way."""
    sampler = as_planned(config.index_sampler) if config.is_batched else None
    if not isinstance(sampler, BudgetSampler):
        return None
    budget = LiveBudget(
        sampler, config.dataset, config.collate_fn, config.options.pad_last, earlier
    )
    budget.check_padding()
    return budget


def with_budget(config: LoaderConfig, settings: LiveSettings, budget: Any) -> Any:
    """Return the loader's batch sampler with another budget, or raise `ValueError`."""
    if settings.budget is not None and config.index_sampler is config.batch_sampler:
        return settings.budget.with_budget(budget, settings.edits)
    refusal = f"budget cannot be set to {budget!r}"
    if any(isinstance(each, BudgetSampler) for each in nested_samplers(config.index_sampler)):
        raise ValueError(
            f"{refusal}: the loader only iterates over a {type(config.index_sampler).__name__}. "
            "Assign the BudgetSampler's own budget, which shows in the next epoch, or pass a plain "
            "one as batch_sampler=."
        )
    raise ValueError(f"{refusal}: it needs batch_sampler=BudgetSampler(...). Assign batch_size.")
