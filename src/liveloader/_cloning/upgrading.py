"""`upgrade`, which makes a live loader out of torch's or Accelerate's."""

from __future__ import annotations

from typing import Any

from .._compat.accelerate import DISPATCHED, ON_XLA, SHARDED
from .._compat.loaders import PRIVATE_LOADER
from .._install.live_classes import InstalledLoader
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader
from .._tree.resolve import class_names
from .copying import LIVE_OPTIONS, TorchLoader, clone, torch_arguments
from .errors import CannotClone, full_name, overriders
from .prepared import upgrade_prepared


def upgrade(loader: Any, **options: Any) -> DataLoader[Any]:
    """Return a live loader with the same dataset, samplers and generator, and with `options`.

    It also takes what Accelerate's `prepare` returns. If that was made from a live loader, the
    result has its options and shares its edits.

    Raises:
        CannotClone: If its class has its own way of iterating, which our engine would bypass.
    """
    if full_name(type(loader)) in (SHARDED, DISPATCHED, ON_XLA):
        return upgrade_prepared(loader, options)
    base = DataLoader if isinstance(loader, InstalledLoader) else TorchLoader
    is_plain = overriders(loader)[:1] == [base] and type(loader).__len__ is base.__len__
    if (
        is_plain and base is DataLoader
    ):  # the program counts on sharing its sampler, as with torch's
        options = {**LoaderControl(loader).options._asdict(), **options}
    elif isinstance(loader, DataLoader):
        return clone(loader, **{"edits": LoaderControl(loader).options.edits, **options})
    if (private := PRIVATE_LOADER in class_names(loader)) or not is_plain:
        why = "accounts for privacy" if private else "is no plain DataLoader, and iterates"
        raise CannotClone(
            f"A {type(loader).__name__} cannot be upgraded: it {why} in its own way, which our "
            "engine would bypass. Keep it as it is, and use clone() to change its options."
        )
    live = {name: options.pop(name) for name in LIVE_OPTIONS if name in options}
    if options:
        loader = clone(loader, **options)
    upgraded: DataLoader[Any] = DataLoader(**torch_arguments(loader), **live)
    vars(upgraded)["dataset"] = loader.dataset  # or a DataPipe would be wrapped twice
    return upgraded
