"""A worker process's signal handlers, and its exit when its parent dies."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

DUMP_STACK = getattr(signal, "SIGURG", None)
"""The signal that asks a worker for its stack. It is harmless, and schedulers do not use it."""
_F_SETSIG = 10


@contextlib.contextmanager
def interrupts_blocked(start_method: str) -> Iterator[None]:
    """Shield a child started in this block from Ctrl-C until it has a handler of its own."""
    # A fork server would pass the mask on to processes that are no workers.
    if start_method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def install_handlers(
    parent_link: socket.socket, stack_file: int, parent: int, parent_catches_sigterm: bool
) -> None:
    """Install a worker's handlers. `parent_link` closes when the parent dies."""

    def on_sigterm(number: int, frame: object) -> None:
        # At a preemption the whole job is signalled. A trainer that handles it needs its batches
        # until it has saved, and the worker exits when it does.
        if not _catches_sigterm(parent, otherwise=parent_catches_sigterm):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, on_sigterm)
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to our subprocesses
    if DUMP_STACK is not None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.unregister(DUMP_STACK)
        faulthandler.register(DUMP_STACK, stack_file, all_threads=False)
    _die_with_parent(parent_link)


def _catches_sigterm(pid: int, *, otherwise: bool) -> bool:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        masks = [status.split(f"{name}:")[1].split()[0] for name in ("SigCgt", "SigIgn")]
    except (OSError, IndexError):
        return otherwise
    return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)


def _die_with_parent(parent_link: socket.socket) -> None:
    if sys.platform == "linux":
        import fcntl

        # The kernel itself kills us when the other end closes, even inside a stuck C call.
        fcntl.fcntl(parent_link, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_link, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_link, fcntl.F_SETFL, os.O_ASYNC)
        with contextlib.suppress(BlockingIOError):
            parent_link.recv(1, socket.MSG_DONTWAIT)
            os._exit(1)
    else:
        threading.Thread(target=_exit_after_parent, daemon=True).start()


def _exit_after_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
