"""Which changes of a dataset's files a loader's sampler and negatives can follow."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import Dataset, RandomSampler, SequentialSampler

from .._edits.weights import is_weighted
from .._files.numbering import FileTree
from .._plan.sampler_state import attributes_of, is_plain_sampler, nested_samplers
from .._plan.samplers import as_planned
from .._samplers.blocks import BlockShuffleSampler
from .._samplers.budget.sampler import BudgetSampler
from .._samplers.identity import RandomIdentitySampler
from .._samplers.mixture import MixtureSampler
from .._tree.parts import source_ends
from .._util.keys import as_indices
from .config import LoaderConfig


class FileSampler:
    """A loader's sampler, as far as it depends on the rows of the loader's dataset."""

    def __init__(self, config: LoaderConfig, tree: FileTree) -> None:
        self.sampler = sampler = config.key_sampler
        self._loaders_dataset, self.name = config.dataset, type(sampler).__name__
        source = _source_of(sampler, config.dataset)
        is_known = source is not None or is_plain_sampler(sampler) or as_planned(sampler)
        held = [source] if is_known else _datasets_of(sampler)
        trees = (FileTree.of(each) for each in held)
        self.trees = [each for each in trees if each is not None and each.has_parts_of(tree)]
        """The trees of the sampler's own references to the dataset, under whatever wrappers."""
        self.follows_rows = source is not None and bool(self.trees)
        """Whether each epoch learns all that it needs from the dataset."""
        self.reach = None if self.trees else _reach(sampler)
        """For a sampler of fixed indices, the number of rows that they need."""

    def fixed_reason(self, config: LoaderConfig) -> str | None:
        """Return why the dataset can neither grow nor shrink, if that is known beforehand."""
        negatives = config.options.negatives
        is_own = negatives is not None and (
            negatives.source is None or negatives.source is config.dataset
        )
        if negatives is not None and is_own and negatives.weights is not None:
            return "the loader's Negatives have a weight for each of the rows that there are"
        return self.refusal if not self.trees and self.reach is None else None

    @property
    def refusal(self) -> str:
        return (
            f"the loader's {self.name} holds indices, values or a length for the rows that there "
            "are. shuffle=, distributed= and liveloader's samplers follow the files, the latter "
            "if labels= or lengths= names a column"
        )

    def lengths(self) -> list[int]:
        """Return the lengths of the sampler and of those that it wraps, as far as they have any."""
        lengths = []
        for each in nested_samplers(self.sampler):
            with contextlib.suppress(TypeError):
                lengths.append(len(each))
        return lengths

    def holders(self) -> list[Any]:
        """Return the objects whose attributes `reread` assigns."""
        if not self.follows_rows:
            return []
        is_budget = isinstance(self.sampler, BudgetSampler)
        return [self.sampler._source] if is_budget else [self.sampler]

    def reread(self) -> None:
        """Have a sampler that follows the rows take them as they are now."""
        if isinstance(self.sampler, BudgetSampler):
            self.sampler._source.refresh()
        elif isinstance(self.sampler, RandomIdentitySampler):
            self.sampler._read_labels()
        elif isinstance(self.sampler, MixtureSampler):
            self.sampler._resize_sources(source_ends(self._loaders_dataset) or ())


def _source_of(sampler: Any, dataset: Any) -> Any:
    """Return the dataset that a known sampler reads, unless it also holds values by index."""
    if type(sampler) in (SequentialSampler, RandomSampler):
        return sampler.data_source
    planned = as_planned(sampler)
    if isinstance(planned, BlockShuffleSampler):
        return planned.dataset
    if isinstance(planned, BudgetSampler):
        return None if planned._source.column is None else planned.dataset
    if isinstance(planned, RandomIdentitySampler):
        given = planned.labels, planned.cameras
        is_listed = any(hasattr(each, "__len__") and not isinstance(each, str) for each in given)
        return None if is_listed else planned.data_source
    if isinstance(planned, MixtureSampler) and planned.cumulative_sizes == source_ends(dataset):
        return dataset
    return None


def _datasets_of(sampler: Any) -> list[Any]:
    """Return the datasets that a user's sampler holds, unless it wraps one that cannot follow."""
    nested = list(nested_samplers(sampler))
    if any(as_planned(each) or hasattr(each, "total_size") for each in nested):
        return []
    values = (value for each in nested for value in attributes_of(each).values())
    return [value for value in values if isinstance(value, Dataset)]


def _reach(sampler: Any) -> int | None:
    if is_weighted(sampler):
        return len(sampler.weights)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return len(sampler.data_source)
    given = getattr(sampler, "indices", sampler) if is_plain_sampler(sampler) else None
    indices = as_indices(given)
    if indices is None or indices.min(initial=0) < 0:
        return None
    return int(indices.max(initial=-1)) + 1
