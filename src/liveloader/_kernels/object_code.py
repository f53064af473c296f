"""Compiling a module's kernels to object code that runs without Numba."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba

from .._compat.numba import NO_RUNTIME, RAISING_FUNCTIONS
from .entry_points import entry_point_code

_TYPES = {"int": numba.int64, "float": numba.float64, "None": numba.void}


def compile_module(module: ModuleType, machine: Any) -> tuple[list[str], bytes]:
    """Return the name of each public kernel, and the code of them all with their entry points."""
    names, linked = [], llvm.parse_assembly("")
    for name, member in vars(module).items():
        function = getattr(member, "py_func", None)
        if function is None or function.__module__ != module.__name__ or name.startswith("_"):
            continue
        annotations = dict(inspect.get_annotations(function))
        signature = [annotations.pop("return"), *annotations.values()]
        result, *parameters = map(_TYPES.__getitem__, signature)
        compiled = numba.cfunc(result(*parameters), error_model="numpy", **NO_RUNTIME)(function)
        code = llvm.parse_assembly(compiled.inspect_llvm())
        code.get_function(compiled.native_name).name = f"liveloader_{name}"
        linked.link_in(code)
        entry_point = entry_point_code(f"liveloader_call_{name}", f"liveloader_{name}", signature)
        linked.link_in(llvm.parse_assembly(entry_point))
        names.append(name)
    for name in RAISING_FUNCTIONS:  # no kernel raises, but each has the code that would report it
        linked.link_in(llvm.parse_assembly(f"define void @{name}() {{ unreachable }}"))
    # A symbol that cannot be found ends the process when the code is loaded. Every process has
    # those of Python and of the C library, but not Numba's.
    needed = [each.name for each in linked.functions if each.is_declaration]
    if foreign := [name for name in needed if "numba" in name or name.startswith(("NRT", "_Z"))]:
        raise RuntimeError(f"the kernels of {module.__name__} call {sorted(foreign)}")
    return names, machine.emit_object(linked)
