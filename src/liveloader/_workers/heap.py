"""A worker process's heap, on which large images and tensors come and go with every sample."""

from __future__ import annotations

import mmap
import os

from .._util.libc import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20
"""The highest threshold that glibc accepts. It maps larger blocks anew each time."""
_KEPT = 256 << 20


def reuse_freed_memory() -> None:
    """Have glibc keep what is freed, which it would give back and fault in again page by page.

    Whoever has set up the allocator through the environment keeps those settings.
    """
    is_set_up = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_set_up or os.name != "posix" or not hasattr(library := libc(), "gnu_get_libc_version"):
        return
    library.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    library.mallopt(_M_TRIM_THRESHOLD, _KEPT)
    # The addresses that the heap will grow into may have huge pages. Untouched, they cost nothing.
    size = _LARGEST_BLOCK - (1 << 20)
    blocks = [library.malloc(size) for _ in range(_KEPT // _LARGEST_BLOCK)]
    for block in filter(None, blocks):
        library.madvise(block & -mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
        library.free(block)
