"""`MixtureSampler`, `remix` and `info.sources`."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from helpers import Drawing, Numbers, TorchLoader, flat, items, numbers, rows, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, ConcatDataset, Subset, TensorDataset

from liveloader import DataLoader, MixtureSampler, TransformedDataset, clone, upgrade
from liveloader._samplers import mixture_keys

weight_lists = st.lists(
    st.sampled_from([0, 0.01, 0.13, 0.5, 1, 2, 2.71, 9]), min_size=1, max_size=9
)


def concat(*sizes, whole=None):
    """Sources of these sizes, in which sample i is still (i,)."""
    whole, ends = whole or numbers(sum(sizes)), np.cumsum([0, *sizes]).tolist()
    return ConcatDataset([Subset(whole, range(*span)) for span in itertools.pairwise(ends)])


def mixed(dataset, weights, size, length=None, **options):
    sampler = MixtureSampler(dataset, weights, length)
    return DataLoader(dataset, size, sampler=sampler, **{"seed": 0, **options})


def counts(dataset, indices):
    ends = dataset.cumulative_sizes
    return np.bincount(np.searchsorted(ends, indices, "right"), minlength=len(ends))


def distance(dataset, indices, weights):
    """The most rows by which a source is off its share."""
    return abs(counts(dataset, indices) - np.divide(weights, sum(weights)) * len(indices)).max()


def assert_walks(dataset, indices, left_out=()):
    """Each source's rows come as one permutation after another."""
    for start, stop in itertools.pairwise([0, *dataset.cumulative_sizes]):
        members = set(range(start, stop)) - set(left_out)
        own = [index for index in indices if index in members]
        for first in range(0, len(own), len(members) or 1):
            assert len(set(walk := own[first : first + len(members)])) == len(walk)


@pytest.mark.parametrize("kind", ["inline", "threads", "processes", "out of order"])
def test_a_remix_shows_in_the_very_next_batch(kind):
    dataset = concat(700, 130, whole=None if kind == "threads" else Numbers(830))
    workers = {"num_workers": 0 if kind == "inline" else 2, "in_order": kind != "out of order"}
    loader = mixed(dataset, [0.9, 0.1], 100, 1200, with_info=True, **workers)
    seen, shares = [], []
    for _ in range(2):
        for (batch,), info in loader:
            assert info.sources.tolist() == (batch >= 700).tolist()
            seen += batch.tolist()
            shares.append(int(info.sources.sum()))
            if changed := {5: [0.5, 0.5], 9: [0, 3], 10: [1, 0], 12: [3, 1]}.get(len(shares)):
                loader.remix(changed)
    assert shares == [10] * 5 + [50] * 4 + [100] + [0] * 2 + [25] * 12
    assert loader.sampler.weights == (0.9, 0.1)
    assert_walks(dataset, seen)


@settings(max_examples=30)
@given(st.data(), weight_lists.filter(any), st.integers(1, 70))
def test_any_batch_is_within_a_row_of_its_share(data, weights, size):
    dataset = concat(*[7 + 11 * n for n in range(len(weights))])
    loader = mixed(dataset, weights, size, 10**6)
    iterator, seen, owed = iter(loader), [], np.zeros(len(weights))
    for _ in range(4):
        for batch in items(itertools.islice(iterator, 25)):
            assert distance(dataset, batch, weights) <= 1 + 1e-6
            assert not counts(dataset, batch)[np.equal(weights, 0)].any()
            owed += np.divide(weights, sum(weights)) * len(batch) - counts(dataset, batch)
            seen += batch
        assert abs(owed).max() < 4, "the rounding adds up"
        loader.remix(weights := data.draw(st.permutations(weights)))
        loader.batch_size = data.draw(st.integers(1, 70))
    assert_walks(dataset, seen)


