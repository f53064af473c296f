"""The blocks of all files and their common schema, found without fetching the blocks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._compat.frames import warn_caller
from ..._formats import outlines
from ..._formats.cells import Name, plain_cells
from ..._formats.column_types import Type, joined
from ..._formats.outlines import Block, Outline, rows_between
from ..._formats.source import folded
from ..common_schema import Schema, unify
from ..decoding import as_asked, warn_of_files, with_partition, without_partition
from ..file import File
from ..indexing import in_threads
from ..staging import naming_errors
from ..windows import TokenWindows
from . import summaries
from .downloads import fetched_size, staged_size
from .index_files import REMEDY
from .settings import FetchSettings
from .summaries import Scan


class NoIndexWarning(UserWarning):
    """Remote files are downloaded only to count their rows."""


class FileBlock(NamedTuple):
    """A unit of fetching and eviction: some consecutive rows of a file."""

    file: int
    rows: int
    heap_bytes: int
    staged_bytes: int
    """The room that its source takes in the cache while it is decoded."""
    part: Block | None = None
    """Where it lies, or None if it is the whole file."""


class Catalog(NamedTuple):
    schema: Schema
    blocks: list[FileBlock]
    is_columnar: bool
    """Whether a column can be fetched without the others."""


def scan_files(
    files: Sequence[File], numbers: Sequence[int], settings: FetchSettings
) -> dict[int, Scan]:
    """Read each of these files whole, a few at a time."""
    return dict(
        in_threads(
            lambda n, progress, wait: summaries.scan(
                *_alone(files[n], settings), None, progress.advance, wait=wait
            ),
            numbers,
            remote=any(file.is_remote for file in files),
        )
    )


def _alone(file: File, settings: FetchSettings) -> tuple[File, FetchSettings]:
    """Leave out the columns that a file's folders name, which are no part of its summary."""
    parsing = without_partition(file, settings.parsing)
    return file._replace(partition=()), settings._replace(parsing=parsing)


def catalog_of(
    files: Sequence[File],
    settings: FetchSettings,
    indexed: Mapping[int, Scan] | None,
    windows: TokenWindows | None,
) -> Catalog:
    found = summaries.outlines_of([_alone(file, settings) for file in files])
    scans = dict(indexed or {})
    unknown = [n for n in range(len(files)) if found[n] is None and n not in scans]
    if indexed is None and len(far := [files[n] for n in unknown if files[n].is_remote]) > 1:
        warn_caller(
            f"{len(far):,} files, such as {far[0].path}, do not tell their row counts cheaply, so "
            "each machine downloads all of them once before the first batch. To avoid that, run "
            f'`{REMEDY}`, and pass index="index.json".',
            NoIndexWarning,
        )
    scans |= scan_files(files, unknown, settings)
    warn_of_files(files, {number: scan.warnings for number, scan in scans.items()})
    _correct_guesses(files, found, scans, settings)

    seen, blocks = {}, []
    for number, file in enumerate(files):
        outline, scan = found[number], scans.get(number)
        known = scan or outline  # a scan has seen the values, so its types are exact
        assert known is not None
        types = _types_of(file, known.types, settings)
        if outline is not None:
            own = _outlined(number, outline, windows)
        else:
            own = _scanned(number, file, scans[number], types)
        if own:
            seen[number] = types
            blocks += own
    schema = unify(files, seen, settings.parsing, settings.format_name)
    for wanted in (settings.parsing.columns or ()) if seen else ():
        if not any(name and folded(name[0]) == folded(wanted) for name in schema.types):
            raise ValueError(f"{files[blocks[0].file].path}: it has no column {wanted!r}.")
    return Catalog(schema, blocks, None not in found)


def _correct_guesses(
    files: Sequence[File],
    found: list[Outline | None],
    scans: Mapping[int, Scan],
    settings: FetchSettings,
) -> None:
    """Where footers leave a type open, widen it by the values of the first such block."""
    for number, outline in enumerate(found):
        if outline is not None and outline.guessed and outline.blocks and number not in scans:
            seen = summaries.scan(*_alone(files[number], settings), outline.blocks[0]).types
            types = {
                name: (name in seen and joined(kind, seen[name])) or kind
                for name, kind in outline.types.items()
            }
            found[number] = outline._replace(types=types)
            return


def _types_of(file: File, types: dict[Name, Type], settings: FetchSettings) -> dict[Name, Type]:
    parsing = settings.parsing
    with naming_errors(file, settings.path):
        types = with_partition(file, parsing, types, lambda value: plain_cells([value]).type)
    wanted = parsing.columns and set(map(folded, parsing.columns))
    return {
        name: as_asked(name, kind, parsing)
        for name, kind in types.items()
        if not wanted or folded(name[0]) in wanted
    }


def _outlined(number: int, outline: Outline, windows: TokenWindows | None) -> list[FileBlock]:
    parts = outline.blocks
    if windows is not None and (kind := outline.types.get(())) is not None and not kind.shape:
        # Windows may overlap, so a block has the tokens of whole windows, and shares a few.
        tokens, size, stride = sum(part.rows for part in parts), windows.size, windows.stride
        if tokens >= size:
            rows = (tokens - size) // stride + 1
            count = min(rows, -(-tokens * kind.array_type().itemsize // outlines.BLOCK_BYTES))
            edges = [rows * part // count for part in range(count + 1)]
            parts = [
                rows_between(outline, first * stride, (stop - 1) * stride + size)
                for first, stop in itertools.pairwise(edges)
            ]
    return [
        FileBlock(number, part.rows, part.heap_bytes, staged_size(part), part) for part in parts
    ]


def _scanned(number: int, file: File, scan: Scan, types: Mapping[Name, Type]) -> list[FileBlock]:
    heap = sum(size for name, size in scan.heap_bytes.items() if name in types)
    has_members = any(kind.kind == "member" for kind in types.values())
    if scan.cuts:
        parts = [Block(rows, ((start, stop),), 0) for rows, start, stop in scan.cuts]
        return [
            FileBlock(
                number,
                part.rows,
                heap * part.rows // scan.rows + has_members * fetched_size(part),
                staged_size(part),
                part,
            )
            for part in parts
        ]
    staged = max(0, file.size) * file.is_remote + scan.plain_size * (scan.plain_size != file.size)
    whole = FileBlock(number, scan.rows, heap + has_members * scan.plain_size, staged)
    return [whole] if scan.rows else []
