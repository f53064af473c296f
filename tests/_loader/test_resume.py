"""Saving a loader's state, and going on from it."""

import copy
import itertools
import random
import time

import numpy as np
import pytest
import torch
from helpers import (
    TESTS,
    Drawing,
    Numbers,
    Stream,
    flat,
    items,
    numbers,
    rows,
    run_ranks,
    run_script,
    seed_all,
    through_a_file,
)
from torch.utils import data
from vision import cifar, recipe

from liveloader import DataLoader, RandomIdentitySampler


@pytest.mark.slow
def test_a_new_process_goes_on_bit_for_bit_from_every_batch(tmp_path):
    saved = {}
    for name, dataset in (("drawing", Drawing(18)), ("fused", cifar(recipe(), count=18))):
        loader, states, batches = DataLoader(dataset, 4, True, seed=3, num_workers=2), [], []
        for _ in range(2):
            for batch in loader:
                batches.append(batch)
                states.append((loader.state_dict(), len(rows(batches))))
        saved[name] = states, torch.tensor(rows([*batches, *loader]), dtype=torch.float64)
    torch.save(saved, tmp_path / "saved.pt")
    script = """
        import torch
        from helpers import Drawing, rows
        from liveloader import DataLoader
        from vision import cifar, recipe

        for name, (states, stream) in torch.load("saved.pt", weights_only=True).items():
            for step, (state, done) in enumerate(states):
                dataset = Drawing(18) if name == "drawing" else cifar(recipe(), count=18)
                loader = DataLoader(dataset, 7, True, num_workers=step % 2)
                loader.load_state_dict(state)
                rest = rows(loader)
                assert rest == stream[done : done // 18 * 18 + 18].tolist(), (name, step)
                if name == "drawing" and not loader.num_workers:
                    assert dataset.read == [row[0] for row in rest]
                print(len(rest), end=" ")
    """
    assert run_script(tmp_path, script) == "14 10 6 2 18 " * 4


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(random.getrandbits(32))

    def __iter__(self):
        return iter(self.rng.permutation(20).tolist())


class Stateful(data.Sampler):
    """Resumes by itself, and could not be replayed."""

    def __init__(self):
        self.left, self.resumed = [], False

    def __iter__(self):
        if not self.resumed:
            self.left = random.SystemRandom().sample(range(20), 20)
        self.resumed = False
        while self.left:
            yield self.left.pop()

    def state_dict(self):
        return {"left": np.array(self.left, np.int64)}

    def load_state_dict(self, state):
        self.left = state["left"].tolist()
        self.resumed = bool(self.left)


class Groups:
    def __iter__(self):
        order = np.random.permutation(20).tolist()
        return iter([order[:2], order[2:9], order[9:10], order[10:]])


class StatefulGroups(Stateful):
    def __iter__(self):
        keys = super().__iter__()
        return ([key, next(keys)] for key in keys)


class LazyGroups:
    """It shuffles when its first group is asked for, which is after the base seed is drawn."""

    def __iter__(self):
        yield from (group.tolist() for group in torch.randperm(20).split(3))


def batches_as_keys(generator=None):
    keys = data.BatchSampler(data.RandomSampler(range(20), generator=generator), 3, False)
    return {"batch_size": None, "sampler": keys, "generator": generator}


def third_epoch():
    sampler = data.DistributedSampler(range(20), 1, 0)
    sampler.set_epoch(random.randrange(1000))
    return sampler


