from __future__ import annotations


class CannotClone(ValueError):
    """A copy of this loader could not be right. The message names the obstacle and the way out."""


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def lineage(value: object) -> list[str]:
    """The names of its classes, which identify a library's without importing it."""
    return [full_name(kind) for kind in type(value).__mro__]


def overriders(loader: object) -> list[type]:
    """The classes of a loader that have a say in how it iterates."""
    names = ("__iter__", "_get_iterator")
    return [kind for kind in type(loader).__mro__ if any(name in vars(kind) for name in names)]
