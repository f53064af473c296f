"""Deleting and replacing files of the cache, which Windows refuses while they are mapped.

A file that cannot be replaced stays, and the new one takes the next numbered name.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator


def _numbered(path: str) -> Iterator[str]:
    root, extension = os.path.splitext(path)
    return (f"{root}.{number}{extension}" for number in itertools.count(1))


def names_of(path: str) -> Iterator[str]:
    """Yield `path`, and the names of the files that could not take its place."""
    yield path
    yield from itertools.takewhile(os.path.exists, _numbered(path))


def remove(path: str) -> bool:
    """Delete a file if that is allowed. Return whether it is gone."""
    try:
        os.unlink(path)
    except OSError:
        return not os.path.exists(path)
    return True


def free_name(path: str) -> str:
    """Return `path`, or a numbered name if a file there cannot be deleted."""
    return next(filter(remove, itertools.chain([path], _numbered(path))))


def replace(part: str, path: str) -> str:
    """Rename `part` to the first of `path`'s names that can be replaced, and return that name."""
    name, later = path, _numbered(path)
    while True:
        try:
            os.replace(part, name)
        except PermissionError:
            if not os.path.exists(name):
                raise
            name = next(later)
        else:
            for stale in itertools.takewhile(os.path.exists, later):
                remove(stale)
            return name
