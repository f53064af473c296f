"""Any sequence of operations keeps the promises of samplers, negatives, ranks and `on_error`."""

import math
import os
import random
import signal
import tempfile
import types
from collections import Counter

import numpy as np
import pytest
import torch
from deferring import ImageFiles
from helpers import assert_same
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from machines import FAILED, Row, TwinMachine, as_test, seeds, sizes
from PIL import Image
from torch.utils import data as stock
from torchvision import transforms

from liveloader import (
    BlockShuffleSampler,
    DataLoader,
    MixtureSampler,
    Negatives,
    RandomIdentitySampler,
    TransformedDataset,
)

picks = st.lists(st.integers(0, 39), min_size=1, max_size=8)
CLASSES, INSTANCES = 5, 2
KEPT = 5
"""The first samples, one of each class, are never bad, edited or weightless."""
USERS = ("groups", "lazy", "stateful", "runs")
WORKERS = {
    "fused": {},
    "threads": {"num_workers": 2},
    "inline": {},
    "out of order": {"num_workers": 2, "in_order": False},
    "processes": {"num_workers": 2},
    "persistent": {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3},
}


class Samples(stock.Dataset):
    """Sample i is ([i, a random number over 100], its label). `fatal` ones kill their worker."""

    def __init__(self, count, bad=(), fatal=()):
        self.targets, self.bad, self.fatal = [i % CLASSES for i in range(count)], bad, fatal

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        if index in self.fatal and stock.get_worker_info() is not None:
            os.kill(os.getpid(), signal.SIGKILL)
        if index in self.bad:
            raise ValueError("a broken sample")
        return torch.tensor([index, 100 + torch.rand(())]), self.targets[index]


def images(count):
    """The same as a fused dataset, in which a flip is what is random."""
    pixels = torch.tensor([[[[i, 255 - i]]] for i in range(count)], dtype=torch.uint8)
    stored = stock.TensorDataset(pixels, torch.arange(count) % CLASSES)
    return TransformedDataset(stored, transforms.RandomHorizontalFlip())


def read_rows(batch):
    values = batch[0].flatten(1).tolist()
    return [Row(int(min(v)), label, v) for v, label in zip(values, batch[1].tolist(), strict=True)]


class Groups:
    """A batch sampler that shuffles by the global generator."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return math.ceil(self.count / 3)

    def __iter__(self):
        for group in torch.randperm(self.count).split(3):
            yield group.tolist()


class Lazy:
    """A sampler that draws from the global generator as it goes."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        left = list(range(self.count))
        while left:
            yield left.pop(random.randrange(len(left)))


class Runs(Lazy):
    """A sampler that must be rebuilt for a batch size: it shuffles runs of twice that length."""

    def __init__(self, count, batch_size):
        self.count, self.runs = count, torch.arange(count).split(2 * batch_size)

    def __iter__(self):
        return iter(torch.cat(random.sample(self.runs, len(self.runs))).tolist())


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Stateful(Lazy):
    """A sampler that resumes by the state of its iterator."""

    def __iter__(self):
        return Countdown(self.count)


