"""Comparing and copying the values that a sampler holds."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import types
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..._util.arrays import numbers_of
from ..._util.rng import GENERATORS, state_of
from ..._util.values import leaves
from ..sampler_state import DATASET_NAMES, attributes_of, nested_samplers

SCALARS = (int, float, str, bytes, np.generic, type(None))
MISSING: Any = object()
"""The value of an attribute that is not there, and of an argument that is not passed."""


def are_same(a: Any, b: Any, assumed: set[tuple[int, int]] | None = None) -> bool:
    """Say whether two values hold the same. `assumed` has the pairs of ids that count as equal."""
    if a is b:
        return True
    if isinstance(a, SCALARS) and isinstance(b, SCALARS):
        return bool(a == b or (a != a and b != b))
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple) and all(isinstance(item, SCALARS) for item in a[:1]):
        with contextlib.suppress(ValueError, RuntimeError):  # an array has no truth value
            if a == b:
                return True
    assumed = assumed or set()
    if (pair := (id(a), id(b))) in assumed:
        return True
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and are_same(numbers_of(a), numbers_of(b))
    if isinstance(a, np.ndarray) and a.dtype != object:
        return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
    if (parts := _parts(a)) is None:
        return (a == b) is True
    others, assumed = _parts(b), assumed | {pair}
    if others is None or parts.keys() != others.keys():
        return False
    return all(are_same(part, others[key], assumed) for key, part in parts.items())


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Return what a value consists of, or None if only its own `==` can tell."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque | np.ndarray):
        return dict(enumerate(value))
    if isinstance(value, GENERATORS):
        return {"state": state_of(value)}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return {"code": value.__code__, "defaults": value.__defaults__, "cells": cells}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    is_opaque = isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__")
    return None if is_opaque else vars(value)


def are_reordered(a: Any, b: Any) -> bool:
    """Say whether two containers hold the same numbers and text, each under the same key."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(are_reordered(a[key], b[key]) for key in a)
    if not all(isinstance(x, list | tuple | deque | np.ndarray | torch.Tensor) for x in (a, b)):
        return are_same(a, b)
    try:
        return _contents(a) == _contents(b)
    except TypeError:  # they hold what cannot be hashed
        return False


def _contents(value: Any) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    for _, leaf in leaves(list(value) if isinstance(value, deque) else value):
        counts.update(np.ravel(leaf.tolist()).tolist() if hasattr(leaf, "tolist") else [leaf])
    return counts


def is_blank(value: Any) -> bool:
    """Say whether this is what a constructor puts where later code will keep something."""
    if isinstance(value, (*SCALARS, list, tuple, set, deque, Mapping)):
        return not value
    return value is MISSING


def private_copy(value: Any, sampler: Any, dataset: Any, replaced: Mapping[int, Any]) -> Any:
    """Return a copy of a sampler or a part of it, which code may change without harm.

    Datasets are not copied. `replaced` maps the ids of objects to what takes their place.
    """
    memo = {id(each): each for each in (dataset, torch.default_generator)}
    for inner in nested_samplers(sampler):
        for name, held in attributes_of(inner).items():
            if isinstance(held, Dataset | types.ModuleType) or name in DATASET_NAMES:
                memo[id(held)] = held
    # A dataset that is a plain list of records or labels may be sorted or shuffled in place.
    for key, held in memo.items():
        if type(held) is list or (type(held) is np.ndarray and held.ndim == 1):
            memo[key] = held.copy()
    if type(value) is list and set(map(type, value)) <= {int, float, str}:
        return list(value)  # many times as quick
    return copy.deepcopy(value, {**memo, **replaced})


def reseeded(generator: Any, seed: int) -> Any:
    """Return a new generator of the same kind."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    return (random.Random if isinstance(generator, random.Random) else np.random.RandomState)(seed)
