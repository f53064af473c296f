"""Numba kernels: NumPy in and out, GIL released. Numba is imported by the first `load()`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType

_IMAGES = f"{__name__}.images"
_importing = threading.RLock()
_held_over_fork = threading.local()


def load(name: str, first_use: Callable[[ModuleType], object]) -> ModuleType:
    """A module of kernels, once `first_use` has had those that it calls compiled."""
    with _importing:
        # Numba allocates enough to set off full collections, each of which walks all of torch.
        collecting = gc.isenabled()
        gc.disable()
        try:
            module = importlib.import_module(f"{__name__}.{name}")
            first_use(module)
        finally:
            if collecting:
                gc.enable()
    return module


def is_loaded() -> bool:
    return _IMAGES in sys.modules


def _hold_compiler() -> None:
    # A child forked while another thread imports or compiles inherits a lock that nobody frees.
    held = _held_over_fork.locks = contextlib.ExitStack()
    held.enter_context(_importing)
    compiler = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if compiler is not None:
        held.enter_context(compiler)


def _release_compiler() -> None:
    _held_over_fork.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_compiler, after_in_parent=_release_compiler, after_in_child=_release_compiler
    )
