"""Our loader in the place of one that Accelerate has prepared."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, RandomSampler

from .._compat.versions import can_use
from .._loader.loader import DataLoader
from .._loader.rebuilders import Traced
from .copying import OUR_OPTIONS, clone, torch_arguments
from .errors import CannotClone, full_name
from .samplers import SHARD, given_length

PREPARED = "accelerate.data_loader.DataLoaderShard", "accelerate.data_loader.DataLoaderDispatcher"
ON_XLA = "accelerate.data_loader.MpDeviceLoaderWrapper"
_SEEDABLE = "accelerate.data_loader.SeedableRandomSampler"
_STREAM_SHARD = "accelerate.data_loader.IterableDatasetShard"


class PreparedLoader(DataLoader[Any]):
    """Does what Accelerate's wrapper does, but knows its last batch without reading ahead."""

    _is_accelerate_prepared = True
    _owns_options = True
    _pads_at_end = True  # gather_for_metrics cuts the padding off the end of all ranks' rows
    _processes: int
    """How many different batches a step has, which under tensor parallelism is not one each."""
    _is_alone: bool
    _ends_xla_steps = False
    _synchronized: tuple[list[str], Any]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        from accelerate.state import GradientState
        from accelerate.utils import synchronize_rng_states

        synchronize_rng_states(*self._synchronized)
        self.set_epoch(self._session.epochs.next_epoch)
        iterator, state, signals = self._get_iterator(), GradientState(), _Signals()
        state._add_dataloader(signals)
        try:
            for batch in _in_xla_steps(iterator) if self._ends_xla_steps else iterator:
                signals.end_of_dataloader = not iterator.epoch.engine.has_more()
                if signals.end_of_dataloader:
                    signals.remainder = self._remainder(iterator.step_size)
                yield batch
        finally:
            state._remove_dataloader(signals)

    def _remainder(self, step_size: int) -> int:
        """The real rows in a padded last step of all processes, or 0. -1 stands for unknown."""
        if self._options.distributed or self._is_alone:
            may_pad = not self._is_alone or self._options.pad_last
            return step_size % self.total_batch_size if may_pad else 0
        with contextlib.suppress(TypeError):  # no length, or batches of any size
            if not self._groups.drop_last:
                return self.total_dataset_length % self.total_batch_size
        return -1

    @property
    def _groups(self) -> Any:
        return self.sampler if isinstance(self.sampler, BatchSampler) else self.batch_sampler

    @property
    def total_batch_size(self) -> int:
        is_split = getattr(self._groups, "split_batches", False)
        return int(getattr(self._groups, "batch_size", 1) * (1 if is_split else self._processes))

    @property
    def total_dataset_length(self) -> int:
        dataset: Any = self.dataset
        return len(dataset.dataset if full_name(type(dataset)) == _STREAM_SHARD else dataset)

    def __setattr__(self, name: str, value: Any) -> None:
        is_resize = name == "batch_size" and "_session" in vars(self) and value != self.batch_size
        if is_resize and full_name(type(self.dataset)) == _STREAM_SHARD:
            raise ValueError(
                f"batch_size cannot be set to {value}: Accelerate's IterableDatasetShard deals out "
                "batches of the old size. Set it before prepare()."
            )
        super().__setattr__(name, value)


class _Signals:
    """What Accelerate asks of the running loader."""

    end_of_dataloader = False
    remainder = -1


def _in_xla_steps(batches: Iterator[Any]) -> Iterator[Any]:
    """XLA runs its graph when told that a step has ended, which is its loader's job."""
    sync = importlib.import_module("torch_xla").sync
    for batch in batches:
        sync()
        yield batch
    sync()


def _is_known(wrapper: Any) -> bool:
    from accelerate.state import GradientState

    plain = (
        "upgrade() returns Accelerate's loader as it is, without liveloader's options and edits."
    )
    on_xla = full_name(type(wrapper)) == ON_XLA
    names = ("dataloader.base_dataloader", "_rng_types") if on_xla else ("base_dataloader",)
    return can_use("accelerate", wrapper, *names, otherwise=plain) and can_use(
        "accelerate", GradientState, "_add_dataloader", "_remove_dataloader", otherwise=plain
    )


