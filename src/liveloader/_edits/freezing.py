"""The warning about a replacement that takes the place of a random value, and so freezes it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from .._tree.private_generators import preserve_private_generators
from .._tree.search import random_step_in
from .._util.fields import INPUT
from .._util.rng import frozen_state, global_draws, on_main_thread, preserve_rng
from .._util.values import digest
from .applying import split_at_transform

_READS, _READS_IF_DRAWING = 3, 24
"""The numbers of reads to compare. A random flip often leaves two reads alike."""


def freezing_warning(dataset: Any, index: int, field: Any, before: bool) -> str | None:
    """Return a warning if the field differs from read to read where the edit goes in, or None."""
    with contextlib.suppress(Exception):  # what is replaced may well be broken
        split = split_at_transform(dataset, index) if before else None
        source = dataset if split is None else split.source
        read = functools.partial(dataset.__getitem__, index) if split is None else split.read
        is_opened = split is not None and split.is_opened  # its steps are all still to come
        if _is_random(source, read, field, may_be_augmented=not is_opened):
            return _message(source, index, field, before)
    return None


def _is_random(source: Any, read: Callable[[], Any], field: Any, *, may_be_augmented: bool) -> bool:
    with preserve_rng(), preserve_private_generators(source) as generators:

        def states() -> object:  # on another thread, training's own draws would show too
            return on_main_thread() and global_draws(), list(map(frozen_state, generators))

        def differs(reads: int) -> bool:
            return any(next(digests) != first for _ in range(reads))

        start = states()
        digests = (digest(read() if field is None else read()[field]) for _ in itertools.count())
        first = next(digests)
        if differs(_READS - 1):
            return True
        if states() == start:
            return False
        # A library's step may apply too seldom to show, and is presumably meant for the input.
        is_augmented = may_be_augmented and field in (None, INPUT) and random_step_in(source)
        return bool(is_augmented) or differs(_READS_IF_DRAWING - _READS)


def _message(source: Any, index: int, field: Any, before: bool) -> str:
    what = f"the sample at index {index}"
    what = what if field is None else f"field {field!r} of {what}"
    cause = "The values that replace it"
    shortcut = " If it opens one image and then augments that, the last alone is enough."
    if before:
        cause, shortcut = "before_transform=True puts values in after it, so they", ""
    return (
        f"{type(source).__name__}.__getitem__ makes {what} at random. {cause} stay frozen as far "
        "as that randomness goes. To keep augmenting them, have it return unaugmented samples, "
        "move its random steps into the transform of "
        "liveloader.TransformedDataset(dataset, transform), and pass before_transform=True."
        f"{shortcut} To deliver the values as given, pass before_transform=False."
    )