class SamplerMachine(TwinMachine):
    """torch's own samplers, and samplers and a batch sampler of the user's."""

    orders = ("shuffle", "sequential", "subset", "replacement", "sharded", *USERS)
    kinds = ("inline", "fused", "threads")
    policies = (None,)
    worlds = (None, None, 1, 2, 3)
    rules_of_negatives = (None,)
    has_images = property(lambda self: self.is_fused)

    @initialize(data=st.data(), count=st.integers(10, 30), size=sizes, seed=seeds)
    def make(self, data, count, size, seed):
        def choose(options):
            return data.draw(st.sampled_from(options))

        self.count, self.seed, self.order = count, seed, choose(self.orders)
        self.kind, self.on_error = choose(self.kinds), choose(self.policies)
        self.negatives, self.size = choose(self.rules_of_negatives), self.fit(size)
        self.has_processes = self.kind in ("processes", "persistent", "out of order")
        self.is_fused = self.kind in ("fused", "threads") and not self.on_error
        self.is_in_order = self.kind != "out of order"
        is_dealable = self.can_shard(self.order) and self.on_error in (None, "substitute")
        is_ordered = self.is_repeatable(self.order)
        self.world = choose(self.worlds) if is_dealable and is_ordered else None
        self.ends = choose([{}, {"pad_last": True}, {"drop_last": True}])
        if self.order == "groups":
            self.ends = {}
        self.bad, self.fatal = set(), set()
        if self.on_error:
            self.bad = data.draw(st.sets(st.integers(KEPT, count - 1), min_size=1))
            if self.has_processes and data.draw(st.booleans()):
                self.fatal = {min(self.bad)}
        self.labels, self.excluded, self.weights = {}, set(), dict.fromkeys(range(count), 1.0)
        self.replaced = {}
        self.start(has_twin=is_ordered and self.is_in_order)
        if data.draw(st.booleans()):
            self.exclude(data.draw(picks))

    def can_shard(self, order):
        return order not in ("sharded", "runs")

    def is_repeatable(self, order):
        return self.seed is not None or order in ("sequential", "sharded")

    def fit(self, size):
        return size

    def sampling(self, dataset):
        count = self.count
        if self.order == "groups":
            return {"batch_sampler": Groups(count)}
        if self.order in ("shuffle", "sequential"):
            return {"shuffle": self.order == "shuffle"}
        if self.order == "runs":
            return {"sampler": Runs(count, self.size)}
        if self.order in USERS:
            return {"sampler": Lazy(count) if self.order == "lazy" else Stateful(count)}
        if self.order == "subset":
            return {"sampler": stock.SubsetRandomSampler(self.population())}
        if self.order == "sharded":
            return {"sampler": stock.DistributedSampler(dataset, 2, 1, drop_last=True)}
        return {"sampler": stock.RandomSampler(dataset, True, count + 3)}

    def population(self):
        """The indices that an epoch must give, if that is known."""
        if self.order in ("sharded", "replacement"):
            return []
        return [i for i in range(self.count) if self.order != "subset" or i < KEPT or i % 3]

    @property
    def repeats(self):
        return self.order == "replacement"

    def dataset(self, bad, fatal):
        return images(self.count) if self.is_fused else Samples(self.count, bad, fatal)

    def loader(self, size, bad=(), fatal=(), **options):
        dataset = self.dataset(bad, fatal)
        if self.order != "groups":
            options["batch_size"] = size
        if self.negatives is not None:
            options["negatives"] = Negatives(2, **self.negatives)
        options |= {**self.sampling(dataset), **self.ends}
        return DataLoader(dataset, seed=self.seed, with_info=True, **options)

    def make_ranks(self):
        shards = [(rank, self.world) for rank in range(self.world)] if self.world else [False]
        options = {"on_error": self.on_error or "raise", "max_errors": 1000, **WORKERS[self.kind]}
        return [
            self.loader(self.size, self.bad, self.fatal, distributed=shard, **options)
            for shard in shards
        ]

    def make_twin(self):
        return self.loader(self.step_size)

    @property
    def step_size(self):
        return self.size * (self.world or 1)

    @property
    def are_batches_whole(self):
        """Whether each rank gets one of the twin's batches, and not a share of one."""
        return self.order in ("groups", "identities")

    def clear_epoch(self):
        super().clear_epoch()
        self.clear_pass()

    def clear_pass(self):
        self.rows, self.history = [], []
        self.optional, self.was_excluded = set(self.excluded), bool(self.excluded)

    def handle(self, error):
        if self.on_error == "raise" and ("broken" in str(error) or "twice" in str(error)):
            return FAILED
        if self.on_error == "raise" and self.fatal and "exited unexpectedly" in str(error):
            return None
        if self.order == "sharded":  # whose share may hold no good sample to substitute
            share = self.ranks[0].sampler
            assume(not (self.bad | self.excluded).issuperset(share))
        assert self.on_error in (None, "raise"), error
        return super().handle(error)

    # What must hold

    def rows_of(self, item):
        """The real rows of what a loader yielded."""
        rows, info = read_rows(item[0]), item[-1]
        assert [row.index for row in rows] == info.indices.tolist()
        assert info.epoch == self.epoch
        return [row for row, is_real in zip(rows, info.mask.tolist(), strict=True) if is_real]

    def twin_info(self):
        return self.twin_infos[0] if self.are_batches_whole and self.world else super().twin_info()

    def accept(self, items):
        super().accept(items)
        is_shared = self.are_batches_whole and self.world and items[0] is not None
        if is_shared and not items[-1][-1].mask.any():
            self.step()  # the twin has met its end in this step, and can follow no more changes

    def twin_rows(self):
        batches = [
            self.twin_batch() for _ in range(len(self.ranks) if self.are_batches_whole else 1)
        ]
        return [row for rows in batches for row in rows or ()] or None

    def twin_batch(self):
        """The twin's next batch, past those that `skip` leaves out whole."""
        while (item := next(self.twin_iterator, None)) is not None:
            rows = self.rows_of(item)
            if self.on_error != "skip" or any(row.index not in self.bad for row in rows):
                return rows
        return None

    def check_twin_is_over(self):
        assert self.twin_rows() is None, "the epoch ends early"

    def check_step(self, items):
        wanted = None if self.twin is None else self.twin_rows()
        assert wanted or self.twin is None, "the epoch ends late"
        if items == [FAILED]:
            read = [each.index for row in wanted or () for each in (row, *row.negatives)]
            assert wanted is None or self.bad.intersection(read)
            self.optional |= set(range(self.count))
            return
        rows = [row for item in items for row in self.rows_of(item)]
        if self.order != "groups":
            (size,) = {len(item[0][1]) for item in items}
            assert size == self.size if self.ends and self.on_error != "skip" else size <= self.size
        for row in rows:
            assert row.index not in self.excluded | self.bad
            self.check_edits(row)
        if wanted is not None:
            self.compare(rows, wanted)
        self.rows += rows
        if not (self.repeats or self.on_error == "substitute"):
            assert len({row.index for row in self.rows}) == len(self.rows), "a sample came twice"

    def compare(self, rows, wanted):
        if self.on_error == "skip":
            wanted = [row for row in wanted if row.index not in self.bad]
        assert len(rows) == len(wanted)
        known = 2 if self.seed is None else 3 if self.bad else 4
        for row, twin_row in zip(rows, wanted, strict=True):
            if not (self.on_error == "substitute" and twin_row.index in self.bad):
                assert row[:known] == twin_row[:known]

    def check_edits(self, row):
        assert row.label == self.label_of(row.index)
        assert row.values == self.replaced.get(row.index, row.values)

    def label_of(self, index):
        return self.labels.get(index, index % CLASSES)

    @property
    def is_length_a_bound(self):
        return self.on_error == "skip" or (self.order in USERS and self.was_excluded)

    def check_length(self, length):
        if self.is_length_a_bound:
            assert length >= self.steps
        else:
            super().check_length(length)

    def check_epoch(self):
        if self.is_length_a_bound:
            assert self.stated_length is None or self.stated_length >= self.steps
        else:
            self.check_length(self.steps)
            assert not [w for w in self.warned if "but len(loader) was" in str(w.message)]
        self.warned.clear()
        missing = set(self.population()) - {row.index for row in self.rows}
        missing -= self.optional | self.bad
        assert len(missing) < self.droppable

    @property
    def droppable(self):
        """More samples than the end of an epoch may leave out."""
        return self.size * len(self.ranks) if "drop_last" in self.ends else 1

    # Changes

    def editable(self, picked):
        return [KEPT + index % (self.count - KEPT) for index in picked]

    def set_size(self, size):
        self.size = self.fit(size)
        self.change(lambda loader: setattr(loader, "batch_size", self.size))
        if self.twin is not None:
            self.twin.batch_size = self.step_size

    @precondition(lambda self: self.order != "groups")
    @rule(size=sizes)
    def resize(self, size):
        if self.order != "runs" or self.iterators is None or not (self.steps or self.bad):
            self.set_size(size)

    @rule(data=st.data(), size=sizes)
    def set_sampler(self, data, size):
        needs_repeats = self.twin is not None or self.world
        orders = [each for each in self.orders if self.is_repeatable(each) or not needs_repeats]
        orders = [each for each in orders if self.can_shard(each) or not self.world]
        orders = [each for each in orders if each != "groups" or not self.ends]
        self.order, self.size = data.draw(st.sampled_from(orders)), self.fit(size)

        def give(loader):
            sampling = self.sampling(loader.dataset)
            if "shuffle" in sampling:
                kind = stock.RandomSampler if sampling["shuffle"] else stock.SequentialSampler
                sampling = {"sampler": kind(loader.dataset)}
            if "sampler" in sampling:
                sampling["batch_size"] = self.step_size if loader is self.twin else self.size
            loader.set_sampler(**sampling)

        self.change(give)
        self.weights = dict.fromkeys(self.weights, 1.0)
        self.clear_pass()

    def vary(self, data):
        if not data.draw(st.booleans()):
            return False
        self.world, self.stated_length = self.world and data.draw(st.integers(1, 3)), None
        if self.order not in ("groups", "runs"):
            self.set_size(data.draw(sizes))
        return True

    @rule(picked=picks)
    def exclude(self, picked):
        indices = self.editable(picked)
        self.change(lambda loader: loader.exclude(indices))
        self.excluded, self.was_excluded = self.excluded | set(indices), True
        self.optional |= set(indices)

    @precondition(lambda self: self.excluded)
    @rule(every=st.integers(1, 2))
    def include(self, every):
        indices = sorted(self.excluded)[::every]
        self.change(lambda loader: loader.revert(indices, "exclusion"))
        self.excluded -= set(indices)

    @rule(picked=picks, label=st.integers(0, CLASSES))
    def relabel(self, picked, label):
        indices = self.editable(picked)
        self.change(lambda loader: loader.relabel(indices, label))
        self.labels |= dict.fromkeys(indices, label)

    @rule(picked=picks, value=st.integers(50, 99))
    def replace(self, picked, value):
        indices = [index for index in self.editable(picked) if index not in self.bad]
        values = torch.tensor([[index, value] for index in indices])
        values = values.view(-1, 1, 1, 2).byte() if self.has_images else values.float()
        self.change(lambda loader: loader.replace(indices, values, 0, before_transform=False))
        self.replaced |= {index: [index, value] for index in indices}

    @rule()
    def refresh(self):
        for loader in self.ranks:
            loader.refresh()


