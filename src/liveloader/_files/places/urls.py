"""Listing a file, folder or glob at a URL. A request that fails is never taken for "nothing"."""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import re
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from ..._types import T
from .. import remote
from ..file import File
from ..names import ignoring_case, is_hidden, is_wanted
from ..storage.base import HASHED, Status
from ..storage.opening import storage_of
from ..storage.retries import with_retries
from ..storage.secrets import public_url
from .base import Listing
from .threads import ListingThreads

HASHED_BYTES = 1 << 16
"""How much of a file stands for its version, where its storage tells none."""
_MAX_DEPTH = 64


class _Glob:
    """A pattern below a folder, matched a part at a time so as to list no more than is needed.

    A *state* is the set of places in the pattern that a path may have reached.
    """

    def __init__(self, pattern: str, wildcards: str) -> None:
        self._pattern, self._only_folders = pattern, pattern.endswith("/")
        self._parts = [part for part in ignoring_case(pattern).split("/") if part]
        self.prefix = re.split(f"[{re.escape(wildcards)}]", "/".join(self._parts[:1]))[0]
        self.is_recursive = "**" in self._parts or not self._parts
        self._states = {"": (start := self._closed({0}), len(self._parts) in start)}

    def state(self, folder: str) -> tuple[set[int], bool]:
        """Return a folder's state, and whether it is a match or visibly within one."""
        if folder not in self._states:
            parent, _, leaf = folder.rpartition("/")
            places, is_within = self.state(parent)
            places = self._after(places, leaf) if is_wanted(f"{folder}/", self._pattern) else set()
            is_within = len(self._parts) in places or (is_within and not is_hidden(leaf))
            self._states[folder] = places, is_within
        return self._states[folder]

    def matches(self, file: str) -> bool:
        folder, _, leaf = file.rpartition("/")
        is_last = bool(self._parts) and len(self._parts) - 1 in self.state(folder)[0]
        is_match = is_last and fnmatch.fnmatchcase(leaf, self._parts[-1])
        return is_match and not self._only_folders and is_wanted(file, self._pattern)

    def _after(self, places: set[int], name: str) -> set[int]:
        parts = [(place, self._parts[place]) for place in places if place < len(self._parts)]
        return self._closed(
            {place + (part != "**") for place, part in parts if fnmatch.fnmatchcase(name, part)}
        )

    def _closed(self, places: set[int]) -> set[int]:
        for place, part in enumerate(self._parts):
            if part == "**" and place in places:
                places.add(place + 1)
        return places


class UrlListing(Listing):
    def __init__(self, url: str, options: Mapping[str, Any], threads: ListingThreads) -> None:
        super().__init__(public_url(url))
        self._options, self._threads = options, threads
        self._storage = with_retries(lambda: storage_of(url, options), "list", url)
        self._statuses: dict[str, Status | None] = {}
        self._listed: dict[str, set[str]] = {}
        path, wildcards = self._storage.path, self._storage.wildcards
        places = [place for place in map(path.find, wildcards) if place >= 0]
        # A name that exists is taken literally, whatever brackets it has.
        is_literal = not any(mark in path for mark in wildcards if mark != "[")
        status = self._ask(self._storage.status, path) if is_literal else None
        if status and not status.is_folder:
            self.base, self.matched = path.rpartition("/")[0], [path]
            self._statuses[path], self.exists, self.is_one_file = status, True, True
        elif status:
            self.base = path.rstrip("/")
            self._walk(_Glob("", wildcards))
        elif places:
            cut = path.rfind("/", 0, min(places)) + 1
            self.base = path[:cut].rstrip("/")
            self._walk(_Glob(self.spelling(path[cut:]), wildcards))

    def spelling(self, name: str) -> str:
        return self._storage.spelling(name)

    def names_in(self, folder: str) -> Collection[str]:
        parent, _, leaf = folder.rpartition("/")
        if folder not in self._listed and leaf in self._listed.get(parent, [leaf]):
            with contextlib.suppress(OSError):
                return list(map(self.leaf, self._ask(self._storage.children, folder)))
        return self._listed.get(folder, ())

    def files(self, names: Sequence[str]) -> list[File]:
        statuses = map(self._statuses.get, names)
        if all(status and status.version() for status in statuses):
            return list(map(self._file, names))
        return self._map(self._file, names)

    def _ask(self, question: Callable[[str], T], name: str) -> T:
        return with_retries(lambda: question(name), "list", self._storage.address(name))

    def _map(self, work: Callable[[str], T], names: Sequence[str]) -> list[T]:
        return (
            self._threads.map(work, names) if self._storage.is_thread_safe else [*map(work, names)]
        )

    def _walk(self, glob: _Glob) -> None:
        try:
            found, is_flat = self._list_base(glob)
        except FileNotFoundError:
            return
        self.exists = glob.state("")[1]
        while found:
            folders = []
            for name, status in found.items():
                relative = self.relative(name)
                if relative.count("/") > _MAX_DEPTH:
                    raise ValueError(f"{self.shown} has folders nested more than {_MAX_DEPTH} deep")
                if status and status.is_folder:
                    places, is_within = glob.state(relative)
                    self.exists |= is_within
                    folders += [name] if (places or is_within) and not is_flat else []
                elif (is_match := glob.matches(relative)) or glob.state(_parent(relative))[1]:
                    (self.matched if is_match else self.contained).append(name)
                    self._statuses[name], self.exists = status, True
            listings = self._map(self._children, folders)
            found = {name: status for listing in listings for name, status in listing.items()}

    def _list_base(self, glob: _Glob) -> tuple[dict[str, Status | None], bool]:
        """Return what the base holds, and whether that is at every depth."""
        if glob.is_recursive or glob.prefix:
            found = self._ask(lambda base: self._storage.descendants(base, glob.prefix), self.base)
            if found is not None:
                for name in found:
                    while len(parent := _parent(name)) >= len(self.base) + bool(glob.prefix):
                        self._listed.setdefault(parent, set()).add(self.leaf(name))
                        name = parent
                return found, True
        return self._children(self.base), False

    def _children(self, folder: str) -> dict[str, Status | None]:
        found = self._ask(self._storage.children, folder)
        self._listed[folder] = set(map(self.leaf, found))
        return found

    def _file(self, name: str) -> File:
        url = self._storage.address(name)
        path = public_url(url)
        if (status := self._statuses[name] or self._ask(self._storage.status, name)) is None:
            raise FileNotFoundError(f"{path} is listed in its folder, but does not exist")
        version = status.version() or HASHED
        file = File(path, status.size, version, is_remote=True, secret_url=url * (url != path))
        return file._replace(version=HASHED + self._hash(file)) if version == HASHED else file

    def _hash(self, file: File) -> str:
        """Hash a file's first bytes, or all of them if not even its size would show a change."""
        hashed = hashlib.sha256()
        ranges = None if file.size < 0 else [(0, min(file.size, HASHED_BYTES))]
        stream = cast(Any, types.SimpleNamespace(write=hashed.update))
        remote.fetch(file, ranges, stream, self._options)
        return hashed.hexdigest()[:32]


def _parent(name: str) -> str:
    return name.rpartition("/")[0]
