"""What a step is, and the steps that hold others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from ..._types import Integers
from .batch import RaggedImageBatch
from .counter_rng import CounterRNG, weighted

Size: TypeAlias = tuple[int, int] | None
"""Height and width, or None if they differ from image to image."""


class Step(ABC):
    """Steps are frozen dataclasses, so the repr of one holds all of its parameters."""

    KERNELS: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        """To some of the images, and at least one."""

    def size_after(self, size: Size) -> Size:
        return size

    def is_random(self) -> bool:
        return True

    def kernels(self) -> set[str]:
        return set(self.KERNELS)


@dataclass(frozen=True)
class Steps(Step):
    ops: tuple[Step, ...] = ()

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        for number, step in enumerate(self.ops):
            step.apply(images, rows, rng.part(number))

    def size_after(self, size: Size) -> Size:
        for step in self.ops:
            size = step.size_after(size)
        return size

    def is_random(self) -> bool:
        return any(step.is_random() for step in self.ops)

    def kernels(self) -> set[str]:
        return {name for step in self.ops for name in step.kernels()}


@dataclass(frozen=True)
class Choice(Step):
    """One of some steps for each image."""

    options: tuple[Step, ...]
    weights: tuple[float, ...]

    def apply(self, images: RaggedImageBatch, rows: Integers, rng: CounterRNG) -> None:
        chosen = weighted(rng.roll(rows, 1)[0], np.array(self.weights))
        for number, step in enumerate(self.options):
            if len(own := rows[chosen == number]):
                step.apply(images, own, rng.part(number))

    def size_after(self, size: Size) -> Size:
        sizes = {step.size_after(size) for step in self.options}
        return sizes.pop() if len(sizes) == 1 else None

    def kernels(self) -> set[str]:
        return Steps(self.options).kernels()


def maybe(step: Step, odds: float) -> Step:
    odds = min(max(float(odds), 0.0), 1.0)
    return Choice((step, Steps()), (odds, 1 - odds))
