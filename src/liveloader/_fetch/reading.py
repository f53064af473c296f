"""The interface by which a fetcher reads a task's samples one at a time."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._negatives.fetcher import NegativeSpec
from .._types import CacheProvider, EpochStamp, OnError, Task, listed


@dataclasses.dataclass(frozen=True)
class FetchOptions:
    """The dataset and the loader's options, as far as fetchers need them."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    fuse: bool
    on_error: OnError
    epoch_stamp: EpochStamp
    negatives: NegativeSpec | None = None
    fields: Sequence[Any] | None = None
    """The only ones to deliver."""
    cache: CacheProvider | None = None
    reads_negatives: bool = False


class Reading(NamedTuple):
    """`read(items[i])` is the sample for the task's key `i`."""

    items: Sequence[Any]
    read: Callable[[Any], Any]
    read_instead: Callable[[Any, int], Any] | None = None
    """Reads another key for a position, if the dataset should not."""
    read_replaced: Callable[[int, int], Any] | None = None
    """Reads a row for a position with its edits before the transform, if the dataset should not."""


Reader: TypeAlias = Callable[[Task], Reading]


def plain_reader(dataset: Any, read: Callable[[Any], Any] | None = None) -> Reader:
    """`read` stands in for the dataset's own `__getitem__`."""
    read = read or functools.partial(operator.getitem, dataset)
    return lambda task: Reading(listed(task.keys), read)
