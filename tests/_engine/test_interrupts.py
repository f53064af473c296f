"""Ctrl-C inside `next()`, changes from other threads, and the interpreter's exit."""

import itertools
import os
import random
import signal
import socket
import sys
import threading
import time

import pytest
import torch
from helpers import Numbers, Stream, flat, numbers, rows, run_script, seed_all
from torch.utils import data

import liveloader
from liveloader import DataLoader, Negatives, RandomIdentitySampler
from liveloader._util.stopwatch import running

SOURCE = os.path.dirname(liveloader.__file__)


class Shuffling(data.Sampler):
    """A generator, which an interrupt ends for good."""

    def __iter__(self):
        left = list(range(12))
        while left:
            yield left.pop(random.randrange(len(left)))


class Groups(data.Sampler):
    def __iter__(self):
        for group in torch.randperm(12).split(4):
            yield group.tolist()


class Labelled(Numbers):
    def __getitem__(self, index):
        return (*super().__getitem__(index), torch.rand(()))


def table():
    return data.TensorDataset(torch.arange(12), torch.arange(12) % 3)


def reweighted():
    loader = DataLoader(table(), 4, sampler=data.WeightedRandomSampler([1] * 12, 12, False), seed=0)
    loader.reweight([0], 5)
    return loader


def edited():
    loader = DataLoader(table(), 3, shuffle=True, seed=0, negatives=Negatives(2), with_info=True)
    loader.exclude([3])
    loader.relabel([5], [0])
    return loader


LOADERS = {
    "inline": lambda: DataLoader(Labelled(12), 4, shuffle=True, seed=0),
    "threads": lambda: DataLoader(numbers(24), 4, shuffle=True, num_workers=2),
    "processes": lambda: DataLoader(Labelled(16), 4, num_workers=1, seed=0),
    "shared memory": lambda: DataLoader(
        [(torch.full((5000,), float(n)),) for n in range(10)], 2, num_workers=1
    ),
    "own sampler": lambda: DataLoader(numbers(12), 4, sampler=Shuffling(), seed=0),
    "batch sampler": lambda: DataLoader(numbers(12), batch_sampler=Groups(), seed=0),
    "identities": lambda: DataLoader(
        table(), 4, sampler=RandomIdentitySampler(table(), 4, 2), seed=0
    ),
    "weights": reweighted,
    "edits and negatives": edited,
    "bad samples": lambda: DataLoader(
        Numbers(12, [4, 5, 6, 7, 8]), 4, on_error="skip", max_errors=5
    ),
    "stream": lambda: DataLoader(Stream(12, noisy=True), 4, seed=0),
    "stream in a process": lambda: DataLoader(Stream(16), 4, num_workers=1),
}
QUICK = ("inline", "threads", "own sampler")


class AtLine:
    """Calls `action` at the first line that it has not been at yet, in our code or the user's."""

    def __init__(self):
        self.visited, self.has_struck = set(), False

    def next(self, iterator, action):
        def on_line(frame, event, _):
            place = frame.f_code.co_filename, frame.f_lineno
            if event == "line" and place not in self.visited and pid == os.getpid():
                self.visited.add(place)
                self.has_struck = True
                sys.settrace(None)
                action()
            return None if self.has_struck else on_line

        def on_call(frame, *_):
            name = frame.f_code.co_filename
            return on_line if name.startswith(SOURCE) or name == __file__ else None

        self.has_struck, pid = False, os.getpid()
        sys.settrace(on_call)
        try:
            return next(iterator, None)
        finally:
            sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt


def values(batches):
    return rows(batch[:2] if type(batch) is tuple else batch for batch in batches)


def rest_of(make, state):
    """The rest of the saved epoch."""
    resumed = make()
    if not isinstance(resumed.dataset, data.IterableDataset):
        resumed.num_workers, resumed.prefetch_factor = 0, None
    resumed.load_state_dict(state)
    batches = values(resumed)
    return batches if resumed.state_dict()["epoch"] == 1 else []


@pytest.mark.filterwarnings("ignore:.*(read again|ended after)")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in LOADERS]
)
@pytest.mark.timeout(600)
def test_an_interrupt_at_each_line_in_turn_loses_no_sample(name):
    make = LOADERS[name]
    wanted, lines = values(make()), AtLine()
    while True:
        seed_all()
        loader, got, states, strikes = make(), [], [], 0
        iterator, training_state = iter(loader), torch.get_rng_state()
        while True:
            try:
                batch = lines.next(iterator, interrupt) if strikes < 1 else next(iterator, None)
            except KeyboardInterrupt:
                strikes += 1
                states.append((loader.state_dict(), len(values(got))))
                continue
            strikes += lines.has_struck and not strikes  # Python drops one inside a callback
            if batch is None:
                break
            got.append(batch)
        assert values(got) == wanted and running.stopwatch is None
        assert torch.equal(torch.get_rng_state(), training_state) or loader.seed is None
        for state, done in states:
            assert rest_of(make, state) == wanted[done:]
        if not strikes:
            break
    assert len(lines.visited) > 100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*read again")
