"""Rules on file names: which files are data, and in what order they come."""

from __future__ import annotations

import os
import re
from typing import Any

from .._formats.readers import format_of

_EXTENSION = re.compile(r"(\.[A-Za-z0-9]+)+$")
_HIDDEN = re.compile(r"[._]|~\$|cache-[0-9a-f]{16}.*\.arrow$")
_OTHER_DATA = re.compile(r"\.(json|xlsx?|orc|avro|tfrecords?|zst|lz4|zip)$", re.IGNORECASE)
_DESCRIPTION = re.compile(r"(info|state|dict|meta(data)?|config|index|schema)\.json$")


def is_hidden(name: str) -> bool:
    """Return whether a name is of a side file, as Spark, Hugging Face, macOS and Office leave."""
    return bool(_HIDDEN.match(name))


def looks_like_data(name: str) -> bool:
    return bool(_OTHER_DATA.search(name)) and not _DESCRIPTION.search(name)


def is_wanted(path: str, pattern: str) -> bool:
    """Return whether to keep a glob's match: a hidden one only if the pattern spells that out."""
    *folders, name = parts = path.replace(os.sep, "/").split("/")
    spelled = pattern.replace(os.sep, "/").split("/")
    if name.startswith("_") and format_of(name) not in (None, "bin"):
        parts = folders
    return not any(
        is_hidden(part) and not any(is_hidden(own) and own[0] == part[0] for own in spelled)
        for part in parts
    )


def ignoring_case(pattern: str) -> str:
    """Make a glob's extension case-insensitive, so that *.csv also matches A.CSV."""

    def either(letter: re.Match[str]) -> str:
        return f"[{letter[0].lower()}{letter[0].upper()}]"

    return _EXTENSION.sub(lambda extension: re.sub("[A-Za-z]", either, extension[0]), pattern)


def natural_key(path: str) -> tuple[list[list[Any]], str]:
    def pieces(part: str) -> list[Any]:
        split = re.split("([0-9]+)", part.casefold())
        return [int(piece) if place % 2 else piece for place, piece in enumerate(split)]

    return [pieces(part) for part in path.replace(os.sep, "/").split("/")], path
