"""The dataset that applies transforms to the samples of another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from .._util.fields import INPUT, TARGET, map_field, map_jointly
from .._util.messages import name_key


def check_one_split(dataset: Any, user: str) -> None:
    """Raise for a dict of datasets by name, which is what Hugging Face's `load_dataset` gives."""
    if isinstance(dataset, Mapping) and isinstance(name := next(iter(dataset), None), str):
        raise TypeError(
            f"{user} takes one dataset, but got a {type(dataset).__name__} with the keys "
            f"{name_key(list(dataset))}. If those are splits, pass one, such as dataset[{name!r}]."
        )


def check_indexed(dataset: Any, wrapper: str, remedy: str) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{wrapper} needs a dataset that can be indexed, but got a {type(dataset).__name__}. "
            f"{remedy}"
        )


class TransformedDataset(Dataset[Any]):
    """A map-style dataset with transforms applied afresh each time a sample is read.

    Use it to augment a `TensorDataset`, or to give the halves of a `random_split` different
    transforms.

    Args:
        dataset: The samples. It is neither copied nor changed.
        transform: Applied to field 0 of a tuple, or else to the whole sample.
        target_transform: Applied to field 1 of a tuple.
        joint: Called first, as `joint(*sample)`, and returns the new sample. It suits steps that
            must treat an image and its mask alike.
        deterministic: Promises that each sample, from `dataset` and through these transforms,
            depends on its index alone. A loader's `cache=` may then keep it.
    """

    deterministic = False

    def __init__(
        self,
        dataset: Dataset[Any],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        joint: Callable[..., Any] | None = None,
        deterministic: bool = False,
    ) -> None:
        remedy = "Transform an iterable dataset in its own __iter__."
        check_indexed(dataset, "TransformedDataset", remedy)
        functions = {"transform": transform, "target_transform": target_transform, "joint": joint}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(
                    f"{name} must be callable or None, but got a {type(function).__name__}. "
                    "Put a list of steps into a Compose."
                )
        self.dataset = dataset
        self.transform = transform
        self.target_transform = target_transform
        self.joint = joint
        self.deterministic = bool(deterministic)

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> Any:
        sample = self.dataset[index]
        if self.joint is not None:
            sample = map_jointly(sample, self.joint)
        if self.transform is not None:
            sample = map_field(sample, INPUT, self.transform)
        if self.target_transform is not None:
            sample = map_field(sample, TARGET, self.target_transform)
        return sample
