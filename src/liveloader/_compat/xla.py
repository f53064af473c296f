"""PyTorch/XLA's `ParallelLoader`, which iterates a loader on a thread of its own."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from .cpython import thread_owner
from .versions import can_use

_PLAIN = (
    "Behind MpDeviceLoader, a loader's error may end the epoch unseen, and state_dict() will not "
    "warn of batches that were read ahead: use state_dict(after=info)."
)


def _current_reader() -> Any:
    """Return the `ParallelLoader` whose thread this is, or None."""
    owner = thread_owner(otherwise=_PLAIN) if "torch_xla" in sys.modules else None
    is_xla = any(kind.__module__.startswith("torch_xla.") for kind in type(owner).__mro__)
    return owner if is_xla and _is_known(owner) else None


def _is_known(reader: Any) -> bool:
    names = "_exception_queue.put", "_queues.values", "_threads", "close"
    return can_use("torch_xla", reader, *names, otherwise=_PLAIN) and all(
        can_use(
            "torch_xla", queues, "cpu_loader_queue.close_write", "queue._items", otherwise=_PLAIN
        )
        for queues in reader._queues.values()
    )


def pass_on(error: Exception) -> None:
    """Have the training loop raise a loader's error, on which XLA would end the epoch or hang."""
    if not isinstance(error, StopIteration) and (reader := _current_reader()) is not None:
        reader._exception_queue.put(error)
        for queues in reader._queues.values():
            queues.cpu_loader_queue.close_write()


def _nobody() -> None:
    return None


class XlaReader:
    """The `ParallelLoader` that began a loader's latest epoch, if one did."""

    def __init__(self) -> None:
        self._latest: Callable[[], Any] = _nobody

    def begin_epoch(self, is_rewound: bool) -> None:
        reader, earlier = _current_reader(), self._latest()
        if is_rewound and earlier is not None and earlier is not reader:
            earlier.close()  # or its thread would go on reading the same iterator
        self._latest = _nobody if reader is None else weakref.ref(reader)

    def warn_if_ahead(self) -> None:
        reader = self._latest()
        if reader is not None and (
            any(thread.is_alive() for thread in reader._threads)
            or any(queues.queue._items for queues in reader._queues.values())
        ):
            warnings.warn(
                "XLA's MpDeviceLoader has read ahead, so this state skips batches that were never "
                "used. Make the loader with with_info=True and call state_dict(after=info).",
                stacklevel=4,
            )
