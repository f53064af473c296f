"""The sampler that shuffles within a few blocks of a dataset at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._compat.frames import warn_caller
from .._edits.store import Edits
from .._plan.batchers import Batcher, EpochSpec, Rank
from .._plan.orders.base import Order
from .._plan.samplers import PlannedSampler
from .._plan.settings import LiveSettings
from .._tree.block_stores import by_cache, ranks_on_machine, stores_in
from .._util.messages import whole_number
from .block_order import BlockOrder, BlockShuffleBatcher, BlockShuffleOrder
from .block_rank_order import RankBlocksBatcher, RankBlocksOrder

_LISTED = 8192


class BlockShuffleSampler(PlannedSampler):
    """A sampler of each row once, a few blocks at a time, for data beyond memory or far away.

    The blocks come in a random order, and the rows of those that are open are shuffled together. A
    block is a file of a `FileDataset`, or about 32 MiB of a large one.

    Args:
        dataset: A `FileDataset`, also within `TransformedDataset`, `Subset` and `ConcatDataset`.
            Any other is cut into blocks of 4,096 samples.
        blocks_open: The most that are begun and unfinished at once. More mix better.
        generator: Gives each epoch's seed, in place of torch's global generator.
        by_rank: Whether under the loader's `distributed=` each rank reads its own blocks,
            `blocks_open` at a time. Negatives and substitutes then come from the open blocks.
            Anywhere else, as in torch's loader, the sampler gives all rows.
    """

    by_rank = False  # which an older pickle lacks

    def __init__(
        self,
        dataset: Any,
        *,
        blocks_open: int = 8,
        generator: torch.Generator | None = None,
        by_rank: bool = False,
    ) -> None:
        if not hasattr(dataset, "__len__"):
            raise TypeError(f"dataset needs a length, which a {type(dataset).__name__} lacks")
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator should be a torch.Generator or None, but got {generator!r}")
        if not isinstance(by_rank, bool):
            raise TypeError(f"by_rank should be True or False, but got {by_rank!r}")
        self.dataset, self.generator, self.by_rank = dataset, generator, by_rank
        self.blocks_open = whole_number("blocks_open", blocks_open)
        self._running: _Pass | None = None
        self._loaded: _Pass | None = None
        self._check_room(1)

    def _check_room(self, ranks: int) -> None:
        """Refuse a cache that cannot hold the open blocks of this many ranks."""
        whose = f" Each of this machine's {ranks} ranks opens {self.blocks_open}." * (ranks > 1)
        for stores in by_cache(store for store, _ in stores_in(self.dataset)):
            stores[0].check_room(self.blocks_open * ranks, f"{whose} Or lower blocks_open.", stores)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        if (
            self.by_rank
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            warn_caller(
                "by_rank=True has no effect here: this BlockShuffleSampler gives all rows on every "
                "rank. Pass it as the sampler= of liveloader's DataLoader, with distributed=True."
            )
        running = self._running = self._loaded or _Pass(self._whole_order(), 0)
        self._loaded = None
        while len(keys := running.order.keys(running.position, running.position + _LISTED)):
            for key in np.asarray(keys).tolist():
                running.position += 1
                yield key

    def state_dict(self) -> dict[str, Any]:
        """Return the position, for loaders such as torchdata's. liveloader's saves it itself."""
        running = self._loaded or self._running
        if running is None or running.position == running.order.length():
            return {"position": 0, "order": None}
        return {"position": running.position, "order": running.order.save(running.position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on after the last index that had been given."""
        if state["position"] and ("heads" in state["order"]) != self.by_rank:
            raise ValueError(
                f"This state was saved in the middle of an epoch with by_rank={not self.by_rank}. "
                "Give the sampler the same."
            )
        order = self._whole_order()
        order.restore(state["order"], state["position"])
        self._running = None
        self._loaded = None if state["order"] is None else _Pass(order, state["position"])

    def _whole_order(self) -> BlockOrder:
        """Return the order that a loader without ranks or `seed=` reads."""
        blocks = self.dataset, self.blocks_open, self.generator, None
        if self.by_rank:
            return RankBlocksOrder(*blocks, settings=LiveSettings(None, Edits()), rank=Rank())
        return BlockShuffleOrder(*blocks)

    def _batcher(self, spec: EpochSpec) -> Batcher:
        self._check_room(min(spec.rank.world_size, ranks_on_machine()) if self.by_rank else 1)
        blocks = self.dataset, self.blocks_open, self.generator, spec.seed
        if self.by_rank:
            order = RankBlocksOrder(*blocks, settings=spec.settings, rank=spec.rank)
            return RankBlocksBatcher(order, spec)
        return BlockShuffleBatcher(BlockShuffleOrder(*blocks), spec)

    def _guessed_batcher(self, spec: EpochSpec, running: Order, stop: int) -> Batcher:
        return self._batcher(spec)


class _Pass:
    def __init__(self, order: BlockOrder, position: int) -> None:
        self.order, self.position = order, position
