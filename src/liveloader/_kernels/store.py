"""Compiled kernels on disk. One that is stale, damaged or another's is compiled again.

Numba's own cache notices a change only to the kernel's own file, has no checksum, and shares an
index among processes with no lock. It also ignores a folder that it cannot write to. Here each
signature has one file, which begins with a hash of its code and of all that the code was made from.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import event

from .._compat.numba import deserialise, replace_cache, serialise
from .._util.compile_clock import compiling
from .folders import folders, read_code, write_code
from .sources import hash_sources

_sources_at_import = functools.cache(hash_sources)
_dispatchers: set[Any] = set()


def cache_on_disk(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Give a Numba dispatcher this store as its cache, and have its compiling timed."""
    _dispatchers.add(dispatcher)
    with _guarded():
        if _sources_at_import(function.__module__):
            replace_cache(dispatcher, _KernelCache(function))


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Numba calls this around compiling, but not around loading what is stored."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] in _dispatchers:  # and not one of the user's
            compiling.__enter__()

    def on_end(self, ended: Any) -> None:
        if ended.data["dispatcher"] in _dispatchers:
            compiling.__exit__()


event.register("numba:compile", _CompileListener())


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """Suppress any failure of the store, because compiling is always right."""
    try:
        yield
    except OSError:  # the sources are being replaced
        pass
    except Exception as error:
        _warn(error)


_has_warned = False


def _warn(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"liveloader cannot keep its kernels on disk with Numba {numba.__version__} "
            f"({error!r}), so each process compiles them. Upgrade liveloader, or use an older "
            "Numba.",
            RuntimeWarning,
            stacklevel=1,
        )


class _KernelCache:
    """A dispatcher's cache of compiled code, with the members that Numba asks of one."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__
        self._name = f"{self._module.removeprefix(f'{__package__}.')}.{function.__name__}"

    def _file_name(self, signature: Any, codegen: Any) -> str:
        # The name leaves the sources out, so that an upgrade replaces the file.
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        key = repr(signature), codegen.magic_tuple(), versions, numba.config.BOUNDSCHECK
        return f"{self._name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.kernel"

    def load_overload(self, signature: Any, context: Any) -> Any:
        with _guarded():
            context.refresh()
            name = self._file_name(signature, context.codegen())
            if (code := read_code(name, _sources_at_import(self._module))) is not None:
                return deserialise(code, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with _guarded():
            sources = _sources_at_import(self._module)
            if hash_sources(self._module) == sources and (code := serialise(compiled)):
                write_code(self._file_name(signature, compiled.codegen), sources, code)

    def flush(self) -> None:
        for folder in folders():
            for file in folder.glob(f"{self._name}-*.kernel"):
                with contextlib.suppress(OSError):
                    file.unlink()
