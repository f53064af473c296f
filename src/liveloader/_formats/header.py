"""Finding a delimited file's delimiter and header from its first lines."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._util.messages import name_key
from .numerals import LIKE_A_NUMBER, MISSING
from .source import Malformed, Parsing

HEAD_LINES = 200
_DELIMITERS = ",;\t|"
_VALUE = re.compile(
    rf"{LIKE_A_NUMBER}|(?i:true|false|nan)$|\d{{4}}-\d\d-\d\d|([-+]?\d[-+\d.eE]* +)+[-+\d.eE]+$"
)
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    escape: str | None
    spaced: bool = False
    """Whether a space follows each delimiter in the file."""

    def reader(self, lines: Iterable[str], *, strict: bool) -> Any:
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        options = {"skipinitialspace": self.spaced, "strict": strict, "quoting": quoting}
        return csv.reader(lines, delimiter=self.delimiter, escapechar=self.escape, **options)  # type: ignore[arg-type]


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]
    lines: int
    """The number of lines above the first row of data."""


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell.strip()]

    def width(self) -> int:
        """Return the number of cells up to the last that is not blank."""
        return len(self.cells) if self.cells[-1].strip() else self.filled()[-1] + 1


def find_header(head: Sequence[str], usual_delimiter: str, parsing: Parsing) -> Header | None:
    """Detect the dialect and column names from a file's first lines, or return None if blank."""
    skipped, delimiter = parsing.skip_lines or 0, parsing.delimiter
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        skipped, delimiter = max(skipped, 1), delimiter or hint[1]
    delimiter = delimiter or _find_delimiter(head, skipped, usual_delimiter, parsing)
    dialect = Dialect(delimiter, parsing.quoted, parsing.escape)
    rows = _rows(head, skipped, dialect)
    if delimiter == " " or _is_spaced(rows):
        rows = _rows(head, skipped, dialect := dialect._replace(spaced=True))
    if parsing.names is not None:
        return Header(dialect, list(parsing.names), skipped)
    if not rows:
        return None
    usual_length = _usual_length(rows)
    width = max(row.width() for row in rows if len(row.cells) == usual_length)
    header = rows[0] if parsing.skip_lines is not None else _header_row(rows, width)
    cells = header.cells[: max(width, header.width())]
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(cells)]
    return Header(dialect, names, header.last_line)


def _rows(head: Sequence[str], skipped: int, dialect: Dialect) -> list[_Row]:
    """Parse the non-blank rows leniently. Malformed ones are reported when the file is read."""
    reader, rows, first = dialect.reader(head[skipped:], strict=False), [], skipped + 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            rows.append(_Row(first, skipped + reader.line_num, cells))
            first = skipped + reader.line_num + 1
    return [row for row in rows if "".join(row.cells).strip()]


def _usual_length(rows: Sequence[_Row]) -> int:
    """Return the most common cell count in the later half of the rows, which holds no title."""
    return statistics.mode(len(row.cells) for row in rows[(len(rows) - 1) // 2 :])


def _is_spaced(rows: Sequence[_Row]) -> bool:
    seconds = [row.cells[1] for row in rows if len(row.cells) > 1 and row.cells[1].strip()]
    return len(seconds) > 1 and all(cell.startswith(" ") for cell in seconds)


def _find_delimiter(head: Sequence[str], skipped: int, usual: str, parsing: Parsing) -> str:
    """Return the delimiter that splits most rows evenly. Ties go to the longest final streak."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _rows(head, skipped, Dialect(delimiter, parsing.quoted, parsing.escape, spaced=True))
        length = len(parsing.names) if parsing.names else _usual_length(rows) if rows else 0
        fits = [len(row.cells) == length for row in rows]
        if length > 1 and any(fits):
            scores[delimiter] = sum(fits), [*reversed(fits), False].index(False)
    best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
    if len(best) > 1 and not (usual == "\t" and usual in best):
        raise Malformed(
            f"its cells could be separated by {best[0]!r} or by {best[1]!r}. Pass delimiter=."
        )
    return best[0] if len(best) == 1 else usual


def _header_row(rows: Sequence[_Row], width: int) -> _Row:
    """Return the first row that names every column, bar the first, which may be pandas' index."""
    named = set(range(1, width))
    place = next((n for n, row in enumerate(rows) if named <= set(row.filled())), len(rows))
    if _heads_numbers(rows[place + 1 :]) and _follows_a_gap(rows, place + 1):
        place += 1  # the title had a cell for each column
    if place < len(rows) and _could_be_names(rows[place]) and not _has_rival_header(rows[place:]):
        are_short = all(2 * len(row.filled()) <= width for row in rows[:place])
        if not place or _follows_a_gap(rows, place) or (are_short and _heads_numbers(rows[place:])):
            return rows[place]
    line = rows[0].first_line
    raise Malformed(
        f"it is not clear whether {name_key(rows[0].cells)} is the header of its {width} columns. "
        f"If so, pass skip_lines={line - 1}; if not, the number of lines above the header, or "
        "names=[...] if there is none. If the columns are miscounted, pass delimiter=.",
        line,
    )


def _follows_a_gap(rows: Sequence[_Row], place: int) -> bool:
    return rows[place].first_line > rows[place - 1].last_line + 1


def _has_rival_header(rows: Sequence[_Row]) -> bool:
    """Return whether the second row is as likely to be the header as the first."""
    if len(rows) < 3 or not _could_be_names(rows[1]):
        return False
    is_set_apart = _follows_a_gap(rows, 1) and not _follows_a_gap(rows, 2)
    return is_set_apart or (len(rows[1].cells) > 1 and _heads_numbers(rows[1:]) and len(rows) > 3)


def _heads_numbers(rows: Sequence[_Row]) -> bool:
    """Return whether the first row is of words, one of which stands above mostly numbers."""
    if len(rows) < 2 or not _could_be_names(rows[0]):
        return False
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    return any(
        any(map(str.isalpha, name))
        and name.strip().upper() not in map(str.upper, MISSING)
        and 2 * sum(bool(_VALUE.match(cell.strip())) for cell in cells) > len(cells)
        for name, *cells in columns
    )


def _could_be_names(row: _Row) -> bool:
    """Return whether a row could be column names: words, or pandas' default 0, 1, 2, ..."""
    values = [cell for cell in map(str.strip, row.cells) if _VALUE.match(cell)]
    return not values or (len(values) > 2 and values == list(map(str, range(len(values)))))
