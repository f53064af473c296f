"""Finding this process's rank under `distributed=`, and keeping the ranks in agreement."""

from __future__ import annotations

import contextlib
import os
import pickle
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from .._edits.editor import Editor, EditScope, detached
from .._edits.weights import is_weighted
from .._engine.base import Progress
from .._plan.batchers import Rank
from .._plan.orders.base import draw_seed
from .._plan.sampler_state import NOT_RANDOM, nested_samplers
from .._plan.samplers import as_planned, plans_batches
from .._tree.parts import file_of
from .._types import listed
from .._util.arrays import numbers_of
from .._util.messages import name_key
from .config import LoaderConfig
from .epoch_counter import EpochCounter
from .process_groups import Group, all_gather, seed_across_groups, whole_world

_COMPARED_FILES = 256
_COMPARED_KEYS = 64
_SHARD_COUNTS = "num_replicas", "num_processes", "world_size", "_world_size"


def rank_in(config: LoaderConfig) -> Rank:
    """Return which shard of each step this loader takes, and how many shards there are."""
    given = config.options.distributed
    if not given:
        rank = Rank()
    elif isinstance(given, tuple):
        rank = Rank(*given)
    elif given is True and config.data_parallel_rank is not None:
        rank = Rank(*config.data_parallel_rank)
    else:
        group = _group_of(config)
        rank = Rank(group.own_rank(), len(group.ranks))
    return rank._replace(pads_at_end=config.pads_at_end)


def communicates(config: LoaderConfig) -> bool:
    """Say whether the ranks are a process group, so that `iter()` and `sync()` are collectives."""
    given = config.options.distributed
    return given is True or isinstance(given, Group)


def shares_batches(config: LoaderConfig) -> bool:
    """Say whether other processes may need the same batches, as under tensor parallelism."""
    return communicates(config) and rank_in(config).world_size < dist.get_world_size()


def _common_seed(config: LoaderConfig, drawn: int) -> int:
    """Return one seed for all groups that run this loader, given the one this group drew."""
    size, dataset = len(_group_of(config).ranks), config.dataset
    if size == dist.get_world_size():
        return drawn
    return seed_across_groups(f"{size}/{len(dataset) if isinstance(dataset, Sized) else 0}", drawn)


def _group_of(config: LoaderConfig) -> Group:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "distributed=True needs a process group. Call torch.distributed.init_process_group "
            "first, or pass distributed=(rank, world_size)."
        )
    given = config.options.distributed
    return given if isinstance(given, Group) else whole_world()


def warn_if_uneven(config: LoaderConfig) -> None:
    """Warn of exclusions under a sampler that shards, such as torch's `DistributedSampler`."""
    if not (config.options.edits.excludes_any() and dist.is_available() and dist.is_initialized()):
        return
    samplers = nested_samplers(config.sampler, config.batch_sampler)
    names = "num_replicas", "num_processes"
    if any(getattr(sampler, name, 1) != 1 for sampler in samplers for name in names):
        warnings.warn(
            "Under a sampler that shards, exclusions give the ranks unequal numbers of steps, "
            "which hangs training. Make the loader with distributed=True in its place.",
            stacklevel=5,
        )


def lacks_common_order(config: LoaderConfig) -> bool:
    """Say whether the order is random and the ranks have no way to learn rank 0's seed."""
    is_pair = isinstance(config.options.distributed, tuple)
    if (planned := as_planned(config.key_sampler)) is not None:
        return is_pair and planned._is_random
    return is_pair and type(config.key_sampler) not in NOT_RANDOM


def check_shardable(config: LoaderConfig, shared_seed: int | None = None) -> None:
    """Raise unless the loader's epochs can be sharded over ranks in equal steps."""
    options = config.options
    if not options.distributed:
        return
    if isinstance(config.dataset, IterableDataset):
        raise ValueError(
            "distributed= shards indices, which an iterable dataset has not. Leave it out, and "
            "have the dataset's __iter__ take its rank's share."
        )
    if options.on_error == "skip":
        raise ValueError(
            'on_error="skip" would give the ranks unequal batches. With distributed=, pass '
            'on_error="substitute".'
        )
    names = _SHARD_COUNTS if config.has_own_batches else _SHARD_COUNTS[:1]
    for inner in nested_samplers(config.key_sampler):
        if any(getattr(inner, name, None) not in (None, 1) for name in names):
            raise ValueError(
                f"The {type(inner).__name__} takes a rank's share already, so distributed= would "
                "shard twice. Leave one of them out. If Lightning added it, pass "
                "use_distributed_sampler=False."
            )
    if options.seed is None and shared_seed is None and lacks_common_order(config):
        raise ValueError(
            f"With distributed={options.distributed}, the ranks cannot share their order, "
            "and their shares would overlap. Pass the same seed= on every rank."
        )


