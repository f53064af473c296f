"""`len(loader)` is the number of batches that come, or the epoch ends with a warning."""

import itertools

import pytest
import torch
from helpers import Numbers, flat, numbers
from torch.utils import data

from liveloader import DataLoader

pytestmark = pytest.mark.filterwarnings("error:Epoch .* ended after")
SAMPLERS = {
    "weighted": lambda **g: data.WeightedRandomSampler(range(40), 60, **g),
    "weighted without replacement": lambda **g: data.WeightedRandomSampler(
        range(1, 41), 30, False, **g
    ),
    "subset": lambda **g: data.SubsetRandomSampler(range(5, 35), **g),
    "replacement": lambda **g: data.RandomSampler(range(40), True, 70, **g),
    "num_samples": lambda **g: data.RandomSampler(range(40), False, 50, **g),
    "distributed": lambda **_: data.DistributedSampler(range(40), 2, 1),
    "list": lambda **_: [1, 2, 2, 39, 0, 7, 8, 8],
}


def make(name, seeding, workers=0):
    generator = {"generator": torch.Generator().manual_seed(1)} if seeding == "generator" else {}
    options = {"seed": 0 if seeding == "seed" else None, "num_workers": workers, **generator}
    loader = DataLoader(numbers(40), 2, sampler=SAMPLERS[name](**generator), **options)
    loader.exclude(range(0, 40, 2))
    return loader


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seeding", ["global", "generator", "seed"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_exclusions_under_torchs_samplers(name, seeding, workers):
    loader = make(name, seeding, workers)
    for epoch in range(4):
        if epoch == 2 and "weighted" in name:
            loader.reweight(range(10), 50)
        promised = len(loader)
        torch.rand(5)  # as when a model is made
        assert len(loader) == promised == sum(1 for _ in loader)
    iterator = iter(loader)
    next(iterator)
    loader.exclude(range(20, 30))
    promised, state = len(loader), loader.state_dict()
    assert promised == 1 + sum(1 for _ in iterator)
    if not state["finished"]:
        loader.load_state_dict(state)
        assert len(loader) == promised == 1 + sum(1 for _ in loader)


@pytest.mark.parametrize("seeding", ["global", "generator"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_asking_for_the_length_changes_no_order(name, seeding):
    def epochs(asks):
        torch.manual_seed(3)
        loader = make(name, seeding)
        return [flat(loader) for _ in range(3) if not asks or len(loader)], torch.rand(()).item()

    assert epochs(True) == epochs(False)


def test_seeding_anew_after_asking_decides_the_order():
    loader, orders = make("weighted", "global"), []
    for earlier in range(2):
        torch.manual_seed(earlier)
        len(loader)
        torch.manual_seed(9)
        orders.append(flat(loader))
    assert orders[0] == orders[1]


class Own:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(range(self.count))


class Split(data.IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        return itertools.islice(zip(range(12)), data.get_worker_info().id, None, 2)


def excluding():
    loader = DataLoader(numbers(12), 4, sampler=Own(12))
    loader.exclude(range(4))
    return loader


@pytest.mark.parametrize(
    "make_loader",
    [
        excluding,
        lambda: DataLoader(numbers(12), 4, sampler=Own(8)),
        lambda: DataLoader(Split(), 4, num_workers=2, drop_last=True),
        lambda: DataLoader(Numbers(12, range(4)), 4, on_error="skip"),
    ],
)
def test_an_epoch_that_ends_short_warns_once(make_loader):
    loader = make_loader()
    with pytest.warns(UserWarning, match=r"after 2 batches, but len\(loader\) was 3") as caught:
        assert [(len(loader), sum(1 for _ in loader)) for _ in range(2)] == [(3, 2)] * 2
    # From Python 3.12, a fork warns too if any thread is running.
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]


def test_a_change_that_shortens_an_epoch_is_no_surprise():
    loader = DataLoader(numbers(12), 2, sampler=Own(12))
    assert len(loader) == 6
    for _ in loader:
        loader.batch_size = 5
    assert len(loader) == 3
