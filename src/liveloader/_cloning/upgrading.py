from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from .._loader import DataLoader
from .copying import OUR_OPTIONS, WORKING, TorchLoader, clone
from .errors import CannotClone, lineage, overriders


def upgrade(loader: Any, **options: Any) -> DataLoader[Any]:
    """The same loader on our engine, with its dataset, samplers and generator, and `options`.

    Raises:
        CannotClone: If its class has its own way of iterating, which our engine would bypass.
    """
    if isinstance(loader, DataLoader):
        return clone(loader, **{"edits": loader._options.edits, **options})
    private = "opacus.data_loader.DPDataLoader" in lineage(loader)
    if (
        private
        or overriders(loader) != [TorchLoader]
        or type(loader).__len__ is not TorchLoader.__len__
    ):
        why = "accounts for privacy" if private else "is no plain DataLoader, and iterates"
        raise CannotClone(
            f"A {type(loader).__name__} cannot be upgraded: it {why} in its own way, which our "
            "engine would bypass. Keep it as it is, and use clone() to change its options."
        )
    ours = {name: options.pop(name) for name in OUR_OPTIONS if name in options}
    if options:
        loader = clone(loader, **options)
    arguments = {name: getattr(loader, name) for name in WORKING}
    if loader.batch_size is None and loader.batch_sampler is not None:
        arguments["batch_sampler"] = loader.batch_sampler
    else:
        # A stock batch sampler has the last word, since its attributes can be assigned.
        holder = loader if loader.batch_sampler is None else loader.batch_sampler
        arguments.update(batch_size=holder.batch_size, drop_last=holder.drop_last)
        if not isinstance(loader.dataset, IterableDataset):
            arguments["sampler"] = holder.sampler
    upgraded: DataLoader[Any] = DataLoader(loader.dataset, **arguments, **ours)
    vars(upgraded)["dataset"] = loader.dataset  # or a DataPipe would be wrapped twice
    return upgraded
