"""Kernels that take only numbers, stored as object code and called as built-in functions.

Importing Numba takes most of a second, which each new worker would pay. This takes a twentieth.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from .._util.compile_clock import compiling
from .entry_points import builtin_at, python_symbols
from .folders import read_code, write_code
from .loading import LOADING, load
from .sources import hash_sources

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
        stored = read_code(_file_name(name), sources)
        if stored is None and may_compile:
            stored = _compile(name, sources)
        return None if stored is None else _link(stored)


def processor_name() -> str:
    return _processor()[1]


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


def _compile(name: str, sources: bytes) -> bytes:
    compiled: list[bytes] = []

    def first_use(module: Any) -> None:
        from .object_code import compile_module

        names, code = compile_module(module, _machine())
        compiled.append(json.dumps(names).encode() + b"\n" + code)

    with compiling:
        load(name, first_use)
    if sources == hash_sources(f"{__package__}.{name}"):
        write_code(_file_name(name), sources, compiled[0])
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