class WeightMachine(SamplerMachine):
    orders = ("weights", "weights without replacement")

    def sampling(self, dataset):
        if not self.order.startswith("weights"):
            return super().sampling(dataset)
        return {"sampler": stock.WeightedRandomSampler([1] * self.count, self.count, self.repeats)}

    @property
    def repeats(self):
        return self.order in ("weights", "replacement")

    def population(self):
        return [] if self.repeats else super().population()

    def clear_pass(self):
        super().clear_pass()
        self.optional |= {index for index, weight in self.weights.items() if not weight}

    def rows_of(self, item):
        rows = super().rows_of(item)
        assert all(self.weights[row.index] for row in rows), "a weight of zero was drawn"
        return rows

    @precondition(lambda self: self.order.startswith("weights"))
    @rule(picked=picks, weight=st.sampled_from([0.0, 0.5, 20.0]))
    def reweight(self, picked, weight):
        indices = self.editable(picked)
        self.change(lambda loader: loader.reweight(indices, weight))
        self.weights |= dict.fromkeys(indices, weight)
        self.optional |= set() if weight else set(indices)


class IdentityMachine(SamplerMachine):
    orders = ("identities",)
    repeats = True

    def fit(self, size):
        return INSTANCES * (1 + size % 3)

    def sampling(self, dataset):
        return {"sampler": RandomIdentitySampler(dataset, self.size, INSTANCES)}

    @property
    def step_size(self):
        """Of the twin, which takes one batch for each rank."""
        return self.size

    def rows_of(self, item):
        groups = {}
        for row in read_rows(item[0]):
            groups.setdefault(row.label, []).append(row.index)
        members = Counter(self.label_of(i) for i in range(self.count) if i not in self.excluded)
        assert item[0][1].view(-1, INSTANCES).diff().eq(0).all()
        assert len(groups) == self.size // INSTANCES
        for label, indices in groups.items():
            assert len(set(indices)) == min(INSTANCES, members[label])
        return super().rows_of(item)

    def check_twin_is_over(self):
        left = len(self.twin_rows() or ())
        assert left < self.droppable


