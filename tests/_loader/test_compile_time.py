"""Compiling is announced once, and counts neither as waiting for data nor towards a timeout."""

import contextlib
import multiprocessing
import tempfile
import time

import pytest
from helpers import Numbers, TorchLoader, numbers, run_script

from liveloader import DataLoader, diagnose
from liveloader._diagnostics import diagnosing, subprocesses
from liveloader._fetch.fused import FusedFetcher
from liveloader._util import compile_clock, compile_notice
from liveloader._util.compile_clock import compiling, seconds_within
from liveloader._workers import processes, threads

COMMAND = "python -m liveloader compile"


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    compiling.reset()
    yield
    compiling.reset()


@pytest.fixture
def notices(monkeypatch, tmp_path, capfd):
    """Counts the notices since it was last called."""
    monkeypatch.delenv(compile_notice.SWITCH)
    monkeypatch.setattr(compile_notice, "_has_tried", False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: capfd.readouterr().err.count(COMMAND)


@pytest.fixture
def now(monkeypatch):
    """A clock that forked workers share, and that moves only when it is told to."""
    clock = multiprocessing.RawValue("d", 1000)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.value)
    return clock


def compile_until_the_notice_is_due():
    with compiling:
        compiling._timer.join()


def test_the_notice_comes_while_compiling_after_two_seconds_in_all(notices, now):
    with compiling, compiling:
        assert compiling._timer.interval == 2
        now.value += 1.5
    now.value += 60
    with compiling:
        assert compiling._timer.interval == 0.5 and notices() == 0
        compiling._timer.join()
        assert notices() == 1
        now.value += 1
    compile_until_the_notice_is_due()
    assert notices() == 0


class Compiling(Numbers):
    def __getitem__(self, index):
        compile_until_the_notice_is_due()
        return index


def test_workers_and_their_parent_give_one_notice_between_them(notices, monkeypatch):
    monkeypatch.setattr(compile_clock, "_NOTICE_AFTER", 0)
    loader = DataLoader(Compiling(4), num_workers=2)
    assert len([*loader, *loader]) == 8
    compile_until_the_notice_is_due()
    assert notices() == 1


@pytest.mark.parametrize(("name", "value"), [("LOCAL_RANK", "1"), (compile_notice.SWITCH, "0")])
def test_no_notice_from_other_ranks_or_when_turned_off(notices, monkeypatch, name, value):
    monkeypatch.setattr(compile_clock, "_NOTICE_AFTER", 0)
    monkeypatch.setenv(name, value)
    compile_until_the_notice_is_due()
    assert notices() == 0


@pytest.mark.slow
def test_spawned_processes_give_one_notice_and_leave_no_file(tmp_path):
    script = """
        import multiprocessing, sys
        from liveloader._util.compile_notice import give_notice

        sys.stderr = sys.stdout
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=give_notice)
            child.start()
            child.join()
            print("the child has ended")
            give_notice()
    """
    env = {compile_notice.SWITCH: "1", "TMPDIR": str(tmp_path)}
    assert run_script(tmp_path, script, env=env).endswith(f"{COMMAND}\nthe child has ended\n")
    assert not list(tmp_path.glob("liveloader-*"))


def test_spans_that_overlap_count_once():
    spans = [(8, float("inf")), (0, 3), (2, 4), (2.5, 3.5), (-9, -8)]
    assert seconds_within(spans, 1, 10) == 5


def signalling(monkeypatch, module):
    """An event that is set when a module has found its timeout over, and asks about compiling."""
    event, ask = multiprocessing.Event(), module.left_after_compiling
    monkeypatch.setattr(module, "left_after_compiling", lambda *a: event.set() or ask(*a))
    return event


@pytest.mark.parametrize("pool", [None, threads, processes])
def test_compiling_is_no_wait_for_data_and_no_timeout(now, monkeypatch, pool):
    has_begun, fetch = multiprocessing.Event(), FusedFetcher.__call__
    has_timed_out = pool and signalling(monkeypatch, pool)

    def compile_then_fetch(self, task):
        with compiling:
            has_begun.set()
            assert not pool or has_timed_out.wait(60)
            now.value += 30
        now.value += 1 / 16  # within the timeout, however long the fetch really takes
        return fetch(self, task)

    monkeypatch.setattr(FusedFetcher, "__call__", compile_then_fetch)
    monkeypatch.setattr("liveloader._fetch.spec.CompiledFetcher.warm_up", lambda *_: None)
    options = {"num_workers": 1, "timeout": 0.1} if pool else {}
    init = (lambda worker: None) if pool is processes else None
    loader = DataLoader(numbers(2), 2, worker_init_fn=init, **options)
    batches = iter(loader)
    assert not pool or has_begun.wait(60)
    assert next(batches)[0].tolist() == [0, 1]
    report = loader.report()
    assert (report.waited, report.waiting_share) == (1 / 16, 1)
    assert f"Waiting for kernels to compile: 30.0 s more. {COMMAND}" in report


def test_a_timeout_still_comes_after_compiling():
    class Stalling(Numbers):
        def __getitem__(self, index):
            with compiling:
                pass
            time.sleep(60)

    with contextlib.closing(DataLoader(Stalling(1), num_workers=1, timeout=0.2)) as loader:
        batches = iter(loader)
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
        batches._workers[0].kill()


def test_a_check_of_diagnose_does_not_time_out_while_it_compiles(now, monkeypatch):
    has_begun, has_timed_out = multiprocessing.Event(), multiprocessing.Event()
    ask, calls = subprocesses.left_after_compiling, []

    def asking(*arguments):
        assert has_begun.wait(60)
        calls.append(1)
        if len(calls) > 2:
            has_timed_out.set()
        return ask(*arguments)

    def probe(target):
        with compiling:
            has_begun.set()
            assert has_timed_out.wait(60)
        return []

    monkeypatch.setattr(subprocesses, "left_after_compiling", asking)
    monkeypatch.setattr(diagnosing, "_PROBES", {"Compiling": probe})
    monkeypatch.setattr(diagnosing, "_TIMEOUT", 0.05)
    assert diagnose(TorchLoader(numbers(1))).unfinished == []
