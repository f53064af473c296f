"""Listing a dataset's files again at `refresh()`, and having them join at the next epoch."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Iterator
from typing import Any

from .._compat.frames import warn_caller
from .._edits.store import Edits
from .._files.file_list import FileList
from .._plan.sampler_state import shards_of
from .._util.messages import add_note, name_keys
from .file_change import CannotFollow, FileChange, NewFiles
from .file_samplers import FileSampler
from .ranks import communicates, rank_in
from .session import Session

_WRAPPED = (
    "a Subset, a PackedDataset or a class of your own has chosen among the rows that there are. "
    "Make the dataset anew, and load the loader's state from the end of an epoch"
)


def refresh(session: Session) -> None:
    """Look for other files, and outdate all that was read from the dataset."""
    watch = session.files
    if watch.look(session.config) is not None:
        watch.has_asked = True
        if watch.may_list():
            _list_again(session)
        else:
            watch.is_listing_due = True
    with session.lock:
        session.refresh(rereads=not watch.has_lost_rows)
        if communicates(session.config) or not session.is_between_epochs():
            return
        # The caller may be about to use the indices of the last epoch, or to save its place.
        change, latest = _next_change(session), session.epochs.latest
        is_harmless = change is not None and change.own.renumbering.appends
        if change and is_harmless and (latest is None or latest.is_over(latest.cursor)):
            _join(session, change)


def before_epoch(session: Session) -> None:
    """Have the files that were found join now. In a process group this is a collective."""
    if session.files.look(session.config) is None:
        return
    _list_if_due(session)
    is_group = communicates(session.config) and bool(session.files.changeable)
    if is_group and not _agree(session):
        return
    if (change := _next_change(session)) is not None:
        if is_group and change.own.renumbering.moves:
            session.sync()  # the edits that wait for it have the old indices
        _join(session, change)
    if is_group:
        own = _checksum([each._file_set.listed for each in session.files.changeable])
        session.rank_sync.gather(session.config, {"the dataset's new files (a checksum)": own})


@contextlib.contextmanager
def next_files(session: Session) -> Iterator[None]:
    """Between epochs, show the files of the next one for a moment, so that it can be counted."""
    watch = session.files
    watch.look(session.config, again=False)
    with contextlib.ExitStack() as stack:
        if session.is_between_epochs() and watch.is_changing and watch.look(session.config):
            _list_if_due(session)
            with contextlib.suppress(CannotFollow):
                if (change := _next_change(session)) is not None:
                    stack.enter_context(change.trial())
                    if change.own.renumbering.moves:
                        stack.callback(setattr, session.settings, "edits", session.settings.edits)
                        session.settings.edits = change.own.renumbered_edits(Edits())
        yield


# Listing


def _list_again(session: Session) -> None:
    """Give each `FileDataset` the files of its next epoch, or raise and change nothing."""
    watch, config = session.files, session.config
    assert watch.tree is not None
    watch.is_listing_due, started = False, time.monotonic()
    fixed = FileSampler(config, watch.tree).fixed_reason(config)
    reasons = {id(each): (each, _WRAPPED) for each in watch.tree.datasets(direct=False)}
    changeable = {id(each): (each, fixed) for each in watch.changeable}
    found = [(d, reason, _find(session, d)) for d, reason in {**reasons, **changeable}.values()]
    watch.count_listing(time.monotonic() - started)
    opened = []
    for dataset, reason, files in found:
        if files is not None and reason is None:
            try:
                opened.append((dataset, dataset._open_files(files)))
            except Exception as error:
                add_note(error, "Raised as refresh() opened new files. It has changed nothing.")
                raise
        elif reason is not None and files not in (None, dataset._file_set.files):
            _warn_of_unchanged(session, reason)
    with session.lock:
        for dataset, later in opened:
            dataset._next_file_set = None if later is dataset._file_set else later
    changes = ((d._file_set, later) for d, later in opened if later is not d._file_set)
    watch.has_lost_rows = any(not set(later.files).issuperset(now.files) for now, later in changes)


def _find(session: Session, dataset: Any) -> Any:
    """Return a dataset's files as they are now, or None. Those that it has may still be read."""
    try:
        return dataset._find_files()
    except Exception as error:
        session.files.warn_once(
            type(error).__name__,
            f"refresh() could not list the files of {dataset!r} again, so it keeps those that it "
            f"has. {type(error).__name__}: {error}",
        )
        return None


