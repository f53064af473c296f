"""An assigned option shows in the next batch, on any workers, or is refused."""

import pytest
import torch
from helpers import Numbers, Stream, flat, items, numbers
from torch.utils.data import default_collate

from liveloader import DataLoader

WORKERS = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)


def doubled(samples):
    return [2 * default_collate(samples)[0]]


SHOWS = {
    "pad_last": (True, lambda batches: items(batches)[-1] == [8, 9, 9, 9]),
    "with_info": (True, lambda batches: batches[0][1].indices.tolist()[-1] in (3, 7)),
    "device": ("meta", lambda batches: all(batch[0].is_meta for batch in batches)),
    "collate_fn": (doubled, lambda batches: flat(batches)[-6:] == list(range(8, 20, 2))),
}


@pytest.mark.parametrize("name", SHOWS)
@pytest.mark.parametrize("steps", [1, 4], ids=["in mid-epoch", "between epochs"])
def test_an_option_shows_in_the_next_batch(counting, name, steps):
    (value, shows), loader = SHOWS[name], counting(10, 4)
    iterator = iter(loader)
    for _ in range(steps):
        next(iterator, None)
    setattr(loader, name, value)
    batches = list(iterator if steps == 1 else loader)
    assert len(batches) == (2 if steps == 1 else 3)
    assert shows(batches)


@WORKERS
def test_on_error_and_max_errors_follow_each_assignment(workers):
    loader = DataLoader(Numbers(20, bad=[5, 9, 13, 17]), 4, **workers)
    iterator = iter(loader)
    next(iterator)
    loader.on_error = "skip"
    assert items([next(iterator)]) == [[4, 6, 7]]
    loader.on_error = "substitute"
    assert len(next(iterator)[0]) == 4
    loader.max_errors = 2
    with pytest.raises(RuntimeError, match="max_errors=2"):
        next(iterator)
    loader.on_error = "raise"
    with pytest.raises(ValueError, match="broken"):
        next(iterator)
    loader.on_error, loader.max_errors = "skip", 4
    assert len(flat(loader)) == 16


def test_fuse_and_num_workers_change_how_the_rest_runs():
    loader = DataLoader(numbers(12), 4, num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    batches = [next(iterator)]
    loader.fuse = False
    batches.append(next(iterator))
    assert (loader.report().path, len(iterator._workers)) == ("as written", 1)
    loader.num_workers = 2
    assert flat([*batches, *iterator]) == flat(loader) == list(range(12))
    assert len(loader._iterator._workers) == 2


def test_an_option_that_workers_do_not_see_keeps_them():
    loader = DataLoader(Numbers(12), 4, num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    workers = iterator._workers
    loader.pad_last, loader.with_info, loader.max_errors, loader.fuse = True, True, 3, True
    list(iterator), list(loader)
    assert loader._iterator._workers == workers


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (numbers, "seed", 5),
        (numbers, "distributed", (0, 2)),
        (Stream, "seed", 5),
        (Stream, "device", torch.device("meta")),
        (Stream, "fuse", False),
    ],
)
def test_what_cannot_show_in_mid_epoch_is_refused_and_changes_nothing(make, name, value):
    loader = DataLoader(make(8), 4, seed=0)
    iterator, before = iter(loader), getattr(loader, name)
    next(iterator)
    with pytest.raises(ValueError, match=f"{name} cannot be changed.*between epochs"):
        setattr(loader, name, value)
    setattr(loader, name, before)
    assert (loader.state_dict()["seed"], items(iterator)) == (0, [[4, 5, 6, 7]])
    setattr(loader, name, value)
    assert getattr(loader, name) == value


@pytest.mark.filterwarnings("ignore:.*read again")
def test_a_loaded_place_keeps_its_seed_and_a_streams_its_worker_count():
    loader = DataLoader(Stream(8), seed=0)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="seed cannot be changed"):
        loader.seed = 1
    loader.num_workers, loader.prefetch_factor = 1, 2
    with pytest.raises(ValueError, match="num_workers=0"):
        iter(loader)


@WORKERS
def test_pad_last_reaches_a_stream(workers):
    loader = DataLoader(Stream(10), 4, **workers)
    iterator = iter(loader)
    next(iterator)
    loader.pad_last = True
    assert {len(batch) for batch in items(iterator)} == {4}


def test_a_subclass_may_keep_an_iterator_under_torchs_name_for_its_workers():
    class Endless(DataLoader):
        def take(self):
            if self._iterator is None or (batch := next(self._iterator, None)) is None:
                self._iterator = iter(self)
                batch = next(self._iterator)
            return batch

    loader = Endless(numbers(4), 2)
    assert flat(loader.take() for _ in range(3)) == [0, 1, 2, 3, 0, 1]
