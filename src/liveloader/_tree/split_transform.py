"""Taking a dataset's `__getitem__` apart at the input of its transforms."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from .._fetch.sources.columns import VISION_DATASETS
from .._fetch.sources.encoded_images import FOLDER
from .._util.fields import INPUT, TARGET, on_field
from .identify import FILES, TORCH_DATASETS, TRANSFORMED, getitem_owner
from .parts import part_and_index
from .registry import equivalent_dataset


class RawSample(NamedTuple):
    """`finish(read())` is the sample."""

    read: Callable[[], Any]
    steps: list[Callable[[Any], Any]]
    keeps_target: bool
    """Whether the steps leave field 1 alone."""
    source: Any
    """The dataset that `read` reads."""

    def finish(self, sample: Any) -> Any:
        for step in self.steps:
            sample = step(sample)
        return sample


def _descend(dataset: Any, index: Any) -> tuple[Any, Any, list[Any]]:
    """The innermost dataset, the index there, and the `TransformedDataset`s on the way."""
    holders = []
    while True:
        owner = getitem_owner(dataset := equivalent_dataset(dataset))
        if owner == f"{TORCH_DATASETS}.Subset":
            dataset, index = dataset.dataset, dataset.indices[index]
        elif owner == f"{TORCH_DATASETS}.ConcatDataset":
            part, index = part_and_index(dataset, index)
            dataset = dataset.datasets[part]
        elif owner == TRANSFORMED:
            holders.append(dataset)
            dataset = dataset.dataset
        else:
            return dataset, index, holders


def file_of(dataset: Any, index: Any) -> str | None:
    """The file that a sample comes from, where the dataset tells."""
    with contextlib.suppress(Exception):
        dataset, index, _ = _descend(dataset, index)
        kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(dataset).__mro__}
        if kinds & {FOLDER, FILES}:
            return str(dataset.samples[index][0] if FOLDER in kinds else dataset.locate(index)[0])
    return None


def split_at_transform(dataset: Any, index: int) -> RawSample:
    """Sample `index`, opened before the first of all the transforms that we can see."""
    dataset, index, holders = _descend(dataset, index)
    owner = getitem_owner(dataset)
    if owner in VISION_DATASETS:
        holders.append(dataset)
        dataset = copy.copy(dataset)
        dataset.transform = dataset.target_transform = None
    elif not holders and owner not in (f"{TORCH_DATASETS}.TensorDataset", FILES):
        raise TypeError(
            f"before_transform=True needs the input of the transform, which is hidden inside "
            f"{type(dataset).__name__}.__getitem__. Have the dataset return untransformed samples, "
            "and wrap it: liveloader.TransformedDataset(dataset, transform)."
        )

    steps: list[Callable[[Any], Any]] = []
    keeps_target = True
    for holder in reversed(holders):
        joint = holder.joint if getitem_owner(holder) == TRANSFORMED else None
        own = {None: joint, INPUT: holder.transform, TARGET: holder.target_transform}
        steps += [on_field(field, step) for field, step in own.items() if step is not None]
        keeps_target &= joint is None and holder.target_transform is None
    return RawSample(lambda: dataset[index], steps, keeps_target, dataset)
