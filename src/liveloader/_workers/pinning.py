"""The step that pins batches under `pin_memory=True`."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._compat.frames import warn_caller
from .._compat.torch_data import pin_function
from .._types import FetchResult


def choose_pinning(
    wanted: bool, deprecated_device: str, has_workers: bool
) -> Callable[[FetchResult], FetchResult] | None:
    """Return a function that pins a batch on any thread, or None where torch would not pin."""
    if not wanted:
        return None
    if deprecated_device:
        warn_caller(f"pin_memory_device is deprecated, so {deprecated_device!r} is ignored.")
    if not torch.accelerator.is_available():
        warn_caller(
            "'pin_memory' argument is set as true but no accelerator is found: nothing is pinned."
        )
        return None
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps":
        warn_caller(
            "'pin_memory' argument is set as true but not supported on MPS: nothing is pinned."
        )
        return None
    if (pin_memory := pin_function()) is None:
        return None
    # Without workers the caller's thread pins, and its current device must stay as it is.
    index = torch.accelerator.current_device_index() if has_workers else None

    def pin(result: FetchResult) -> FetchResult:
        # A new thread starts on device 0, and pinning there would cost every rank a context on it.
        if index is not None and torch.accelerator.current_device_index() != index:
            torch.accelerator.set_device_index(index)
        return result._replace(batch=pin_memory(result.batch, accelerator.type))

    return pin