def upgrade_prepared(wrapper: Any, options: dict[str, Any]) -> DataLoader[Any]:
    from accelerate.state import PartialState

    if not _is_known(wrapper):
        return wrapper  # type: ignore[no-any-return]
    outer = wrapper
    if on_xla := full_name(type(outer)) == ON_XLA:
        wrapper = outer.dataloader
    ours = {name: options.pop(name) for name in OUR_OPTIONS if name in options}
    timeout = wrapper.base_dataloader.timeout
    origin = timeout.origin if isinstance(timeout, Traced) else None
    if origin is not None:
        ours = {**origin._options._asdict(), **ours}
    source = clone(wrapper, **options) if options else wrapper
    arguments = {**torch_arguments(source.base_dataloader), **ours}
    arguments["timeout"] = arguments["timeout"] + 0  # a plain number, which lets go of the origin
    if arguments.get("device") is None:
        arguments["device"] = _device_of(outer)
    shard = _take_over_sharding(source, arguments)
    if arguments.get("seed") is not None:
        _unseed(arguments)

    loader = PreparedLoader(**arguments)
    generator = getattr(source, "synchronized_generator", None)
    rng_types = outer._rng_types if on_xla else vars(source).get("rng_types")
    loader._synchronized, loader._ends_xla_steps = (rng_types or [], generator), on_xla
    loader._processes, loader._is_alone = shard[1], PartialState().num_processes == 1
    if shard[1] != PartialState().num_processes:
        loader._data_parallel_rank = shard
    if origin is not None:
        loader._start_afresh(*origin._session.inheritance())
        if origin._session.epochs.is_restored:
            loader.load_state_dict(origin.state_dict(edits=False))
        origin._session.is_superseded = True
    # Accelerator.save_state asks the wrapper, if it was told to use stateful loaders.
    wrapper.state_dict, wrapper.load_state_dict = loader.state_dict, loader.load_state_dict
    return loader


def _device_of(wrapper: Any) -> Any:
    return wrapper.state.device if full_name(type(wrapper)) == PREPARED[1] else wrapper.device


def _take_over_sharding(wrapper: Any, arguments: dict[str, Any]) -> tuple[int, int]:
    """Put `distributed=` in the place of Accelerate's shard, where it can be.

    Returns this process's shard, and the number of shards.
    """
    from accelerate.state import PartialState

    is_skipping = full_name(type(arguments.get("batch_sampler"))).endswith(".SkipBatchSampler")
    if is_skipping or wrapper.skip_batches:
        raise CannotClone(
            "A loader from skip_first_batches cannot be upgraded. Upgrade the prepared one, and "
            "resume it with load_state_dict()."
        )
    if full_name(type(wrapper)) == PREPARED[1] and PartialState().num_processes > 1:
        raise CannotClone(
            "This loader cannot be upgraded, because Accelerate has one process read for all. "
            "Pass DataLoaderConfiguration(dispatch_batches=False) to the Accelerator."
        )
    shard: Any = arguments.get("batch_sampler")
    if type(shard) is BatchSampler:
        _unwrap(arguments, shard, shard.batch_size)
    if full_name(type(shard)) != SHARD:
        # Without batching, the shard is the sampler. Under pure tensor parallelism there is none.
        for each in (arguments.get("sampler"), arguments["dataset"]):
            if full_name(type(each)) in (SHARD, _STREAM_SHARD):
                return each.process_index, each.num_processes  # type: ignore[union-attr]
        return 0, 1

    groups, rank = shard.batch_sampler, (shard.process_index, shard.num_processes)
    is_the_group = dist.is_initialized() and rank == (dist.get_rank(), dist.get_world_size())
    can_deal = type(groups) is BatchSampler and arguments.get("on_error") != "skip"
    if arguments.get("distributed") or (can_deal and is_the_group and shard.even_batches):
        size = groups.batch_size // (shard.num_processes if shard.split_batches else 1)
        _unwrap(arguments, groups, size)
        arguments["distributed"] = arguments.get("distributed") or True
    return rank


def _unwrap(arguments: dict[str, Any], groups: BatchSampler, size: int) -> None:
    del arguments["batch_sampler"]
    arguments.update(sampler=groups.sampler, batch_size=size, drop_last=groups.drop_last)


def _unseed(arguments: dict[str, Any]) -> None:
    """Accelerate's seeded shuffle gives way to `seed=`."""
    sampler: Any = arguments.get("sampler")
    if full_name(type(sampler)) == _SEEDABLE:
        settings = sampler.data_source, sampler.replacement, given_length(sampler)
        arguments["sampler"] = RandomSampler(*settings)