SAMPLING = {
    "sequential": lambda: {"batch_size": 3},
    "shuffle": lambda: {"batch_size": 3, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(20), 20)},
    "distributed": lambda: {"batch_size": 3, "sampler": third_epoch()},
    "own generator": lambda: {"batch_size": 3, "sampler": OwnGenerator()},
    "stateful": lambda: {"batch_size": 3, "sampler": Stateful()},
    "groups": lambda: {"batch_sampler": Groups()},
    "stateful groups": lambda: {"batch_sampler": StatefulGroups()},
    "lazy groups": lambda: {"batch_sampler": LazyGroups()},
    "batches as keys": batches_as_keys,
    "batches as keys, one generator": lambda: batches_as_keys(torch.Generator()),
}


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
@pytest.mark.filterwarnings("error")
def test_the_remaining_indices_are_exact(sampling, workers, seed):
    loader = DataLoader(numbers(20), num_workers=workers, seed=seed, **sampling())
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(through_a_file(loader.state_dict()))
        torch.rand(3), np.random.rand(), random.random()
    for step, state in enumerate(states, start=1):
        seed_all(step)
        resumed = DataLoader(numbers(20), with_info=True, **sampling())
        resumed.load_state_dict(state)
        if step == 2:  # a state that is saved again before it is used, and after a batch
            resumed.load_state_dict(resumed.state_dict())
            assert items([next(iter(resumed))[0]]) == items(batches[2:3])
            resumed.load_state_dict(resumed.state_dict())
            step += 1
        got = list(resumed)
        if step < len(states):
            assert items(batch for batch, _ in got) == items(batches[step:])
        else:
            assert (len(flat(batch for batch, _ in got)), got[0][1].epoch) == (20, 1)


@pytest.mark.parametrize("name", ["generator", "own generator"])
@pytest.mark.parametrize("steps", [2, 7])
def test_a_generator_goes_on_into_later_epochs(name, steps):
    loader = DataLoader(numbers(20), **SAMPLING[name]())
    iterator = iter(loader)
    list(itertools.islice(iterator, steps))
    state = loader.state_dict()
    wanted = [epoch for epoch in (flat(iterator), flat(loader), flat(loader)) if epoch]
    resumed = DataLoader(numbers(20), **SAMPLING[name]())
    resumed.load_state_dict(state)
    assert [flat(resumed) for _ in wanted] == wanted


@pytest.mark.parametrize("key", [int, str])
def test_a_replay_that_goes_differently_is_refused(key):
    class Unrepeatable:
        def __init__(self):
            self.rng = random.SystemRandom()

        def __iter__(self):
            return map(key, self.rng.sample(range(99), 99))

    loader = DataLoader({key(n): (n,) for n in range(99)}, 9, sampler=Unrepeatable())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    iterator = iter(loader)
    with pytest.raises(RuntimeError, match="did not repeat"):
        next(iterator)
    assert len(flat(iterator)) == 90


def seeded(**options):
    return DataLoader(numbers(12), 4, shuffle=True, seed=1, **options)


def epochs(count):
    loader = seeded()
    return [flat(loader) for _ in range(count)]


@pytest.mark.parametrize("told", [None, 1])
@pytest.mark.parametrize(("steps", "wanted"), [(1, (1, 4)), (3, (2, 0))])
def test_set_epoch_after_loading(steps, wanted, told):
    loader = seeded()
    list(loader)
    list(itertools.islice(loader, steps))
    resumed = seeded()
    resumed.load_state_dict(loader.state_dict())
    assert len(resumed) == 3
    if told is not None:
        resumed.set_epoch(told)
    assert flat(resumed) == epochs(3)[wanted[0]][wanted[1] :]


def test_setting_another_epoch_drops_the_loaded_place():
    loader = seeded()
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(2)
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == epochs(3)[2]


def test_several_unfinished_iterators_need_after():
    loader = seeded(with_info=True)
    first, second = iter(loader), iter(loader)
    (_, info), _ = next(first), next(second)
    next(first)
    with pytest.raises(RuntimeError, match="after=info"):
        loader.state_dict()
    with pytest.raises(ValueError, match="this loader"):
        seeded().state_dict(after=info)
    resumed = seeded()
    resumed.load_state_dict(loader.state_dict(after=info))
    assert flat(resumed) == epochs(1)[0][4:]


def test_batches_delivered_out_of_turn_are_not_repeated():
    loader = DataLoader(Numbers(20, slow=[0]), 2, num_workers=2, in_order=False)
    iterator = iter(loader)
    delivered = flat(itertools.islice(iterator, 3))
    resumed = DataLoader(numbers(20), 3)
    resumed.load_state_dict(loader.state_dict())
    iterator._workers[0].kill()
    assert sorted(delivered + flat(resumed)) == list(range(20))


