"""What only a GPU can get wrong: streams that lag, memory that is reused, and hidden waits.

Each test also runs on the CPU, with a stand-in for CUDA's streams.
"""

import contextlib
import gc
import weakref

import pytest
import torch
from devices import on_cpu
from helpers import Numbers, TorchLoader, assert_same, numbers
from torch.utils.data import TensorDataset
from torchvision import transforms
from vision import cifar, recipe

from liveloader import DataLoader
from liveloader._workers import devices


def no_init(worker):
    """Having a `worker_init_fn` puts a fused pipeline into processes."""


any_workers = pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "worker_init_fn": no_init}],
    ids=["inline", "threads", "processes"],
)


def images(count):
    erase = transforms.RandomErasing(0.7, value="random")
    return cifar(transforms.Compose([recipe(), erase]), count=count)


def keep_busy(gpu):
    """Give the current stream some milliseconds of work, for which the host does not wait."""
    square = torch.ones((4096, 4096) if gpu == "cuda" else (4, 4), device=gpu)
    for _ in range(4):
        square @ square


def on_the_side_stream(gpu):
    prefetcher = devices.DevicePrefetcher(torch.device(gpu), pins_objects=False)
    return prefetcher._backend.stream(prefetcher._stream)


@contextlib.contextmanager
def refusing_to_wait(gpu):
    set_mode = torch.cuda.set_sync_debug_mode if gpu == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [numbers(6), Numbers(6)], ids=["fused", "own"])
def test_pinned_batches_are_torchs(gpu, dataset, workers):
    got = list(DataLoader(dataset, 2, num_workers=workers, pin_memory=True))
    assert [x.is_pinned() for (x,) in got] == [True] * 3
    assert_same(got, list(TorchLoader(dataset, 2, pin_memory=True)))


@pytest.mark.parametrize("pins", [False, True], ids=["device", "pin_memory"])
@pytest.mark.parametrize("fuse", [True, False])
def test_no_memory_is_reused_while_the_gpu_lags(gpu, fuse, pins):
    dataset = TensorDataset(torch.rand(256, 1 << (16 if gpu == "cuda" else 12)))
    options, copies = {"pin_memory": True} if pins else {"device": gpu}, []
    for (x,) in DataLoader(dataset, 8, num_workers=2, fuse=fuse, **options):
        keep_busy(gpu)
        copies.append([x.to(gpu, non_blocking=True).clone()])
    assert_same(on_cpu(copies, gpu), list(TorchLoader(dataset, 8)))


@any_workers
@pytest.mark.parametrize("lagging", ["training", "side stream", "training on its own stream"])
def test_images_are_right_whichever_stream_lags(gpu, workers, lagging):
    dataset, copies = images(512), []
    is_own = gpu == "cuda" and lagging.endswith("own stream")
    with torch.cuda.stream(torch.cuda.Stream()) if is_own else contextlib.nullcontext():
        for batch in DataLoader(dataset, 32, seed=0, device=gpu, **workers):
            # The batch is dropped long before the GPU reads it, or read before it is made.
            if lagging != "side stream":
                keep_busy(gpu)
            copies.append([each.clone() for each in batch])
            if lagging == "side stream":
                with on_the_side_stream(gpu):
                    keep_busy(gpu)
        got = on_cpu(copies, gpu)
    assert_same(got, list(DataLoader(dataset, 32, seed=0)))


@any_workers
def test_the_host_never_waits_for_the_gpu(gpu, workers):
    dataset = images(64)
    with refusing_to_wait(gpu):
        got = list(DataLoader(dataset, 16, seed=0, device=gpu, **workers))
    assert_same(on_cpu(got, gpu), list(DataLoader(dataset, 16, seed=0)))


def test_the_values_stay_under_autocast_and_deterministic_algorithms(gpu, request):
    dataset = images(64)
    wanted = list(DataLoader(dataset, 16, seed=0))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with torch.autocast(gpu):
        got = list(DataLoader(dataset, 16, seed=0, device=gpu))
    assert_same(on_cpu(got, gpu), wanted)


@any_workers
def test_epochs_give_their_memory_back_and_reuse_it(gpu, workers):
    def used():
        gc.collect()
        if gpu != "cuda":
            return 0, 0
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    size = 1024 if gpu == "cuda" else 4
    loader = DataLoader(images(8 * size), size, device=gpu, **workers)
    (allocated, reserved), delivered = used(), []
    for _ in range(16 if gpu == "cuda" else 2):
        for x, _ in loader:
            delivered.append(weakref.ref(x))
            assert x.isfinite().all()  # which waits, so that the GPU never lags
    batch_bytes = x.nbytes
    loader.close()
    del x, _, loader
    now = used()
    assert [each for each in delivered if each() is not None] == []
    # Without reuse from epoch to epoch, there would be memory for at least 16 × 3 batches.
    assert now[0] <= allocated and now[1] - reserved <= 32 * batch_bytes


@any_workers
def test_live_changes_show_in_the_next_batch(gpu, workers):
    dataset, image = images(96), cifar()[0][0]
    outputs = torch.randn(2, 3, 32, 32)
    changes = [
        lambda loader: setattr(loader, "batch_size", 5),
        lambda loader: loader.relabel(range(96), [3] * 96),
        lambda loader: loader.replace([19, 20], outputs, field=0, before_transform=False),
        lambda loader: loader.put_back(),
        lambda loader: loader.replace([24], [image], field=0, before_transform=True),
        lambda loader: loader.exclude(range(28, 40)),
        lambda loader: loader.refresh(),
        lambda loader: setattr(loader, "pad_last", True),
    ]

    def epoch(device):
        loader, batches = DataLoader(dataset, 8, seed=0, device=device, **workers), []
        for number, batch in enumerate(loader):
            keep_busy(gpu)
            batches.append(batch)
            if number < len(changes):
                changes[number](loader)
        return batches

    got = on_cpu(epoch(gpu), gpu)
    assert_same(got, epoch(None))
    assert_same(got[3][0][1:3], outputs)
