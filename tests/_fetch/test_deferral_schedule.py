"""Images are deferred where that is quicker. The times here are made up, and not measured."""

from collections import Counter

import pytest

from liveloader._fetch.deferral_schedule import DeferralSchedule


def plain_batches(counts, slowdown, samples=16):
    """The numbers of the batches, of 1,000, that are made without deferring."""
    schedule, plain = DeferralSchedule(), []
    for number in range(1000):
        if schedule.defers:
            schedule.record(0.01 * slowdown, samples, Counter(counts))
        else:
            schedule.record(0.01, samples, Counter())
            plain.append(number)
    return plain


@pytest.mark.parametrize("counts", [{"layout": 32}, {"layout": 16_000, "tensors": 16}])
def test_deferring_soon_stops_where_it_is_slower(counts):
    plain = plain_batches(counts, slowdown=2)
    assert plain[0] == 3 and len(plain) > 970


def test_trials_are_rare_where_it_is_quicker():
    assert plain_batches({"layout": 50, "tensors": 16}, slowdown=0.3) == [401, 402, 804, 805]
    assert len(plain_batches({"layout": 50}, slowdown=0.3)) == 6


def test_there_is_no_trial_while_files_are_read():
    assert plain_batches({"layout": 50, "files": 16}, slowdown=2) == []


def test_there_is_no_trial_before_the_kernels_are_compiled():
    assert plain_batches({"layout": 50, "not compiled: layout": 50}, slowdown=2) == []
