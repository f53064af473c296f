"""Choosing the files whose entries share a file of the cache, where a dataset has very many."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Sequence

from .file import File

_MAX_UNGROUPED = 8192
"""The most files that are mapped one by one. Each may need two mappings."""
_MAX_MEMBER, _MAX_COPIED = 16 << 20, 1 << 20
_GROUP_FILES, _GROUP_BYTES = 256, 64 << 20
"""A group's mean size is the smaller of these."""
_DISK_SHARE = 0.25


def is_grouped(files: int) -> bool:
    return files > _MAX_UNGROUPED


def groups_of(files: Sequence[File], name_of: Callable[[int], str]) -> list[list[int]]:
    """Return the file numbers of each group. `name_of` gives a file's hash, in hexadecimal.

    Its own hash decides whether a file starts a group, so a new file changes only one group.
    """
    groups: list[list[int]] = []
    for number, file in enumerate(files if is_grouped(len(files)) else ()):
        if file.size <= _MAX_MEMBER:
            odds = max(1 / _GROUP_FILES, file.size / _GROUP_BYTES)
            if not groups or int(name_of(number)[:8], 16) < odds * 16**8:
                groups.append([])
            groups[-1].append(number)
    return groups


def is_copied(file: File) -> bool:
    """Return whether a file that is read in place is small enough to be copied into its group."""
    return file.size <= _MAX_COPIED


def has_room_for_copies(files: Iterable[File], folder: str) -> bool:
    """Return whether copies, which only save time, would leave most of the free space."""
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    needed = sum(file.size for file in files if is_copied(file))
    return needed <= _DISK_SHARE * shutil.disk_usage(folder).free
