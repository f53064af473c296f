"""The rows of all files as one table, from which a batch is gathered by column."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._formats.source import Parsing, matching
from .._tree.field_values import as_values, joined
from .._tree.slices import ADDRESS, CODE, LENGTH, code_of
from .._tree.stored_fields import key_of
from .._types import Array, Integers
from .addresses import all_memory
from .change_check import FileChangeCheck
from .common_schema import Schema, unify
from .decoding import Types, resolved, warn_of_files
from .entries import OUTSIDE, Entry
from .fields import Field, Layout
from .file import File
from .index_store import IndexStore
from .indexing import entries_of
from .maps import Mapped, Maps
from .rows_by_address import AddressReader
from .runs import Runs, load_kernel
from .single_rows import RowReader, has_room_for_views
from .windows import TokenWindows

_SCANNED_ROWS = 8192
_BLOCK_BYTES = 32 << 20


class Table:
    _widens = False
    """Whether its one field is delivered in a wider type than it is stored in."""

    def __init__(
        self,
        files: Sequence[File],
        cache: IndexStore,
        parsing: Parsing,
        windows: TokenWindows | None,
    ) -> None:
        schema, entries, targets = _index(files, cache, parsing)
        self.watch, self._maps = FileChangeCheck(files), Maps(files, entries, targets, cache)
        self._lay_out(files, schema, entries, windows)

    def _lay_out(
        self,
        files: Sequence[File],
        schema: Schema,
        entries: Mapping[int, Entry],
        windows: TokenWindows | None,
    ) -> None:
        if windows is not None:
            schema, entries = windows.cut(files, schema, entries)
        self.fields = [Field.of(name, kind) for name, kind in schema.types.items()]
        if windows is not None:
            self.fields = [field := self.fields[0].widened()]
            self._widens = field.array_type != field.stored.array_type()
        self.layout = Layout(self.fields)
        self.lengths = [0] * len(files)
        self.block_rows = [1] * len(files)
        for number, entry in entries.items():
            rows = self.lengths[number] = sum(entry.pieces)
            size = max(files[number].size, entry.size)
            self.block_rows[number] = max(1, _BLOCK_BYTES * rows // size)
        self._length = sum(self.lengths)
        if entries:
            self._arrange(files, entries, schema)

    def _arrange(self, files: Sequence[File], entries: Mapping[int, Entry], schema: Schema) -> None:
        counts = np.array([rows for entry in entries.values() for rows in entry.pieces], np.int64)
        self._files = np.repeat(list(entries), [len(entry.pieces) for entry in entries.values()])
        places = np.concatenate([_places(e, schema.spellings[n]) for n, e in entries.items()], 1)
        sizes = [field.row_size() for field in self.fields]
        # Rows are read by address, so nothing else would stop a wrong index.
        held = np.array([(entries[n].size, files[n].size) for n in self._files.tolist()])
        holders, offsets, strides, _ = np.moveaxis(places, 2, 0)
        ends = offsets + (counts - 1) * strides + np.array(sizes)[:, None]
        if places.min() < 0 or (ends > held[np.arange(len(held)), holders]).any():
            raise ValueError(OUTSIDE)
        places[:, :, ::3] += 2 * self._files[:, None]  # holders and heaps become slots
        self._runs = Runs(places[:, :, :3], sizes, counts, self._maps)
        ragged = [number for number, field in enumerate(self.fields) if field.stored.is_ragged()]
        self._heaps = {number: places[number, :, 3].copy() for number in ragged}

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "sample"}

    load_kernel = staticmethod(load_kernel)

    @functools.cached_property
    def sample(self) -> Callable[[int], Any]:
        """The function that reads one row, which must be in range."""
        return self._row_reader()

    def _row_reader(self) -> Callable[[int], Any]:
        parts = self._runs, self._maps, self._heaps, self._files
        has_room = has_room_for_views(len(self.lengths), len(self._files), len(self.fields))
        kind = RowReader if has_room else AddressReader
        return kind(self.fields, self.layout, *parts, self.watch).read

    def gather(
        self, rows: Integers, outs: Sequence[Array | None], located: Collection[int] = ()
    ) -> list[Any]:
        """Copy `rows`, which must be in range, into each field's contiguous array, unless None.

        The array of a field in `located` gets a table of slices in place of the values. They stay
        readable for as long as the result is held.
        """
        self.watch.check(rows, lambda rows: self._files[self._runs.pieces_of(rows)])
        ragged = {number: out for number in self._heaps if (out := outs[number]) is not None}
        spans = {number: np.empty((len(rows), 2), np.int64) for number in ragged}
        if self._widens and not located and (wide := outs[0]) is not None:
            self._runs.copy(
                rows, [stored := np.empty(wide.shape, self.fields[0].stored.array_type())]
            )
            wide[...] = stored
            return []
        if not (spans or located):
            self._runs.copy(rows, outs)
            return []
        copied = [spans.get(n, None if n in located else out) for n, out in enumerate(outs)]
        self._runs.copy(rows, copied)
        pieces, held = self._runs.pieces_of(rows), []
        for number, out in enumerate(outs):
            if out is not None and number in located:
                held.append(self._locate(number, rows, pieces, spans.get(number), out))
            elif out is not None and number in spans:
                out[:] = np.fromiter(self._ragged(number, pieces, spans[number]), object, len(out))
        return held

    def _locate(
        self, number: int, rows: Integers, pieces: Integers, spans: Integers | None, out: Array
    ) -> Mapped:
        stored = self.fields[number].stored
        out[:, CODE] = code_of(array_type := stored.array_type())
        if spans is None:
            mapped, out[:, ADDRESS] = self._runs.locate(number, rows, pieces)
            out[:, LENGTH] = stored.shape[0]
            return mapped
        mapped, bases = self._heaps_of(number, pieces, spans)
        starts, stops = spans.T
        if starts.min(initial=0) < 0:
            raise ValueError(OUTSIDE)
        out[:, ADDRESS] = bases + starts
        out[:, LENGTH] = (stops - starts) // (array_type.itemsize * math.prod(stored.shape[1:]))
        return mapped

    def _heaps_of(self, number: int, pieces: Integers, spans: Integers) -> tuple[Mapped, Integers]:
        """Return the address from which each span counts, after the object that keeps it mapped."""
        slots, (starts, stops) = self._heaps[number][pieces], spans.T
        mapped, bases = self._maps.holding(slots)
        if ((stops - starts) | (self._maps.sizes[slots] - stops)).min(initial=0) < 0:
            raise ValueError(OUTSIDE)
        return mapped, bases

    def _ragged(self, number: int, pieces: Integers, spans: Integers) -> Iterator[Any]:
        _keep_alive, bases = self._heaps_of(number, pieces, spans)
        memory, decode = all_memory(), self.fields[number].decoder()
        addresses = np.where(spans < 0, 0, spans + (bases - 1)[:, None])
        for start, stop in zip(*addresses.T.tolist(), strict=True):
            yield decode(memory[start:stop]) if start else None

    def samples(self, rows: Integers) -> list[Any]:
        outs = [np.empty((len(rows), *field.shape), field.array_type) for field in self.fields]
        self.gather(rows, outs)
        columns = [field.values(out) for field, out in zip(self.fields, outs, strict=True)]
        return [self.layout.sample(iter(values)) for values in zip(*columns, strict=True)]

    def stored_values(self, name: Any, find: Callable[[Any], Array | None]) -> Array | None:
        keys = {field.name[0]: n for n, field in enumerate(self.fields) if len(field.name) == 1}
        key = matching(name, keys) if isinstance(name, str) else key_of(keys, name)
        if key is None:
            return None
        field, parts = self.fields[keys[key]], []
        for start in range(0, len(self), _SCANNED_ROWS):
            rows = np.arange(start, min(start + _SCANNED_ROWS, len(self)))
            out = np.empty((len(rows), *field.shape), field.array_type)
            self.gather(rows, [out if each is field else None for each in self.fields])
            parts.append(as_values(field.values(out) if field.stored.dtype == "bfloat16" else out))
        return joined(parts)


def _index(
    files: Sequence[File], cache: IndexStore, parsing: Parsing
) -> tuple[Schema, dict[int, Entry], Mapping[int, Types]]:
    """Index the files. Return the schema, the non-empty entries, and converted files' types."""
    found = entries_of(files, dict.fromkeys(range(len(files))), cache)
    warn_of_files(files, {number: entry.warnings for number, entry in found.items()})
    entries = {number: entry for number, entry in found.items() if entry.pieces}
    schema = unify(
        files,
        {number: entry.types for number, entry in entries.items()},
        parsing,
        cache.format_name,
    )
    common = [kind.resolved() for kind in schema.types.values()]
    targets = {
        number: dict(zip(names, common, strict=True))
        for number, names in schema.spellings.items()
        if [*map(resolved(entries[number].types).get, names)] != common
    }
    return schema, entries | entries_of(files, targets, cache), targets


def _places(entry: Entry, names: Sequence[Any]) -> Array:
    numbers = {name: number for number, name in enumerate(entry.types)}
    return entry.places[[numbers[name] for name in names]]
