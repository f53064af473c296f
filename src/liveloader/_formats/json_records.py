"""JSON objects as rows: the limits on one, and the columns that their keys make."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from .._util.messages import name_key
from .cells import Chunk, no_cells, plain_cells
from .column_types import Type
from .lines import LINE_COST, MAX_VALUES, fills_block, too_many_values
from .source import MAX_COLUMNS, MAX_NESTING, Malformed, SourceFile, folded, matching, too_deep

Record: TypeAlias = tuple[int, int, dict[str, Any]]
"""An object's first line, its length in characters, and the object."""
JSON_FORMATS = ("json", "jsonl")
_CHUNK_CELLS = 4 << 20
_MISSING_BYTES = 8
"""The least that a missing value takes in the cache."""
_SLICE = 1 << 20
_DEPTH_STEPS = bytes(((code in b"[{") - (code in b"]}")) % 256 for code in range(256))
_SHOWN_KEYS = 20
_NOUNS = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


def is_absent(kind: Type) -> bool:
    """Return whether a file lacks this one of `columns=`. Its `outlier` then lists the file's keys.

    That is an error only if all files lack it, which a reader cannot tell.
    """
    return kind.kind == "empty" and bool(kind.outlier)


def describe(value: Any) -> str:
    """Return the noun for a JSON value that is not an object."""
    return _NOUNS.get(type(value), "a number")


def shown_keys(keys: Iterable[str]) -> str:
    first = list(itertools.islice(keys, _SHOWN_KEYS + 1))
    return ", ".join(map(name_key, first[:_SHOWN_KEYS])) + ", ..." * (len(first) > _SHOWN_KEYS)


def scan_value(text: str, line: int) -> bool:
    """Return whether the object at the start of `text` ends in it. Raise if it has too many values.

    This counts commas and brackets outside of strings, and takes little memory beside a parser.
    """
    text = text.replace("\\\\", "").replace('\\"', "").lstrip()
    values, depth, is_inside = 0, 0, False
    for start in range(0, len(text), _SLICE):
        parts = text[start : start + _SLICE].split('"')
        outside = '"'.join(parts[is_inside::2]).encode()
        is_inside ^= len(parts) % 2 == 0
        depths = depth + np.cumsum(np.frombuffer(outside.translate(_DEPTH_STEPS), np.int8))
        if has_ended := bool((depths <= 0).any()):
            outside = outside[: np.argmax(depths <= 0) + 1]
        values += sum(map(outside.count, b",[{")) - outside.count(b"[]") - outside.count(b"{}")
        if values > MAX_VALUES:
            raise too_many_values(line)
        if has_ended:
            return True
        depth = depths[-1] if outside else depth
    return False


def check_nesting(value: Any, line: int) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return
    raise too_deep(line)


def chunks_of(records: Callable[[], Iterator[Record]], source: SourceFile) -> Iterator[Chunk]:
    """Yield the columns of the objects that each call of `records` goes through."""
    keys, wanted = _Keys(), source.parsing.columns
    if (chosen := _first_columns(records(), keys, wanted)) is None:
        return
    absent = Type("empty", outlier=shown_keys(keys.names) or "none")
    # `text_columns=` would overwrite that type, so an absent one of those is left out if possible.
    as_text = set(map(folded, source.parsing.text_columns))
    if kept := [name for name in chosen if name in keys.names or folded(name) not in as_text]:
        chosen = kept
    elif wanted:
        source.warn(f"it has none of columns=, so they are empty. Its keys are {absent.outlier}.")
    count = present = 0
    for lines, rows in _blocks(records(), keys, is_limited=wanted is None):
        names = chosen if wanted else keys.distinct()
        count, present = count + len(rows), present + sum(map(len, rows))
        source.check_size(_MISSING_BYTES * (count * len(names) - present))
        step = _CHUNK_CELLS // len(names) + 1
        for start in range(0, len(rows), step):
            part, numbers = rows[start : start + step], lines[start : start + step]
            yield {
                (name,): plain_cells([row.get(name) for row in part], numbers)
                if name in keys.names
                else dataclasses.replace(no_cells(len(part)), type=absent)
                for name in names
            }


def _blocks(
    records: Iterator[Record], keys: _Keys, *, is_limited: bool
) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """Yield blocks of objects after their lines. Keeping the tuples would slow the collector."""
    lines, rows, size = [], [], 0
    for line, length, row in records:
        lines.append(line)
        rows.append(keys.respelled(row))
        if is_limited and len(keys.names) > MAX_COLUMNS:
            raise Malformed(
                f"its objects have more than {MAX_COLUMNS:,} different keys, the limit on "
                "columns. Choose some with columns=.",
                line,
            )
        if fills_block(size := size + length + LINE_COST):
            yield lines, rows
            lines, rows, size = [], [], 0
    if rows:
        yield lines, rows


def _first_columns(
    records: Iterator[Record], keys: _Keys, wanted: tuple[str, ...] | None
) -> list[str] | None:
    """Read until `keys` has all of `wanted`, or any key. Return the file's spelling of those.

    Every chunk needs a column to tell its rows, even if its own objects have none of these keys.
    """
    known, left, is_empty = 0, set(map(folded, wanted or ())), True
    for _, _, row in records:
        keys.respelled(row)
        is_empty = False
        if len(keys.names) > known:
            known, left = len(keys.names), left.difference(map(folded, row))
            if not left:
                break
    if is_empty:
        return None
    if not (keys.names or wanted):
        raise Malformed("all of its objects are empty, so its rows have no columns.")
    trimmed = {name.strip(): name for name in keys.names}
    found = ((matching(name, trimmed), name) for name in wanted or ())
    return list(dict.fromkeys(name if own is None else trimmed[own] for own, name in found))


class _Keys:
    """The JSON keys seen so far. Keys that differ only in case merge, unless a row has both."""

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

    def distinct(self) -> list[str]:
        """Return the keys. Raise if two are the same once trimmed, as columns' names are."""
        trimmed: dict[str, str] = {}
        for name in self.names:
            if trimmed.setdefault(name.strip(), name) != name:
                raise Malformed(
                    f"two columns are named {name.strip()!r}. Rename one, or leave both out of "
                    "columns=."
                )
        return list(self.names)
