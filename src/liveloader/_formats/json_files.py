"""The reader of .json files, which hold an array of objects, or one object after another."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from .cells import Chunk
from .json_records import Record, check_nesting, chunks_of, describe, scan_value, shown_keys
from .lines import MAX_LINE, MAX_VALUES, TextFile, TooLarge, too_long
from .source import MAX_NESTING, Malformed, SourceFile, too_deep
from .text import read_jsonl

_READ = 1 << 18
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_NOT_SPACE = re.compile(r"[^ \t\n]")
_decode = json.JSONDecoder().raw_decode
_LAYOUTS = "A .json file is read as an array of objects, or as one object on each line."
_NOT_DATA = "If it is not data, narrow the glob."


def read_json(source: SourceFile) -> Iterator[Chunk]:
    with TextFile(source) as file:
        values = _JsonValues(file, source)
        start = values.peek()
        is_lines = start != "[" and (start != "{" or _has_lines(values, source))
    if is_lines:
        return read_jsonl(source)
    return chunks_of(functools.partial(_array if start == "[" else _sequence, source), source)


def _has_lines(values: _JsonValues, source: SourceFile) -> bool:
    """Return whether objects take a line each. Raise if there is only one, and it is no row."""
    line = values.line
    try:
        first = values.record()[2]
    except TooLarge:
        raise Malformed(
            f"its first JSON object is beyond the limits on a row: {MAX_LINE:,} characters and "
            f"{MAX_VALUES:,} values. {_LAYOUTS} If the rows are inside that object, as in COCO's "
            "annotations, pass a reader= that returns them.",
            line,
        ) from None
    is_one_line = values.line == line
    if values.peek():
        return is_one_line
    # Programs that write lines end the last one, and json.dump does not.
    is_ended = values.line > line
    tables = [key for key, value in first.items() if _is_table(value)]
    is_columns = len(first) > 1 and all(isinstance(value, dict | list) for value in first.values())
    if not is_one_line or (not is_ended and (tables or is_columns)):
        raise _document_error(first, tables, is_one_line)
    if tables or not is_ended:
        source.warn(
            "it holds a single JSON object, which is taken for one row. If that is right, pass "
            f'format="jsonl". If its rows are inside the object, pass a reader=. {_NOT_DATA}'
        )
    return True


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _document_error(document: dict[str, Any], tables: list[str], is_one_line: bool) -> Malformed:
    remedy = 'Pass a reader= that returns its rows, or save it so (in pandas, orient="records").'
    if tables:
        key = max(tables, key=lambda key: len(document[key]))
        remedy = f"For the rows in {key!r}, pass reader=lambda p: json.load(open(p))[{key!r}]."
    return Malformed(
        f"it holds a single JSON object, with the keys {shown_keys(document) or 'missing'}. "
        f"{_LAYOUTS} {remedy} {_NOT_DATA}" + ' If it is one row, pass format="jsonl".' * is_one_line
    )


def _sequence(source: SourceFile) -> Iterator[Record]:
    with TextFile(source) as file:
        values = _JsonValues(file, source)
        while values.peek():
            yield values.record()


def _array(source: SourceFile) -> Iterator[Record]:
    with TextFile(source) as file:
        values = _JsonValues(file, source)
        values.skip("[")
        is_closed = values.skip("]")
        while not is_closed:
            yield values.record()
            if not (values.skip(",") or (is_closed := values.skip("]"))):
                raise values.invalid("Expecting ',' or ']'")
        if values.peek():
            raise Malformed(f"more follows the end of its array. {_LAYOUTS}", values.line)


class _JsonValues:
    """A position in JSON text, from which one value at a time is read and parsed."""

    def __init__(self, file: TextFile, source: SourceFile) -> None:
        self._file, self._text, self._place = file, "", 0
        self.line, self._column = 1, 1
        """The line of the position, and the column at which `_text` starts."""
        for _ in zip(range(source.parsing.skip_lines or 0), file, strict=False):
            self.line += 1

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._place)):
            self._move(len(self._text))
            if not self._read_on():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        """Move past `mark` if it comes next, and return whether it did."""
        is_next = self.peek() == mark
        self._place += is_next
        return is_next

    def record(self) -> Record:
        self.peek()
        value, end = self._parse()
        line, text = self.line, self._text[self._place : end]
        if not isinstance(value, dict):
            raise Malformed(
                f"it holds {describe(value)} where an object should be. {_LAYOUTS} For other "
                f"rows, pass reader=lambda p: json.load(open(p)). {_NOT_DATA}",
                line,
            )
        if len(text) > MAX_LINE:
            raise too_long(line)
        if text.count("[") + text.count("{") > MAX_NESTING:
            check_nesting(value, line)
        self._move(end)
        return line, len(text), value

    def invalid(self, problem: str) -> Malformed:
        """Return the error for text that is not JSON at the position."""
        where = f"at column {self._column_at_place()}" if self.peek() else "at the end of the file"
        return Malformed(f"it is not valid JSON ({problem}, {where}).", self.line)

    def _parse(self) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self._text, self._place)
            except RecursionError:
                raise too_deep(self.line) from None
            except json.JSONDecodeError as error:
                problem, place = error.msg.removesuffix(" at"), error.pos
            except ValueError as error:  # an integer of thousands of digits
                raise self.invalid(str(error)) from None
            offset = place - self._place
            is_cut = place + _LONGEST_TOKEN >= len(self._text) or problem.startswith("Unterminated")
            if not (is_cut and self._read_on()):
                self._move(self._place + offset)
                raise self.invalid(problem)
            # A value that may be beyond the limits is measured before it is parsed again.
            while len(self._text) > MAX_VALUES and not scan_value(self._text, self.line):
                if len(self._text) > MAX_LINE:
                    raise too_long(self.line)
                if not self._read_on():
                    break

    def _move(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place

    def _column_at_place(self) -> int:
        last = self._text.rfind("\n", 0, self._place)
        return self._place - last if last >= 0 else self._column + self._place

    def _read_on(self) -> bool:
        """Drop the text before the position, add more, and return whether there was any."""
        rest = self._text[self._place :]
        size = max(_READ, min(len(rest), MAX_VALUES))  # so what follows a value is within limits
        more = self._file.read(size, self.line + rest.count("\n"))
        self._column, self._text, self._place = self._column_at_place(), rest + more, 0
        return bool(more)
