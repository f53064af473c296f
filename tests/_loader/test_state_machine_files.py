"""While files come and go, an epoch gives each row of its files once, with that row's edits."""

import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule
from machines import TwinMachine, as_test, sizes
from shards import values_of, write_shard
from torch.utils.data import ConcatDataset

from liveloader import (
    BlockShuffleSampler,
    BudgetSampler,
    DataLoader,
    FileDataset,
    MixtureSampler,
    RandomIdentitySampler,
    TransformedDataset,
)

pytestmark = pytest.mark.usefixtures("prompt_listings")
WORKERS = {
    "inline": {"fuse": False},
    "fused": {},
    "threads": {"num_workers": 2},
    "persistent": {"fuse": False, "num_workers": 1, "persistent_workers": True},
}
ORDERS = {
    "sequential": lambda dataset, size: {"batch_size": size},
    "shuffled": lambda dataset, size: {"batch_size": size, "shuffle": True},
    "blocks": lambda dataset, size: {
        "batch_size": size,
        "sampler": BlockShuffleSampler(dataset, blocks_open=2),
    },
    "blocks by rank": lambda dataset, size: {
        "batch_size": size,
        "sampler": BlockShuffleSampler(dataset, blocks_open=2, by_rank=True),
    },
    "budget": lambda dataset, size: {
        "batch_sampler": BudgetSampler(dataset, 3 * size, lengths="size")
    },
    "identities": lambda dataset, size: {
        "batch_size": 4,
        "sampler": RandomIdentitySampler(dataset, 4, 2, labels="who"),
    },
    "mixture": lambda dataset, size: {
        "batch_size": size,
        "sampler": MixtureSampler(dataset, [1, 2]),
    },
}
REPEATING = "identities", "mixture"
new_files = st.tuples(st.integers(0, 1), st.sampled_from("abc"), st.integers(4, 7))


