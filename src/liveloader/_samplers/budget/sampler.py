"""The public sampler of batches that each cost at most a budget."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch

from ..._plan.batchers import EpochSpec
from ..._plan.orders.base import draw_seed
from ..._plan.samplers import PlannedSampler
from ..._util.messages import whole_number
from .buckets import Buckets, Shuffle
from .limits import Limits
from .order import BudgetBatcher
from .schedule import Schedule, count_steps
from .source import LengthSource

_REMEDY = "shorten such samples, or leave them out with a Subset"


class BudgetSampler(PlannedSampler):
    """A sampler for batches of samples of like length. Pass it as `batch_sampler=`.

    A batch costs its rows times its longest row, and holds as many samples as the budget allows.
    Each epoch has every sample once, in other batches than the last, but in as many.

    Args:
        dataset: The loader's dataset.
        budget: The most that a batch may cost, in the unit of `lengths`, and on each rank. In
            liveloader's `DataLoader`, assign `loader.budget` to change it from the next batch on.
        lengths: A number for each sample, such as its tokens or its seconds. Or the name of a
            column of sequences, or of such numbers, in a `FileDataset` or a Hugging Face dataset.
        max_samples: The most rows of a batch, however short they are.
        multiple_of: Counts each length as rounded up to a multiple of this, as your `collate_fn`
            pads it.
        num_shapes: Bounds the distinct shapes of padded batches, for XLA and `torch.compile`. An
            epoch's last batch is short and counts as one, unless the loader has `pad_last=True`.
            `PadCollate` pads to them in liveloader's loader; elsewhere, see `padded_length`.
        shuffle: False gives the same batches each epoch, from the longest samples to the shortest.
        generator: Gives each epoch's seed, in place of torch's global generator.
    """

    _gives_batches = True

    def __init__(
        self,
        dataset: Any,
        budget: float,
        *,
        lengths: Any,
        max_samples: int | None = None,
        multiple_of: int = 1,
        num_shapes: int | None = None,
        shuffle: bool = True,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(shuffle, bool):
            raise ValueError(f"shuffle should be True or False, but got shuffle={shuffle!r}")
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator should be a torch.Generator or None, but got {generator!r}")
        self.max_samples = None if max_samples is None else whole_number("max_samples", max_samples)
        self.multiple_of = whole_number("multiple_of", multiple_of)
        self.num_shapes = None if num_shapes is None else whole_number("num_shapes", num_shapes)
        self.dataset, self.shuffle, self.generator = dataset, shuffle, generator
        self._source = LengthSource(dataset, lengths)
        self.budget = budget

    @property
    def budget(self) -> float:
        """The most that a batch may cost. In torch's loader, a new one shows in the next epoch."""
        return self._budget

    @budget.setter
    def budget(self, budget: float) -> None:
        self._budget = self._checked(budget, self._source.latest, _REMEDY)

    def _checked(self, budget: Any, buckets: Buckets, remedy: str) -> float:
        number = budget.item() if getattr(budget, "ndim", None) == 0 else budget
        is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
        if not (is_number and 0 < number < math.inf):
            raise ValueError(f"budget should be a positive number, but got budget={budget!r}")
        Limits(number, None, self.multiple_of, None).check(buckets, remedy)
        return number  # type: ignore[no-any-return]

    def _limits(self, pad_last: bool = False) -> Limits:
        return Limits(self._budget, self.max_samples, self.multiple_of, self.num_shapes, pad_last)

    def padded_length(self, longest: float) -> float:
        """Return the length to pad a batch to, given its longest, in a `collate_fn` of your own.

        That keeps to `multiple_of` and `num_shapes`. It is an int unless it has a fraction.
        """
        width = self._limits().padded(longest, self._source.latest)
        return int(width) if width.is_integer() else width

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        buckets, limits = self._source.for_new_epoch(), self._limits()
        limits.check(buckets, _REMEDY)
        seed = draw_seed(self.generator) if self.shuffle else None
        queue = Shuffle(buckets, seed).indices, buckets.counts.cumsum()
        for chunk in Schedule(buckets, limits, 1, seed, *queue, buckets.counts):
            indices = chunk.indices.tolist()
            for start, stop in itertools.pairwise(chunk.bounds):
                yield indices[start:stop]

    def __len__(self) -> int:
        buckets = self._source.for_new_epoch()
        return count_steps(buckets.counts, self._limits().shapes(buckets)[0], 1)

    @property
    def _is_random(self) -> bool:  # type: ignore[override]
        return self.shuffle

    def _batcher(self, spec: EpochSpec) -> BudgetBatcher:
        self._source.for_new_epoch()
        return BudgetBatcher(spec)

    def _check_fit(self, dataset: Any, outermost: Any, batch_size: int | None) -> None:
        if hasattr(dataset, "__len__") and len(self.dataset) != len(dataset):
            raise ValueError(
                f"The {type(self).__name__} was made for {len(self.dataset)} samples, but the "
                f"loader's dataset has {len(dataset)}. Give both the same dataset."
            )

    def _resized(self, batch_size: int, spec: EpochSpec | None = None) -> BudgetSampler:
        raise ValueError(
            f"batch_size cannot be set to {batch_size}: the {type(self).__name__} fills each batch "
            "up to a budget. Set budget instead."
        )
