"""Worker processes that die, stall or outstay their welcome. None of this may hang."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from helpers import Numbers, Stream, flat, items, numbers, run_script, start_script
from torch.utils.data import Dataset

from liveloader import DataLoader, TransformedDataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they look at Linux's processes")


class Does(Numbers):
    def __init__(self, action):
        super().__init__(40)
        self.action = action

    def __getitem__(self, index):
        if index == 7:
            self.action()
        return super().__getitem__(index)


def die_and_leave_a_child():
    if not os.fork():  # it holds the worker's end of the connection open
        time.sleep(3)
    os._exit(3)


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "SIGTERM"),
        (lambda: ctypes.string_at(0), r"(?s)SIGSEGV.*in string_at"),
        (die_and_leave_a_child, "exit code 3"),
    ],
)
def test_a_dead_worker_is_reported_with_its_samples(action, named):
    # The first worker is stuck, so the death is noticed while another batch is awaited.
    dataset = Does(action)
    dataset.slow = [0]
    iterator = iter(DataLoader(dataset, 4, num_workers=2))
    started = time.monotonic()
    with pytest.raises(RuntimeError, match=named) as caught:
        next(iterator)
    assert time.monotonic() - started < 2
    assert str(caught.value).startswith("DataLoader worker (pid(s) ")
    assert "sample at index 7, and held the samples [4, 5, 6, 7]" in str(caught.value)
    assert [worker.is_alive() for worker in iterator._workers] == [True, False]
    iterator._workers[0].kill()


def test_the_next_epoch_replaces_dead_persistent_workers():
    loader = DataLoader(Numbers(40), 4, num_workers=2, persistent_workers=True)
    list(loader)
    loader._iterator._workers[0].kill()
    loader._iterator._workers[0].join()
    assert flat(loader) == list(range(40))
    loader._iterator._shutdown_workers()
    assert flat(loader) == list(range(40))


def test_a_timeout_names_the_sample_and_shows_where_the_worker_stands():
    reached, may_go_on = multiprocessing.Semaphore(0), multiprocessing.Event()

    class Stalling(Numbers):
        def __getitem__(self, index):
            if index in (7, 8, 12):  # a worker that reads 8 or 12 has sent its first batch
                reached.release()
            if index == 7:
                may_go_on.wait(60)
            return super().__getitem__(index)

    iterator = iter(DataLoader(Stalling(40), 4, num_workers=2, timeout=0.4))
    assert reached.acquire(timeout=60) and reached.acquire(timeout=60)
    next(iterator)
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 0.4 seconds") as caught:
        next(iterator)
    assert "reading the sample at index 7" in str(caught.value)
    assert f'File "{__file__}"' in str(caught.value)
    may_go_on.set()
    assert reached.acquire(timeout=60)
    assert flat(iterator) == list(range(4, 40))


def test_close_from_another_thread_ends_a_wait():
    loader = DataLoader(Numbers(8, slow=[0]), 4, num_workers=1)
    closer = threading.Timer(0.3, loader.close)
    iterator = iter(loader)
    closer.start()
    assert list(iterator) == []
    closer.join()
    assert not iterator._workers[0].is_alive()


def is_gone(pids, patience=5):
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        try:
            pids = [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess as gone:
            pids.remove(gone.pid)
        if not pids:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_go_with_a_killed_trainer(tmp_path, method):
    script = f"""
        import ctypes, os, time, torch
        from liveloader import DataLoader

        class Stuck:
            def __len__(self):
                return 99

            def __getitem__(self, index):
                if index > 1:
                    ctypes.PyDLL(None).sleep(60)  # holds the GIL
                return torch.ones(100_000)

        if __name__ == "__main__":
            iterator = iter(DataLoader(Stuck(), num_workers=2, multiprocessing_context="{method}"))
            kept = next(iterator), next(iterator)
            if not os.fork():  # a bystander that outlives the trainer
                time.sleep(20)
                os._exit(0)
            print(*(worker.pid for worker in iterator._workers), flush=True)
            time.sleep(60)
    """
    with start_script(tmp_path, script, start_new_session=True) as trainer:
        try:
            workers = list(map(int, trainer.stdout.readline().split()))
            maps = [m.path for pid in workers for m in psutil.Process(pid).memory_maps()]
            trainer.kill()
            assert len(workers) == 2
            assert is_gone(workers)
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)
    shared = [path for path in maps if "/dev/shm" in path or "memfd" in path]
    assert shared
    assert not any(map(os.path.exists, shared))


def signal_group(tmp_path, script, number):
    with start_script(tmp_path, script, start_new_session=True) as trainer:
        workers = list(map(int, trainer.stdout.readline().split()))
        os.killpg(trainer.pid, number)
        out, err = trainer.communicate(timeout=30)
    assert len(workers) == 2
    assert is_gone(workers)
    return out, err


@pytest.mark.slow
def test_ctrl_c_gives_one_traceback(tmp_path):
    script = """
        import signal
        from helpers import Numbers
        from liveloader import DataLoader

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        iterator = iter(DataLoader(Numbers(9, slow=[1, 2]), num_workers=2))
        print(*(worker.pid for worker in iterator._workers), flush=True)
        list(iterator)
    """
    _, err = signal_group(tmp_path, script, signal.SIGINT)
    assert err.count("Traceback") == 1
    assert err.rstrip().endswith("KeyboardInterrupt")


@pytest.mark.slow
def test_a_trainer_that_handles_sigterm_keeps_its_batches(tmp_path):
    script = """
        import signal, sys, time
        from helpers import Numbers, flat
        from liveloader import DataLoader

        def save(*_):
            time.sleep(1)
            print(len(flat(iterator)))
            sys.exit()

        iterator = iter(DataLoader(Numbers(100), num_workers=2, persistent_workers=True))
        next(iterator), next(iterator)
        signal.signal(signal.SIGTERM, save)
        print(*(worker.pid for worker in iterator._workers), flush=True)
        time.sleep(60)
    """
    assert signal_group(tmp_path, script, signal.SIGTERM) == ("98\n", "")


@pytest.mark.slow
def test_a_small_dev_shm_is_enough(tmp_path):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m x /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a private /dev/shm")
    script = """
        import torch
        from liveloader import DataLoader

        samples = [torch.full((3, 224, 224), float(i)) for i in range(8)] * 96
        for collate_fn in (None, lambda s: torch.utils.data.default_collate(s) + 0):
            batches = list(DataLoader(samples, 128, num_workers=2, collate_fn=collate_fn))
            print(sum(torch.equal(batch, torch.stack(samples[:128])) for batch in batches))
    """
    assert run_script(tmp_path, script, prefix=mount) == "6\n6\n"


@pytest.mark.slow
def test_kept_batches_hold_no_files_open(tmp_path):
    script = """
        import resource, torch
        from liveloader import DataLoader

        class Rows:
            def __len__(self):
                return 5000

            def __getitem__(self, index):
                return torch.full((10_000,), float(index)), index

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        kept = list(DataLoader(Rows(), num_workers=2))
        print(sum(bool((x == i).all() and y == i) for i, (x, y) in enumerate(kept)))
    """
    assert run_script(tmp_path, script) == "5000\n"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_thousand_broken_epochs_leave_nothing_behind(tmp_path):
    script = """
        import gc, psutil, torch
        from liveloader import DataLoader

        samples = [torch.ones(20_000)] * 64
        loaders = [
            DataLoader(samples, 4, num_workers=1),
            DataLoader(samples, 4, num_workers=2, persistent_workers=True),
            DataLoader(torch.utils.data.TensorDataset(torch.stack(samples)), 4, num_workers=2),
        ]
        me = psutil.Process()
        gc.disable()
        for epoch in range(1001):
            for loader in loaders:
                for batch in loader:
                    break
            if epoch in (400, 1000):  # by then the heaps of the workers have settled
                family = [me, *me.children()]
                memory = sum(process.memory_info().rss for process in family) >> 20
                print(len(family), me.num_threads(), sum(p.num_fds() for p in family), memory)
    """
    lines = run_script(tmp_path, script, seconds=550).splitlines()
    early, late = ([*map(int, line.split())] for line in lines)
    assert late[:3] == early[:3]
    assert late[3] < early[3] + 20


@pytest.mark.parametrize("dataset", [Numbers, numbers, Stream])
def test_loaders_on_background_threads(dataset):
    results = []

    def consume():
        results.append(sorted(flat(DataLoader(dataset(50), 4, num_workers=2))))

    threads = [threading.Thread(target=consume) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [list(range(50))] * 3


def test_threads_start_their_workers_one_at_a_time(monkeypatch):
    fork, forking, most = os.fork, [], []

    def slow_fork():
        forking.append(None)
        time.sleep(0.05)
        most.append(len(forking))
        forking.pop()
        return fork()

    monkeypatch.setattr(os, "fork", slow_fork)
    loaders = [DataLoader(Numbers(8), 4, num_workers=2) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(flat, loaders)) == [list(range(8))] * 3
    assert most == [1] * 6


def test_workers_outlive_the_thread_that_started_them():
    loader, started = DataLoader(Numbers(50), 4, num_workers=2), []
    thread = threading.Thread(target=lambda: started.append(iter(loader)))
    thread.start()
    thread.join()
    assert flat(started[0]) == list(range(50))


def test_loaders_zipped():
    loaders = [DataLoader(kind(50), 4, num_workers=2) for kind in (numbers, Numbers, Numbers)]
    steps = [items(batches) for batches in zip(*loaders, strict=True)]
    assert steps == [[list(range(50))[start : start + 4]] * 3 for start in range(0, 50, 4)]


class Nested(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (sum(flat(self.inner)) + index,)


@pytest.mark.parametrize("outer", [DataLoader, torch.utils.data.DataLoader])
def test_a_loader_inside_a_workers_dataset(counting, outer):
    inner = counting(10, 3)
    list(inner)
    assert flat(outer(Nested(inner), 1, num_workers=2)) == [45, 46, 47, 48]
    assert flat(inner) == list(range(10))


@pytest.mark.parametrize("dataset", [Numbers, numbers])
def test_an_iterator_inherited_over_a_fork_says_so(dataset):
    iterator = iter(DataLoader(dataset(50), 1, num_workers=1))
    with pytest.raises(RuntimeError, match="before a fork"):
        list(DataLoader(Nested(iterator), num_workers=1))
    assert flat(iterator) == list(range(50))


@pytest.mark.slow
def test_a_fork_while_numba_compiles_and_threads_work(tmp_path):
    script = """
        import sys, threading, time, warnings
        from helpers import Numbers, flat
        from liveloader import DataLoader
        from vision import cifar, recipe

        warnings.simplefilter("ignore", DeprecationWarning)
        done = threading.Event()

        def train():
            while not done.is_set():
                list(DataLoader(cifar(recipe(), count=500), 50, num_workers=2))

        class NeedsKernels(Numbers):
            def __getitem__(self, index):
                return (len(list(DataLoader(cifar(recipe()), 5))),)

        thread = threading.Thread(target=train)
        thread.start()
        while "numba" not in sys.modules:
            time.sleep(0.01)
        print([flat(DataLoader(NeedsKernels(2), num_workers=2)) for _ in range(5)] == [[4, 4]] * 5)
        done.set()
        thread.join()
    """
    assert run_script(tmp_path, script, env={"NUMBA_CACHE_DIR": str(tmp_path)}) == "True\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_what_cannot_be_pickled_is_named(method):
    context = {"num_workers": 1, "multiprocessing_context": method}
    dataset = TransformedDataset(TransformedDataset(Numbers(4), lambda x: x))
    dataset.lock = multiprocessing.get_context(method).Lock()
    errors = (pickle.PicklingError, AttributeError)
    with pytest.raises(errors, match=r"dataset\.dataset\.transform, the function <lambda> of .*py"):
        iter(DataLoader(dataset, **context))
    with pytest.raises(errors, match=r"^collate_fn, the function <lambda>"):
        iter(DataLoader(Numbers(4), collate_fn=lambda x: x, **context))


class Counts(Numbers):
    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().__getitem__(index)


@pytest.mark.slow
def test_shared_values_reach_a_spawned_worker():
    dataset = Counts(6)
    dataset.reads = multiprocessing.get_context("spawn").Value("i")
    list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn"))
    assert dataset.reads.value == 6


@pytest.mark.slow
def test_a_missing_main_guard_is_an_error_even_with_a_large_dataset(tmp_path):
    script = """
        from liveloader import DataLoader

        list(DataLoader([bytes(10**7)], num_workers=1, multiprocessing_context="spawn"))
    """
    with start_script(tmp_path, script) as trainer:
        _, err = trainer.communicate(timeout=90)
    assert "start training under" in err.splitlines()[-1]


def test_an_error_that_was_caught_keeps_no_workers_alive():
    gc.disable()
    try:
        before = set(multiprocessing.active_children())
        with contextlib.suppress(ValueError):
            list(DataLoader(Numbers(40, bad=[3]), 2, num_workers=2))
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()
