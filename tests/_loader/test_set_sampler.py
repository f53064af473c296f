"""`set_sampler`. The state machines combine it with everything else."""

import pickle
import threading

import pytest
import torch
from helpers import Drawing, Numbers, Stream, flat, items, numbers, rows, through_a_file
from torch.utils import data as stock

from liveloader import DataLoader, RandomIdentitySampler, clone


class Pairs(stock.Sampler):
    """A sampler of the user's that is made for one batch size."""

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        return iter(range(12))


def begun(loader, steps=1):
    iterator = iter(loader)
    for _ in range(steps):
        next(iterator)
    return iterator


def test_the_next_batch_begins_the_new_pass(counting):
    loader, seen = counting(20, 4, with_info=True), []
    loader.exclude([17])
    for batch, info in loader:
        seen.append((batch[0].tolist(), info.epoch, info.position))
        if len(seen) == 2:
            loader.set_sampler([19, 18, 17, 0, 1, 2], batch_size=3)
            assert len(loader) == 4
    assert seen[2:] == [([19, 18, 0], 0, 12), ([1, 2], 0, 14)]
    assert (len(loader), flat(batch for batch, _ in loader)) == (2, [19, 18, 0, 1, 2])


@pytest.mark.parametrize("steps", [0, 3])
def test_before_the_first_batch_and_after_the_last(counting, steps):
    loader = counting(6, 2)
    iterator = begun(loader, steps)
    loader.set_sampler([5, 4, 3])
    assert (len(iterator), items(iterator)) == (steps + 2, [[5, 4], [3]])


@pytest.mark.parametrize("persistent", [False, True])
def test_no_worker_restarts_between_samplers_and_batch_samplers(persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "drop_last": True}
    loader = DataLoader(Numbers(20), 4, **options)
    iterator = begun(loader)
    pids = [worker.pid for worker in iterator._workers]
    loader.set_sampler(batch_sampler=[[1], [2, 3, 4]])
    assert (loader.batch_size, loader.drop_last, len(loader)) == (None, False, 3)
    assert items([next(iterator), next(iterator)]) == [[1], [2, 3, 4]]
    loader.set_sampler(range(5), batch_size=2)
    assert items([next(iterator), next(iterator)]) == [[0, 1], [2, 3]]
    assert [worker.pid for worker in iterator._workers] == pids
    assert next(iterator, None) is None
    if persistent:
        loader.set_sampler(range(8))
        assert [worker.pid for worker in iter(loader)._workers] == pids
    loader.close()


def test_between_epochs_it_is_a_loader_made_with_that_sampler():
    def sampler():
        return stock.SubsetRandomSampler(range(5, 20))

    loader = DataLoader(Drawing(20), 4, shuffle=True)
    loader.set_sampler(sampler(), batch_size=6)
    epochs = []
    copies = clone(loader), pickle.loads(pickle.dumps(loader))
    for each in (stock.DataLoader(Drawing(20), 6, sampler=sampler()), loader, *copies):
        torch.manual_seed(0)
        epochs.append([(batch[0].tolist(), batch[1].tolist()) for batch in each])
    assert epochs[1:] == epochs[:1] * 3


def test_a_loader_without_batches():
    loader = DataLoader(numbers(4), None)
    iterator = begun(loader)
    loader.set_sampler([3, 2])
    assert items(iterator) == [3, 2]
    with pytest.raises(ValueError, match="batch_size=None"):
        loader.set_sampler([0], batch_size=2)


