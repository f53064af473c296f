"""Noticing the frameworks that set up a live loader, or silently train on a rebuilt one.

They call none of the loader's methods. They do read attributes, so some getters look at who asks.
Those go by the reader's package, so that a rename within it cannot silence a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from .._compat.frames import property_reader

_LIGHTNINGS = "lightning", "lightning_fabric", "pytorch_lightning"
_TO_RESUME = "To resume, use the loader's state_dict() and load_state_dict()."
_REMEDIES = {
    "accelerate": "Train on liveloader.upgrade(prepared), which brings them back.",
    "ray": (
        "Make the loader with distributed=True, and pass add_dist_sampler=False to "
        "prepare_data_loader."
    ),
    "opacus": "Privacy accounting needs that one, so pass torch's loader.",
}
WATCHERS: list[Callable[[Any, bool], None]] = []
"""The integrations' callbacks for each loader, since this package cannot import them."""
has_seen_loader = False


def announce(loader: Any, *, is_being_set_up: bool = False) -> None:
    """Notify the watchers that a loader was made, or that a trainer is setting it up."""
    global has_seen_loader
    has_seen_loader = True
    for watcher in WATCHERS:
        watcher(loader, is_being_set_up)


class TracedTimeout(float):
    """A timeout that remembers its loader, so that `upgrade` can find the original of a copy."""

    origin: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def on_reading_timeout(loader: Any, timeout: float, *, stays_live: bool = False) -> float:
    """Warn if the reader is rebuilding the loader as torch's class, which needs `timeout`."""
    module, function = property_reader()
    package = module.partition(".")[0]
    if package not in _REMEDIES:
        return timeout
    is_skipping = package == "accelerate" and "skip" in function
    if is_skipping and loader._options.distributed:
        raise RuntimeError(
            "skip_first_batches would give every process all of the data, since it rebuilds this "
            f"loader as torch's. {_TO_RESUME}"
        )
    if not stays_live:
        warnings.warn(
            f"{package.title()} replaces this loader with torch's, which has none of liveloader's "
            f"speed, options and edits. {_TO_RESUME if is_skipping else _REMEDIES[package]}",
            stacklevel=3,
        )
    traced = TracedTimeout(timeout)
    traced.origin = loader
    return traced


def on_reading_context(loader: Any) -> None:
    """Mark the loader as superseded if Lightning Fabric is about to rebuild it."""
    module = property_reader()[0]
    if module.partition(".")[0] in _LIGHTNINGS and "fabric" in module:
        loader._session.is_superseded = True


def on_reading_init(loader: Any) -> None:
    """Announce a loader that Lightning is setting up, which is when it reads `worker_init_fn`."""
    if property_reader()[0].partition(".")[0] in _LIGHTNINGS:
        announce(loader, is_being_set_up=True)


def warn_if_superseded(loader: Any, action: str) -> None:
    if loader._session.is_superseded:
        warnings.warn(
            f"Training runs on a copy of this loader, which its {action} does not concern. Use the "
            "one that upgrade() or the trainer has made. With distributed=True, Lightning makes "
            "none.",
            stacklevel=3,
        )
