"""Decoding one source file into its cache entry, with one type for each column."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import IO, TypeAlias

from .._formats.cells import Cells, Chunk, Name, no_cells
from .._formats.column_types import Type, joined
from .._formats.readers import read_chunks
from .._formats.source import Malformed, SourceFile, folded
from .entries import Writer
from .file import File

Types: TypeAlias = Mapping[Name, Type]
_TEXT = Type("text")


def label(name: Name) -> str:
    return f"column {'.'.join(name)!r}" if name else "the rows"


def resolved(types: Types) -> dict[Name, Type]:
    return {name: kind.resolved() for name, kind in types.items()}


def decode(
    file: File,
    source: SourceFile,
    format_name: str,
    stream: IO[bytes],
    targets: Types | None,
    advance: Callable[[int], None],
) -> None:
    """Write a file's cache entry. Without `targets`, infer the types, rereading if they widen."""
    as_text, is_guess = set(map(folded, source.parsing.text_columns)), targets is None
    while True:
        stream.seek(0)
        stream.truncate()
        writer = Writer(stream, source.memory if source.path == file.path else None)
        seen: Types = {}
        is_written = True
        for raw in filter(None, read_chunks(format_name, source) if len(source.memory) else ()):
            rows = next(iter(raw.values())).rows
            chunk = {tuple(map(str.strip, name)): _typed(name, raw[name], as_text) for name in raw}
            if source.parsing.columns and () in chunk:
                raise Malformed("its rows have no columns to choose from. Leave columns= out.")
            chunk = {name: no_cells(rows) for name in seen if name not in chunk} | chunk
            seen = _widened(seen, chunk)
            targets = resolved(seen) if targets is None else targets
            is_written = is_written and not (is_guess and resolved(seen) != targets)
            if is_written:
                cells = {name: chunk.get(name) or no_cells(rows) for name in targets}
                writer.add(rows, {name: cells[name].packed(targets[name]) for name in targets})
                source.check_size(stream.tell())
            advance(rows)
        if is_written:
            return writer.finish(file, seen)
        targets, is_guess = resolved(seen), False


def _typed(name: Name, cells: Cells, as_text: set[str]) -> Cells:
    is_flat = cells.type.kind in ("empty", "number", "text") and not cells.type.shape
    is_asked = is_flat and name and folded(name[0]) in as_text
    return dataclasses.replace(cells, type=_TEXT) if is_asked else cells


def _widened(seen: Types, chunk: Chunk) -> Types:
    types = dict(seen)
    for name, cells in chunk.items():
        before = seen.get(name, Type("empty"))
        if (both := joined(before, cells.type) if seen else cells.type) is None:
            raise Malformed(
                f"no one type holds both the {before} and the {cells.type} of {label(name)}."
            )
        types[name] = both
    return types