class NegativeMachine(WeightMachine):
    orders = ("shuffle", "sequential", "weights", "groups")
    rules_of_negatives = ({}, {"differ": "label"}, {"differ": "label", "replacement": False})

    def rows_of(self, item):
        rows, info = super().rows_of(item), item[-1]
        if self.negatives is None:
            return rows
        drawn = read_rows([leaf.flatten(0, 1) for leaf in item[1]])
        assert [each.index for each in drawn] == info.negative_indices.flatten().tolist()
        for place, row in enumerate(rows):
            pair = drawn[2 * place : 2 * place + 2]
            rows[place] = row._replace(negatives=tuple(pair))
            for each in pair:
                assert each.index != row.index and each.index not in self.excluded
                self.check_edits(each)
                assert each.label != row.label or "differ" not in self.negatives
            assert pair[0].index != pair[1].index or "replacement" not in self.negatives
        return rows


class BadSampleMachine(NegativeMachine):
    orders = (*SamplerMachine.orders, *WeightMachine.orders)
    kinds = ("inline",)
    policies = ("substitute", "skip", "raise")
    rules_of_negatives = (None, None, {"differ": "label"})


class ProcessMachine(BadSampleMachine):
    kinds = ("persistent", "processes", "out of order")
    policies = (None, *BadSampleMachine.policies)
    worlds = (None,)


