"""Moving batches towards a device: pinning them, or copying each on a side stream once fetched."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.frames import warn_caller
from .._compat.torch_data import pin_function
from .._compat.torch_tensors import converted, is_ordinary
from .._transforms.dense.byte_images import ByteImages, ImageFinisher
from .._types import FetchResult
from .._util.values import tree_map

_TAKE_BYTES = {"cuda", "meta"}
"""The types of device that convert images themselves.

The CPU's kernel is quicker than torch's operations. XLA would compile anew for each number of
erased pixels. Other backends may lack one of the operations, or wait in it.
"""


def takes_bytes(device: torch.device | None) -> bool:
    """Return whether images go to this device as `ByteImages` where they can."""
    return device is not None and device.type in _TAKE_BYTES


def choose_prefetcher(device: torch.device | None, pins_objects: bool) -> DevicePrefetcher | None:
    """Return what takes batches to the device, or None if they are delivered as they are made."""
    if device is None or (device.type == "cpu" and not takes_bytes(device)):
        return None
    return DevicePrefetcher(device, pins_objects)


def choose_pinning(
    wanted: bool, deprecated_device: str, has_workers: bool
) -> Callable[[FetchResult], FetchResult] | None:
    """Return a function that pins a batch on any thread, or None where torch would not pin."""
    if not wanted:
        return None
    if deprecated_device:
        warn_caller(f"pin_memory_device is deprecated, so {deprecated_device!r} is ignored.")
    if not torch.accelerator.is_available():
        warn_caller(
            "'pin_memory' argument is set as true but no accelerator is found: nothing is pinned."
        )
        return None
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps":
        warn_caller(
            "'pin_memory' argument is set as true but not supported on MPS: nothing is pinned."
        )
        return None
    if (pin_memory := pin_function()) is None:
        return None
    # Without workers the caller's thread pins, and its current device must stay as it is.
    index = torch.accelerator.current_device_index() if has_workers else None

    def pin(result: FetchResult) -> FetchResult:
        # A new thread starts on device 0, and pinning there would cost every rank a context on it.
        if index is not None and torch.accelerator.current_device_index() != index:
            torch.accelerator.set_device_index(index)
        return result._replace(batch=pin_memory(result.batch, accelerator.type))

    return pin


class DevicePrefetcher:
    """The copier of batches to a device: `send` on any thread, then `receive` on the consumer's."""

    def __init__(self, device: torch.device, pins_objects: bool) -> None:
        self._backend, self._finish = _backend_with_streams(device), ImageFinisher()
        self._pin = pin_function() if pins_objects else None  # for what cannot be copied ahead
        self._stream: Any = None
        if self._backend is not None:
            if device.index is None:  # another thread's current device is not the caller's
                device = torch.device(device.type, self._backend.current_device())
            self._stream = _side_stream(self._backend, device)
        self.device, self.sends_ahead = device, self._stream is not None

    def send(self, result: FetchResult) -> FetchResult:
        # Without this a new thread would pin on device 0, and cost every rank a context there.
        with self._backend.device(self.device), self._backend.stream(self._stream):
            batch = tree_map(self._send_leaf, result.batch, _can_move)
            return result._replace(batch=batch, copied=self._stream.record_event())

    def _send_leaf(self, leaf: Any) -> Any:
        if type(leaf) is ByteImages:
            return self._finish(leaf, self._start_copy)
        if not _is_plain_memory(leaf):
            return self._pin(leaf, self.device.type) if self._pin else leaf
        return converted(leaf, self._start_copy) if leaf.is_cpu else leaf

    def _start_copy(self, tensor: Tensor) -> Tensor:
        # Pinning keeps the strides, and cannot write to an expanded tensor.
        plain = tensor.as_subclass(Tensor) if type(tensor) is not Tensor else tensor
        plain = plain.clone() if 0 in plain.stride() else plain
        # torch's pinned allocator keeps a block until the copies from it end, unlike our buffers.
        moved = plain.pin_memory().to(self.device, non_blocking=True)
        return moved if type(tensor) is Tensor else moved.as_subclass(type(tensor))

    def receive(self, result: FetchResult) -> FetchResult:
        stream = None
        if result.copied is not None:
            stream = self._backend.current_stream(self.device)
            stream.wait_event(result.copied)

        def arrive(leaf: Any) -> Any:
            if type(leaf) is ByteImages:  # for a device without streams
                return self._finish(leaf, lambda tensor: tensor.to(self.device))
            if not _can_move(leaf):
                return leaf
            if stream is not None and _is_plain_memory(leaf) and leaf.device == self.device:
                leaf.record_stream(stream)  # or the side stream could reuse it too soon
                return leaf
            kind: Any = type(leaf)
            is_quick = stream is not None and self._pin and _takes_non_blocking(kind)
            options: dict[str, Any] = {"non_blocking": True} if is_quick else {}
            if isinstance(leaf, Tensor) and kind.to is Tensor.to:
                return converted(leaf, lambda tensor: tensor.to(self.device, **options))
            return leaf.to(self.device, **options)

        return result._replace(batch=tree_map(arrive, result.batch, _can_move))


def _backend_with_streams(device: torch.device) -> Any:
    """Return the device's module, such as `torch.cuda`, or None if the device has no streams."""
    backend = getattr(torch, device.type, None)
    return backend if device.type != "cpu" and hasattr(backend, "current_stream") else None


@functools.cache
def _side_stream(backend: Any, device: torch.device) -> Any:
    """Return the process's one copy stream: torch reuses a block only on its own stream."""
    return backend.Stream(device=device)


def _can_move(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _is_plain_memory(value: Any) -> bool:
    """Return whether a value is a tensor that one copy moves, with no code of its class."""
    if not isinstance(value, Tensor) or type(value).to is not Tensor.to or not is_ordinary(value):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized)


@functools.cache
def _takes_non_blocking(kind: Any) -> bool:
    """Return whether a class's `to` takes `non_blocking`, by name or among any keywords."""
    try:
        parameters = inspect.signature(kind.to).parameters.values()
    except (TypeError, ValueError):
        return kind.to is Tensor.to
    return any(p.name == "non_blocking" or p.kind is p.VAR_KEYWORD for p in parameters)
