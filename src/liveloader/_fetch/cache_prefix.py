"""Caching the deterministic prefix of a dataset that is read sample by sample.

The dataset is taken apart into a source and steps. The steps that are known or declared to be
deterministic, up to the first that is not, run once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._deferred.scope import run_steps
from .._transforms.identify import flatten
from .._transforms.registry import is_declared_deterministic
from .._transforms.table import is_conversion, is_deterministic
from .._tree.identify import KEPT, Note
from .._tree.nodes import Concat, Map, Node, Select
from .._tree.resolve import FILES, FOLDER, IN_MEMORY_IMAGES, TENSORS
from .._tree.search import random_step_in
from .._types import CacheableWork, CacheProvider
from .._util.fields import INPUT, on_field
from .._util.messages import name_callable
from .sources.columns import ARRAYS
from .sources.encoded_images import decoding_settings, file_identity, has_builtin_loader

Read: TypeAlias = Callable[[Any], Any]
_SEQUENCES = (*ARRAYS, list, tuple)


class _CachedStep(NamedTuple):
    field: int | None
    """The field that the step acts on, or None if it takes the whole sample."""
    function: Any
    deterministic: bool

    def touches(self, other: _CachedStep) -> bool:
        return None in (self.field, other.field) or self.field == other.field


class CachedReader:
    """The maker of functions that read a dataset, or its parts, through the cache."""

    def __init__(self, cache: CacheProvider) -> None:
        self._cache = cache
        self.notes: list[Note] = []

    def of(self, node: Node, *, all_declared: bool = False) -> Read | None:
        """Return the function that reads a node's samples, or None if nothing of it is cached."""
        known = len(self.notes)
        read = self._reader(node, [], all_declared)
        return read if len(self.notes) > known else None

    def _reader(self, node: Node, steps: list[_CachedStep], all_declared: bool) -> Read:
        """Return a node's reader, given the steps and the declaration of the datasets around it."""
        if isinstance(node, Select):
            inner = self._reader(node.child(), steps, all_declared)
            return lambda index: inner(node.indices[index])
        if isinstance(node, Concat):
            parts = [self._reader(child, steps, all_declared) for child in node.children()]
            return functools.partial(_from_parts, parts, node)
        if isinstance(node, Map):
            all_declared = all_declared or node.deterministic
            return self._reader(
                node.child(), [*_own_steps(node, all_declared), *steps], all_declared
            )

        dataset, owner = node.untransformed(), node.owner
        read, steps = dataset.__getitem__, [*_own_steps(node, all_declared), *steps]
        if owner == FILES and dataset._images:
            read = dataset._stored_sample
            steps.insert(0, _CachedStep(INPUT, dataset._images, True))
        prefix, rest = _split(steps)
        identify, source = self._identity(dataset, owner, all_declared)
        # Deferred images are cached as they are opened, and so need no copy through Pillow.
        is_deferred = owner == FOLDER and has_builtin_loader(dataset)
        is_deferred = is_deferred and all(is_deterministic(step.function) for step in prefix)
        if source is None or is_deferred or not (identify or prefix):
            return functools.partial(_through, read, _functions(steps))
        names = [name_callable(step.function) for step in prefix]
        self.notes.append(Note(", ".join([type(dataset).__name__, *names]), KEPT))
        finish = functools.partial(_through, lambda sample: sample, _functions(prefix))
        depends_on = source, [step[:2] for step in prefix], decoding_settings()
        read = self._cache.cached(CacheableWork(read, finish, identify, depends_on))
        return functools.partial(_through, read, _functions(rest))

    def _identity(
        self, dataset: Any, owner: str, all_declared: bool
    ) -> tuple[Callable[[Any], tuple[str, str]] | None, Any]:
        """Return `CacheableWork.identify`, and the source's key if the source is deterministic."""
        if owner == FOLDER:
            is_known = has_builtin_loader(dataset) or is_declared_deterministic(dataset.loader)
            root = str(getattr(dataset, "root", ""))  # a subclass may set only `samples`
            source = (root, dataset.loader) if is_known or all_declared else None
            return functools.partial(_of_file, dataset), source
        is_table = owner == FILES and hasattr(dataset._rows, "gather")
        if is_table or owner in (TENSORS, *IN_MEMORY_IMAGES) or type(dataset) in _SEQUENCES:
            return None, (len(dataset), len(self.notes))
        # Nothing tells which files it reads, so what it gives holds for this run only.
        is_trusted = all_declared and random_step_in(dataset) is None
        this_run = (self._cache.run, dataset) if is_trusted else None
        return lambda index: (repr(index), ""), this_run


def _of_file(dataset: Any, index: Any) -> tuple[str, str]:
    path, label = dataset.samples[index]
    name, version = file_identity(path)
    return name, f"{version} {label!r}"


def _own_steps(node: Node, all_declared: bool) -> list[_CachedStep]:
    steps = []
    for field, transform in node.transforms():
        for step in [transform] if field is None else flatten(transform):
            # A declaration of determinism does not cover a step that is seen to be random.
            is_declared = all_declared or is_declared_deterministic(step)
            is_trusted = is_declared and random_step_in(step) is None
            steps.append(_CachedStep(field, step, is_trusted or is_deterministic(step)))
    return steps


def _split(steps: Sequence[_CachedStep]) -> tuple[list[_CachedStep], list[_CachedStep]]:
    """Split the steps into the prefix to cache and the rest."""
    prefix: list[_CachedStep] = []
    rest: list[_CachedStep] = []
    for step in steps:
        (prefix if step.deterministic and not any(map(step.touches, rest)) else rest).append(step)
    # Conversions are quick, and floats would take four times the room.
    while prefix and is_conversion(prefix[-1].function):
        rest.insert(0, prefix.pop())
    return prefix, rest


def _functions(steps: Sequence[_CachedStep]) -> list[Callable[[Any], Any]]:
    functions: list[Callable[[Any], Any]] = []
    for field, run in itertools.groupby(steps, key=lambda step: step.field):
        own = [step.function for step in run]
        functions += [
            on_field(field, each)
            for each in (own if field is None else [functools.partial(run_steps, own)])
        ]
    return functions


def _through(read: Read, functions: Sequence[Callable[[Any], Any]], index: Any) -> Any:
    sample = read(index)
    for function in functions:
        sample = function(sample)
    return sample


def _from_parts(parts: Sequence[Read], node: Concat, index: int) -> Any:
    part, index = node.part_and_index(range(len(node.dataset))[index])
    return parts[part](index)