class MixtureMachine(SamplerMachine):
    """Three sources, of which the first holds the samples that are never bad or excluded."""

    orders = ("mixture",)
    kinds = ("inline", "fused", "threads", "inline", "fused", "out of order")
    policies = (None, None, "substitute", "skip")
    repeats = True
    mixture = FIRST_MIXTURE = (2, 1.3, 1)
    rows, earlier_rows, were_excluded = (), (), frozenset()

    @property
    def sources(self):
        return range(KEPT), range(KEPT, KEPT + 2), range(KEPT + 2, self.count)

    def dataset(self, bad, fatal):
        whole = super().dataset(bad, fatal)
        return stock.ConcatDataset([stock.Subset(whole, rows) for rows in self.sources])

    def sampling(self, dataset):
        return {"sampler": MixtureSampler(dataset, self.FIRST_MIXTURE, self.count - 1)}

    def population(self):
        return []

    def clear_epoch(self):
        self.earlier_rows = [*self.earlier_rows, *self.rows]
        super().clear_epoch()

    def usable(self, weights):
        is_left = [not self.excluded.issuperset(rows) for rows in self.sources]
        return np.multiply(weights, is_left)

    def rows_of(self, item):
        for index, source in zip(item[-1].indices.tolist(), item[-1].sources.tolist(), strict=True):
            assert index in self.sources[source] and self.mixture[source]
        return super().rows_of(item)

    def check_step(self, items):
        before = len(self.rows)
        super().check_step(items)
        step, weights = [row.index for row in self.rows[before:]], self.usable(self.mixture)
        for source, weight in zip(self.sources, weights, strict=True):
            if not self.on_error:
                share = len(step) * weight / weights.sum()
                assert abs(sum(index in source for index in step) - share) <= 1 + 1e-6
            if self.on_error != "substitute":
                self.check_walks(set(source) - self.were_excluded - self.bad)

    def check_walks(self, members):
        given = [row.index for row in (*self.earlier_rows, *self.rows) if row.index in members]
        for first in range(0, len(given), len(members) or 1):
            walk = given[first : first + len(members)]
            assert len(set(walk)) == len(walk), "a row came again before all of its source"

    @rule(picked=picks)
    def exclude(self, picked):
        super().exclude(picked)
        self.were_excluded |= self.excluded

    @rule(data=st.data(), size=sizes)
    def set_sampler(self, data, size):
        super().set_sampler(data, size)
        self.mixture, self.earlier_rows = self.FIRST_MIXTURE, ()

    @rule(weights=st.lists(st.sampled_from([0, 0.1, 1, 2.9]), min_size=3, max_size=3))
    def remix(self, weights):
        if self.on_error:  # there are always good samples to be had
            weights = [weights[0] or 1, *weights[1:]]
        if not self.usable(weights).any():
            with pytest.raises(ValueError, match=r"positive|excluded whole"):
                self.ranks[0].remix(weights)
            return
        self.change(lambda loader: loader.remix(weights))
        self.mixture = weights


