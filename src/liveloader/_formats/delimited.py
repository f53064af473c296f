"""Readers of CSV and TSV files.

pyarrow splits the blocks that have no quotes. The standard library's reader takes the others, since
it refuses a misplaced quote, which pyarrow drops, and it counts the lines within quotes.
"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from .cells import Chunk
from .header import Header, find_header, is_blank, is_value, read_head, too_many_cells
from .lines import MAX_LINE, MAX_VALUES, MIXED_ENDINGS, TextFile, blocks_of
from .numerals import Notation
from .source import Malformed, SourceFile, folded

_OTHER_MARK = {",": ".", ".": ","}
_SAMPLED_LINES = 20
_Block = tuple[Sequence[Any], Sequence[int]]
"""A block's columns, and the line on which each row starts."""


def read_tsv(source: SourceFile) -> Iterator[Chunk]:
    return read_csv(source, "\t")


def read_csv(source: SourceFile, usual_delimiter: str = ",") -> Iterator[Chunk]:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    with TextFile(source) as file:
        lines = iter(file)
        head = read_head(lines, source.parsing)
        if header := find_header(head, usual_delimiter, source.parsing):
            rest = itertools.chain(head[header.lines :], lines)
            yield from _chunks(source, header, _Splitter(file, rest, header, source))
        elif not all(map(is_blank, lines)):
            raise Malformed(f"it starts with {len(head):,} blank lines. Pass skip_lines=.")


def _chunks(source: SourceFile, header: Header, blocks: Iterable[_Block]) -> Iterator[Chunk]:
    if header.doubt:
        source.warn(header.doubt)
    parsing, all_places = source.parsing, {name: n for n, name in enumerate(header.names)}
    places = {name: all_places[name] for name in source.select(header.names)}
    as_text = set(map(folded, parsing.text_columns))
    numeric = [place for name, place in places.items() if folded(name) not in as_text]
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    usual_mark = None if header.dialect.delimiter == ";" else "."
    decimal = parsing.decimal or _OTHER_MARK.get(parsing.thousands or "", usual_mark)
    notation = Notation(decimal, parsing.thousands, parsing.missing)

    for columns, lines in blocks:
        if notation.decimal is None:
            notation.find_decimal([columns[place] for place in numeric], lines)
        yield {(name,): notation.cells(columns[n], lines) for name, n in places.items()}


class _Splitter:
    """The lines below a header, split into columns block by block."""

    def __init__(
        self, file: TextFile, lines: Iterator[str], header: Header, source: SourceFile
    ) -> None:
        self._file, self._lines, self._warn = file, lines, source.warn
        self._dialect, self._width = header.dialect, len(header.names)
        self._first = header.lines + 1
        """The number of the next block's first line."""
        self._has_joined_rows = False

    def __iter__(self) -> Iterator[_Block]:
        for block in blocks_of(self._lines):
            columns, numbers = self._with_arrow(block) or self._with_csv(block)
            if numbers:
                yield columns, numbers
        # With more columns, a row that a carriage return splits is an error.
        if self._width == 1 and self._file.mixes_endings():
            self._warn(MIXED_ENDINGS)

    def _with_arrow(self, block: list[str]) -> _Block | None:
        """Split a block with pyarrow, or return None unless each line is a plain row."""
        delimiter, quoted, escape, spaced = self._dialect
        if spaced or escape or block[-1].count(delimiter) != self._width - 1:
            return None
        text, blank = "".join(block), f" \t\n{delimiter}"
        if (quoted and '"' in text) or not all(line.strip(blank) for line in block):
            return None
        names, data = [str(place) for place in range(self._width)], text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data), column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid:
            return None
        first, self._first = self._first, self._first + len(block)
        return [column.combine_chunks() for column in table.columns], range(first, self._first)

    def _with_csv(self, block: list[str]) -> _Block:
        """Split a block with `csv`, reading on to close a last row's quote."""
        last = self._limited(itertools.chain(block[-1:], self._lines))
        reader = self._dialect.reader(itertools.chain(block[:-1], last), strict=True)
        rows, numbers, width, delimiter = [], [], self._width, self._dialect.delimiter
        while (done := reader.line_num) < len(block):
            line = self._first + done
            try:
                cells = next(reader)
            except OverflowError:
                raise too_many_cells(self._dialect, line) from None
            except csv.Error as error:
                raise Malformed(
                    f"a quote is out of place or never closed ({error}). If quotes are ordinary "
                    "characters in this file, pass quoted=False; if a backslash marks such ones, "
                    'as in Spark\'s files, escape="\\\\".',
                    line,
                ) from None
            if not "".join(cells).strip() and not (width == 1 and cells == [""]):
                continue
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                raise self._width_error(cells, line, reader.line_num - done)
            if reader.line_num > done + 1 and block[done].count(delimiter) >= width - 1:
                self._check_quotes(cells[:width], line, reader.line_num - done)
            rows.append(cells[:width])
            numbers.append(line)
        self._first += reader.line_num
        return [pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)], numbers

    def _limited(self, lines: Iterable[str]) -> Iterator[str]:
        """Pass on the lines of a block's last row, the only one that can be of any size."""
        count = 0
        for line in lines:
            if (count := count + line.count(self._dialect.delimiter)) > MAX_VALUES:
                raise OverflowError  # the caller knows the row's first line
            yield line

    def _width_error(self, cells: list[str], line: int, spanned: int) -> Malformed:
        cause = ""
        if spanned > 1 and self._dialect.quoted:
            cause = f" Quotes join {spanned} lines here; if they should not, pass quoted=False."
        elif self._file.mixes_endings():
            cause = f" Also, {MIXED_ENDINGS}"
        return Malformed(
            f"it has {len(cells)} cells separated by {self._dialect.delimiter!r}, but there are "
            f"{self._width} columns. Repair the line; or if the columns are miscounted, pass "
            f"delimiter= or skip_lines=.{cause}",
            line,
        )

    def _check_quotes(self, cells: list[str], line: int, spanned: int) -> None:
        may_warn = self._dialect.quoted and not self._has_joined_rows
        if may_warn and _joins_rows(cells, self._dialect.delimiter):
            self._has_joined_rows = True
            self._warn(
                f"quotes join lines {line} to {line + spanned - 1} into one row, though they look "
                "like a row each. If quotes are ordinary characters here, pass quoted=False."
            )


def _joins_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether most of a row's lines after the first look like whole rows themselves."""
    place = next((place for place, cell in enumerate(cells) if "\n" in cell), None)
    # A quote within the cell was doubled, so its writer did quote cells.
    if place is None or len(cells) == 1 or '"' in cells[place]:
        return False
    lines = delimiter.join(cells).split("\n", _SAMPLED_LINES + 1)[1 : _SAMPLED_LINES + 1]
    lines = [line for line in lines if line.strip()]

    def is_row(line: str) -> bool:
        is_prose = delimiter in ",;" and f"{delimiter} " in line
        if is_prose or len(own := line.split(delimiter)) != len(cells):
            return False
        filled = [n for n, cell in enumerate(own) if n != place and cell.strip()]
        alike = (is_value(own[n]) == is_value(cells[n]) or not cells[n].strip() for n in filled)
        return bool(filled) and all(alike)

    return 2 * sum(map(is_row, lines)) > len(lines)