@settings(max_examples=20)
@given(weight_lists.filter(any))
def test_in_torchs_loader_no_source_is_ever_a_row_from_its_share(weights):
    dataset = concat(*[5 + 40 * n for n in range(len(weights))])
    sampler = MixtureSampler(dataset, weights, 700)
    seen = [*sampler, *itertools.islice(sampler, 33), *sampler]
    sources = np.eye(len(weights))[np.searchsorted(dataset.cumulative_sizes, seen, "right")]
    assert abs((sources - np.divide(weights, sum(weights))).cumsum(0)).max() < 1
    assert len(seen) == 1433 and {type(index) for index in seen} == {int}
    assert_walks(dataset, seen)


def test_a_rare_source_gets_its_rows_though_the_weights_change_at_every_step():
    dataset, seen = concat(50, 50), []
    loader = mixed(dataset, [99, 1], 4, 2000)
    for step, (batch,) in enumerate(loader):
        loader.remix([99 + step * 1e-3, 1])
        seen += batch.tolist()
    assert counts(dataset, seen).tolist() == [1980, 20]


def test_large_sources_are_shuffled_anew_for_each_walk():
    dataset = concat(9000, 5000)
    seen = flat(mixed(dataset, [1, 1], 512, 36_000))
    assert_walks(dataset, seen)
    first, second = np.reshape([index for index in seen if index < 9000], (2, -1))
    assert abs(np.corrcoef([first, second, np.arange(9000)]) - np.eye(3)).max() < 0.05


@pytest.mark.parametrize("own_generator", [False, True])
def test_without_a_seed_the_batches_are_those_of_torchs_loader(own_generator):
    def run(kind):
        torch.manual_seed(5)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        dataset = concat(20, 9, 14, whole=Drawing(43))
        sampler = MixtureSampler(dataset, [5, 3, 2], generator=generator)
        loader = kind(dataset, 10, sampler=sampler)
        epochs = [rows(b[:2] for b in each) for each in (loader, loader)]
        sampler.weights = [1, 0, 1]
        # A program may make a loader for each epoch.
        epochs.append(rows(b[:2] for b in kind(dataset, 10, sampler=sampler)))
        return epochs, torch.rand(1).item()

    assert run(DataLoader) == run(TorchLoader)


def test_with_a_seed_the_stream_depends_on_it_alone():
    def stream(size, seed=0, **options):
        loader = mixed(concat(31, 12, whole=Drawing(43)), [0.71, 0.29], size, seed=seed, **options)
        return rows(loader) + rows(loader)

    assert stream(4) == stream(7) == stream(43, num_workers=1) != stream(4, seed=1)

    loader = mixed(dataset := concat(31, 12), [1, 1], 5)
    flat(loader)
    loader.seed = 3
    other = mixed(dataset, [1, 1], 5, seed=3)
    other.set_epoch(1)
    assert flat(loader) == flat(other)


def test_what_an_epoch_does_not_deliver_comes_in_the_next():
    dataset = concat(40, 23)
    loader = mixed(dataset, [2, 1], 6, 20, drop_last=True, num_workers=2)
    seen = flat(loader) + flat(itertools.islice(loader, 1))
    loader.set_epoch(9)
    seen += flat(loader)
    assert seen == flat(mixed(dataset, [2, 1], 6, 42))

    iterator = iter(loader)
    seen += flat([next(iterator)])
    next(iter(loader))  # a peek
    seen += flat(iterator) + flat(loader)
    assert seen == flat(mixed(dataset, [2, 1], 6, 78))


def test_put_back_takes_the_sources_back_across_a_remix():
    dataset = concat(40, 23)
    loader = mixed(dataset, [2, 1], 6, 60, with_info=True, num_workers=2)
    iterator = iter(loader)
    (first, _), (_, second) = next(iterator), next(iterator)
    loader.remix([0, 1])
    next(iterator)
    loader.put_back(second)
    loader.remix([2, 1])
    loader.batch_size = 4
    assert flat([first, *(batch for batch, _ in iterator)]) == flat(mixed(dataset, [2, 1], 6, 60))


