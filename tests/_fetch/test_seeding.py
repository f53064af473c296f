"""Under `seed=`, generators that a dataset does not use are not seeded, and no result shows it."""

import random

import numpy as np
import pytest
import torch
from helpers import assert_same

from liveloader import DataLoader
from liveloader._fetch import seeding
from liveloader._util.rng import global_draws, mix, mix_each


def drawn_and_put_back():
    state, drawn = random.getstate(), random.random()
    random.setstate(state)
    return drawn


def drawn_then_seeded():
    drawn = np.random.rand()
    np.random.seed(0)
    return drawn


def failing_by_chance():
    return 1 / (random.random() > 0.5)


USES = {
    "Python": random.random,
    "Python's spare Gaussian": lambda: random.gauss(0, 1),
    "NumPy": np.random.rand,
    "NumPy's spare Gaussian": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
    "torch's seed": lambda: float(torch.initial_seed()),
    "NumPy's seed": lambda: float(np.random.get_state()[1][0]),
    "put back": drawn_and_put_back,
    "then seeded": drawn_then_seeded,
    "failing": failing_by_chance,
}


class Seldom:
    """Uses a generator only for a few samples, late in the epoch."""

    def __init__(self, use):
        self.use, self.reads = use, 0

    def __len__(self):
        return 160

    def __getitem__(self, index):
        self.reads += 1
        return self.use() if index > 100 and index % 5 == 0 else 0.0


@pytest.fixture(autouse=True)
def no_sample_is_slow(monkeypatch):
    monkeypatch.setattr(seeding, "_SLOW_SAMPLE", 100)


@pytest.mark.parametrize("name", USES)
def test_a_late_first_use_gets_the_numbers_of_its_sample(name, monkeypatch):
    def epochs(workers):
        random.gauss(0, 1), np.random.randn()  # each of which keeps a second number, or takes it
        loader = DataLoader(Seldom(USES[name]), 8, seed=3, num_workers=workers, on_error="skip")
        before, batches = global_draws(), [batch for _ in range(2) for batch in loader]
        assert global_draws() == before
        return batches

    spared = epochs(0), epochs(0), epochs(1)
    monkeypatch.setattr(seeding, "_WATCHED_SAMPLES", 10**9)
    for batches in spared:
        assert_same(batches, epochs(0))


def test_an_unused_generator_is_seeded_only_at_first(monkeypatch):
    calls, seed = [], seeding.seed_globals
    monkeypatch.setattr(seeding, "seed_globals", lambda value: calls.append(seed(value)))
    getstate, dataset = random.getstate, Seldom(USES["torch"])
    list(DataLoader(dataset, 8, seed=0))
    assert (len(calls), dataset.reads) == (32 + 4, 160)
    assert random.getstate is getstate


def test_only_one_batch_is_read_twice_and_none_if_the_dataset_holds_a_generator():
    plain, holding = Seldom(random.random), Seldom(random.random)
    holding.generator = np.random.default_rng(0)
    for dataset in (plain, holding):
        list(DataLoader(dataset, 8, seed=0))
    assert (plain.reads, holding.reads) == (168, 160)


def test_the_seeds_of_a_batch_are_those_of_its_samples():
    positions = [0, 1, 77, 2**40, 2**63 - 1]
    assert mix_each(2**63 + 5, 0, last=positions) == [mix(2**63 + 5, 0, n) for n in positions]