def test_under_a_seed_each_pass_has_its_own_draws_whatever_the_workers_and_sizes():
    def passes(size, workers):
        loader = DataLoader(Drawing(12), size, True, num_workers=workers, seed=1)
        iterator = iter(loader)
        first = rows([next(iterator) for _ in range(12 // size)])
        loader.set_sampler(loader.sampler)
        return first, rows(iterator)

    first, second = passes(3, 0)
    assert (first, second) == passes(4, 2)
    assert [row[0] for row in first] != [row[0] for row in second]
    assert not {row[1] for row in first} & {row[1] for row in second}


def test_weights_belong_to_their_sampler():
    loader = DataLoader(numbers(4), 4, sampler=stock.WeightedRandomSampler([1] * 4, 64))
    loader.reweight([0, 1, 2], 0)
    loader.set_sampler(loader.sampler, batch_size=8)
    iterator = begun(loader)
    assert set(flat([next(iterator)])) == {3}
    loader.set_sampler(stock.WeightedRandomSampler([1, 1, 0, 0], 64))
    loader.reweight([0], 0)
    assert flat(iterator) == [1] * 64


def test_identity_batches_of_a_fixed_number():
    dataset = stock.TensorDataset(torch.arange(24), torch.arange(24) % 6)
    loader = DataLoader(dataset, 5)
    iterator = begun(loader, 2)
    loader.set_sampler(RandomIdentitySampler(dataset, 4, 2, num_batches=3), batch_size=4)
    assert len(loader) == 5
    assert [bool(y[0] == y[1] != y[2] == y[3]) for _, y in iterator] == [True] * 3


def test_after_putting_a_batch_back_and_not_before():
    loader = DataLoader(numbers(12), 6, sampler=Pairs(6), with_info=True)
    iterator = begun(loader)
    loader.put_back()
    loader.set_sampler(Pairs(3), batch_size=3)
    infos = [next(iterator)[1] for _ in range(2)]
    assert [info.position for info in infos] == [3, 6]
    loader.set_sampler([7])
    for given in None, *infos:
        with pytest.raises(ValueError, match="set_sampler"):
            loader.put_back(given)
    with pytest.raises(ValueError, match="has been replaced"):
        loader.state_dict(after=infos[0])
    assert loader.state_dict(after=infos[1])["checksum"] == loader.state_dict()["checksum"]
    assert flat(batch for batch, _ in iterator) == [7]


@pytest.mark.parametrize("steps", [0, 1])
def test_a_state_resumes_with_that_sampler_and_with_no_other(steps):
    def make():
        return DataLoader(Drawing(20), 3, sampler=stock.SubsetRandomSampler(range(10)), seed=2)

    loader, new = make(), stock.SubsetRandomSampler(range(10, 20))
    iterator = begun(loader, 2)
    loader.set_sampler(new)
    for _ in range(steps):
        next(iterator)
    state, resumed = through_a_file(loader.state_dict()), make()
    assert (state["version"], state["position"]) == (2, 6 + 3 * steps)
    with pytest.raises(ValueError, match=r"other indices.*Call set_sampler"):
        resumed.load_state_dict(state)
    with pytest.raises(ValueError, match="SubsetRandomSampler, and this loader has a Random"):
        DataLoader(Drawing(20), 3, True).load_state_dict(state)
    resumed.set_sampler(new)
    resumed.load_state_dict(state)
    assert len(resumed) == len(loader) == 6
    assert (rows(resumed), rows(resumed)) == (rows(iterator), rows(loader))


@pytest.mark.filterwarnings("error")
def test_a_state_from_between_epochs_warns_unless_a_sampler_is_set_again():
    loader = DataLoader(numbers(6), 2)
    next(iter(loader))
    loader.set_sampler([1, 0])
    state = loader.state_dict()
    assert (state["epoch"], state["finished"]) == (1, True)
    forgetful, careful = (DataLoader(numbers(6), 2) for _ in range(2))
    forgetful.load_state_dict(state)
    with pytest.warns(UserWarning, match="call set_sampler again"):
        iter(forgetful)
    careful.load_state_dict(state)
    careful.set_sampler([2, 3])
    assert flat(careful) == [2, 3]


def test_a_loaded_epoch_goes_on_with_the_new_pass():
    loader = DataLoader(numbers(6), 2, with_info=True)
    begun(loader)
    loader.load_state_dict(loader.state_dict())
    loader.set_sampler([5])
    assert len(loader) == 2
    assert [(info.epoch, info.position, x.tolist()) for (x,), info in loader] == [(0, 3, [5])]


def test_from_another_thread_while_next_is_under_way():
    reading, done = threading.Event(), threading.Event()

    class Waiting(Numbers):
        def __getitem__(self, index):
            if index == 2:
                reading.set()
                done.wait(30)
            return super().__getitem__(index)

    loader = DataLoader(Waiting(8), 2)
    thread = threading.Thread(
        target=lambda: (reading.wait(30), loader.set_sampler([7, 6, 5]), done.set())
    )
    thread.start()
    assert items(loader) == [[0, 1], [7, 6], [5]]
    thread.join()


def identities(size):
    return RandomIdentitySampler(range(12), size, 2, labels=[0, 1, 2] * 4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {}, "pass one of them"),
        ({"sampler": [0], "batch_sampler": [[0]]}, {}, "pass one of them"),
        ({"sampler": 3}, {}, "iterable"),
        ({"sampler": map(int, "x")}, {}, "invalid literal"),
        ({"sampler": [0], "batch_size": 0}, {}, "positive integer"),
        ({"batch_sampler": [[0]], "batch_size": 1}, {}, "leave batch_size=1 out"),
        ({"batch_sampler": [[0]]}, {"pad_last": True}, "pad_last"),
        ({"sampler": Pairs(6)}, {}, "use batch_size=4: the Pairs .* for batch_size=6"),
        ({"sampler": identities(6), "batch_size": 2}, {}, "arranges batches of 6"),
        ({"batch_sampler": identities(4)}, {}, "Pass it as sampler="),
        ({"sampler": identities(6), "batch_size": 6}, {}, "only 2"),
        ({"sampler": stock.RandomSampler(range(12))}, {"distributed": (0, 1)}, "same seed="),
    ],
)
def test_bad_arguments_change_nothing(arguments, options, message):
    loader = DataLoader(numbers(12), 4, **options)
    loader.exclude([2, 5, 8, 11])
    iterator, before = begun(loader), (loader.sampler, loader.batch_sampler, loader.batch_size)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.set_sampler(**arguments)
    assert (loader.sampler, loader.batch_sampler, loader.batch_size) == before
    assert loader.state_dict()["checksum"] == state["checksum"]
    assert items(iterator) == [[6, 7, 9, 10]]


def test_other_refusals():
    class Repeating(DataLoader):
        _index_sampler = property(lambda self: [[0], [0]])

    with pytest.raises(ValueError, match="can be indexed"):
        DataLoader(Stream(4)).set_sampler([0])
    with pytest.raises(ValueError, match="no batch size to keep"):
        DataLoader(numbers(4), batch_sampler=[[0]]).set_sampler([0])
    with pytest.raises(ValueError, match="computes its own"):
        Repeating(numbers(4)).set_sampler([0], batch_size=1)
    (loader := DataLoader(numbers(4))).set_sampler([0])
    for name in "sampler", "batch_sampler":
        with pytest.raises(ValueError, match="should not be set after"):
            setattr(loader, name, [0])


def test_losing_a_ranks_share_warns():
    loader = DataLoader(numbers(8), sampler=stock.DistributedSampler(range(8), 2, 0))
    with pytest.warns(UserWarning, match="all ranks would get the same samples"):
        loader.set_sampler(range(8))
