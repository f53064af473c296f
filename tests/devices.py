"""The devices that tests of `device=` run on: a GPU if there is one, and the CPU in its place."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from liveloader._util.values import leaves, tree_map
from liveloader._workers import devices

NO_GPU = "this needs a CUDA device, and torch.cuda.is_available() is False"
CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)],
)


class StandIn:
    """Plays `torch.cuda` for another device, and records what is asked of it."""

    def __init__(self):
        self.streams, self.pins, self.recorded = [], [], []
        self.local = threading.local()

    def Stream(self, device):
        self.streams.append(SimpleNamespace(record_event=object))
        return self.streams[-1]

    def current_stream(self, device):
        return SimpleNamespace(wait_event=lambda event: None)

    def current_device(self):
        return getattr(self.local, "device", None)  # a meta tensor's device has no index

    def set_device(self, index):
        self.local.device = index

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        self.local.stream = stream
        try:
            yield
        finally:
            self.local.stream = None

    def pin(self, tensor):
        """As ATen's `_pin_memory`: new memory with the same strides, and then `copy_`."""
        seen = {"device": self.current_device(), "cores": torch.get_num_threads()}
        self.pins.append(SimpleNamespace(**seen, dtype=tensor.dtype, nbytes=tensor.nbytes))
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        pinned.copy_(tensor).was_pinned = True
        return pinned

    def install(self, monkeypatch):
        patch = monkeypatch.setattr
        patch(torch, "meta", self, raising=False)
        patch(torch.Tensor, "pin_memory", lambda tensor, *device: self.pin(tensor))
        patch(torch.Tensor, "is_pinned", lambda tensor: hasattr(tensor, "was_pinned"))
        patch(torch.Tensor, "record_stream", lambda *call: self.recorded.append(call[1:]))
        patch(torch.accelerator, "is_available", lambda: True)
        patch(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
        patch(torch.accelerator, "current_device_index", self.current_device)
        patch(torch.accelerator, "set_device_index", self.set_device)
        return self


def send_bytes_to_the_cpu(monkeypatch, stand_in=None):
    """Have `device="cpu"` run the code that a GPU gets, with a stand-in also for its streams."""
    monkeypatch.setattr(devices, "_TAKE_BYTES", {"cpu", *devices._TAKE_BYTES})
    if stand_in is not None:
        monkeypatch.setattr(devices, "_backend_with_streams", lambda device: stand_in)


def on_cpu(batches, device):
    """The batches on the CPU, after a check that all their tensors were on the device."""
    found = {leaf.device.type for _, leaf in leaves(batches) if torch.is_tensor(leaf)}
    assert found == {device}
    return tree_map(
        lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, batches, torch.is_tensor
    )
