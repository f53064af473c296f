"""Replacing attributes of other libraries for as long as any thread needs that."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

_lock = threading.RLock()
_INHERITED = object()


class Replacement(NamedTuple):
    """A value for an attribute of a module or class, and the value that the owner itself had."""

    owner: Any
    name: str
    original: Any
    value: Any

    @classmethod
    def of(cls, owner: Any, name: str, value: Any) -> Replacement:
        """Return the replacement of a function or property by one that passes for it."""
        original = getattr(owner, name)
        if callable(value):
            functools.update_wrapper(value, original)
            vars(value)["__prepare_scriptable__"] = lambda: original  # for torch.jit.script
        return cls(owner, name, vars(owner).get(name, _INHERITED), value)


class Patches:
    """Replacements that are in place together, while at least one holder has applied them.

    Every thread sees them, so each must act as its original does wherever it is not wanted.
    """

    def __init__(self, replacements: Iterable[Replacement]) -> None:
        self._replacements = list(replacements)
        self._holders: set[object] = set()

    def apply(self, holder: object) -> bool:
        """Put the replacements in place, unless someone else has replaced one of the originals."""
        with _lock:
            if not self._holders:
                for owner, name, original, value in self._replacements:
                    found = vars(owner).get(name, _INHERITED)
                    if found is not original and found is not value:
                        return False
                for owner, name, _, value in self._replacements:
                    setattr(owner, name, value)
            self._holders.add(holder)
        return True

    def release(self, holder: object) -> None:
        with _lock:
            self._holders.discard(holder)
            for owner, name, original, value in () if self._holders else self._replacements:
                if vars(owner).get(name) is not value:
                    continue
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
