"""Loading the kernels safely around forks. Numba is imported by the first `load()`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import threading
from collections.abc import Callable
from types import ModuleType

from .._compat.numba import compiler_lock

LOADING = threading.RLock()
"""The lock that is held while kernels are loaded, and over each fork."""
_held_over_fork = threading.local()


def load(name: str, first_use: Callable[[ModuleType], object]) -> ModuleType:
    """Return a module of kernels, after `first_use` has compiled those that it calls."""
    with LOADING:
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


def _hold_compiler() -> None:
    # A child forked while another thread imports or compiles inherits a lock that nobody frees.
    held = _held_over_fork.locks = contextlib.ExitStack()
    held.enter_context(LOADING)
    held.enter_context(compiler_lock())


def _release_compiler() -> None:
    _held_over_fork.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_compiler, after_in_parent=_release_compiler, after_in_child=_release_compiler
    )