@pytest.mark.parametrize("name", ["inline", "own sampler", "identities", "weights", "stream"])
def test_a_state_saved_by_a_signal_handler_at_any_line_is_exact(name):
    make, lines = LOADERS[name], AtLine()
    wanted = values(make())
    for steps in itertools.cycle([0, 1]):
        loader, states = make(), []
        iterator = iter(loader)
        done = len(values(itertools.islice(iterator, steps)))
        lines.next(iterator, lambda: states.append(loader.state_dict()))  # noqa: B023
        if not states and steps:
            break
        for state in states:
            assert rest_of(make, state) == wanted[done:]


def test_real_signals_lose_no_sample():
    def on_alarm(number, frame):
        while frame is not None:  # outside next(), a batch is this test's to lose
            if frame.f_code.co_name == "__next__":
                return signal.raise_signal(signal.SIGINT)
            frame = frame.f_back
        return None

    iterator, got = iter(DataLoader(Numbers(600), 2, num_workers=2)), []
    before, strikes = signal.signal(signal.SIGPROF, on_alarm), 0
    on_sigint = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 0.003, 0.003)
    try:
        while len(got) < 300:
            try:
                got.extend(iterator)
            except KeyboardInterrupt:
                strikes += 1
                if strikes == 20:
                    signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        signal.signal(signal.SIGINT, on_sigint)
    assert flat(got) == list(range(600))
    assert strikes


def test_an_interrupt_that_ends_a_one_shot_sampler_is_an_error():
    def once():
        yield from range(4)
        raise KeyboardInterrupt

    iterator = iter(DataLoader(numbers(8), 4, sampler=once()))
    next(iterator)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(RuntimeError, match="interrupt has ended the sampler"):
        next(iterator)


CHANGES = {
    "refresh": lambda loader: loader.refresh(),
    "set_epoch": lambda loader: loader.set_epoch(7),
    "resize": lambda loader: setattr(loader, "batch_size", 5),
    "negatives": lambda loader: setattr(loader, "negatives", Negatives(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_from_another_thread_during_iter(counting, change):
    class Waits(data.Sampler):
        armed = False

        def __iter__(self):
            if self.armed:
                self.armed = False
                thread = threading.Thread(target=CHANGES[change], args=(loader,))
                thread.start()
                thread.join()
            return iter(range(20))

    loader = counting(20, 4, sampler=Waits(), with_info=True)
    list(loader)
    loader.sampler.armed = True
    batches = list(loader)
    assert flat(batch for batch, *_ in batches) == list(range(20))
    assert len(batches[-1]) == (3 if change == "negatives" else 2)
    assert len(batches[1][-1].indices) == (5 if change == "resize" else 4)
    assert next(iter(loader))[-1].epoch == (7 if change == "set_epoch" else 2)


@pytest.mark.slow
def test_refreshing_all_the_time_never_shortens_an_epoch(counting):
    loader, done = counting(20, 4), threading.Event()

    def refresh():
        while not done.wait(0.02):
            loader.refresh()

    thread = threading.Thread(target=refresh)
    thread.start()
    try:
        epochs = [flat(loader) for _ in range(8)]
    finally:
        done.set()
        thread.join()
    assert epochs == [list(range(20))] * 8


@pytest.mark.slow
def test_the_interpreter_exits_while_a_daemon_thread_begins_epochs(tmp_path):
    script = """
        import multiprocessing.util, os, signal, threading, time, warnings
        from helpers import Numbers, numbers
        from liveloader import DataLoader

        def train(loader):
            while True:
                list(loader)

        warnings.simplefilter("ignore", DeprecationWarning)
        signal.signal(signal.SIGTERM, lambda *_: None)  # workers then ignore it too
        list(DataLoader(numbers(8), 4))
        for attempt in range(12):
            if not (pid := os.fork()):
                loader = DataLoader((numbers, Numbers)[attempt % 2](8), 4, num_workers=2)
                threading.Thread(target=train, args=(loader,), daemon=True).start()
                time.sleep(0.1 + attempt / 200)
                signal.alarm(20)
                multiprocessing.util._exit_function()
                os._exit(0)
            print(os.waitpid(pid, 0)[1], end="")
    """
    assert run_script(tmp_path, script) == "0" * 12


def test_a_default_socket_timeout_does_not_reach_the_workers():
    socket.setdefaulttimeout(0.1)
    try:
        iterator = iter(DataLoader(Numbers(20), 2, num_workers=1))
        time.sleep(0.4)
        assert flat(iterator) == list(range(20))
    finally:
        socket.setdefaulttimeout(None)
