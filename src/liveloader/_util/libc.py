"""The C library, for memory. Python's own `mmap` would keep a descriptor for each mapping."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.malloc.restype, library.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    library.free.restype, library.free.argtypes = None, [ctypes.c_void_p]
    return library


def has_memory_files() -> bool:
    return sys.platform == "linux" and hasattr(libc(), "memfd_create")


def memory_file(name: str) -> int:
    """Do what `os.memfd_create` does, which a Python built for older systems lacks, as conda's."""
    descriptor: int = libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
