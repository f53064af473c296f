"""Giving a loader another sampler, whose pass its running epochs go on with."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler

from .._compat.frames import warn_caller
from .._edits.weights import Weights
from .._engine.base import EarlierPasses, Progress
from .._plan.rebuilding.resizing import CannotResize, check_groups, check_shown_size
from .._plan.sampler_state import shards_of
from .._plan.samplers import as_planned
from .._types import Cursor
from .config import LoaderConfig
from .options import checked
from .ranks import warn_if_uneven
from .seeds import pass_seed, seed_epoch
from .session import Session


def attributes_for(
    config: LoaderConfig, sampler: Any, batch_sampler: Any, size: Any, *, drop_last: bool
) -> dict[str, Any]:
    """Return the attributes that torch's constructor sets for these arguments, or raise."""
    if config.is_iterable:
        raise ValueError(
            "set_sampler needs a dataset that can be indexed. An iterable dataset decides its "
            "own order."
        )
    if (sampler is None) == (batch_sampler is None):
        raise ValueError("set_sampler takes either a sampler or a batch_sampler: pass one of them.")
    given = sampler if batch_sampler is None else batch_sampler
    is_iterable = hasattr(type(given), "__iter__") or hasattr(type(given), "__getitem__")
    if not is_iterable or isinstance(given, str | bytes):
        raise ValueError(f"set_sampler takes an iterable of the dataset's keys, but got {given!r}.")
    if not config.is_batched:
        if batch_sampler is not None or size is not None:
            raise ValueError(
                "This loader was made with batch_size=None, so it collates nothing and takes only "
                "a sampler. For batches, make another with clone(loader, batch_size=...)."
            )
        return {"sampler": sampler}
    if batch_sampler is not None:
        if size is not None:
            raise ValueError(
                f"A batch_sampler decides its batches' sizes, so leave batch_size={size!r} out."
            )
        sampler, drop_last = SequentialSampler(config.dataset), False
    else:
        size = _size_for(config, sampler, size)
        batch_sampler = BatchSampler(sampler, size, drop_last)
    sizes = {"batch_size": size, "drop_last": drop_last}
    return {"sampler": sampler, "batch_sampler": batch_sampler, **sizes}


def _size_for(config: LoaderConfig, sampler: Any, size: Any) -> Any:
    """Return the given batch size, or else the loader's, unless the sampler cannot serve it."""
    plain = config.plain_batch_sampler
    try:
        if size is None:
            if plain is None:
                raise ValueError(
                    f"The loader's batches have come from a {type(config.index_sampler).__name__}, "
                    "so it has no batch size to keep. Pass batch_size= with the sampler."
                )
            check_shown_size(sampler, size := plain.batch_size)
        BatchSampler([], size, False)  # rejects what torch rejects, in torch's words
        if as_planned(sampler) is None:
            check_groups(sampler, config.dataset, size)
    except CannotResize as error:
        remedy = error.remedy or "Pass batch_size= with the sampler."
        raise ValueError(f"set_sampler cannot use batch_size={size}: {error}. {remedy}") from None
    return size


def switch(session: Session, config: LoaderConfig, attributes: Mapping[str, Any]) -> None:
    """Publish a config with another sampler, or raise. The caller holds the session's lock."""
    _check(session, config, attributes)
    old, weights, epochs = session.config, session.weights, session.epochs
    running = [iterator.epoch for iterator in session.running()]
    unfinished = [*(epoch.progress for epoch in running), *filter(None, [epochs.restored])]
    for epoch in running:  # so that no batch is cut from the old order by the new settings
        epoch.is_moving = True
    try:
        if config.key_sampler is not old.key_sampler:
            session.weights = Weights()
        session.configure(config)
        successors = {progress: _next_pass(session, progress) for progress in unfinished}
        newest = successors[running[-1].progress] if running else None
        if newest is not None and newest.plan is not None and newest.position:
            newest.plan.order.keys(0, 1)  # so that a state saved now holds the order to come
    except BaseException:
        session.weights = weights
        session.configure(old)
        raise

    session.settings.batch_sampler = config.plain_batch_sampler
    if (latest := epochs.latest) is not None and latest not in successors:
        latest.end = latest.end or latest.cursor  # it was left, and cannot be resumed any more
    for epoch in running:
        epoch.move_to(successors[epoch.progress])
    for progress, successor in successors.items():
        epochs.replace(progress, successor, progress.cursor)
    if session.weights is not weights:
        waiting = session.rank_sync.waiting
        waiting[:] = [
            edit for edit in waiting if pickle.loads(edit)[0] not in ("reweight", "remix")
        ]
    epochs.forecast = epochs.restored_sampler = session.stated = None


def _check(session: Session, config: LoaderConfig, attributes: Mapping[str, Any]) -> None:
    name = "batch_sampler" if config.is_batched else "sampler"
    if config.index_sampler is not attributes.get(name):
        raise ValueError(
            f"This loader's class computes its own {name}, so set_sampler would have no effect. "
            "Make a loader with the new sampler."
        )
    checked(config, "pad_last", config.options.pad_last)
    session.check(config)
    shards = shards_of(session.config.key_sampler)
    if shards > 1 and shards_of(config.key_sampler) == 1 and not config.options.distributed:
        warn_caller(
            f"The old sampler took one rank's share of {shards}, and the new one does not seem "
            "to, so all ranks would get the same samples. Give it a share of its own, or make "
            "the loader with distributed=True."
        )
    warn_if_uneven(config)


def _next_pass(session: Session, progress: Progress) -> Progress:
    """Return the rest of an epoch as a pass over the session's sampler, with seeds of its own."""
    cursor = progress.cursor
    passes = EarlierPasses(progress.passes.positions + cursor.delivered, progress.batches)
    successor = session.new_progress(
        progress.epoch, progress.seed, progress.shared_seed, None, passes
    )
    successor.cursor = Cursor(errors=cursor.errors, left_out=cursor.left_out)
    successor.numbers, successor.pipe_seed = progress.numbers, progress.pipe_seed
    if successor.plan is not None and progress.plan is not None:
        successor.plan.dataset_epochs = progress.plan.dataset_epochs
    successor.base_seed = pass_seed(progress.base_seed or 0, cursor.delivered)
    seed_epoch(session.config, successor, None)
    return successor
