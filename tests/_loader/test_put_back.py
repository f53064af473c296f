"""`put_back`. The state machines combine it with everything else."""

import itertools
import threading
from collections import UserDict

import pytest
import torch
from helpers import Drawing, Numbers, Stream, flat, items, numbers, rows, through_a_file
from torch.utils.data import IterableDataset, TensorDataset, WeightedRandomSampler

from liveloader import DataLoader, Negatives, RandomIdentitySampler
from liveloader._plan.orders import sampler as sampler_orders


def halving(loader, limit=4):
    """The batches that are kept by a loop that has memory for `limit` rows."""
    kept = []
    for batch in loader:
        if len(batch[0]) > limit:
            loader.put_back()
            loader.batch_size //= 2
        else:
            kept.append(batch)
    return kept


def pids(iterator):
    return [worker.pid for worker in iterator._workers]


def test_halving_until_a_batch_fits(counting):
    loader = counting(24, 16, shuffle=True)
    kept = items(halving(loader))
    assert [len(batch) for batch in kept] == [4] * 6
    assert sorted(itertools.chain(*kept)) == list(range(24))
    assert len(loader) == 6


def test_the_last_batch_of_an_epoch(counting):
    loader = counting(24, 16)
    iterator = iter(loader)
    assert [len(next(iterator)[0]) for _ in range(2)] == [16, 8]
    loader.put_back()
    loader.batch_size = 4
    assert (len(loader), len(iterator), loader.state_dict()["finished"]) == (3, 3, False)
    assert items(iterator) == [[16, 17, 18, 19], [20, 21, 22, 23]]


@pytest.mark.parametrize("workers", [0, 1, 2])
@pytest.mark.filterwarnings("error")
def test_a_streams_latest_batch(workers):
    sized = type("Sized", (Stream,), {"__len__": lambda self: self.count})
    loader = DataLoader(sized(24), 16, num_workers=workers)
    assert len(loader) == 2
    assert sorted(flat(halving(loader))) == list(range(24))


@pytest.mark.parametrize(
    ("sample", "take"),
    [
        (lambda n: {"n": n}, lambda each: each.pop("n")),
        (lambda n: {"ids": [n]}, lambda each: each.pop("ids").pop()),
        (lambda n: UserDict(ids=[n]), lambda each: each.pop("ids").pop()),
        (lambda n: (0, {"n": n}), lambda each: each[1].pop("n")),
    ],
)
def test_a_stream_keeps_its_samples_from_the_collate_function(sample, take):
    class Records(IterableDataset):
        def __iter__(self):
            return map(sample, range(8))

    loader = DataLoader(Records(), 8, collate_fn=lambda all: [list(map(take, all))])
    assert halving(loader) == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]


@pytest.mark.parametrize("workers", [0, 2])
def test_under_a_seed_the_samples_are_the_same_again(workers):
    wanted = rows(DataLoader(Drawing(24), 24, True, seed=3))
    assert rows(halving(DataLoader(Drawing(24), 16, True, num_workers=workers, seed=3))) == wanted


@pytest.mark.parametrize("dataset", [Numbers(24), Stream(24)])
def test_no_worker_restarts(dataset):
    loader = DataLoader(dataset, 4, num_workers=2)
    iterator = iter(loader)
    before, first = pids(iterator), items([next(iterator)])
    loader.put_back()
    assert (items([next(iterator)]), pids(iterator)) == (first, before)
    assert all(worker.is_alive() for worker in iterator._workers)


def test_an_info_puts_back_that_batch_and_all_later_ones(counting):
    loader = counting(20, 3, with_info=True)
    iterator = iter(loader)
    infos = [next(iterator)[1] for _ in range(4)]
    loader.put_back(infos[2])
    loader.put_back(infos[1])
    loader.exclude([4])
    loader.batch_size = 8
    states = loader.state_dict(), loader.state_dict(after=infos[0])
    wanted = [[3, *range(5, 12)], list(range(12, 20))]
    assert items(batch for batch, _ in iterator) == wanted
    for state in states:
        resumed = DataLoader(numbers(20), 8)
        resumed.load_state_dict(through_a_file(state))
        assert items(resumed) == wanted


@pytest.mark.parametrize("in_order", [True, False])
def test_two_ranks_that_both_call_it(in_order):
    options = {"seed": 0, "num_workers": 2, "in_order": in_order}
    ranks = [DataLoader(numbers(48), 16, True, distributed=(n, 2), **options) for n in range(2)]
    kept = [items(halving(loader)) for loader in ranks]
    assert [[len(batch) for batch in own] for own in kept] == [[4] * 6] * 2
    assert sorted(itertools.chain(*kept[0], *kept[1])) == list(range(48))


def test_identity_batches_stay_whole_and_cover_every_sample():
    dataset = TensorDataset(torch.arange(48), torch.arange(48) % 12)
    loader = DataLoader(dataset, 16, sampler=RandomIdentitySampler(dataset, 16, 2))
    kept = halving(loader)
    assert sorted(flat(kept)) == list(range(48))
    assert all(y[0] == y[1] != y[2] == y[3] for _, y in kept)


