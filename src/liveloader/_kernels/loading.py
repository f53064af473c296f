"""Loading the kernels safely around forks. Numba is imported by the first `load()`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType

from .._compat.numba import compiler_lock

_IMAGES = f"{__package__}.images"
_importing = threading.RLock()
_held_over_fork = threading.local()


def load(name: str, first_use: Callable[[ModuleType], object]) -> ModuleType:
    """Return a module of kernels, after `first_use` has compiled those that it calls."""
    with _importing:
        # Numba allocates enough to set off full collections, each of which walks all of torch.
        collecting = gc.isenabled()
        gc.disable()
        try:
            module = importlib.import_module(f"{__package__}.{name}")
            first_use(module)
        finally:
            if collecting:
                gc.enable()
    return module


def kernels_loaded() -> bool:
    return _IMAGES in sys.modules


def _hold_compiler() -> None:
    # A child forked while another thread imports or compiles inherits a lock that nobody frees.
    held = _held_over_fork.locks = contextlib.ExitStack()
    held.enter_context(_importing)
    held.enter_context(compiler_lock())


def _release_compiler() -> None:
    _held_over_fork.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_compiler, after_in_parent=_release_compiler, after_in_child=_release_compiler
    )
