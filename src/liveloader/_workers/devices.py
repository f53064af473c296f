"""Delivering batches on a device. The copy runs on a side stream, as soon as a batch is made."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .._types import Made


class Courier:
    """`send` may run on any thread, and `receive` runs on the one that will use the batch."""

    def __init__(self, device: torch.device) -> None:
        self._backend = getattr(torch, device.type, None)
        self._stream: Any = None
        if hasattr(self._backend, "current_stream"):
            assert self._backend is not None
            if device.index is None:  # another thread's current device is not the caller's
                device = torch.device(device.type, self._backend.current_device())
            self._stream = self._backend.Stream(device=device)
        self.device = device

    @property
    def sends_ahead(self) -> bool:
        return self._stream is not None

    def send(self, made: Made) -> Made:
        assert self._backend is not None
        # Without this a new thread would pin on device 0, and cost every rank a context there.
        with self._backend.device(self.device), self._backend.stream(self._stream):
            batch = _mapped(made.batch, self._start_copy)
            return made._replace(batch=batch, copied=self._stream.record_event())

    def _start_copy(self, leaf: Any) -> Any:
        if type(leaf) is not Tensor or not leaf.is_cpu or leaf.layout != torch.strided:
            return leaf
        # torch's pinned allocator keeps a block until the copies from it end, and ours would not.
        return leaf.pin_memory().to(self.device, non_blocking=True)

    def receive(self, made: Made) -> Made:
        stream = None
        if made.copied is not None and self._backend is not None:
            stream = self._backend.current_stream(self.device)
            stream.wait_event(made.copied)

        def arrive(leaf: Any) -> Any:
            if stream is not None and type(leaf) is Tensor and leaf.device == self.device:
                if leaf.layout == torch.strided:
                    leaf.record_stream(stream)  # or the side stream could reuse it too soon
                return leaf
            return leaf.to(self.device)

        return made._replace(batch=_mapped(made.batch, arrive))


def courier_to(device: torch.device | None) -> Courier | None:
    return None if device is None or device.type == "cpu" else Courier(device)


def _mapped(value: Any, move: Callable[[Any], Any]) -> Any:
    """`value` with `move` applied to whatever has a `to` method. It is left as it was."""
    if callable(getattr(type(value), "to", None)):
        return move(value)
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            moved[key] = _mapped(item, move)
        return moved
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):  # it may be frozen
            object.__setattr__(twin, field.name, _mapped(getattr(value, field.name), move))
        return twin
    if isinstance(value, list | tuple):
        items = [_mapped(item, move) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
