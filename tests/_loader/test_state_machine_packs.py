"""Under any sequence of operations, an epoch's packs are that epoch's, and arrive once."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule
from machines import TwinMachine, as_test, sizes
from packs import EOS, all_tokens, packs_in, packs_of, stored, tokens_in, uneven
from torch.utils.data import ConcatDataset, RandomSampler, SequentialSampler

from liveloader import DataLoader, PackedDataset

CORPORA = uneven(24, 11), uneven(10, 11, 100)
WORKERS = {
    "inline": {"fuse": False},
    "fused": {},
    "threads": {"num_workers": 2},
    "persistent": {"fuse": False, "num_workers": 1, "persistent_workers": True},
}


class PackMachine(TwinMachine):
    """The ranks share one dataset over files. The oracle is one over lists, told its epoch."""

    @initialize(
        kind=st.sampled_from(list(WORKERS)),
        split=st.booleans(),
        size=sizes,
        world=st.integers(0, 3),
        shuffle=st.booleans(),
    )
    def make(self, kind, split, size, world, shuffle):
        self.kind, self.split, self.size, self.shuffle = kind, split, size, shuffle
        self.has_processes = kind == "persistent"
        self.world = 0 if self.has_processes else world
        self.folder = tempfile.TemporaryDirectory()
        self.files = [stored(Path(self.folder.name, str(n)), r) for n, r in enumerate(CORPORA)]
        self.excluded, self.wanted = set(), {}
        self.start(has_twin=False)
        self.stack.callback(self.folder.cleanup)

    def packed(self, corpora, seed=0):
        options = {"eos": EOS, "split": self.split, "seed": seed}
        return ConcatDataset([PackedDataset(corpus, 12, **options) for corpus in corpora])

    def make_ranks(self):
        dataset = self.packed(self.files)
        shards = [(rank, self.world) for rank in range(self.world)] or [False]
        options = {"seed": 3, "with_info": True, **WORKERS[self.kind]}
        return [
            DataLoader(dataset, self.size, self.shuffle, distributed=shard, **options)
            for shard in shards
        ]

    def packs_of_epoch(self):
        if self.epoch not in self.wanted:
            dataset = self.packed(CORPORA)
            for part in dataset.datasets:
                part.set_epoch(self.epoch)
            self.wanted[self.epoch] = packs_of(dataset)
        return self.wanted[self.epoch]

    def clear_epoch(self):
        super().clear_epoch()
        self.optional = set(self.excluded)

    def check_step(self, items):
        for batch, info in items:
            indices = info.indices.tolist()
            assert info.epoch == self.epoch and len(indices) <= self.size
            assert packs_in([batch]) == [self.packs_of_epoch()[index] for index in indices]
            assert not self.excluded.intersection(indices)
            self.rows += info.indices[info.mask].tolist()
        assert len(set(self.rows)) == len(self.rows), "a pack came twice"

    def check_epoch(self):
        self.check_length(self.steps)
        packs = [self.packs_of_epoch()[index] for index in {*self.rows, *self.optional}]
        assert tokens_in(packs) == all_tokens([*CORPORA[0], *CORPORA[1]])

    def vary(self, data):
        if not data.draw(st.booleans()):
            return False
        self.world = self.world and data.draw(st.integers(1, 3))
        self.resize(data.draw(sizes))
        return True

    @rule(size=sizes)
    def resize(self, size):
        self.size = size
        self.change(lambda loader: setattr(loader, "batch_size", size))

    @rule(shuffle=st.booleans())
    def set_sampler(self, shuffle):
        kind = RandomSampler if shuffle else SequentialSampler
        self.change(lambda loader: loader.set_sampler(kind(loader.dataset)))
        self.shuffle, self.rows, self.history = shuffle, [], []

    @rule(index=st.integers(0, 5))
    def exclude(self, index):
        self.change(lambda loader: loader.exclude([index]))
        self.excluded.add(index)
        self.optional.add(index)

    @rule()
    def refresh(self):
        for loader in self.ranks:
            loader.refresh()

    @rule()
    def load_into_other_packs(self):
        if (state := self.ranks[0].state_dict())["progress"] is not None:
            other = DataLoader(self.packed(CORPORA, seed=1), sampler=self.ranks[0].sampler, seed=3)
            with pytest.raises(ValueError, match=r"this one has .*seed=1"):
                other.load_state_dict(state)

    @rule(epoch=st.integers(0, 9))
    def read_with_another_loader(self, epoch):
        other = DataLoader(self.ranks[0].dataset)
        other.set_epoch(epoch)
        next(iter(other))


TestPacks = as_test(PackMachine, 0.1)