def test_far_into_a_huge_epoch():
    class Huge(Numbers):
        def __getitem__(self, index):
            return (index,)

    loader = DataLoader(Huge(10**12), 4, shuffle=True, seed=0)
    iterator = iter(loader)
    next(iterator)
    loader.exclude([5])
    resumed = DataLoader(Huge(10**12), 4, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert len(resumed) == 10**12 // 4
    assert items([next(iter(resumed))]) == items([next(iterator)])


def test_loading_restores_edits_and_never_the_batch_size():
    loader = DataLoader(numbers(6), 2)
    loader.exclude([0])
    with_edits, without = loader.state_dict(), loader.state_dict(edits=False)
    other = DataLoader(numbers(6), 5)
    other.exclude([1])
    other.load_state_dict(without)
    assert items(other) == [[0, 2, 3, 4, 5]]
    other.load_state_dict({**with_edits, "_iterator_finished": False})
    assert items(other) == [[1, 2, 3, 4, 5]]


def damaged(state):
    state["edits"][0]["indices"][0] += 1
    return state


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda state: DataLoader(numbers(13)).state_dict(), "length 13.*has 12"),
        (lambda state: {**state, "version": 99}, "newer.*Upgrade"),
        (lambda state: {**state, "version": "1"}, "damaged"),
        (lambda state: {**state, "position": 5}, "damaged"),
        (lambda state: {**state, "progress": object()}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "epoch"}, "damaged.*epoch"),
        (damaged, "damaged"),
        (lambda state: {"model": state}, "state_dict.*model"),
        (lambda state: None, "NoneType"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(spoil, named):
    source = DataLoader(numbers(12), 4, shuffle=True, seed=9)
    source.exclude([1])
    next(iter(source))
    loader = seeded()
    iterator = iter(loader)
    with pytest.raises(ValueError, match=named):
        loader.load_state_dict(spoil(copy.deepcopy(source.state_dict())))
    assert [flat(iterator), flat(loader)] == epochs(2)


def test_a_state_of_another_order_is_refused():
    source = seeded()
    next(iter(source))
    with pytest.raises(ValueError, match="same shuffle or sampler"):
        DataLoader(numbers(12)).load_state_dict(source.state_dict())


class Resumable(data.IterableDataset):
    def __init__(self):
        self.start = self.next = 0

    def __iter__(self):
        info = data.get_worker_info()
        self.next, self.start = self.start, 0
        while self.next < 11:
            self.next += 1
            yield self.next - 1 + 100 * (info.id if info else 0), torch.rand(())

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Resumable, lambda: Stream(22, noisy=True)], ids=["own", "replay"])
def test_a_stream_resumes(make, workers, recwarn):
    loader = DataLoader(make(), 4, num_workers=workers, seed=0)
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        loader.batch_size = 3
        states.append(through_a_file(loader.state_dict()))
    following = rows(loader)
    for step, state in enumerate(states, start=1):
        resumed = DataLoader(make(), 3, num_workers=workers)
        resumed.load_state_dict(state)
        assert rows(resumed) == (rows(batches[step:]) or following)
    assert any("read again" in str(w.message) for w in recwarn) == (make is not Resumable)
    with pytest.raises(ValueError, match=f"num_workers={workers}"):
        DataLoader(make(), 3, num_workers=1).load_state_dict(states[0])


def test_states_of_format_version_1_always_load():
    """Never write this fixture again: users hold states like these."""
    saved = torch.load(TESTS / "fixtures" / "states-v1.pt", weights_only=True)
    table = data.TensorDataset(torch.arange(5000.0).view(-1, 1), torch.arange(5000))
    loaders = {
        "edited": DataLoader(table, 50, shuffle=True),
        "short": DataLoader(Drawing(10), 4, shuffle=True),
        "unseeded": DataLoader(numbers(10), 4, shuffle=True),
        "replayed": DataLoader(numbers(10), 4, sampler=data.SubsetRandomSampler(range(10))),
        "stream": DataLoader(Resumable(), 4),
    }
    assert set(saved) == set(loaders)
    for name, loader in loaders.items():
        assert saved[name]["state"]["version"] == 1
        loader.load_state_dict(saved[name]["state"])
        assert rows([next(iter(loader))]) == saved[name]["next batch"]


