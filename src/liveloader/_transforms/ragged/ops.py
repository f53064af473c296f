"""The base class of the ops on ragged batches, and the ops that hold others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ..._types import Integers
from .batch import RaggedImageBatch
from .counter_rng import CounterRNG

Size: TypeAlias = tuple[int, int] | None
"""The images' height and width, or None if they differ from image to image."""


class RaggedOp(ABC):
    """An operation on some `rows`, at least one, of a batch of 8-bit images of any size.

    Each op is a frozen dataclass whose repr holds all its settings, because that is a cache key.
    """

    KERNELS: ClassVar[tuple[str, ...]] = ()

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        """Return the random parameters for `apply`. Of the images, only the sizes may be read."""
        return None

    @abstractmethod
    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        """Transform the images by parameters that were drawn or recorded."""

    def run(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        self.apply(images, rows, self.draw(images, rows, rng))

    def size_after(self, size: Size) -> Size:
        return size

    def kernels(self) -> set[str]:
        return set(self.KERNELS)


@dataclass(frozen=True)
class OpSequence(RaggedOp):
    """Ops in turn. Each draws when its turn comes, because it needs the sizes at that point."""

    ops: tuple[RaggedOp, ...] = ()

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> CounterRNG:
        return rng

    def apply(self, images: RaggedImageBatch, rows: Integers, params: CounterRNG) -> None:
        for number, op in enumerate(self.ops):
            op.run(images, rows, params.part(number))

    def size_after(self, size: Size) -> Size:
        for op in self.ops:
            size = op.size_after(size)
        return size

    def kernels(self) -> set[str]:
        return {name for op in self.ops for name in op.kernels()}


@dataclass(frozen=True)
class Choice(RaggedOp):
    """An op that picks one of its options for each image, by weight."""

    options: tuple[RaggedOp, ...]
    weights: tuple[float, ...]

    def draw(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> Any:
        ends = np.cumsum(self.weights)
        chosen = ends.searchsorted(rng.uniform(rows, 1)[0] * ends[-1], "right")
        return [
            (op, own, op.draw(images, own, rng.part(number)))
            for number, op in enumerate(self.options)
            if len(own := rows[chosen == number])
        ]

    def apply(self, images: RaggedImageBatch, rows: Integers, params: Any) -> None:
        for op, own, drawn in params:
            op.apply(images, own, drawn)

    def size_after(self, size: Size) -> Size:
        sizes = {op.size_after(size) for op in self.options}
        return sizes.pop() if len(sizes) == 1 else None

    def kernels(self) -> set[str]:
        return OpSequence(self.options).kernels()


def maybe(op: RaggedOp, odds: float) -> RaggedOp:
    odds = min(max(float(odds), 0.0), 1.0)
    return Choice((op, OpSequence()), (odds, 1 - odds))
