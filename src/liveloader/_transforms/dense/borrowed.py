"""Reading the user's tensors and arrays, whose memory may be replaced or freed at any time."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from ..._compat.torch_storage import Ownership
from ..._types import Array
from ..._util.arrays import as_array, is_viewable
from .stored import Stored


def borrow(values: Tensor | Array) -> Stored:
    """Return a view of the user's memory, which must be read only through `current()`."""
    return _BorrowedTensor(values) if isinstance(values, Tensor) else _BorrowedArray(values)


class _BorrowedTensor(Stored):
    """A view that shares ownership of a tensor's memory, so other threads read the old values.

    The thread that made it follows the tensor, as torch's loader does without workers. Others do
    not look at the tensor, which torch changes without the GIL.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._thread = threading.get_ident()
        self._look_at(tensor)
        super().__init__(tensor, self._current.array)

    def _look_at(self, tensor: Tensor) -> None:
        view, ownership = as_array(tensor), Ownership(tensor)
        owner = SimpleNamespace(__array_interface__=view.__array_interface__, memory=ownership)
        self._current = Stored(np.asarray(owner))
        self._address, self._dtype = tensor.data_ptr(), tensor.dtype
        self._is_lasting = ownership.is_lasting

    def current(self) -> tuple[Stored, object]:
        tensor: Any = self.values
        follows = threading.get_ident() == self._thread or not self._is_lasting
        if follows and tensor.data_ptr() != self._address:
            is_alike = tensor.dtype == self._dtype and tensor.shape[1:] == self.array.shape[1:]
            if not (is_alike and tensor.ndim and is_viewable(tensor)):
                raise IndexError("its rows have another shape or type, so read it as written")
            self._look_at(tensor)
        return self._current, None


class _BorrowedArray(Stored):
    """A view of an array whose owner is checked before each read and locked during it.

    An array with a weak reference refuses even `resize(refcheck=False)`, and a buffer that is
    exported refuses to be closed or resized.
    """

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        owner: Any = array
        offset = 0
        while (base := _base_of(owner)) is not None:
            offset = getattr(owner, "offset", None) or offset  # np.memmap's
            owner = base
        self._owner = owner
        self._span = first, end = _span_of(self.array)
        self._first, self._last = _byte_at(first), _byte_at(end - 1)
        if isinstance(owner, Tensor):  # the array came from `numpy()`
            self._ownership, storage = Ownership(owner), owner.untyped_storage()
            self._check_inside(storage.data_ptr(), storage.nbytes())
        self._mapped_from = offset - offset % mmap.ALLOCATIONGRANULARITY
        self._is_file = False
        if isinstance(owner, mmap.mmap):
            with contextlib.suppress(OSError, ValueError):  # it is anonymous, or closed
                self._is_file = owner.size() >= 0
        self._is_buffer = isinstance(owner, mmap.mmap | bytearray)
        self.current()

    def current(self) -> tuple[Stored, object]:
        owner = self._owner
        lock: object
        if isinstance(owner, np.ndarray) and owner.flags.owndata:
            lock, memory = weakref.ref(owner), owner
            # This compares addresses alone, several times sooner than Python can read one.
            if np.may_share_memory(owner, self._first) and np.may_share_memory(owner, self._last):
                return self, lock
        elif self._is_buffer:
            if getattr(owner, "closed", False):
                raise _gone("its memory map was closed")
            lock = memory = np.frombuffer(owner, np.uint8)
        else:
            return self, None
        self._check_inside(start := memory.ctypes.data, memory.nbytes)
        if self._is_file and owner.size() < self._mapped_from + self._span[1] - start:
            raise _gone("the file that it maps was truncated")
        return self, lock

    def _check_inside(self, start: int, size: int) -> None:
        first, end = self._span
        if first < end and not start <= first < end <= start + size:
            raise _gone("the memory that it views was resized or moved")


def _base_of(holder: Any) -> Any:
    if isinstance(holder, memoryview):
        try:
            return holder.obj
        except ValueError:
            raise _gone("its memoryview was released") from None
    return holder.base if isinstance(holder, np.ndarray) else None


def _byte_at(address: int) -> Array:
    """Return an array that stands for one address, and must never be read."""
    interface = {"version": 3, "shape": (1,), "typestr": "|u1", "data": (max(1, address), True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _span_of(array: Array) -> tuple[int, int]:
    """Return the address of an array's lowest byte, and the one after its highest."""
    if not array.size:
        return 0, 0
    reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data + sum(r for r in reach if r < 0)
    return first, first + sum(map(abs, reach)) + array.itemsize


def _gone(why: str) -> RuntimeError:
    return RuntimeError(
        f"An array of the dataset cannot be read: {why}. Give the dataset a valid array, and in "
        "mid-epoch call loader.refresh()."
    )
