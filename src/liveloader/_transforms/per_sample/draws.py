"""torch's random numbers, drawn into tensors that are made once. That is three times as quick."""

from __future__ import annotations

import functools
import threading
from typing import Any

import numpy as np
import torch


class _Drawn(threading.local):
    """A tensor for each type of number, with a view of it that is quicker than `item()`."""

    def __init__(self) -> None:
        real, integer = np.zeros(1, np.float32), np.zeros(1, np.int64)
        with torch.inference_mode(False):
            self.real: tuple[torch.Tensor, Any] = torch.from_numpy(real), real.data
            self.integer: tuple[torch.Tensor, Any] = torch.from_numpy(integer), integer.data


_drawn = _Drawn()


@functools.lru_cache(256)
def as_float32(value: float) -> float:
    """Round a number as torch does before it compares a draw with it."""
    return float(np.float32(value))


def uniform(low: float = 0.0, high: float = 1.0) -> float:
    """Draw as `torch.empty(1).uniform_(low, high)` does, and by default as `torch.rand(1)`."""
    tensor, view = _drawn.real
    tensor.uniform_(low, high)
    return float(view[0])


def happens(probability: float) -> bool:
    """Draw as `torch.rand(1) < probability` does."""
    return uniform() < as_float32(probability)


def exp_of_uniform(low: float, high: float) -> float:
    tensor, view = _drawn.real
    tensor.uniform_(low, high).exp_()
    return float(view[0])


def below(count: int) -> int:
    """Draw as `torch.randint(0, count, (1,))` does."""
    tensor, view = _drawn.integer
    tensor.random_(count)
    return int(view[0])
