"""Datasets and comparisons that the tests share. Spawned workers import this, so it stays light."""

import importlib.util
import io
import os
import random
import socket
import subprocess
import sys
import textwrap
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset, get_worker_info

TESTS = Path(__file__).parent
TorchLoader = torch.utils.data.DataLoader


def numbers(count):
    """A recognised dataset whose sample i is (i,)."""
    return TensorDataset(torch.arange(count))


class Numbers(Dataset):
    """The same, written by hand. `bad` samples raise, and `slow` ones sleep."""

    def __init__(self, count, bad=(), slow=()):
        self.count, self.bad, self.slow = count, bad, slow

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError("a broken sample")
        if index in self.slow:
            time.sleep(60)
        return (torch.tensor(range(self.count)[index]),)


def draws():
    return torch.rand(2), np.random.rand(), random.random()


class Noisy(Dataset):
    """Draws from all three global generators, and shows which worker read it."""

    def __len__(self):
        return 23

    def __getitem__(self, key):
        info = get_worker_info()
        worker = (info.id, info.num_workers, info.seed, info.dataset is self) if info else ()
        return {"key": key, "draws": draws(), "worker": worker, "tag": getattr(self, "tag", "")}


class Stream(IterableDataset):
    """Numbers, split unevenly over the workers."""

    def __init__(self, count, noisy=False):
        self.count, self.noisy = count, noisy

    def __iter__(self):
        info = get_worker_info()
        for number in range(self.count):
            if info is None or min(number % 5, info.num_workers - 1) == info.id:
                yield (number, draws()) if self.noisy else (number,)


def seed_all(seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def items(batches):
    """The first field of each batch, as lists."""
    return [batch[0].tolist() for batch in batches]


def flat(batches):
    return [item for batch in items(batches) for item in batch]


def assert_same(got, wanted, atol=0.0, strides=True):
    """Equal in container types, dtypes, shapes, strides and values."""
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, rtol=0, atol=atol, equal_nan=True)
        if strides and wanted.layout == torch.strided:
            assert got.stride() == wanted.stride()
    elif isinstance(wanted, Mapping):
        assert list(got) == list(wanted)
        assert_same(list(got.values()), list(wanted.values()), atol, strides)
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted)
        for ours, theirs in zip(got, wanted, strict=True):
            assert_same(ours, theirs, atol, strides)
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    else:
        assert got == wanted


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def printed(error):
    return "".join(traceback.format_exception(error))


_FORKING = "import multiprocessing; multiprocessing.set_start_method('fork', force=True)\n"


def start_script(folder, text, **options):
    script = folder / "script.py"
    script.write_text(_FORKING + textwrap.dedent(text))
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = TESTS, TESTS.parent / "src", *map(os.path.abspath, inherited)
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        **options.pop("env", {}),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*options.pop("prefix", []), sys.executable, str(script)]
    return subprocess.Popen(command, env=env, cwd=folder, **pipes, **options)


def run_script(folder, text, seconds=150, **options):
    """The output of a script, which must succeed without a word on stderr."""
    with start_script(folder, text, **options) as process:
        try:
            out, err = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert (process.returncode, err) == (0, ""), err
    return out


def realdata():
    """The module that opens the real data sets, which a checkout does not include."""
    path = TESTS.parent.parent / "shared" / "data" / "realdata.py"
    if not path.exists():
        pytest.skip("the real data sets are not beside this checkout")
    spec = importlib.util.spec_from_file_location("realdata", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Drawing(Numbers):
    """Sample i is i, and a number from each global generator. It remembers what was read."""

    def __init__(self, count, bad=()):
        super().__init__(count, bad)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return (*super().__getitem__(index), torch.rand(()), np.random.rand(), random.random())


def rows(batches):
    """Each sample of some batches as a flat list of numbers, whatever the batch sizes."""

    def columns(batch):
        if isinstance(batch, torch.Tensor):
            return batch.reshape(len(batch), -1).double()
        return torch.cat([columns(part) for part in batch], dim=1)

    return [row for batch in batches for row in columns(batch).tolist()]


# A rank aborts if a thread of gloo's is still freeing the tensors of the script's last collective
# as Python finalizes. That liveloader's own threads have ended is checked in test_exit.py.
_AWAITING_GLOO = """
import atexit

@atexit.register
def _await_gloo():
    import contextlib, pathlib, time

    def is_running(thread):
        with contextlib.suppress(OSError):
            return "(pt_gloo_runloop) R" in (thread / "stat").read_text()

    while any(map(is_running, pathlib.Path("/proc/self/task").glob("*"))):
        time.sleep(0.01)
"""


def run_ranks(folder, text, world_size=2):
    """Run a script in several processes, with what torchrun would put in their environments."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = {**meeting, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    text, processes = _AWAITING_GLOO + textwrap.dedent(text), []
    for rank in range(world_size):
        (folder / str(rank)).mkdir(exist_ok=True)
        env = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank), "SHARED": str(folder)}
        processes.append(start_script(folder / str(rank), text, env=env))
    try:
        errors = [process.communicate(timeout=170)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * world_size, "\n".join(errors)
