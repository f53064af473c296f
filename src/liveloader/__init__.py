"""A drop-in PyTorch `DataLoader` that is much faster and can be changed while it runs."""

import importlib
from typing import TYPE_CHECKING

from ._datasets import TransformedDataset
from ._integrations import watch_lightning as _watch_lightning
from ._loader import BatchInfo, DataLoader
from ._loader.watchers import WATCHERS as _WATCHERS

_WATCHERS.append(_watch_lightning)

_LAZY = {
    **dict.fromkeys(["CannotClone", "clone", "register_loader", "upgrade"], "._cloning"),
    "Negatives": "._negatives",
    **dict.fromkeys(["BlockShuffleSampler", "RandomIdentitySampler"], "._samplers"),
    **dict.fromkeys(["register_dataset", "register_transform"], "._adapters"),
    **dict.fromkeys(["Diagnosis", "Finding", "contact_sheet", "diagnose"], "._diagnostics"),
    "Cache": "._cache",
    "FileDataset": "._files",
    "TransformersMixin": "._integrations.transformers",
}

if TYPE_CHECKING:
    from ._adapters import register_dataset, register_transform
    from ._cache import Cache
    from ._cloning import CannotClone, clone, register_loader, upgrade
    from ._diagnostics import Diagnosis, Finding, contact_sheet, diagnose
    from ._files import FileDataset
    from ._integrations.transformers import TransformersMixin
    from ._negatives import Negatives
    from ._samplers import BlockShuffleSampler, RandomIdentitySampler
else:

    def __getattr__(name):
        """The exports that most programs never use are imported when one does."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)


__all__ = [
    "BatchInfo",
    "BlockShuffleSampler",
    "Cache",
    "CannotClone",
    "DataLoader",
    "Diagnosis",
    "FileDataset",
    "Finding",
    "Negatives",
    "RandomIdentitySampler",
    "TransformedDataset",
    "TransformersMixin",
    "clone",
    "contact_sheet",
    "diagnose",
    "register_dataset",
    "register_loader",
    "register_transform",
    "upgrade",
]
