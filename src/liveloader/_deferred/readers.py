"""Intercepting one thread's calls of the libraries' functions that read or encode an image."""

from __future__ import annotations

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._types import T
from .._util.patching import Patches, Replacement

OPEN, IMREAD, IMDECODE = "PIL.Image.open", "cv2.imread", "cv2.imdecode"
TORCHVISION_DECODERS = tuple(
    f"torchvision.decode_{kind}" for kind in ("image", "jpeg", "png", "webp", "gif")
)
"""The operators that `torchvision.io` calls, under whatever name its functions were imported."""
ARRAY_READERS = (IMREAD, IMDECODE, *TORCHVISION_DECODERS)
ENCODERS = ("PIL.Image.Image.save", "cv2.imencode", "torchvision.encode_jpeg")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class ReaderCall(NamedTuple):
    """An intercepted call, which `run` passes on to the library."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class _Interception(threading.local):
    handle: Callable[[ReaderCall], Any] | None = None
    names: tuple[str, ...] = ()


_thread = _Interception()


class _Proxy:
    """A stand-in for a function. Its class and attributes are the function's, for TorchScript."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self.__wrapped__ = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _thread.handle is None or self._name not in _thread.names:
            return self.__wrapped__(*args, **kwargs)
        return _thread.handle(ReaderCall(self._name, self.__wrapped__, args, kwargs))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self.__wrapped__, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _look_up, (self._name,)


def intercepted(
    names: tuple[str, ...], handle: Callable[[ReaderCall], Any], function: Callable[[], T]
) -> T:
    """Return `function()`, during which `handle` answers this thread's calls of these functions."""
    outer = _thread.handle, _thread.names
    holder = threading.get_ident(), outer[0]
    originals = tuple(_original(_look_up(name)) for name in names)
    imports = len(sys.modules), len(getattr(sys.modules.get("__main__"), "__dict__", ()))
    patches = _all_patches(names, originals, imports)

    def restore() -> None:
        _thread.handle, _thread.names = outer
        for each in patches:
            each.release(holder)

    try:
        for each in patches:
            each.apply(holder)
        _thread.handle, _thread.names = handle, names
        result = function()
        restore()  # not in `finally`, where Ctrl-C would leave `handle` answering for good
    except BaseException:
        restore()
        raise
    return result


def _owner(name: str) -> Any:
    """Return the object that has a function as an attribute, or None if it is not imported."""
    path = name.rpartition(".")[0]
    if path == "torchvision":
        is_loaded = hasattr(sys.modules.get("torchvision.io"), "decode_image")
        return sys.modules["torch"].ops.image if is_loaded else None
    module, _, member = path.rpartition(".")
    return sys.modules.get(path) or getattr(sys.modules.get(module), member, None)


def _look_up(name: str) -> Any:
    return getattr(_owner(name), name.rpartition(".")[2], None)


def _original(function: Any) -> Any:
    return function.__wrapped__ if type(function) is _Proxy else function


@functools.lru_cache(maxsize=8)
def _all_patches(
    names: tuple[str, ...], originals: tuple[Any, ...], imports: object
) -> list[Patches]:
    """Return a patch for each name of these functions. It is looked for anew after `imports`."""
    patches = {}
    for name, function in zip(names, originals, strict=True):
        if function is not None:
            attribute = name.rpartition(".")[2]
            is_importable = name in (OPEN, IMREAD, IMDECODE)
            imported = _imported_as(function, attribute) if is_importable else ()
            for place in ((_owner(name), attribute), *imported):
                patches[place] = _patch(*place, name, function)
    return list(patches.values())


def _imported_as(function: Any, attribute: str) -> Iterator[tuple[Any, str]]:
    """Yield the globals that `from ... import` has bound: under any name in the user's modules."""
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType:
            variables = vars(module)
            path = str(variables.get("__file__"))
            is_installed = path.startswith(_STANDARD_LIBRARY) or "-packages" in path
            for name in (attribute,) if is_installed else list(variables):
                if _original(variables.get(name)) is function:
                    yield module, name


@functools.cache
def _patch(owner: Any, attribute: str, name: str, function: Any) -> Patches:
    return Patches([Replacement(owner, attribute, function, _proxy(name, function))])


_proxy = functools.cache(_Proxy)
