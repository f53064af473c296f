"""The base of the state machines whose order no simple reference can predict.

They have two oracles. One is what the manual promises of every batch and every epoch. The other is
a twin: a loader that gets the same changes, but has no ranks and no bad samples, and is never
interrupted or resumed. A rule that changes a live loader needs only to call `change`.
"""

import contextlib
import os
import random
import signal
import sys
import traceback
import warnings
import weakref
from multiprocessing import popen_fork
from typing import NamedTuple

import torch
from helpers import seed_all, through_a_file
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch.utils.data import IterableDataset

import liveloader

SOURCE = os.path.dirname(liveloader.__file__)
sizes = st.integers(1, 7)
seeds = st.sampled_from([7, None])
FAILED = "failed"
"""Stands for a batch whose bad sample raised."""


class Row(NamedTuple):
    index: int
    label: int
    values: list
    """They show the sample's augmentation."""
    negatives: tuple = ()


class Step(NamedTuple):
    """What is needed to put a step back."""

    infos: list
    twin_info: object
    rows_before: int


def is_in_callback(frame):
    """Whether this is a finalizer or a hook of `fork`, where Python drops an interrupt."""
    codes = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    files = weakref.__file__, popen_fork.__file__
    return any(code.co_name == "__del__" or code.co_filename in files for code in codes)


def next_or_interrupt(iterator, line):
    """`next(iterator, None)`, with Ctrl-C at this one of the distinct lines that it runs."""
    visited, pid = set(), os.getpid()

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if not name.startswith(SOURCE) or os.getpid() != pid:
            return None
        if event == "line" and (name, frame.f_lineno) not in visited:
            visited.add((name, frame.f_lineno))
            if len(visited) >= line and not is_in_callback(frame):
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        return next(iterator, None)
    finally:
        sys.settrace(earlier)


def as_test(machine, share):
    """A test that runs this share of the profile's examples."""
    examples = max(1, int(settings.default.max_examples * share))
    machine.TestCase.settings = settings(max_examples=examples, stateful_step_count=30)
    return machine.TestCase


