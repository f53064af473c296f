"""Checking the options that torch does not have."""

from __future__ import annotations

from typing import Any, get_args

from torch.utils.data import BatchSampler, IterableDataset

from .._types import OnError


def check_option(loader: Any, name: str, value: Any) -> None:
    if name in ("fuse", "with_info", "pad_last") and not isinstance(value, bool):
        raise ValueError(f"{name} should be True or False, but got {name}={value!r}")
    if name == "pad_last" and value and type(loader.batch_sampler) is not BatchSampler:
        raise ValueError(
            "pad_last=True needs a batch size to pad to, which a batch_sampler of your own or "
            "batch_size=None does not give. Pass batch_size=, or pad in your collate_fn."
        )
    if name == "on_error" and value not in get_args(OnError):
        raise ValueError(f"on_error should be one of {get_args(OnError)}, but got {value!r}")
    if name == "on_error" and value != "raise" and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            f"on_error={value!r} needs a dataset that can be indexed, since an iterator that has "
            "raised usually cannot go on. Catch the error inside the dataset's __iter__."
        )
    if name == "max_errors" and not (is_integer(value) and value >= 0):
        raise ValueError(f"max_errors should be an integer of 0 or more, but got {value!r}")


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
