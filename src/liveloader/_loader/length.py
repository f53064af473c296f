"""The answer to `len(loader)`: the batches of the running epoch, or else of the next."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.utils.data import RandomSampler

from .._edits.weights import is_weighted
from .._plan.samplers import as_planned
from .._util.rng import on_main_thread
from .ranks import communicates
from .session import Session
from .stated_length import LengthForecast, StatedLength


def length(session: Session, as_torch: Callable[[], int]) -> int:
    """Return the batches of the newest running epoch, or else of the next."""
    running = [each.epoch for each in session.running() if not each.epoch.overtaken]
    progress = running[-1].progress if running else session.epochs.restored
    if progress is None:
        batches = _next_length(session)
    else:
        batches = None if progress.plan is None else progress.length()
    batches = as_torch() if batches is None else batches
    if running:
        return running[-1].note_length(batches)
    session.stated = StatedLength.of(batches, session.settings)
    return batches


def _next_length(session: Session) -> int | None:
    """Return the batches of an epoch that has not begun, or None if torch's count is right."""
    config, epochs = session.config, session.epochs
    sampler, seeds = config.key_sampler, (config.options.seed, session.rank_sync.seed)
    shortened = session.settings.edits.excludes_any() or session.weights.tree is not None
    if not (shortened or config.options.distributed or as_planned(sampler) is not None):
        return None
    progress = session.new_progress(epochs.next_epoch, *seeds)
    if (plan := progress.plan) is None:
        return None
    if plan.batcher.count_needs_keys and seeds != (None, None):
        return session.draw_and_count(progress)
    if not (plan.batcher.count_needs_keys and on_main_thread()) or communicates(config):
        return plan.batcher.count(progress.cursor, None)
    forecast = epochs.forecast
    if forecast is None or not forecast.is_current:
        forecast = LengthForecast(torch.initial_seed(), torch.get_rng_state())
    if isinstance(sampler, RandomSampler) or is_weighted(sampler):  # the others repeat no index
        epochs.forecast = forecast
    generators = [config.generator, getattr(sampler, "generator", None)]
    return forecast.preview(functools.partial(session.draw_and_count, progress), generators)
