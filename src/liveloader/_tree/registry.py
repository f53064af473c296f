"""The functions that users register for their own dataset classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._util.messages import name_callable

_datasets: dict[type, Callable[[Any], Any]] = {}


def register_dataset(cls: type, fn: Callable[[Any], Any]) -> None:
    """Put datasets of exactly this class on the fast path.

    Args:
        cls: Your dataset's class.
        fn: Called at each `iter()` with a dataset. It returns one that the loader recognises and
            that gives the same samples, such as a `TensorDataset`, or None if there is none.
    """
    if not isinstance(cls, type) or not callable(fn):
        raise TypeError(
            f"register_dataset takes a class and a function, but got {cls!r} and {fn!r}"
        )
    _datasets[cls] = fn


def equivalent_dataset(dataset: Any) -> Any:
    """Return the dataset that a registered function gives for this one, or else this one."""
    translate = _datasets.get(type(dataset))
    if (other := translate and translate(dataset)) is None or type(other) is type(dataset):
        return dataset
    if not hasattr(other, "__len__") or len(other) != len(dataset):
        raise ValueError(
            f"{name_callable(translate)}, registered for {type(dataset).__name__}, should return "
            f"None or a dataset of {len(dataset)} samples, not this {type(other).__name__}"
        )
    return equivalent_dataset(other)
