"""Listing a path, folder or glob on the local disk."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Sequence

from ..file import File
from ..names import ignoring_case, is_hidden, is_wanted
from .base import Listing


class LocalListing(Listing):
    def __init__(self, given: str) -> None:
        super().__init__(given)
        pattern = os.path.expanduser(given)
        if os.path.exists(pattern):
            paths = [base := os.path.abspath(pattern)]
            if not os.path.isdir(base):
                base, self.is_one_file = os.path.dirname(base), True
        else:
            base, paths = self._glob(pattern)
        self.base, self.exists = _name(base).rstrip("/"), bool(paths)
        entered: set[str] = set()
        for path in paths:
            if not self.is_one_file and os.path.isdir(path):
                self._enter(path, entered)
            else:
                self.matched.append(_name(path))

    def names_in(self, folder: str) -> Collection[str]:
        try:
            return os.listdir(folder)
        except OSError:
            return ()

    def files(self, names: Sequence[str]) -> list[File]:
        return [File.local(name.replace("/", os.sep)) for name in names]

    def _glob(self, pattern: str) -> tuple[str, list[str]]:
        # A folder that exists is taken literally, whatever brackets its name has.
        folder = os.path.dirname(pattern)
        while folder != os.path.dirname(folder) and not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        rest = pattern[len(folder) :]
        if not glob.has_magic(rest):
            return "", []

        def matches(ending: str) -> list[str]:
            found = sorted(glob.glob(glob.escape(folder) + ending, recursive=True))
            return [os.path.abspath(p) for p in found if is_wanted(p[len(folder) :], rest)]

        # `glob` passes over a folder that it may not read.
        passed = [os.path.abspath(folder)]
        for end in range(1, len(rest)):
            passed += matches(rest[: end + 1]) if rest[end] in ("/", os.sep) else []
        self.unreadable = [_name(path) for path in passed if not os.access(path, os.R_OK)]
        return passed[0], matches(ignoring_case(rest))

    def _enter(self, folder: str, entered: set[str]) -> None:
        """Add the files under `folder`, entering each folder once even if links repeat it."""
        if (real := os.path.realpath(folder)) in entered:
            return
        entered.add(real)
        with os.scandir(folder) as entries:
            inside = sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name))
        for entry in inside:
            if not entry.is_dir():
                self.contained.append(_name(entry.path))
            elif not is_hidden(entry.name):
                self._enter(entry.path, entered)


def _name(path: str) -> str:
    return path.replace(os.sep, "/")
