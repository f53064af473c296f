"""The rows of all files as one table, whose blocks are fetched when they are read."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._formats.readers import load_reader
from ..._formats.source import folded
from ..._tree.block_stores import BlockStore
from ..._tree.slices import ADDRESS, LENGTH, copy_slices
from ..._types import Array, Integers
from ..._util.sizes import spell_size
from ..common_schema import Schema
from ..entries import IN_CACHE, Entry
from ..file import File
from ..single_rows import RowReader
from ..table import Table
from ..windows import TokenWindows
from .blocks import BlockSet
from .catalog import Catalog, catalog_of, scan_files
from .index_files import index_text
from .pinned_maps import PinnedMaps
from .prefetching import BlockPrefetcher
from .settings import OVERHEAD, FetchSettings
from .summaries import Scan

_AT_ONCE = 32
"""The most blocks that one read asks to have fetched beside the one that it waits for."""


class _FailedRead(NamedTuple):
    row: int
    until: float
    error: Exception


class _Unchanging:
    """The change check of blocks, which are copies. A change is noticed when one is fetched."""

    def check(self, *rows: Any) -> None:
        pass

    check_file = forget = check


class _CurrentMaps:
    """What a table's readers hold in place of its maps, which a forked child makes anew."""

    def __init__(self, blocks: BlockSet) -> None:
        self._blocks = blocks
        self.reset()

    def reset(self) -> None:
        self.pinned, self.prefetcher = PinnedMaps(self._blocks), BlockPrefetcher(self._blocks)
        self.sizes, self.holding = self.pinned.sizes, self.pinned.holding

    @property
    def mapped(self) -> Any:
        return self.pinned.mapped

    def __reduce__(self) -> tuple[type[_CurrentMaps], tuple[BlockSet]]:
        return _CurrentMaps, (self._blocks,)


