"""Noticing a library that builds another loader from ours, and would train on that unannounced.

None of them calls a method of ours. They do read attributes, so two of those look at who asks.
"""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loader import DataLoader

_PREPARE = "accelerate", "prepare_data_loader"
_SKIP = "accelerate", "skip_first_batches"
_WAYS_OUT = {
    _PREPARE: "Train on liveloader.upgrade(prepared), which brings them back.",
    _SKIP: "To resume, use the loader's state_dict() and load_state_dict().",
    ("ray", "with_sampler"): (
        "Make the loader with distributed=True, and pass add_dist_sampler=False to "
        "prepare_data_loader."
    ),
    ("opacus", "from_data_loader"): "Privacy accounting needs that one, so pass torch's loader.",
}


class Traced(float):
    """A timeout that remembers its loader, by which `upgrade` finds that in the rebuilt one."""

    origin: DataLoader[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def on_reading_timeout(loader: DataLoader[Any], timeout: float) -> float:
    """All who rebuild a loader as torch's class read this."""
    module, function = _reader()
    reader = module.partition(".")[0], function
    if reader not in _WAYS_OUT:
        return timeout
    if reader == _SKIP and loader._options.distributed:
        raise RuntimeError(
            "skip_first_batches would give every process all of the data, since it rebuilds this "
            f"loader as torch's. {_WAYS_OUT[reader]}"
        )
    warnings.warn(
        f"{reader[0].title()} replaces this loader with torch's, which has none of liveloader's "
        f"speed, options and edits. {_WAYS_OUT[reader]}",
        stacklevel=3,
    )
    traced = Traced(timeout)
    traced.origin = loader
    return traced


def on_reading_context(loader: DataLoader[Any]) -> None:
    """Lightning Fabric reads this before it calls our class again, with another sampler."""
    if _reader()[0].endswith("fabric.utilities.data"):
        loader._runtime.is_superseded = True


def warn_if_superseded(loader: DataLoader[Any], action: str) -> None:
    if loader._runtime.is_superseded:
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
