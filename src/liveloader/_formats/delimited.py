"""Readers of CSV and TSV files.

pyarrow splits the blocks that have no quotes. The standard library's reader takes the others, since
it refuses a misplaced quote, which pyarrow drops, and it counts the lines within quotes.
"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from .cells import Chunk
from .header import HEAD_LINES, Header, find_header
from .lines import MAX_LINE, blocks_of, lines_of
from .numerals import Notation
from .source import Malformed, SourceFile, folded

_OTHER_MARK = {",": ".", ".": ","}
_Block = tuple[Sequence[Any], Sequence[int], int]
"""A block's columns, the line on which each row starts, and the line after the block."""


def read_tsv(source: SourceFile) -> Iterator[Chunk]:
    return read_csv(source, "\t")


def read_csv(source: SourceFile, usual_delimiter: str = ",") -> Iterator[Chunk]:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    parsing, lines = source.parsing, lines_of(source)
    head = list(itertools.islice(lines, parsing.skip_lines or 0))
    for line in lines:
        head.append(line)
        if line.strip(" \t\n,;"):
            break
    head += itertools.islice(lines, HEAD_LINES)
    if (header := find_header(head, usual_delimiter, parsing)) is None:
        return
    places = {name: header.names.index(name) for name in source.select(header.names)}
    as_text = set(map(folded, parsing.text_columns))
    numeric = [place for name, place in places.items() if folded(name) not in as_text]
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    usual_mark = None if header.dialect.delimiter == ";" else "."
    decimal = parsing.decimal or _OTHER_MARK.get(parsing.thousands or "", usual_mark)
    notation = Notation(decimal, parsing.thousands, parsing.missing)

    rest, first = itertools.chain(head[header.lines :], lines), header.lines + 1
    for block in blocks_of(rest):
        split = _split_with_arrow(block, first, header)
        columns, numbers, first = split or _split_with_csv(block, rest, first, header)
        if numbers and notation.decimal is None:
            notation.find_decimal([columns[place] for place in numeric], numbers)
        if numbers:
            yield {(name,): notation.cells(columns[n], numbers) for name, n in places.items()}


def _split_with_arrow(block: list[str], first: int, header: Header) -> _Block | None:
    """Split a block into columns with pyarrow, or return None unless each line is a plain row."""
    (delimiter, quoted, escape, spaced), text = header.dialect, "".join(block)
    blank = f" \t\n{delimiter}"
    if spaced or escape or (quoted and '"' in text) or not all(line.strip(blank) for line in block):
        return None
    names, data = [str(place) for place in range(len(header.names))], text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data), column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    return columns, range(first, first + len(block)), first + len(block)


def _split_with_csv(block: list[str], rest: Iterator[str], first: int, header: Header) -> _Block:
    """Split a block into columns with `csv`, reading on in `rest` to close a last row's quote."""
    reader = header.dialect.reader(itertools.chain(block, rest), strict=True)
    rows, numbers, width = [], [], len(header.names)
    while reader.line_num < len(block):
        line = first + reader.line_num
        try:
            cells = next(reader)
        except csv.Error as error:
            raise Malformed(
                f"a quote is out of place or never closed ({error}). If quotes are ordinary "
                "characters in this file, pass quoted=False; if a backslash marks such ones, as "
                'in Spark\'s files, escape="\\\\".',
                line,
            ) from None
        if not "".join(cells).strip() and not (width == 1 and cells == [""]):
            continue
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            raise Malformed(
                f"it has {len(cells)} cells separated by {header.dialect.delimiter!r}, but there "
                f"are {width} columns. Repair the line; or if the columns are miscounted, pass "
                "delimiter= or skip_lines=.",
                line,
            )
        rows.append(cells[:width])
        numbers.append(line)
    columns = [pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)]
    return columns, numbers, first + reader.line_num
