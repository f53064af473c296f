"""Unifying the columns of all files into one schema, with one type for each column."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._formats.cells import Name
from .._formats.column_types import Type, joined
from .._formats.source import Parsing, folded, matching
from .decoding import Types, label
from .file import File


class Schema(NamedTuple):
    types: dict[Name, Type]
    """The common type of each column, keyed by the first file's spelling of its name."""
    spellings: dict[int, list[Name]]
    """Each file's own spelling of the column names, in the order of `types`."""


def unify(files: Sequence[File], seen: Mapping[int, Types], parsing: Parsing) -> Schema:
    """Return the schema common to the files in `seen`, which omits files without rows."""
    if not seen:
        return Schema({}, {})
    first = next(iter(seen))
    names = _ordered(list(seen[first]), parsing)
    respell = functools.cache(lambda own: _respelled(names, own))
    spellings = {}
    for number, own in seen.items():
        spellings[number] = respell(tuple(own))
        if (found := len(spellings[number])) < len(names):
            raise _column_error(files[number], names[found], files[first], list(own))
        if len(own) > len(names):
            extra = next(name for name in own if name not in spellings[number])
            raise _column_error(files[first], extra, files[number], names)
    types = {}
    for place, name in enumerate(names):
        parts = [(files[n].path, own[spellings[n][place]]) for n, own in seen.items()]
        types[name] = _common_type(name, parts)
    for wanted in parsing.text_columns:
        if not any(name and folded(name[0]) == folded(wanted) for name in names):
            raise ValueError(
                f"text_columns has {wanted!r}, but {files[first].path} has no such column"
            )
    return Schema(types, spellings)


def _ordered(names: list[Name], parsing: Parsing) -> list[Name]:
    if parsing.columns is None:
        return names
    keys = {name[0] for name in names}
    order = [matching(wanted, keys) for wanted in parsing.columns]
    return sorted((name for name in names if name[0] in order), key=lambda n: order.index(n[0]))


def _respelled(names: Sequence[Name], own: Sequence[Name]) -> list[Name]:
    """Return a file's `own` spelling of each of `names`, up to the first that the file lacks."""
    left, found = {repr(name): name for name in own}, []
    exact = {name: left.pop(repr(name)) for name in names if repr(name) in left}
    for name in names:
        if name in exact:
            found.append(name)
        elif key := matching(repr(name), left):
            found.append(left.pop(key))
        else:
            break
    return found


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
        warnings.warn(
            f"{target} is text, though most of it looks like numbers, because {path} has "
            f"{common.outlier}. For CSV, pass missing=[...] if that means missing, or decimal= or "
            f"thousands= if it is a number. {quietly}",
            stacklevel=7,
        )
    elif common.huge and not common.outlier:
        path = next(path for path, kind in parts if kind.huge)
        is_text = common.resolved().kind == "text"
        warnings.warn(
            f"{target} is {'text' if is_text else 'Python lists'}, because {path} has integers "
            f"that would lose digits as floats, and int64 cannot hold it all. {quietly * is_text}",
            stacklevel=7,
        )
