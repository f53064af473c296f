"""Expanding paths, folders, globs and URLs into a list of files in natural order."""

from __future__ import annotations

import glob
import os
import urllib.parse
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from . import remote
from .file import File
from .names import ignoring_case, is_hidden, is_wanted, looks_like_data, natural_key


def find_files(
    given: Any,
    is_readable: Callable[[str], bool],
    storage_options: Mapping[str, Any],
    partitioning: str | None = None,
) -> list[File]:
    """List the files that `given` names. `is_readable` filters only the contents of folders."""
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
    return sorted(found.values(), key=lambda file: natural_key(file.path))


def _files_at(
    place: str, is_readable: Callable[[str], bool], storage_options: Mapping[str, Any]
) -> list[File]:
    skipped = []

    def is_data(within_folder: str) -> bool:
        parts = within_folder.split("/")
        if any(map(is_hidden, parts)):
            return False
        if not is_readable(parts[-1]) and looks_like_data(parts[-1]):
            skipped.append(within_folder)
        return is_readable(parts[-1])

    if place.startswith("file://"):
        place = urllib.parse.unquote(place.removeprefix("file://"))
    if "://" in place:
        files, exists = remote.files_at(place, is_data, storage_options)
    else:
        paths, entered = _matches(os.path.expanduser(place)) if place else [], set[str]()
        files = [File.local(file) for path in paths for file in _within(path, is_data, entered)]
        exists = bool(paths)
    if files and skipped:
        warnings.warn(
            f"{len(skipped)} files in {place}, such as {skipped[0]}, are of no format that "
            "FileDataset reads, and are left out. Give a glob to say which files are meant.",
            stacklevel=4,
        )
    if files:
        return files
    if exists:
        raise FileNotFoundError(
            f"{place} holds no file of a format that FileDataset reads. For other extensions, "
            "pass format= or reader=, and for .bin files of tokens dtype= and window=."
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
    if not glob.has_magic(rest):
        return []
    matches = sorted(glob.glob(glob.escape(folder) + ignoring_case(rest), recursive=True))
    return [os.path.abspath(path) for path in matches if is_wanted(path[len(folder) :], rest)]


def _within(path: str, is_data: Callable[[str], bool], entered: set[str]) -> Iterator[str]:
    """Yield the data files under `path`, entering each folder once even if links repeat it."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in entered:
        entered.add(real)
        with os.scandir(path) as entries:
            inside = sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name))
        for entry in inside:
            if not is_hidden(entry.name) and (entry.is_dir() or is_data(entry.name)):
                yield from _within(entry.path, is_data, entered)
