import copy
import itertools
import threading

import numpy as np
import pytest
from helpers import Numbers, Stream, flat, items, numbers
from torch.utils.data import BatchSampler, Sampler, SequentialSampler

from liveloader import DataLoader


def test_new_size_shows_in_the_next_batch(counting):
    loader = counting(100, 10, shuffle=True)
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 3:
            loader.batch_size = 25
        assert len(loader) == (10 if len(batches) < 3 else 6)
    assert [len(batch) for batch in items(batches)] == [10, 10, 10, 25, 25, 20]
    assert sorted(flat(batches)) == list(range(100))
    assert (len(loader), loader.batch_size, loader.batch_sampler.batch_size) == (4, 25, 25)
    assert [len(batch) for batch in items(loader)] == [25] * 4


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", True, None, np.int64(8)])
def test_a_bad_size_leaves_the_epoch_unharmed(counting, size):
    loader = counting(30, 10)
    iterator = iter(loader)
    first = next(iterator)
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = size
    assert loader.batch_size == 10
    assert items([first, *iterator]) == np.arange(30).reshape(3, 10).tolist()


def test_length_after_a_peek_is_the_next_epochs(counting):
    loader = counting(100, 10)
    next(iter(loader))
    loader.batch_size = 50
    assert len(loader) == 2


def test_resizing_from_another_thread_loses_nothing(counting):
    loader, done = counting(2000, 8, shuffle=True), threading.Event()

    def meddle():
        for size in itertools.cycle([3, 17, 8, 40]):
            loader.batch_size = size
            if done.wait(0.001):
                return

    iterator = iter(loader)
    meddler = threading.Thread(target=meddle)
    meddler.start()
    try:
        assert sorted(flat(iterator)) == list(range(2000))
    finally:
        done.set()
        meddler.join()


def test_an_endless_sampler_is_replanned_and_never_drained(counting):
    counter = itertools.count()
    loader = counting(1000, 4, sampler=counter)
    iterator = iter(loader)
    first = next(iterator)
    loader.batch_size = 3
    assert items([first, next(iterator), next(iterator)]) == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert next(counter) <= 44


def test_resizing_out_of_order_delivery_loses_nothing():
    class Uneven(Numbers):
        def __getitem__(self, index):
            threading.Event().wait(0.2 if index % 70 == 0 else 0)
            return super().__getitem__(index)

    loader = DataLoader(Uneven(200), 5, num_workers=2, in_order=False, with_info=True)
    seen = []
    for step, (batch, info) in enumerate(loader):
        assert batch[0].tolist() == info.indices.tolist()
        seen += batch[0].tolist()
        if step % 3 == 2:
            loader.batch_size = 3 + step % 7
    assert seen != sorted(seen)
    assert sorted(seen) == list(range(200))


def test_no_worker_is_restarted():
    loader = DataLoader(Numbers(100), 10, num_workers=2)
    iterator = iter(loader)
    before = [worker.pid for worker in iterator._workers]
    loader.batch_size = 7
    assert items([next(iterator)]) == [list(range(7))]
    assert [worker.pid for worker in iterator._workers if worker.is_alive()] == before


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("in_order", [True, False])
def test_an_iterable_dataset_is_cut_anew(workers, in_order):
    def consuming(samples):
        return [sample.pop("number") for sample in samples]

    class Dicts(Stream):
        def __iter__(self):
            return ({"number": number} for (number,) in super().__iter__())

    loader = DataLoader(Dicts(200), 4, num_workers=workers, in_order=in_order, collate_fn=consuming)
    batches = []
    for batch, size in zip(loader, itertools.cycle([7, 2, 2, 5]), strict=False):
        assert len(batch) == loader.batch_size or len(batches) > 5
        assert len(batch) <= loader.batch_size
        batches.append(batch)
        loader.batch_size = size
    assert sorted(itertools.chain(*batches)) == list(range(200))


def test_a_shared_batch_sampler_is_not_touched():
    shared = BatchSampler(SequentialSampler(range(12)), 4, drop_last=True)
    loader = DataLoader(numbers(12), batch_sampler=shared)
    twin = copy.copy(loader)
    loader.batch_size = 5
    assert items(loader) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert shared.batch_size == 4
    assert len(items(twin)) == len(twin) == 3


def test_the_size_can_be_set_on_the_batch_sampler_as_in_torch(counting):
    loader = counting(10, 2)
    iterator = iter(loader)
    next(iterator)
    loader.batch_sampler.batch_size = 4
    assert items(iterator) == [[2, 3, 4, 5], [6, 7, 8, 9]]


class Groups(Sampler):
    def __init__(self):
        self.batch_size = 4

    def __iter__(self):
        return iter(range(8))


class Wrapper(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class OwnBatchSampler(BatchSampler):
    def __init__(self):
        super().__init__(range(8), 4, False)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": None}, "batch_size=None"),
        ({"batch_sampler": [[0, 1], [2]]}, "new batch_sampler"),
        ({"batch_sampler": OwnBatchSampler()}, "OwnBatchSampler.*set_sampler"),
        ({"batch_size": 4, "sampler": Groups()}, "Groups.*new sampler"),
        ({"batch_size": 4, "sampler": Wrapper(Wrapper(Groups()))}, "Groups.*new sampler"),
    ],
)
def test_a_resize_that_cannot_be_right_is_refused(options, named):
    loader = DataLoader(numbers(8), **options)
    before = items(loader)
    with pytest.raises(ValueError, match=named):
        loader.batch_size = 2
    assert items(loader) == before
