"""The hooks that add our callback to Lightning's Trainers, once a program makes a live loader.

An entry point tells us of each new Trainer. One that is older than the first loader gets the
callback when that loader is made, which may be in the Trainer's own `train_dataloader` hook.
"""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from .._compat.frames import calling_object
from .._loader import frameworks

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"
_waiting: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The Trainers that were made before any loader, each with its package."""


def _callbacks_of_new_trainer(package: str) -> list[Any]:
    if frameworks.has_seen_loader:
        from .lightning_callback import callback

        return [callback(package)]
    trainer = calling_object(package, "Trainer")
    if trainer is not None and type(trainer).__hash__ is not None:
        _waiting[trainer] = package
    return []


for_lightning = functools.partial(_callbacks_of_new_trainer, "lightning.pytorch")
for_pytorch_lightning = functools.partial(_callbacks_of_new_trainer, "pytorch_lightning")


def watch_lightning(loader: Any, is_being_set_up: bool) -> None:
    """Act on a loader that was just made, or that a Trainer or a Fabric is setting up."""
    if not any(name in sys.modules for name in _FABRICS):
        return
    from .lightning_callback import attach, follow_mesh

    while _waiting:
        attach(*_waiting.popitem())
    for package in _PACKAGES:
        if (trainer := calling_object(package, "Trainer")) is not None:
            hooks = attach(trainer, package)  # it was unpickled, if it has no callback yet
            if is_being_set_up:
                hooks.activate(trainer)
                follow_mesh(loader, trainer.strategy)
                return
    for package in _FABRICS if is_being_set_up else ():
        if (fabric := calling_object(package, "Fabric")) is not None:
            follow_mesh(loader, fabric.strategy)
