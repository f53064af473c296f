"""The sampler to use at another batch size: the same one, a rebuilt one, or a refusal."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._util.rng import fork_rng, on_main_thread, seed_globals
from ..groups import grouping_of
from ..sampler_state import SIZE_NAME, nested_samplers, whole_numbers_of, wrapped_samplers
from ..samplers import as_planned
from .arguments import PER_BATCH, epoch_of, guesses, kept_values, size_parameters
from .replicas import Mismatch, Replicator
from .values import private_copy

UNBATCHED = (
    "with batch_size=None the dataset or the sampler forms the batches. Change the size there."
)
_MEASURED_BATCHES = 64


class CannotResize(Exception):
    """Why a sampler cannot serve a batch size. Without a `remedy`, callers add theirs."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


def needs_rebuilding(sampler: Any, size: int) -> bool:
    """Say whether a sampler, or one that it wraps, arranges its indices for another batch size."""
    return any(_has_other_size(inner, size) for inner in nested_samplers(sampler))


def check_shown_size(sampler: Any, size: int) -> None:
    """Raise `CannotResize` if a sampler, or one that it wraps, shows another batch size."""
    for inner in nested_samplers(sampler):
        if whole_numbers_of(inner, SIZE_NAME) and _has_other_size(inner, size):
            raise CannotResize(_arranges(inner))


def _arranges(sampler: Any) -> str:
    shown = whole_numbers_of(sampler, SIZE_NAME)
    held = ", ".join(f"{key}={value}" for key, value in shown.items()) or "a batch size"
    return f"the {type(sampler).__name__} arranges its indices for {held}"


def _has_other_size(sampler: Any, size: int) -> bool:
    if sizes := whole_numbers_of(sampler, SIZE_NAME):
        return set(sizes.values()) != {size}
    kept = (kept_values(sampler, name) for name in size_parameters(type(sampler)))
    is_given = any(not values or values[0] is not None for values in kept)
    return is_given or bool(whole_numbers_of(sampler, PER_BATCH))


def check_groups(sampler: Any, dataset: Any, size: int) -> None:
    """Raise `CannotResize` if batches of this size would cut through the sampler's groups."""
    if (grouping := grouping_of(sampler, dataset)) and (extra := size % grouping.size):
        nearest = filter(None, (size - extra, size - extra + grouping.size))
        raise CannotResize(
            f"{grouping}, which such batches would split",
            f"Use a multiple of {grouping.size}, such as {' or '.join(map(str, nearest))}.",
        )


def resized_sampler(sampler: Any, dataset: Any, old: int, new: int) -> Any:
    """Return the sampler of single keys to use once the loader's batch size has changed."""
    check_groups(sampler, dataset, new)
    if not needs_rebuilding(sampler, new):
        return sampler
    with _unnoticed():
        return _rebuilt(sampler, dataset, old, new)


def resized_batch_sampler(sampler: Any, dataset: Any, new: int) -> Any:
    """Return a batch sampler like this one whose batches have been seen to be of size `new`."""
    name = type(sampler).__name__
    if not any(_has_other_size(inner, 0) for inner in nested_samplers(sampler)):
        raise CannotResize(f"the batches are formed by a {name}, which shows no batch size")
    check_groups(sampler, dataset, new)
    with _unnoticed():
        old, is_all = _longest_batch(sampler, dataset)
        old = max(whole_numbers_of(sampler, SIZE_NAME).values(), default=old) if is_all else old
        if old == new:
            return sampler
        made = _rebuilt(sampler, dataset, old, new)
        longest, is_all = _longest_batch(made, dataset)
    if not (longest == new or (is_all and 0 < longest < new)):
        raise CannotResize(f"a {name} that is made for that size gives batches of {longest}")
    return made


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Hide what users' constructors draw from the global generators, and their warnings."""
    if not on_main_thread():
        raise CannotResize(
            "the sampler has to be made again, which only the main thread can do without "
            "disturbing the global random generators"
        )
    with fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _longest_batch(sampler: Any, dataset: Any) -> tuple[int, bool]:
    """Return the most keys in one of the first batches, and whether there is no second batch."""
    seed_globals(0)
    try:
        batches = itertools.islice(private_copy(sampler, sampler, dataset, {}), _MEASURED_BATCHES)
        lengths = [len(list(batch)) for batch in batches]
    except Exception as error:
        name = type(sampler).__name__
        raise CannotResize(f"a copy of the {name} cannot be tried out ({error!r})") from error
    return max(lengths, default=0), len(lengths) < 2


def _rebuilt(sampler: Any, dataset: Any, old: int, new: int) -> Any:
    if (planned := as_planned(sampler)) is not None:
        return planned._resized(new)
    name, shown = type(sampler).__name__, whole_numbers_of(sampler, SIZE_NAME)
    subject = f"{_arranges(sampler)}, and"
    inner = {
        id(each): _rebuilt(each, dataset, old, new)
        for each in wrapped_samplers(sampler)
        if needs_rebuilding(each, new)
    }
    if not shown and inner:
        subject = f"the {name} wraps a sampler that holds a batch size, and"
    replicator, given = _replicator(sampler, dataset, old, subject)
    if not (inner or shown) and set(given.values()) <= {new}:
        return sampler
    sizes = {}
    for key, value in given.items():
        # A multiple is the size of a step, over all ranks or over accumulated batches.
        if not old or value * new % old or (SIZE_NAME.search(key) and value % old):
            raise CannotResize(f"{subject} its {key}={value} does not follow from batches of {old}")
        sizes[key] = value * new // old
    try:
        made = replicator.resized(sizes, inner)
    except Mismatch as error:
        raise CannotResize(f"{subject} its {error} cannot be carried to another size") from None
    except Exception as error:
        raise CannotResize(f"{subject} its own code refuses that size ({error!r})") from error
    now = whole_numbers_of(made, SIZE_NAME)
    kept_old = [key for key, value in shown.items() if value == old and now.get(key) != new]
    are_used = {*map(id, inner.values())} <= {*map(id, wrapped_samplers(made))}
    if kept_old or not are_used or not (sizes or inner):
        raise CannotResize(f"{subject} its constructor does not take that size as an argument")
    return made


def _replicator(
    sampler: Any, dataset: Any, old: int, subject: str
) -> tuple[Replicator, Mapping[str, int]]:
    """Find arguments that reproduce the sampler, and return the sizes among them too."""
    if any(vars(base).get("__slots__") for base in type(sampler).__mro__):
        raise CannotResize(f"{subject} its __slots__ cannot be compared with a new one's")
    try:
        tried = list(guesses(sampler, dataset, old))
    except LookupError as error:
        raise CannotResize(f"{subject} it does not keep its argument {error}") from None
    failure: Exception | None = None
    epochs = (False,) if epoch_of(sampler) is None else (False, True)
    for arguments, sets_epoch in itertools.product(tried, epochs):
        try:
            replicator = Replicator(sampler, arguments, dataset, sets_epoch)
        except Exception as error:
            failure = failure if isinstance(failure, Mismatch) else error
            continue
        given = {name: arguments[name].value for name in size_parameters(type(sampler))}
        return replicator, {k: int(v) for k, v in given.items() if isinstance(v, int | np.integer)}
    how = f"gives another {failure}" if isinstance(failure, Mismatch) else f"raises {failure!r}"
    raise CannotResize(f"{subject} calling its constructor again with what it keeps {how}")
