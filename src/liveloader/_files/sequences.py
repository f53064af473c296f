"""The rows of a `FileDataset` whose files are opened by the user's `reader=`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._tree.field_values import joined
from .._types import Array, Integers
from .._util.messages import add_note, name_callable
from .change_check import FileChangeCheck
from .file import File
from .index_store import IndexStore
from .indexing import IndexingProgress, in_threads

_SCANNED_ROWS = 256


class Sequences:
    """The sequences that `reader=` returns, in an LRU cache per process, as forks cannot share."""

    def __init__(
        self,
        files: Sequence[File],
        cache: IndexStore,
        reader: Callable[[str], Any],
        max_open: int,
        counted: Mapping[str, int],
    ) -> None:
        """`counted` has the rows of the files that need not be opened to count them, by path."""
        self._files, self._cache, self._reader, self._max_open = files, cache, reader, max_open
        self._process, self._opened = 0, dict[int, Any]()
        self._columns: dict[Any, Array | None] = {}
        self.watch = FileChangeCheck(files)
        remote = [number for number, file in enumerate(files) if file.is_remote]
        list(in_threads(lambda n, _, wait: cache.copy(files[n], wait=wait), remote, remote=True))
        self.lengths: list[int] = []
        with IndexingProgress(len(files)) as progress:
            for file in files:  # in turn, since the user's function need not be safe in threads
                rows = counted.get(file.path)
                self.lengths.append(len(self._read(file)) if rows is None else rows)
                progress.done += 1
                progress.advance(self.lengths[-1])
                progress.tick()
        self.block_rows = [max(1, length) for length in self.lengths]
        self._starts = np.cumsum([0, *self.lengths])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def _read(self, file: File) -> Any:
        path = self._cache.copy(file)
        try:
            rows = self._reader(path)
        except Exception as error:
            add_note(error, f"Raised by {name_callable(self._reader)} for {file.path}.")
            raise
        is_sequence = hasattr(rows, "__len__") and hasattr(rows, "__getitem__")
        if not is_sequence or isinstance(rows, Mapping | str | bytes) or hasattr(rows, "columns"):
            raise TypeError(
                f"reader should return a sequence of samples, but for {file.path} it returned a "
                f"{type(rows).__name__}. Make a list of them, even of one; of a DataFrame, with "
                'to_dict("records").'
            )
        return rows

    def _open(self, number: int) -> Any:
        if self._process != os.getpid():
            self._process, self._opened = os.getpid(), {}
        if (rows := self._opened.pop(number, None)) is None:
            for oldest in list(self._opened)[: max(0, len(self._opened) + 1 - self._max_open)]:
                self._opened.pop(oldest, None)
            self._files[number].check()
            if len(rows := self._read(self._files[number])) != self.lengths[number]:
                raise self._files[number].changed("has given another number of rows")
        self._opened[number] = rows
        return rows

    def samples(self, rows: Integers) -> list[Any]:
        """Read the samples at `rows` file by file, starting with the files that are open."""
        numbers = self._starts.searchsorted(rows, "right") - 1
        self.watch.check(rows, lambda rows: numbers)
        wanted: dict[int, list[int]] = {}
        for place, number in enumerate(numbers.tolist()):
            wanted.setdefault(number, []).append(place)
        samples, within = [None] * len(rows), (rows - self._starts[numbers]).tolist()
        for number in sorted(wanted, key=lambda number: number not in self._opened):
            sequence = self._open(number)
            for place in wanted[number]:
                samples[place] = self._item(sequence, number, within[place])
        return samples

    def sample(self, row: int) -> Any:
        number = int(self._starts.searchsorted(row, "right")) - 1
        self.watch.check_file(number)
        return self._item(self._open(number), number, row - self._starts.item(number))

    def _item(self, sequence: Any, number: int, row: int) -> Any:
        try:
            return sequence[row]
        except Exception as error:
            add_note(error, f"Raised for row {row} of {self._files[number].path}.")
            raise

    def stored_values(self, name: Any, find: Callable[[Any], Array | None]) -> Array | None:
        """Return one field of all samples, which are read once, or None if they lack the field."""
        if name not in self._columns:
            parts, length = [], int(self._starts[-1])
            for start in range(0, length, _SCANNED_ROWS):
                part = find(self.samples(np.arange(start, min(start + _SCANNED_ROWS, length))))
                if part is None:
                    return None
                parts.append(part)
            self._columns[name] = joined(parts) if parts else None
        return self._columns[name]
