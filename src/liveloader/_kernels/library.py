"""Kernels that take only numbers, stored as object code and called as built-in functions.

Importing Numba takes most of a second, which each new worker would pay. This takes a twentieth.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .entry_points import builtin_at, python_symbols
from .loading import LOADING, load
from .sources import hash_sources

_HASH_SIZE = hashlib.sha256().digest_size
_engines: list[Any] = []
"""The owners of the loaded code."""


class Library(NamedTuple):
    functions: dict[str, Callable[..., Any]]
    addresses: dict[str, int]
    """The address of each kernel, by which another kernel can call it."""


def load_library(name: str, *, may_compile: bool) -> Library | None:
    """Return the kernels of a module of this package, or None if they are not compiled yet."""
    with LOADING:
        sources = hash_sources(f"{__package__}.{name}")
        stored = _read(name, sources)
        if stored is None and may_compile:
            stored = _compile(name, sources)
        return None if stored is None else _link(stored)


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "liveloader")]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(home, "numba", "liveloader")]


@functools.cache
def _processor() -> tuple[str, str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with contextlib.suppress(RuntimeError):  # some platforms do not tell
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _machine() -> Any:
    import llvmlite.binding as llvm

    triple, processor, features = _processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=3, jit=True)


def _file_name(name: str) -> str:
    return f"{name}-{hashlib.sha256(repr(_processor()).encode()).hexdigest()[:32]}.library"


def _checksum(name: str, sources: bytes, stored: bytes) -> bytes:
    return hashlib.sha256(sources + _file_name(name).encode() + stored).digest()


def _read(name: str, sources: bytes) -> bytes | None:
    for folder in _folders() if sources else ():
        with contextlib.suppress(OSError):
            data = (folder / _file_name(name)).read_bytes()
            if data[:_HASH_SIZE] == _checksum(name, sources, data[_HASH_SIZE:]):
                return data[_HASH_SIZE:]
    return None


def _compile(name: str, sources: bytes) -> bytes:
    compiled: list[bytes] = []

    def first_use(module: Any) -> None:
        from .object_code import compile_module

        names, code = compile_module(module, _machine())
        compiled.append(json.dumps(names).encode() + b"\n" + code)

    load(name, first_use)
    if sources and sources == hash_sources(f"{__package__}.{name}"):
        for folder in _folders():
            partial = folder / f"{name}.{uuid.uuid4().hex[:16]}.tmp"
            with contextlib.suppress(OSError):  # the folder is read-only, or the disk is full
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    partial.write_bytes(_checksum(name, sources, compiled[0]) + compiled[0])
                    os.replace(partial, folder / _file_name(name))
                    break
                finally:
                    partial.unlink(missing_ok=True)
    return compiled[0]


def _link(stored: bytes) -> Library:
    import llvmlite.binding as llvm

    names, _, code = stored.partition(b"\n")
    for symbol, address in python_symbols().items():
        llvm.add_symbol(symbol, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    find, kernels = engine.get_function_address, json.loads(names)
    functions = {name: builtin_at(name, find(f"liveloader_call_{name}")) for name in kernels}
    return Library(functions, {name: find(f"liveloader_{name}") for name in kernels})
