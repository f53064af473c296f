"""A sampler that supplies its own order needs no change anywhere else."""

import numpy as np
from helpers import flat, items, numbers

from liveloader import DataLoader
from liveloader._plan.batchers import RandomAccessBatcher
from liveloader._plan.orders.permutations import ComputedOrder
from liveloader._plan.samplers import PlannedSampler


class ReversedOrder(ComputedOrder):
    kind = "reversed"

    def at(self, positions):
        return self.length() - 1 - positions

    positions_of = at


class ReversedSampler(PlannedSampler):
    def __len__(self):
        return 10

    def __iter__(self):
        raise AssertionError("the loader should read the order")

    def _batcher(self, spec):
        return RandomAccessBatcher(ReversedOrder(len(self)), spec)


def test_it_gets_resizing_exclusions_ranks_and_resume():
    loader = DataLoader(numbers(10), 2, sampler=ReversedSampler(), seed=0)
    iterator = iter(loader)
    assert items([next(iterator)]) == [[9, 8]]
    loader.exclude([6, 0])
    loader.batch_size = 4
    state = loader.state_dict()
    assert (len(loader), items(iterator)) == (3, [[7, 5, 4, 3], [2, 1]])
    shards = []
    for rank in range(2):
        resumed = DataLoader(
            numbers(10), 3, sampler=ReversedSampler(), seed=0, distributed=(rank, 2)
        )
        resumed.load_state_dict(state)
        shards.append(flat(resumed))
    assert np.concatenate(shards).tolist() == [7, 5, 4, 3, 2, 1]
