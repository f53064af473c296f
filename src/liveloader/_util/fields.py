"""The fields of a sample."""

from __future__ import annotations

import copy
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

INPUT, TARGET = 0, 1
_CONTAINERS = frozenset((dict, list))


def map_field(sample: Any, field: int, function: Callable[[Any], Any]) -> Any:
    """Return `sample` with `function` applied to one field. What is not a tuple is all input."""
    if isinstance(sample, tuple) and field < len(sample):
        values = (*sample[:field], function(sample[field]), *sample[field + 1 :])
        return type(sample)(*values) if hasattr(sample, "_fields") else values
    if field == INPUT:
        return function(sample)
    found = f"a {type(sample).__name__}"
    if isinstance(sample, tuple):
        found += f" of length {len(sample)}"
    raise TypeError(
        f"target_transform needs samples that are (input, target, ...) tuples, but got {found}. "
        "Use transform= or joint=, which can see the whole sample."
    )


def with_field(sample: Any, field: Any, value: Any) -> Any:
    """Return a copy of `sample` with one field replaced, or with `field=None` just `value`."""
    if field is None:
        return value
    if isinstance(sample, tuple):
        return map_field(sample, field, lambda _: value)
    changed = copy.copy(sample) if isinstance(sample, list | MutableMapping) else dict(sample)
    changed[field] = value
    return changed


def map_jointly(sample: Any, function: Callable[..., Any]) -> Any:
    """Apply `function` to all the fields of `sample` at once."""
    if not isinstance(sample, tuple):
        return function(sample)
    result = function(*sample)
    return tuple(result) if isinstance(result, list) else result


def on_field(field: int | None, function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a function that applies `function` to a sample's field, or with None to all."""
    if field is None:
        return functools.partial(map_jointly, function=function)
    return functools.partial(map_field, field=field, function=function)


def only_fields(sample: Any, fields: Sequence[Any]) -> Any:
    if isinstance(sample, Mapping):
        return {field: sample[field] for field in fields}
    return tuple(sample[field] for field in fields)


def unshared(sample: Any) -> Any:
    """Return a copy of a sample that a `collate_fn` may take apart or extend without harm.

    The plain dicts and lists among the fields of a dict or a tuple are copied too.
    """
    if type(sample) is tuple:
        for value in sample:
            if type(value) in _CONTAINERS:
                return tuple([v.copy() if type(v) in _CONTAINERS else v for v in sample])
        return sample
    copied: Any
    if type(sample) is dict:
        copied = fields = sample.copy()
    elif isinstance(sample, UserDict):  # such as what a tokenizer returns
        fields = (copied := copy.copy(sample)).data
    else:
        return copy.copy(sample) if isinstance(sample, dict | list) else sample
    for name, value in fields.items():
        if type(value) in _CONTAINERS:
            fields[name] = value.copy()
    return copied


def all_unshared(samples: list[Any]) -> Iterable[Any]:
    """Return `unshared` of each sample. Dicts are taken to be flat if the first is, for speed."""
    if set(map(type, samples)) == {dict} and _CONTAINERS.isdisjoint(map(type, samples[0].values())):
        return map(dict.copy, samples)
    return map(unshared, samples)