def version_2_loaders():
    table = data.TensorDataset(torch.arange(30), torch.arange(30) % 5)
    samplers = {
        "identities": RandomIdentitySampler(table, 4, 2),
        "replacing": data.WeightedRandomSampler([1.0] * 30, 30),
        "not replacing": data.WeightedRandomSampler([1.0] * 30, 30, replacement=False),
    }
    return {name: DataLoader(table, 4, sampler=each) for name, each in samplers.items()}


def test_states_of_format_version_2_always_load():
    """Never write this fixture again either."""
    saved = torch.load(TESTS / "fixtures" / "states-v2.pt", weights_only=True)
    for name, loader in version_2_loaders().items():
        loader.load_state_dict(saved[name]["state"])
        assert rows(loader) == saved[name]["rest"] != []


def test_a_peek_that_is_still_held():
    loader = seeded()
    peek = iter(loader)
    next(peek)
    list(loader)
    loader.batch_size = 12
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="only a peek"):
        assert loader.state_dict()["epoch"] == 0
    del peek
    assert loader.state_dict()["epoch"] == 2


@pytest.mark.parametrize("name", ["generator", "own generator"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("begun", [False, True])
def test_a_state_from_just_before_an_epochs_first_batch(name, workers, begun):
    loader, resumed = (DataLoader(numbers(20), **SAMPLING[name](), **workers) for _ in range(2))
    list(loader)
    upcoming = iter(loader) if begun else loader
    resumed.load_state_dict(loader.state_dict())
    resumed.load_state_dict(resumed.state_dict())
    assert [flat(resumed), flat(resumed)] == [flat(upcoming), flat(loader)]


@pytest.mark.parametrize("seed", [None, 0])
def test_an_epoch_in_which_the_dataset_grew(seed):
    dataset = [(i,) for i in range(8)]
    loader = DataLoader(dataset, 4, shuffle=True, seed=seed)
    iterator = iter(loader)
    next(iterator)
    dataset += dataset[:4]
    resumed = DataLoader(dataset, 4, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert (flat(resumed), len(flat(resumed))) == (flat(iterator), 12)


def test_the_error_budget_goes_on():
    loader = DataLoader(Numbers(8, bad=[0, 7]), 4, on_error="skip", max_errors=1)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="max_errors"):
        list(loader)


@pytest.mark.filterwarnings("ignore:.*read again")
def test_a_stream_is_replayed_past_its_errors_and_must_be_long_enough():
    class Stumbles(data.IterableDataset):
        count = 12

        def __iter__(self):
            return map(Numbers(12, bad=[4]).__getitem__, range(self.count))

    loader = DataLoader(Stumbles(), 3)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(ValueError):
        next(iterator)
    next(iterator)
    state, rest = loader.state_dict(), items(iterator)
    loader.load_state_dict(state)
    assert items(loader) == rest == [[8, 9, 10], [11]]
    loader.dataset.count = 3
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="before the place"):
        list(loader)


@pytest.mark.parametrize("state_dict", [lambda self: 1 / 0, lambda self: {"a": (x for x in ())}])
def test_a_state_dict_that_fails_does_not_stop_the_epoch(state_dict):
    loader = DataLoader(
        type("Broken", (Resumable,), {"state_dict": state_dict})(), 4, num_workers=1
    )
    assert items([next(iter(loader))]) == [[0, 1, 2, 3]]
    with pytest.warns(UserWarning, match="read again"):
        loader.load_state_dict(loader.state_dict())
    assert flat(loader) == list(range(4, 11))


@pytest.mark.filterwarnings("error")
def test_a_stream_saved_before_any_state_of_its_own_applies():
    loader = DataLoader(Resumable(), 4, num_workers=1)
    iterator = iter(loader)
    time.sleep(0.5)  # the worker reads past the smaller batch that follows
    loader.batch_size = 2
    next(iterator)
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == list(range(2, 11))


def test_a_released_state_of_a_lazy_batch_sampler_resumes_its_own_shuffle():
    """Never write this fixture again."""
    saved = torch.load(TESTS / "fixtures" / "state-lazy-groups.pt", weights_only=True)
    loader = DataLoader(numbers(20), batch_sampler=LazyGroups())
    loader.load_state_dict(saved["state"])
    assert flat(loader) == saved["rest"] != []


def test_a_sharded_samplers_state_is_refused_on_another_world_size():
    def make(world_size):
        return DataLoader(numbers(40), 2, sampler=data.DistributedSampler(range(40), world_size, 1))

    loader = make(2)
    next(iter(loader))
    with pytest.raises(ValueError, match="over 2 ranks, and this one's has 4"):
        make(4).load_state_dict(loader.state_dict())


class ByEpoch(data.Dataset):
    """It and its sampler take their epoch under a name that we cannot know."""

    number = 0

    def set_epoch(self, epoch):
        self.number = epoch

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (index + 100 * self.number,)

    def __iter__(self):
        return iter(np.random.default_rng(self.number).permutation(12).tolist())


def test_loading_repeats_the_last_set_epoch():
    loader, resumed = (DataLoader(ByEpoch(), 4, sampler=ByEpoch()) for _ in range(2))
    loader.set_epoch(3)
    iterator = iter(loader)
    next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(iterator)


class ShuffledStream(data.IterableDataset):
    def __init__(self, shuffle, lazily=False):
        self.shuffle, self.lazily = shuffle, lazily

    def __iter__(self):
        info = data.get_worker_info()
        own = list(range(info.id, 24, info.num_workers) if info else range(24))
        if not self.lazily:
            self.shuffle(own)
        return self.samples(own)

    def samples(self, own):
        if self.lazily:
            self.shuffle(own)
        for number in own:
            yield number, torch.rand(()), "constant"


@pytest.mark.filterwarnings("ignore:.*read again")
@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_an_unseeded_stream_that_shuffles_resumes_in_a_later_epoch(workers, lazily):
    loader, resumed = (
        DataLoader(ShuffledStream(np.random.shuffle, lazily), 4, **workers) for _ in range(2)
    )
    list(loader)
    iterator = iter(loader)
    for _ in range(3):
        torch.rand(1), np.random.rand()
        next(iterator)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert flat(resumed) == flat(iterator)


@pytest.mark.filterwarnings("ignore:.*read again")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_repeat_its_order_is_refused(workers):
    loader = DataLoader(ShuffledStream(random.SystemRandom().shuffle), 10, num_workers=workers)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="repeat some samples and miss others"):
        list(loader)


class KeepsItsStart(Resumable):
    def __iter__(self):
        for self.next in range(self.start + 1, 12):  # noqa: B020
            yield (self.next - 1,)


@pytest.mark.parametrize("kind", [Resumable, KeepsItsStart])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_loaded_state_holds_for_one_epoch(kind, workers):
    loader, resumed = (DataLoader(kind(), 4, **workers) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [len(flat(resumed)) for _ in range(3)] == [7, 11, 11]


@pytest.mark.slow
def test_a_streams_state_from_two_ranks_is_refused_on_another_number(tmp_path, monkeypatch):
    script = """
        import os, torch
        from helpers import Stream
        from liveloader import DataLoader

        torch.distributed.init_process_group("gloo")
        del os.environ["WORLD_SIZE"]
        loader = DataLoader(Stream(20), 4)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        torch.save(loader.state_dict(), "state.pt")
    """
    run_ranks(tmp_path, script)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match=r"on 2 ranks.*there are 4"):
        DataLoader(Stream(20), 4).load_state_dict(torch.load(tmp_path / "0" / "state.pt"))
