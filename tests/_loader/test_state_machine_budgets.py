"""Any sequence of operations keeps the promises of `BudgetSampler`."""

import numpy as np
import pytest
import torch
from budgets import budgeted, cost
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule
from machines import TwinMachine, as_test, seeds

from liveloader import BudgetSampler

LONGEST = 80
picks = st.lists(st.integers(1, 59), min_size=1, max_size=12)
budgets = st.integers(LONGEST // 2, 6 * LONGEST)
WORKERS = (
    *[{}] * 5,
    {"num_workers": 2, "persistent_workers": True},
    {"num_workers": 2, "persistent_workers": True, "in_order": False},
)


class BudgetMachine(TwinMachine):
    """The twin is the first rank, for as long as the number of ranks stays."""

    @initialize(data=st.data(), count=st.integers(20, 60), seed=seeds)
    def make(self, data, count, seed):
        def choose(*options):
            return data.draw(st.sampled_from(options))

        self.stored = np.random.default_rng(count).integers(1, LONGEST + 1, count)
        self.seed, self.budget, self.workers = seed, choose(LONGEST, 300), choose(*WORKERS)
        self.sampling = {
            "shuffle": choose(True, True, False),
            "max_samples": choose(None, None, 3),
            "multiple_of": choose(1, 1, 8),
            "num_shapes": choose(None, None, 3),
        }
        self.has_processes, self.is_in_order = bool(self.workers), "in_order" not in self.workers
        is_ordered = seed is not None or not self.sampling["shuffle"]
        self.world = choose(None, 2, 3) if is_ordered and not self.has_processes else None
        self.lengths, self.excluded = self.stored.copy(), set()
        self.start(has_twin=is_ordered and self.is_in_order)

    def loader(self, rank, **options):
        shard = (rank, self.world) if self.world else False
        options |= {"seed": self.seed, "with_info": True, "distributed": shard}
        return budgeted(self.stored, max(self.budget, LONGEST), self.sampling, **options)

    def make_ranks(self):
        loaders = [self.loader(rank, **self.workers) for rank in range(self.world or 1)]
        for loader in loaders if self.budget < LONGEST else ():
            loader.exclude(range(len(self.stored)))  # until the state gives it the true edits
            loader.budget = self.budget
        return loaders

    def make_twin(self):
        return self.loader(0)

    # What must hold

    def padded(self, length):
        return length + -length % self.sampling["multiple_of"]

    def check_step(self, items):
        if self.twin is not None:
            assert items[0][0] == next(self.twin_iterator)[0]
        for batch, info in items:
            assert [index for index, _ in batch] == info.indices.tolist()
            assert info.epoch == self.epoch
            assert cost([(i, self.padded(length)) for i, length in batch]) <= self.budget
            assert len(batch) <= (self.sampling["max_samples"] or len(batch))
            assert all(n == self.lengths[i] and i not in self.excluded for i, n in batch)
            self.rows += info.indices[info.mask].tolist()
        assert len(set(self.rows)) == len(self.rows), "a sample came twice"

    def check_epoch(self):
        self.check_length(self.steps)
        assert not self.warned
        assert set(self.rows) | self.excluded == set(range(len(self.stored)))

    # Changes

    def attempt(self, action, budget, lengths, excluded):
        """Make a change, which must be refused just if it leaves a sample over the budget."""
        if any(self.padded(n) > budget for i, n in enumerate(lengths) if i not in excluded):
            for loader in self.ranks:
                with pytest.raises(ValueError, match="over budget"):
                    action(loader)
        else:
            self.change(action)
            self.budget, self.lengths, self.excluded = budget, lengths, excluded

    def editable(self, picked):
        return sorted({1 + index % (len(self.stored) - 1) for index in picked})

    @rule(budget=budgets)
    def set_budget(self, budget):
        self.attempt(lambda it: setattr(it, "budget", budget), budget, self.lengths, self.excluded)

    @rule(picked=picks, and_the_longest=st.booleans())
    def exclude(self, picked, and_the_longest):
        longest = np.flatnonzero(self.lengths[1:] > 60) if and_the_longest else []
        indices = self.editable([*picked, *longest])
        excluded = self.excluded | set(indices)
        self.attempt(lambda it: it.exclude(indices), self.budget, self.lengths, excluded)

    @rule(picked=picks, length=st.integers(1, 2 * LONGEST))
    def replace(self, picked, length):
        indices = [index for index in self.editable(picked) if index not in self.excluded]
        lengths, values = self.lengths.copy(), torch.ones(len(indices), length, dtype=torch.int64)
        lengths[indices] = length
        self.attempt(
            lambda it: it.replace(indices, values, "input_ids"), self.budget, lengths, self.excluded
        )

    @precondition(lambda self: self.ranks and not self.ranks[0].edits.is_empty())
    @rule(first=st.integers(0, 1), what=st.sampled_from([None, "values", "exclusion"]))
    def revert(self, first, what):
        indices, lengths = list(range(first, len(self.stored), 2)), self.lengths.copy()
        if what != "exclusion":
            lengths[indices] = self.stored[indices]
        excluded = self.excluded - set(() if what == "values" else indices)
        self.attempt(lambda it: it.revert(indices, what), self.budget, lengths, excluded)

    @rule()
    def refresh(self):
        for loader in self.ranks:
            loader.refresh()

    @rule(max_samples=st.sampled_from([None, 4]))
    def set_sampler(self, max_samples):
        self.sampling["max_samples"] = max_samples

        def give(loader):
            budget, options = max(self.budget, LONGEST), {"lengths": self.stored, **self.sampling}
            loader.set_sampler(batch_sampler=BudgetSampler(loader.dataset, budget, **options))
            loader.budget = self.budget

        self.change(give)
        self.rows, self.history = [], []

    def vary(self, data):
        if not data.draw(st.booleans()):
            return False
        self.set_budget(data.draw(budgets))
        if self.world and (world := data.draw(st.integers(1, 3))) != self.world:
            self.world, self.twin, self.twin_iterator, self.stated_length = world, None, None, None
        return True


TestBudgets = as_test(BudgetMachine, 0.25)