def test_set_sampler_to_a_mixture_and_back():
    dataset = concat(12, 6)
    loader, sampler = DataLoader(dataset, 4, num_workers=2), MixtureSampler(dataset, [1, 1], 12)
    iterator, seen = iter(loader), []
    for _ in range(3):
        assert flat([next(iterator)]) == [0, 1, 2, 3]
        loader.set_sampler(sampler)
        seen += flat([next(iterator)])
        loader.remix([1, 0])
        seen += flat([next(iterator)])
        loader.set_sampler(range(18))
    assert counts(dataset, seen).tolist() == [18, 6]
    assert_walks(dataset, seen)


def test_exclusions_leave_the_shares_and_the_length():
    dataset, left_out = concat(60, 20, 10), list(range(55))
    loader = mixed(dataset, [2, 1, 1], 8, 160, num_workers=2)
    iterator = iter(loader)
    seen = flat([next(iterator)])
    loader.exclude(left_out)
    batches = items(itertools.islice(iterator, 9))
    assert {tuple(counts(dataset, batch)) for batch in batches} == {(4, 2, 2)}
    loader.exclude(range(80, 90))
    assert len(loader) == 20
    rest = items(iterator)
    assert len(rest) == 10 and all(distance(dataset, batch, [2, 1, 0]) < 1 for batch in rest)
    later = [index for batch in batches + rest for index in batch]
    assert set(later).isdisjoint(left_out)
    assert_walks(dataset, seen + later, left_out)

    with pytest.raises(ValueError, match="excluded whole"):
        loader.remix([0, 0, 1])
    loader.exclude(range(90))
    assert len(loader) == 0 and not list(loader)
    loader.revert([3])
    assert flat(loader) == [3] * 160


def test_a_substitute_is_of_the_same_source():
    bad = {*range(0, 30, 2), 31, 44}
    dataset = concat(30, 10, 10, whole=Numbers(50, bad))
    loader = mixed(dataset, [1, 4, 0], 5, 100, on_error="substitute", with_info=True)
    for (batch,), info in loader:
        assert (
            counts(dataset, batch.numpy()).tolist() == info.sources.bincount(minlength=3).tolist()
        )
        assert info.sources.bincount().tolist() == [1, 4] and bad.isdisjoint(batch.tolist())
    skipping = mixed(dataset, [1, 4, 0], 5, 100, on_error="skip")
    wanted = flat(mixed(concat(30, 10, 10), [1, 4, 0], 5, 100))
    assert flat(skipping) == [index for index in wanted if index not in bad]


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([1, -1, 0], ValueError, "index 1 is -1"),
        ([float("nan"), 1, 0], ValueError, "index 0 is nan"),
        ([float("inf"), 1, 0], ValueError, "index 0 is inf"),
        ([0, 0, 0], ValueError, "at least one"),
        ([1, 1], ValueError, "2 weights for a ConcatDataset of 3"),
        ([1, 1, 1], ValueError, "source 2 has no samples"),
        ({0: 1, 1: 1, 2: 0}, TypeError, "one for each source"),
        (["1", "1", "0"], TypeError, "real numbers"),
        (0.5, TypeError, "one for each source"),
    ],
)
def test_bad_weights_change_nothing(weights, error, message):
    dataset = concat(9, 9, 0)
    with pytest.raises(error, match=message):
        MixtureSampler(dataset, weights)
    loader = mixed(dataset, torch.tensor([2.0, 1, 0]), 3)
    iterator = iter(loader)
    seen = flat([next(iterator)])
    with pytest.raises(error, match=message):
        loader.remix(weights)
    with pytest.raises(error, match=message):
        loader.sampler.weights = weights
    assert seen + flat(iterator) == flat(mixed(dataset, [2, 1, 0], 3))


