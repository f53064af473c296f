"""The `info` that a loader yields with each batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._types import Cursor, Integers, Keys
from .._util.keys import as_indices
from .._util.messages import name_keys

if TYPE_CHECKING:
    from .._engine.base import Progress

_NO_NEGATIVES: list[torch.Tensor | None] = [None] * 3


class BatchInfo:
    """The record of which samples a batch holds, yielded with each under `with_info=True`.

    Attributes:
        epoch: The epoch of the batch, counted from 0.
        position: How far into the epoch the iterator is after this batch, in samples.
    """

    # Neither a tuple nor a dataclass, since trainers would move those to their device.
    __slots__ = (
        "_indices",
        "_keys",
        "_mask",
        "_negatives",
        "_place",
        "_real",
        "_size",
        "_source_ends",
        "epoch",
        "position",
    )

    def __init__(
        self,
        keys: Keys,
        pad_to: int,
        progress: Progress,
        cursor: Cursor,
        negatives: Integers | None = None,
        is_filler: bool = False,
        task: Any = None,
    ) -> None:
        self.epoch, self.position = progress.epoch, progress.passes.positions + cursor.position
        self._place = progress, progress.cursor, cursor
        self._keys, self._size = keys, max(pad_to, len(keys))
        self._real = 0 if is_filler else len(keys)
        self._indices: Any = None
        self._source_ends = progress.plan and progress.plan.batcher.source_ends
        self._mask: torch.Tensor | None = None
        self._negatives: list[torch.Tensor | None] = _NO_NEGATIVES
        if negatives is not None:
            plan = progress.plan
            assert plan is not None
            anchors = plan.batcher.indices(keys)
            if pad_to > len(keys):
                anchors = np.pad(anchors, (0, pad_to - len(keys)), "edge")
            pool = plan.pool_of(task, task.negatives.reach)
            self._negatives = list(map(torch.from_numpy, pool.describe(anchors, negatives)))

    @property
    def indices(self) -> torch.Tensor:
        """The dataset index of each row: int64, on the CPU. Padding repeats the last real one.

        Keys that are not integers come as a list. For an iterable dataset, the rows are numbered
        in the order of their delivery. If a change of files has since moved the rows, these are
        the indices that they have now, with -1 for those that are gone.
        """
        return self._as_numbered_now(self._as_delivered)

    def _as_numbered_now(self, indices: torch.Tensor) -> torch.Tensor:
        place = getattr(self, "_place", None)
        files = None if place is None else place[0].files
        if files is None or files.successor is None or not isinstance(indices, torch.Tensor):
            return indices
        return torch.from_numpy(files.latest(indices.numpy()))

    @property
    def _as_delivered(self) -> torch.Tensor:
        if self._indices is None:
            padding = self._size - len(self._keys)
            rows = self._keys if isinstance(self._keys, np.ndarray) else as_indices(self._keys)
            if rows is None:
                self._indices = [*self._keys, *list(self._keys[-1:]) * padding]
            else:
                padded = np.pad(rows, (0, padding), "edge") if padding else rows.copy()
                self._indices = torch.from_numpy(padded)
        return self._indices  # type: ignore[no-any-return]

    @property
    def mask(self) -> torch.Tensor:
        """A mask on the CPU that is true for each real row, and false for padding."""
        if self._mask is None:
            self._mask = torch.from_numpy(np.arange(self._size) < self._real)
        return self._mask

    @property
    def sources(self) -> torch.Tensor | None:
        """The part of a `ConcatDataset` that each row is from: int64, on the CPU.

        It is None for any other dataset.
        """
        if not (ends := self._source_ends) or not isinstance(
            rows := self._as_delivered, torch.Tensor
        ):
            return None
        return torch.bucketize(rows % ends[-1], rows.new_tensor(ends), right=True)

    @property
    def negative_indices(self) -> torch.Tensor | None:
        """The negatives' rows in their source: int64, `[B, k]`, or `[k]` if they are shared."""
        indices, place = self._negatives[0], getattr(self, "_place", None)
        pool = place and place[0].plan and place[0].plan.pool
        is_own = indices is not None and pool and pool.is_own
        return self._as_numbered_now(indices) if indices is not None and is_own else indices

    @property
    def negative_log_q(self) -> torch.Tensor | None:
        """The log of the chance that one draw gives each negative: float32, of the same shape.

        It is among the rows that are valid for the anchor, or among all if they are shared. Where
        negatives come from the open blocks, only the rows of those count.
        """
        return self._negatives[1]

    @property
    def negative_mask(self) -> torch.Tensor | None:
        """A `[B, k]` mask that is false where a shared negative is not valid for a row."""
        return self._negatives[2]

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Return what a copy gets: the batch's description, but no tie to the running epoch."""
        return None, {name: getattr(self, name) for name in self.__slots__ if name != "_place"}

    def __repr__(self) -> str:
        padding = self._size - self._real
        return (
            f"BatchInfo(epoch={self.epoch}, position={self.position}, "
            f"indices={name_keys(self._keys)}{f', padding={padding}' if padding else ''})"
        )
