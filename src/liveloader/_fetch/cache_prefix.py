"""What to cache of a dataset that is read sample by sample.

It is taken apart into a source and steps. The steps that are known or declared to be deterministic,
up to the first that is not, run once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._transforms.identify import flatten
from .._transforms.per_sample.chain import Chain
from .._transforms.registry import is_declared_deterministic
from .._transforms.table import is_conversion, is_deterministic
from .._tree.identify import Note
from .._tree.nodes import Concat, Map, Node, Select
from .._tree.resolve import FILES, FOLDER, IN_MEMORY_IMAGES, TENSORS, resolve
from .._tree.search import random_step_in
from .._types import CacheableWork, CacheProvider
from .._util.fields import INPUT, on_field
from .._util.messages import name_callable
from .sources.columns import ARRAYS
from .sources.encoded_images import decoding_settings, file_identity, has_stock_loader

Read: TypeAlias = Callable[[Any], Any]
_SEQUENCES = (*ARRAYS, list, tuple)


class _CachedStep(NamedTuple):
    field: int | None
    """None for one that takes the whole sample."""
    function: Any
    deterministic: bool

    @classmethod
    def of(cls, field: int | None, function: Any, vouched: bool) -> _CachedStep:
        """A declaration does not reach a step that is seen to be random."""
        is_declared = vouched or is_declared_deterministic(function)
        is_believed = is_declared and random_step_in(function) is None
        return cls(field, function, is_believed or is_deterministic(function))

    def touches(self, other: _CachedStep) -> bool:
        return None in (self.field, other.field) or self.field == other.field


class CachedReader:
    """`read` gives the dataset's samples through the cache. It is None if nothing is kept."""

    def __init__(self, dataset: Any, cache: CacheProvider) -> None:
        self._cache = cache
        self.notes: list[Note] = []
        read = self._reader(resolve(dataset), [], vouched=False)
        self.read = read if self.notes else None

    def _reader(self, node: Node, steps: list[_CachedStep], vouched: bool) -> Read:
        """`steps` are those of the datasets around it. One may have `vouched` for all within."""
        if isinstance(node, Select):
            inner = self._reader(node.child(), steps, vouched)
            return lambda index: inner(node.indices[index])
        if isinstance(node, Concat):
            parts = [self._reader(child, steps, vouched) for child in node.children()]
            return functools.partial(_from_parts, parts, node)
        if isinstance(node, Map):
            vouched = vouched or node.deterministic
            return self._reader(node.child(), [*_own_steps(node, vouched), *steps], vouched)

        dataset, owner = node.untransformed(), node.owner
        read, steps = dataset.__getitem__, [*_own_steps(node, vouched), *steps]
        if owner == FILES and dataset._images:
            read = dataset._stored_sample
            steps.insert(0, _CachedStep(INPUT, dataset._images, True))
        kept, rest = _split(steps)
        identify, source = self._identity(dataset, owner, vouched)
        if source is None or not (identify or kept):
            return functools.partial(_through, read, _functions(steps))
        names = [name_callable(step.function) for step in kept]
        self.notes.append(Note(", ".join([type(dataset).__name__, *names]), "kept in the cache"))
        finish = functools.partial(_through, lambda sample: sample, _functions(kept))
        depends_on = source, [step[:2] for step in kept], decoding_settings()
        read = self._cache.kept(CacheableWork(read, finish, identify, depends_on))
        return functools.partial(_through, read, _functions(rest))

    def _identity(
        self, dataset: Any, owner: str, vouched: bool
    ) -> tuple[Callable[[Any], tuple[str, str]] | None, Any]:
        """Give `CacheableWork.identify`, and what stands for the source if it is deterministic."""
        if owner == FOLDER:
            is_known = has_stock_loader(dataset) or is_declared_deterministic(dataset.loader)
            source = (str(dataset.root), dataset.loader) if is_known or vouched else None
            return functools.partial(_of_file, dataset), source
        is_table = owner == FILES and hasattr(dataset._rows, "gather")
        if is_table or owner in (TENSORS, *IN_MEMORY_IMAGES) or type(dataset) in _SEQUENCES:
            return None, (len(dataset), len(self.notes))
        # Nothing tells which files it reads, so what it gives holds for this run only.
        is_believed = vouched and random_step_in(dataset) is None
        this_run = (self._cache.run, dataset) if is_believed else None
        return lambda index: (repr(index), ""), this_run


def _of_file(dataset: Any, index: Any) -> tuple[str, str]:
    path, label = dataset.samples[index]
    name, version = file_identity(path)
    return name, f"{version} {label!r}"


def _own_steps(node: Node, vouched: bool) -> list[_CachedStep]:
    return [
        _CachedStep.of(field, step, vouched)
        for field, transform in node.transforms()
        for step in ([transform] if field is None else flatten(transform))
    ]


def _split(steps: Sequence[_CachedStep]) -> tuple[list[_CachedStep], list[_CachedStep]]:
    """Those to keep, and the rest."""
    kept: list[_CachedStep] = []
    rest: list[_CachedStep] = []
    for step in steps:
        (kept if step.deterministic and not any(map(step.touches, rest)) else rest).append(step)
    # Conversions are quick, and floats would take four times the room.
    while kept and is_conversion(kept[-1].function):
        rest.insert(0, kept.pop())
    return kept, rest


def _functions(steps: Sequence[_CachedStep]) -> list[Callable[[Any], Any]]:
    functions: list[Callable[[Any], Any]] = []
    for field, run in itertools.groupby(steps, key=lambda step: step.field):
        own = [step.function for step in run]
        functions += [on_field(field, each) for each in (own if field is None else [Chain(own)])]
    return functions


def _through(read: Read, functions: Sequence[Callable[[Any], Any]], index: Any) -> Any:
    sample = read(index)
    for function in functions:
        sample = function(sample)
    return sample


def _from_parts(parts: Sequence[Read], node: Concat, index: int) -> Any:
    part, index = node.part_and_index(range(len(node.dataset))[index])
    return parts[part](index)
