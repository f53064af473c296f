"""The earlier module and class names that users' pickles of datasets, samplers and loaders hold."""

import functools
import importlib
import sys
import types
from typing import Any

_MOVED = {
    "_files.cache": ("_files.index_store", {"Cache": "IndexStore"}),
    "_loader.info": ("_loader.batch_info", {"BatchInfo": ""}),
    "_plan.blocks": ("_samplers.block_order", {"Blocked": "BlockShuffleOrder", "_Windows": ""}),
    "_plan.weights": ("_edits.weights", {"Weights": ""}),
    "_samplers.identities": (
        "_samplers.identity_batches",
        {"Identities": "", "Rules": "IdentityRules"},
    ),
}
"""For each earlier module: today's, and its classes, with today's name where that differs."""


def _find(module: str, classes: dict[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"liveloader.{module}"), classes[name] or name)


def moved_to(module: str, **classes: str) -> Any:
    """Return the `__getattr__` for a module that still exists, but has lost these classes."""
    return functools.partial(_find, module, classes)


def keep_earlier_names() -> None:
    """Let pickle find each class under its earlier name, importing nothing until it does."""
    for earlier, today in _MOVED.items():
        alias = sys.modules[f"liveloader.{earlier}"] = types.ModuleType(f"liveloader.{earlier}")
        vars(alias)["__getattr__"] = functools.partial(_find, *today)
