"""How every kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from .store import keep_on_disk

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile `function` on first call, to run without the GIL, and keep the result on disk."""
    return _compiled(function, nogil=True)


def brief(function: F) -> F:
    """Likewise, for work that is over sooner than another thread would give the GIL back."""
    return _compiled(function, nogil=False)


def _compiled(function: F, *, nogil: bool) -> F:
    # No parallel=True: its thread pool does not survive a fork.
    options = {"nogil": nogil, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = numba.njit(**options)(function)
    keep_on_disk(dispatcher, function)
    return cast(F, dispatcher)


def helper(function: F) -> F:
    """Compile `function` as a part of the kernels that call it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(error_model="numpy", **options)(function))
