"""Putting batches back, which sets an epoch's cursor to where it was before them."""

from __future__ import annotations

from .._engine.base import Progress
from .._types import Cursor
from .batch_info import BatchInfo
from .iterator import Epoch
from .session import Session

_NOT_RUNNING = "Call it inside the loop, before the epoch's iterator has ended or is dropped."


def put_back(session: Session, info: BatchInfo | None) -> None:
    """Have the latest batch come again, or that of `info` and all later ones."""
    with session.lock:
        epochs = [each.epoch for each in session.running() if not each.epoch.engine.workers.closed]
        epoch, cursor = _latest(epochs) if info is None else _named(info, session, epochs)
        progress = epoch.progress
        if progress.is_sampler_rebuilt:
            raise ValueError(
                f"put_back cannot deliver a batch that the {type(progress.sampler).__name__} had "
                "arranged for the old batch size. Go on with the next epoch, or begin another "
                "pass with set_sampler."
            )
        if progress.plan is not None and not progress.plan.order.retains(cursor.position):
            raise ValueError(
                f"put_back cannot go back {progress.cursor.position - cursor.position:,} samples, "
                "since the sampler's keys are no longer kept. Pass a more recent info."
            )
        successor = progress.rewound(cursor)
        epoch.move_to(successor)
        epoch.put_back += progress.cursor.batches - cursor.batches
        session.epochs.replace(progress, successor, cursor)


def _latest(epochs: list[Epoch]) -> tuple[Epoch, Cursor]:
    if not epochs:
        raise ValueError(f"put_back needs a running epoch, and there is none. {_NOT_RUNNING}")
    epoch = max(epochs, key=lambda each: each.last_used)
    if not epoch.progress.earlier:
        raise ValueError(
            "put_back has no batch to put back: none was delivered since the last iter(), "
            "put_back() or set_sampler(). To go further back, pass that batch's info."
        )
    return epoch, epoch.progress.earlier[0]


def _named(info: BatchInfo, session: Session, epochs: list[Epoch]) -> tuple[Epoch, Cursor]:
    progress, before, _ = place_of(info, session, "put_back")
    epoch = next((each for each in epochs if each.progress is progress), None)
    if epoch is None:
        raise ValueError(
            f"put_back got the info of epoch {progress.epoch}, which is not running. {_NOT_RUNNING}"
        )
    if before is None:
        raise _of_old_sampler("put_back", info)
    is_latest = progress.earlier and progress.earlier[0].batches == before.batches
    if progress.plan is None and not is_latest:
        raise ValueError(
            "With an iterable dataset, put_back can put back only the latest batch, since the "
            f"samples of earlier ones are not kept. It got {info!r}."
        )
    return epoch, before


def place_of(info: BatchInfo, session: Session, use: str) -> tuple[Progress, Cursor | None, Cursor]:
    """Return the progress that a delivered batch is now part of, and the cursors around it.

    The last batch before `set_sampler` stands at the start of the new pass, with none before it.
    """
    place = getattr(info, "_place", None)
    if (
        not isinstance(info, BatchInfo)
        or place is None
        or place[0].settings is not session.settings
    ):
        raise ValueError(
            f"{use} takes the info that this loader yielded with a batch, but got "
            f"{repr(info) if isinstance(info, BatchInfo) else f'a {type(info).__name__}'}. "
            "Make the loader with with_info=True."
        )
    progress, before, after = place
    while progress.successor is not None:
        successor, kept = progress.successor
        if after.batches > kept.batches:
            raise ValueError(
                f"{use} got the info of a batch that was put back already: {info!r}. Pass one "
                "that was delivered before that batch, or since."
            )
        if successor.plan is not progress.plan:
            if after.batches < kept.batches:
                raise _of_old_sampler(use, info)
            before, after = None, Cursor(errors=kept.errors)
        progress = successor
    return progress, before, after


def _of_old_sampler(use: str, info: BatchInfo) -> ValueError:
    return ValueError(
        f"{use} got the info of a batch whose sampler has been replaced: {info!r}. Pass one that "
        "was delivered since set_sampler, or make this call before that one."
    )
