"""Rules on file names: which files are data, and in what order they come."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from .._formats.readers import format_of

_EXTENSION = re.compile(r"(\.[A-Za-z0-9]+)+$")
_HIDDEN = re.compile(r"[._]|~\$|cache-[0-9a-f]{16}.*\.arrow$")
_NUMBER = re.compile("([0-9]+)")
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|change(log|s)|authors|(md5|sha\d*|check)sums?)"
    r"([-_.][a-z][-\w.]*)?|makefile|thumbs\.db|desktop\.ini|.*\.(md|rst|html?|pdf|bib|cff|py|sh"
    r"|ipynb|ya?ml|toml|log|lock|md5|sha\d*|crc|sig|asc|idx|index|dvc)",
    re.IGNORECASE,
)
_DESCRIPTION = re.compile(
    r"(dataset[-_](infos?|dict|metadata)|(.*[-_.])?config|(.*\.)?index|shardindex|croissant"
    r"|datapackage|tokenizer|vocab|special_tokens_map|added_tokens|trainer_state)\.json",
    re.IGNORECASE,
)
_LIKELY_DESCRIPTION = re.compile(
    r"(.*[-_.])?(info|state|dict|meta(data)?|index|schema|manifest|stats|sizes)\.json",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(
    r"((.*_)?model|consolidated|optimizer|weights|training_args)(\.\w+)?(-\d+-of-\d+)?(\.\w+)?"
    r"\.(safetensors|bin)",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    """Return whether a name is of a side file, as Spark, Hugging Face, macOS and Office leave."""
    return bool(_HIDDEN.match(name))


def is_document(name: str) -> bool:
    """Return whether a name is of a README, a licence, a checksum, a script or the like."""
    return bool(_DOCUMENT.fullmatch(name)) and format_of(name) in (None, "txt")


def is_description_or_model(name: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(name) or _WEIGHTS.fullmatch(name))


def may_be_description(name: str) -> bool:
    """Return whether a name is usual for a description, though `state.json` may also be data."""
    return bool(_LIKELY_DESCRIPTION.fullmatch(name))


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


def natural_key(path: str) -> tuple[tuple[Any, ...], str]:
    folder, _, name = path.replace(os.sep, "/").rpartition("/")
    return (*_folder_key(folder), _pieces(name)), path


@functools.lru_cache(1024)
def _folder_key(folder: str) -> tuple[Any, ...]:
    return tuple(map(_pieces, folder.split("/")))


def _pieces(part: str) -> tuple[Any, ...]:
    pieces: list[Any] = _NUMBER.split(part.casefold())
    pieces[1::2] = map(int, pieces[1::2])
    return tuple(pieces)  # which the garbage collector stops following, unlike a list
