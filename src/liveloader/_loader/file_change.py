"""Giving `FileDataset`s other files, together with all that goes by their indices.

Every loader of this process that reads one of them follows, or else nothing changes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._edits.store import Edits, renumbered
from .._engine.base import Progress
from .._files.file_sets import FileSet
from .._files.numbering import Numbering, Renumbering, file_datasets_in
from .._types import NO_INDICES
from .._util.messages import name_keys
from .file_samplers import FileSampler
from .session import Session


class CannotFollow(Exception):
    """The reason why the files have to stay as they are."""


class NewFiles(NamedTuple):
    dataset: Any
    now: FileSet
    later: FileSet | None = None
    """The files of the epoch after, if they are others again."""


class Follower:
    """One loader's share of a change."""

    def __init__(self, session: Session, new: Sequence[NewFiles]) -> None:
        self.session, self.config = session, session.config
        old, tree = session.files.numbering, session.files.tree
        assert old is not None and tree is not None
        self.old, self.tree, self.sampler = old, tree, FileSampler(self.config, tree)
        self.new = Numbering(tree.parts({id(each.dataset): each.now.listed for each in new}))
        self.renumbering = Renumbering(old, self.new)
        self.is_resized = self.new.shown != old.shown

    def check(self) -> None:
        """Raise `CannotFollow` unless the sampler and the edits can go on with the new rows."""
        sampler, change = self.sampler, self.renumbering
        if self.is_resized and (reason := sampler.fixed_reason(self.config)):
            raise CannotFollow(reason)
        is_prefix = change.appends or change.truncates
        fits = is_prefix and (sampler.reach or 0) <= self.new.length
        if self.is_resized and not (sampler.follows_rows or fits):
            raise CannotFollow(sampler.refusal)
        if change.moves:
            edited = [indices for _, indices, _ in self.config.options.edits.contents()]
            if differing := change.lost(np.concatenate([NO_INDICES, *edited]))[1]:
                raise CannotFollow(
                    f"{name_keys([path for _, path, _ in differing])} now have other row counts, "
                    "so the edits of their rows cannot follow. Revert those edits"
                )

    def disturbs(self, progress: Progress) -> bool:
        """Say whether an epoch that has begun could not go on as it would have."""
        if not self.is_resized:
            return False
        order = None if progress.plan is None else progress.plan.order
        is_fixed = order is not None and order.stored_length is not None and not order.is_live
        is_fixed |= self.sampler.reach is not None
        return not (self.renumbering.appends and is_fixed and not self.config.options.negatives)

    def epochs(self) -> list[Progress]:
        epochs = self.session.epochs
        running = [iterator.epoch.progress for iterator in self.session.running()]
        return [*running, *filter(None, (epochs.latest, epochs.restored))]

    def renumbered_edits(self, into: Edits) -> Edits:
        edits = self.config.options.edits
        with edits.lock:
            into.reset(renumbered(edits.contents(), self.renumbering), self.new.length)
        return into


