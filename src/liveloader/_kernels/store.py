"""Compiled kernels on disk. One that is stale, damaged or another's is compiled again.

Numba's own cache notices a change only to the kernel's own file, has no checksum, and shares an
index among processes with no lock. Here each signature has one file, which is replaced atomically
and begins with a hash of its code and of all that the code was made from.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from .._compat.numba import replace_cache
from .sources import hash_sources

_sources_at_import = functools.cache(hash_sources)
_HASH_SIZE = hashlib.sha256().digest_size


def cache_on_disk(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Give a Numba dispatcher this store as its cache, if there is a folder to write to."""
    with _guarded(), contextlib.suppress(RuntimeError):  # Numba found no such folder
        if _sources_at_import(function.__module__):
            replace_cache(dispatcher, functools.partial(_KernelCache, function))


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """Suppress any failure of the store, because compiling is always right."""
    try:
        yield
    except OSError:  # nothing is stored yet, or the disk is full or read-only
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
    """A dispatcher's cache of compiled code. Numba still chooses the folder and serialises."""

    def __init__(self, function: Callable[..., Any], folder: str, serialiser: Any) -> None:
        self.cache_path, self._serialiser = folder, serialiser
        self._module = function.__module__
        self._name = f"{self._module.removeprefix(f'{__package__}.')}.{function.__name__}"

    def _file(self, signature: Any, codegen: Any) -> Path:
        # The name leaves the sources out, so that an upgrade replaces the file.
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        key = repr(signature), codegen.magic_tuple(), versions, numba.config.BOUNDSCHECK
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        return Path(self.cache_path, f"{self._name}-{digest[:32]}.kernel")

    def load_overload(self, signature: Any, context: Any) -> Any:
        with _guarded():
            context.refresh()
            file = self._file(signature, context.codegen())
            stored = file.read_bytes()
            if stored[:_HASH_SIZE] == self._checksum(file, code := stored[_HASH_SIZE:]):
                return self._serialiser.rebuild(context, pickle.loads(code))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with _guarded():
            from numba.core.serialize import dumps

            is_current = hash_sources(self._module) == _sources_at_import(self._module)
            if not is_current or not self._serialiser.check_cachable(compiled):
                return
            file = self._file(signature, compiled.codegen)
            code = dumps(self._serialiser.reduce(compiled))
            partial = file.with_suffix(f".{uuid.uuid4().hex[:16]}.tmp")
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(self._checksum(file, code) + code)
                os.replace(partial, file)
            finally:
                partial.unlink(missing_ok=True)

    def flush(self) -> None:
        for file in Path(self.cache_path).glob(f"{self._name}-*.kernel"):
            file.unlink(missing_ok=True)

    def _checksum(self, file: Path, code: bytes) -> bytes:
        sources = _sources_at_import(self._module)
        return hashlib.sha256(sources + file.name.encode() + code).digest()
