"""The loader being diagnosed. Each probe has its own process, and so may modify it freely."""

from __future__ import annotations

import copy
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from .._cloning.copying import TorchLoader, clone
from .._cloning.errors import CannotClone
from .._compat.loaders import INNER_LOADER_NAMES
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader
from .._tree.search import objects_in
from .._types import T

_PLAIN = {
    "with_info": False,
    "negatives": None,
    "distributed": False,
    "device": None,
    "pad_last": False,
}
_BATCH_SECONDS, _LEAST_BATCH = 0.25, 4
"""Limits for shrinking the batches of slow samples, so that the checks still take seconds."""
_MAX_DRAWN = 1_000_000


class Target:
    """The loader to diagnose, unwrapped. Any other iterable is examined by its batches alone."""

    def __init__(self, given: Any, training: bool) -> None:
        self.loader: Any = _innermost(given)
        self.training = training
        self.is_torch = isinstance(self.loader, TorchLoader)
        self.is_liveloader = isinstance(self.loader, DataLoader)
        self.dataset: Any = self.loader.dataset if self.is_torch else None
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.is_indexed = self.is_torch and not self.is_stream
        self.sample_seconds = 0.0
        """The time to make one sample, or 0 until it has been measured."""
        # In a probe's process the default is that by which the probe was started.
        context = self.loader.multiprocessing_context if self.is_torch else None
        chosen = (context or multiprocessing).get_start_method(allow_none=True)
        self.start_method: str = chosen or multiprocessing.get_all_start_methods()[0]

    @property
    def options(self) -> Any:
        """The options of a liveloader DataLoader."""
        return LoaderControl(self.loader).options

    def objects(self) -> Iterator[Any]:
        return objects_in(self.dataset)

    def local_copy(self) -> Any:
        """Return a copy of the loader that joins no collective and shares no workers with it."""
        if not self.is_torch:
            return self.loader
        changes: dict[str, Any] = {"pin_memory": False, **(_PLAIN if self.is_liveloader else {})}
        size = self.loader.batch_size or 0
        affordable = _BATCH_SECONDS / (self.sample_seconds or 1e-9)
        if size > max(affordable, _LEAST_BATCH) and self._plain_sampler() is not None:
            changes["batch_size"] = max(int(affordable), _LEAST_BATCH)
        try:
            loader = clone(self.loader, **changes)
        except CannotClone:
            loader = copy.copy(self.loader)
            vars(loader).update(_iterator=None, pin_memory=False)
        if "_synchronized" in vars(loader):  # upgraded after Accelerate
            loader._synchronized = [], None
        return loader

    def _plain_sampler(self) -> Any:
        sampler = getattr(self.loader.batch_sampler, "sampler", None)
        return sampler if type(sampler) in (SequentialSampler, RandomSampler) else None

    def reader(
        self, keys: Sequence[Any] | None, collate_fn: Callable[[Any], Any] | None, **changes: Any
    ) -> Any:
        """Return a loader with the same workers, which calls `collate_fn` on each sample."""
        names = "worker_init_fn", "multiprocessing_context", "persistent_workers"
        options = {name: getattr(self.loader, name) for name in names}
        options.update(num_workers=min(2, self.loader.num_workers), collate_fn=collate_fn)
        options.update(sampler=keys, batch_size=None if self.loader.batch_sampler is None else 1)
        if self.is_liveloader:
            options.update(seed=self.options.seed, fuse=self.options.fuse, edits=self.options.edits)
        make = DataLoader if self.is_liveloader else TorchLoader
        return make(self.dataset, **options | changes)

    def groups(self) -> Iterator[list[Any]]:
        """Iterate over the keys of each batch of an epoch."""
        if self.loader.batch_sampler is None:
            return ([key] for key in self.loader.sampler)
        return map(list, self.loader.batch_sampler)

    def some_keys(self, most: int) -> list[Any]:
        """Return up to `most` keys that an epoch may read, chosen at random."""
        keys: Sequence[Any]
        if (sampler := self._plain_sampler()) is not None:
            keys = range(len(sampler.data_source))
        else:
            drawn = within(itertools.chain.from_iterable(self.groups()), 0.3)
            keys = list(itertools.islice(drawn, _MAX_DRAWN))
        count = len(keys)
        order = np.random.default_rng(0).choice(count, min(count, most), replace=False).tolist()
        # The ends come first, since a wrong length shows there.
        places = list(dict.fromkeys([0, count - 1, *order]))[: len(order)]
        excluded = set(self.options.edits.excluded().tolist()) if self.is_liveloader else ()
        return [keys[place] for place in places if not (excluded and keys[place] in excluded)]

    def is_for_training(self) -> bool:
        """Return whether the loader is for training, as the user said or its shuffling suggests."""
        if self.training or not self.is_indexed:
            return self.training
        first, second = (repr(list(itertools.islice(self.groups(), 16))) for _ in range(2))
        sampler = getattr(self.loader.batch_sampler, "sampler", None)
        return first != second or getattr(sampler, "shuffle", False) is True


def within(items: Iterable[T], seconds: float, at_least: int = 1) -> Iterator[T]:
    """Yield items until `seconds` have passed since the first, and `at_least` have come."""
    deadline = None
    for count, item in enumerate(items, start=1):
        deadline = deadline or time.monotonic() + seconds
        yield item
        if count >= at_least and time.monotonic() > deadline:
            return


def _innermost(given: Any) -> Any:
    if isinstance(given, torch.utils.data.Dataset | str | bytes) or not isinstance(given, Iterable):
        raise TypeError(
            f"Expected a loader, but got a {type(given).__name__}. Put a dataset into the "
            "DataLoader that you train with, and pass that."
        )
    for name in INNER_LOADER_NAMES:
        inner = getattr(given, "__dict__", {}).get(name)
        if isinstance(inner, TorchLoader):
            return _innermost(inner)
    return given
