"""Resuming the iterable datasets of Hugging Face's `datasets`."""

import itertools

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

from liveloader import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*read again")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def stream(count=16):
    return datasets.Dataset.from_dict({"id": range(count)}).to_iterable_dataset(4)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


STREAMS = {
    "plain": stream,
    "shuffled": lambda: stream().shuffle(seed=0, buffer_size=6).map(dict).filter(bool),
    "mapped": lambda: stream().map(dict, batched=True, batch_size=3),
    "interleaved": lambda: datasets.interleave_datasets([stream(8), stream(8)]),
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
@pytest.mark.parametrize("told", [None, "loader", "dataset"])
def test_a_resumed_epoch_has_the_rest_and_later_ones_everything(make, workers, told):
    first, second = (DataLoader(make(), 2, **workers) for _ in range(2))
    if told:
        (first if told == "loader" else first.dataset).set_epoch(1)
    iterator = iter(first)
    list(itertools.islice(iterator, 5))
    second.load_state_dict(first.state_dict())
    wanted = [ids(iterator), ids(first), ids(first)]
    assert [ids(second) for _ in range(3)] == wanted
    assert len(wanted[0]) + 10 == len(wanted[1]) > 10


def test_a_state_from_two_ranks():
    def make(rank, world_size):
        return DataLoader(split_dataset_by_node(stream(), rank, world_size), 2)

    loader, other = make(0, 2), make(1, 2)
    next(iter(loader))
    with pytest.raises(ValueError, match="on 2 ranks"):
        make(0, 4).load_state_dict(loader.state_dict())
    other.load_state_dict(loader.state_dict())
    assert ids(other) == ids(make(1, 2))[2:]
