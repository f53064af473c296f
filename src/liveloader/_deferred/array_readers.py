"""The caching of the arrays and tensors that OpenCV and torchvision decode.

An entry holds for one function, its options, the library's version and a hash of the encoded bytes.
Whatever is unusual about a call, and every failure, is left to the library.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import stat
import struct
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._types import Array, T
from .._util.stopwatch import DECODING, running, timed
from .events import ARRAY_BYTES
from .image_cache import ImageCache, ImageKey
from .readers import ARRAY_READERS, IMDECODE, IMREAD, ReaderCall, intercepted
from .scope import Scope, current

_MAX_BYTES = 256 << 20
_MAX_AXES = 4
_HEADER = struct.Struct(f"<16sq{2 * _MAX_AXES}q40x")
"""An entry's start: the dtype's name, the number of axes, the shape and the strides."""


class _Encoded(NamedTuple):
    data: Array
    options: tuple[Any, ...]
    """All else that the result may depend on."""
    path: str | None = None


def with_arrays_cached(scope: Scope, function: Callable[[], T]) -> T:
    """Return `function()`, during which the array readers go through the scope's cache, if any.

    In a timed batch they are also measured, so that `report()` can tell what a cache would save.
    """
    if running.stopwatch is None:
        if scope.cache is None:
            return function()
        return intercepted(ARRAY_READERS, functools.partial(_read, scope, scope.cache), function)

    def measured(call: ReaderCall) -> Any:
        result = _decode(call) if scope.cache is None else _read(scope, scope.cache, call)
        scope.counts[ARRAY_BYTES] += getattr(result, "nbytes", 0)
        return result

    return intercepted(ARRAY_READERS, measured, function)


_decode = timed(DECODING)(ReaderCall.run)


def _read(scope: Scope, cache: ImageCache, call: ReaderCall) -> Any:
    is_opencv = call.name in (IMREAD, IMDECODE)
    encoded = _opencv_input(call) if is_opencv else _torchvision_input(call)
    if encoded is None or not len(encoded.data):
        return _decode(call)
    version = _digest(scope, encoded.data)
    key = ImageKey(repr((call.name, encoded.options, encoded.path or version)), version)
    scope.counts["files"] += 1
    if (entry := cache.get(key)) is not None:
        scope.counts["cached"] += 1
        return _array_of(entry) if is_opencv else _tensor_of(entry)
    scope.counts["decoded"] += 1
    result = _decode(call)
    if cache.has_room and (entry := _entry(result)) is not None:
        # OpenCV has read the file for itself, perhaps after someone wrote to it.
        again = encoded.data if encoded.path is None else _contents(encoded.path)
        if again is encoded.data or (again is not None and np.array_equal(again, encoded.data)):
            cache.put(key, entry)
    return result


def _opencv_input(call: ReaderCall) -> _Encoded | None:
    names = ("filename" if call.name == IMREAD else "buf", "flags")
    given = dict(zip(names, call.args, strict=False), **call.kwargs)
    is_usual = len(given) == len(call.args) + len(call.kwargs) and given.keys() <= set(names)
    is_usual = is_usual and type(given.get("flags", 0)) is int
    if not is_usual or type(call.function) is not types.BuiltinFunctionType:
        return None
    source: Any = given.get(names[0])
    options = _opencv_version(), given.get("flags"), type(source).__name__
    if call.name == IMDECODE:
        is_bytes = type(source) is np.ndarray and source.dtype == np.uint8
        if not (is_bytes and source.flags.c_contiguous):
            return None
        return _Encoded(source.reshape(-1), (*options, source.shape))
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(path, str) or (data := _contents(path)) is None:
        return None
    return _Encoded(data, options, path)


@functools.cache
def _opencv_version() -> tuple[str, int]:
    """Return OpenCV's version, and a checksum of its build, which names the codecs' versions."""
    cv2 = sys.modules["cv2"]
    return cv2.__version__, zlib.crc32(cv2.getBuildInformation().encode())


def _contents(path: str) -> Array | None:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:  # a pipe is read once
            return None
        with open(path, "rb", buffering=0) as file:
            return np.frombuffer(file.read(), np.uint8)
    except (OSError, ValueError):
        return None


def _torchvision_input(call: ReaderCall) -> _Encoded | None:
    data, *options = call.args or (None,)
    is_bytes = type(data) is Tensor and data.dtype == torch.uint8 and data.ndim == 1
    is_bytes = is_bytes and data.is_cpu and data.layout == torch.strided and data.is_contiguous()
    if not is_bytes or call.kwargs or not all(type(each) in (int, bool) for each in options):
        return None
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None
    return _Encoded(_memory_of(data), (sys.modules["torchvision"].__version__, *options))


def _memory_of(tensor: Tensor) -> Array:
    """View the bytes of a tensor without gaps. `numpy()` would forbid resizing it ever after."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), np.uint8)


def _digest(scope: Scope, data: Array) -> str:
    if current.scope is scope:  # or else there is no Pillow to check the kernels against
        from .kernels import can_run, kernels

        if can_run(scope, "layout"):
            out = np.empty(8, np.uint64)
            kernels.digest(data.ctypes.data, len(data), out.ctypes.data)
            return out.data.hex()
    return hashlib.sha256(data.data).hexdigest()


def _entry(result: Any) -> Array | None:
    """Return the entry for a decoder's result, or None if it could not be made again exactly."""
    if type(result) is np.ndarray and result.flags.c_contiguous:
        kind, strides, data = result.dtype.name, result.strides, result.reshape(-1).view(np.uint8)
    elif type(result) is Tensor and result.nbytes == result.untyped_storage().nbytes() > 0:
        kind, strides = str(result.dtype).removeprefix("torch."), result.stride()
        data = _memory_of(result)
    else:
        return None
    if (spare := _MAX_AXES - result.ndim) < 0:
        return None
    header = _HEADER.pack(kind.encode(), result.ndim, *result.shape, *strides, *[0, 0] * spare)
    return np.concatenate([np.frombuffer(header, np.uint8), data])


def _layout(entry: Array) -> tuple[str, list[int], list[int]]:
    kind, axes, *numbers = _HEADER.unpack_from(entry.data)
    return kind.rstrip(b"\0").decode(), numbers[:axes], numbers[axes : 2 * axes]


def _array_of(entry: Array) -> Array:
    kind, shape, _ = _layout(entry)
    return entry[_HEADER.size :].view(kind).reshape(shape).copy()


def _tensor_of(entry: Array) -> Tensor:
    kind, shape, strides = _layout(entry)
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, kind), device="cpu")
    if tensor.untyped_storage().nbytes() != tensor.nbytes:
        raise ValueError("An entry of the cache is malformed. Delete the cache's folder.")
    _memory_of(tensor)[:] = entry[_HEADER.size :]
    return tensor
