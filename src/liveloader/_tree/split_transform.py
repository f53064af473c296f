"""Taking a dataset's `__getitem__` apart at the input of its transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._util.fields import INPUT, on_field
from .resolve import FILES, TENSORS, resolve


class RawSample(NamedTuple):
    """A sample split before its transforms: `finish(read())` is what the dataset gives."""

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


def split_at_transform(dataset: Any, index: int) -> RawSample:
    """Split sample `index` before the first of all the transforms that the tree shows."""
    path, index = resolve(dataset).locate(index)
    holders = [node for node in reversed(path) if node.rule.transforms]
    source = path[-1].untransformed()
    if not holders and path[-1].owner not in (TENSORS, FILES):
        raise TypeError(
            f"before_transform=True needs the input of the transform, which is hidden inside "
            f"{type(source).__name__}.__getitem__. Have the dataset return untransformed samples, "
            "and wrap it: liveloader.TransformedDataset(dataset, transform)."
        )
    steps, keeps_target = [], True
    for node in holders:
        for field, step in node.transforms():
            steps.append(on_field(field, step))
            keeps_target &= field == INPUT
    return RawSample(lambda: source[index], steps, keeps_target, source)
