"""Calling a kernel's object code as a built-in function, which is ten times as quick as ctypes.

Only Python's stable ABI is used, so stored code suits any version of it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

_DECLARATIONS = {
    "PyErr_BadArgument": "i32 @{}()",
    "PyErr_Occurred": "i8* @{}()",
    "PyEval_RestoreThread": "void @{}(i8*)",
    "PyEval_SaveThread": "i8* @{}()",
    "PyFloat_AsDouble": "double @{}(i8*)",
    "PyLong_AsLongLong": "i64 @{}(i8*)",
    "PyLong_FromLongLong": "i8* @{}(i64)",
}
_TYPES = {"int": "i64", "float": "double", "None": "void"}
_CONVERSIONS = {"int": "PyLong_AsLongLong", "float": "PyFloat_AsDouble"}
_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_definitions: list[_MethodDefinition] = []
"""Python refers to these for as long as their functions live."""


def entry_point_code(name: str, kernel: str, annotations: Sequence[str]) -> str:
    """Return the LLVM IR of a function for Python to call, which runs a kernel without the GIL.

    The annotations begin with the result's. A kernel that has none gives 0.
    """
    result, *parameters = annotations
    conversions = "".join(
        f"%place{n} = getelementptr i8*, i8** %arguments, i64 {n}\n"
        f"%object{n} = load i8*, i8** %place{n}\n"
        f"%value{n} = call {_TYPES[kind]} @{_CONVERSIONS[kind]}(i8* %object{n})\n"
        for n, kind in enumerate(parameters)
    )
    values = ", ".join(f"{_TYPES[kind]} %value{n}" for n, kind in enumerate(parameters))
    declarations = "\n".join(f"declare {text.format(of)}" for of, text in _DECLARATIONS.items())
    return f"""
        {declarations}
        declare {_TYPES[result]} @{kernel}({", ".join(_TYPES[kind] for kind in parameters)})
        define i8* @{name}(i8* %self, i8** %arguments, i64 %count) {{
            %is_complete = icmp eq i64 %count, {len(parameters)}
            br i1 %is_complete, label %convert, label %refuse
        convert:
            {conversions}
            %error = call i8* @PyErr_Occurred()
            %is_converted = icmp eq i8* %error, null
            br i1 %is_converted, label %run, label %fail
        run:
            %thread = call i8* @PyEval_SaveThread()
            {"" if result == "None" else "%result = "}call {_TYPES[result]} @{kernel}({values})
            call void @PyEval_RestoreThread(i8* %thread)
            %boxed = call i8* @PyLong_FromLongLong(i64 {0 if result == "None" else "%result"})
            ret i8* %boxed
        refuse:
            call i32 @PyErr_BadArgument()
            br label %fail
        fail:
            ret i8* null
        }}
    """


def python_symbols() -> dict[str, int]:
    """Return the addresses of the functions of Python's that entry points call."""
    functions = {name: ctypes.pythonapi[name] for name in _DECLARATIONS}
    return {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in functions.items()}


def builtin_at(name: str, address: int) -> Callable[..., Any]:
    """Return the function whose entry point has been loaded at an address."""
    _definitions.append(definition := _MethodDefinition(name.encode(), address, _METH_FASTCALL))
    new = ctypes.pythonapi["PyCFunction_NewEx"]
    new.restype, new.argtypes = ctypes.py_object, [ctypes.c_void_p] * 3
    function: Callable[..., Any] = new(ctypes.addressof(definition), None, None)
    return function
