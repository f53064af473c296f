"""An epoch's keys by position. Each order draws random numbers exactly when torch would."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from .._types import Integers, Keys

_SPARES = 64


def draw_seed(generator: torch.Generator | None) -> int:
    """One draw, as torch's loader and its `RandomSampler` make it."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class Order(ABC):
    """The keys of one epoch."""

    def open(self) -> None:  # noqa: B027
        """Call `iter()` on the user's sampler now, and not when the first key is needed."""

    @abstractmethod
    def keys(self, start: int, stop: int) -> Keys:
        """The keys at these positions: fewer if the epoch ends among them."""

    @abstractmethod
    def length(self) -> int:
        """How long the sampler says that it is. Raises `TypeError` if it does not say."""

    @abstractmethod
    def spares(self) -> Keys:
        """A few keys of this epoch, which are the same however it is cut."""

    def forget(self, position: int) -> None:  # noqa: B027
        """No position before this one will be asked for again."""


class Known(Order):
    """An order of ours, any part of which can be looked up at little cost."""

    def __init__(self, length: int) -> None:
        self._length = length

    @abstractmethod
    def keys(self, start: int, stop: int) -> Integers: ...

    def length(self) -> int:
        return self._length

    def spares(self) -> Keys:
        places = range(0, self._length, max(1, self._length // _SPARES))
        return [int(self.keys(place, place + 1)[0]) for place in places]


class Sequential(Known):
    def keys(self, start: int, stop: int) -> Integers:
        return np.arange(start, min(stop, self._length), dtype=np.int64)


class Shuffled(Known):
    """The permutation that torch's `RandomSampler` would yield, without a Python int for each."""

    def __init__(self, length: int, generator: torch.Generator | None) -> None:
        super().__init__(length)
        self._generator = generator
        self._keys: Integers | None = None
        self._owes_draw = generator is not None

    def keys(self, start: int, stop: int) -> Integers:
        if self._keys is None:
            generator = self._generator or torch.Generator().manual_seed(draw_seed(None))
            self._keys = self._permutation(generator)
        if stop > self._length and self._owes_draw:
            # Asked past its end, torch's sampler draws a second permutation and uses none of it.
            self._owes_draw = False
            self._permutation(self._generator)
        return self._keys[start:stop]

    def _permutation(self, generator: torch.Generator | None) -> Integers:
        device = "cpu" if generator is None else generator.device
        return torch.randperm(self._length, generator=generator, device=device).cpu().numpy()


class Drawn(Order):
    """A foreign sampler, pulled no further than needed, since it may be endless."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler
        self._iterator: Iterator[Any] | None = None
        self._drawn: list[Any] = []
        self._first = 0  # the position of `_drawn[0]`
        self._ended = False

    def open(self) -> None:
        self._iterator = iter(self._sampler)

    def keys(self, start: int, stop: int) -> list[Any]:
        while not self._ended and (missing := stop - self._first - len(self._drawn)) > 0:
            if self._iterator is None:
                self._iterator = iter(self._sampler)
            self._ended = not self._draw(self._iterator, missing)
        return self._drawn[start - self._first : stop - self._first]

    def _draw(self, iterator: Iterator[Any], wanted: int) -> bool:
        """Draw up to `wanted` more keys. False if the sampler has ended."""
        before = len(self._drawn)
        self._drawn.extend(itertools.islice(iterator, wanted))
        return len(self._drawn) - before == wanted

    def length(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def spares(self) -> Keys:
        return self.keys(self._first, self._first + _SPARES)

    def forget(self, position: int) -> None:
        del self._drawn[: position - self._first]
        self._first = position


EMPTY_GROUP: Any = object()
"""Holds the one position that a group without keys takes up."""


class Grouped(Drawn):
    """A foreign batch sampler. Its groups are the batches, so `length` counts groups."""

    def __init__(self, batch_sampler: Iterable[Iterable[Any]]) -> None:
        super().__init__(batch_sampler)
        self._stops: dict[int, int] = {}

    def group_stop(self, start: int) -> int:
        """Where the group that begins at `start` ends: at `start`, if the epoch is over."""
        return self._stops[start] if self.keys(start, start + 1) else start

    def _draw(self, iterator: Iterator[Any], wanted: int) -> bool:
        for group in itertools.islice(iterator, 1):
            start = self._first + len(self._drawn)
            self._drawn.extend(list(group) or [EMPTY_GROUP])
            self._stops[start] = self._first + len(self._drawn)
            return True
        return False

    def spares(self) -> Keys:
        return [key for key in super().spares() if key is not EMPTY_GROUP]

    def forget(self, position: int) -> None:
        super().forget(position)
        for start in list(itertools.takewhile(position.__gt__, self._stops)):
            del self._stops[start]


def order_of(sampler: Iterable[Any], *, grouped: bool) -> Order:
    """The next epoch of a sampler, or of a batch sampler if `grouped`. Draws nothing yet."""
    if grouped:
        return Grouped(sampler)
    if type(sampler) is SequentialSampler:
        return Sequential(len(sampler))
    if type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None:
        return Shuffled(len(sampler), sampler.generator)
    return Drawn(sampler)
