"""Pinning batches, and keeping the threads that copy them to one core each."""

from __future__ import annotations

import contextlib
import ctypes
import warnings
from collections.abc import Callable

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from .._types import FetchResult


def limit_intraop_threads() -> None:
    """Have torch run this thread's operations on it alone, and leave every other thread as it is.

    `torch.set_num_threads(1)` would also set the count of all threads that first use torch later.
    """
    torch.get_num_threads()  # a thread's first call sets its count, which would undo ours
    # The symbol is looked up in the libraries that torch links to, where the platform does that.
    with contextlib.suppress(AttributeError, OSError):
        ctypes.PyDLL(torch._C.__file__).omp_set_num_threads(1)


def choose_pinning(
    wanted: bool, deprecated_device: str, has_workers: bool
) -> Callable[[FetchResult], FetchResult] | None:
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
    # Without workers the caller's thread pins, and its current device is not ours to change.
    index = torch.accelerator.current_device_index() if has_workers else None

    def pin(result: FetchResult) -> FetchResult:
        # A new thread starts on device 0, and pinning there would cost every rank a context on it.
        if index is not None and torch.accelerator.current_device_index() != index:
            torch.accelerator.set_device_index(index)
        return result._replace(batch=pin_memory(result.batch, accelerator.type))

    return pin


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)
