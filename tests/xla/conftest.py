"""These tests need the environment of requirements-xla.txt, and run on XLA's CPU device."""

import os
import threading

import pytest

# Set before torch_xla is imported, so that it looks for no TPU and asks no metadata server.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")


@pytest.fixture
def on_device():
    """Wraps a loader in `MpDeviceLoader`, whose threads would outlive the test."""
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    made = []

    def wrap(loader, **options):
        made.append(MpDeviceLoader(loader, torch_xla.device(), **options))
        return made[-1]

    yield wrap
    for wrapper in made:
        if wrapper._parallel_loader is not None:
            # It joins XLA's threads, which a failed test may have left stuck.
            closing = threading.Thread(target=wrapper._parallel_loader.close, daemon=True)
            closing.start()
            closing.join(10)
            assert not closing.is_alive(), "XLA's thread is stuck in the loader"