class FileMachine(TwinMachine):
    """A file goes by its number, and a row by its value. Neither is ever used twice."""

    @initialize(
        kind=st.sampled_from(list(WORKERS)),
        order=st.sampled_from(list(ORDERS)),
        size=sizes,
        world=st.integers(0, 3),
        parts=st.integers(1, 2),
        is_shared=st.booleans(),
        seed=st.sampled_from([3, None]),
        cache_size=st.sampled_from([None, 3000]),
    )
    def make(self, kind, order, size, world, parts, is_shared, seed, cache_size):
        """The bounded cache holds about seven files."""
        self.cache_size = cache_size
        self.kind, self.order, self.size, self.is_shared = kind, order, size, is_shared
        self.has_processes = kind == "persistent"
        self.world = 0 if self.has_processes else world
        self.parts, self.seed = 2 if order == "mixture" else parts, 3 if self.world else seed
        # A block that was asked for ahead of time may still be arriving at the end.
        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.root, self.numbers = Path(self.scratch.name, "data"), itertools.count(1)
        self.on_disk, self.excluded, self.labels, self.seen = {}, set(), {}, []
        for part, folder in itertools.product(range(self.parts), "ac"):
            self.add((part, folder, 5))
        self.start(has_twin=False)
        self.stack.callback(self.scratch.cleanup)

    def make_dataset(self):
        cache = {"cache_dir": Path(self.scratch.name, "cache"), "cache_size": self.cache_size}
        parts = [FileDataset(self.root / str(n), **cache) for n in range(self.parts)]
        return TransformedDataset(ConcatDataset(parts)) if self.parts > 1 else parts[0]

    def make_ranks(self):
        self.listed = self.opened = dict(self.on_disk)
        self.stated_length = None
        shards = [(rank, self.world) for rank in range(self.world)] or [False]
        shared = self.make_dataset()
        datasets = [
            shared,
            *(shared if self.is_shared else self.make_dataset() for _ in shards[1:]),
        ]
        options = {"seed": self.seed, "with_info": True, **WORKERS[self.kind]}
        return [
            DataLoader(each, distributed=shard, **ORDERS[self.order](each, self.size), **options)
            for each, shard in zip(datasets, shards, strict=True)
        ]

    def clear_epoch(self):
        super().clear_epoch()
        self.due, self.optional = None, set(self.excluded)

    def begin(self):
        if self.due is None:
            self.opened = self.listed
            self.due = {v for n, (_, rows) in self.listed.items() for v in values_of(n, rows)}
        super().begin()

    def check_step(self, items):
        for batch, info in items:
            values = batch["v"].tolist()
            assert info.epoch == self.epoch and set(values) <= self.due - self.excluded
            assert batch["label"].tolist() == [self.labels.get(value, 0) for value in values]
            self.rows += batch["v"][info.mask].tolist()
        assert self.order in REPEATING or len(set(self.rows)) == len(self.rows), "a row came twice"
        self.seen.append((items[0][1], items[0][0]["v"].tolist()))

    def check_epoch(self):
        self.check_length(self.steps)
        if self.order == "mixture":
            assert len(self.rows) == len(self.due)
        else:
            assert self.due <= {*self.rows, *self.optional}, "a row never came"

    def save_and_load(self, anew, wasted, between):
        ranks, self.is_idle = self.ranks, self.iterators is None
        earlier, self.seen = self.seen, []
        super().save_and_load(anew, wasted, between)
        if self.ranks is ranks:
            self.seen += earlier

    def vary(self, data):
        if not data.draw(st.booleans()):
            return False
        for file in data.draw(st.lists(new_files, max_size=2)):
            self.add(file)
        if self.is_idle:
            self.unlink(data.draw(st.integers(0, 9)))
        self.root = self.root.rename(self.root.with_name(f"moved-{next(self.numbers)}"))
        self.world = self.world and data.draw(st.integers(1, 3))
        return True

    def unlink(self, which):
        """Remove a file, unless a state would then have none in common with its part."""
        number = list(self.on_disk)[which % len(self.on_disk)]
        name = self.on_disk[number][0]
        others = [n for n in self.opened if n in self.on_disk and n != number]
        if any(self.on_disk[n][0].parts[0] == name.parts[0] for n in others):
            os.remove(self.root / self.on_disk.pop(number)[0])

    @rule(file=new_files)
    def add(self, file):
        (part, folder, rows), number = file, next(self.numbers)
        name = Path(str(part % self.parts), folder, f"part-{(number + 1) // 2}.npy")
        name = name.with_stem(f"extra-{number}") if (self.root / name).exists() else name
        # A name that came back with as many rows would be the same file.
        if name not in (used := vars(self).setdefault("used", set())):
            used.add(name)
            write_shard(self.root / name, number, rows)
            self.on_disk[number] = name, rows

    @rule(files=st.lists(new_files, max_size=2))
    def refresh(self, files):
        for file in files:
            self.add(file)
        self.change(lambda loader: loader.refresh())
        self.listed = dict(self.on_disk)

    @precondition(lambda self: self.iterators is None)
    @rule(which=st.integers(0, 9), files=st.lists(new_files, max_size=1))
    def remove(self, which, files):
        self.unlink(which)
        self.refresh(files)

    @rule(which=st.integers(0, 9), files=st.lists(new_files, max_size=1))
    def roll(self, which, files):
        if self.iterators is not None:
            self.finish(False)
        self.remove(which, files)

    @precondition(lambda self: self.seen)
    @rule(which=st.integers(0, 99), label=st.integers(0, 3))
    def edit_what_was_seen(self, which, label):
        """The info may be many epochs old. Label 0 stands for an exclusion."""
        info, values = self.seen[which % len(self.seen)]
        index, value = int(info.indices[0]), values[0]
        if value // 100 not in self.on_disk:
            return
        assert self.ranks[0].dataset[index]["v"] == value
        if label:
            self.change(lambda loader: loader.relabel([index], [label]))
            self.labels[value] = label
        elif value % 4 < 2:  # so that two identities stay whole
            self.change(lambda loader: loader.exclude([index]))
            self.excluded.add(value)
            self.optional.add(value)


TestFiles = as_test(FileMachine, 0.1)