def test_what_is_put_back_follows_new_weights():
    sampler = WeightedRandomSampler([1] * 12, 12, replacement=False)
    loader = DataLoader(numbers(12), 4, sampler=sampler)
    iterator = iter(loader)
    first, second = items([next(iterator), next(iterator)])
    loader.put_back()
    loader.reweight(second[:1], 0)
    assert sorted(first + flat(iterator)) == sorted(set(range(12)) - {second[0]})


def test_negatives_and_padding_on_a_device():
    options = {"negatives": Negatives(2), "pad_last": True, "with_info": True, "seed": 0}
    loader = DataLoader(numbers(6), 8, num_workers=1, device="meta", **options)
    iterator = iter(loader)
    first = next(iterator)[-1]
    loader.put_back()
    loader.batch_size = 4
    again = list(iterator)
    assert [(x.is_meta, len(x)) for (x,), _, _ in again] == [(True, 4)] * 2
    drawn = torch.cat([info.negative_indices[info.mask] for *_, info in again])
    assert drawn.tolist() == first.negative_indices[first.mask].tolist()


def test_a_failed_batch_comes_again_once_it_is_repaired():
    loader = DataLoader(Numbers(6, bad=[3]), 2)
    iterator = iter(loader)
    next(iterator)
    with pytest.raises(ValueError, match="broken"):
        next(iterator)
    loader.put_back()
    loader.exclude([3])
    assert items(iterator) == [[2, 4], [5]]


@pytest.mark.filterwarnings("error")
def test_bad_samples_that_come_again_count_once_against_max_errors():
    loader = DataLoader(Numbers(9, bad=[2, 3]), 2, on_error="skip", max_errors=2, with_info=True)
    iterator = iter(loader)
    infos = [next(iterator)[1] for _ in range(2)]
    loader.put_back(infos[0])
    loader.batch_size = 5
    assert items(batch for batch, _ in iterator) == [[0, 1, 4], [5, 6, 7, 8]]


def test_it_concerns_the_iterator_that_was_used_last():
    loader = DataLoader(numbers(6), 2)
    one, other = iter(loader), iter(loader)
    next(other), next(one)
    loader.put_back()
    assert (flat(one), flat(other)) == (list(range(6)), [2, 3, 4, 5])


def test_from_another_thread_while_next_is_under_way():
    reading, done = threading.Event(), threading.Event()

    class Waiting(Numbers):
        def __getitem__(self, index):
            if index == 4:
                reading.set()
                done.wait(30)
            return super().__getitem__(index)

    loader = DataLoader(Waiting(8), 2)
    iterator = iter(loader)
    next(iterator), next(iterator)
    thread = threading.Thread(target=lambda: (reading.wait(30), loader.put_back(), done.set()))
    thread.start()
    assert flat(iterator) == [2, 3, 4, 5, 6, 7]
    thread.join()


def test_refusals_change_nothing():
    loader, other = (DataLoader(numbers(8), 2, with_info=True) for _ in range(2))
    with pytest.raises(ValueError, match="needs a running epoch"):
        loader.put_back()
    of_last_epoch = [info for _, info in loader][-1]
    with pytest.raises(ValueError, match="needs a running epoch"):
        loader.put_back()
    iterator = iter(loader)
    with pytest.raises(ValueError, match="no batch to put back"):
        loader.put_back()
    batch, _ = next(iterator)
    _, returned = next(iterator)
    loader.put_back()
    for given, message in [
        (None, "no batch to put back"),
        (returned, "put back already"),
        (of_last_epoch, "epoch 0, which is not running"),
        (next(iter(other))[1], "that this loader yielded"),
        (batch, "got a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.put_back(given)
    with pytest.raises(ValueError, match="put back already"):
        loader.state_dict(after=returned)
    assert flat(batch for batch, _ in iterator) == list(range(2, 8))


def test_a_stream_refuses_an_earlier_batch():
    loader = DataLoader(Stream(8), 2, with_info=True)
    iterator = iter(loader)
    infos = [next(iterator)[1] for _ in range(2)]
    with pytest.raises(ValueError, match="only the latest"):
        loader.put_back(infos[0])
    loader.put_back(infos[1])
    with pytest.raises(ValueError, match="only the latest"):
        loader.put_back(infos[0])
    assert flat(batch for batch, _ in iterator) == list(range(2, 8))


def test_keys_that_are_no_longer_kept_are_refused(monkeypatch):
    monkeypatch.setattr(sampler_orders, "_HISTORY", 4)
    loader = DataLoader(numbers(40), 5, sampler=list(range(40)), with_info=True)
    iterator = iter(loader)
    infos = [next(iterator)[1] for _ in range(6)]
    with pytest.raises(ValueError, match="no longer kept"):
        loader.put_back(infos[0])
    loader.put_back()
    assert flat(batch for batch, _ in iterator) == list(range(25, 40))
