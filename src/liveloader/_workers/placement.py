"""Making a batch's large tensors in shared memory, where they need no copy to be sent."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .._compat.torch_core import is_innermost
from .._compat.torchvision import TV_IMAGE_MODULE
from .._types import Array
from .._util.arrays import tensor_on

_LARGE = 128 << 10
_ALIGNMENT = 64
_BYTES_PER_CALL = 64 << 10
"""The bytes that can be copied in the time that looking at one of torch's calls takes."""
_GIVEN = object()
_FILLS: dict[Any, Any] = {
    **dict.fromkeys((torch.empty, Tensor.new_empty)),
    **dict.fromkeys((torch.zeros, Tensor.new_zeros), 0),
    **dict.fromkeys((torch.ones, Tensor.new_ones), 1),
    **dict.fromkeys((torch.full, Tensor.new_full), _GIVEN),
}
Layout: TypeAlias = tuple[tuple[int, ...], torch.dtype]


class _Made(NamedTuple):
    """A large tensor of the current batch."""

    site: Hashable
    address: int
    size: int
    storage: weakref.ref[Any]

    @property
    def is_alive(self) -> bool:
        return self.storage() is not None


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class SharedBatchMemory:
    """A worker's `BatchMemory`, which learns from each batch what to share in the next.

    A site gets shared memory once a tensor that it made was sent, and none was kept by the worker.
    """

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self.allocate = allocate
        self._shared: set[Hashable] = set()
        self._kept: set[Hashable] = set()
        self._made: list[_Made] = []
        self._sent: list[_Made] = []
        self._room: Array | None = None
        self._expected = self.sent_bytes = 0
        """The bytes of the last batch that came from `empty`."""

    def empty(self, site: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= _LARGE and site in self._shared:
            tensor = tensor_on(self._take(size), dtype, shape)
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if size >= _LARGE:
            storage = weakref.ref(tensor.untyped_storage())
            self._made.append(_Made(site, tensor.data_ptr(), size, storage))
        return tensor

    def _take(self, size: int) -> Array:
        """Return bytes from one allocation for as many tensors as the last batch had."""
        if self._room is None or len(self._room) < size:
            self._room = self.allocate(max(size, self._expected))
        taken, padded = self._room[:size], _padded(size)
        self._room, self._expected = self._room[padded:], self._expected - padded
        return taken

    def collating(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return _SharingCollate(collate_fn, self)

    def sent(self, addresses: Iterable[int]) -> None:
        """Learn where the buffers of the batch that is being sent begin."""
        starts = set(addresses if self._made else ())
        self._sent = [each for each in self._made if each.address in starts and each.is_alive]

    def begin(self) -> None:
        """Begin a batch, when the worker itself no longer holds the last one."""
        if self._made or self._shared:
            sent, self._made, self._sent, self._room = self._sent, [], [], None
            self._kept.update(each.site for each in sent if each.is_alive)
            self._shared = {each.site for each in sent} - self._kept
            sizes = (_padded(each.size) for each in sent if each.site in self._shared)
            self._expected = self.sent_bytes = sum(sizes)


class _SharingCollate(TorchFunctionMode):
    """A `collate_fn` whose stacks and new tensors come from a worker's memory, while that pays.

    It stops looking at torch's calls for the rest of a batch once `collate_fn` calls a module.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], memory: SharedBatchMemory) -> None:
        self.__wrapped__, self._memory = collate_fn, memory
        self._calls = self._sites = 0
        self._pays = True

    def __call__(self, samples: Any) -> Any:
        if self._calls:
            self._pays = self._calls * _BYTES_PER_CALL <= self._memory.sent_bytes
        self._calls = self._sites = 0
        if not self._pays:
            return self.__wrapped__(samples)
        with contextlib.ExitStack() as watching:

            def before_module(module: Any, inputs: Any) -> None:
                # Under any mode, torch's attention layers take another path, and round differently.
                if is_innermost(self):
                    watching.close()

            watching.enter_context(self)
            watching.callback(register_module_forward_pre_hook(before_module).remove)
            self._calls = 1
            return self.__wrapped__(samples)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self._calls += 1
        kwargs = kwargs or {}
        if function is torch.stack or function is torch.cat:
            if layout := _joined(function, *args, **kwargs):
                return function(*args, **kwargs, out=self._empty(*layout))
        elif function in _FILLS and (layout := _filled(function, args, kwargs)):
            fill, made = _FILLS[function], self._empty(*layout)
            return made if fill is None else made.fill_(args[-1] if fill is _GIVEN else fill)
        return function(*args, **kwargs)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._sites += 1
        return self._memory.empty((id(self), self._sites), shape, dtype)


def _is_plain(tensor: Any) -> bool:
    is_known = type(tensor) is Tensor or type(tensor).__module__ == TV_IMAGE_MODULE
    if not (is_known and tensor.is_cpu and tensor.layout == torch.strided):
        return False
    return not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


def _filled(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout | None:
    """Return the shape and type of the large tensor that a call such as `torch.zeros` makes."""
    start = bool(args) and isinstance(args[0], Tensor)
    stop = len(args) - (_FILLS[function] is _GIVEN)
    sizes = args[start:stop]
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
    if not (kwargs.keys() <= {"dtype", "device"} and all(type(n) is int and n > 0 for n in shape)):
        return None
    if 16 * math.prod(shape) < _LARGE:
        return None
    like = function(*args[:start], (0,), *args[stop:], **kwargs)
    is_large = math.prod(shape) * like.itemsize >= _LARGE
    return (
        (tuple(shape), like.dtype)
        if is_large and type(like) is Tensor and _is_plain(like)
        else None
    )


def _joined(function: Any, tensors: Any = None, dim: Any = 0, /, **others: Any) -> Layout | None:
    """Return the shape and type of a large, contiguous stack or concatenation along the batch."""
    if type(tensors) not in (list, tuple) or not tensors or {"dim": dim, **others} != {"dim": 0}:
        return None
    first = tensors[0]
    if not (_is_plain(first) and first.ndim and first.nbytes * len(tensors) >= _LARGE):
        return None
    kept = slice(function is torch.cat, None)
    for tensor in tensors:
        is_like = _is_plain(tensor) and tensor.ndim == first.ndim and tensor.dtype == first.dtype
        if not (is_like and tensor.shape[kept] == first.shape[kept]):
            return None
        if tensor.ndim > 3 and (tensor.stride(1) == 1 or not tensor.is_contiguous()):
            return None  # the result may be channels last
    rows = sum(map(len, tensors)) if function is torch.cat else len(tensors)
    return (rows, *first.shape[kept]), first.dtype
