"""A `next()` that raises loses no error to Ctrl-C, and keeps no iterator alive."""

import gc
import itertools
import weakref

import pytest
from helpers import Numbers
from machines import next_or_interrupt
from torch.utils.data import IterableDataset

from liveloader import DataLoader


class BrokenStream(IterableDataset):
    def __iter__(self):
        return map(Numbers(4, [1]).__getitem__, range(4))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Numbers(4, [1]), {}, "a broken sample"),
        (Numbers(4, [1]), {"on_error": "skip", "max_errors": 0}, "more than max_errors"),
        (BrokenStream(), {}, "a broken sample"),
    ],
)
def test_a_failed_batch_is_passed_only_with_its_error(dataset, options, message):
    for line in itertools.count(1):
        iterator, is_interrupted = iter(DataLoader(dataset, 2, **options)), False
        with pytest.raises((ValueError, RuntimeError), match=message):
            try:
                next_or_interrupt(iterator, line)
            except KeyboardInterrupt:
                is_interrupted = True
                next(iterator)
        assert next(iterator)[0].tolist() == [2, 3]
        if not is_interrupted:
            break
    assert line > 50


@pytest.mark.parametrize("seed", [7, None])
def test_an_error_that_was_caught_in_a_function_does_not_keep_the_iterator(seed):
    def fail(iterator):
        try:
            next(iterator)
        except ValueError:
            return weakref.ref(iterator)

    gc.disable()
    try:
        reference = fail(iter(DataLoader(Numbers(4, [1]), 2, seed=seed)))
        assert reference() is None
    finally:
        gc.enable()
