"""The rows of all files as one table, from which a batch is gathered by column."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._catalog import LABEL, LABEL_KEYS, as_values, joined
from .._formats import Parsing, matching
from .._types import Array, Integers
from .cache import Cache
from .decoding import Types
from .entries import Entry
from .fields import Field, Layout
from .file import File, Watch
from .indexing import entries_of
from .maps import Maps
from .memory import read_at
from .schema import Schema, unify

_MAX_RUN = 4096
_SCANNED_ROWS = 8192
_BLOCK_BYTES = 32 << 20


class _Run(NamedTuple):
    """Fields that lie side by side in every piece, and are read together."""

    slots: Integers
    origins: Integers
    """With `strides`, by piece: row `r` of the dataset is at `origin + r * stride`."""
    strides: Integers
    size: int
    fields: list[tuple[int, slice]]


class Table:
    def __init__(self, files: Sequence[File], cache: Cache, parsing: Parsing) -> None:
        schema, entries, targets = _index(files, cache, parsing)
        self.fields = [Field.of(name, kind) for name, kind in schema.types.items()]
        self.layout = Layout(self.fields)
        self.watch, self._maps = Watch(files), Maps(files, entries, targets, cache)
        self.lengths = [sum(entries[n].pieces) if n in entries else 0 for n in range(len(files))]
        sizes = [
            max(0, file.size, entries[n].size if n in entries else 0)
            for n, file in enumerate(files)
        ]
        self.block_rows = [
            max(1, _BLOCK_BYTES * rows // (size or 1))
            for rows, size in zip(self.lengths, sizes, strict=True)
        ]

        counts = np.array([rows for entry in entries.values() for rows in entry.pieces], np.int64)
        self._ends = np.cumsum(counts)
        self._files = np.repeat(list(entries), [len(entry.pieces) for entry in entries.values()])
        self._runs: list[_Run] = []
        self._heaps: dict[int, Integers] = {}
        if entries:
            places = np.concatenate(
                [_places(e, schema.spellings[n]) for n, e in entries.items()], 1
            )
            held = np.array([(entries[n].size, files[n].size) for n in self._files.tolist()])
            self._arrange(places, counts, held)

    def _arrange(self, places: Array, counts: Integers, held: Array) -> None:
        """`held` has the sizes of each piece's two files."""
        neighbours: dict[bytes, list[int]] = {}
        for number, field in enumerate(self.fields):
            holders, offsets, strides, heaps = places[number].T
            ends = offsets + (counts - 1) * strides + field.row_size()
            # Rows are read by address, so nothing else would stop a wrong index.
            if places[number].min() < 0 or (ends > held[np.arange(len(held)), holders]).any():
                raise ValueError("An entry of the cache points outside its file. Delete the cache.")
            if field.stored.is_ragged():
                self._heaps[number] = 2 * self._files + heaps
            key = np.stack([holders, offsets - offsets[0], strides]).tobytes()
            neighbours.setdefault(key, []).append(number)
        for numbers in neighbours.values():
            end = -1
            for number in sorted(numbers, key=lambda number: places[number, 0, 1]):
                holders, offsets, strides, _ = places[number].T
                size = self.fields[number].row_size()
                if offsets[0] != end or self._runs[-1].size + size > _MAX_RUN:
                    origins = offsets - (self._ends - counts) * strides
                    self._runs.append(
                        _Run(2 * self._files + holders, origins, strides.copy(), 0, [])
                    )
                run, end = self._runs[-1], offsets[0] + size
                run.fields.append((number, slice(run.size, run.size + size)))
                self._runs[-1] = run._replace(size=run.size + size)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def gather(self, rows: Integers, outs: Sequence[Array | None]) -> None:
        """Fill the contiguous array of each field that has one. `rows` must be in range."""
        pieces = self._ends.searchsorted(rows, "right")
        self.watch.check(self._files[pieces])
        for slots, origins, strides, size, fields in self._runs:
            wanted = [(n, part, out) for n, part in fields if (out := outs[n]) is not None]
            if not wanted:
                continue
            _kept, addresses = self._maps.holding(slots[pieces])
            addresses += origins[pieces] + rows * strides[pieces]
            if len(wanted) == 1 and wanted[0][0] not in self._heaps:
                _, part, out = wanted[0]
                read_at(addresses + part.start, part.stop - part.start, out)
                continue
            records = read_at(addresses, size)
            for number, part, out in wanted:
                if number in self._heaps:
                    self._read_ragged(number, pieces, records[:, part].view(np.int64), out)
                else:
                    out[...] = records[:, part].view(out.dtype).reshape(out.shape)

    def _read_ragged(self, number: int, pieces: Integers, spans: Integers, out: Array) -> None:
        slots, decode = self._heaps[number][pieces], self.fields[number].decoder()
        memories = self._maps.holding(slots)[0].memories
        views = {slot: memories[slot].data for slot in set(slots.tolist())}
        values = (
            None if start < 0 else decode(views[slot][start:stop])
            for slot, (start, stop) in zip(slots.tolist(), spans.tolist(), strict=True)
        )
        out[:] = np.fromiter(values, object, len(out))

    def samples(self, rows: Integers) -> list[Any]:
        outs = [np.empty((len(rows), *field.shape), field.array_type) for field in self.fields]
        self.gather(rows, outs)
        columns = [field.values(out) for field, out in zip(self.fields, outs, strict=True)]
        return [self.layout.sample(iter(values)) for values in zip(*columns, strict=True)]

    def stored_values(self, name: Any, find: Callable[[Any], Array | None]) -> Array | None:
        keys = {field.name[0]: n for n, field in enumerate(self.fields) if len(field.name) == 1}
        if name is LABEL:
            labels = [key for key in LABEL_KEYS if key in keys]
            key = labels[0] if len(labels) == 1 else None
        else:
            key = matching(name, keys) if isinstance(name, str) else None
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
    files: Sequence[File], cache: Cache, parsing: Parsing
) -> tuple[Schema, dict[int, Entry], Mapping[int, Types]]:
    """Also the entries of the files with rows, and the types of those that had to be converted."""
    found = entries_of(files, dict.fromkeys(range(len(files))), cache)
    entries = {number: entry for number, entry in found.items() if entry.pieces}
    schema = unify(files, {number: entry.types for number, entry in entries.items()}, parsing)
    common = [kind.settled() for kind in schema.types.values()]
    targets = {
        number: dict(zip(names, common, strict=True))
        for number, names in schema.spellings.items()
        if [entries[number].types[name].settled() for name in names] != common
    }
    return schema, entries | entries_of(files, targets, cache), targets


def _places(entry: Entry, names: Sequence[Any]) -> Array:
    numbers = {name: number for number, name in enumerate(entry.types)}
    return entry.places[[numbers[name] for name in names]]
