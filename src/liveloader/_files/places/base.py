"""What one path, folder or glob holds, before any of it is chosen."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence

from ..file import File


class Listing(abc.ABC):
    """The listing of what a user gave. Its names are whole paths, separated by "/"."""

    def __init__(self, shown: str) -> None:
        self.shown = shown
        """What was given, without secrets."""
        self.exists = self.is_one_file = False
        self.base = ""
        """The folder that was given, or else the last one before a wildcard or the file."""
        self.matched: list[str] = []
        """The files that were given, or that a glob matches."""
        self.contained: list[str] = []
        """The files within folders that were given or matched, but not within hidden ones."""
        self.unreadable: list[str] = []
        """The folders that a glob may reach into, and that cannot be listed."""

    def spelling(self, name: str) -> str:
        """Return a name as its folder spells it, without a URL's escapes."""
        return name

    def leaf(self, name: str) -> str:
        return self.spelling(name).rpartition("/")[2]

    def relative(self, name: str) -> str:
        return self.spelling(name[len(self.base) :]).lstrip("/")

    @abc.abstractmethod
    def names_in(self, folder: str) -> Collection[str]:
        """Return the last parts of the names in any folder, or none if it cannot be listed."""

    @abc.abstractmethod
    def files(self, names: Sequence[str]) -> list[File]:
        """Get the sizes and versions of these files."""
