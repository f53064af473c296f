"""The reshaping of a flat batch of B · k negatives into one with leaves `[B, k, ...]`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from .._transforms.dense.byte_images import ByteImages
from .._util.fields import unshared, with_field
from .._util.messages import name_callable
from .._util.rng import preserve_rng

Path = tuple[Any, ...]


class Folding:
    """A reshaper of the batches of its `collate_fn`, which splits each dimension of samples.

    A length alone may deceive: a list may have as many fields as there are samples, and a
    time-first tensor as many steps. Collating one more sample, once, tells which it is.
    """

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate = self.collate_fn = collate_fn
        self._longer: list[Any] | None = None
        self._counts_samples: dict[Path, bool] = {}
        if collate_fn is default_collate:
            return

        def remembering(samples: Any) -> Any:
            if isinstance(samples, list):
                self._longer = [unshared(sample) for sample in (*samples, *samples[:1])]
            return collate_fn(samples)

        remembering.__name__ = name_callable(collate_fn)
        self.collate_fn = remembering

    def __call__(self, batch: Any, rows: int, k: int, path: Path = ()) -> Any:
        def folded(part: Any, key: Any) -> Any:
            return self(part, rows, k, (*path, key))

        count = rows * k
        if isinstance(batch, Tensor | np.ndarray | ByteImages):
            if batch.shape[:1] != (count,):
                return batch
            if batch.shape[1:2] == (count,) and not self._grows(path, count, presumably=True):
                return batch
            return batch.reshape(rows, k, *batch.shape[1:])
        if isinstance(batch, Mapping):
            for key in list(batch):
                batch = with_field(batch, key, folded(batch[key], key))
        elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
            batch = copy(batch)
            for name in (field.name for field in dataclasses.fields(batch)):  # it may be frozen
                object.__setattr__(batch, name, folded(getattr(batch, name), name))
        elif isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
            if len(batch) == count and self._grows(path, count, isinstance(batch[0], str | bytes)):
                return [list(batch[start : start + k]) for start in range(0, count, k)]
            fields = [folded(field, place) for place, field in enumerate(batch)]
            return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
        return batch

    def _grows(self, path: Path, count: int, presumably: bool) -> bool:
        """Return whether the part at `path` always has one entry for each collated sample."""
        if self._longer is None:
            return presumably
        if path not in self._counts_samples:
            try:
                with preserve_rng():
                    part = self._collate([unshared(sample) for sample in self._longer])
                for key in path:
                    part = getattr(part, key) if dataclasses.is_dataclass(part) else part[key]
                self._counts_samples[path] = len(part) == count + 1
            except Exception:  # it may take only some numbers of samples
                self._counts_samples[path] = presumably
        return self._counts_samples[path]