class InBlocks(stock.Subset):
    """All of a dataset, in blocks of 1 to 6 samples."""

    def __init__(self, dataset):
        super().__init__(dataset, range(len(dataset)))
        self.block_of = np.repeat(np.arange(12), [3, 1, 6, 2, 5, 4] * 2)[: len(dataset)]

    def _block_sizes(self):
        return np.bincount(self.block_of)


class RankBlocksMachine(NegativeMachine):
    """`by_rank=True`, whose order depends on the ranks, so that no single loader is its twin."""

    orders = ("by rank", "by rank", "by rank", "shuffle")
    kinds = ("inline", "fused", "threads")
    policies = (None, None, "substitute")
    worlds = (None, 2, 3, 4)
    rules_of_negatives = (None, *NegativeMachine.rules_of_negatives)

    def dataset(self, bad, fatal):
        return InBlocks(super().dataset(bad, fatal))

    def sampling(self, dataset):
        if self.order != "by rank":
            return super().sampling(dataset)
        return {"sampler": BlockShuffleSampler(dataset, blocks_open=2, by_rank=True)}

    def start(self, *, has_twin):
        super().start(has_twin=False)

    def check_step(self, items):
        before = len(self.rows)
        super().check_step(items)
        rows = self.rows[before:]
        if len(rows) < self.step_size:  # only the last step is short
            left = set(range(self.count)) - {row.index for row in self.rows}
            assert left <= self.optional | self.bad
        if self.order == "by rank" and self.negatives == {} and not self.on_error:
            self.check_chances(items)

    def check_chances(self, items):
        """Each negative's chance is one in the other included rows of some whole blocks."""
        block_of = self.ranks[0].dataset.block_of
        sizes = Counter(block for i, block in enumerate(block_of) if i not in self.excluded)
        for info in (item[-1] for item in items):
            read = set(block_of[torch.cat([info.indices, info.negative_indices.flatten()]).numpy()])
            totals = {sum(sizes[block] for block in read)}
            for block in sizes.keys() - read:
                totals |= {total + sizes[block] for total in totals}
            (chance,) = set(info.negative_log_q.flatten().tolist())
            assert round(math.exp(-chance)) + 1 in totals

    def vary(self, data):
        if self.seed is None or not data.draw(st.booleans()):
            return super().vary(data)
        self.world, self.stated_length = data.draw(st.sampled_from(self.worlds)), None
        return True

    @precondition(lambda self: self.world and self.iterators)
    @rule(picked=picks)
    def plan_on_one_rank_only(self, picked):
        """A rank meets an exclusion that is reverted before the others take their next step."""
        indices = sorted(set(self.editable(picked)) - self.excluded)
        self.change(lambda loader: loader.exclude(indices))
        if (item := self.take(self.iterators[-1])) is None:
            assume(False)
        self.ranks[-1].put_back(item[-1])
        self.change(lambda loader: loader.revert(indices, "exclusion"))
        self.has_latest = False

    @invariant()
    def all_ranks_have_one_state(self):
        if self.world:
            first, *others = (loader.state_dict(edits=False) for loader in self.ranks)
            assert_same(others, [first] * len(others))


