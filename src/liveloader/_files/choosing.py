"""Choosing the data among the files of a folder or glob, and what to say of the rest."""

from __future__ import annotations

import collections
from collections.abc import Callable

from .._formats.readers import format_of
from .names import is_description_or_model, is_document, is_hidden, may_be_description
from .places.base import Listing

_USUAL, _ZSTANDARD, _SAFETENSORS, _JSON, _DOCUMENT = range(5)
"""A folder gives only the first of these that it holds.

JSON files and weights often lie beside shards, and a folder that opened before these formats were
read must keep its rows.
"""


def choose(place: Listing, is_readable: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """Return the names of a place's data files, and of the others that may be data."""
    if place.is_one_file:
        return place.matched, []
    leaves = {name: place.leaf(name) for name in [*place.contained, *place.matched]}
    if is_readable(""):  # as it is with `format=` or `reader=`, where no extension matters
        return [*place.matched, *(n for n in place.contained if not is_hidden(leaves[n]))], []

    kinds, left_out = collections.defaultdict[int, list[str]](list), []
    for name in place.contained:
        leaf = leaves[name]
        if is_hidden(leaf):
            if leaf[0] == "_" and is_readable(leaf) and _kind(leaf) == _USUAL:
                left_out.append(name)
        elif is_readable(leaf) and (kind := _kind(leaf)) is not None:
            kinds[kind].append(name)
        else:
            left_out.append(name)
    first = min(kinds, default=_USUAL)
    chosen = kinds.pop(first, [])
    if first == _USUAL and all(format_of(leaves[name]) == "txt" for name in chosen):
        chosen += kinds.pop(_DOCUMENT, [])  # among text files, `notice.txt` is one more
    matched = [name for name in place.matched if not _describes(leaves[name])]
    chosen += matched if matched or chosen else place.matched

    def may_be_data(name: str) -> bool:
        leaf = leaves[name]
        if is_document(leaf) or is_description_or_model(leaf):
            return not chosen and is_readable(leaf)
        return not (chosen and first != _JSON and may_be_description(leaf))

    left_out += [name for names in kinds.values() for name in names]
    return chosen, list(filter(may_be_data, left_out))


def _describes(leaf: str) -> bool:
    return is_description_or_model(leaf) and format_of(leaf) != "bin"


def _kind(leaf: str) -> int | None:
    """Return which kind of data a readable file is, or None if it is none."""
    format_name = format_of(leaf)
    if format_name in ("json", "safetensors"):
        if is_description_or_model(leaf) or may_be_description(leaf):
            return None
        return _JSON if format_name == "json" else _SAFETENSORS
    if leaf.lower().endswith(("zst", ".zstd")):
        return _ZSTANDARD
    return _DOCUMENT if format_name == "txt" and is_document(leaf) else _USUAL
