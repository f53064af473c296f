"""Tensor copies that keep the class, attributes and slots, by torch's private pickle format."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor


def has_python_state(tensor: Tensor) -> bool:
    """Return whether a tensor has attributes, filled slots or a `__getstate__` of its own."""
    kind: Any = type(tensor)
    slots, has_getstate = _declarations(kind)
    return bool(vars(tensor)) or has_getstate or any(hasattr(tensor, name) for name in slots)


@functools.cache
def _declarations(kind: Any) -> tuple[list[str], bool]:
    """Return the names of a subclass's slots, and whether it defines `__getstate__`."""
    own = [vars(base) for base in kind.__mro__ if base not in Tensor.__mro__]
    slots = [n for each in own for n, v in each.items() if type(v) is types.MemberDescriptorType]
    return slots, any("__getstate__" in each for each in own)


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor wraps no other, and pickles as torch's own class does."""
    kind: Any = type(tensor)
    is_wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return kind.__reduce_ex__ is Tensor.__reduce_ex__ and not is_wrapper


def reduced_around(tensor: Tensor, numbers: Tensor) -> tuple[Any, tuple[Any, ...]] | None:
    """Return torch's reduction of a tensor's class and state, with `numbers` as its data.

    None if it is not of the known form: a function and its arguments for the numbers, then the
    class, then the state.
    """
    match tensor.__reduce_ex__(5):
        case (rebuild, (_, kind, _, state)) if kind is type(tensor):
            return rebuild, (_same, kind, (numbers,), state)
    return None


def _same(numbers: Tensor) -> Tensor:
    return numbers


def converted(tensor: Tensor, convert: Callable[[Tensor], Tensor], *, deep: bool = False) -> Tensor:
    """Return `convert(tensor)` with the state that pickling would keep, deep-copied if `deep`."""
    if not (has_python_state(tensor) and is_ordinary(tensor)):
        return convert(tensor)
    numbers = convert(tensor.as_subclass(Tensor))
    if (reduction := reduced_around(tensor, numbers)) is None:
        return convert(tensor)
    rebuild, (*arguments, state) = reduction
    result: Tensor = rebuild(*arguments, copy.deepcopy(state) if deep else copy.copy(state))
    return result
