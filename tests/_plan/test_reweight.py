"""`reweight`, over torch's `WeightedRandomSampler`."""

import collections
import time

import numpy as np
import pytest
import torch
from helpers import Numbers, TorchLoader, flat, items, numbers, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import WeightedRandomSampler, get_worker_info

from liveloader import DataLoader, clone


def weighted(weights, count, size=4, replacement=True, generator=None, **options):
    sampler = WeightedRandomSampler(weights, count, replacement, generator)
    return DataLoader(numbers(len(weights)), size, sampler=sampler, **options)


def test_all_weight_on_one_item_shows_in_the_next_batch(counting):
    sampler = WeightedRandomSampler(torch.ones(10, dtype=torch.float64), 40)
    loader = counting(10, 4, sampler=sampler)
    iterator = iter(loader)
    next(iterator)
    loader.reweight(range(10), torch.arange(10) == 5)
    assert next(iterator)[0].tolist() == [5, 5, 5, 5]
    loader.reweight([5, 2], [0, 1e-300])
    assert flat(iterator) == [2] * 32
    assert flat(loader) == [2] * 40
    assert sampler.weights.tolist() == [1] * 10


@pytest.mark.parametrize("replacement", [True, False])
def test_until_then_the_order_is_torchs(replacement):
    sampler, runs = WeightedRandomSampler(range(1, 31), 25, replacement), []
    for kind in (TorchLoader, DataLoader):
        torch.manual_seed(1)
        loader = kind(numbers(30), 4, sampler=sampler)
        runs.append([len(loader), items(loader), items(loader)])
    assert runs[0] == runs[1]


def test_draws_follow_the_weights():
    weights = np.random.default_rng(0).random(300) + 0.1
    loader = weighted([1.0] * 300, 60_000, 5000)
    loader.reweight(range(300), weights)
    counts = np.bincount(flat(loader), minlength=300)
    assert stats.chisquare(counts, weights / weights.sum() * 60_000).pvalue > 0.001


def test_draws_without_replacement_follow_the_weights():
    weights = np.array([1.0, 2.0, 3.0, 6.0])
    loader = weighted([1.0] * 4, 2, 2, replacement=False)
    loader.reweight(range(4), weights)
    counts = collections.Counter(tuple(flat(loader)) for _ in range(600))
    chances = [weights[a] / 12 * weights[b] / (12 - weights[a]) for a, b in counts]
    assert stats.chisquare(list(counts.values()), np.array(chances) * 600).pvalue > 0.001


def test_without_replacement_nothing_comes_twice_and_zero_means_never(counting):
    loader = counting(40, 4, sampler=WeightedRandomSampler([1.0] * 40, 40, replacement=False))
    iterator = iter(loader)
    seen = flat([next(iterator), next(iterator)])
    rest = [index for index in range(40) if index not in seen]
    loader.reweight(seen + rest[:4], 1e100)
    loader.reweight(rest[-6:], 0)
    assert len(loader) == 9
    assert sorted(next(iterator)[0].tolist()) == rest[:4]
    assert sorted(flat(iterator)) == rest[4:-6]
    assert len(loader) == 9 and len(set(flat(loader))) == 34


def test_batches_out_of_turn_without_replacement():
    class Slow(Numbers):
        def __getitem__(self, index):
            time.sleep(0 if get_worker_info().id else 0.02)
            return super().__getitem__(index)

    sampler = WeightedRandomSampler([1.0] * 90, 90, replacement=False)
    loader, seen = DataLoader(Slow(90), 4, sampler=sampler, num_workers=2, in_order=False), []
    for step, (batch,) in enumerate(loader):
        seen += batch.tolist()
        if step % 3 == 2:
            loader.reweight(range(0, 90, 2), step)
            loader.batch_size = 3 + step % 4
    assert sorted(seen) == list(range(90))


@pytest.mark.parametrize("replacement", [True, False])
def test_more_weights_than_torch_takes(replacement):
    count = 2**24 + 5
    weights = torch.zeros(count, dtype=torch.float64)
    weights[-3:] = 1
    sampler = WeightedRandomSampler(weights, 3, replacement)
    loader = DataLoader(range(count), 3, sampler=sampler)
    assert set(next(iter(loader)).tolist()) <= set(range(count - 3, count))
    loader.reweight([count - 1, count - 2, count - 3, 2**24], [0, 0, 0, 1])
    assert set(next(iter(loader)).tolist()) == {2**24}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("indices", "weights", "message"),
    [
        ([0, 1], [5, -1], "index 1 is -1"),
        ([0, 1], [5, float("nan")], "index 1 is nan"),
        ([0, 1], [float("inf"), 1], "index 0 is inf"),
        ([2, 0, 0], [0, 1, 0], "no positive weight"),
        ([0, 1], [1, 2, 3], "2 indices"),
        ([0, 3], [1, 1], "out of range"),
        ([0], ["heavy"], "real numbers"),
    ],
)
def test_a_bad_call_changes_nothing(indices, weights, message, first):
    loader = weighted([0.0, 0.0, 1.0], 8)
    if first:
        loader.reweight(2, 3.0)
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        loader.reweight(indices, weights)
    assert flat(loader) == [2] * 8


