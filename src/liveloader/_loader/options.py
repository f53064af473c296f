"""Checking the options that torch does not have."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset

from .._types import OnError
from .process_groups import Group, as_group

if TYPE_CHECKING:
    from .._cache.options import Cache
    from .._edits.store import Edits
    from .._negatives.options import Negatives


class Options(NamedTuple):
    """The options that torch lacks, held apart since a subclass may use their names otherwise."""

    seed: int | None
    fuse: bool
    cache: Cache | None
    negatives: Negatives | None
    with_info: bool
    pad_last: bool
    distributed: bool | tuple[int, int] | Group
    on_error: OnError
    max_errors: int
    label_field: int | str | None
    edits: Edits
    device: torch.device | None = None


def checked(loader: Any, name: str, value: Any) -> Any:
    """Return the value to store for an option, or raise `ValueError` if it is not valid."""
    if name == "edits":
        return _edits(loader, value)
    if name == "distributed" and not isinstance(value, bool):
        return as_group(value) or _rank(value)
    if name == "device" and value is not None:
        return _device(value)
    if name == "cache" and value is not None:
        from .._cache.options import as_cache

        return as_cache(value)
    if name == "negatives" and value is not None:
        _check_negatives(loader, value)
    if name == "seed" and isinstance(value, np.integer):
        value = int(value)
    if name in ("fuse", "with_info", "pad_last") and not isinstance(value, bool):
        raise ValueError(f"{name} should be True or False, but got {name}={value!r}")
    if name == "pad_last" and value and not _has_fixed_sizes(loader.batch_sampler):
        raise ValueError(
            "pad_last=True needs a batch size to pad to, which a batch_sampler of your own or "
            "batch_size=None does not give. Pass batch_size=, or num_shapes= to a BudgetSampler, "
            "or pad in your collate_fn."
        )
    if name == "on_error" and value not in get_args(OnError):
        raise ValueError(f"on_error should be one of {get_args(OnError)}, but got {value!r}")
    if name == "on_error" and value != "raise" and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            f"on_error={value!r} needs a dataset that can be indexed, since an iterator that has "
            "raised usually cannot go on. Catch the error inside the dataset's __iter__."
        )
    if name == "max_errors" and not (_is_integer(value) and value >= 0):
        raise ValueError(f"max_errors should be an integer of 0 or more, but got {value!r}")
    if name == "seed" and not (value is None or (_is_integer(value) and abs(value) < 2**64)):
        raise ValueError(f"seed should be None or an integer of 64 bits at most, but got {value!r}")
    if name == "label_field" and not (
        value is None or _is_integer(value) or isinstance(value, str)
    ):
        raise ValueError(f"label_field should be a position or a key, but got {value!r}")
    return value


def _has_fixed_sizes(batch_sampler: Any) -> bool:
    if type(batch_sampler) is BatchSampler:
        return True
    from .._plan.samplers import plans_batches

    return plans_batches(batch_sampler) and batch_sampler.num_shapes is not None


def _rank(given: Any) -> tuple[int, int]:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if is_pair and all(isinstance(n, int | np.integer) for n in given) and 0 <= given[0] < given[1]:
        return int(given[0]), int(given[1])
    raise ValueError(
        "distributed should be True, False, a ProcessGroup, a DeviceMesh of one dimension, or "
        f"(rank, world_size) with the rank below the world size, but got {given!r}"
    )


def _device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device should be such as "cuda:0", but got {given!r}') from error
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "is_available") and not backend.is_available():
        raise ValueError(f"device={given!r} is not available here. Leave it out to use the CPU.")
    return device


def _check_negatives(loader: Any, negatives: Any) -> None:
    from .._negatives.options import Negatives, is_indexed

    if not isinstance(negatives, Negatives):
        raise ValueError(f"negatives should be None or Negatives(k), but got {negatives!r}")
    if not is_indexed(loader.dataset):
        raise ValueError(
            f"negatives are drawn for rows that have an index, which those of a "
            f"{type(loader.dataset).__name__} have not. Use a map-style dataset with a length."
        )
    if loader.batch_sampler is None:
        raise ValueError("negatives are drawn for batches: pass a batch_size other than None.")


def _edits(loader: Any, edits: Any) -> Edits:
    """Return `edits` if they fit the loader's dataset, or new ones in place of None."""
    from .._edits.store import Edits

    if edits is None:
        return Edits()
    if not isinstance(edits, Edits):
        raise ValueError(f"edits should be another loader's .edits, but got {type(edits).__name__}")
    if not edits.is_empty() and (indexed_length(loader.dataset) or 0) < edits.length:
        raise ValueError(
            f"edits were made for a dataset of {edits.length} samples, so their indices do not "
            "fit this one. Share edits only between loaders over the same samples."
        )
    return edits


def indexed_length(dataset: Any) -> int | None:
    """Return the length of a map-style dataset, or None for a stream or one without a length."""
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    return len(dataset) if sized else None


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
