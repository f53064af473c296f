"""Seeing what a loader's workers do for an epoch that has not begun."""

from liveloader._workers.threads import ThreadPool


def finish_guesses(loader):
    """Wait until the workers have done all that they will do before the next `iter()`."""
    ahead = loader._session.ahead
    workers = ahead._workers and ahead._workers()
    for job, guess in ahead._jobs:
        if guess is not None:
            assert not guess._has_read.is_set() or guess._has_ended.wait(60)
        elif workers is not None and workers.usable and not isinstance(workers, ThreadPool):
            workers.wait([job])
