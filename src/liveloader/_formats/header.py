"""Finding a delimited file's delimiter and header from its first lines."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from .._util.messages import name_key
from .lines import LINE_COST, MAX_VALUES, TooLarge
from .numerals import LIKE_A_NUMBER, MISSING
from .source import MAX_COLUMNS, Malformed, Parsing, folded

_HEAD_LINES, _FEWEST_HEAD_LINES, _HEAD_SIZE = 200, 4, 4 << 20
_DELIMITERS = ",;\t|"
_VALUE = re.compile(
    rf"{LIKE_A_NUMBER}|(?i:true|false|nan)$|\d{{4}}-\d\d-\d\d|([-+]?\d[-+\d.eE]* +)+[-+\d.eE]+$"
)
_PERIOD = re.compile(r"(1[89]|20)\d\d(-\d\d-\d\d)?|2100")
"""A year or a date, such as names a column of a wide table."""
_MISSING = frozenset(map(str.upper, MISSING))
_FAILED_NUMBER = re.compile(r"[-+]?inf(inity)?|#(DIV/0!|VALUE!|REF!|NUM!|NAME\?)", re.IGNORECASE)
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
    doubt: str = ""
    """A warning, if the header could also be a row of data."""


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell.strip()]

    def width(self) -> int:
        """Return the number of cells up to the last that is not blank."""
        return len(self.cells) if self.cells[-1].strip() else self.filled()[-1] + 1


def is_value(cell: str) -> bool:
    """Return whether a cell looks like a number, a truth value or a date."""
    return bool(_VALUE.match(cell.strip()))


def is_blank(line: str) -> bool:
    return not line.strip(" \t\n,;")


def read_head(lines: Iterator[str], parsing: Parsing) -> list[str]:
    """Take the first lines, from which `find_header` works. Long ones make them fewer."""
    head = list(itertools.islice(lines, parsing.skip_lines or 0))
    size = count = 0
    for line in lines:
        head.append(line)
        size, count = size + len(line) + LINE_COST, count + bool(count or not is_blank(line))
        if count > _HEAD_LINES or (size > _HEAD_SIZE and not 0 < count < _FEWEST_HEAD_LINES):
            break
    return head


def find_header(head: Sequence[str], usual_delimiter: str, parsing: Parsing) -> Header | None:
    """Detect the dialect and column names from a file's first lines, or return None if blank."""
    skipped, delimiter = parsing.skip_lines or 0, parsing.delimiter
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        skipped, delimiter = max(skipped, 1), delimiter or hint[1]
    delimiter = delimiter or _find_delimiter(head, skipped, usual_delimiter, parsing)
    dialect = Dialect(delimiter, parsing.quoted, parsing.escape)
    rows = _rows(head, skipped, dialect)
    if delimiter == " " or _is_spaced(rows, delimiter):
        rows = _rows(head, skipped, dialect := dialect._replace(spaced=True))
    if parsing.names is not None:
        return Header(dialect, list(parsing.names), skipped)
    if not rows:
        return None
    usual_length = _usual_length(rows)
    width = max(row.width() for row in rows if len(row.cells) == usual_length)
    place = 0 if parsing.skip_lines is not None else _header_place(rows, width)
    header, doubt = rows[place], ""
    if parsing.skip_lines is None and _numbers_as_names(rows[place:]) == "likely":
        doubt = (
            f"the row {name_key(header.cells)} is taken for its header, though it has a number. "
            f"If it is, pass skip_lines={header.first_line - 1}; if it is data, names=[...]."
        )
    cells = header.cells[: max(width, header.width())]
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(cells)]
    return Header(dialect, _distinct(names), header.last_line, doubt)


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the repeats of a name as pandas does: a, a.1, a.2."""
    taken, repeats, distinct = set(map(folded, names)), dict[str, int](), []
    for name in names:
        own = name
        while name in repeats and folded(own) in taken:
            repeats[name] += 1
            own = f"{name}.{repeats[name]}"
        repeats.setdefault(name, 0)
        taken.add(folded(own))
        distinct.append(own)
    return distinct


def _rows(head: Sequence[str], skipped: int, dialect: Dialect) -> list[_Row]:
    """Parse the non-blank rows leniently. Malformed ones are reported when the file is read."""
    for number, line in enumerate(head[skipped:], skipped + 1):
        if len(line) > MAX_VALUES and line.count(dialect.delimiter) > MAX_VALUES:
            raise too_many_cells(dialect, number)
    reader, rows, first = dialect.reader(head[skipped:], strict=False), [], skipped + 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise too_many_cells(dialect, first)
            rows.append(_Row(first, skipped + reader.line_num, cells))
            first = skipped + reader.line_num + 1
    return [row for row in rows if "".join(row.cells).strip()]


def too_many_cells(dialect: Dialect, line: int) -> TooLarge:
    return TooLarge(
        f"its row is beyond the limit of {MAX_COLUMNS:,} columns, or of {MAX_VALUES:,} times "
        f"{dialect.delimiter!r} with those in quotes. Save such rows as arrays, in .npy or "
        "Parquet; or if that is not the delimiter, pass delimiter=.",
        line,
    )


def _usual_length(rows: Sequence[_Row]) -> int:
    """Return the most common cell count in the later half of the rows, which holds no title."""
    return statistics.mode(len(row.cells) for row in rows[(len(rows) - 1) // 2 :])


def _is_spaced(rows: Sequence[_Row], delimiter: str) -> bool:
    seconds = [row.cells[1] for row in rows if len(row.cells) > 1 and row.cells[1].strip()]
    # Some programs put no space before a quote, which a cell with the delimiter in it had.
    seconds = [cell for cell in seconds if delimiter not in cell]
    return len(seconds) > 1 and all(cell.startswith(" ") for cell in seconds)


def _find_delimiter(head: Sequence[str], skipped: int, usual: str, parsing: Parsing) -> str:
    """Return the delimiter that splits most rows evenly. Ties go to the longest final streak."""
    scores, fallback = {}, usual
    for delimiter in _DELIMITERS:
        try:
            rows = _rows(head, skipped, Dialect(delimiter, parsing.quoted, parsing.escape, True))
        except TooLarge:
            fallback = delimiter  # so that the error names it, unless another one fits
            continue
        length = len(parsing.names) if parsing.names else _usual_length(rows) if rows else 0
        fits = [len(row.cells) == length for row in rows]
        if length > 1 and any(fits):
            scores[delimiter] = sum(fits), [*reversed(fits), False].index(False)
    best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
    if len(best) > 1 and not (usual == "\t" and usual in best):
        raise Malformed(
            f"its cells could be separated by {best[0]!r} or by {best[1]!r}. Pass delimiter=."
        )
    return best[0] if len(best) == 1 else usual if best else fallback


def _header_place(rows: Sequence[_Row], width: int) -> int:
    """Find the first row that names every column, bar the first, which may be pandas' index."""
    named = set(range(1, width))
    place = next((n for n, row in enumerate(rows) if named <= set(row.filled())), len(rows))
    if _heads_numbers(rows[place + 1 :]) and _follows_a_gap(rows, place + 1):
        # The title had a cell for each column, unless every row is followed by an empty one.
        place += _could_be_names(rows[place + 1]) or not _follows_a_gap(rows, place + 2)
    table = rows[place:]
    could_be = table and (_could_be_names(table[0]) or _numbers_as_names(table))
    if could_be and not _has_rival_header(table):
        are_short = all(2 * len(row.filled()) <= width for row in rows[:place])
        if not place or _follows_a_gap(rows, place) or (are_short and _heads_numbers(table)):
            return place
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
    """Return whether the first row is of names, one of which stands above mostly numbers."""
    if len(rows) < 2:
        return False
    return _has_word_above_numbers(rows) if _could_be_names(rows[0]) else _heads_periods(rows)


