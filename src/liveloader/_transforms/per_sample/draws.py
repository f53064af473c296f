"""torch's random numbers, drawn into tensors that are made once. That is three times as quick."""

from __future__ import annotations

import functools
import threading

import numpy as np
import torch


class _Drawn(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.integer = torch.empty(1, dtype=torch.int64, device="cpu")


_drawn = _Drawn()


@functools.lru_cache(256)
def as_float32(value: float) -> float:
    """Round a number as torch does before it compares a draw with it."""
    return float(np.float32(value))


def uniform(low: float = 0.0, high: float = 1.0) -> float:
    """Draw as `torch.empty(1).uniform_(low, high)` does, and by default as `torch.rand(1)`."""
    return _drawn.real.uniform_(low, high).item()


def happens(probability: float) -> bool:
    """Draw as `torch.rand(1) < probability` does."""
    return _drawn.real.uniform_().item() < as_float32(probability)


def exp_of_uniform(low: float, high: float) -> float:
    return _drawn.real.uniform_(low, high).exp_().item()


def below(count: int) -> int:
    """Draw as `torch.randint(0, count, (1,))` does."""
    return _drawn.integer.random_(count).item()  # type: ignore[return-value]
