"""`run --report`: each loader's report, or the reason that it stayed torch's, printed at exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from .._compat.frames import is_called_by, users_line
from .._compat.torch_data import iterator_hooks
from .._loader import frameworks
from .._util.patching import Patches

if TYPE_CHECKING:
    from .._loader.session import Session

_UNUSED = "It was never iterated."
_MOST_A_LINE = 10
"""How many loaders of one line of the program are reported. It may make one at every step."""


@dataclass
class _LoaderRecord:
    """What is known of one loader, which outlasts it."""

    title: str
    is_shown: bool
    loader: weakref.ref[Any] | None = None
    notes: list[str] = field(default_factory=list)
    session: Session | None = None
    text: str = ""

    def settle(self) -> None:
        """Take the report's text, and let go of the dataset, workers and cache."""
        if (session := self.session) is not None:
            self.session = None
            self.text = session.report() if session.stats.epochs else _UNUSED

    def settle_if_done(self) -> None:
        # An iterator may outlive its loader, as in `batches = iter(DataLoader(...))`.
        if self.session and not (self.loader and self.loader()) and not self.session.running():
            self.settle()


class _Records:
    """The entries of this process."""

    def __init__(self, *, is_program: bool) -> None:
        self.pid, self.is_program = os.getpid(), is_program
        self.shown: list[_LoaderRecord] = []
        self.living: dict[int, _LoaderRecord] = {}
        self.lines: Counter[str] = Counter()
        atexit.register(self.print)

    def entry(self, loader: Any, *, is_shown: bool = True) -> _LoaderRecord:
        if (known := self.living.get(id(loader))) is not None:
            return known
        for earlier in self.shown:
            earlier.settle_if_done()
        line = users_line().removeprefix("<string>:1")  # the command of a spawned process
        is_shown = is_shown and not is_called_by("liveloader._diagnostics")
        self.lines[line] += is_shown
        title = f"{type(loader).__name__} of {type(getattr(loader, 'dataset', None)).__name__}"
        is_shown = is_shown and self.lines[line] <= _MOST_A_LINE
        entry = self.living[id(loader)] = _LoaderRecord(
            f"{title} at {line}" if line else title, is_shown
        )
        entry.loader = weakref.ref(loader, functools.partial(self._on_collected, id(loader)))
        if is_shown:
            self.shown.append(entry)
            # A child of multiprocessing runs these at its end, and not always those of atexit.
            multiprocessing.util.Finalize(None, self.print, exitpriority=100)
        return entry

    def _on_collected(self, key: int, reference: object) -> None:
        entry = self.living.pop(key)
        # This interrupts any code, so it leaves a report that would have to prepare a fetcher.
        stats = entry.session and entry.session.stats
        if self.pid == os.getpid() and stats and (stats.seen or not stats.epochs):
            entry.settle_if_done()

    def print(self) -> None:
        if self.pid != os.getpid():
            return
        self.pid, parts = 0, []
        name = f"liveloader, rank {os.environ['RANK']}" if "RANK" in os.environ else "liveloader"
        for entry in self.shown:
            try:
                entry.settle()
            except Exception as error:  # the other reports are still of use
                entry.text = f"Its report raised {error!r}."
            # Each spawned worker makes the loaders at the top of the script again.
            if self.is_program or entry.text != _UNUSED:
                parts.append("\n".join(filter(None, [entry.title, *entry.notes, entry.text])))
        for line, count in self.lines.items():
            if count > _MOST_A_LINE:
                parts.append(f"{count - _MOST_A_LINE:,} more loaders at {line or 'a library'}")
        if self.is_program and not parts:
            parts.append("this process made no DataLoader")
        with contextlib.suppress(OSError, ValueError):  # the program has closed the stream
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            # In one write, so that the ranks' reports do not interleave.
            sys.stderr.write("".join(f"\n{name}: {part}\n" for part in parts))
            sys.stderr.flush()


_records: _Records | None = None


def begin(*, is_program: bool) -> None:
    """Keep track of all loaders from now on. `is_program` is False in the program's children."""
    global _records
    _records = _Records(is_program=is_program)
    frameworks.WATCHERS.append(_on_live_loader)
    Patches(iterator_hooks(_on_torchs_iterator)).apply(begin)


def _entry(loader: Any, *, is_shown: bool = True) -> _LoaderRecord | None:
    global _records
    if _records is None or get_worker_info() is not None:
        return None
    if _records.pid != os.getpid():  # forked, and the parent reports its own
        _records = _Records(is_program=False)
    return _records.entry(loader, is_shown=is_shown)


def note(loader: Any, text: str) -> None:
    """Add a line to a loader's report."""
    if (entry := _entry(loader)) is not None and text not in entry.notes:
        entry.notes.append(text)


def ignore(loader: Any) -> None:
    """Leave a loader out that is not the program's."""
    _entry(loader, is_shown=False)


def _on_live_loader(loader: Any, is_being_set_up: bool) -> None:
    from .._loader.control import LoaderControl

    if (entry := _entry(loader)) is not None and entry.is_shown:
        entry.session = LoaderControl(loader).session


def _on_torchs_iterator(loader: Any) -> None:
    if (entry := _entry(loader)) is not None and not entry.notes:
        from .subclasses import why_unsafe

        why = why_unsafe(loader) or "torch's constructor did not make it under install()"
        entry.notes.append(f"It stays torch's, since {why}.")