def test_what_does_not_fit_is_refused():
    dataset = concat(4, 5)
    sampler = MixtureSampler(dataset, [1, 1])
    with pytest.raises(TypeError, match="ConcatDataset, but got a Subset"):
        MixtureSampler(Subset(dataset, [0]), [1, 1])
    with pytest.raises(ValueError, match="num_samples should be a positive"):
        MixtureSampler(dataset, [1, 1], 0)
    with pytest.raises(TypeError, match="generator should be"):
        MixtureSampler(dataset, [1, 1], generator=0)
    with pytest.raises(ValueError, match="9 samples, but the loader's dataset has 10"):
        DataLoader(numbers(10), sampler=sampler)
    with pytest.raises(ValueError, match="Pass it as sampler="):
        DataLoader(dataset, batch_sampler=sampler)

    class Reversed(MixtureSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    for other in (None, Reversed(dataset, [1, 1])):
        with pytest.raises(TypeError, match="remix needs a MixtureSampler"):
            DataLoader(dataset, sampler=other).remix([1, 1])
    grouped = DataLoader(dataset, batch_sampler=BatchSampler(sampler, 3, False))
    grouped.remix([0, 1])
    assert min(flat(grouped)) == 4


def test_sources_are_those_of_any_concatenation():
    dataset = TransformedDataset(concat(2, 0, 3), lambda x: x)
    infos = [info for _, info in DataLoader(dataset, 4, with_info=True, pad_last=True)]
    assert [info.sources.tolist() for info in infos] == [[0, 0, 2, 2], [2] * 4]
    assert pickle.loads(pickle.dumps(infos[0])).sources.dtype == torch.int64
    assert next(iter(DataLoader(numbers(3), with_info=True)))[1].sources is None
    _, info = next(iter(mixed(dataset, [1, 0, 3], None, with_info=True)))
    assert info.sources.tolist() == [2]


@pytest.mark.parametrize("seed", [0, None])
def test_a_state_resumes_at_every_step(seed):
    dataset = concat(13, 5, 8)

    def run(loader, done, states):
        while done < 14:
            for batch, info in loader:
                yield batch[0].tolist(), info.epoch
                done += 1
                loader.remix([1 + done % 3, done % 2, 0.37])
                states.append(through_a_file(loader.state_dict()))
                if done == 14:
                    return

    options, states = {"seed": seed, "with_info": True, "num_workers": 2}, []
    whole = list(run(mixed(dataset, [1, 1, 1], 5, 23, **options), 0, states))
    for done, state in enumerate(states, 1):
        (resumed := mixed(dataset, [0, 1, 0], 5, 23, **options)).load_state_dict(state)
        assert resumed.state_dict()["weights"] == state["weights"]
        assert list(run(resumed, done, [])) == whole[done:]


def test_a_state_as_of_an_earlier_batch(monkeypatch):
    monkeypatch.setattr(mixture_keys, "KEPT_CHUNKS", 8)
    dataset = concat(13, 5, 8)
    loader, steps = mixed(dataset, [3, 1, 2], 4, 200, with_info=True), []
    for step in loader:
        steps.append(step)
        loader.remix([3 + len(steps) % 2 if len(steps) < 40 else 3, 1, 2])
    (resumed := mixed(dataset, [3, 1, 2], 4, 200)).load_state_dict(loader.state_dict(steps[44][1]))
    assert items(resumed) == items(batch for batch, _ in steps[45:])
    with pytest.raises(ValueError, match="no longer kept"):
        loader.state_dict(steps[0][1])


def test_another_world_size_gets_the_same_global_batches():
    dataset = concat(50, 17, 29)

    def ranks(world_size):
        shards = [(rank, world_size) for rank in range(world_size)]
        return [mixed(dataset, [3, 2.2, 1], 12 // world_size, distributed=s) for s in shards]

    def steps(loaders, count=None):
        for step, shards in enumerate(itertools.islice(zip(*loaders, strict=True), count)):
            yield flat(shards)
            for loader in loaders if step == 1 and count else ():
                loader.remix([1, 0.7, 4])

    (alone,), two, three = ranks(1), ranks(2), ranks(3)
    wanted = [*steps([alone], 8), *steps([alone])]
    seen = list(steps(two, 3))
    for loader in three:
        loader.load_state_dict(through_a_file(two[1].state_dict()))
    assert [*seen, *steps(three), *steps(three)] == wanted


def test_a_state_holds_a_few_numbers_for_each_source():
    def state(size):
        dataset = ConcatDataset([TensorDataset(torch.zeros(1).expand(size))] * 3)
        loader = mixed(dataset, [3, 2, 1], 60)
        assert len(list(itertools.islice(loader, 40))) == 40
        return loader.state_dict()

    assert (
        state(1000)["weights"]["places"] == state(10**10)["weights"]["places"] == [1200, 800, 400]
    )
    assert len(pickle.dumps(state(10**10))) < len(pickle.dumps(state(1000))) + 100 < 1000


def test_the_stream_and_the_place_that_saved_states_rely_on():
    loader = mixed(concat(5000, 7, 30), [5, 3.3, 2], 5, 20)
    assert items(loader) == [
        [733, 5000, 1376, 5027, 4090],
        [5006, 2025, 5001, 1336, 5007],
        [1840, 5005, 1909, 5004, 5021],
        [14, 5003, 3555, 5020, 2542],
    ]
    assert loader.state_dict()["weights"] == {
        "source_weights": [5, 3.3, 2],
        "source_sizes": [5000, 7, 30],
        "seed": 1279368494785126216,
        "loader_seed": 0,
        "places": [10, 6, 4],
        "credit": [-2099184480, 2938858260, -839673780],
    }


def test_a_state_of_other_sources_is_refused():
    loader = mixed(concat(6, 4), [1, 1], 5)
    flat(loader)
    state, other = loader.state_dict(), mixed(concat(4, 6), [1, 1], 5)
    with pytest.raises(ValueError, match=r"sources of \[6, 4\] samples, and these have \[4, 6\]"):
        other.load_state_dict(state)
    assert flat(other) == flat(mixed(concat(4, 6), [1, 1], 5))
    with pytest.raises(ValueError, match="needs a MixtureSampler"):
        DataLoader(numbers(10)).load_state_dict(state)


def test_the_sampler_saves_its_own_place():
    dataset = concat(13, 5)
    sampler, resumed = MixtureSampler(dataset, [2, 1]), MixtureSampler(dataset, [1, 1])
    list(sampler)
    iterator = iter(sampler)
    list(itertools.islice(iterator, 7))
    resumed.load_state_dict(through_a_file(sampler.state_dict()))
    assert [list(resumed), list(resumed)] == [list(iterator), list(sampler)]
    with pytest.raises(ValueError, match="does not fit this sampler"):
        MixtureSampler(concat(5, 13), [1, 1]).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize(
    "duplicate", [clone, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_on_from_the_same_place_by_itself(duplicate, seed):
    loader = mixed(concat(30, 11), [1, 1], 4, 16, seed=seed)
    flat(loader)
    loader.remix([1, 3])
    twin = duplicate(loader)
    assert flat(twin) == flat(loader)
    twin.remix([1, 0])
    assert counts(loader.dataset, flat(loader)).tolist() == [4, 12]


def test_upgrade_goes_on_where_torchs_loader_stopped():
    dataset = concat(30, 11)
    theirs = TorchLoader(dataset, 4, sampler=MixtureSampler(dataset, [1, 1], 20))
    assert_walks(dataset, flat(theirs) + flat(upgrade(theirs)) + flat(clone(theirs, batch_size=3)))


def test_a_resumed_loader_still_follows_the_samplers_weights():
    dataset = concat(100, 100)
    saving, resumed = (mixed(dataset, [1, 1], 10, 20) for _ in range(2))
    saving.sampler.weights = [3, 7]
    list(saving)
    resumed.load_state_dict(through_a_file(saving.state_dict()))
    for weights in [3, 7], [9, 1]:
        if weights == [9, 1]:
            saving.sampler.weights = resumed.sampler.weights = weights
        epoch = [batch.tolist() for (batch,) in resumed]
        assert [counts(dataset, batch).tolist() for batch in epoch] == [weights] * 2
        assert epoch == [batch.tolist() for (batch,) in saving]
