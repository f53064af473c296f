"""A drop-in PyTorch `DataLoader` that is much faster and can be changed while it runs."""

import importlib
from typing import TYPE_CHECKING

from ._datasets.transformed import TransformedDataset
from ._install.installing import install, uninstall
from ._install.installing import install_as_launched as _install_as_launched
from ._integrations.lightning import watch_lightning as _watch_lightning
from ._loader.batch_info import BatchInfo
from ._loader.frameworks import WATCHERS as _WATCHERS
from ._loader.loader import DataLoader
from ._util.renamed import keep_earlier_names as _keep_earlier_names

_keep_earlier_names()
_WATCHERS.append(_watch_lightning)
_install_as_launched()

_LAZY = {
    "BlockShuffleSampler": "._samplers.blocks",
    "BudgetSampler": "._samplers.budget.sampler",
    "Cache": "._cache.options",
    "CannotClone": "._cloning.errors",
    "FileDataset": "._files.dataset",
    "MixtureSampler": "._samplers.mixture",
    "Negatives": "._negatives.options",
    "PackedDataset": "._datasets.packed",
    "PadCollate": "._collation.padding",
    "RandomIdentitySampler": "._samplers.identity",
    "TransformersMixin": "._integrations.transformers",
    "contact_sheet": "._diagnostics.sheet",
    "diagnose": "._diagnostics.diagnosing",
    "register_dataset": "._tree.resolve",
    "register_transform": "._transforms.registry",
    "upgrade": "._cloning.upgrading",
    **dict.fromkeys(["Diagnosis", "Finding"], "._diagnostics.results"),
    **dict.fromkeys(["clone", "register_loader"], "._cloning.copying"),
}

if TYPE_CHECKING:
    from ._cache.options import Cache
    from ._cloning.copying import clone, register_loader
    from ._cloning.errors import CannotClone
    from ._cloning.upgrading import upgrade
    from ._collation.padding import PadCollate
    from ._datasets.packed import PackedDataset
    from ._diagnostics.diagnosing import diagnose
    from ._diagnostics.results import Diagnosis, Finding
    from ._diagnostics.sheet import contact_sheet
    from ._files.dataset import FileDataset
    from ._integrations.transformers import TransformersMixin
    from ._negatives.options import Negatives
    from ._samplers.blocks import BlockShuffleSampler
    from ._samplers.budget.sampler import BudgetSampler
    from ._samplers.identity import RandomIdentitySampler
    from ._samplers.mixture import MixtureSampler
    from ._transforms.registry import register_transform
    from ._tree.resolve import register_dataset
else:

    def __getattr__(name):
        """The exports that most programs never use are imported when one does."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)


__all__ = [
    "BatchInfo",
    "BlockShuffleSampler",
    "BudgetSampler",
    "Cache",
    "CannotClone",
    "DataLoader",
    "Diagnosis",
    "FileDataset",
    "Finding",
    "MixtureSampler",
    "Negatives",
    "PackedDataset",
    "PadCollate",
    "RandomIdentitySampler",
    "TransformedDataset",
    "TransformersMixin",
    "clone",
    "contact_sheet",
    "diagnose",
    "install",
    "register_dataset",
    "register_loader",
    "register_transform",
    "uninstall",
    "upgrade",
]
