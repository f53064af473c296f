"""Numba's private names. `_kernels/store.py` compiles anew wherever one of these raises."""

import contextlib
import pickle
import sys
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


def replace_cache(dispatcher: Any, cache: Any) -> None:
    """Have a dispatcher ask `cache` before it compiles, and tell it afterwards."""
    if dispatcher._cache is not None:
        dispatcher._cache = cache


def serialise(compiled: Any) -> bytes | None:
    """Return a `CompileResult` as Numba's cache stores it, or None if it holds addresses."""
    from numba.core.serialize import dumps

    return None if compiled.library.has_dynamic_globals else bytes(dumps(compiled._reduce()))


def deserialise(code: bytes, context: Any) -> Any:
    from numba.core.compiler import CompileResult

    return CompileResult._rebuild(context, *pickle.loads(code))
