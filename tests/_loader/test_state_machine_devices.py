"""The state machine, over images that travel to a device as bytes."""

import pytest
import torch
from devices import CUDA, StandIn, send_bytes_to_the_cpu
from hypothesis import strategies as st
from hypothesis.stateful import rule
from machines import as_test
from test_state_machine import LoaderMachine, image
from torchvision import transforms

from liveloader._fetch.in_bytes import SENT_AS_BYTES


def no_init(worker):
    """Having a `worker_init_fn` puts a fused pipeline into processes."""


class ByteMachine(LoaderMachine):
    kinds = (("fused", 0), ("fused", 1), ("fused", 2), ("partly fused", 0))
    gpu, worker_init_fn = "cpu", None

    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        if self.gpu == "cpu":
            send_bytes_to_the_cpu(self.patch, StandIn().install(self.patch))
        self.device = self.gpu

    def flip(self, odds):
        # In half precision, the fused path has torchvision's very bits.
        to_half = transforms.ConvertImageDtype(torch.float16)
        steps = [LoaderMachine.flip(odds), to_half, transforms.Normalize(0.4, 0.2 + odds)]
        return transforms.Compose(steps)

    def output(self, number):
        return image(number).half() + 0.25

    def make_loader(self, size):
        self.options |= {"device": self.device, "worker_init_fn": type(self).worker_init_fn}
        return super().make_loader(size)

    def check_tier(self):
        super().check_tier()
        assert (SENT_AS_BYTES in self.loader.report()) == (self.tier == "fused")
        collate = self.reference.collate
        self.reference.collate = lambda samples: [x.to(self.device) for x in collate(samples)]

    @rule(is_on=st.booleans())
    def assign_the_device(self, is_on):
        self.loader.device = self.device = self.gpu if is_on else None

    def teardown(self):
        super().teardown()
        self.patch.undo()


class ByteProcessMachine(ByteMachine):
    kinds, worker_init_fn = (("fused", 2),), no_init


class CudaMachine(ByteMachine):
    gpu = "cuda"


TestBytes = as_test(ByteMachine, 0.2)
TestBytesInProcesses = pytest.mark.slow(as_test(ByteProcessMachine, 0.05))
TestBytesOnCuda = as_test(CudaMachine, 0.5)
TestBytesOnCuda.pytestmark = [each.mark for each in CUDA.marks]
