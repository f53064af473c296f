"""Digests of all that the result of the user's code can depend on, as far as Python shows it.

Reprs leave parameters out, and pickles name a function without its code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import os
import pickle
import random
import sys
import sysconfig
import time
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from .._compat.torch_tensors import has_python_state
from .._util.arrays import as_array, is_viewable
from .._util.rng import GENERATORS, state_of

Parts: TypeAlias = dict[str, str]
"""A text for each value, by the path that leads to it."""
_SMALL = 32
_OPAQUE = ("logging", "threading", "multiprocessing", "_thread", "tqdm", "_io")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_REMEMBERED, _WATCHED_RUNS = 64, 2
_QUICK_SECONDS = 0.003
"""The time for a fingerprint, below which it is checked again before caching each sample."""
_GENERATOR = "a generator at "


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


def _digest(parts: Parts) -> str:
    return _hash(repr(sorted(parts.items())).encode("utf-8", "backslashreplace"))


def _describe(value: Any) -> tuple[str, list[tuple[Any, Any]]]:
    """Return the text that stands for a value, and the values inside it."""
    kind = type(value)
    if isinstance(value, np.memmap) and value.filename:
        whole: Any = value
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        start = value.offset + value.ctypes.data - whole.ctypes.data
        place = value.filename, os.stat(value.filename).st_ctime_ns, start, value.dtype
        return f"{place} {value.shape} {value.strides}", []
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        return _GENERATOR + _digest(parts_of(state_of(value))), []
    if isinstance(value, Tensor) and is_viewable(plain := value.detach().cpu()):
        state = [*vars(value).items(), *_slots(value)] if has_python_state(value) else []
        return str(value.dtype), [("values", as_array(plain)), *((f".{n}", v) for n, v in state)]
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
        return f"{kind.__name__} of {len(value)}", [
            *inside,
            *getattr(value, "__dict__", {}).items(),
        ]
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
    if len(inside) > 1:
        return "", inside
    try:  # all of it lies in compiled code. The pickle is only ever compared
        return _hash(pickle.dumps(value)), inside
    except Exception:
        return "" if " at 0x" in repr(value) else repr(value), inside


def _slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and name not in ("__dict__", "_hash"):
                yield name, getattr(value, name, None)


def _describe_code(value: Any) -> tuple[str, list[tuple[Any, Any]]]:
    """Describe an installed library's code by its version, and the user's by its contents."""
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
    # A compiled function has no code to look at, wherever its library lies.
    is_opaque = file is None or isinstance(value, types.BuiltinFunctionType)
    if not is_main and (is_opaque or _is_installed(str(file))):
        is_wrapper = "<locals>" in title or hasattr(value, "__wrapped__")
        package = sys.modules.get(getattr(module, "__name__", "").partition(".")[0])
        changed = os.path.getmtime(file) if file and os.path.exists(file) else ""
        return f"{title} {getattr(package, '__version__', '')} {changed}", inside * is_wrapper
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


@functools.cache
def _is_installed(file: str) -> bool:
    """Return whether a file belongs to an installed package, also by `pip install --target`."""
    return file.startswith((*_INSTALLED, "<frozen")) or any(
        any(folder.parent.glob(f"{folder.name}-[0-9]*.dist-info"))
        for folder in Path(file).parents
        if str(folder.parent) in sys.path and folder.name.isidentifier()
    )


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


class _History:
    """The record of how the objects with one digest changed in their first runs."""

    def __init__(self, parts: Parts) -> None:
        self.digest = _digest(parts)
        self.states = [parts]
        """The objects' parts at first, and as their first runs left them."""
        self.volatile: set[str] = set()
        """The paths that both of those runs changed."""
        self.draws = False

    def fits(self, parts: Parts) -> bool:
        return any(
            all(_is_within(path, self.volatile) for path in _differences(state, parts))
            for state in self.states
        )

    def add(self, before: Parts, after: Parts) -> None:
        changed = set(_differences(before, after))
        self.draws |= any(
            after.get(path, "").startswith(_GENERATOR) for path in changed & before.keys()
        )
        if len(self.states) == _WATCHED_RUNS:
            self.volatile = changed & set(_differences(*self.states))
        self.states.append(after)


_histories: deque[_History] = deque(maxlen=_REMEMBERED)


class Fingerprint:
    """A digest that ignores what the code changes at every run, such as a count of its calls."""

    def __init__(self, root: Any) -> None:
        started = time.thread_time()
        self._root, parts = root, parts_of(root)
        self._is_quick = time.thread_time() - started < _QUICK_SECONDS
        if (history := next((each for each in _histories if each.fits(parts)), None)) is None:
            _histories.appendleft(history := _History(parts))
        self._history, self.digest = history, history.digest

    @property
    def draws(self) -> bool:
        """Whether the code was seen to draw from a generator that it holds."""
        return self._history.draws

    def run(self, code: Callable[[], Any]) -> tuple[Any, bool]:
        """Call `code`, and return its result and whether the digest held when it began."""
        history = self._history
        is_watched = len(history.states) <= _WATCHED_RUNS
        if not (is_watched or self._is_quick):
            return code(), True
        holds = history.fits(before := parts_of(self._root))
        result = code()
        if is_watched and holds:
            history.add(before, parts_of(self._root))
        return result, holds


def _differences(first: Mapping[str, str], second: Mapping[str, str]) -> Iterator[str]:
    return (path for path in first.keys() | second.keys() if first.get(path) != second.get(path))


def _is_within(path: str, changes: set[str]) -> bool:
    return path in changes or any(path.startswith(f"{change}/") for change in changes)
