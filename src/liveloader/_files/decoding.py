"""Decoding one source file into its cache entry, with one type for each column."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO, Any, TypeAlias

from .._compat.frames import warn_caller
from .._formats.cells import Cells, Chunk, Name, Packed, no_cells, plain_cells
from .._formats.column_types import Type, joined
from .._formats.readers import REVISIONS, read_chunks
from .._formats.source import Malformed, Parsing, SourceFile, folded
from .._types import T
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
    is_guess = targets is None
    while True:
        stream.seek(0)
        stream.truncate()
        writer = Writer(stream, source.memory if source.path == file.path else None)
        seen: Types = {}
        is_written = True
        for rows, chunk in typed_chunks(file, source, partial(read_chunks, format_name)):
            seen = widened(seen, chunk)
            targets = resolved(seen) if targets is None else targets
            is_written = is_written and not (is_guess and resolved(seen) != targets)
            if is_written:
                writer.add(rows, packed(rows, chunk, targets))
                source.check_size(stream.tell())
            advance(rows)
        if is_written:
            types = {**seen, **{name: Type("empty") for name in targets or () if name not in seen}}
            return writer.finish(file, types, REVISIONS.get(format_name, 0), source.warnings)
        targets, is_guess = resolved(seen), False


def warn_of_files(files: Sequence[File], doubts: Mapping[int, Sequence[str]]) -> None:
    """Give the readers' warnings, with one for all files whose messages begin alike."""
    kinds: dict[str, list[str]] = {}
    for number, messages in doubts.items():
        for message in messages:
            kind = re.split(r"[\d'\"]", message, maxsplit=1)[0]
            kinds.setdefault(kind, []).append(f"{files[number].path}: {message}")
    for first, *others in kinds.values():
        warn_caller(first + f" {len(others):,} more are like it." * bool(others))


def typed_chunks(
    file: File, source: SourceFile, read: Callable[[SourceFile], Iterable[Chunk]]
) -> Iterator[tuple[int, Chunk]]:
    """Yield each chunk after its row count, with its partition and all columns seen so far."""
    names: dict[Name, None] = {}
    for raw in filter(None, read(source._replace(parsing=without_partition(file, source.parsing)))):
        rows = next(iter(raw.values())).rows
        raw = with_partition(file, source.parsing, raw, partial(_repeated, rows))
        chunk = {
            tuple(map(str.strip, name)): _typed(name, raw[name], source.parsing) for name in raw
        }
        yield rows, {name: no_cells(rows) for name in names if name not in chunk} | chunk
        names |= dict.fromkeys(chunk)


def without_partition(file: File, parsing: Parsing) -> Parsing:
    """Return the options for a file's reader, which is not asked for its folders' columns."""
    if not (file.partition and parsing.columns):
        return parsing
    keys = {folded(key) for key, _ in file.partition}
    own = tuple(name for name in parsing.columns if folded(name) not in keys)
    return dataclasses.replace(parsing, columns=own or None)  # some column must count the rows


def with_partition(
    file: File, parsing: Parsing, columns: dict[Name, T], constant: Callable[[Any], T]
) -> dict[Name, T]:
    """Add the columns that a file's folders name. They replace its own of the same name."""
    if () in columns and (parsing.columns or file.partition):
        option = "columns" if parsing.columns else "partitioning"
        raise Malformed(f"its rows have no columns. Leave {option}= out.")
    if not file.partition:
        return columns
    wanted = parsing.columns and set(map(folded, parsing.columns))
    keys = {folded(key) for key, _ in file.partition}
    columns = {name: own for name, own in columns.items() if folded(name[0]) not in keys}
    columns |= {(key,): constant(value) for key, value in file.partition}
    return {name: columns[name] for name in columns if not wanted or folded(name[0]) in wanted}


def packed(rows: int, chunk: Chunk, targets: Types) -> dict[Name, Packed]:
    return {name: (chunk.get(name) or no_cells(rows)).packed(targets[name]) for name in targets}


def _repeated(rows: int, value: Any) -> Cells:
    return plain_cells([value] * rows)


def as_asked(name: Name, kind: Type, parsing: Parsing) -> Type:
    """Return a column's type under `text_columns=`."""
    is_flat = kind.kind in ("empty", "number", "text") and not kind.shape
    is_asked = is_flat and name and folded(name[0]) in map(folded, parsing.text_columns)
    return _TEXT if is_asked else kind


def _typed(name: Name, cells: Cells, parsing: Parsing) -> Cells:
    kind = as_asked(name, cells.type, parsing)
    return cells if kind is cells.type else dataclasses.replace(cells, type=kind)


def widened(seen: Types, chunk: Chunk) -> Types:
    types = dict(seen)
    for name, cells in chunk.items():
        before = seen.get(name, Type("empty"))
        if (both := joined(before, cells.type) if seen else cells.type) is None:
            raise Malformed(
                f"no one type holds both the {before} and the {cells.type} of {label(name)}."
            )
        types[name] = both
    return types