def two_blocks(index, value):
    """An image of two grey levels, which JPEG keeps exactly."""
    return Image.fromarray(np.uint8([[index, value]]).repeat(8, 0).repeat(8, 1))


class OpenedFilesMachine(NegativeMachine):
    """A hand-written dataset that opens files and flips them. The twin runs as written."""

    kinds = ("inline", "inline", "inline", "persistent", "processes")
    worlds = (None, None, 2)
    rules_of_negatives = (None, None, {"differ": "label"})
    has_images = True
    files = None

    def dataset(self, bad, fatal):
        if self.files is None:
            shrink = transforms.Resize((1, 2), transforms.InterpolationMode.NEAREST)
            steps = [transforms.RandomHorizontalFlip(), shrink, transforms.PILToTensor()]
            folder = self.stack.enter_context(tempfile.TemporaryDirectory())
            targets = [index % CLASSES for index in range(self.count)]
            self.files = ImageFiles(folder, targets, transforms.Compose(steps), "L")
            self.written, self.inputs = {}, {}
            self.write(range(self.count), 255)
        return self.files

    def write(self, indices, value):
        for index in indices:
            self.files.write(index, two_blocks(index, value))
            self.written[index] = value

    def loader(self, *args, **options):
        cache = "20MB" if self.count % 2 else None
        how = {"cache": cache} if "distributed" in options else {"fuse": False}
        return super().loader(*args, **options, **how)

    def check_edits(self, row):
        super().check_edits(row)
        if row.index not in self.replaced:
            assert max(row.values) == (self.written | self.inputs)[row.index]

    @rule(picked=picks, value=st.integers(100, 149))
    def replace_inputs(self, picked, value):
        indices = self.editable(picked)
        values = [two_blocks(index, value) for index in indices]
        self.change(lambda loader: loader.replace(indices, values, before_transform=True))
        self.inputs |= dict.fromkeys(indices, value)
        self.replaced = {i: v for i, v in self.replaced.items() if i not in indices}

    @rule(picked=picks, value=st.integers(150, 254))
    def rewrite(self, picked, value):
        self.write(self.editable(picked), value)
        if self.has_processes:
            self.refresh()

    @invariant()
    def pillow_opens_as_ever(self):
        assert type(Image.open) is types.FunctionType


TestSamplers = as_test(SamplerMachine, 0.5)
TestWeights = as_test(WeightMachine, 0.4)
TestIdentities = as_test(IdentityMachine, 0.3)
TestMixtures = as_test(MixtureMachine, 0.25)
TestNegatives = as_test(NegativeMachine, 0.2)
TestRankBlocks = as_test(RankBlocksMachine, 0.16)
TestBadSamples = as_test(BadSampleMachine, 0.4)
TestProcesses = pytest.mark.slow(as_test(ProcessMachine, 0.1))
TestOpenedFiles = pytest.mark.slow(
    pytest.mark.usefixtures("image_kernels")(as_test(OpenedFilesMachine, 0.12))
)
