"""The frozen copy of a loader's attributes, which is all that the code below the loader sees."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, IterableDataset

from .._edits.mixing import is_mixture
from .options import Options


class LoaderConfig(NamedTuple):
    """A loader's arguments at one moment. Those up to `in_order` are torch's attributes."""

    dataset: Any
    sampler: Any
    batch_sampler: Any
    batch_size: int | None
    drop_last: bool
    generator: torch.Generator | None
    collate_fn: Any
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    timeout: float
    worker_init_fn: Any
    multiprocessing_context: Any
    pin_memory: bool
    pin_memory_device: str
    in_order: bool
    is_batched: bool
    index_sampler: Any
    """What torch's loader would iterate over: the batch sampler if `is_batched`, or the sampler."""
    options: Options
    pads_at_end: bool
    """Whether a short step fills rank after rank, as Accelerate expects."""
    data_parallel_rank: tuple[int, int] | None
    """The rank and world size that a trainer has given to `distributed=True`."""

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def plain_batch_sampler(self) -> BatchSampler | None:
        """The batch sampler if it is exactly torch's class, whose work a batcher can do."""
        is_plain = self.is_batched and type(self.index_sampler) is BatchSampler
        return self.index_sampler if is_plain else None

    @property
    def has_own_batches(self) -> bool:
        """Whether a batch sampler of the user's forms the batches."""
        return self.is_batched and self.plain_batch_sampler is None

    @property
    def key_sampler(self) -> Any:
        """The sampler of single keys, or else the user's batch sampler."""
        plain = self.plain_batch_sampler
        return self.index_sampler if plain is None else plain.sampler

    @property
    def mixes(self) -> bool:
        return is_mixture(self.key_sampler)

    def starts_same_workers(self, other: LoaderConfig) -> bool:
        """Say whether workers that were started under `other` also serve this config."""
        pairs = [(getattr(self, name), getattr(other, name)) for name in _OF_WORKERS]
        pairs += [(getattr(self.options, n), getattr(other.options, n)) for n in WORKER_OPTIONS]
        if self.is_iterable:  # a stream's workers form the batches
            pairs.append((self.drop_last, other.drop_last))
        return all(a is b or (isinstance(a, _VALUES) and a == b) for a, b in pairs)


TORCH_ATTRIBUTES = LoaderConfig._fields[: LoaderConfig._fields.index("is_batched")]
WORKER_OPTIONS = "fuse", "cache", "negatives", "on_error", "label_field", "device"
"""The options whose change takes new workers."""
_OF_WORKERS = (
    "dataset",
    "is_batched",
    "mixes",
    *TORCH_ATTRIBUTES[TORCH_ATTRIBUTES.index("collate_fn") : -1],
)
_VALUES = int, float, str, torch.device, types.MethodType
"""The types that are compared by value. Any other object is the same only if it is identical."""
