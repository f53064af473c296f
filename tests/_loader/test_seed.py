"""With seed=, the stream is a function of that number."""

import itertools
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import Drawing, Stream, assert_same, draws, flat, numbers, rows, seed_all
from scipy.stats import chisquare
from torch.utils import data
from torchvision import transforms as v1
from vision import cifar, recipe

from liveloader import DataLoader, TransformedDataset
from liveloader._plan.orders.permutations import SeededShuffleOrder


class Shuffles(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(20), 20))


def noise(image):
    return image + torch.rand(()) + np.random.rand() + random.random()


CASES = {
    "as written": lambda: (Drawing(20), {"shuffle": True}),
    "generator": lambda: (Drawing(20), {"shuffle": True, "generator": torch.default_generator}),
    "fused": lambda: (cifar(recipe()), {"shuffle": True}),
    "partly fused": lambda: (cifar(v1.Compose([recipe(), noise])), {"shuffle": True}),
    "compiled": lambda: (TransformedDataset(list(cifar()), recipe()), {"shuffle": True}),
    "wrappers": lambda: (data.Subset(data.StackDataset(Drawing(20), Drawing(20)), range(20)), {}),
    "weighted": lambda: (Drawing(20), {"sampler": data.WeightedRandomSampler(range(20), 20)}),
    "foreign": lambda: (Drawing(20), {"sampler": Shuffles()}),
    "substitute": lambda: (Drawing(20, [3, 9]), {"shuffle": True, "on_error": "substitute"}),
    "stream": lambda: (Stream(20, noisy=True), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_samples_depend_on_the_seed_and_nothing_else(case):
    def two_epochs(seed, size, global_seed, **workers):
        seed_all(global_seed)
        dataset, options = CASES[case]()
        loader = DataLoader(dataset, size, seed=seed, **options, **workers)
        epochs = [rows(loader), rows(loader)]
        after = draws()
        seed_all(global_seed)
        assert_same(after, draws())
        return epochs

    first = two_epochs(1, 4, 0)
    workers = 1 if case == "stream" else 3
    assert two_epochs(1, 7, 5, num_workers=workers, persistent_workers=True) == first
    assert two_epochs(1, 3, 6, num_workers=1) == first
    assert first[0] != first[1]
    assert two_epochs(2, 4, 0)[0] not in first


def test_the_generators_give_streams_of_their_own():
    drawn = [number for row in rows(DataLoader(Drawing(500), 50, seed=0)) for number in row[1:]]
    assert len(set(drawn)) == len(drawn)
    assert chisquare(np.histogram(drawn, 20, (0, 1))[0]).pvalue > 1e-3


def test_exclusions_do_not_renumber():
    loader = DataLoader(Drawing(20), 4, shuffle=True, seed=0)
    whole = rows(loader)
    loader.set_epoch(0)
    loader.exclude([3, 4, 5])
    assert rows(loader) == [row for row in whole if row[0] not in (3, 4, 5)]


def test_a_random_collate_fn_goes_by_batch():
    def epoch(workers):
        options = {"collate_fn": lambda _: random.random(), "num_workers": workers}
        return list(DataLoader(numbers(8), 2, seed=0, **options))

    assert epoch(0) == epoch(2)
    assert len(set(epoch(0))) == 4


def test_ranks_of_a_foreign_sampler_draw_differently():
    def noise_of(rank):
        sampler = data.DistributedSampler(range(8), 2, rank)
        return {row[1] for row in rows(DataLoader(Drawing(8), 2, sampler=sampler, seed=0))}

    assert not noise_of(0) & noise_of(1)


def test_off_the_main_thread_user_code_needs_workers():
    outcomes = []

    def consume(dataset, workers):
        try:
            outcomes.append(len(list(DataLoader(dataset, 4, True, seed=0, num_workers=workers))))
        except RuntimeError as error:
            outcomes.append("num_workers > 0" in str(error))

    for args in [(Drawing(8), 0), (Drawing(8), 1), (numbers(12), 0)]:
        thread = threading.Thread(target=consume, args=args)
        thread.start()
        thread.join()
    assert outcomes == [True, 2, 3]


@pytest.mark.parametrize("length", [1, 2, 3, 4096, 4097, 10_007, 2**16 + 1])
def test_the_shuffle_is_a_permutation_that_can_be_inverted(length):
    order = SeededShuffleOrder(length, seed=length)
    keys = np.concatenate([order.keys(start, start + 999) for start in range(0, length, 999)])
    assert np.array_equal(np.sort(keys), np.arange(length))
    assert np.array_equal(order.positions_of(keys), np.arange(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_every_order_of_a_few_items_is_equally_likely(length):
    orders = list(itertools.permutations(range(length)))
    loader = DataLoader(numbers(length), length, shuffle=True, seed=0)
    seen = Counter(tuple(flat(loader)) for _ in range(max(500, 12 * len(orders))))
    assert chisquare([seen[order] for order in orders]).pvalue > 1e-3


@pytest.mark.parametrize("length", [4097, 50_000, 10**9])
def test_a_long_shuffle_is_uniform_alone_and_in_pairs(length):
    side = int(length**0.5) + 1
    places = np.array([0, 1, side, length - 1])
    drawn = np.array([SeededShuffleOrder(length, seed).at(places) for seed in range(3000)])
    for cells in (drawn * 8 // length, drawn % 8):
        for first, second in itertools.combinations(range(len(places)), 2):
            assert chisquare(np.bincount(cells[:, first] * 8 + cells[:, second])).pvalue > 1e-4
    steps = np.diff(SeededShuffleOrder(length, 0).keys(0, 4000)) % length
    assert chisquare(np.bincount(steps * 40 // length)).pvalue > 1e-3
