"""Readers of files with a sample on each line: plain text and JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .cells import Chunk, plain_cells
from .lines import blocks_of, lines_of
from .source import MAX_NESTING, Malformed, SourceFile, folded, too_deep


def _numbered_blocks(source: SourceFile, *, keep_blank: bool) -> Iterator[list[tuple[int, str]]]:
    first, skipped = 1, source.parsing.skip_lines or 0
    for block in blocks_of(lines_of(source)):
        numbered = enumerate(block, first)
        kept = [(n, line) for n, line in numbered if n > skipped and (keep_blank or line.strip())]
        if kept:
            yield kept
        first += len(block)


def read_txt(source: SourceFile) -> Iterator[Chunk]:
    for block in _numbered_blocks(source, keep_blank=source.parsing.keep_blank_lines):
        yield {(): plain_cells([line.removesuffix("\n") for _, line in block])}


def read_jsonl(source: SourceFile) -> Iterator[Chunk]:
    columns = _Columns()
    for block in _numbered_blocks(source, keep_blank=False):
        rows = [columns.respelled(_parse(line, number)) for number, line in block]
        numbers = [number for number, _ in block]
        yield {
            (name,): plain_cells([row.get(name) for row in rows], numbers)
            for name in filter(source.wants, columns.names)
        }
    if columns.names:
        source.select(columns.names)


class _Columns:
    """The JSON keys seen so far. Keys that differ only in case merge, unless a line has both."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._spellings: dict[str, str] = {}

    def respelled(self, row: dict[str, Any]) -> dict[str, Any]:
        if row.keys() <= self.names.keys():
            return row
        respelled: dict[str, Any] = {}
        for key, value in row.items():
            first = self._spellings.setdefault(folded(key), key)
            name = key if key in self.names or first in row or first in respelled else first
            self.names[name], respelled[name] = None, value
        return respelled


def _parse(line: str, number: int) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except RecursionError:
        raise too_deep(number) from None
    except ValueError as error:
        problem = f"{error.msg}, at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[attr-defined]
        raise Malformed(
            f"it is not valid JSON ({problem}). JSON Lines has one whole object on each line.",
            number,
        ) from None
    if not isinstance(row, dict) or not row:
        found = "an empty object" if row == {} else f"a {type(row).__name__}"
        raise Malformed(f"it holds {found}, but each line should be an object with keys.", number)
    if line.count("[") + line.count("{") > MAX_NESTING and _is_too_deep(row):
        raise too_deep(number)
    return row


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True
