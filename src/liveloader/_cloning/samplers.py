"""The samplers of a clone."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, Dataset

from .._compat.accelerate import BATCH_SHARD
from .._compat.loaders import REPEAT_SAMPLER
from .._compat.torch_data import given_length, is_stream_sampler
from .._loader.loader import DataLoader
from .._plan.rebuilding.resizing import (
    UNBATCHED,
    CannotResize,
    resized_batch_sampler,
    resized_sampler,
)
from .._plan.sampler_state import DATASET_NAMES, NOT_RANDOM, nested_samplers
from .._plan.samplers import as_planned, plans_batches
from .errors import CannotClone, full_name

_PLAIN_BATCH_SAMPLERS = (
    full_name(BatchSampler),
    "torchdata.stateful_dataloader.sampler.BatchSampler",
)
_SHUFFLERS = (full_name(data.RandomSampler), "torchdata.stateful_dataloader.sampler.RandomSampler")
_CHANGES = ("batch_size", "drop_last", "shuffle", "sampler", "dataset", "generator")


class Copier:
    """A deep copier of generators and samplers that preserves sharing and skips the dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._memo: dict[int, Any] = {id(each): each for each in (dataset, torch.default_generator)}

    def generator(self, generator: torch.Generator | None) -> torch.Generator | None:
        return copy.deepcopy(generator, self._memo)

    def sampler(self, sampler: Any) -> Any:
        if isinstance(sampler, Iterator):
            raise CannotClone(
                f"The sampler is a {type(sampler).__name__}, a one-shot iterator that both loaders "
                "would consume. Pass a sampler that can be iterated again."
            )
        if sampler is None or type(sampler) in NOT_RANDOM:
            return sampler
        for inner in nested_samplers(sampler):
            for name, value in getattr(inner, "__dict__", {}).items():
                if isinstance(value, Dataset) or name in DATASET_NAMES:
                    self._memo[id(value)] = value
        try:
            return copy.deepcopy(sampler, self._memo)
        except Exception as error:
            raise CannotClone(
                f"The sampler {type(sampler).__name__} cannot be copied ({error}), and sharing it "
                "would let the clone disturb the original. Pass a new one to clone()."
            ) from error


class Sampling(NamedTuple):
    """The attributes of a loader that decide which samples form each batch."""

    sampler: Any
    batch_sampler: Any
    batch_size: int | None
    drop_last: bool


def new_sampling(
    loader: Any, changes: Mapping[str, Any], generator: Any, copier: Copier
) -> Sampling:
    if changes.get("batch_sampler") is not None:
        dataset = changes.get("dataset", loader.dataset)
        given = {name: changes[name] for name in _CHANGES[:4] if name in changes}
        model = data.DataLoader(dataset, batch_sampler=changes["batch_sampler"], **given)
        groups = model.batch_sampler
        if full_name(type(loader.batch_sampler)) == REPEAT_SAMPLER:
            groups = type(loader.batch_sampler)(groups)
        elif full_name(type(shard := loader.batch_sampler)) == BATCH_SHARD and plans_batches(
            groups
        ):
            rank = shard.num_processes, shard.process_index
            groups = type(shard)(groups, *rank, False, shard.even_batches)
        return Sampling(model.sampler, groups, None, False)

    if loader.batch_sampler is None:
        if changes.get("batch_size") is not None or changes.get("drop_last"):
            raise CannotClone(f"This loader cannot be given a batch size: {UNBATCHED}")
        return Sampling(_sampler(loader.sampler, changes, generator, copier), None, None, False)

    groups = loader.batch_sampler
    if "batch_sampler" in changes and loader.batch_size is None:
        groups = BatchSampler(loader.sampler, 1, False)
    groups, core = _batch_sampler(groups, changes, generator, copier)
    if core is None or (loader.batch_size is None and groups is not core):
        return Sampling(loader.sampler, groups, None, False)
    return Sampling(core.sampler, groups, core.batch_size, core.drop_last)


