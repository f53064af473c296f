"""The sources for a concatenation whose parts cannot be written into the same arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._transforms.value_specs import ValueKind, ValueSpec
from ..._types import Integers
from .base import Draws, Outs, Source


class BoxedSource(Source):
    """A source that holds all of a sample's values in one object, and so is like any other such.

    Its part is still filled a batch at a time, into arrays of its own.
    """

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.specs, self.layout = [ValueSpec(ValueKind.PYTHON, (), np.dtype(object))], None

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        (boxes,), specs = outs, self._inner.specs
        assert boxes is not None
        places: Sequence[int] = range(len(rows)) if slots is None else slots.tolist()
        arrays = [np.empty((len(rows), *spec.shape), spec.array_type) for spec in specs]
        positions = draws.positions if slots is None else draws.positions[slots]
        own = draws._replace(positions=positions, failures={})
        self._inner.fill(rows, None, arrays, own)
        draws.failures.update({places[row]: error for row, error in own.failures.items()})
        columns = [spec.values(array) for spec, array in zip(specs, arrays, strict=True)]
        for place, *values in zip(places, *columns, strict=True):
            boxes[place] = iter(values)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        return self._inner.sample(row, next(values))


class AsWrittenSource(Source):
    """A source that fills nothing, and reads each sample with the user's code."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read
        self.specs, self.layout = [], None

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        pass

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        return self._read(row)
