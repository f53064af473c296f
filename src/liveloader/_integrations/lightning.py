"""Adds our callback to Lightning's Trainers, but only in a program that makes a loader of ours.

An entry point tells us of each new Trainer. One that is older than the first loader gets the
callback when that loader is made, which may be in the Trainer's own `train_dataloader` hook.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .._loader import watchers
from .._loader.loader import DataLoader

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"
_waiting: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The Trainers that were made before any loader, each with its package."""


def for_lightning() -> list[Any]:
    return _callbacks_of_new_trainer("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _callbacks_of_new_trainer("pytorch_lightning")


def _callbacks_of_new_trainer(package: str) -> list[Any]:
    if watchers.has_seen_loader:
        from .lightning_callback import callback

        return [callback(package)]
    for trainer in _callers(package, "Trainer"):
        if type(trainer).__hash__ is not None:
            _waiting[trainer] = package
    return []


def notice(loader: DataLoader[Any], is_being_set_up: bool) -> None:
    """Act on a loader that was just made, or that a Trainer or a Fabric is setting up."""
    from .lightning_callback import attach, follow_mesh

    while _waiting:
        attach(*_waiting.popitem())
    for package in _PACKAGES:
        for trainer in _callers(package, "Trainer"):
            hooks = attach(trainer, package)  # it was unpickled, if it has no callback yet
            if is_being_set_up:
                hooks.activate(trainer)
                follow_mesh(loader, trainer.strategy)
                return
    for package in _FABRICS if is_being_set_up else ():
        for fabric in _callers(package, "Fabric"):
            follow_mesh(loader, fabric.strategy)


def _callers(package: str, class_name: str) -> Iterator[Any]:
    """The innermost object of this class that is running a method on this thread, if one is."""
    kind = getattr(sys.modules.get(package), class_name, None)
    frame: FrameType | None = sys._getframe()
    while kind is not None and frame is not None:
        is_its = frame.f_globals.get("__name__") == kind.__module__
        if is_its and isinstance(caller := frame.f_locals.get("self"), kind):
            yield caller
            return
        frame = frame.f_back
