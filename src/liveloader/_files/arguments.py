"""Validation of the arguments of `FileDataset`."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from .._formats.readers import KNOWN, format_of
from .._formats.source import Parsing
from .._util.messages import name_key
from .file import File

_FORMATS = ", ".join(dict.fromkeys(KNOWN.values()))


def as_strings(name: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    found = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(word, str) for word in found):
        raise TypeError(f"{name} should be a list of strings, but got {name_key(given)}")
    if not found and name in ("columns", "names"):
        raise ValueError(f"{name} is empty. Leave it out to take the columns that the files have.")
    return tuple(word.strip() for word in found)


def check_parsing(parsing: Parsing) -> None:
    if parsing.encoding is not None:
        try:
            "".encode(codecs.lookup(parsing.encoding).name)
        except (LookupError, TypeError):
            raise ValueError(f"encoding={parsing.encoding!r} is not a text encoding") from None
    for name in ("delimiter", "thousands", "escape"):
        mark = getattr(parsing, name)
        is_mark = isinstance(mark, str) and len(mark) == 1 and mark.isascii() and not mark.isalnum()
        if mark is not None and (not is_mark or mark in '"\r\n\0'):
            raise ValueError(
                f"{name} should be one punctuation mark, space or tab, but got {mark!r}"
            )
    if parsing.decimal not in (None, ".", ","):
        raise ValueError(f'decimal should be "." or ",", but got {parsing.decimal!r}')
    if parsing.decimal is not None and parsing.decimal == parsing.thousands:
        raise ValueError(f"decimal and thousands cannot both be {parsing.decimal!r}")
    skipped = parsing.skip_lines
    if skipped is not None and (type(skipped) is not int or skipped < 0):
        raise ValueError(f"skip_lines should be a number of lines, but got {skipped!r}")


def known_format(given: Any) -> str | None:
    if given is None:
        return None
    if (name := {**KNOWN, "json": "jsonl"}.get(str(given).lower().lstrip("."))) is None:
        raise ValueError(f"format should be one of {_FORMATS}, but got {given!r}")
    return name


def check_extensions(files: Sequence[File]) -> None:
    if unknown := next((file for file in files if format_of(file.name) is None), None):
        raise ValueError(
            f"{unknown.path}: its extension is of no format that FileDataset reads. If it is one "
            f"of {_FORMATS}, pass that as format=. Otherwise pass reader=, or narrow the glob."
        )
