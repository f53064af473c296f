"""Unifying the columns of all files into one schema, with one type for each column."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .._compat.frames import warn_caller
from .._formats.cells import Name
from .._formats.column_types import Type, joined
from .._formats.json_records import JSON_FORMATS, is_absent, shown_keys
from .._formats.readers import format_of
from .._formats.source import MAX_COLUMNS, Parsing, folded, matching
from .decoding import Types, label
from .file import File

_EMPTY = Type("empty")


class Schema(NamedTuple):
    types: dict[Name, Type]
    """The common type of each column, keyed by the first file's spelling of its name."""
    spellings: dict[int, list[Name]]
    """Each file's own spelling of the names, in the order of `types`. A JSON file may lack some."""


def unify(
    files: Sequence[File],
    seen: Mapping[int, Types],
    parsing: Parsing,
    format_name: str | None = None,
) -> Schema:
    """Return the schema common to the files in `seen`, which omits files without rows.

    `format_name` is the format of all files, if their extensions do not decide it.
    """
    if not seen:
        return Schema({}, {})
    first = next(iter(seen))
    present = {n: _present(own) if parsing.columns else tuple(own) for n, own in seen.items()}
    holders = _holders(files, present)
    names = _ordered(list(holders), parsing, files[first], seen[first])
    match = functools.cache(lambda own: _matched(names, own))
    matches = {number: match(tuple(own)) for number, own in seen.items()}
    spellings = {n: [found.get(name, name) for name in names] for n, found in matches.items()}
    lacking = {number: found for number, found in matches.items() if len(found) < len(names)}
    for number, found in lacking.items():
        is_json = (format_name or format_of(files[number].name)) in JSON_FORMATS
        for name in (name for name in names if name not in found):
            if not (is_json and name) or seen[holders[name]][name].declared:
                raise _column_error(files[number], name, files[holders[name]], present[number])
    if parsing.columns:
        _warn_if_empty(files, seen, present)
    elif lacking:
        _check_alike(files, matches)
    types = {}
    for place, name in enumerate(names):
        own_types = ((n, own.get(spellings[n][place], _EMPTY)) for n, own in seen.items())
        parts = [(files[n].path, _EMPTY if is_absent(kind) else kind) for n, kind in own_types]
        types[name] = _common_type(name, parts)
    for wanted in parsing.text_columns:
        if not any(name and folded(name[0]) == folded(wanted) for name in names):
            raise ValueError(
                f"text_columns has {wanted!r}, but {files[first].path} has no such column"
            )
    return Schema(types, spellings)


def _present(types: Types) -> tuple[Name, ...]:
    return tuple(name for name, kind in types.items() if not is_absent(kind))


def _holders(files: Sequence[File], present: Mapping[int, tuple[Name, ...]]) -> dict[Name, int]:
    """Return the name of each column of any file, with the first file that has it."""
    holders: dict[Name, int] = {}
    known = set()
    for number, own in present.items():
        if own in known:
            continue
        known.add(own)
        matched = set(_matched(holders, own).values())
        had = len(holders)
        holders.update((name, number) for name in own if name not in matched)
        if had and len(holders) > max(had, MAX_COLUMNS):
            raise ValueError(
                f"The files up to {files[number].path} have more than {MAX_COLUMNS:,} different "
                "columns, the limit. Choose some with columns=."
            )
    return holders


def _ordered(names: list[Name], parsing: Parsing, first: File, its_types: Types) -> list[Name]:
    if parsing.columns is None:
        return names
    keys, order = {name[0] for name in names}, dict[str, int]()
    for wanted in parsing.columns:
        if (key := matching(wanted, keys)) is None:
            raise ValueError(
                f"{first.path}: it has no column {wanted!r}, nor has any other file."
                + _its_keys(its_types)
            )
        order.setdefault(key, len(order))
    return sorted((name for name in names if name[0] in order), key=lambda name: order[name[0]])


def _matched(names: Collection[Name], own: Sequence[Name]) -> dict[Name, Name]:
    """Return a file's `own` spelling of those of `names` that it has, in any case."""
    found = {name: name for name in set(own).intersection(names)}
    alike: dict[Name, list[Name]] = {}
    for name in own:
        if name not in found:
            alike.setdefault(tuple(map(folded, name)), []).append(name)
    for name in names if alike else ():
        if name not in found and len(alike.get(key := tuple(map(folded, name)), ())) == 1:
            found[name] = alike.pop(key)[0]
    return found


