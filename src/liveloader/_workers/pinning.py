from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from .._types import Made


def choose_pinning(wanted: bool, deprecated_device: str) -> Callable[[Made], Made] | None:
    """What pins a batch, on any thread. None, with torch's warnings, where torch would not pin."""
    if not wanted:
        return None
    if deprecated_device:
        _warn(f"pin_memory_device is deprecated, so {deprecated_device!r} is ignored.")
    if not torch.accelerator.is_available():
        _warn(
            "'pin_memory' argument is set as true but no accelerator is found: nothing is pinned."
        )
        return None
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps":
        _warn("'pin_memory' argument is set as true but not supported on MPS: nothing is pinned.")
        return None
    index = torch.accelerator.current_device_index()

    def pin(made: Made) -> Made:
        # A new thread starts on device 0, and pinning there would cost every rank a context on it.
        before = torch.accelerator.current_device_index()
        if before != index:
            torch.accelerator.set_device_index(index)
        return made._replace(batch=pin_memory(made.batch, accelerator.type))

    return pin


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)
