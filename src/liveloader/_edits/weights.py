"""A loader's own copy of its sampler's weights, in a tree that draws and changes them quickly."""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import WeightedRandomSampler

from .._types import Array, Integers
from .._util.arrays import check_weights, numbers_of
from .._util.rng import GOLDEN, mix, scramble
from .changes import ChangeLog
from .mixing import Mixing, MixturePlace, is_mixture

_LOGGED = 64
TORCH_LIMIT = 1 << 24
"""The most weights that `torch.multinomial` takes."""
_WIDTH = 16
"""The number of children of a node. It is high because each level costs a few NumPy calls."""


def is_weighted(sampler: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is WeightedRandomSampler.__iter__


class Weights(ChangeLog[Integers]):
    """The sampler's weights overlaid by those of `reweight`. It stays empty until needed."""

    def __init__(self) -> None:
        super().__init__(_LOGGED)
        self.lock = threading.RLock()
        self.tree: SumTree | None = None
        self.positive = 0
        """The number of weights that are above zero."""
        self.loaded_revision = 0
        self._is_set = np.empty(0, dtype=bool)
        self.mixing = Mixing()
        """Under a `MixtureSampler`, the weights of `remix` and the sources' places."""

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            own: dict[str, Any] = {"_is_set": self._is_set.copy(), "_log": deque(maxlen=_LOGGED)}
            own["mixing"] = copy.copy(self.mixing)
            return {**vars(self), **own, "lock": None, "tree": self.tree and self.tree.weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tree = None if state["tree"] is None else SumTree(state["tree"])
        self.mixing = Mixing()  # which an older pickle lacks
        vars(self).update(state, lock=threading.RLock(), tree=tree)

    def rebase(self, sampler: Any) -> SumTree:
        """Copy the sampler's current weights for all indices that `reweight` has not set."""
        weights = np.array(numbers_of(sampler.weights), dtype=np.float64)
        with self.lock:
            is_set = np.zeros(len(weights), dtype=bool)
            if self.tree is not None:
                assigned = np.flatnonzero(self._is_set[: len(weights)])
                is_set[assigned], weights[assigned] = True, self.tree.weights[assigned]
                if np.array_equal(weights, self.tree.weights):
                    return self.tree
            check_weights(weights, "the sampler's weights")
            self.tree, self._is_set = SumTree(weights), is_set
            self.positive = int(np.count_nonzero(weights))
            self._record(None)
            return self.tree

    def put(self, sampler: Any, indices: Integers, weights: Array, excluded: Integers) -> None:
        """Set weights that the caller has checked. For a repeated index the last one wins."""
        indices, last = np.unique(indices[::-1], return_index=True)
        weights = weights[::-1][last]
        with self.lock:
            known = self.tree is not None and len(self._is_set) == len(sampler.weights)
            current = self.tree.weights if self.tree and known else numbers_of(sampler.weights)
            gained = int(np.count_nonzero(weights) - np.count_nonzero(current[indices]))
            left = gained + (self.positive if known else int(np.count_nonzero(current)))
            if left <= len(excluded):
                untouched = np.setdiff1d(excluded[excluded < len(current)], indices)
                left -= int(np.count_nonzero(current[untouched]))
                left -= int(np.count_nonzero(weights[np.isin(indices, excluded)]))
            if not left:
                raise ValueError(
                    "This would leave no positive weight, so nothing was changed. Give at least "
                    "one sample that is not excluded a weight above zero in the same call."
                )
            tree = self.tree if self.tree and known else self.rebase(sampler)
            tree.set(indices, weights)
            self._is_set[indices] = True
            self.positive += gained
            self._record(indices)

    def save(
        self, sampler: Any, as_of: tuple[Mixing, MixturePlace | None] | None
    ) -> dict[str, Any] | None:
        """Return what a state holds. `as_of` is the `carried_over` of its epoch's order."""
        if is_mixture(sampler):
            is_own = as_of is not None and as_of[0] is self.mixing  # or else of an earlier sampler
            place = as_of[1] if as_of and is_own else self.mixing.find_place()
            return self.mixing.save(sampler, place)
        with self.lock:
            indices = np.flatnonzero(self._is_set)
            if self.tree is None or not len(indices):
                return None
            return {"indices": indices, "weights": self.tree.weights[indices]}

    def prepare_load(self, saved: dict[str, Any] | None, sampler: Any) -> Callable[[], None]:
        """Check what `save` returned, and return a function that puts it in place."""
        loaded = Weights()
        if saved is not None and "source_weights" in saved:
            if not is_mixture(sampler):
                raise ValueError("it holds a mixture, which needs a MixtureSampler as sampler=")
            loaded.mixing = Mixing.load(saved, sampler.cumulative_sizes)
        elif saved is not None:
            if not is_weighted(sampler) or saved["indices"].max() >= len(sampler.weights):
                raise ValueError(
                    "it holds weights, which need a WeightedRandomSampler over the same samples"
                )
            check_weights(saved["weights"], "weights", saved["indices"], all_of_them=False)
            loaded.put(sampler, saved["indices"], saved["weights"], np.empty(0, np.int64))
        elif is_weighted(sampler) and len(sampler.weights) > TORCH_LIMIT:
            loaded.rebase(sampler)
        state = loaded.tree, loaded.positive, loaded._is_set

        def apply() -> None:
            # Compared only now, since the sampler's own state may have been loaded meanwhile.
            if is_mixture(sampler) and loaded.mixing.weights == sampler.weights:
                loaded.mixing.weights = None  # so that the loader still follows `sampler.weights`
            with self.lock:
                self.tree, self.positive, self._is_set = state
                self.mixing.take_from(loaded.mixing)
                self._record(None)
                self.loaded_revision = self.revision

        return apply


def renumbered_weights(
    saved: dict[str, Any] | None, new_indices: Callable[[Integers], Integers]
) -> dict[str, Any] | None:
    """Return saved weights under other indices, without those that get a negative one."""
    if saved is None or "indices" not in saved:
        return saved
    kept = (indices := new_indices(saved["indices"])) >= 0
    return {"indices": indices[kept], "weights": saved["weights"][kept]} if kept.any() else None


class SumTree:
    """A tree whose sums are recomputed at each change, so that they depend on the weights alone."""

    def __init__(self, weights: Array) -> None:
        self._levels: list[Array] = []
        level = weights
        while not self._levels or len(level) > 1:
            nodes = np.zeros((-(-len(level) // _WIDTH), _WIDTH))
            nodes.reshape(-1)[: len(level)] = level
            self._levels.append(nodes)
            level = nodes.sum(axis=1)
        self.weights = self._levels[0].reshape(-1)[: len(weights)]

    def is_empty(self) -> bool:
        return not self._levels[-1].any()

    def set(self, indices: Integers, weights: Array) -> None:
        for nodes in self._levels:
            nodes.reshape(-1)[indices] = weights
            indices = indices // _WIDTH
            if len(indices) > len(nodes):
                indices = np.arange(len(nodes))
            weights = nodes.take(indices, axis=0).sum(axis=1)

    def draw(self, seed: int, positions: Integers) -> Integers:
        """Draw an index for each position, as a function of the position, seed and weights."""
        depth = len(self._levels)
        counters = positions * depth + np.arange(depth)[:, None]
        hashes = scramble(counters.view(np.uint64) * np.uint64(GOLDEN) + np.uint64(mix(seed)))
        indices = np.zeros(len(positions), np.int64)
        for nodes, uniform in zip(self._levels[::-1], (hashes >> 11) * 2.0**-53, strict=True):
            running = nodes.take(indices, axis=0).cumsum(axis=1)
            # Strictly below the total, so that rounding never picks a weight of zero.
            point = np.minimum(uniform * running[:, -1], np.nextafter(running[:, -1], 0))
            indices = indices * _WIDTH + (running > point[:, None]).argmax(axis=1)
        return indices
