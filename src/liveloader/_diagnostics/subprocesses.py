"""Running a probe in a subprocess, so that its reads and random draws do not affect the caller."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat.cpython import unshare_value
from .._util.compile_clock import compiling, left_after_compiling
from .._workers.status import WorkerStatus
from .target import Target

Probe = Callable[[Target], Iterator[Any]]
_MAX_UNSHARED = 16 << 20


class Unfinished(RuntimeError):
    """A probe raised, crashed or ran out of time."""


def run_in_subprocess(probe: Probe, target: Target, timeout: float) -> Iterator[Any]:
    """Run `probe` in a subprocess and yield its results. Raise `Unfinished` after `timeout` s."""
    on_device = (isinstance(each, torch.Tensor) and not each.is_cpu for each in target.objects())
    can_fork = sys.platform == "linux" and not any(on_device)
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    status = WorkerStatus()
    process = context.Process(target=_serve, args=(probe, target, sender, status))
    with receiver, sender, _preserve_file_offsets():
        process.start()
        sender.close()
        deadline = time.monotonic() + timeout

        def seconds_left() -> float:
            after_compiling = left_after_compiling(timeout, status.compiling_until())
            return max(0.0, deadline - time.monotonic(), after_compiling)

        try:
            while (is_ready := receiver.poll(seconds_left())) or seconds_left():
                if not is_ready:
                    continue
                if isinstance(message := receiver.recv(), Unfinished):
                    raise message
                if message is None:
                    return
                yield message
            raise Unfinished(f"it took over {timeout:.0f} s")
        except EOFError:
            process.join(1)
            raise Unfinished(f"its process died, with exit code {process.exitcode}") from None
        finally:
            with contextlib.suppress(OSError, AttributeError):
                os.killpg(process.pid, signal.SIGKILL)  # with the loaders' workers
            process.kill()
            process.join()


def _serve(probe: Probe, target: Target, connection: Any, status: WorkerStatus) -> None:
    compiling.watcher = status.set_compiling_until
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
        threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    warnings.simplefilter("ignore")
    try:
        _unshare(target)
        for message in probe(target):
            connection.send(message)
        connection.send(None)
    except Exception as error:
        connection.send(Unfinished(describe(error)))


def _die_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _unshare(target: Target) -> None:
    """Copy the dataset's shared memory, such as an epoch counter, which a fork does not isolate."""
    for each in target.objects():
        if isinstance(each, torch.Tensor) and each.is_cpu and each.layout == torch.strided:
            if each.is_shared() and each.nbytes <= _MAX_UNSHARED:
                each.data = each.detach().clone().share_memory_()
        else:
            unshare_value(each)


def describe(error: BaseException) -> str:
    """Summarise an error without a traceback. A worker's error has its message on the last line."""
    lines = str(error).strip().splitlines()
    if lines and lines[0].startswith("Caught "):
        return lines[-1].rstrip(".")
    summary = itertools.takewhile(lambda line: not line.startswith(" "), lines[:3])
    return f"{type(error).__name__}: {' '.join(summary)}".rstrip(".:")


@contextlib.contextmanager
def _preserve_file_offsets() -> Iterator[None]:
    """Restore the offsets of open files on exit, since a forked process shares and moves them."""
    offsets = {}
    if sys.platform == "linux":
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                    offsets[descriptor] = status, os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        yield
    finally:
        for descriptor, (status, offset) in offsets.items():
            with contextlib.suppress(OSError):
                now = os.fstat(descriptor)
                if os.path.samestat(status, now) and status.st_size == now.st_size:  # not a log
                    os.lseek(descriptor, offset, os.SEEK_SET)
