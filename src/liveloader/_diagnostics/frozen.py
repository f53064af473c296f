"""The probe for frozen augmentation: images that were transformed once and stored."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._tree.parts import file_of
from .._util.rng import global_draws
from .._util.values import as_image, digest, first_image, leaves
from .results import Finding
from .step_times import TRANSFORM_NAMES
from .target import Target

_READS = 4
_LEAST, _GREATEST = -8, 8
"""Bounds that the values of normalised pixels lie well within."""


def find_frozen(target: Target) -> Iterator[Finding]:
    if not (target.is_indexed and target.is_for_training()):
        return
    objects, read = list(target.objects()), target.dataset.__getitem__
    held = (getattr(each, "__dict__", {}) for each in objects)
    has_transform = any(callable(each.get(name)) for each in held for name in TRANSFORM_NAMES)
    # Samples that a worker caches are lost when the worker exits.
    forgets = target.loader.num_workers and not target.loader.persistent_workers
    is_stored, is_normalised = any(map(_holds_normalised_images, objects)), False
    loaded = _watch_loading()
    for key in target.some_keys(8):
        with contextlib.suppress(Exception):  # `scan` reports unreadable samples
            first, before = first_image(read(key)), global_draws()
            outcomes = {_outcome(target, read(key)) for _ in range(_READS)}
            if first is None or len(outcomes) > 1 or global_draws() != before:
                return
            is_normalised |= _is_normalised(first[1])
            again = first_image(read(key))
            is_stored |= bool(again and not forgets and np.may_share_memory(first[1], again[1]))
            is_stored |= not has_transform and file_of(target.dataset, key) is not None
    if is_normalised and (is_stored or any(loaded)):
        yield Finding(
            "frozen-augmentation",
            "The images are stored already normalised, and nothing changes them at random, so "
            "every epoch sees the same pixels. If they were augmented beforehand, that one draw is "
            "frozen, which costs test accuracy.",
            "Keep the raw images and their transform, as in TransformedDataset(raw, transform). To "
            "change labels or samples, use liveloader's relabel() and replace().",
        )


def _outcome(target: Target, sample: Any) -> int:
    """Return a digest of a sample and of its collation, since `collate_fn` may augment."""
    with contextlib.suppress(Exception):  # it may need a whole batch
        return digest([sample, target.loader.collate_fn([sample])])
    return digest(sample)


def _watch_loading() -> list[bool]:
    """Patch `np.load` and `torch.load` to record whether each file holds normalised images."""
    loaded: list[bool] = []

    def watched(load: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            value = load(*arguments, **named)
            loaded.append(any(_holds_normalised_images(leaf) for _, leaf in leaves(value)))
            return value

        return call

    np.load, torch.load = watched(np.load), watched(torch.load)  # this process is the probe's own
    return loaded


def _is_normalised(image: Any) -> bool:
    return bool(image.dtype.kind == "f" and _LEAST < image.min() < -0.1 and image.max() < _GREATEST)


def _holds_normalised_images(value: Any) -> bool:
    """Return whether a tensor, array or HDF5 dataset holds one or more normalised images."""
    is_array = isinstance(value, torch.Tensor | np.ndarray) or hasattr(type(value), "read_direct")
    if not is_array or value.ndim not in (3, 4) or not len(value):
        return False
    first = value[0]
    candidates = (
        [first] if value.ndim == 4 else [value[:3] if len(value) > 3 else value, first[None]]
    )
    return any(
        (image := as_image(each)) is not None and _is_normalised(image) for each in candidates
    )
