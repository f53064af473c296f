"""`Batcher.peek`, by which files are fetched ahead of the plan."""

import pytest
import torch
from helpers import items, numbers

from liveloader import BlockShuffleSampler, DataLoader
from liveloader._types import Cursor

SAMPLING = {
    "sequential": lambda dataset: {},
    "shuffled": lambda dataset: {"shuffle": True},
    "blocks": lambda dataset: {"sampler": BlockShuffleSampler(dataset)},
    "by rank": lambda dataset: {"sampler": BlockShuffleSampler(dataset, by_rank=True)},
}


def batcher_of(iterator):
    return iterator.epoch.progress.plan.batcher


@pytest.mark.parametrize("distributed", [False, (1, 3)])
@pytest.mark.parametrize("kind", SAMPLING)
def test_it_gives_the_batches_to_come(kind, distributed):
    dataset, options = numbers(100), {"seed": 0, "distributed": distributed, "with_info": True}
    loader = DataLoader(dataset, 4, **SAMPLING[kind](dataset), **options)
    loader.exclude(range(0, 100, 7))
    batches, infos = zip(*loader, strict=True)
    loader.set_epoch(0)
    batcher, starts = batcher_of(iter(loader)), [0, *(info.position for info in infos), 10**6]
    peeked = [batcher.peek(start, Cursor()).tolist() for start in reversed(starts)]
    assert peeked[::-1] == [*items(batches), [], []]


@pytest.mark.parametrize("kind", ["shuffled", "blocks", "by rank"])
def test_it_draws_nothing(kind):
    dataset = numbers(100)
    iterator = iter(DataLoader(dataset, 4, **SAMPLING[kind](dataset)))
    state = torch.get_rng_state()
    assert batcher_of(iterator).peek(4, Cursor()) is None
    assert torch.equal(state, torch.get_rng_state())
    next(iterator)
    assert [batcher_of(iterator).peek(4, Cursor()).tolist()] == items([next(iterator)])


def test_a_sampler_of_the_users_is_not_looked_ahead():
    iterator = iter(DataLoader(numbers(9), 3, sampler=(index for index in range(9))))
    assert batcher_of(iterator).peek(3, Cursor()) is None
