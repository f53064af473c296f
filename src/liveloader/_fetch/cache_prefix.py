"""What to cache of a dataset that is read sample by sample.

It is taken apart into a source and steps. The steps that are known or declared to be deterministic,
up to the first that is not, run once.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._transforms.containers import flatten
from .._transforms.per_sample.chain import Chain
from .._transforms.registry import is_declared_deterministic
from .._transforms.table import is_conversion, is_deterministic
from .._tree.identify import FILES, TORCH_DATASETS, TRANSFORMED, Note, getitem_owner
from .._tree.parts import part_and_index
from .._tree.registry import equivalent_dataset
from .._tree.search import random_step_in
from .._types import CacheableWork, CacheProvider
from .._util.fields import INPUT, TARGET, on_field
from .._util.messages import name_callable
from .sources.columns import ARRAYS, VISION_DATASETS
from .sources.encoded_images import FOLDER, decoding_settings, file_identity, has_stock_loader

Read: TypeAlias = Callable[[Any], Any]
_IN_MEMORY = {*VISION_DATASETS, f"{TORCH_DATASETS}.TensorDataset"} - {FOLDER}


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
        read = self._reader(dataset, [], vouched=False)
        self.read = read if self.notes else None

    def _reader(self, dataset: Any, steps: list[_CachedStep], vouched: bool) -> Read:
        """`steps` are those of the datasets around it. One may have `vouched` for all within."""
        dataset = equivalent_dataset(dataset)
        owner = getitem_owner(dataset)
        if owner == f"{TORCH_DATASETS}.Subset":
            inner = self._reader(dataset.dataset, steps, vouched)
            return lambda index: inner(dataset.indices[index])
        if owner == f"{TORCH_DATASETS}.ConcatDataset":
            parts = [self._reader(part, steps, vouched) for part in dataset.datasets]
            return functools.partial(_from_parts, parts, dataset)
        if owner == TRANSFORMED:
            vouched = vouched or dataset.deterministic
            joint = [] if dataset.joint is None else [_CachedStep.of(None, dataset.joint, vouched)]
            steps = [*joint, *_own_steps(dataset, vouched), *steps]
            return self._reader(dataset.dataset, steps, vouched)

        read = dataset.__getitem__
        if owner in VISION_DATASETS:
            steps, dataset = [*_own_steps(dataset, vouched), *steps], copy.copy(dataset)
            dataset.transform = dataset.target_transform = None
            read = dataset.__getitem__
        elif owner == FILES and dataset._images:
            read, steps = (
                dataset._stored_sample,
                [_CachedStep(INPUT, dataset._images, True), *steps],
            )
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
        if is_table or owner in _IN_MEMORY or type(dataset) in (*ARRAYS, list, tuple):
            return None, (len(dataset), len(self.notes))
        # Nothing tells which files it reads, so what it gives holds for this run only.
        is_believed = vouched and random_step_in(dataset) is None
        this_run = (self._cache.run, dataset) if is_believed else None
        return lambda index: (repr(index), ""), this_run


def _of_file(dataset: Any, index: Any) -> tuple[str, str]:
    path, label = dataset.samples[index]
    name, version = file_identity(path)
    return name, f"{version} {label!r}"


def _own_steps(dataset: Any, vouched: bool) -> list[_CachedStep]:
    given = {INPUT: dataset.transform, TARGET: dataset.target_transform}
    return [
        _CachedStep.of(field, step, vouched) for field in given for step in flatten(given[field])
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


def _from_parts(parts: Sequence[Read], dataset: Any, index: int) -> Any:
    part, index = part_and_index(dataset, range(len(dataset))[index])
    return parts[part](index)
