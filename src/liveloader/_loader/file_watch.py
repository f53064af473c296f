"""What a loader knows of the files of its dataset, and when it may list them again."""

from __future__ import annotations

import time
from typing import Any

from .._compat.frames import warn_caller
from .._files.numbering import FileTree, Numbering
from .config import LoaderConfig

_PAUSE, _FREE_SECONDS = 30, 0.5
"""Listing may take one part in 30 of the time, and half a second beyond that."""


class FileWatch:
    def __init__(self) -> None:
        self._watched: Any = None
        self.tree: FileTree | None = None
        self.numbering: Numbering | None = None
        """The meaning of the indices of the loader's edits, if they are rows of files."""
        self.has_asked = False
        """Whether `refresh` or a loaded state has asked for other files, which have not come."""
        self.has_lost_rows = False
        """Whether a file that the dataset still has was found to be gone or rewritten."""
        self.is_listing_due = False
        self._next_listing = -float("inf")
        self._warned: set[str] = set()

    def look(self, config: LoaderConfig, *, again: bool = True) -> Numbering | None:
        """Return the dataset's numbering, which stays one object while its files do."""
        if again or self._watched is not config.dataset:
            tree = None if config.is_iterable else FileTree.of(config.dataset)
            parts = None if tree is None else tree.parts()
            if parts != (self.numbering and self.numbering.parts):
                self.numbering = None if parts is None else Numbering(parts)
            self._watched, self.tree = config.dataset, tree
        return self.numbering

    @property
    def changeable(self) -> list[Any]:
        """The `FileDataset`s whose rows are the loader's samples, with no wrapper choosing them."""
        return [] if self.tree is None else self.tree.datasets(direct=True)

    @property
    def is_changing(self) -> bool:
        """Whether the next epoch may have other files."""
        return self.is_listing_due or any(each._next_file_set for each in self.changeable)

    def may_list(self) -> bool:
        return time.monotonic() >= self._next_listing

    def count_listing(self, seconds: float) -> None:
        earliest = time.monotonic() - _PAUSE * _FREE_SECONDS
        self._next_listing = max(self._next_listing, earliest) + _PAUSE * seconds

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn_caller(message)
