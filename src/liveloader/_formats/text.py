"""Readers of files with a sample on each line: plain text and JSON Lines."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from .cells import Chunk, plain_cells
from .json_records import Record, check_nesting, chunks_of, describe, scan_value
from .lines import MAX_VALUES, MIXED_ENDINGS, TextFile, blocks_of
from .source import MAX_NESTING, Malformed, SourceFile, too_deep

_SAMPLE = 1 << 18
_LONE_CR = re.compile(r"\r(?!\r?\n)")


def read_txt(source: SourceFile) -> Iterator[Chunk]:
    first, skipped = 1, source.parsing.skip_lines or 0
    keep_blank = source.parsing.keep_blank_lines
    with TextFile(source, None if _ends_lines_with_cr(source) else "\n") as file:
        stray = 0
        for block in blocks_of(file):
            lines = [line.rstrip("\r\n") for line in block[max(0, skipped + 1 - first) :]]
            first += len(block)
            if not stray and "\r" in "".join(lines):
                stray = first - len(lines) + ["\r" in line for line in lines].index(True)
            if kept := lines if keep_blank else [line for line in lines if line.strip()]:
                yield {(): plain_cells(kept)}
        if file.mixes_endings():
            source.warn(MIXED_ENDINGS)
        if stray:
            source.warn(
                f"a carriage return inside line {stray} is kept as part of it, since most lines "
                "end in a line feed. If it should end the line, replace it with one."
            )


def _ends_lines_with_cr(source: SourceFile) -> bool:
    """Return whether lone carriage returns outnumber line feeds, as in old Macs' files."""
    with TextFile(source, "") as file:
        sample = file.read(_SAMPLE, 1)
    return len(_LONE_CR.findall(sample)) > sample.count("\n")


def read_jsonl(source: SourceFile) -> Iterator[Chunk]:
    return chunks_of(functools.partial(_records, source), source)


def _records(source: SourceFile) -> Iterator[Record]:
    skipped = source.parsing.skip_lines or 0
    with TextFile(source) as file:
        for number, line in enumerate(file, 1):
            if number > skipped and not line.isspace():
                yield number, len(line), _parse(line, number)


def _parse(line: str, number: int) -> dict[str, Any]:
    if len(line) > MAX_VALUES:
        scan_value(line, number)
    try:
        row = json.loads(line)
    except RecursionError:
        raise too_deep(number) from None
    except ValueError as error:
        problem = f"{error.msg}, at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[attr-defined]
        raise _line_error(f"it is not valid JSON ({problem})", line, number) from None
    if not isinstance(row, dict):
        raise _line_error(f"it holds {describe(row)}", line, number)
    if line.count("[") + line.count("{") > MAX_NESTING:
        check_nesting(row, number)
    return row


def _line_error(problem: str, line: str, number: int) -> Malformed:
    advice, start = "", line.lstrip()[0]
    if number == 1 and (start == "[" or line.strip() == "{"):
        advice = ' For an array of objects, or indented ones, pass format="json".'
    elif number == 1 and start != "{":
        advice = " If lines stand above the data, pass skip_lines=."
    return Malformed(f"{problem}. JSON Lines has one whole object on each line.{advice}", number)
