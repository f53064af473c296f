"""What trainers need in order to follow a live loader. None is imported until it is used."""

from __future__ import annotations

import sys
from typing import Any

_LIGHTNINGS = "lightning.fabric", "lightning_fabric"


def watch_lightning(loader: Any, is_being_set_up: bool) -> None:
    """Tell the Lightning integration of a loader, in a program that has imported Lightning."""
    if any(name in sys.modules for name in _LIGHTNINGS):
        from .lightning import notice

        notice(loader, is_being_set_up)
