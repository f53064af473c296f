"""The order of torch's `WeightedRandomSampler`, under weights that may change."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import WeightedRandomSampler

from ..._edits.sum_tree import SumTree
from ..._edits.weights import TORCH_LIMIT, Weights
from ..._types import Cursor, Integers, Keys
from ..._util.rng import mix
from ..sampler_state import restore_sampler, save_sampler
from .base import MAX_COUNTED, Order, draw_seed
from .key_buffer import KeyBuffer
from .sampler import SamplerOrder

_ROUND = 512


class WeightedOrder(Order):
    """Is the sampler's own order until the first `reweight`, and from then on draws for itself."""

    kind, is_live = SamplerOrder.kind, True

    def __init__(
        self,
        stock: SamplerOrder,
        sampler: WeightedRandomSampler,
        seed: int | None,
        weights: Weights,
    ) -> None:
        self._stock: SamplerOrder | None = stock
        self._sampler, self._seed, self._weights = sampler, seed, weights
        self._urn: _DrawsWithoutReplacement | None = None
        """Only without replacement."""
        self._sampler_state: list[Any] = []
        self._begun = False

    def basis(self) -> object:
        return self._weights.revision

    def follow(self, cursor: Cursor, seed: int) -> None:
        weights, sampler = self._weights, self._sampler
        if not self._begun:
            restore_sampler(sampler, self._sampler_state)
            if weights.tree or self._stock is None or len(sampler.weights) > TORCH_LIMIT:
                weights.rebase(sampler)
            self._begun, self._sampler_state = True, []
        if weights.tree is None:
            return
        if self._stock is not None:
            buffer = self._buffer(cursor)  # which replays a resumed sampler, and so its generator
            if self._seed is None:
                self._seed = seed if sampler.generator is None else draw_seed(sampler.generator)
            self._urn = None if sampler.replacement else _DrawsWithoutReplacement(buffer)
            self._stock = None
        if self._urn is not None:
            self._urn.follow(weights, cursor)

    def _buffer(self, cursor: Cursor) -> KeyBuffer:
        if self._stock is None:
            return KeyBuffer() if self._urn is None else self._urn.buffer
        stop = max([cursor.position, *(stop for _, stop in cursor.ahead)])
        first = stop - min(stop, 1) if self._sampler.replacement else 0
        return KeyBuffer(np.array(self._stock.keys(first, stop) if stop else [], dtype=np.int64))

    def open(self) -> None:
        if self._stock is not None:
            self._stock.open()

    def keys(self, start: int, stop: int) -> Keys:
        if self._stock is not None:
            return self._stock.keys(start, stop)
        weights, stop = self._weights, min(stop, self.length())
        assert self._seed is not None and weights.tree is not None
        if self._urn is not None:
            return self._urn.keys(start, stop, self._seed)
        with weights.lock:
            return weights.tree.draw(self._seed, np.arange(start, stop, dtype=np.int64))

    def length(self) -> int:
        return len(self._sampler)

    def left(self, cursor: Cursor) -> int:
        weights, left = self._weights, self.length() - cursor.delivered
        if self._sampler.replacement or weights.tree is None or weights.positive >= self.length():
            return left
        used = np.count_nonzero(weights.tree.weights[self._buffer(cursor).delivered(cursor)])
        return min(left, weights.positive - int(used))

    def spares(self, count: int) -> Keys:
        return self.keys(0, count) if self._stock is None else self._stock.spares(count)

    def upcoming(self, cursor: Cursor, seed: int) -> Keys | None:
        if self.length() > MAX_COUNTED:
            return None
        if self._stock is not None and self._weights.tree is None:
            return self._stock.upcoming(cursor, seed)
        self._buffer(cursor)  # a resumed sampler is replayed before its generator is copied
        twin = copy.copy(self)
        twin._sampler, twin._urn = copy.copy(self._sampler), copy.deepcopy(self._urn)
        if (generator := self._sampler.generator) is not None:
            own = torch.Generator(generator.device).set_state(generator.get_state())
            twin._sampler.generator = own
        twin.follow(cursor, seed)
        return twin.keys(cursor.position, self.length())

    def save(self, position: int) -> Any:
        if self._stock is not None:
            return self._stock.save(position)
        return {
            "own_seed": self._seed,
            "generators": self._sampler_state or save_sampler(self._sampler),
            "urn": None if self._urn is None else self._urn.save(self._weights),
        }

    def restore(self, saved: Any, position: int) -> None:
        assert self._stock is not None
        if saved is None or "own_seed" not in saved:
            self._stock.restore(saved, position)
            return
        if (saved["urn"] is None) != self._sampler.replacement:
            raise ValueError(f"it was saved with replacement={not self._sampler.replacement}")
        self._stock, self._seed, self._sampler_state = None, saved["own_seed"], saved["generators"]
        self._urn = None if saved["urn"] is None else _DrawsWithoutReplacement.load(saved["urn"])


class _DrawsWithoutReplacement:
    """Draws without replacement, in rounds of one size: so how far it has drawn changes no key."""

    def __init__(self, buffer: KeyBuffer) -> None:
        self.buffer = buffer
        self._tree: SumTree | None = None
        """The weights, with zero for the keys in the ledger."""
        self._is_out = np.empty(0, dtype=bool)
        self._revision = -1
        self._was_current = False
        """Of a loaded one: whether it had followed the weights that were saved with it."""
        self._since = self._round = 0

    def follow(self, weights: Weights, cursor: Cursor) -> None:
        with weights.lock:
            assert weights.tree is not None
            revision = weights.loaded_revision if self._was_current else self._revision
            tree, self._tree = self._tree, None  # so that an interrupt here has it built again
            changes = weights.logged_since(revision) if tree else None
            if revision != weights.revision or cursor.delivered < self._since:
                returned = self.buffer.rewind(cursor)
                self._since, self._round = cursor.delivered, 0
                if tree is not None and changes is not None:
                    self._is_out[returned] = False
                    indices = np.concatenate([returned, *changes])
                    tree.set(indices, weights.tree.weights[indices] * ~self._is_out[indices])
            if changes is None:
                self._is_out = np.zeros(len(weights.tree.weights), dtype=bool)
                held = self.buffer.held()
                self._is_out[held[held < len(self._is_out)]] = True
                tree = SumTree(weights.tree.weights * ~self._is_out)
            self._tree, self._revision, self._was_current = tree, weights.revision, False

    def keys(self, start: int, stop: int, seed: int) -> Integers:
        tree = self._tree
        assert tree is not None
        while self.buffer.end < stop and not tree.is_empty():
            draws = tree.draw(mix(seed, self._since, self._round), np.arange(_ROUND))
            distinct = draws[np.sort(np.unique(draws, return_index=True)[1])]
            buffer, self._tree = copy.copy(self.buffer), None  # it shares the keys, but not the end
            tree.set(distinct, np.zeros(len(distinct)))
            self._is_out[distinct] = True
            buffer.extend(distinct)
            self.buffer, self._tree, self._round = buffer, tree, self._round + 1
        return self.buffer.keys(start, stop)

    def save(self, weights: Weights) -> dict[str, Any]:
        revision = weights.loaded_revision if self._was_current else self._revision
        place = {"since": self._since, "round": self._round}
        return {**place, "ledger": self.buffer.save(), "current": revision == weights.revision}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> _DrawsWithoutReplacement:
        urn = cls(KeyBuffer.load(saved["ledger"]))
        urn._since, urn._round, urn._was_current = saved["since"], saved["round"], saved["current"]
        return urn
