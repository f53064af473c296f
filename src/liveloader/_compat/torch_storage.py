"""Shared ownership of a tensor's memory, which outlasts whatever is done to its storage.

A reference to the storage is not enough: `resize_` and `share_memory_` free the memory of a storage
that lives on. Nor does torch's Python API offer more. `numpy()` forbids resizing for good and does
not stop `share_memory_`, and after `_lazy_clone` the user's next write would copy the dataset. So
this calls c10/core/RefcountedDeleter.h, by which two storages own one allocation.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SHARE = "_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE"
_DESTRUCTOR = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Returned(ctypes.Structure):
    """A `c10::Storage`. C++ returns it in memory, which C does only for a large structure."""

    _fields_ = (("storage", ctypes.c_void_p), ("padding", ctypes.c_void_p * 7))


class Ownership:
    """A share in the memory that a dense CPU tensor has now, until this object is collected."""

    def __init__(self, tensor: Tensor) -> None:
        storage = self._storage = tensor.untyped_storage()
        self.is_lasting = True
        """Whether the memory stays allocated even if the storage moves."""
        if not storage.data_ptr():
            return
        if storage.is_shared():
            # torch knows shared memory by its deleter, which must stay. Such a storage cannot grow
            # anyway, and this keeps it from being freed.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        elif (share := _sharing_function()) and (address := getattr(storage, "_cdata", None)):
            second = share(ctypes.byref(ctypes.c_void_p(address))).storage
            weakref.finalize(self, _delete, second).atexit = False
        else:
            self.is_lasting = False


@functools.cache
def _sharing_function() -> Any:
    """Return c10's function that shares a storage, or None on Windows and if torch lacks it."""
    name = "libc10.dylib" if sys.platform == "darwin" else "libc10.so"
    try:
        function = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / name))[_SHARE]
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [ctypes.c_void_p], _Returned
    return function


def _delete(storage: int) -> None:
    """Call the storage's destructor, which is its second virtual function by the Itanium ABI."""
    table = ctypes.POINTER(ctypes.c_void_p).from_address(storage)
    _DESTRUCTOR(table[1])(storage)
