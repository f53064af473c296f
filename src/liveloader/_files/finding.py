"""From paths, folders, globs and URLs to files in natural order."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from . import remote
from .file import File

_EXTENSION = re.compile(r"(\.[A-Za-z0-9]+)+$")


def find_files(
    given: Any, is_readable: Callable[[str], bool], storage_options: Mapping[str, Any]
) -> list[File]:
    """`is_readable` picks a folder's files by name. A file that is named or matched is taken."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    found: dict[str, File] = {}
    for place in given if is_many else [given]:
        if not isinstance(place, str | bytes | os.PathLike):
            raise TypeError(
                "FileDataset takes a path, folder, glob or URL, or a list of them, but got a "
                f"{type(place).__name__}"
            )
        place = str(place) if "://" in str(place) else os.fsdecode(place)
        found.update((file.path, file) for file in _files_at(place, is_readable, storage_options))
    if not found:
        raise ValueError("FileDataset was given an empty list of files")
    return sorted(found.values(), key=lambda file: _natural_key(file.path))


def _files_at(
    place: str, is_readable: Callable[[str], bool], storage_options: Mapping[str, Any]
) -> list[File]:
    def is_data(within_folder: str) -> bool:
        parts = within_folder.split("/")
        return not any(map(_is_hidden, parts)) and is_readable(parts[-1])

    place = place.removeprefix("file://")
    if "://" in place:
        files, exists = remote.files_at(place, _in_any_case, is_data, storage_options)
    else:
        paths = _matches(os.path.expanduser(place)) if place else []
        files = [File.local(file) for path in paths for file in _within(path, is_readable)]
        exists = bool(paths)
    if files:
        return files
    if exists:
        raise FileNotFoundError(
            f"{place} holds no file of a format that FileDataset reads. For other extensions, "
            "pass format= or reader=."
        )
    is_relative = "://" not in place and not os.path.isabs(os.path.expanduser(place))
    raise FileNotFoundError(f"No file matches {place!r}" + f" in {os.getcwd()}" * is_relative)


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [os.path.abspath(pattern)]
    # A folder that exists is taken literally, whatever brackets its name has.
    folder = os.path.dirname(pattern)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    rest = pattern[len(folder) :]
    rest = _in_any_case(rest) if glob.has_magic(rest) else rest
    return [os.path.abspath(path) for path in glob.glob(glob.escape(folder) + rest, recursive=True)]


def _in_any_case(pattern: str) -> str:
    """So that *.csv does not silently leave out A.CSV."""

    def either(letter: re.Match[str]) -> str:
        return f"[{letter[0].lower()}{letter[0].upper()}]"

    return _EXTENSION.sub(lambda extension: re.sub("[A-Za-z]", either, extension[0]), pattern)


def _within(
    path: str, is_readable: Callable[[str], bool], above: tuple[str, ...] = ()
) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:  # links may go round in a circle
        with os.scandir(path) as entries:
            inside = [e.path for e in entries if _is_kept(e, is_readable)]
        for each in inside:
            yield from _within(each, is_readable, (*above, real))


def _is_kept(entry: os.DirEntry[str], is_readable: Callable[[str], bool]) -> bool:
    return not _is_hidden(entry.name) and (entry.is_dir() or is_readable(entry.name))


def _is_hidden(name: str) -> bool:
    """Spark, macOS and Office leave such files beside the data."""
    return name.startswith((".", "_", "~$"))


def _natural_key(path: str) -> tuple[list[list[Any]], str]:
    def pieces(part: str) -> list[Any]:
        split = re.split("([0-9]+)", part.casefold())
        return [int(piece) if place % 2 else piece for place, piece in enumerate(split)]

    return [pieces(part) for part in path.replace(os.sep, "/").split("/")], path
