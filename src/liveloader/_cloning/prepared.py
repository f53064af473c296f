"""The live loader that replaces one that Accelerate has prepared."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, RandomSampler

from .._compat import accelerate
from .._compat.torch_data import given_length
from .._loader.control import LoaderControl, TrainerLoader
from .._loader.frameworks import TracedTimeout
from .._loader.loader import DataLoader
from .._plan.samplers import plans_batches
from .copying import LIVE_OPTIONS, clone, torch_arguments
from .errors import CannotClone, full_name


class PreparedLoader(TrainerLoader[Any]):
    """A loader that acts as Accelerate's wrapper, but knows its last batch without read-ahead."""

    _is_accelerate_prepared = True
    _processes: int
    """The number of distinct batches in a step. Tensor-parallel processes share one."""
    _is_alone: bool
    _ends_xla_steps = False
    _synchronized: tuple[list[str], Any]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        from accelerate.utils import synchronize_rng_states

        synchronize_rng_states(*self._synchronized)
        self.set_epoch(LoaderControl(self).epochs.next_epoch)
        iterator = super().__iter__()
        with accelerate.active_loader() as status:
            for batch in _in_xla_steps(iterator) if self._ends_xla_steps else iterator:
                status.end_of_dataloader = not iterator.epoch.engine.has_more()
                if status.end_of_dataloader:
                    status.remainder = self._remainder(iterator.epoch.step_size)
                yield batch

    def _remainder(self, step_size: int) -> int:
        """Return the real rows of all processes in a padded last step, 0 if unpadded, or -1."""
        if not hasattr(self._groups, "batch_size") and (self.distributed or self._is_alone):
            return step_size if self._is_alone and self.pad_last else 0  # ranks have unequal rows
        if self.distributed or self._is_alone:
            may_pad = not self._is_alone or self.pad_last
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
        return len(
            dataset.dataset if full_name(type(dataset)) == accelerate.STREAM_SHARD else dataset
        )

    def __setattr__(self, name: str, value: Any) -> None:
        is_resize = name == "batch_size" and "_session" in vars(self) and value != self.batch_size
        if is_resize and full_name(type(self.dataset)) == accelerate.STREAM_SHARD:
            raise ValueError(
                f"batch_size cannot be set to {value}: Accelerate's IterableDatasetShard deals out "
                "batches of the old size. Set it before prepare()."
            )
        super().__setattr__(name, value)


def _in_xla_steps(batches: Iterator[Any]) -> Iterator[Any]:
    """Yield the batches, and mark each step's end for XLA, as XLA's own loader does."""
    sync = importlib.import_module("torch_xla").sync
    for batch in batches:
        sync()
        yield batch
    sync()


def upgrade_prepared(wrapper: Any, options: dict[str, Any]) -> DataLoader[Any]:
    from accelerate.state import PartialState

    outer, on_xla = wrapper, full_name(type(wrapper)) == accelerate.ON_XLA
    if not accelerate.can_upgrade(wrapper, on_xla):
        return wrapper  # type: ignore[no-any-return]
    if on_xla:
        wrapper = outer.dataloader
    live = {name: options.pop(name) for name in LIVE_OPTIONS if name in options}
    timeout = wrapper.base_dataloader.timeout
    origin = timeout.origin if isinstance(timeout, TracedTimeout) else None
    if origin is not None:
        live = {**LoaderControl(origin).options._asdict(), **live}
    source = clone(wrapper, **options) if options else wrapper
    arguments = {**torch_arguments(source.base_dataloader), **live}
    arguments["timeout"] = arguments["timeout"] + 0  # a plain number, which lets go of the origin
    if arguments.get("device") is None:
        is_dispatched = full_name(type(outer)) == accelerate.DISPATCHED
        arguments["device"] = (outer.state if is_dispatched else outer).device
    shard = _take_over_sharding(source, arguments)
    if arguments.get("seed") is not None:
        _unseed(arguments)

    loader = PreparedLoader(**arguments)
    generator = getattr(source, "synchronized_generator", None)
    rng_types = accelerate.xla_rng_types(outer) if on_xla else vars(source).get("rng_types")
    loader._synchronized, loader._ends_xla_steps = (rng_types or [], generator), on_xla
    loader._processes, loader._is_alone = shard[1], PartialState().num_processes == 1
    if shard[1] != PartialState().num_processes:
        LoaderControl(loader).shard_as(shard)
    if origin is not None:
        LoaderControl(loader).inherit(origin)
    # Accelerator.save_state asks the wrapper, if it is set to use stateful loaders.
    wrapper.state_dict, wrapper.load_state_dict = loader.state_dict, loader.load_state_dict
    return loader


def _take_over_sharding(wrapper: Any, arguments: dict[str, Any]) -> tuple[int, int]:
    """Put `distributed=` in the place of Accelerate's shard, where that is possible.

    Returns this process's shard, and the number of shards.
    """
    from accelerate.state import PartialState

    is_skipping = full_name(type(arguments.get("batch_sampler"))).endswith(".SkipBatchSampler")
    if is_skipping or wrapper.skip_batches:
        raise CannotClone(
            "A loader from skip_first_batches cannot be upgraded. Upgrade the prepared one, and "
            "resume it with load_state_dict()."
        )
    if full_name(type(wrapper)) == accelerate.DISPATCHED and PartialState().num_processes > 1:
        raise CannotClone(
            "This loader cannot be upgraded, because Accelerate has one process read for all. "
            "Pass DataLoaderConfiguration(dispatch_batches=False) to the Accelerator."
        )
    shard: Any = arguments.get("batch_sampler")
    if type(shard) is BatchSampler:
        _unwrap(arguments, shard, shard.batch_size)
    if full_name(type(shard)) != accelerate.BATCH_SHARD:
        # Without batching, the shard is the sampler. Under pure tensor parallelism there is none.
        for each in (arguments.get("sampler"), arguments["dataset"]):
            if full_name(type(each)) in (accelerate.BATCH_SHARD, accelerate.STREAM_SHARD):
                return each.process_index, each.num_processes  # type: ignore[union-attr]
        return 0, 1

    groups, rank = shard.batch_sampler, (shard.process_index, shard.num_processes)
    is_the_group = dist.is_initialized() and rank == (dist.get_rank(), dist.get_world_size())
    is_plain = type(groups) is BatchSampler
    can_shard = (is_plain or plans_batches(groups)) and arguments.get("on_error") != "skip"
    if arguments.get("distributed") or (can_shard and is_the_group and shard.even_batches):
        arguments.update(batch_sampler=groups, distributed=arguments.get("distributed") or True)
        if is_plain:
            size = groups.batch_size // (shard.num_processes if shard.split_batches else 1)
            _unwrap(arguments, groups, size)
    return rank


def _unwrap(arguments: dict[str, Any], groups: BatchSampler, size: int) -> None:
    del arguments["batch_sampler"]
    arguments.update(sampler=groups.sampler, batch_size=size, drop_last=groups.drop_last)


def _unseed(arguments: dict[str, Any]) -> None:
    """Replace Accelerate's seeded sampler with a plain one, so that `seed=` sets the order."""
    sampler: Any = arguments.get("sampler")
    if full_name(type(sampler)) == accelerate.SEEDABLE:
        settings = sampler.data_source, sampler.replacement, given_length(sampler)
        arguments["sampler"] = RandomSampler(*settings)
