"""torchdata's nodes and its `StatefulDataLoader`, over batches made by hand."""

from __future__ import annotations

from functools import partial

from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from ..harness import WORKERS
from .with_torch import by_batch
from .work import Loader, Shuffled, Ways, Work, tensors


def batched(work: Work) -> Ways:
    batches = work.by_hand()

    def threads() -> Loader:
        made = nodes.ParallelMapper(
            nodes.IterableWrapper(Shuffled(work)),
            lambda indices: tensors(batches[indices]),
            num_workers=WORKERS,
            in_order=False,
            snapshot_frequency=0,
        )
        return nodes.Loader(made)

    stateful = by_batch(work, batches, partial(StatefulDataLoader, snapshot_every_n_steps=None))
    return {
        f"nodes, {WORKERS} threads": threads,
        **{f"StatefulDataLoader, {name}": way for name, way in stateful.items()},
    }
