"""The files that a `FileDataset` has opened together, and finding and opening them again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._formats.column_types import joined
from .._formats.source import folded
from .._util.messages import name_keys
from .decoding import label
from .fields import Field
from .file import File
from .file_list import FileList
from .finding import NoData
from .names import natural_key


class FileSet(NamedTuple):
    """One arrangement of a dataset's files, ready to be read."""

    files: Sequence[File]
    rows: Any
    listed: FileList

    @property
    def fields(self) -> Sequence[Field]:
        return getattr(self.rows, "fields", ())


class FileOpener:
    """Finds a dataset's files where they were first found, and opens any arrangement of them."""

    def __init__(
        self,
        find: Callable[[Sequence[Any]], list[File]],
        open_rows: Callable[[Sequence[File], Mapping[str, int]], Any],
    ) -> None:
        """`open_rows` takes the files, and the row counts of those that were opened before."""
        self._find, self._open_rows = find, open_rows
        self._places: Sequence[str] = ()
        self._fields: Sequence[Field] = ()

    def first(self, places: Sequence[Any]) -> FileSet:
        files = self._find(places)
        self._places = tuple(map(_absolute, places))
        opened = self.open(files, [])
        self._fields = opened.fields
        return opened

    def find_again(self, known: Sequence[FileSet]) -> list[File]:
        """Return the files that there are now: those of `known` in their order, and then others."""
        found = {file.path: file for file in self._find_remaining()}
        files = []
        for each in known:
            for old, rows in zip(each.files, each.listed.rows, strict=False):
                # A file that had no rows has no place to keep.
                if old.path in found and (rows or _is_same(old, found[old.path])):
                    new = found.pop(old.path)
                    files.append(old if _is_same(old, new) else new)
        return [*files, *found.values()]

    def _find_remaining(self) -> list[File]:
        try:
            return self._find(self._places)
        except NoData:
            if len(self._places) == 1:
                raise
        found: list[File] = []
        for place in self._places:
            with contextlib.suppress(NoData):
                found += self._find([place])
        if not found:
            raise FileNotFoundError(f"None of the {len(self._places)} places holds a file any more")
        return sorted(found, key=lambda file: natural_key(file.path))

    def open(
        self, files: Sequence[File], known: Sequence[FileSet], waiting: Mapping[str, int] = {}
    ) -> FileSet:
        """Open these files, unless one of `known` has. `waiting` counts the rows of those to come.

        Raises:
            ValueError: A file is damaged, or would add a column or widen a column's type.
        """
        paths = (*(file.path for file in files), *waiting)
        same = next((each for each in known if each.files == files), None)
        if same is not None and same.listed.paths == paths:
            return same
        counts = {
            file: rows
            for each in known
            for file, rows in zip(each.files, each.listed.rows, strict=False)
        }
        unchanged = {file.path: counts[file] for file in files if file in counts}
        rows = self._open_rows(files, unchanged) if same is None else same.rows
        lengths = *map(int, rows.lengths), *waiting.values()
        opened = FileSet(files, rows, FileList(paths, lengths, len(files), self._places))
        if self._fields:
            self._check_types(opened.fields, [path for path in paths if path not in unchanged])
        return opened

    def _check_types(self, fields: Sequence[Field], new: Sequence[str]) -> None:
        types = {tuple(map(folded, field.name)): field.stored for field in self._fields}
        for field in fields:
            if (first := types.get(tuple(map(folded, field.name)))) is None:
                effect = f"add {label(field.name)}"
            elif (both := joined(first, field.stored)) is None or both.resolved() != first:
                effect = f"turn {label(field.name)} from {first} into {field.stored}"
            else:
                continue
            raise ValueError(
                f"Taking in {name_keys(new)} would {effect}, for all rows. Write new files like "
                "the others, or make a new FileDataset."
            )


def _is_same(old: File, new: File) -> bool:
    """Say whether a file is unchanged. A new link or owner changes its ctime alone."""
    return old._replace(ctime=0) == new._replace(ctime=0)


def _absolute(place: Any) -> str:
    """Return a place as it is now, whatever the working folder becomes."""
    if "://" in str(place):
        return str(place)
    path = os.path.expanduser(os.fsdecode(place))
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
