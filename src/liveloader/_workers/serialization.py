"""The serialization of tasks for a worker process, and of batches for its parent.

Default collation stacks straight into shared memory. Other large buffers are copied there once,
and the rest of the batch is pickled around them.
"""

from __future__ import annotations

import copyreg
import functools
import io
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat.cpython import PROCESS_REDUCERS
from .._compat.torch_data import collate_functions, is_builtin_collation
from .._compat.torch_tensors import is_ordinary, reduced_around
from .._types import Array, StreamTask, Task, listed
from .._util.arrays import IN_NUMPY, is_dense, tensor_on
from .channel import MAX_FILES
from .placement import SharedBatchMemory
from .shared_memory import Segment, SegmentLeases, SegmentPool

_SMALL = 32 << 10
"""The size in bytes below which the socket is quicker than shared memory."""
_ALIGNMENT = 64


class PackedBatch(NamedTuple):
    """A pickled batch whose large buffers lie in shared memory."""

    pickled: bytes | None
    """The pickle, or None if it is large and so is the last of the regions."""
    regions: list[tuple[int, int, int]]
    """The segment, start and stop of each of the pickle's buffers."""

    def segments(self) -> dict[int, int]:
        """Return the number of bytes that are used of each segment."""
        used: dict[int, int] = {}
        for number, _, stop in self.regions:
            used[number] = max(stop, used.get(number, 0))
        return used

    def open(self, leases: SegmentLeases) -> Any:
        if self.pickled is not None and not self.regions:
            return pickle.loads(self.pickled)
        roots = {number: leases.lease(number, used) for number, used in self.segments().items()}
        buffers: list[Any] = [roots[number][start:stop] for number, start, stop in self.regions]
        pickled = buffers.pop() if self.pickled is None else self.pickled
        return pickle.loads(pickled, buffers=buffers)


def _rebuild(buffer: Any, dtype: str, shape: tuple[int, ...], strides: Any) -> Tensor:
    return torch.frombuffer(buffer, dtype=getattr(torch, dtype)).as_strided_(shape, strides)


def _has_no_gaps(tensor: Tensor) -> bool:
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()


