"""`device=`. The meta device is on every machine, and the side stream needs a GPU."""

from collections import UserDict, namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from helpers import Numbers, Stream, TorchLoader, assert_same, numbers
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

from liveloader import DataLoader, Negatives, clone

Pair = namedtuple("Pair", "rows names")
Box = make_dataclass("Box", ["rows"], frozen=True)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset", [numbers(6), Numbers(6), Stream(6)], ids=["fused", "own", "stream"]
)
def test_batches_arrive_on_the_device_and_info_stays(dataset, workers, device):
    loader = DataLoader(dataset, 2, num_workers=workers, device=device, with_info=True)
    found = {(x.device.type, x.dtype, info.indices.device.type) for (x,), info in loader}
    assert found == {(device, torch.int64, "cpu")}


@pytest.mark.parametrize("device", DEVICES)
def test_containers_are_kept_and_the_dataset_is_left_alone(device):
    rows = torch.ones(2)
    sample = UserDict(
        pair=Pair(rows, ["a"]), packed=pack_sequence([rows]), count=3, boxed=Box(rows)
    )
    (batch,) = DataLoader([sample], None, collate_fn=lambda each: each, device=device)
    assert (type(batch), batch["count"], batch["pair"].names) == (UserDict, 3, ["a"])
    assert batch["pair"].rows.device.type == batch["packed"].data.device.type == device
    assert batch["boxed"].rows.device.type == device
    assert batch["packed"].batch_sizes.is_cpu and sample["pair"].rows is rows


def test_negatives_move_too_and_a_clone_may_stay():
    loader = DataLoader(numbers(6), 6, negatives=Negatives(2), device="meta")
    (((x,), (others,)),) = loader
    assert x.is_meta and others.is_meta
    assert next(iter(clone(loader, device="cpu")))[0][0].tolist() == list(range(6))


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="device should be such as"):
        DataLoader(numbers(2), device="gpu")
    with pytest.raises(ValueError, match="not available here"):
        DataLoader(numbers(2), device="xpu" if torch.cuda.is_available() else "cuda")


@needs_gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
@pytest.mark.parametrize("fuse", [True, False])
def test_no_memory_is_reused_while_the_gpu_lags(fuse, options):
    dataset = TensorDataset(torch.rand(512, 1 << 16))
    busy, sums = torch.rand(4096, 4096, device="cuda"), []
    for (x,) in DataLoader(dataset, 8, num_workers=2, fuse=fuse, **options):
        for _ in range(4):
            busy @ busy
        sums.append(x.to("cuda", non_blocking=True).amax(1))
    assert_same([each.cpu() for each in sums], [x.amax(1) for (x,) in TorchLoader(dataset, 8)])
