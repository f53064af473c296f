"""Type inference for text cells. A column is numeric only if every cell parses without loss."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._util.messages import name_key
from .cells import Cells, Packed, number_cells
from .column_types import EXACT_AS_FLOAT, Type
from .source import Malformed

MISSING = ("", "NA", "N/A", "#N/A", "<NA>", "NaN", "-NaN", "NULL", "None", r"\N")
_MINUS = "\N{MINUS SIGN}"
_SIGN = f"[-+{_MINUS}]?"
# A leading zero makes a code, and a plus before many digits a telephone number.
_WHOLE = "0|[1-9][0-9]*"
_INTEGER = f"^([-{_MINUS}]?({_WHOLE})|[+](0|[1-9][0-9]{{0,5}}))$"
_CODE = "^(-?0[0-9]+|[+][0-9]+)$"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUPED = f"[1-9][0-9]{{0,2}}(?:[,.'{_SPACES}][0-9]{{3}})+"
LIKE_A_NUMBER = (
    f"^[(]?{_SIGN}[$€£]?([0-9]+|{_GROUPED}|[.,][0-9]+)([.,][0-9]*)?([eE][-+]?[0-9]+)?%?[)]?$"
)


def _number(mark: str) -> str:
    digits = f"({_WHOLE})[{mark}][0-9]*|[{mark}][0-9]+"
    scaled = f"({digits}|{_WHOLE})[eE](-[0-9]{{1,3}}|[+]?([0-2]?[0-9]{{1,2}}|30[0-8]))"
    return f"{_INTEGER}|^{_SIGN}({digits}|{scaled}|(?i:inf(inity)?))$"


def _all(cells: Any, pattern: str) -> bool:
    """Return whether all cells match. Trying the first often spares pyarrow a compilation."""
    if len(cells) and (first := cells[0].as_py()) is not None and not re.search(pattern, first):
        return False
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())


def strings_of(column: Any) -> Packed:
    """Return the bytes and spans of an Arrow large string or binary array, without a copy."""
    _, offsets, data = column.buffers()
    ends = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    return Packed.between(np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], ends - ends[0])


@dataclasses.dataclass
class Notation:
    """The number format of one file: its decimal mark, thousands mark and missing-value markers."""

    decimal: str | None = "."
    """The decimal mark, or None until `find_decimal` has detected it."""
    thousands: str | None = None
    missing: Sequence[str] = ()

    @functools.cached_property
    def _markers(self) -> Any:
        spellings = {case(word) for word in MISSING for case in (str, str.lower, str.upper)}
        return pa.array([*spellings, "Null", *self.missing], pa.large_string())

    def _filled(self, column: Any) -> Any:
        """Return the cells trimmed, without thousands marks, and with nulls for missing values."""
        trimmed = pc.utf8_trim_whitespace(column)
        are_missing = pc.is_in(trimmed, self._markers)
        filled = pc.if_else(are_missing, None, trimmed) if are_missing.true_count else trimmed
        if not self.thousands:
            return filled
        mark = f"[{_SPACES if self.thousands == ' ' else re.escape(self.thousands)}]"
        pattern = f"^{_SIGN}[1-9][0-9]{{0,2}}({mark}[0-9]{{3}})+([.,][0-9]*)?$"
        grouped = pc.match_substring_regex(filled, pattern)
        return pc.if_else(grouped, pc.replace_substring_regex(filled, mark, ""), filled)

    def find_decimal(self, columns: Sequence[Any], lines: Sequence[int]) -> None:
        """Detect the decimal mark from cells like 1,5 or 0.125. Raise if all are like 1,234."""
        unclear, filled = None, [self._filled(column) for column in columns]
        for mark in ",.":
            for cells in (cells for cells in filled if _all(cells, _number(mark))):
                marked = pc.match_substring(cells, mark)
                if not _all(cells.filter(marked), f"^{_SIGN}{_GROUPED}$"):
                    self.decimal = mark
                    return
                if (row := pc.index(marked, True).as_py()) >= 0:
                    unclear = unclear or (cells[row].as_py(), mark, lines[row])
        if unclear:
            value, mark, line = unclear
            raise Malformed(
                f"{value!r} could be a decimal or a number of thousands. Pass decimal={mark!r} "
                f"for the first, or thousands={mark!r} for the second.",
                line,
            )

    def cells(self, column: Any, lines: Sequence[int] | None) -> Cells:
        """Infer the type of an Arrow column of large strings without nulls, and parse it."""
        filled, mark = self._filled(column), self.decimal or "."
        spelled = Cells(Type("empty"), len(column), column.to_pylist, strings=strings_of(column))
        if filled.null_count == len(filled):
            return spelled
        if _all(filled, "^(?i:true|false)$"):
            numbers, huge = pc.equal(pc.utf8_lower(pc.fill_null(filled, "")), "true"), False
        elif (whole := _all(filled, _INTEGER)) or _all(filled, _number(mark)):
            numbers, huge = _parsed(
                filled.fill_null("0") if filled.null_count else filled, mark, whole
            )
        else:
            return dataclasses.replace(spelled, type=_text_type(filled, mark, lines))
        typed = number_cells(np.asarray(numbers), np.asarray(filled.is_null()), [], spelled.listed)
        kind = typed.type._replace(huge=True) if huge else typed.type
        return dataclasses.replace(typed, type=kind, strings=spelled.strings)


def _parsed(cells: Any, mark: str, whole: bool) -> tuple[Any, bool]:
    """Return the cells as numbers, and whether an integer among them was rounded to a float."""
    if pc.string_is_ascii(cells).false_count:
        cells = pc.replace_substring(cells, _MINUS, "-")
    if whole:
        try:
            return pc.ascii_ltrim(cells, "+").cast(pa.int64()), False
        except pa.ArrowInvalid:
            pass  # beyond 64 bits
    floats = (cells if mark == "." else pc.replace_substring(cells, mark, ".")).cast(pa.float64())
    are_large = np.abs(floats.to_numpy()) >= EXACT_AS_FLOAT
    large = cells.filter(are_large).to_pylist() if are_large.any() else ()
    wholes = filter(None, (re.fullmatch("([-+]?[0-9]+)([.,]0*)?", cell) for cell in large))
    return floats, any(len(whole[1]) > 300 or int(whole[1]) != float(whole[1]) for whole in wholes)


def _text_type(filled: Any, mark: str, lines: Sequence[int] | None) -> Type:
    numerals = pc.sum(pc.match_substring_regex(filled, LIKE_A_NUMBER)).as_py()
    are_plain = pc.match_substring_regex(filled, f"{_number(mark)}|{_CODE}")
    row, outlier = pc.index(are_plain, False).as_py(), ""
    if row >= 0:
        outlier = name_key(filled[row].as_py()) + (f" on line {lines[row]}" if lines else "")
    return Type("text", votes=2 * numerals - (len(filled) - filled.null_count), outlier=outlier)
