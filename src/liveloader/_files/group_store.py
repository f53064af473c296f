"""Finding and writing the groups in the cache folder."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import IO, NamedTuple

from .decoding import Types
from .entries import StoredIndex, is_current, read_index, reads_source
from .file import File
from .grouping import is_copied
from .groups import NOT_COPIED, EntryGroup, GroupWriter, Member, load_group
from .index_store import IndexStore
from .replacing import names_of, replace
from .staging import naming_errors, private, temporary

_BUFFER, _IN_MEMORY = 1 << 20, 16 << 20


class Wanted(NamedTuple):
    """An entry that a group should hold."""

    file: File
    targets: Types | None


class GroupStore:
    """A group keeps other datasets' entries too, so datasets that overlap do not take turns."""

    def __init__(self, cache: IndexStore) -> None:
        self._cache = cache

    def path_of(self, first: str, *, is_converted: bool) -> str:
        """Return the path of the group whose first file's entry has the name `first`."""
        return os.path.join(self._cache.folder, f"{first}{'-converted' * is_converted}.group")

    def find(self, path: str, wanted: Mapping[str, Wanted]) -> tuple[EntryGroup, list[str]]:
        """Return the group as it is, and the names of the entries that are missing or stale."""
        found = [(group, self._missing(group, wanted)) for group in map(load_group, names_of(path))]
        return min(found, key=lambda each: len(each[1]))

    def _missing(self, group: EntryGroup, wanted: Mapping[str, Wanted]) -> list[str]:
        held = group.members.get
        return [name for name in wanted if not self._is_current(held(name), wanted[name].file)]

    def _is_current(self, index: Member | StoredIndex | None, file: File) -> bool:
        if index is None or index.ctime != file.ctime:
            return False
        return is_current(index.contents, file, self._cache.revision_of(file))

    def make(
        self,
        path: str,
        wanted: Mapping[str, Wanted],
        advance: Callable[[int], None] = lambda rows: None,
        *,
        copies: bool,
        wait: bool = True,
    ) -> EntryGroup:
        """Return a group with the `wanted` entries, of which only the missing ones are built."""
        file = next(iter(wanted.values())).file
        try:
            with self._cache.locked(path, wait), contextlib.ExitStack() as stack:
                old, missing = self.find(path, wanted)
                if not missing:
                    return old
                part = stack.enter_context(temporary(f"{path}.part"))
                with (
                    open(part, "wb", _BUFFER, opener=private) as stream,
                    tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=self._cache.folder) as scratch,
                ):
                    _keep(old, set(missing), wanted, writer := GroupWriter(stream))
                    for name in missing:
                        file, targets = wanted[name]
                        member = self._adopt(file, targets, writer)
                        if member is None:
                            self._cache.write(file, targets, scratch, path, advance)
                            member = self._add(scratch, file, writer)
                        assert member is not None
                        writer.members[name] = _with_copy(member, file, writer, copies)
                    trailer = writer.finish()
                return EntryGroup(replace(part, path), trailer, writer.members)
        except Exception:
            with naming_errors(file, self._cache.folder):
                raise

    def _adopt(self, file: File, targets: Types | None, writer: GroupWriter) -> Member | None:
        """Take over the file's own entry, from a time when its dataset had fewer files."""
        try:
            with open(self._cache.entry_path(file, targets), "rb") as stream:
                return self._add(stream, file, writer)
        except FileNotFoundError:
            return None

    def _add(self, entry: IO[bytes], file: File, writer: GroupWriter) -> Member | None:
        """Copy an entry's values into the group, unless it is damaged or stale."""
        index = read_index(entry)
        if index is None or not self._is_current(index, file):
            return None
        values_at = writer.copy(entry, 0, index.contents["data"])
        path = None if file.is_remote else file.path
        return Member(path, index.ctime, index.checksum, index.contents, values_at, NOT_COPIED)


def _with_copy(member: Member, file: File, writer: GroupWriter, copies: bool) -> Member:
    if not (copies and is_copied(file) and reads_source(member.contents)):
        return member
    with open(file.path, "rb", 0) as source:
        source_at = writer.copy(source, 0, file.size)
    file.check()
    return member._replace(source_at=source_at)


def _keep(
    old: EntryGroup, stale: Collection[str], wanted: Collection[str], writer: GroupWriter
) -> None:
    """Copy the members that are still of use to this dataset or to another."""
    if old.members:
        with open(old.path, "rb") as stream:
            for name, member in old.members.items():
                if name not in stale and (name in wanted or _has_source(member)):
                    writer.keep(name, member, stream)


def _has_source(member: Member) -> bool:
    try:
        return member.path is None or File.local(member.path).ctime == member.ctime
    except OSError:
        return False
