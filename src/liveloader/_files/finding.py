"""Expanding paths, folders, globs and URLs into a list of files in natural order."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._compat.frames import warn_caller
from .braces import expand_braces
from .choosing import choose
from .file import File
from .layouts import refuse_tables, splits_in
from .names import is_document, natural_key
from .partitions import is_partition, keys_in, with_partitions
from .places.base import Listing
from .places.local import LocalListing
from .places.threads import ListingThreads
from .places.urls import HASHED_BYTES, UrlListing
from .storage.base import HASHED
from .storage.secrets import digest, public_url, unsigned_url

_THREADS, _LOGINS = 32, 4
_LOGS_IN = re.compile(r"(s?ftp|ssh|smb)://")
"""The protocols with a login for each thread, of which servers allow few."""
_SHOWN = 3


class _Found(NamedTuple):
    """The data files of one place."""

    files: list[File]
    outer_folders: list[str]
    """The unbroken run of folders such as `year=2024` that ends with the place's base."""
    inner_folders: list[tuple[str, ...]]
    """For each file, its folders below the base."""
    left_out: list[str]
    splits: str
    documents: list[str]
    """The READMEs and licences in a folder of text files, which are read with the rest."""


class NoData(FileNotFoundError):
    """A place was listed in full, and has no data file."""


class NoFileMatches(NoData):
    """A place does not exist."""


def find_files(
    given: Any,
    is_readable: Callable[[str], bool],
    storage_options: Mapping[str, Any],
    partitioning: str | None = None,
    *,
    has_reader: bool = False,
) -> list[File]:
    """List the files that `given` names. `is_readable` filters only the contents of folders."""
    if partitioning not in (None, "hive"):
        raise ValueError(f'partitioning should be "hive" or None, but got {partitioning!r}')
    patterns = _patterns(given)
    count = _LOGINS if any(map(_LOGS_IN.search, patterns)) else _THREADS
    with contextlib.closing(ListingThreads(count)) as threads:
        finder = _Finder(is_readable, storage_options, threads)
        places = [*itertools.chain.from_iterable(finder.map(finder.expand, patterns))]
    files = [file for place in places for file in place.files]
    if partitioning:
        # The first file spells the keys, as it does other columns.
        pairs = sorted(zip(files, _folders(places), strict=True), key=lambda pair: _order(pair[0]))
        files = with_partitions(*zip(*pairs, strict=True))
    files = sorted(_each_once(files), key=_order)
    for message in _warnings(places, files, bool(partitioning or has_reader)):
        warn_caller(message)
    return files


def as_places(given: Any) -> list[Any]:
    """Return one path, folder, glob or URL, or several of them, as a list."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_many else [given]


def _patterns(given: Any) -> list[str]:
    patterns = []
    for place in as_places(given):
        if not isinstance(place, str | bytes | os.PathLike):
            raise TypeError(
                "FileDataset takes a path, folder, glob or URL, or a list of them, but got a "
                f"{type(place).__name__}"
            )
        pattern = str(place) if "://" in str(place) else os.fsdecode(place)
        if pattern.startswith("file://"):
            pattern = urllib.parse.unquote(pattern.removeprefix("file://"))
        patterns.append(pattern)
    if not patterns:
        raise ValueError("FileDataset was given an empty list of files")
    return list(dict.fromkeys(patterns))


class _Finder:
    def __init__(
        self,
        is_readable: Callable[[str], bool],
        options: Mapping[str, Any],
        threads: ListingThreads,
    ) -> None:
        self._is_readable, self._options, self._threads = is_readable, options, threads

    def map(self, work: Callable[[str], Any], patterns: Sequence[str]) -> list[Any]:
        is_remote = any("://" in pattern for pattern in patterns)
        return self._threads.map(work, patterns) if is_remote else list(map(work, patterns))

    def expand(self, pattern: str) -> list[_Found]:
        """Find the files of each name that a pattern's braces stand for. All must exist."""
        if "{" not in pattern or '{"' in pattern:  # a query may hold JSON
            return [self._find(pattern)]
        # Braces that are part of a name count first. A server is asked last, to save a request.
        if "://" not in pattern:
            with contextlib.suppress(NoFileMatches):
                return [self._find(pattern)]
        try:
            members = expand_braces(pattern)
        except ValueError as error:
            raise ValueError(f"{_shown(pattern)}: {error}") from None
        try:
            return self.map(self._find, members)
        except NoFileMatches as error:
            if members == [pattern]:
                raise
            missing = f"{error}, which is among the {len(members):,} of {_shown(pattern)!r}"
        with contextlib.suppress(OSError):
            return [self._find(pattern)]
        raise FileNotFoundError(missing)

    def _find(self, pattern: str) -> _Found:
        is_url = "://" in pattern
        place = (
            UrlListing(pattern, self._options, self._threads) if is_url else LocalListing(pattern)
        )
        if not place.exists:
            if place.unreadable:
                raise PermissionError(f"{place.unreadable[0]} may not be listed, for {pattern!r}")
            is_relative = not is_url and not os.path.isabs(os.path.expanduser(pattern))
            raise NoFileMatches(
                f"No file matches {place.shown!r}" + f" in {os.getcwd()}" * is_relative
            )
        names, left_out = choose(place, self._is_readable)
        if not names:
            only = f", only such as {place.relative(min(left_out))}" if left_out else ""
            raise NoData(
                f"{place.shown} holds no file of a format that FileDataset reads as data{only}. "
                "Give a glob to say which files are meant. For other extensions, pass format= or "
                "reader=, and for .bin files of tokens dtype= and window=."
            )
        splits = ""
        if not place.is_one_file:
            refuse_tables(place, names)
            if examples := splits_in(place, names):
                splits = f"{place.shown} holds several splits, with {_some(examples)}"
        outer = itertools.takewhile(is_partition, reversed(place.spelling(place.base).split("/")))
        return _Found(
            place.files(names),
            list(outer)[::-1],
            [tuple(place.relative(name).split("/")[:-1]) for name in names],
            [f"{place.relative(n)} in {place.shown}" for n in [*left_out, *place.unreadable]],
            splits,
            [
                name
                for name in set(names).difference(place.matched)
                if _is_text_document(place, name)
            ],
        )


