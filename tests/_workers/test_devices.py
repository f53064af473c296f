"""`device=`. The meta device is on every machine. The side stream needs a GPU, or a stand-in."""

import sys
import threading
from collections import UserDict, namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from devices import CUDA
from helpers import TESTS, Numbers, Stream, TorchLoader, numbers
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from liveloader import DataLoader, Negatives, clone

Pair = namedtuple("Pair", "rows names")
Box = make_dataclass("Box", ["rows"], frozen=True)
DEVICES = ["meta", CUDA]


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


def same(value):
    return value


class Encoding(UserDict):
    """A mapping that moves itself, as Transformers' `BatchEncoding` does."""

    def to(self, device, *, non_blocking=False):
        return self["ids"].to(device), self["ids"], non_blocking


class Blocking(UserDict):
    def to(self, device):
        return self["ids"].to(device), self["ids"], False


class OnlyPins:
    def pin_memory(self):
        return "pinned"


def boxes():
    return tv_tensors.BoundingBoxes(torch.ones(2, 4), format="XYWH", canvas_size=(9, 9))


def test_all_epochs_and_loaders_share_one_side_stream(stand_in):
    for dataset in (numbers(4), Numbers(4)):
        loader = DataLoader(dataset, 2, num_workers=1, device="meta")
        for _ in range(2):
            assert [x.is_meta for (x,) in loader] == [True, True]
            loader.refresh()
    assert (len(stand_in.streams), len(stand_in.pins), len(stand_in.recorded)) == (1, 8, 8)


@pytest.mark.parametrize("workers", [0, 1])
def test_subclasses_and_expanded_tensors_are_copied_ahead(stand_in, workers):
    sample = boxes(), tv_tensors.Mask(torch.ones(2, 2)), torch.ones(1).expand(5)
    (batch,) = DataLoader([sample], None, num_workers=workers, collate_fn=same, device="meta")
    assert [(type(x), x.shape, x.is_meta) for x in batch] == [
        (type(x), x.shape, True) for x in sample
    ]
    assert batch[0].canvas_size == (9, 9) and len(stand_in.pins) == len(stand_in.recorded) == 3


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("kind", [Encoding, Blocking])
def test_objects_are_pinned_if_that_is_asked_for(stand_in, kind, pin_memory):
    sample = kind(ids=torch.ones(2)), OnlyPins()
    loader = DataLoader([sample], None, collate_fn=same, device="meta", pin_memory=pin_memory)
    (((moved, source, non_blocking), other),) = loader
    assert moved.is_meta and hasattr(source, "was_pinned") == (other == "pinned") == pin_memory
    assert non_blocking == (pin_memory and kind is Encoding)


@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_leaves_the_callers_device_as_torch_does(stand_in, workers):
    # torch 2.6's loader asks torch.cuda.is_available(), and so does not see the stand-in.
    kinds, seen = [TorchLoader] * (torch.__version__ >= "2.7") + [DataLoader], []
    for kind in kinds:
        stand_in.pins.clear()
        stand_in.set_device(2)
        iterator = iter(kind(numbers(2), 2, num_workers=workers, pin_memory=True))
        stand_in.set_device(1)
        next(iterator)
        seen.append((stand_in.current_device(), [pin.device for pin in stand_in.pins]))
        torch.set_num_threads(torch.get_num_threads())  # torch's pin thread has set later ones'
    assert seen == [(1, [2 if workers else 1])] * len(kinds)


@pytest.mark.skipif(sys.platform != "linux", reason="OpenMP is found through torch's libraries")
@pytest.mark.parametrize("options", [{"device": "meta"}, {"pin_memory": True}])
@pytest.mark.parametrize("dataset", [numbers(4), Numbers(4)], ids=["threads", "processes"])
def test_only_the_threads_that_copy_are_held_to_one_core(stand_in, dataset, options, request):
    before, counts = torch.get_num_threads(), []
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    list(DataLoader(dataset, 2, num_workers=2, **options))
    later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert [pin.cores for pin in stand_in.pins] == [1, 1]
    assert [torch.get_num_threads(), *counts] == [3, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_subclasses_objects_and_expanded_tensors_reach_the_gpu(gpu, workers):
    sample = boxes(), torch.ones(1).expand(5), Encoding(ids=torch.arange(3))
    options = {"num_workers": workers, "collate_fn": same, "pin_memory": True}
    ((box, ones, (ids, source, _)),) = DataLoader([sample], None, device=gpu, **options)
    assert box.device.type == ones.device.type == ids.device.type == gpu and source.is_pinned()
    assert (box.canvas_size, ones.tolist(), ids.tolist()) == ((9, 9), [1] * 5, [0, 1, 2])


def test_the_first_example_of_the_readme_runs_on_the_gpu(gpu):
    example = (TESTS.parent / "README.md").read_text().split("```python\n")[1].split("```")[0]
    names = {}
    exec(example.replace("with_info=True", f"with_info=True, device={gpu!r}"), names)
    assert names["loader"].device.type == names["y"].device.type == gpu