def _batch_sampler(
    groups: Any, changes: Mapping[str, Any], generator: Any, copier: Copier
) -> tuple[Any, Any]:
    """Return the new batch sampler, and the plain `BatchSampler` inside it or None."""
    name = full_name(type(groups))
    if name == REPEAT_SAMPLER:
        inner, core = _batch_sampler(groups.sampler, changes, generator, copier)
        return type(groups)(inner), core
    if name == BATCH_SHARD:
        if reordering := [c for c in ("shuffle", "sampler", "generator") if c in changes]:
            raise CannotClone(
                f"{reordering[0]} cannot change under Accelerate's BatchSamplerShard, whose "
                "processes must agree on one order. Clone before prepare()."
            )
        inner, core = _batch_sampler(groups.batch_sampler, changes, generator, copier)
        shard = groups.num_processes, groups.process_index
        return type(groups)(inner, *shard, groups.split_batches, groups.even_batches), core
    if plans_batches(groups):
        return _budget_sampler(copier.sampler(groups), changes), None
    if name not in _PLAIN_BATCH_SAMPLERS:
        if wanted := [change for change in _CHANGES[1:] if change in changes]:
            raise CannotClone(
                f"{wanted[0]} cannot be changed: the batches are formed by a "
                f"{type(groups).__name__}, which we cannot rebuild. Pass a new batch_sampler."
            )
        groups = copier.sampler(groups)
        if "batch_size" in changes:
            size = BatchSampler([], changes["batch_size"], False).batch_size  # torch checks it
            with _refusing(size, "batch_sampler"):
                groups = resized_batch_sampler(groups, copier.dataset, size)
        return groups, None

    sampler = _sampler(groups.sampler, changes, generator, copier)
    size = changes.get("batch_size", groups.batch_size)
    plain = BatchSampler(sampler, size, changes.get("drop_last", groups.drop_last))
    if size != groups.batch_size and "sampler" not in changes:
        if (planned := as_planned(sampler)) is not None:
            sampler = planned._resized(size)
        else:
            with _refusing(size, "sampler"):
                sampler = resized_sampler(sampler, copier.dataset, groups.batch_size, size)
    core = type(groups)(sampler, size, plain.drop_last)
    return core, core


@contextlib.contextmanager
def _refusing(size: int, argument: str) -> Iterator[None]:
    try:
        yield
    except CannotResize as error:
        remedy = error.remedy or f"Pass a new {argument}."
        raise CannotClone(f"batch_size cannot be {size}: {error}. {remedy}") from error.__cause__


def _budget_sampler(copied: Any, changes: Mapping[str, Any]) -> Any:
    if wanted := [c for c in ("batch_size", "drop_last", "sampler", "dataset") if c in changes]:
        raise CannotClone(
            f"{wanted[0]} cannot be changed: the batches are formed by a {type(copied).__name__}. "
            "Pass budget=, shuffle= or a new batch_sampler."
        )
    copied.shuffle = bool(changes.get("shuffle", copied.shuffle))
    return copied


def set_budget(twin: Any, changes: Mapping[str, Any]) -> None:
    """Give a clone, whose samplers are its own copies, the budget in `changes`."""
    samplers = [each for each in nested_samplers(twin.batch_sampler) if plans_batches(each)]
    if not samplers or "batch_sampler" in changes:
        raise CannotClone("budget can be changed only for the BudgetSampler that a loader has.")
    # A live loader lets its excluded samples be over the budget.
    is_live = isinstance(twin, DataLoader) and samplers[0] is twin.batch_sampler
    (twin if is_live else samplers[0]).budget = changes["budget"]


def _sampler(sampler: Any, changes: Mapping[str, Any], generator: Any, copier: Copier) -> Any:
    if full_name(type(sampler)) == REPEAT_SAMPLER:
        return type(sampler)(_sampler(sampler.sampler, changes, generator, copier))
    if changes.get("sampler") is not None:
        return changes["sampler"]
    if not any(change in changes for change in ("shuffle", "sampler", "dataset", "generator")):
        return copier.sampler(sampler)
    if is_stream_sampler(sampler):
        return sampler

    source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    source = changes.get("dataset", source)
    if type(sampler) is data.DistributedSampler and "sampler" not in changes:
        shuffle = changes.get("shuffle", sampler.shuffle)
        shard = sampler.num_replicas, sampler.rank
        resharded = type(sampler)(source, *shard, shuffle, sampler.seed, sampler.drop_last)
        resharded.set_epoch(sampler.epoch)
        return resharded
    shuffles = full_name(type(sampler)) in _SHUFFLERS
    shuffles = shuffles and not sampler.replacement and given_length(sampler) is None
    if not (shuffles or type(sampler) is data.SequentialSampler or "sampler" in changes):
        if "shuffle" not in changes and "dataset" not in changes:
            return copier.sampler(sampler)  # as in torch, `generator` does not reach it
        raise CannotClone(
            f"The sampler {type(sampler).__name__} chooses the samples and their order, so shuffle "
            "and dataset cannot change without it. Pass a new sampler, or sampler=None."
        )
    if not changes.get("shuffle", shuffles):
        return data.SequentialSampler(source)
    if shuffles and "generator" not in changes:
        generator = copier.generator(sampler.generator)
    return (type(sampler) if shuffles else data.RandomSampler)(source, generator=generator)
