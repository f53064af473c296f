"""The private names of Python's `multiprocessing` and `threading`."""

import contextlib
import multiprocessing
import multiprocessing.heap
import threading
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .versions import private, require

_BY_VALUE = "Workers send CUDA tensors by value, and cannot send sockets or connections."
PROCESS_REDUCERS = private("Python", ForkingPickler, "_extra_reducers", {}, otherwise=_BY_VALUE)
"""The reducers that libraries register for types that cross processes, such as CUDA tensors."""


@contextlib.contextmanager
def children_allowed() -> Iterator[None]:
    """Let a daemon process start children, which Python forbids lest they be orphaned."""
    plain = "A daemon process cannot start workers."
    config = private("Python", multiprocessing.current_process(), "_config", {}, otherwise=plain)
    daemon = config.pop("daemon", False)
    try:
        yield
    finally:
        if daemon:
            config["daemon"] = daemon


def shared_arena(size: int) -> Any:
    """Return an object with a shared `buffer`, which can be pickled while a process starts."""
    plain = "Worker processes cannot start: pass num_workers=0."
    require("Python", multiprocessing, "heap.Arena", otherwise=plain)
    return multiprocessing.heap.Arena(size)


def unshare_value(value: Any) -> None:
    """Give a `multiprocessing.Value` or `Array` private memory, and leave other objects alone."""
    if type(value).__module__ == "multiprocessing.sharedctypes" and hasattr(value, "_obj"):
        value._obj = type(value._obj).from_buffer_copy(value._obj)


def thread_owner(*, otherwise: str) -> Any:
    """Return the object whose method is the current thread's target, or None."""
    target = private("Python", threading.current_thread(), "_target", otherwise=otherwise)
    return getattr(target, "__self__", None)


def pass_to_children(name: str, value: object) -> None:
    """Have each process that `multiprocessing` spawns unpickle `value`, or with None stop that."""
    plain = "install() does not reach spawned processes: call it in each."
    config = private("Python", multiprocessing.current_process(), "_config", {}, otherwise=plain)
    config.pop(name, None)
    if value is not None:
        config[name] = value