def test_losses_serve_as_they_are():
    loader = weighted([1.0] * 3, 8)
    losses = torch.tensor([[0.0], [0.5], [0.0]], requires_grad=True).bfloat16()
    loader.reweight(torch.arange(3), losses)
    loader.reweight([], [])
    assert flat(loader) == [1] * 8


def test_it_needs_a_weighted_sampler():
    with pytest.raises(TypeError, match="has a RandomSampler"):
        DataLoader(numbers(3), shuffle=True).reweight([0], [1])


def test_weights_that_were_not_set_follow_the_sampler():
    loader = weighted([1.0, 0.0, 0.0], 64)
    loader.reweight(0, 2)
    loader.sampler.weights = torch.tensor([0.0, 0.0, 2.0], dtype=torch.float64)
    assert set(flat(loader)) == {0, 2}


def test_exclusions_hold():
    loader = weighted([1.0] * 3, 64)
    loader.reweight(0, 0)
    loader.exclude(1)
    assert set(flat(loader)) == {2}


def test_a_clone_has_its_own_copy():
    loader = weighted([1.0] * 3, 8)
    loader.reweight([0, 1], 0)
    twin = clone(loader, batch_size=2)
    loader.reweight([0, 2], [1, 0])
    assert (flat(loader), flat(twin)) == ([0] * 8, [2] * 8)


def test_a_state_restores_weights_and_needs_a_sampler_for_them():
    loader = weighted([1.0, 1.0, 0.0], 8)
    untouched = loader.state_dict()
    loader.reweight([0, 1, 2], [0, 0, 1])
    state = through_a_file(loader.state_dict(edits=False))
    loader.load_state_dict(untouched)
    assert 2 not in flat(loader)
    loader.load_state_dict(state)
    assert flat(loader) == [2] * 8
    with pytest.raises(ValueError, match="need a WeightedRandomSampler"):
        DataLoader(numbers(3)).load_state_dict(state)


STEP = st.tuples(
    st.sampled_from(["next", "next", "reweight", "resume", "resize"]), st.integers(0, 39)
)


@given(st.lists(STEP, max_size=12), st.booleans(), st.sampled_from([None, 1]))
@settings(max_examples=80)
def test_prefetch_and_resuming_change_nothing(steps, replacement, seed):
    def new(size, workers):
        generator = torch.Generator()
        return weighted(
            range(1, 1001), 900, size, replacement, generator, seed=seed, num_workers=workers
        )

    loaders = [new(50, 2), new(50, 0)]
    iterators, seen = [iter(loader) for loader in loaders], []
    for step, number in [("next", 0), *steps]:
        if step == "next":
            first, second = items(map(next, iterators))
            assert first == second
            seen += first
        elif step == "resume":
            state, loaders[1] = (
                through_a_file(loaders[1].state_dict()),
                new(loaders[0].batch_size, 0),
            )
            loaders[1].load_state_dict(state)
            iterators[1] = iter(loaders[1])
        for loader in loaders:
            if step == "reweight":
                loader.reweight(range(number, 1000, 7), 1 + 1000 * number)
            elif step == "resize":
                loader.batch_size = 1 + number
    for loader in loaders:
        loader.batch_size = 300
    first, second = map(flat, iterators)
    assert first == second
    assert len(seen + first) == 900
    assert replacement or len(set(seen + first)) == 900
    assert flat(loaders[0]) == flat(loaders[1])


def test_weight_on_excluded_samples_alone_is_refused():
    loader = DataLoader(numbers(6), 3, sampler=WeightedRandomSampler([1.0] * 6, 6))
    loader.exclude([0, 1])
    with pytest.raises(ValueError, match="not excluded"):
        loader.reweight(range(1, 6), [1, 0, 0, 0, 0])
    loader.reweight(range(6), [0, 0, 1, 0, 0, 0])
    assert flat(loader) == [2] * 6
