"""A worker that dies costs no sample."""

import os
import random
import signal
import sys

import pytest
import torch
from helpers import Drawing, Numbers, flat, items, rows
from torch.utils.data import IterableDataset, default_collate, get_worker_info
from vision import cifar, recipe

from liveloader import DataLoader, Negatives

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="they send SIGKILL"),
    pytest.mark.filterwarnings("ignore:DataLoader worker .* exited unexpectedly"),
]


def die():
    if get_worker_info() is not None:
        os.kill(os.getpid(), signal.SIGKILL)


def die_once(marker):
    if not marker.exists():
        marker.touch()
        die()


class Kills(Drawing):
    """The samples `fatal` kill their worker: always, or with a `marker` only the first time."""

    def __init__(self, count, fatal, marker=None):
        super().__init__(count)
        self.fatal, self.marker = fatal, marker

    def __getitem__(self, index):
        if index in self.fatal:
            die_once(self.marker) if self.marker else die()
        return super().__getitem__(index)


class KillsTogether(Kills):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


def with_errors(loader):
    batches, errors, iterator = [], [], iter(loader)
    while len(errors) < 10:
        try:
            batches.extend(iterator)
            break
        except RuntimeError as error:
            errors.append(str(error))
    return batches, errors


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"in_order": False}])
def test_the_next_next_starts_a_new_worker(tmp_path, options):
    dataset = Kills(40, [13], tmp_path / "died")
    loader = DataLoader(dataset, 4, num_workers=2, seed=0, **options)
    batches, (error,) = with_errors(loader)
    assert "SIGKILL" in error and "index 13" in error
    assert sorted(rows(batches)) == rows(DataLoader(Drawing(40), 4, seed=0))
    assert sorted(flat(loader)) == list(range(40))


@pytest.mark.parametrize("on_error", ["skip", "substitute"])
def test_a_tolerant_loader_goes_on_by_itself(tmp_path, on_error):
    loader = DataLoader(Kills(40, [13], tmp_path / "died"), 4, num_workers=2, on_error=on_error)
    with pytest.warns(UserWarning, match="new worker has taken over"):
        delivered = rows(loader)
    assert [row[0] for row in delivered] == list(range(40))
    assert len({row[1] for row in delivered}) == 40, "the new worker repeats the old one's draws"
    assert loader.report().bad_samples == []
    assert "died and were replaced: 1" in loader.report()


@pytest.mark.parametrize("kind", [Kills, KillsTogether])
def test_a_sample_that_kills_twice_is_a_bad_sample(kind):
    dataset, good = kind(16, [0, 9]), [n for n in range(16) if n not in (0, 9)]
    skipping = DataLoader(dataset, 4, num_workers=2, on_error="skip")
    assert flat(skipping) == good
    bad = skipping.report().bad_samples
    assert [(index, "SIGKILL" in why) for index, why in bad] == [(0, True), (9, True)]

    substituted = flat(DataLoader(dataset, 4, num_workers=2, on_error="substitute"))
    assert (len(substituted), sorted(set(substituted))) == (16, good)

    batches, errors = with_errors(DataLoader(kind(16, [9]), 4, num_workers=2))
    assert flat(batches) == [*range(8), *range(12, 16)]
    assert "twice" in errors[-1] and "index 9" in errors[-1]


def test_a_sample_that_kills_in_a_partly_fused_pipeline():
    dataset = cifar(recipe(), lambda label: die() if label == 5 else label, count=8)
    loader = DataLoader(dataset, 4, num_workers=1, on_error="skip")
    assert [labels.tolist() for _, labels in loader] == [[0, 1, 2, 3], [4, 6, 7]]


def test_a_negative_that_kills():
    negatives = Negatives(3, source=Kills(4, [2]))
    loader = DataLoader(Numbers(12), 4, num_workers=1, on_error="skip", negatives=negatives)
    batches = list(loader)
    assert flat(batch for batch, _ in batches) == list(range(12))
    assert set(torch.cat([other[0] for _, other in batches]).flatten().tolist()) == {0, 1, 3}


def test_a_batch_that_kills_in_collation_is_an_error_and_the_epoch_goes_on():
    def collate(samples):
        return die() if samples[0][0] == 4 else default_collate(samples)

    loader = DataLoader(Numbers(12), 4, num_workers=2, collate_fn=collate, on_error="skip")
    batches, (error,) = with_errors(loader)
    assert items(batches) == [[0, 1, 2, 3], [8, 9, 10, 11]]
    assert "[4, 5, 6, 7] has killed two workers" in error


@pytest.mark.parametrize(
    "options", [{"worker_init_fn": lambda _: die()}, {"max_errors": 1}], ids=["start", "samples"]
)
def test_restarting_has_an_end(options):
    loader = DataLoader(Kills(99, range(99)), 99, num_workers=1, on_error="skip", **options)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)


@pytest.mark.slow
def test_a_spawned_worker_is_replaced():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "on_error": "skip"}
    iterator = iter(DataLoader(Numbers(20), 2, **options))
    first = next(iterator)
    iterator._workers[0].kill()
    assert flat([first, *iterator]) == list(range(20))


class Shuffled(IterableDataset):
    def __init__(self, marker):
        self.marker = marker

    def __iter__(self):
        own = list(range(get_worker_info().id, 40, 2))
        random.shuffle(own)
        for count, number in enumerate(own):
            if count == 11 and self.marker.with_name("armed").exists() and number % 2:
                die_once(self.marker)
            yield (number,)


def test_a_streams_worker_resumes_its_shuffle_of_a_later_epoch(tmp_path):
    loader = DataLoader(Shuffled(tmp_path / "died"), 3, num_workers=2, persistent_workers=True)
    list(loader)
    (tmp_path / "armed").touch()
    batches, errors = with_errors(loader)
    assert (sorted(flat(batches)), len(errors)) == (list(range(40)), 1)
