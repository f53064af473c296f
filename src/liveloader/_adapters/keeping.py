"""Caching for datasets that are read sample by sample.

A dataset is taken apart into a source and steps. The steps that are known or declared to be
deterministic, up to the first that is not, run once.
"""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._fields import INPUT, TARGET, map_field, map_jointly
from .._messages import name_callable
from .._randomness import global_draws
from .._types import Shelves
from .chain import Chain
from .columns import ARRAYS, VISION_DATASETS
from .fingerprints import Fingerprint
from .packing import Unpackable, pack, unpack
from .photos import FOLDER, decoding_settings, file_identity, has_stock_loader
from .registry import equivalent_dataset, equivalent_step, is_declared_deterministic
from .search import random_step_in
from .stock import FILES, TORCH_DATASETS, TRANSFORMED, Note, Unrecognised, getitem_owner, stock_name
from .transforms import converts, flatten

Read: TypeAlias = Callable[[Any], Any]
_FIXED = {"Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "FiveCrop", "TenCrop"}


def is_deterministic(step: Any) -> bool:
    return is_declared_deterministic(step) or all(map(_is_fixed, flatten(equivalent_step(step))))


def _is_fixed(step: Any) -> bool:
    try:
        return converts(step) or stock_name(step).rpartition(".")[2] in _FIXED
    except Unrecognised:
        return False


class _Step(NamedTuple):
    field: int | None
    """None for one that takes the whole sample."""
    function: Any
    deterministic: bool


class _Source(NamedTuple):
    read: Read
    identity: Callable[[Any, Any], tuple[str, str]]
    """From an index and, if the source is cheap, its sample: which it is, and which version."""
    is_cheap: bool
    depends_on: Any


class Keeping:
    """`read` gives the dataset's samples through the cache. It is None if nothing is kept."""

    def __init__(self, dataset: Any, shelves: Shelves) -> None:
        self._shelves, self._count = shelves, 0
        self.notes: list[Note] = []
        read = self._reader(dataset, [], vouched=False)
        self.read = read if self.notes else None

    def _reader(self, dataset: Any, steps: list[_Step], vouched: bool) -> Read:
        dataset = equivalent_dataset(dataset)
        owner = getitem_owner(dataset)
        if owner == f"{TORCH_DATASETS}.Subset":
            inner = self._reader(dataset.dataset, steps, vouched)
            return lambda index: inner(dataset.indices[index])
        if owner == f"{TORCH_DATASETS}.ConcatDataset":
            parts = [self._reader(part, steps, vouched) for part in dataset.datasets]
            return functools.partial(_from_parts, parts, [0, *dataset.cumulative_sizes])
        if owner == TRANSFORMED:
            vouched = vouched or dataset.deterministic
            joint = [] if dataset.joint is None else [_step(None, dataset.joint, vouched)]
            return self._reader(
                dataset.dataset, [*joint, *_own_steps(dataset, vouched), *steps], vouched
            )
        if owner in VISION_DATASETS:
            steps, dataset = [*_own_steps(dataset, vouched), *steps], copy.copy(dataset)
            dataset.transform = dataset.target_transform = None
        elif owner == FILES and dataset._images:
            steps = [_Step(INPUT, dataset._images, True), *steps]
        return self._through_cache(dataset, self._source(dataset, owner, vouched), steps)

    def _source(self, dataset: Any, owner: str, vouched: bool) -> _Source | None:
        if owner == FOLDER and (
            vouched or has_stock_loader(dataset) or is_declared_deterministic(dataset.loader)
        ):

            def of_file(index: Any, sample: Any) -> tuple[str, str]:
                path, label = dataset.samples[index]
                name, version = file_identity(path)
                return name, f"{version} {label!r}"

            return _Source(dataset.__getitem__, of_file, False, (str(dataset.root), dataset.loader))
        if owner == FILES and hasattr(dataset._rows, "gather"):
            return _Source(dataset._stored_sample, _by_content, True, dataset.files[:1])
        if owner in {*VISION_DATASETS, f"{TORCH_DATASETS}.TensorDataset"} - {FOLDER} or type(
            dataset
        ) in (*ARRAYS, list, tuple):
            return _Source(dataset.__getitem__, _by_content, True, (len(dataset), self._count))
        if vouched and random_step_in(dataset) is None:
            # Nothing tells which files it reads, so what it gives holds for this run only.
            return _Source(
                dataset.__getitem__,
                lambda index, _: (repr(index), ""),
                False,
                (self._shelves.run, dataset),
            )
        return None

    def _through_cache(self, dataset: Any, source: _Source | None, steps: list[_Step]) -> Read:
        self._count += 1
        kept, rest = _split(steps)
        if source is None or (source.is_cheap and not kept):
            return _composed(dataset.__getitem__, steps)
        names = [type(dataset).__name__] * (not source.is_cheap) + [
            name_callable(s.function) for s in kept
        ]
        self.notes.append(Note(", ".join(names), "kept in the cache"))
        return _composed(_Kept(source, kept, self._shelves), rest)


class _Kept:
    def __init__(self, source: _Source, steps: Sequence[_Step], shelves: Shelves) -> None:
        self._source, self._finish = source, _composed(lambda sample: sample, steps)
        self._fingerprint = Fingerprint((source.depends_on, [step[:2] for step in steps]))
        self._shelf = shelves.shelf(f"samples {self._fingerprint.digest} {_settings()}")
        self._is_usable = True

    def __call__(self, index: Any) -> Any:
        source, identity = self._source, None
        sample = source.read(index) if source.is_cheap else None
        try:
            identity = source.identity(index, sample) if self._is_usable else None
        except Unpackable as kind:
            self._give_up(f"a sample holds {kind}")
        if identity and (data := self._shelf.get(*identity)) is not None:
            return unpack(data)
        if identity is None or self._shelf.is_full:
            return self._finish(sample if source.is_cheap else source.read(index))
        before = global_draws()
        with self._fingerprint.watching():
            sample = self._finish(sample if source.is_cheap else source.read(index))
        try:
            if global_draws() == before:
                self._shelf.put(*identity, pack(sample))
            else:
                self._give_up("what was declared deterministic draws random numbers")
        except Unpackable as kind:
            self._give_up(f"a sample holds {kind}")
        return sample

    def _give_up(self, reason: str) -> None:
        self._is_usable = False
        warnings.warn(f"These samples are not cached, because {reason}.", stacklevel=2)


def _settings() -> str:
    import torch

    return f"{decoding_settings()} {torch.get_default_dtype()}"


def _by_content(index: Any, sample: Any) -> tuple[str, str]:
    return repr(index), hashlib.sha256(pack(sample).data).hexdigest()


def _step(field: int | None, function: Any, vouched: bool) -> _Step:
    """A declaration does not reach a step that is seen to be random."""
    declared = (vouched or is_declared_deterministic(function)) and not random_step_in(function)
    return _Step(
        field,
        function,
        declared or (is_deterministic(function) and not is_declared_deterministic(function)),
    )


def _own_steps(dataset: Any, vouched: bool) -> list[_Step]:
    transforms = {INPUT: dataset.transform, TARGET: dataset.target_transform}
    return [
        _step(field, step, vouched) for field in transforms for step in flatten(transforms[field])
    ]


def _split(steps: Sequence[_Step]) -> tuple[list[_Step], list[_Step]]:
    """A step is kept unless one before it that is not touches its field."""
    is_kept: list[bool] = []
    for step in steps:
        earlier = (s.field for s, kept in zip(steps, is_kept, strict=False) if not kept)
        is_kept.append(
            step.deterministic
            and not any(None in (f, step.field) or f == step.field for f in earlier)
        )
    # Conversions are quick, and floats would take four times the room.
    for place in reversed(range(len(steps))):
        if is_kept[place] and not converts(steps[place].function):
            break
        is_kept[place] = False
    pairs = list(zip(steps, is_kept, strict=True))
    return [step for step, kept in pairs if kept], [step for step, kept in pairs if not kept]


def _composed(read: Read, steps: Sequence[_Step]) -> Read:
    runs: list[tuple[int | None, list[Any]]] = []
    for field, function, _ in steps:
        if field is None or not runs or runs[-1][0] != field:
            runs.append((field, []))
        runs[-1][1].append(function)
    functions = [
        functools.partial(map_jointly, function=own[0])
        if field is None
        else functools.partial(map_field, field=field, function=Chain(own))
        for field, own in runs
    ]
    return lambda index: functools.reduce(
        lambda sample, function: function(sample), functions, read(index)
    )


def _from_parts(parts: Sequence[Read], starts: Sequence[int], index: int) -> Any:
    index = range(starts[-1])[index]
    part = bisect.bisect_right(starts, index) - 1
    return parts[part](index - starts[part])
