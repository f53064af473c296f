"""Numba's private names. `_kernels/store.py` compiles anew wherever one of these raises."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

NO_RUNTIME = {"_nrt": False}
"""The compiler option that leaves out allocation and reference counting."""
RAISING_FUNCTIONS = [
    f"numba_{name}"
    for name in (
        "gil_ensure",
        "gil_release",
        "unpickle",
        "do_raise",
        "runtime_build_excinfo_struct",
    )
]
"""The functions of Numba's runtime through which a `cfunc` reports an exception."""


def compiler_lock() -> Any:
    """Return the lock that Numba holds while it compiles, or a dummy if it is not imported."""
    module = sys.modules.get("numba.core.compiler_lock")
    return getattr(module, "global_compiler_lock", contextlib.nullcontext())


def replace_cache(dispatcher: Any, make: Callable[[str, Any], Any]) -> None:
    """Give a dispatcher the cache that `make` builds from Numba's own folder and serialiser."""
    if dispatcher._cache is not None:
        from numba.core.caching import FunctionCache

        own = FunctionCache(dispatcher.py_func)
        dispatcher._cache = make(own.cache_path, own._impl)