class OnDemandTable(Table, BlockStore):
    """A `Table` whose files are the blocks of the dataset's."""

    def __init__(
        self,
        files: Sequence[File],
        settings: FetchSettings,
        indexed: Mapping[int, Scan] | None,
        windows: TokenWindows | None,
    ) -> None:
        catalog = catalog_of(files, settings, indexed, windows)
        # A worker that is forked while a thread imports a module would wait for it for ever.
        for name in set(map(settings.format_of, files)):
            load_reader(name)
        self._blocks, self._is_columnar = BlockSet(files, catalog, settings), catalog.is_columnar
        self._indexed = indexed if catalog.is_columnar else None
        self._current = _CurrentMaps(self._blocks)
        sources = [files[block.file] for block in catalog.blocks]
        schema, entries = _as_entries(catalog, self._blocks)
        self.watch, self._maps = _Unchanging(), self._current  # type: ignore[assignment]
        self._lay_out(sources or files, schema, entries, windows)
        rows = np.array(self.lengths[: len(sources)], np.int64)
        self.block_sizes, self._ends = rows[rows > 0], np.cumsum(rows)
        self._end_list: list[int] = self._ends.tolist()
        self.lengths = [0] * len(files)
        for block, count in zip(catalog.blocks, rows.tolist(), strict=True):
            self.lengths[block.file] += count
        self.cache, self.limit, self.block_bytes = settings.path, settings.limit, self._blocks.sizes
        self._is_crowded = self.block_bytes.sum() > self.limit
        self._columns: dict[Any, Array | None] = {}
        self._failed: dict[int, _FailedRead] = {}
        self.check_room(1, "")
        self.register()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_failed": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.register()

    def index_text(self) -> str:
        """Read all files, unless that was done to count their rows, and return their index."""
        files, settings = self._blocks.files, self._blocks.settings
        scans = scan_files(files, range(len(files)), settings)
        return index_text(files, [scans[number] for number in range(len(files))], settings)

    def after_fork(self) -> None:
        self._current.pinned.abandon()
        self._current.reset()

    def blocks_of(self, rows: Integers) -> Integers:
        return self._ends.searchsorted(rows, "right")

    def expect(self, reader: Hashable, blocks: Sequence[int]) -> None:
        finished = self._current.prefetcher.expect(reader, blocks)
        if finished and self._is_crowded:  # sooner than if they had to be asked for
            pinned = self._current.pinned
            self._blocks.settings.folder.uninterrupted(lambda: pinned.release(finished))

    def check_room(self, count: int, remedy: str, stores: Sequence[OnDemandTable] = ()) -> None:
        if not (sets := [store._blocks for store in stores or [self] if len(store._blocks)]):
            return
        largest = np.sort(np.concatenate([each.sizes for each in sets]))[::-1]
        blocks = max(sets, key=lambda each: int((each.sizes + each.staged_sizes).max()))
        last = int((blocks.sizes + blocks.staged_sizes).argmax())
        needed = int(largest[: count - 1].sum() + blocks.sizes[last] + blocks.staged_sizes[last])
        needed = min(needed, int(largest.sum() + max(each.staged_sizes.max() for each in sets)))
        if needed + OVERHEAD > self.limit:
            many = f"for {count} open blocks of up to {spell_size(int(largest[0]))} each"
            one = f"to fetch and decode a block of {blocks.file_of(last).path}"
            raise self._blocks.settings.too_small(needed, many if count > 1 else one, remedy)

    def _open(self, number: int, row: int | None) -> None:
        """Begin to read a block, for one `row` or for several.

        Under `on_error`, each row of a failed block would wait for all the retries. So once a
        single row has failed, the others get its error for as long again as that took.
        """
        failed, began = self._failed.get(number), time.monotonic()
        if failed and failed.row != row and began < failed.until:
            raise failed.error.with_traceback(None)
        try:
            self._current.pinned.open(number)
        except Exception as error:
            if row is not None:
                self._failed[number] = _FailedRead(row, 2 * time.monotonic() - began, error)
            raise

    def sample(self, row: int) -> Any:
        pinned = self._current.pinned
        try:
            self._open(bisect.bisect_right(self._end_list, row), row)
            read = pinned.views = pinned.views or self._row_reader()
            return read(row)
        finally:
            pinned.end()

    def _row_reader(self) -> Callable[[int], Any]:
        parts = self._runs, self._maps, self._heaps, self._files, self.watch
        return RowReader(self.fields, self.layout, *parts).read

    def samples(self, rows: Integers) -> list[Any]:
        return [self.sample(int(rows[0]))] if len(rows) == 1 else super().samples(rows)

    def gather(
        self, rows: Integers, outs: Sequence[Array | None], located: Collection[int] = ()
    ) -> list[Any]:
        blocks, pinned = self.blocks_of(rows), self._current.pinned
        numbers = np.unique(blocks).tolist()
        try:
            if pinned.begin(numbers):
                return self._gather_mapped(rows, outs, located)
        finally:
            pinned.end()
        # One block at a time, since waiting for room while holding others could last for ever.
        held = []
        for number in self._in_turn(numbers):
            inside = np.flatnonzero(blocks == number)
            own = [None if out is None else np.empty_like(out[: len(inside)]) for out in outs]
            try:
                self._open(number, int(rows[0]) if len(rows) == 1 else None)
                held += self._gather_mapped(rows[inside], own, located)
            finally:
                pinned.end()
            for out, values in zip(outs, own, strict=True):
                if out is not None:
                    out[inside] = values
        return held

    def _gather_mapped(
        self, rows: Integers, outs: Sequence[Array | None], located: Collection[int]
    ) -> list[Any]:
        """Gather rows of mapped blocks. Slices are copied, so that the caller pins no block."""
        _mapped, copies = super().gather(rows, outs, located), []
        for number in located:
            if (table := outs[number]) is not None:
                stored = self.fields[number].stored
                numbers, ends = math.prod(stored.shape[1:]), np.cumsum(table[:, LENGTH])
                copies.append(np.empty(int(table[:, LENGTH].sum()) * numbers, stored.array_type()))
                copy_slices(table, starts := ends - table[:, LENGTH], copies[-1], numbers)
                table[:, ADDRESS] = copies[-1].ctypes.data + starts * numbers * copies[-1].itemsize
        return copies

    def _in_turn(self, numbers: Sequence[int]) -> Iterator[int]:
        """Yield blocks, those at hand first, while the next few are fetched."""
        path, name = self._blocks.settings.folder.file, self._blocks.name
        mapped, reader = self._current.mapped.memories, object()
        numbers = sorted(
            numbers, key=lambda n: 2 * n not in mapped and not os.path.exists(path(name(n)))
        )
        try:
            for place, number in enumerate(numbers):
                if len(numbers) > 1:
                    self._current.prefetcher.expect(reader, numbers[place : place + _AT_ONCE])
                yield number
        finally:
            self._current.prefetcher.expect(reader, ())

    def stored_values(self, name: Any, find: Callable[[Any], Array | None]) -> Array | None:
        """Return one column of all rows, which is fetched once and, if possible, alone."""
        if name not in self._columns:
            settings = self._blocks.settings
            keys = [field.name[0] for field in self.fields if len(field.name) == 1]
            table = self
            is_key = isinstance(name, str) and folded(name) in map(folded, keys)
            if is_key and self._is_columnar and len(self.fields) > 1:
                text = tuple(
                    key for key in settings.parsing.text_columns if folded(key) == folded(name)
                )
                parsing = dataclasses.replace(settings.parsing, columns=(name,), text_columns=text)
                narrow = settings._replace(parsing=parsing)
                table = OnDemandTable(self._blocks.files, narrow, self._indexed, None)
            self._columns[name] = Table.stored_values(table, name, find)
        return self._columns[name]


def _as_entries(catalog: Catalog, blocks: BlockSet) -> tuple[Schema, dict[int, Entry]]:
    """Describe each block as the index entry that it will be, once it is in the cache."""
    types, sizes = catalog.schema.types, blocks.field_sizes
    starts = itertools.accumulate(sizes[:-1], initial=0) if sizes else ()
    places = np.array([[[IN_CACHE, start, sum(sizes), IN_CACHE]] for start in starts], np.int64)
    entries = {
        number: Entry("", size, 0, [block.rows], types, places)
        for number, (block, size) in enumerate(
            zip(catalog.blocks, blocks.sizes.tolist(), strict=True)
        )
    }
    names = list(types)
    return Schema(types, dict.fromkeys(entries, names)), entries