def _list_if_due(session: Session) -> None:
    if session.files.is_listing_due:
        try:
            _list_again(session)
        except Exception as error:  # the call that asked for it has returned
            warn_caller(f"No new file joins the dataset. {type(error).__name__}: {error}")


def _warn_of_unchanged(session: Session, reason: str) -> None:
    session.files.warn_once(
        reason, f"The dataset's files have changed, but it keeps the old ones, because {reason}."
    )


# Joining


def _next_change(session: Session) -> FileChange | None:
    waiting = [each for each in session.files.changeable if each._next_file_set is not None]
    new = [NewFiles(each, each._next_file_set) for each in waiting]
    return FileChange(session, new) if new else None


def _join(session: Session, change: FileChange) -> None:
    watch, config, own = session.files, session.config, change.own
    try:
        if not communicates(config) and any(communicates(each.config) for each in change.others):
            raise CannotFollow(
                "the ranks of another loader over it agree on the files only at that one's iter()"
            )
        with change.trial():
            change.commit()
    except CannotFollow as reason:
        if watch.has_asked:
            _warn_of_unchanged(session, str(reason))
        return
    watch.has_asked = False
    if not own.is_resized:
        return
    if not own.renumbering.appends:
        watch.warn_once(
            "renumbered",
            "With the dataset's new files, some indices mean other rows from this epoch on. The "
            "loader's edits have followed their rows, but indices that you have kept have not. "
            "Keep what dataset.locate(index) returns instead.",
        )
    elif own.sampler.reach is not None and own.sampler.reach <= own.old.length:
        watch.warn_once(
            "not drawn",
            f"The dataset has grown from {own.old.length:,} to {own.new.length:,} rows, and the "
            f"{own.sampler.name} draws none of the new ones. Pass another to set_sampler().",
        )
    if not communicates(config) and max(rank_in(config).world_size, shards_of(config.sampler)) > 1:
        warn_caller(
            f"This rank now has {own.new.length:,} rows, in files with the checksum "
            f"{_checksum([each._file_set.listed for each in watch.changeable]):08x}. It cannot "
            "tell whether the others have found the same, and if not, their shares overlap. With "
            "distributed=True the ranks agree on the files."
        )


# Ranks


def _next_lists(session: Session) -> list[FileList]:
    return [(each._next_file_set or each._file_set).listed for each in session.files.changeable]


def _checksum(lists: list[FileList]) -> int:
    return zlib.crc32(ascii([(each.names, each.rows) for each in lists]).encode())


def _agree(session: Session) -> bool:
    """Leave each rank the files that all have found. Return whether any has found a change."""
    watch, config = session.files, session.config
    facts = {"the number of FileDatasets": len(watch.changeable)}
    own = _checksum(_next_lists(session)) if watch.is_changing else None
    if len(checksums := set(session.rank_sync.gather(config, facts, own))) == 1:
        return checksums != {None}
    watch.has_asked = watch.is_listing_due = True  # they may have looked at different times
    _list_if_due(session)
    lists = _next_lists(session)
    counts = [list(zip(each.names, each.rows, strict=True)) for each in lists]
    everyones = session.rank_sync.gather(config, facts, counts)
    for dataset, listed, *by_rank in zip(watch.changeable, lists, *everyones, strict=True):
        common = set(by_rank[0]).intersection(*by_rank[1:])
        if left_out := sorted({name for name, _ in set().union(*by_rank) - common}):
            if not common:
                raise RuntimeError(f"The ranks have no file in common, of {name_keys(left_out)}.")
            watch.is_listing_due = True
            warn_caller(
                f"Not all ranks have found {name_keys(left_out)} with the same rows, so this epoch "
                "goes without them. The next one looks again."
            )
        paths = dict(zip(listed.names, listed.paths, strict=True))
        later = dataset._arranged(
            [paths[name] for name, rows in by_rank[0] if (name, rows) in common]
        )
        dataset._next_file_set = None if later is dataset._file_set else later
    return True
