"""The private attributes that our loader inherits from torch's, and that subclasses override."""

from __future__ import annotations

from typing import Any

import torch


def sampling_of(loader: Any) -> tuple[bool, Any]:
    """Return whether a loader collates batches, and what it iterates over for their keys."""
    is_batched = getattr(loader, "_auto_collation", loader.batch_sampler is not None)
    keys = getattr(loader, "_index_sampler", loader.batch_sampler if is_batched else loader.sampler)
    return is_batched, keys


def reported_length(loader: Any) -> int | None:
    """Return the length that an iterable dataset last gave to `len(loader)`, if it was asked."""
    return getattr(loader, "_IterableDataset_len_called", None)


def is_frozen(loader: torch.utils.data.DataLoader[Any]) -> bool:
    """Say whether torch's constructor has ended, unless a subclass has reopened the loader."""
    return bool(vars(loader).get("_DataLoader__initialized", True))
