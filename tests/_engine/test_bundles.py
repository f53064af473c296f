"""Threads make several quick batches at a time."""

import pytest
from helpers import flat, numbers

from liveloader import DataLoader
from liveloader._workers import threads


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("workers", [1, 3])
def test_an_epoch_in_bundles_delivers_every_sample(monkeypatch, workers, in_order):
    monkeypatch.setattr(threads, "_BUNDLE_SECONDS", 1000)  # whatever the machine's speed
    iterator = iter(DataLoader(numbers(400), 2, num_workers=workers, in_order=in_order))
    assert sorted(flat(iterator)) == list(range(400))
    assert iterator.epoch.setup.workers.bundle_size > 1
