"""Finding the random generators that a dataset holds, without running any of its code."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._util.rng import GENERATORS, set_state, state_of
from .search import Reference, named_objects_in, references

_CALLED = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_LIBRARIES = ("torch.", "numpy", "builtins", "typing", "collections", "abc", "pathlib")


def private_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generators near `roots`, other than the global ones, by attribute path."""
    owners = (getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
    shared = {id(each) for each in (torch.default_generator, *owners)}
    return {
        path: value
        for path, value in named_objects_in(roots, _wider_references)
        if _has_state(value) and id(value) not in shared
    }


@contextlib.contextmanager
def preserve_private_generators(dataset: Any) -> Iterator[list[Any]]:
    """Put the dataset's own generators back as they were, whatever the block draws from them."""
    generators = list(private_generators({"dataset": dataset}).values())
    states = [state_of(generator) for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def _has_state(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, GENERATORS) or issubclass(kind, random.SystemRandom):
        return False
    # A forked worker cannot ask a GPU for a generator's state.
    return not issubclass(kind, torch.Generator) or value.device.type == "cpu"


def _wider_references(value: Any) -> list[Reference]:
    """List what `references` does, and also what methods, partials and slots lead to.

    `references` itself must not reach further: the seeds of pipelines go by what it finds.
    """
    kind = type(value)
    if issubclass(kind, GENERATORS):
        return []
    if kind is types.MethodType:
        return [(".{}", "__self__", value.__self__), ("", "", value.__func__)]
    if kind is types.BuiltinMethodType:
        return [(".{}", "__self__", value.__self__)]
    if kind is functools.partial:
        return [(".{}", name, getattr(value, name)) for name in ("func", "args", "keywords")]
    if kind is types.FunctionType:
        defaults = [
            (".{}", name, getattr(value, name)) for name in ("__defaults__", "__kwdefaults__")
        ]
        return [] if str(value.__module__).startswith(_LIBRARIES) else references(value) + defaults
    found = references(value)
    for base in kind.__mro__:
        if str(base.__module__).startswith(_LIBRARIES):
            continue
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # the slot is empty
                    found.append((".{}", name, member.__get__(value)))
            elif name in _CALLED or issubclass(type(member), GENERATORS):
                found.append((".{}", name, member))
    return found
