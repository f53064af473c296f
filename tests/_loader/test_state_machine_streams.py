"""Any sequence of operations delivers each sample of an iterable dataset once."""

import random

import pytest
import torch
from helpers import rows as all_rows
from helpers import seed_all
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule
from machines import Row, TwinMachine, as_test, seeds, sizes
from torch.utils.data import IterableDataset, get_worker_info

from liveloader import DataLoader


class Replayed(IterableDataset):
    """Yields (number, worker, a random number). The workers' shares are uneven."""

    def __init__(self, count):
        self.count = count

    def share(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return [(n, worker) for n in range(self.count) if min(n % 3, workers - 1) == worker]

    def __iter__(self):
        for number, worker in self.share():
            yield number, worker, torch.rand(())


class Shuffled(Replayed):
    def share(self):
        share = super().share()
        random.shuffle(share)
        return [share[place] for place in torch.randperm(len(share))]


class Lazy(Replayed):
    """Draws its order as it goes, as a shuffle buffer does."""

    def __iter__(self):
        left = self.share()
        while left:
            yield *left.pop(random.randrange(len(left))), torch.rand(())


class Stateful(Replayed):
    start = done = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self.rest()

    def rest(self):
        for number, worker in self.share()[self.done :]:
            self.done += 1
            yield number, worker, torch.rand(())

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Sticky(Stateful):
    """Begins every pass where the loaded state was, as Hugging Face's datasets do."""

    def __iter__(self):
        self.done = self.start
        return self.rest()


class StreamMachine(TwinMachine):
    workers = ({},)
    has_length = False

    @initialize(
        data=st.data(),
        kind=st.sampled_from([Replayed, Shuffled, Lazy, Stateful, Sticky]),
        count=st.integers(3, 30),
        size=sizes,
        seed=seeds,
        pad_last=st.booleans(),
    )
    def make(self, data, kind, count, size, seed, pad_last):
        self.kind, self.count, self.size, self.seed = kind, count, size, seed
        # Only a seed can repeat draws that are spread over the epoch.
        self.seed = seed = 7 if kind is Lazy else seed
        self.options = {"pad_last": pad_last, **data.draw(st.sampled_from(self.workers))}
        self.has_processes = "num_workers" in self.options
        # A stream's samples depend on the worker count, so the twin has as many.
        self.start(has_twin=seed is not None or kind not in (Shuffled, Lazy))

    def make_twin(self):
        dataset = self.kind(self.count)
        return DataLoader(dataset, self.size, seed=self.seed, with_info=True, **self.options)

    def make_ranks(self):
        return [self.make_twin()]

    def rows_of(self, item):
        columns, info = item
        assert info.epoch == self.epoch
        assert len(info.mask) == self.size or not self.options["pad_last"]
        rows = list(map(Row, *(column[info.mask].tolist() for column in columns)))
        assert info.indices[info.mask].tolist() == [len(self.rows) + n for n in range(len(rows))]
        return rows

    def check_step(self, items):
        rows = self.rows_of(items[0])
        assert 0 < len(rows) <= self.size
        if self.twin is not None:
            known, wanted = 2 if self.seed is None else 3, self.rows_of(next(self.twin_iterator))
            assert [row[:known] for row in rows] == [row[:known] for row in wanted]
        self.rows += rows
        assert len({row.index for row in self.rows}) == len(self.rows), "a sample came twice"

    def check_epoch(self):
        assert sorted(row.index for row in self.rows) == list(range(self.count))

    @rule(size=sizes)
    def resize(self, size):
        self.size = size
        self.change(lambda loader: setattr(loader, "batch_size", size))

    def vary(self, data):
        if is_resized := data.draw(st.booleans()):
            self.resize(data.draw(sizes))
        return is_resized


class ProcessMachine(StreamMachine):
    workers = (
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1},
        {"num_workers": 2},
    )


TestInline = as_test(StreamMachine, 0.6)
TestProcesses = pytest.mark.slow(as_test(ProcessMachine, 0.08))


@pytest.mark.parametrize("seed", [7, None])
def test_a_pass_that_is_begun_again_after_a_loaded_state_draws_what_it_would_have(seed):
    whole, resumed = (DataLoader(Sticky(6), 2, seed=seed) for _ in range(2))
    next(iter(resumed))
    resumed.load_state_dict(resumed.state_dict())
    epochs = []
    for loader in whole, resumed:
        list(loader)
        seed_all()
        epochs.append(all_rows(loader))
    assert epochs[0] == epochs[1]
