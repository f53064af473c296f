"""The classes and private names of Accelerate's prepared loaders."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .versions import can_use

LOADERS = "accelerate.data_loader"
SHARDED = "accelerate.data_loader.DataLoaderShard"
DISPATCHED = "accelerate.data_loader.DataLoaderDispatcher"
ON_XLA = "accelerate.data_loader.MpDeviceLoaderWrapper"
BATCH_SHARD = "accelerate.data_loader.BatchSamplerShard"
STREAM_SHARD = "accelerate.data_loader.IterableDatasetShard"
SEEDABLE = "accelerate.data_loader.SeedableRandomSampler"
DROP_LAST = "_drop_last"


def can_upgrade(wrapper: Any, on_xla: bool) -> bool:
    """Return whether Accelerate has all the names that `upgrade` needs, and warn if not."""
    from accelerate.state import GradientState

    plain = (
        "upgrade() returns Accelerate's loader as it is, without liveloader's options and edits."
    )
    names = ("dataloader.base_dataloader", "_rng_types") if on_xla else ("base_dataloader",)
    return can_use("accelerate", wrapper, *names, otherwise=plain) and can_use(
        "accelerate", GradientState, "_add_dataloader", "_remove_dataloader", otherwise=plain
    )


def xla_rng_types(wrapper: Any) -> Any:
    return wrapper._rng_types


class _LoaderStatus:
    end_of_dataloader = False
    remainder = -1


@contextlib.contextmanager
def active_loader() -> Iterator[_LoaderStatus]:
    """Register an object from which Accelerate reads whether the epoch's last batch has come."""
    from accelerate.state import GradientState

    state, status = GradientState(), _LoaderStatus()
    state._add_dataloader(status)
    try:
        yield status
    finally:
        state._remove_dataloader(status)