def _facts_of(config: LoaderConfig, epoch: int) -> dict[str, Any]:
    """Return the values that must be equal on all ranks, by their names in an error."""
    dataset: Any = config.dataset
    length = len(dataset) if hasattr(dataset, "__len__") else 0
    groups, sampler = config.batch_sampler, config.key_sampler
    weights = numbers_of(sampler.weights).tobytes() if is_weighted(sampler) else b""
    paths = (file_of(dataset, index) for index in range(0, length, length // _COMPARED_FILES + 1))
    names = repr([path and os.path.basename(path) for path in paths])
    return {
        "the dataset's length": length,
        "the dataset's files (a checksum)": zlib.crc32(names.encode()),
        "the sampler's weights (a checksum)": zlib.crc32(weights),
        "batch_size": getattr(groups, "batch_size", None),
        "budget": groups.budget if plans_batches(groups) else None,
        "drop_last": getattr(groups, "drop_last", None),
        "seed": config.options.seed,
        "the epoch": epoch,
        "the excluded samples (a checksum)": zlib.crc32(config.options.edits.excluded().tobytes()),
    }


def _exchange(config: LoaderConfig, facts: Mapping[str, Any], payload: Any = None) -> list[Any]:
    """Gather each rank's payload in a collective, and raise on all ranks if their facts differ."""
    group = _group_of(config)
    gathered = all_gather(group, (dict(facts), payload))
    leader, first = group.ranks[0], gathered[0][0]
    for rank, (own, _) in zip(group.ranks, gathered, strict=True):
        if own.keys() != first.keys():
            raise RuntimeError(
                f"Ranks {leader} and {rank} are out of step. All must call sync() and iter() at "
                "the same points."
            )
        for name in (name for name in first if own[name] != first[name]):
            raise RuntimeError(
                f"The ranks differ in {name}: rank {leader} has {name_key(first[name])} and rank "
                f"{rank} has {name_key(own[name])}, so their shares would overlap or their steps "
                "differ. Make and change the loader in the same way on every rank."
            )
    return [own for _, own in gathered]


class RankSync:
    """Keeps the ranks of a process group on one seed, one order and the same edits."""

    def __init__(self) -> None:
        self.seed: int | None = None
        """Rank 0's seed, which takes the place of `seed=` for the order and the fused steps."""
        self.waiting: list[bytes] = []
        """This rank's edits since the last `sync`: a method of the editor, and its arguments."""

    def agree_on_seed(self, config: LoaderConfig, epoch: int) -> bool:
        """Check that the ranks agree and take rank 0's seed. Return whether that seed is new."""
        if not communicates(config):
            return False
        generator, had_seed = getattr(config.sampler, "generator", None), self.seed is not None
        if plans_batches(config.batch_sampler):
            generator = config.batch_sampler.generator
        needs_seed = not had_seed and config.options.seed is None
        own = draw_seed(generator or config.generator) if needs_seed else self.seed
        seed, is_new = _exchange(config, _facts_of(config, epoch), (own, needs_seed))[0]
        self.seed = _common_seed(config, seed) if is_new else seed
        return self.seed is not None and not had_seed

    def compare_orders(self, config: LoaderConfig, progress: Progress) -> None:
        """Check that the ranks draw alike, since a sampler may have a generator of its own."""
        assert progress.plan is not None
        order, position = progress.plan.order, progress.cursor.position
        facts: dict[str, Any] = {"the position": position, "the number of steps": None}
        with contextlib.suppress(TypeError):  # it has no length
            facts["the number of steps"] = progress.plan.batches(progress.cursor)
        keys = repr(list(listed(order.keys(position, position + _COMPARED_KEYS))))
        _exchange(config, {**facts, **order.facts(), "the sampler's order": keys})

    def gather(
        self, config: LoaderConfig, facts: Mapping[str, Any], payload: Any = None
    ) -> list[Any]:
        """Check that all ranks have these facts, and return each one's payload."""
        return _exchange(config, facts, payload)

    def defer(self, editor: Editor, scope: EditScope, method: str, given: Any, *rest: Any) -> None:
        """Check an edit now, and keep it for the next `sync`."""
        given = list(given) if isinstance(given, Iterable) and not hasattr(given, "ndim") else given
        getattr(editor, method)(scope, given, *rest)
        # Now, so that what cannot be sent fails here, and not while the others wait for it.
        self.waiting.append(pickle.dumps((method, detached((given, *rest), to_cpu=True))))

    def sync(
        self, config: LoaderConfig, epochs: EpochCounter, editor: Editor, scope: EditScope
    ) -> None:
        """Apply the waiting edits of all ranks, in the order of the ranks."""
        position = epochs.latest and epochs.latest.cursor.position
        facts = {**_facts_of(config, epochs.next_epoch), "the position": position}
        everyones, self.waiting = _exchange(config, facts, self.waiting), []
        refusal = None
        with scope.edits.lock:
            for method, arguments in (pickle.loads(edit) for own in everyones for edit in own):
                try:
                    getattr(editor, method)(scope, *arguments)()
                except ValueError as error:  # it is so on all ranks, and the rest still apply
                    refusal = refusal or error
        if refusal is not None:
            raise refusal

    def warn_if_waiting(self, moment: str) -> None:
        if self.waiting:
            warnings.warn(
                f"{len(self.waiting)} edits of this rank have not taken effect {moment}. Under "
                "distributed= they wait for loader.sync(), which all ranks must call.",
                stacklevel=3,
            )