def _check_alike(files: Sequence[File], matches: Mapping[int, Mapping[Name, Name]]) -> None:
    """Raise if a JSON file lacks all that the others share, and warn if a key may be renamed."""
    first = next(iter(matches))
    in_folders = {(key,) for key, _ in files[first].partition}
    shared = firsts = matches[first].keys() - in_folders
    doubt = ""
    for number, found in matches.items() if firsts else ():
        if shared.isdisjoint(own := found.keys() - in_folders):
            name = min(shared)
            raise ValueError(
                f"{files[number].path} has no {label(name)}, which {files[first].path} has, nor "
                f"any other that the files before it share. Its columns are {_shown(own)}. Choose "
                "files of one kind, with a glob, or the columns to read, with columns=."
            )
        shared = shared & own
        if not doubt and 2 * len(firsts & own) <= min(len(firsts), len(own)):
            doubt = (
                f"{files[first].path} has the columns {_shown(firsts)}, but {files[number].path} "
                f"has {_shown(own)}. What a JSON file lacks is read as missing values. If that is "
                "right, name the columns in columns=; if not, rename the keys."
            )
    if doubt:
        warn_caller(doubt)


def _shown(names: Collection[Name]) -> str:
    return shown_keys(sorted(".".join(name) for name in names))


def _its_keys(types: Types) -> str:
    keys = next((kind.outlier for kind in types.values() if is_absent(kind)), "")
    return f" Its columns are {keys}." if keys else ""


def _warn_if_empty(
    files: Sequence[File], seen: Mapping[int, Types], present: Mapping[int, tuple[Name, ...]]
) -> None:
    if empty := [number for number, own in present.items() if not own]:
        warn_caller(
            f"{files[empty[0]].path} has none of columns=, so all of its values are missing."
            f"{_its_keys(seen[empty[0]])} If it is other data, narrow the glob."
            + f" {len(empty) - 1:,} more are like it."
            * (len(empty) > 1)
        )


def _column_error(file: File, name: Name, other: File, own: Sequence[Name]) -> ValueError:
    if not name or () in own:
        bare, named = (file, other) if name else (other, file)
        return ValueError(
            f"The rows of {named.path} have columns, and those of {bare.path} have none. Choose "
            "files of one kind, with a glob."
        )
    return ValueError(
        f"{file.path} has no {label(name)}, which {other.path} has. Add it, or choose the columns "
        "that all files have with columns=."
    )


def _common_type(name: Name, parts: Sequence[tuple[str, Type]]) -> Type:
    common = parts[0][1]
    for path, kind in parts[1:]:
        if (both := joined(common, kind)) is None:
            before, theirs = next((p for p in parts if joined(p[1], kind) is None), parts[0])
            raise ValueError(
                f"No one type holds {label(name)} of all files: {before} has {theirs}, and {path} "
                f"has {kind}."
            )
        common = both
    if common.resolved().kind != "number" and not common.declared:
        _warn_if_numeric(name, common, parts)
    return common


def _warn_if_numeric(name: Name, common: Type, parts: Sequence[tuple[str, Type]]) -> None:
    quietly = f"text_columns=[{name[0]!r}] keeps it text without this warning." if name else ""
    target = label(name).replace("column", "Column", 1)
    if common.outlier and common.votes > 0:
        path = next(path for path, kind in parts if kind.outlier)
        warn_caller(
            f"{target} is text, though most of it looks like numbers, because {path} has "
            f"{common.outlier}. For CSV, pass missing=[...] if that means missing, or decimal= or "
            f"thousands= if it is a number. {quietly}"
        )
    elif common.huge and not common.outlier:
        path = next(path for path, kind in parts if kind.huge)
        is_text = common.resolved().kind == "text"
        warn_caller(
            f"{target} is {'text' if is_text else 'Python lists'}, because {path} has integers "
            f"that would lose digits as floats, and int64 cannot hold it all. {quietly * is_text}"
        )
