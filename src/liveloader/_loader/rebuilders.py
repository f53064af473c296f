"""Noticing a library that builds another loader from ours, and would train on that unannounced.

None of them calls a method of ours. They do read attributes, so some of those look at who asks.
They go by the reader's package, so that a rename within it cannot silence a warning.
"""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Any

from .watchers import announce

if TYPE_CHECKING:
    from .loader import DataLoader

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


class Traced(float):
    """A timeout that remembers its loader, by which `upgrade` finds that in the rebuilt one."""

    origin: DataLoader[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def on_reading_timeout(loader: DataLoader[Any], timeout: float) -> float:
    """All who rebuild a loader as torch's class read this."""
    module, function = _reader()
    package = module.partition(".")[0]
    if package not in _REMEDIES:
        return timeout
    is_skipping = package == "accelerate" and "skip" in function
    if is_skipping and loader._options.distributed:
        raise RuntimeError(
            "skip_first_batches would give every process all of the data, since it rebuilds this "
            f"loader as torch's. {_TO_RESUME}"
        )
    warnings.warn(
        f"{package.title()} replaces this loader with torch's, which has none of liveloader's "
        f"speed, options and edits. {_TO_RESUME if is_skipping else _REMEDIES[package]}",
        stacklevel=3,
    )
    traced = Traced(timeout)
    traced.origin = loader
    return traced


def on_reading_context(loader: DataLoader[Any]) -> None:
    """Lightning Fabric reads this before it calls our class again, with another sampler."""
    module = _reader()[0]
    if module.partition(".")[0] in _LIGHTNINGS and "fabric" in module:
        loader._session.is_superseded = True


def on_reading_init(loader: DataLoader[Any]) -> None:
    """Lightning's Trainer and Fabric read `worker_init_fn` of each loader that they set up."""
    if _reader()[0].partition(".")[0] in _LIGHTNINGS:
        announce(loader, is_being_set_up=True)


def warn_if_superseded(loader: DataLoader[Any], action: str) -> None:
    if loader._session.is_superseded:
        warnings.warn(
            f"Training runs on a copy of this loader, which its {action} does not concern. Use the "
            "one that upgrade() or the trainer has made. With distributed=True, Lightning makes "
            "none.",
            stacklevel=3,
        )


def _reader() -> tuple[str, str]:
    """The module and the function that read a property."""
    frame = sys._getframe(3)
    while frame.f_code.co_name == "<dictcomp>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
