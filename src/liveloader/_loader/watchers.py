"""Callbacks that notify the integrations, which this package cannot import, of each loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

WATCHERS: list[Callable[[Any, bool], None]] = []
has_seen_loader = False


def announce(loader: Any, *, is_being_set_up: bool = False) -> None:
    """Notify the watchers that a loader was made, or that a trainer is setting it up."""
    global has_seen_loader
    has_seen_loader = True
    for watcher in WATCHERS:
        watcher(loader, is_being_set_up)
