"""A dataset's files with their row counts, and the names by which a state knows them."""

from __future__ import annotations

import collections
import functools
import os
import urllib.parse
import zlib
from collections.abc import Mapping, Sequence


class FileList:
    """The files of a `FileDataset` in the order of their rows. It never changes.

    Only the first `shown` are part of the dataset. The others wait for the end of a resumed epoch,
    and are listed so that their rows can keep their edits.
    """

    def __init__(
        self, paths: Sequence[str], rows: Sequence[int], shown: int, places: Sequence[str] = ()
    ) -> None:
        """`places` are the paths, folders, globs and URLs that the files were found by."""
        self.paths, self.rows, self.shown, self.places = tuple(paths), tuple(rows), shown, places
        self.length = sum(self.rows[:shown])

    def counts(self, *, only_shown: bool = False) -> dict[str, int]:
        """Return the row count of each file that has rows, in order."""
        paths = self.paths[: self.shown] if only_shown else self.paths
        return {path: rows for path, rows in zip(paths, self.rows, strict=False) if rows}

    @functools.cached_property
    def roots(self) -> dict[str, str]:
        """For each host, the folder that holds all its places. Other files do not change it."""
        folders = collections.defaultdict(set)
        for host, key in map(_host_and_key, self.paths):
            folders[host].add(key.rpartition("/")[0])
        for host, key in map(_host_and_key, self.places):
            if host in folders:
                folders[host].add(key)
        return {host: common_folder(list(keys)) for host, keys in folders.items()}

    @functools.cached_property
    def names(self) -> list[str]:
        """Each file's path below its root, without a URL's host or query."""
        cuts = {host: len(root) + 1 for host, root in self.roots.items()}
        names = [key[cuts[host] :] for host, key in map(_host_and_key, self.paths)]
        uses = collections.Counter(names)
        return [
            name if uses[name] == 1 else f"{name}#{zlib.crc32(ascii(path).encode()):08x}"
            for name, path in zip(names, self.paths, strict=True)
        ]

    def paths_by_name(self, saved: Mapping[str, int]) -> dict[str, str]:
        """Return the paths of the files that a state names, given with their row counts.

        The root of a list of single files moves as files come and go. So if no name is found
        below the root, they are taken from the only other folder that holds any of them.
        """
        own = dict(zip(self.names, self.paths, strict=True))
        if not own.keys().isdisjoint(saved):
            return own
        depths = {name.count("/") + 1 for name in saved}
        found: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
        fitting = set()
        for path, rows in zip(self.paths, self.rows, strict=True):
            host, key = _host_and_key(path)
            parts = key.split("/")
            for depth in depths:
                if (name := "/".join(parts[-depth:])) in saved:
                    found[folder := (host, *parts[:-depth])][name] = path
                    if saved[name] == rows:
                        fitting.add(folder)
        return found[fitting.pop()] if len(fitting) == 1 else {}


def common_folder(keys: Sequence[str]) -> str:
    return "/".join(os.path.commonprefix([key.split("/") for key in keys]))  # noqa: RUF071


def _host_and_key(path: str) -> tuple[str, str]:
    """Return the host of a URL, or "" for a local path, and the path on it from a first slash."""
    if "://" not in path:
        return "", os.path.normpath(path).replace(os.sep, "/")
    host, key = None, ""
    # In a chain such as zip://inner::s3://bucket/outer.zip, the last link holds the others.
    for link in reversed([link for link in path.split("::") if "/" in link]):
        scheme, _, rest = link.partition("?")[0].rpartition("://")
        if scheme in ("http", "https", "file"):
            rest = urllib.parse.unquote(rest)
        if host is None:
            host, _, rest = rest.partition("/")
        key += f"/{rest.strip('/')}".rstrip("/")
    return (host or "").rpartition("@")[2], key
