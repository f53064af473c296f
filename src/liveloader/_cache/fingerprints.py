"""All that the result of the user's code can depend on, as far as Python shows it.

Reprs leave parameters out, and pickles name a function without its code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from .._arrays import as_array, is_viewable

Parts: TypeAlias = dict[str, str]
"""A text for each value, by the path that leads to it."""
_SMALL = 32
_OPAQUE = ("logging", "threading", "multiprocessing", "_thread", "tqdm", "_io")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_REMEMBERED = 64


def parts_of(root: Any) -> Parts:
    parts, waiting = {}, [("", root)]
    seen: dict[int, tuple[str, Any]] = {}
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, str | bytes | int | float | None):
            parts[path] = repr(value)
        elif id(value) in seen:
            parts[path] = f"as {seen[id(value)][0]}"
        else:
            seen[id(value)] = path, value
            parts[path], inside = _describe(value)
            waiting += [(f"{path}/{name}", each) for name, each in inside]
    return parts


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _describe(value: Any) -> tuple[str, list[tuple[Any, Any]]]:
    """Its own text, and the values inside it."""
    kind = type(value)
    if isinstance(value, np.memmap) and value.filename:
        place = value.filename, os.stat(value.filename).st_ctime_ns, value.offset
        return f"{place} {value.shape} {value.strides}", []
    if isinstance(value, Tensor) and is_viewable(plain := value.detach().cpu()):
        return str(value.dtype), [("values", as_array(plain))]
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return str(value.shape), [("items", value.tolist())]
        return f"{value.dtype} {value.shape} {_hash(value.tobytes())}", []
    if kind in (list, tuple, dict) and len(value) > _SMALL:
        with contextlib.suppress(ValueError):
            return _hash(marshal.dumps(value, 2)), []
    if isinstance(value, list | tuple | set | frozenset | dict):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        inside = (
            [(repr(k), v) for k, v in value.items()]
            if isinstance(value, dict)
            else list(enumerate(items))
        )
        return f"{kind.__name__} of {len(value)}", inside
    if isinstance(value, types.CodeType):
        return f"{value.co_code.hex()} {value.co_names}", [("constants", value.co_consts)]
    if isinstance(value, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType):
        return _describe_code(value)
    if isinstance(
        value, functools.partial | types.MethodType | staticmethod | classmethod | property
    ):
        names = ("func", "args", "keywords", "__func__", "__self__", "fget")
        return kind.__name__, [(name, getattr(value, name, None)) for name in names]
    if kind.__module__.partition(".")[0] in _OPAQUE:
        return kind.__name__, []
    inside = [("class", kind), *getattr(value, "__dict__", {}).items(), *_slots(value)]
    if kind.__module__.startswith("PIL.") and hasattr(value, "tobytes"):
        return _hash(value.tobytes()), inside
    text = repr(value) if len(inside) == 1 else ""
    return "" if " at 0x" in text else text, inside


def _slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and name not in ("__dict__", "_hash"):
                yield name, getattr(value, name, None)


def _describe_code(value: Any) -> tuple[str, list[tuple[Any, Any]]]:
    """An installed library's code goes by its version, and the user's by what it is."""
    is_module = isinstance(value, types.ModuleType)
    module = value if is_module else sys.modules.get(str(value.__module__))
    title = f"{getattr(module, '__name__', '')} {getattr(value, '__qualname__', '')}"
    is_function = isinstance(value, types.FunctionType)
    file = value.__code__.co_filename if is_function else getattr(module, "__file__", None)
    is_main = title.startswith(("__main__", "__mp_main__"))
    inside: list[tuple[Any, Any]] = []
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        inside = [
            ("closure", cells),
            ("defaults", value.__defaults__),
            ("keywords", value.__kwdefaults__),
        ]
    if not is_main and (file is None or file.startswith((*_INSTALLED, "<frozen"))):
        package = sys.modules.get(getattr(module, "__name__", "").partition(".")[0])
        changed = os.path.getmtime(file) if file and os.path.exists(file) else ""
        return f"{title} {getattr(package, '__version__', '')} {changed}", inside * (
            "<locals>" in title
        )
    if is_module:  # the user's own, whose functions may be called and whose settings may be read
        return title, [(name, each) for name, each in vars(value).items() if name[:2] != "__"]
    if isinstance(value, type):
        members = [(n, each) for n, each in vars(value).items() if n[:2] != "__" or callable(each)]
        return value.__qualname__, [("bases", value.__bases__), *members]
    used = sorted(set(_names(value.__code__)) & set(value.__globals__))
    return "", [
        ("code", value.__code__),
        *inside,
        *((name, value.__globals__[name]) for name in used),
    ]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


class Fingerprint:
    """A digest that ignores what the code itself changes, such as a count of its calls."""

    _own_changes: dict[str, set[str]] = {}  # noqa: RUF012
    _known: list[tuple[Parts, str]] = []  # noqa: RUF012

    def __init__(self, root: Any) -> None:
        self._root, parts = root, parts_of(root)
        for earlier, digest in self._known:
            own = self._own_changes.get(digest, set())
            if all(_is_within(path, own) for path in _differences(earlier, parts)):
                self.digest = digest
                return
        self.digest = _hash(repr(sorted(parts.items())).encode("utf-8", "backslashreplace"))
        self._known[:] = [(parts, self.digest), *self._known[:_REMEMBERED]]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds a run of the code. The first shows what it changes."""
        before = None if self.digest in self._own_changes else parts_of(self._root)
        yield
        if before is not None:
            self._own_changes[self.digest] = set(_differences(before, parts_of(self._root)))


def _differences(first: Mapping[str, str], second: Mapping[str, str]) -> Iterator[str]:
    return (path for path in first.keys() | second.keys() if first.get(path) != second.get(path))


def _is_within(path: str, changes: set[str]) -> bool:
    return path in changes or any(path.startswith(f"{change}/") for change in changes)
