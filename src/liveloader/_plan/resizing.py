"""Whether batches can be given another size without breaking what a sampler arranged."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, Dataset, Sampler

_SIZE_NAME = re.compile(r"batch_?size|^_?bs$|^samples_per_gpu$", re.IGNORECASE)


def resize_obstacle(batch_sampler: Any) -> str | None:
    """Why this batch sampler cannot be rebuilt with another size, with the way out; or None."""
    if batch_sampler is None:
        return (
            "with batch_size=None the dataset or the sampler forms the batches. "
            "Change the size there."
        )
    if type(batch_sampler) is not BatchSampler:
        return (
            f"the batches are formed by a {type(batch_sampler).__name__}, given as batch_sampler. "
            "Make a loader with a new batch_sampler, or use sampler= and batch_size=."
        )
    for sampler in nested_samplers(batch_sampler.sampler):
        for name, value in _attributes(sampler).items():
            if _SIZE_NAME.search(name) and isinstance(value, int):
                return (
                    f"the sampler {type(sampler).__name__} arranges its indices for its own "
                    f"{name}={value}, and its groups would no longer match the batches. "
                    "Make a loader with a new sampler."
                )
    return None


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps, at any depth."""
    waiting, seen = [sampler], set()
    while waiting:
        current = waiting.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        yield current
        for name, value in _attributes(current).items():
            by_name = "sampler" in name.lower()
            many = isinstance(value, list | tuple) and value and _is_sampler(value[0], by_name)
            for inner in value if many else [value]:
                if _is_sampler(inner, by_name):
                    waiting.append(inner)
                elif isinstance(inner, Dataset):  # Lightning and Catalyst wrap a sampler in one
                    waiting.extend(v for v in _attributes(inner).values() if isinstance(v, Sampler))


def _is_sampler(value: Any, by_name: bool) -> bool:
    return isinstance(value, Sampler) or (by_name and hasattr(value, "__iter__"))


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