class _Pickler(pickle.Pickler):
    """A pickler that gives dense tensors as buffers, without the rest of their storage."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is Tensor and is_dense(value) and not vars(value):
            return self._reduce_dense(value)
        reduce = PROCESS_REDUCERS.get(kind)
        if isinstance(value, Tensor) and value.is_cpu:
            if reduce is not None and kind.__module__.partition(".")[0] != "torch":
                return reduce(value)
            if is_ordinary(value) and is_dense(value) and kind not in copyreg.dispatch_table:
                return reduced_around(value, value.as_subclass(Tensor)) or NotImplemented
            return NotImplemented
        if kind is np.ndarray and not value.flags.writeable:  # it would arrive read-only
            return value.copy(order="K").__reduce_ex__(5)
        return NotImplemented if reduce is None or kind is torch.TypedStorage else reduce(value)

    def _reduce_dense(self, tensor: Tensor) -> Any:
        if not tensor.numel():
            return functools.partial(torch.empty, dtype=tensor.dtype), (tensor.shape,)
        if (
            not (tensor.is_contiguous() or _has_no_gaps(tensor))
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            tensor = tensor.clone()  # dense, with its dimensions in the same order
        if tensor.dtype in IN_NUMPY and tensor.is_contiguous():
            array = tensor.numpy()
        else:
            array = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        buffer, dtype = pickle.PickleBuffer(array.data), str(tensor.dtype).removeprefix("torch.")
        return _rebuild, (buffer, dtype, tuple(tensor.shape), tensor.stride())


def dumps(value: Any, keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=keep_inside).dump(value)
    return file.getvalue()


def dump_task(task: Task | StreamTask) -> bytes:
    """Pickle a task as built-in types, since looking up any other takes microseconds."""
    if isinstance(task, StreamTask):
        return dumps((False, *task))
    start, stop, positions, keys, *rest = task
    span = (positions.start, positions.stop) if isinstance(positions, range) else positions
    return dumps((True, start, stop, span, listed(keys), *rest))


def load_task(pickled: bytes) -> Task | StreamTask:
    indexed, *fields = pickle.loads(pickled)
    if not indexed:
        return StreamTask(*fields)
    start, stop, span, *rest = fields
    return Task(start, stop, range(*span) if isinstance(span, tuple) else span, *rest)


class Packer:
    """A worker's serializer of batches. Without a pool, everything goes through the socket."""

    def __init__(self, pool: SegmentPool | None) -> None:
        self._pool = pool
        self._stacked: list[Segment] = []
        self.memory = SharedBatchMemory(self.allocate)

    def patch_collation(self) -> None:
        """Have `default_collate` stack into shared memory, whoever calls it in this process."""
        functions = collate_functions() or {}
        if is_builtin_collation(current := functions.get(Tensor)):
            # A worker's own worker inherits the replacement.
            self._torch_stack: Any = getattr(
                getattr(current, "__self__", None), "_torch_stack", current
            )
            functions[Tensor] = self._stack

    def _stack(self, batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.is_nested or first.layout != torch.strided or not first.is_cpu:
            return self._torch_stack(batch, collate_fn_map=collate_fn_map)
        # As in torch's workers, the output is given, and so has the type of the first sample.
        shape = (len(batch), *first.shape)
        size = math.prod(shape) * first.element_size()
        if size >= _SMALL:
            out = tensor_on(self.allocate(size), first.dtype, shape)
        else:
            out = torch.empty(shape, dtype=first.dtype, device="cpu")
        return torch.stack(batch, out=out)  # type: ignore[arg-type]

    def allocate(self, size: int) -> Array:
        """Return bytes for a part of the current batch, which will be sent with no copy."""
        if self._pool is None or len(self._stacked) >= MAX_FILES - 1:
            return np.empty(size, np.uint8)
        segment, root = self._pool.take(size)
        self._stacked.append(segment)
        return root[:size]

    def begin(self) -> None:
        self._stacked = []
        self.memory.begin()

    def pack(self, value: Any) -> tuple[PackedBatch, list[Segment]]:
        """Return the packed `value`, and the segments that it uses."""
        if self._pool is None:
            return PackedBatch(dumps(value), []), []
        buffers: list[Array] = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= _SMALL:
                buffers.append(np.frombuffer(raw, np.uint8))
            return len(raw) < _SMALL

        pickled = dumps(value, keep_inside)
        self.memory.sent(buffer.ctypes.data for buffer in buffers)
        if is_large := len(pickled) >= _SMALL:
            buffers.append(np.frombuffer(pickled, np.uint8))
        if not buffers:
            return PackedBatch(pickled, []), []
        regions, segments = self._place(buffers, self._pool)
        return PackedBatch(None if is_large else pickled, regions), segments

    def _place(
        self, buffers: list[Array], pool: SegmentPool
    ) -> tuple[list[tuple[int, int, int]], list[Segment]]:
        """Find each buffer in the segment that it was stacked into, or copy it to a common one."""
        places: list[tuple[Segment | None, int]] = []
        copied = 0
        for buffer in buffers:
            address = buffer.ctypes.data
            segment = next((s for s in self._stacked if 0 <= address - s.address < s.size), None)
            if segment is None:
                places.append((None, copied))
                copied += -(-len(buffer) // _ALIGNMENT) * _ALIGNMENT
            else:
                places.append((segment, address - segment.address))

        common, root = pool.take(copied) if copied else (None, None)
        regions, used = [], {}
        for buffer, (segment, start) in zip(buffers, places, strict=True):
            if segment is None:
                assert common is not None and root is not None
                segment, root[start : start + len(buffer)] = common, buffer
            used[segment.number] = segment
            regions.append((segment.number, start, start + len(buffer)))
        return regions, list(used.values())
