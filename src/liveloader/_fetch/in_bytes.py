"""The fused fetcher for a device that takes images as bytes, and converts them itself."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .._tree.identify import Note
from .._types import Task
from .._util.keys import as_indices
from .fused import FusedFetcher

SENT_AS_BYTES = "sent to the device as bytes, and converted there"


class ByteFetcher(FusedFetcher):
    """A fetcher that gives `ByteImages` in place of each float image that a device can finish.

    A batch that needs the floats on the host has them, with the same values.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        remainders = self._source.remainders(0)
        self._remainders = {n: left for n in self._wanted if (left := remainders[n]) is not None}

    def notes(self) -> list[Note]:
        """Return what `report()` says of the images that the transforms turn into floats."""
        return [Note("Images", SENT_AS_BYTES)] if self._remainders else []

    def kernels(self) -> list[Callable[[], object]]:
        """Return the functions that load the kernels which write the bytes."""
        writers = (writer for left in self._remainders.values() for writer in left.writers)
        return [writer.prepare for writer in dict.fromkeys(writers)]

    def _in_bytes(self, task: Task) -> Collection[int]:
        # A replacement for a transform's output may hold any value.
        fields = [patch.field for patch in task.patches if not patch.before_transform]
        replaced = {number for field in fields for number in self._leaves.get(field, ())}
        return self._remainders.keys() - replaced

    def _values(self, outs: list[Any], rows: slice, task: Task) -> list[Any]:
        return [self._value(number, outs[number][rows], task) for number in self._wanted]

    def _value(self, number: int, array: Any, task: Task) -> Any:
        remainder = self._remainders.get(number)
        if remainder is None or array.dtype != np.uint8:
            return self._source.specs[number].batch(array)
        positions = as_indices(task.positions)
        assert positions is not None
        if len(array) > len(positions):  # `pad_last` repeats the last image, with its erasing
            positions = np.pad(positions, (0, len(array) - len(positions)), "edge")
        return remainder.steps.attach(array, task.seed + remainder.seed_offset, positions)
