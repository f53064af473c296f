"""Pools of negatives that hold only the rows of the open blocks."""

from __future__ import annotations

from collections.abc import Callable

from .._edits.changes import Derived
from .._edits.exclusions import ExcludedIndices, LiveExclusions
from .._edits.store import Edits
from .._tree.blocks import OpenBlocks
from .._util.recent import recent
from .block_fields import KEPT_POOLS, FieldsByBlock
from .options import Negatives
from .pool import NegativePool, PoolBuilder


class BlockPools:
    """The pools of a loader's own dataset under the edits of one moment, each made when needed."""

    is_own = True

    def __init__(
        self,
        options: Negatives,
        fields: FieldsByBlock,
        exclusions: ExcludedIndices,
        builders: dict[OpenBlocks, PoolBuilder],
    ) -> None:
        self._options, self.fields, self.exclusions = options, fields, exclusions
        self._builders, self._pools = builders, dict[OpenBlocks, NegativePool]()

    def of(self, blocks: OpenBlocks) -> NegativePool:
        def new_builder() -> PoolBuilder:
            return PoolBuilder(self._options, blocks, is_own=True)

        def build() -> NegativePool:
            numbers = blocks.numbers_of(self.exclusions.indices)
            builder = recent(self._builders, blocks, new_builder, KEPT_POOLS)
            return builder.pool(blocks.length, self.fields.of(blocks), numbers[numbers >= 0])

        return recent(self._pools, blocks, build, KEPT_POOLS)


class LiveBlockPools(Derived[BlockPools]):
    """The pools under the current edits, which are the same object until one may have changed."""

    def __init__(self, options: Negatives, fields: Callable[[Edits], FieldsByBlock]) -> None:
        self._options, self._fields = options, fields
        self._exclusions = LiveExclusions(ExcludedIndices)
        self._builders: dict[OpenBlocks, PoolBuilder] = {}

    def outdate(self) -> None:
        self._latest = None

    def _compute(self, edits: Edits) -> BlockPools:
        fields, exclusions = self._fields(edits), self._exclusions.current(edits)
        known = None if self._latest is None else self._latest[2]
        if known is not None and known.fields is fields and known.exclusions is exclusions:
            return known
        return BlockPools(self._options, fields, exclusions, self._builders)