class FileChange:
    """A change that one loader makes. It is tried first, and then committed or undone."""

    def __init__(self, session: Session, new: Sequence[NewFiles]) -> None:
        self._new_files, self._is_committed = new, False
        self._changed_ids = {id(each.dataset) for each in new}
        self.own = Follower(session, new)
        self._bystanders: list[Session] = []
        self.others: list[Follower] = []
        with Session.lock:
            others = [each for each in Session.alive if each is not session]
        for other in others:
            if self._concerns(other.config.dataset) and other.files.look(other.config):
                self.others.append(Follower(other, new))
            else:
                self._bystanders.append(other)

    def _concerns(self, dataset: Any) -> bool:
        return not self._changed_ids.isdisjoint(map(id, file_datasets_in(dataset)))

    def _check_loaders(self) -> None:
        followers = [self.own, *self.others]
        self.own.check()
        for other in self.others:
            try:
                other.check()
            except CannotFollow as reason:
                raise CannotFollow(f"another loader reads the same dataset, and {reason}") from None
            if any(map(other.disturbs, unfinished_epochs(other.session))):
                raise CannotFollow(
                    "another loader over the same dataset is in the middle of an epoch. Let that "
                    "one finish, or close() it"
                )
            if other.renumbering.moves and other.session.rank_sync.waiting:
                raise CannotFollow("another loader over the same dataset has edits to sync()")
        if not self.own.renumbering.appends:
            self._check_wrappers(followers)
        stores = {id(each.config.options.edits): each for each in followers}
        for session in (*self._bystanders, *(each.session for each in followers)):
            sharer, tree = stores.get(id(session.config.options.edits)), session.files.tree
            is_alike = sharer is not None and tree is not None and tree.has_parts_of(sharer.tree)
            if sharer is not None and sharer.renumbering.moves and not is_alike:
                raise CannotFollow(
                    "a loader over another dataset shares the edits, whose indices would change. "
                    "Give both loaders the same FileDataset"
                )

    def _check_wrappers(self, followers: list[Follower]) -> None:
        wrapped = [d for each in followers for d in each.tree.datasets(direct=False)]
        for session in (*self._bystanders, *(each.session for each in followers)):
            source = getattr(session.config.options.negatives, "source", None)
            wrapped += [] if source is session.config.dataset else file_datasets_in(source)
        if not self._changed_ids.isdisjoint(map(id, wrapped)):
            raise CannotFollow(
                "a Subset, a source= of negatives or another wrapper has chosen among its rows, "
                "which would move. Give that a FileDataset of its own"
            )

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Show the new files to the samplers, and undo that at the end unless it was committed.

        Raises:
            CannotFollow: Something goes by the old indices, and cannot be changed.
        """
        followers = [self.own, *self.others]
        with Session.lock:
            self._check_loaders()
            ends = [
                pair
                for each in followers
                for tree in (each.tree, *each.sampler.trees)
                for pair in tree.ends(each.new.parts)
            ]
            holders = [each.dataset for each in self._new_files] + [concat for concat, _ in ends]
            holders += [holder for each in followers for holder in each.sampler.holders()]
            attributes = [dict(vars(holder)) for holder in holders]
            try:
                self._swap(followers, ends)
                yield
            finally:
                if not self._is_committed:
                    for holder, saved in zip(holders, attributes, strict=True):
                        vars(holder).update(saved)
                    for each in followers:
                        each.session.files.numbering = each.old
                    if self.own.renumbering.moves and unfinished_epochs(self.own.session):
                        self.own.session.outdate()  # its threads may have read the wrong rows

    def _swap(self, followers: list[Follower], ends: list[tuple[Any, list[int]]]) -> None:
        resized = [each.sampler for each in followers if each.is_resized]
        unknown = [(s, s.lengths()) for s in resized if s.trees and not s.follows_rows]
        for dataset, now, later in self._new_files:
            dataset._take_files(now, later)
        for concat, sizes in ends:
            concat.cumulative_sizes = sizes
        for each in followers:
            each.session.files.numbering = each.new
        for sampler, lengths in unknown:
            if sampler.lengths() == lengths:
                raise CannotFollow(sampler.refusal)
        for sampler in (each.sampler for each in followers if each.sampler.follows_rows):
            try:
                sampler.reread()
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                cause = str(error).removesuffix(".")
                raise CannotFollow(f"the {sampler.name} cannot take them: {cause}") from error

    def commit(self) -> None:
        """Keep the new files. Call it within the `trial`."""
        self._is_committed, followers = True, [self.own, *self.others]
        for each in {id(each.config.options.edits): each for each in followers}.values():
            if each.renumbering.moves:
                each.renumbered_edits(each.config.options.edits)
        for each in followers:
            each.old.successor = each.renumbering
            for progress in filter(each.disturbs, each.epochs()):
                progress.end, progress.is_outdated = progress.end or progress.cursor, True
            epochs = each.session.epochs
            if epochs.restored is not None and epochs.restored.is_outdated:
                epochs.restored, epochs.next_epoch = None, epochs.next_epoch + 1
            each.session.files.has_lost_rows = False
            each.session.outdate()


def unfinished_epochs(session: Session) -> list[Progress]:
    """Return the epochs that a loader may yet go on with."""
    if session.is_superseded:
        return []
    running = [each.epoch.progress for each in session.running() if not each.epoch.overtaken]
    begun = [*running, *filter(None, [session.epochs.restored])]
    return [progress for progress in begun if not progress.is_over(progress.cursor)]
