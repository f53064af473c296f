"""What deferred images know of the batch that the current thread is making."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .._util.stopwatch import call_step
from .image_cache import ImageCache
from .slots import BatchSlots


class Scope:
    """One fetcher's settings for deferred images, and what it has learnt from earlier batches."""

    def __init__(self, cache: ImageCache | None = None, slots: BatchSlots | None = None) -> None:
        self.cache, self.slots = cache, slots or BatchSlots()
        self.may_compile = True
        self.steps: Any = None
        """The runner of torchvision's steps, unless they have to run as written."""
        self.images: list[weakref.ref[Any]] | None = None
        """The batch's deferred images, if those that outlive it have to be loaded."""
        self.whole_decodes = 0
        """The number of files to decode whole, because a recent one was cropped several times."""
        self.counts: Counter[str] = Counter()
        """How often each thing has happened since the last batch was reported. See `events`."""


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()
"""The thread's `scope`, which is None unless it is making a batch."""


def run_steps(steps: Sequence[Any], value: Any) -> Any:
    """Apply transforms in turn, as quickly as the current scope can."""
    if current.scope is not None and current.scope.steps is not None:
        return current.scope.steps.run(steps, value)
    return in_turn(steps, value)


def in_turn(steps: Sequence[Any], value: Any) -> Any:
    for step in steps:
        value = call_step(step, value)
    return value
