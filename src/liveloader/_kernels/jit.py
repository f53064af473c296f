"""The decorators that compile kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from .._compat.numba import NO_RUNTIME
from .store import cache_on_disk

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, **NO_RUNTIME}


def kernel(function: F) -> F:
    """Compile `function` on first call, to run without the GIL, and cache the result on disk."""
    return _compiled(function, nogil=True)


def short_kernel(function: F) -> F:
    """Compile as `kernel` does but hold the GIL, for work that is quicker than regaining it."""
    return _compiled(function, nogil=False)


def _compiled(function: F, *, nogil: bool) -> F:
    # No parallel=True: its thread pool does not survive a fork.
    dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(function)
    cache_on_disk(dispatcher, function)
    return cast(F, dispatcher)


def as_helper(kernel: F) -> F:
    """Return a kernel as a helper, for a kernel of another module to call."""
    return helper(cast(Any, kernel).py_func)  # type: ignore[no-any-return]


def helper(function: F) -> F:
    """Compile `function` as a part of the kernels that call it."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))
