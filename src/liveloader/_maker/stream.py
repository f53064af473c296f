"""Making batches from one copy of an iterable dataset."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.utils.data.graph_settings import apply_random_seed

from .._messages import add_note
from .._types import Made, StreamTask, Watch
from .samples import padded, unshared


class _Raised(NamedTuple):
    """An error, in the place of the stream where it happened."""

    error: Exception


class StreamMaker:
    """Samples cannot be read again, so those of undelivered batches are kept, to be cut anew."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        *,
        batched: bool,
        drop_last: bool,
        watch: Watch,
        stand_ins: AbstractContextManager[None],
    ) -> None:
        self._dataset, self._collate = dataset, collate
        self._batched, self._drop_last = batched, drop_last
        self._watch, self._stand_ins = watch, stand_ins
        self._prefetches = watch is not iter
        self._epoch: int | None = None
        self._iterator: Iterator[Any] = iter(())
        self._read = 0
        self._undelivered: deque[tuple[int, list[Any]]] = deque()
        self._put_back: deque[Any] = deque()

    def begin(self, epoch: int, pipe_seed: int | None) -> None:
        self._epoch, self._iterator, self._read = epoch, iter(()), 0
        self._undelivered.clear()
        self._put_back.clear()
        if pipe_seed is not None:
            apply_random_seed(self._dataset, torch.Generator().manual_seed(pipe_seed))
        self._iterator = iter(self._dataset)

    def __call__(self, task: StreamTask) -> Made:
        if task.epoch != self._epoch:
            self.begin(task.epoch, task.pipe_seed)
        while self._undelivered and self._undelivered[0][0] < task.delivered:
            self._undelivered.popleft()
        while self._undelivered and self._undelivered[-1][0] >= task.number:
            self._put_back.extendleft(reversed(self._undelivered.pop()[1]))

        samples: list[Any] = []
        self._undelivered.append((task.number, samples))
        with self._stand_ins:
            self._take(task.size, samples)
        if samples and type(samples[-1]) is _Raised:
            raise samples[-1].error
        if len(samples) < (task.size if self._drop_last else 1):
            return Made(None, 0)
        if self._prefetches:  # so this batch may have to be made again
            samples = [unshared(sample) for sample in samples]
        batch = self._collate(padded(samples, task.pad_to) if self._batched else samples[0])
        return Made(batch, len(samples))

    def _take(self, size: int, samples: list[Any]) -> None:
        while self._put_back and len(samples) < size:
            samples.append(self._put_back.popleft())
            if type(samples[-1]) is _Raised:
                return
        before = len(samples)
        try:
            for _ in self._watch(itertools.repeat(None, size - before)):
                samples.append(next(self._iterator))
        except StopIteration:
            self._iterator = iter(())  # some iterators start over when they are asked again
        except Exception as error:
            place = self._read + len(samples) - before
            add_note(error, f"Raised while reading sample {place} of this copy of the dataset.")
            samples.append(_Raised(error))
        finally:
            self._read += len(samples) - before