class TwinMachine(RuleBasedStateMachine):
    """A subclass makes the loaders, reads their batches, and checks steps and epochs."""

    ranks = ()
    """The loader under test, once for each rank."""
    twin = None
    has_processes = False
    is_indexed = property(lambda self: not isinstance(self.ranks[0].dataset, IterableDataset))
    has_length = is_in_order = True

    def start(self, *, has_twin):
        self.stack = contextlib.ExitStack()
        self.warned = self.stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12
        seed_all()
        self.ranks = self.make_ranks()
        self.twin = self.make_twin() if has_twin else None
        self.epoch = self.kills = 0
        self.twin_infos = []
        self.clear_epoch()

    def clear_epoch(self):
        self.iterators = self.twin_iterator = self.stated_length = None
        self.steps, self.rows, self.may_kill = 0, [], True
        self.history, self.has_latest = [], False

    def change(self, action):
        """Call `action` on every loader."""
        for loader in [*self.ranks, *([] if self.twin is None else [self.twin])]:
            action(loader)
        self.stated_length = None

    def begin(self):
        if self.iterators is None:
            self.iterators = [iter(loader) for loader in self.ranks]
        if self.twin is not None and self.twin_iterator is None:
            self.twin_iterator = map(self.note_twin, iter(self.twin))

    def note_twin(self, item):
        self.twin_infos.append(item[-1])
        return item

    def twin_info(self):
        """The info of the twin's batch with which the last step began."""
        return self.twin_infos[-1]

    def take(self, iterator, lines=()):
        """The next item, after an interrupt at each of `lines` until one comes too late."""
        lines = list(lines)
        for _ in range(50):
            try:
                return next_or_interrupt(iterator, lines.pop()) if lines else next(iterator, None)
            except KeyboardInterrupt:
                pass
            except (RuntimeError, ValueError) as error:
                if self.handle(error) is FAILED:
                    return FAILED
        raise AssertionError("next() keeps raising")

    def handle(self, error):
        """Raise an error again unless it is due. FAILED says that it took a batch's turn."""
        if not (self.kills and "exited unexpectedly" in str(error)):
            raise error
        self.kills -= 1

    def step(self, lines=()):
        self.begin()
        self.accept([self.take(iterator, lines) for iterator in self.iterators])

    def accept(self, items):
        if any(item is None for item in items):
            assert all(item is None for item in items), "the ranks take unequal steps"
            self.end_epoch()
            return
        rows, self.twin_infos = len(self.rows), []
        self.check_step(items)
        infos = [None if item is FAILED else item[-1] for item in items]
        self.history.append(Step(infos, self.twin_infos and self.twin_info(), rows))
        self.steps, self.has_latest = self.steps + 1, True

    def end_epoch(self):
        if self.twin_iterator is not None:
            self.check_twin_is_over()
        self.check_epoch()
        self.epoch += 1
        self.clear_epoch()

    def check_twin_is_over(self):
        assert next(self.twin_iterator, None) is None, "the epoch ends early"

    def save_and_load(self, anew, wasted, between):
        """Save, take some steps that are then lost, load, and take a step."""
        states = [through_a_file(loader.state_dict()) for loader in self.ranks]
        lost = [self.take(self.iterators[0]) for _ in range(wasted if self.iterators else 0)]
        state = states[-1]
        if state["finished"] and self.iterators is not None:
            self.end_epoch()
        assert state["epoch"] == self.epoch
        self.iterators, self.history = None, []
        if (has_varied := between()) or anew:
            for loader in self.ranks:
                loader.close()
            self.ranks = self.make_ranks()
        if state["progress"] is None or not self.steps:
            self.stated_length = None if state["seed"] is None else self.stated_length
        torch.rand(1)  # a resumed program's generator is elsewhere
        for loader in self.ranks:
            loader.load_state_dict(state)
        self.begin()
        items = [self.take(iterator) for iterator in self.iterators]
        if self.steps and self.is_of_next_epoch(items[0]):  # nobody could know that it was over
            iterators = self.iterators
            self.end_epoch()
            self.iterators = iterators
            self.begin()
        elif self.steps and lost and self.is_in_order and not has_varied:
            assert self.outline(items[0]) == self.outline(lost[0]), "the epoch goes on otherwise"
        self.accept(items)

    def outline(self, item):
        """What must be the same in a batch that is made again, even without `seed=`."""
        return item if item is None or item is FAILED else item[-1].indices.tolist()

    def is_of_next_epoch(self, item):
        if item is None or item is FAILED:
            state = self.ranks[0].state_dict(edits=False)
            return state["epoch"] - state["finished"] > self.epoch
        return item[-1].epoch > self.epoch

    def vary(self, data):
        """Change what may differ between saving and loading. True says that it did."""
        return False

    @rule(steps=st.integers(1, 4))
    def advance(self, steps):
        for _ in range(steps):
            self.step()

    @rule(is_measured=st.booleans())
    def finish(self, is_measured):
        if is_measured and self.has_length:
            self.measure()
        epoch = self.epoch
        while self.epoch == epoch:
            self.step()
            assert self.steps < 500, "the epoch does not end"

    @precondition(lambda self: self.history)
    @rule(count=st.integers(1, 3), is_named=st.booleans())
    def put_back(self, count, is_named):
        count = min(count, len(self.history)) if self.is_indexed else 1
        step, is_latest = self.history[-count], self.has_latest and count == 1
        if not is_latest and (None in step.infos or not self.is_indexed):
            return
        for loader, info in zip(self.ranks, step.infos, strict=True):
            loader.put_back(info if is_named or not is_latest else None)
        if self.twin is not None:
            self.twin.put_back(step.twin_info)
        del self.history[-count:], self.rows[step.rows_before :]
        self.steps, self.has_latest, self.stated_length = self.steps - count, False, None

    @precondition(lambda self: self.iterators is None)
    @rule()
    def iterate(self):
        self.begin()

    @precondition(lambda self: self.iterators is not None)
    @rule()
    def abandon(self):
        self.epoch += 1
        self.clear_epoch()
        self.begin()

    @precondition(lambda self: self.iterators is None)
    @rule(skipped=st.integers(0, 2))
    def set_epoch(self, skipped):
        self.epoch += skipped
        self.change(lambda loader: loader.set_epoch(self.epoch))

    @precondition(lambda self: self.ranks and self.ranks[0].num_workers and self.is_indexed)
    @rule(factor=st.integers(1, 3))
    def assign_what_takes_new_workers(self, factor):
        for loader in self.ranks:
            loader.prefetch_factor = factor

    @rule(seed=st.integers(0, 10**6))
    def interrupt(self, seed):
        draws = random.Random(seed)
        self.step([draws.randint(1, draws.choice([60, 200, 500])) for _ in range(3)])

    @rule(data=st.data(), anew=st.booleans(), wasted=st.integers(0, 2))
    def resume(self, data, anew, wasted):
        self.save_and_load(anew, wasted, lambda: self.vary(data))

    @precondition(lambda self: len(self.ranks) == 1)
    @rule(seed=st.integers(0, 10**6), anew=st.booleans())
    def resume_after_interrupt(self, seed, anew):
        self.begin()
        draws = random.Random(seed)
        try:
            item = next_or_interrupt(self.iterators[0], draws.randint(1, draws.choice([60, 300])))
        except KeyboardInterrupt:
            self.save_and_load(anew, 0, lambda: False)
        except (RuntimeError, ValueError) as error:
            self.has_latest = False
            if self.handle(error) is FAILED:
                self.accept([FAILED])
        else:
            self.accept([item])

    # Once an epoch, since a good sample that is being read at two deaths counts as bad.
    @precondition(lambda self: self.has_processes and self.iterators and self.may_kill)
    @rule(which=st.integers(0, 5))
    def kill_a_worker(self, which):
        workers = self.iterators[which % len(self.iterators)]._workers  # as code for torch does
        if workers and (worker := workers[which % len(workers)]).is_alive():
            os.kill(worker.pid, signal.SIGKILL)
            self.kills, self.may_kill = self.kills + 1, False

    @precondition(lambda self: self.has_length)
    @rule()
    def measure(self):
        (length,) = {len(loader) for loader in self.ranks}
        self.check_length(length)
        self.stated_length = length

    def check_length(self, length):
        assert self.stated_length in (None, length), "len(loader) was not true"

    def teardown(self):
        for loader in [*self.ranks, *([] if self.twin is None else [self.twin])]:
            loader.close()
        if hasattr(self, "stack"):
            self.stack.close()