def _is_text_document(place: Listing, name: str) -> bool:
    return name.endswith(".txt") and is_document(place.leaf(name))


def _shown(pattern: str) -> str:
    return public_url(pattern) if "://" in pattern else pattern


def _folders(places: Sequence[_Found]) -> Iterator[list[str]]:
    return ([*place.outer_folders, *inner] for place in places for inner in place.inner_folders)


def _each_once(files: Sequence[File]) -> Iterator[File]:
    """Drop repeats. Files that only their secrets tell apart get a hash of those in their path."""
    by_path = collections.defaultdict[str, dict[str, File]](dict)
    for file in files:
        by_path[file.path][file.secret_url or file.path] = file
    for by_url in by_path.values():
        first, *others = by_url.values()
        # Two files may well have one size and time.
        is_one = not others or (
            first.version.startswith(("ETag=", HASHED))
            and all(other[1:3] == first[1:3] for other in others)
        )
        if is_one:
            yield first
            continue
        for url, file in by_url.items():
            path = file.path + ("&" if "?" in file.path else "?") + digest(url)
            yield file._replace(path=path, secret_url=url)


def _order(file: File) -> Any:
    if not file.secret_url:
        return natural_key(file.path), ()
    return natural_key(unsigned_url(file.secret_url)), natural_key(file.secret_url)


def _warnings(places: Sequence[_Found], files: Sequence[File], has_columns: bool) -> Iterator[str]:
    if left_out := sorted({name for place in places for name in place.left_out}):
        yield (
            f"FileDataset leaves out {len(left_out):,} file{'s' * (len(left_out) > 1)} that may be "
            f"data: {_some(left_out)}. A folder gives only formats that it reads, no name that "
            "starts with _, and .json, .safetensors and .zst files only where it holds no other "
            "data. Give a glob or a list to say which files are meant."
        )
    if splits := next(filter(None, (place.splits for place in places)), ""):
        yield (
            f"{splits}. FileDataset joins them into one. Give the folder of one split, or a glob "
            "such as train*. To join them on purpose, give a list with one for each."
        )
    if documents := sorted(_shown(name) for place in places for name in place.documents):
        yield (
            f"FileDataset reads {_some(documents)} as data, like any .txt file in its folder. Give "
            "a glob or a list to say which files are meant."
        )
    if not has_columns and (keys := _partition_keys(places)):
        yield (
            f"Folder names give the columns {_some(keys)} to files such as {files[0].path}, and "
            'these are left out. Pass partitioning="hive" to get them.'
        )
    unversioned = [f.path for f in files if f.version.startswith(HASHED) and f.size > HASHED_BYTES]
    if unversioned:
        yield (
            f"No ETag or modification time is told for {_some(unversioned)}. A change that keeps a "
            f"file's size and first {HASHED_BYTES:,} bytes will not be noticed: delete the cache "
            "after one, or have the server send an ETag."
        )


def _partition_keys(places: Sequence[_Found]) -> list[str]:
    """Return the columns in folders' names, but none from a path that all files were given with."""
    has_inner = any(is_partition(f) for place in places for own in place.inner_folders for f in own)
    if not has_inner and all(p.outer_folders == places[0].outer_folders for p in places):
        return []
    distinct = dict.fromkeys(map(tuple, _folders(places)))
    return list({repr(key): None for folders in distinct for key in keys_in(folders)})


def _some(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN
    return ", ".join(names[:_SHOWN]) + f" and {more:,} more" * (more > 0)