def _columns(rows: Sequence[_Row]) -> Iterator[tuple[str, ...]]:
    return itertools.zip_longest(*(map(str.strip, row.cells) for row in rows), fillvalue="")


def _has_word_above_numbers(rows: Sequence[_Row]) -> bool:
    return any(
        any(map(str.isalpha, name))
        and name.upper() not in _MISSING
        and not _FAILED_NUMBER.fullmatch(name)
        and not is_value(name)
        and 2 * sum(map(is_value, cells)) > len(cells)
        for name, *cells in _columns(rows)
    )


def _heads_periods(rows: Sequence[_Row]) -> bool:
    """Return whether the first row has a series of years or dates, and few rows below have any."""
    places = [place for place, cell in enumerate(rows[0].cells) if is_value(cell)]
    spelled = ([cell.strip() for cell in row.cells] for row in rows)
    first, *others = ([row[place] for place in places if place < len(row)] for row in spelled)
    return (
        len(first) > 1
        and all(map(_PERIOD.fullmatch, first))
        and sorted(set(first)) in (first, first[::-1])
        and all(abs(int(a[:4]) - int(b[:4])) <= 10 for a, b in itertools.pairwise(first))
        and 10 * sum(all(map(_PERIOD.fullmatch, row)) for row in others) <= len(others)
    )


def _numbers_as_names(rows: Sequence[_Row]) -> Literal["sure", "likely"] | None:
    """Return how sure it is that the numbers in the first row are names, as in `country,2018`."""
    if _could_be_names(rows[0]) or _heads_numbers(rows[1:]):
        return None
    if _heads_periods(rows):
        return "sure" if len(rows) > 1 else "likely"
    is_sure = True
    for name, *below in _columns(rows):
        if not is_value(name):
            continue
        cells = [cell for cell in below if cell.upper() not in _MISSING]
        periods = sum(bool(_PERIOD.fullmatch(cell)) for cell in cells)
        if not _PERIOD.fullmatch(name) or 2 * periods >= len(cells):
            return None
        is_sure &= not periods and not (name.isdigit() and any(map(str.isdigit, cells)))
    return "sure" if is_sure or _has_word_above_numbers(rows) else "likely"


def _could_be_names(row: _Row) -> bool:
    """Return whether a row could be column names: words, or pandas' default 0, 1, 2, ..."""
    values = [cell.strip() for cell in row.cells if is_value(cell)]
    return not values or (len(values) > 2 and values == list(map(str, range(len(values)))))
