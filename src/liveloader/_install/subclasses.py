"""Deciding whether a subclass of torch's `DataLoader` can run on our engine."""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any, Generic

from torch.utils import data

from .._compat.loaders import PRIVATE_LOADER
from .._compat.torch_data import ITERATOR_INTERNALS
from .._loader.loader import DataLoader
from .._tree.resolve import class_names

_ITERATING = {"__iter__", "_get_iterator"}
_STATE = {"state_dict", "load_state_dict"}
_COPYING = {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
_ADDED = {
    name
    for name in (*vars(DataLoader), *inspect.get_annotations(DataLoader))
    if not (name.startswith("__") or name == "_iterator" or hasattr(data.DataLoader, name))
}
_RESERVED = {name for name in _ADDED if name.startswith("_")}
"""The private names that a live loader needs for itself."""


def why_unsafe(loader: Any) -> str | None:
    """Return why this loader must stay torch's, or None."""
    if PRIVATE_LOADER in class_names(loader):
        return "Opacus accounts for privacy by the way that it samples"
    if clashes := _RESERVED & vars(loader).keys():
        return f"it has an attribute {min(clashes)}, a name that a live loader needs"
    if data.DataLoader not in (order := type(loader).__mro__):
        return "it is no DataLoader, and only uses torch's iterator"
    for kind in _own_classes(type(loader)):
        defined, used = vars(kind).keys(), _names_used_by(kind)
        # Our class will stand right before torch's, and so before any class that follows it.
        follows = order.index(kind) > order.index(data.DataLoader)
        for names, why in (
            (used & ITERATOR_INTERNALS, "uses {}, a part of torch's own iterators"),
            ((defined | used) & _RESERVED, "uses {}, a name that a live loader needs"),
            (defined & _ADDED if follows else set(), "has a {} that liveloader's would hide"),
            (defined & _STATE, "saves its place in its own {}"),
            (defined & _COPYING, "has a {} of its own, which would copy running workers"),
            (defined & {"__init_subclass__"}, "has an {}, which would see liveloader's subclass"),
        ):
            if names:
                return f"{kind.__name__} {why.format(min(names))}"
        if method := _using_super_of_own_type(kind):
            return (
                f"{kind.__name__}.{method} passes the object's class to super(), and would recurse"
            )
        if not follows and defined & _ITERATING and not used & _ITERATING:
            return f"{kind.__name__} iterates in its own way, without torch's iterator"
    return None


def own_iteration(kind: type) -> type | None:
    """Return the first class that takes part in iterating, beyond torch's."""
    return next((each for each in _own_classes(kind) if vars(each).keys() & _ITERATING), None)


def _own_classes(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if each not in (data.DataLoader, Generic, object)]


def _names_used_by(kind: type) -> set[str]:
    """Return the attributes, globals and strings that the methods of a class mention."""
    names: set[str] = set()
    for member in vars(kind).values():
        for function in _functions_of(member):
            names.update(_names_in(function.__code__))
    return names


def _using_super_of_own_type(kind: type) -> str | None:
    """Return a method with `super(type(self), self)`, which in a subclass leads back to itself.

    The constructor may have it, since it runs on an object of the class as written.
    """
    for name, member in vars(kind).items():
        for function in () if name == "__init__" else _functions_of(member):
            steps = dis.get_instructions(function)
            loaded = [step.argval for step in steps if step.opcode in dis.hasname]
            if {("super", "type"), ("super", "__class__")} & set(itertools.pairwise(loaded)):
                return name
    return None


def _functions_of(member: Any) -> Iterator[types.FunctionType]:
    if isinstance(member, property):
        for accessor in (member.fget, member.fset):
            yield from _functions_of(accessor)
    elif isinstance(member, types.FunctionType | staticmethod | classmethod):
        with contextlib.suppress(ValueError):  # wrappers that form a loop
            if isinstance(inner := inspect.unwrap(member), types.FunctionType):  # type: ignore[arg-type]
                yield inner


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
