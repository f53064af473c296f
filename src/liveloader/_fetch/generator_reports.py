"""A worker process's reports on the private generators that its batches change."""

from __future__ import annotations

from typing import Any

from torch.utils.data import get_worker_info

from .._tree.private_generators import private_generators
from .._types import Fetcher, FetchResult, GeneratorUse
from .._util.rng import frozen_state


class GeneratorReporter:
    """A wrapper of a worker's fetcher that reports each generator once, after it has been used.

    It looks each time that the number of samples has doubled, and so costs next to nothing. One
    sample is too few: seeding with the index 0 would look like drawing from the seed 0.
    """

    def __init__(self, fetcher: Fetcher, dataset: Any, collate_fn: Any) -> None:
        self._fetcher, self._roots = fetcher, {"dataset": dataset, "collate_fn": collate_fn}
        self._unused = {
            path: (generator, frozen_state(generator))
            for path, generator in private_generators(self._roots).items()
        }
        self._samples, self._next_check = 0, 2

    def __call__(self, task: Any) -> FetchResult:
        result = self._fetcher(task)
        self._samples += result.size
        if not (self._unused and result.size) or self._samples < self._next_check:
            return result
        self._next_check = 2 * self._samples
        return result._replace(generator_uses=self._uses())

    def _uses(self) -> list[GeneratorUse]:
        changed = {
            path: state
            for path, (generator, start) in self._unused.items()
            if (state := frozen_state(generator)) != start
        }
        held = private_generators(self._roots) if changed else {}
        info, uses = get_worker_info(), []
        for path, state in changed.items():
            generator, start = self._unused.pop(path)
            if held.get(path) is generator:  # or else it has only seeded its replacement
                uses.append(GeneratorUse(path, info.id if info else 0, start, state))
        return uses
