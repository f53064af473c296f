"""The working memory of a thread that transforms images."""

from __future__ import annotations

import threading

import numpy as np

from ..._kernels.codes import SLACK
from ..._types import Array

_BLOCK, _MAX_BLOCKS = 16 << 20, 4


class ScratchMemory(threading.local):
    """A thread's working memory. Reusing it spares a page fault for every 4 kB of every step."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self.reset()

    def reset(self) -> None:
        """Make all memory that was taken available again."""
        self._blocks = [block for block in self._blocks if len(block) == _BLOCK][:_MAX_BLOCKS]
        self._block = self._used = 0

    def take(self, size: int) -> Array:
        needed = (size + 2 * SLACK) & -SLACK
        blocks = self._blocks
        while self._block < len(blocks) and self._used + needed > len(blocks[self._block]):
            self._block, self._used = self._block + 1, 0
        if self._block == len(self._blocks):
            self._blocks.append(np.empty(max(_BLOCK, needed), np.uint8))
        self._used += needed
        return self._blocks[self._block][self._used - needed :][:size]
