"""The order of torch's `WeightedRandomSampler`, under weights that may change."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import WeightedRandomSampler

from ..._edits.weights import TORCH_LIMIT, SumTree, Weights
from ..._types import Cursor, Integers, Keys
from ..._util.rng import mix
from ..sampler_state import restore_sampler, save_sampler
from .base import MAX_COUNTED, Order, draw_seed
from .key_buffer import KeyBuffer
from .sampler import SamplerOrder

_ROUND = 512


class WeightedOrder(Order):
    """An order that delegates to the sampler until the first `reweight`, and then draws itself."""

    kind, is_live = SamplerOrder.kind, True

    def __init__(
        self,
        delegate: SamplerOrder,
        sampler: WeightedRandomSampler,
        seed: int | None,
        weights: Weights,
    ) -> None:
        self._delegate: SamplerOrder | None = delegate
        self._sampler, self._seed, self._weights = sampler, seed, weights
        self._draws: _DrawsWithoutReplacement | None = None
        """The state of the draws if they are without replacement, and otherwise None."""
        self._sampler_state: list[Any] = []
        self._begun = False

    def basis(self) -> object:
        return self._weights.revision

    def follow(self, cursor: Cursor, seed: int) -> None:
        weights, sampler = self._weights, self._sampler
        if not self._begun:
            restore_sampler(sampler, self._sampler_state)
            if weights.tree or self._delegate is None or len(sampler.weights) > TORCH_LIMIT:
                weights.rebase(sampler)
            self._begun, self._sampler_state = True, []
        if weights.tree is None:
            return
        if self._delegate is not None:
            buffer = self._buffer(cursor)  # which replays a resumed sampler, and so its generator
            if self._seed is None:
                self._seed = seed if sampler.generator is None else draw_seed(sampler.generator)
            self._draws = None if sampler.replacement else _DrawsWithoutReplacement(buffer)
            self._delegate = None
        if self._draws is not None:
            self._draws.follow(weights, cursor)

    def _buffer(self, cursor: Cursor) -> KeyBuffer:
        if self._delegate is None:
            return KeyBuffer() if self._draws is None else self._draws.buffer
        stop = max([cursor.position, *(stop for _, stop in cursor.ahead)])
        first = stop - min(stop, 1) if self._sampler.replacement else 0
        return KeyBuffer(np.array(self._delegate.keys(first, stop) if stop else [], dtype=np.int64))

    def open(self) -> None:
        if self._delegate is not None:
            self._delegate.open()

    def keys(self, start: int, stop: int) -> Keys:
        if self._delegate is not None:
            return self._delegate.keys(start, stop)
        weights, stop = self._weights, min(stop, self.length())
        assert self._seed is not None and weights.tree is not None
        if self._draws is not None:
            return self._draws.keys(start, stop, self._seed)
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
        return self.keys(0, count) if self._delegate is None else self._delegate.spares(count)

    def upcoming(self, cursor: Cursor, seed: int) -> Keys | None:
        if self.length() > MAX_COUNTED:
            return None
        if self._delegate is not None and self._weights.tree is None:
            return self._delegate.upcoming(cursor, seed)
        self._buffer(cursor)  # a resumed sampler is replayed before its generator is copied
        preview = copy.copy(self)
        preview._sampler, preview._draws = copy.copy(self._sampler), copy.deepcopy(self._draws)
        if (generator := self._sampler.generator) is not None:
            own = torch.Generator(generator.device).set_state(generator.get_state())
            preview._sampler.generator = own
        preview.follow(cursor, seed)
        return preview.keys(cursor.position, self.length())

    def save(self, position: int) -> Any:
        if self._delegate is not None:
            return self._delegate.save(position)
        return {
            "own_seed": self._seed,
            "generators": self._sampler_state or save_sampler(self._sampler),
            "urn": None if self._draws is None else self._draws.save(self._weights),
        }

    def restore(self, saved: Any, position: int) -> None:
        assert self._delegate is not None
        if saved is None or "own_seed" not in saved:
            self._delegate.restore(saved, position)
            return
        if (saved["urn"] is None) != self._sampler.replacement:
            raise ValueError(f"it was saved with replacement={not self._sampler.replacement}")
        self._delegate, self._seed = None, saved["own_seed"]
        self._sampler_state = saved["generators"]
        self._draws = None if saved["urn"] is None else _DrawsWithoutReplacement.load(saved["urn"])


class _DrawsWithoutReplacement:
    """Weighted draws without replacement, in fixed rounds so that reading ahead changes no key."""

    def __init__(self, buffer: KeyBuffer) -> None:
        self.buffer = buffer
        self._tree: SumTree | None = None
        """The weights, with zero for the keys in the buffer."""
        self._is_drawn = np.empty(0, dtype=bool)
        self._revision = -1
        self._was_current = False
        """Whether these draws were loaded from a state, and up to date with its weights."""
        self._since = self._round = 0

    def follow(self, weights: Weights, cursor: Cursor) -> None:
        with weights.lock:
            assert weights.tree is not None
            revision = weights.loaded_revision if self._was_current else self._revision
            tree, self._tree = self._tree, None  # so that an interrupt here has it built again
            has_gone_back = cursor.delivered < self._since
            changes = weights.logged_since(revision) if tree and not has_gone_back else None
            if revision != weights.revision or has_gone_back:
                returned = self.buffer.rewind(cursor)
                self._since, self._round = cursor.delivered, 0
                if tree is not None and changes is not None:
                    self._is_drawn[returned] = False
                    indices = np.concatenate([returned, *changes])
                    tree.set(indices, weights.tree.weights[indices] * ~self._is_drawn[indices])
            if changes is None:
                self._is_drawn = np.zeros(len(weights.tree.weights), dtype=bool)
                held = self.buffer.held()
                self._is_drawn[held[held < len(self._is_drawn)]] = True
                tree = SumTree(weights.tree.weights * ~self._is_drawn)
            self._tree, self._revision, self._was_current = tree, weights.revision, False

    def keys(self, start: int, stop: int, seed: int) -> Integers:
        tree = self._tree
        assert tree is not None
        while self.buffer.end < stop and not tree.is_empty():
            draws = tree.draw(mix(seed, self._since, self._round), np.arange(_ROUND))
            distinct = draws[np.sort(np.unique(draws, return_index=True)[1])]
            buffer, self._tree = copy.copy(self.buffer), None  # it shares the keys, but not the end
            tree.set(distinct, np.zeros(len(distinct)))
            self._is_drawn[distinct] = True
            buffer.extend(distinct)
            self.buffer, self._tree, self._round = buffer, tree, self._round + 1
        return self.buffer.keys(start, stop)

    def save(self, weights: Weights) -> dict[str, Any]:
        revision = weights.loaded_revision if self._was_current else self._revision
        place = {"since": self._since, "round": self._round}
        return {**place, "ledger": self.buffer.save(), "current": revision == weights.revision}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> _DrawsWithoutReplacement:
        loaded = cls(KeyBuffer.load(saved["ledger"]))
        loaded._since, loaded._round = saved["since"], saved["round"]
        loaded._was_current = saved["current"]
        return loaded
