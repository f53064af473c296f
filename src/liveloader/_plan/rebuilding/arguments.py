"""Guessing, from a sampler's attributes, the arguments that it was made with."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import re
import textwrap
import tokenize
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from ..groups import label_tables
from ..sampler_state import SIZE_NAME, attributes_of
from .values import MISSING

PER_BATCH = re.compile(r"_per_batch$")
ANY_SEED: Any = object()
"""The stand-in for a seed that the sampler did not keep."""
_DATASET = re.compile(r"data_?(set|source)|^data$|^ds$")
_MAX_GUESSES = 24


class Argument(NamedTuple):
    value: Any
    is_kept: bool
    """Whether the sampler holds it, so that no other value could give the same attributes."""


def assigned_in(kind: type, is_wanted: Callable[[str], bool]) -> set[str]:
    """Return the attributes that a class assigns in the methods whose names are wanted."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    methods = (each for name, each in members if is_wanted(name) and inspect.isfunction(each))
    steps = (step for each in methods for step in dis.get_instructions(inspect.unwrap(each)))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _holders(kind: type, method: str, parameter: str) -> tuple[str, ...]:
    """Return the attributes in which a method may keep an argument, by its name or the source."""
    names = [parameter, f"_{parameter}"]
    for function in filter(inspect.isfunction, (vars(base).get(method) for base in kind.__mro__)):
        others = set(list(inspect.signature(function).parameters)[1:]) - {parameter}
        for name, value in _assignments(function):
            read = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
            names += [name] if parameter in read and read.isdisjoint(others) else []
    return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=256)
def _assignments(function: Callable[..., Any]) -> list[tuple[str, ast.expr]]:
    """Return the attributes that a function assigns, each with its value, if it has a source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, tokenize.TokenError):  # the file may have changed since
        return []
    found: list[tuple[str, ast.expr]] = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(target.elts, node.value.elts, strict=False))
            found += [(to.attr, value) for to, value in pairs if isinstance(to, ast.Attribute)]
    return found


def parameters_of(kind: type) -> Mapping[str, Parameter]:
    """Return a constructor's parameters, with those that it passes on as `*args` or `**kwargs`."""
    found: dict[str, Parameter] = {}
    for base in kind.__mro__:
        if "__init__" not in vars(base):
            continue
        if not inspect.isfunction(constructor := inspect.unwrap(vars(base)["__init__"])):
            break
        own = list(inspect.signature(constructor).parameters.values())[1:]
        named = [each for each in own if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        found = {**{each.name: each for each in named}, **found}
        if len(named) == len(own):
            break
    return found


def size_parameters(kind: type) -> list[str]:
    """Return the parameters that grow with the batch: its size, or else its number of classes."""
    names = parameters_of(kind)
    return list(filter(SIZE_NAME.search, names)) or list(filter(PER_BATCH.search, names))


def kept_values(sampler: Any, parameter: str) -> list[Any]:
    """Return the attributes that may be the argument of this parameter of the constructor."""
    attributes = attributes_of(sampler)
    names = _holders(type(sampler), "__init__", parameter)
    return [attributes[name] for name in names if name in attributes]


def epoch_of(sampler: Any) -> int | None:
    """Return the number that a sampler keeps from `set_epoch`, if it has both."""
    method: Callable[..., Any] | None = getattr(type(sampler), "set_epoch", None)
    if not inspect.isfunction(method):
        return None
    given = [*inspect.signature(method).parameters][1:2]
    holders = (name for each in given for name in _holders(type(sampler), "set_epoch", each))
    values = map(attributes_of(sampler).get, (*holders, "epoch"))
    return next((int(value) for value in values if isinstance(value, int | np.integer)), None)


def guesses(sampler: Any, dataset: Any, batch_size: int) -> Iterator[dict[str, Argument]]:
    """Yield sets of arguments for the sampler's constructor, the likeliest first.

    Raises:
        LookupError: If there is no guess at all for a parameter, which it names.
    """
    parameters = parameters_of(type(sampler))
    choices = [_choices(sampler, each, dataset, batch_size) for each in parameters.values()]
    for name, found in zip(parameters, choices, strict=True):
        if not found:
            raise LookupError(name)
    ranks = itertools.islice(itertools.product(*(range(len(each)) for each in choices)), 4096)
    for picks in sorted(ranks, key=sum)[:_MAX_GUESSES]:
        yield {name: each[i] for name, each, i in zip(parameters, choices, picks, strict=True)}


def _choices(sampler: Any, parameter: Parameter, dataset: Any, batch_size: int) -> list[Argument]:
    name, attributes = parameter.name, attributes_of(sampler)
    is_own = name in inspect.signature(type(sampler).__init__).parameters
    omitted = [] if is_own else [Argument(MISSING, False)]  # the subclass may pass it itself
    default = [] if parameter.default is parameter.empty else [Argument(parameter.default, False)]
    holders = _holders(type(sampler), "__init__", name)
    kept = [Argument(value, True) for value in kept_values(sampler, name)]
    if SIZE_NAME.search(name):
        named = name in attributes  # under another name it may be a number derived from the size
        return [*kept[:named], Argument(batch_size, True), *kept[named:], *default, *omitted]
    if "seed" in name and not any(isinstance(each.value, int | np.integer) for each in kept):
        return [*default, Argument(ANY_SEED, True), *omitted]
    if name not in attributes and default and default[0].value is not None:
        kept, default = [*default, *kept], []  # what is kept may have been rounded to the old size
        if len(kept) > 1 and type(kept[0].value) in (bool, int, float, str):
            kept[0] = Argument(kept[0].value, True)
    labels = []
    if any(isinstance(attributes.get(each), Mapping) for each in holders) or not (kept or default):
        for table in label_tables(sampler).values():
            count = len(dataset) if hasattr(dataset, "__len__") else 0
            column = [table.get(index, -1) for index in range(max(count, max(table) + 1))]
            labels += [Argument(column, True), Argument(np.array(column), True)]
    # No other parameter is given the dataset, since reading all of it could take hours.
    data = [Argument(dataset, True)] if _DATASET.search(name) and not kept else []
    return [*kept, *default, *data, *labels, *omitted]
