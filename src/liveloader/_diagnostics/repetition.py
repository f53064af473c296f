"""The probe for workers and epochs that repeat each other's random numbers or samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._tree.search import objects_in, propagate_set_epoch, reseeders_in
from .._util.rng import GENERATORS, seed_globals, state_of
from .._util.values import digest, leaves
from .results import Finding
from .target import Target, within

_DRAWS = 32
_SECONDS = 1.0
_MAX_STREAMED = 20_000
_GLOBALS = random, np.random, torch.default_generator
Digests = tuple[int, ...]
"""Digests of a sample's fields or of generator states, each compared by itself."""


def find_repetition(target: Target) -> Iterator[Finding]:
    if target.is_stream and target.loader.num_workers > 1:
        yield from _among_streams(target)
    elif target.is_indexed:
        for key in _a_readable_key(target):
            if target.loader.num_workers:
                yield from _among_workers(target, key)
            with contextlib.suppress(Exception):  # it may be readable in workers alone
                yield from _reseeded(target, key) if target.is_for_training() else ()


def _a_readable_key(target: Target) -> list[Any]:
    keys = target.some_keys(8)
    iterator = iter(target.reader(keys, id, persistent_workers=False))
    for key in keys:
        with contextlib.suppress(Exception):
            next(iterator)
            return [key]
    return []


def _own_generators(dataset: Any) -> list[Any]:
    return [each for each in objects_in(dataset) if isinstance(each, GENERATORS)]


def _states(generators: Sequence[Any]) -> Digests:
    states = (np.asarray(s) if torch.is_tensor(s) else s for s in map(state_of, generators))
    return tuple(zlib.crc32(pickle.dumps(state)) for state in states)


def _after_reading(collate: Callable[[Any], Any], samples: Any) -> Digests:
    """Return digests of a sample and of each generator's state after the sample was read."""
    with contextlib.suppress(Exception):  # it may be random too, or need a whole batch
        collate(samples)
    worker = get_worker_info()
    own = [] if worker is None else _own_generators(worker.dataset)
    seeded = [each for each in own if not isinstance(each, random.SystemRandom)]
    return digest(samples), *_states([*_GLOBALS, *seeded])


def _among_workers(target: Target, key: Any) -> Iterator[Finding]:
    """Read one sample repeatedly, and report random draws that workers or epochs share."""
    count = min(2, target.loader.num_workers)
    look = functools.partial(_after_reading, target.loader.collate_fn)
    reader, epochs = target.reader([key] * (count * _DRAWS), look), []
    for epoch in range(2):
        propagate_set_epoch([target.dataset], epoch)
        digests = list(within(reader, _SECONDS, at_least=6 * count))
        epochs.append([digests[worker::count] for worker in range(count)])
    repeats = []
    if count > 1 and _share_draws(*epochs[0]):
        repeats.append("in all workers")
    if _share_draws(epochs[0][0], epochs[1][0]):
        repeats.append("in every epoch")
    if repeats:
        message = f"The dataset draws the same random numbers {' and '.join(repeats)}."
        yield Finding("duplicated-randomness", message, _how_to_seed(target))


def _share_draws(first: list[Digests], second: list[Digests]) -> bool:
    for left, right in zip(zip(*first, strict=False), zip(*second, strict=False), strict=False):
        pairs = list(zip(left, right, strict=False))
        unusual = len(pairs) - max(Counter(pairs).values())  # enough to rule out chance
        if unusual >= 4 and all(a == b for a, b in pairs):
            return True
    return False


def _how_to_seed(target: Target) -> str:
    for method in reseeders_in(target.dataset):
        holder = type(method.__self__)  # type: ignore[attr-defined]
        return (
            f"Each worker gets a copy of the generator of {holder.__module__.partition('.')[0]}'s "
            f"{holder.__name__}. In worker_init_fn, call its {method.__name__}("
            "get_worker_info().seed % 2**32), or pass seed= to liveloader."
        )
    if target.loader.worker_init_fn is not None and not _own_generators(target.dataset):
        return "In worker_init_fn, seed from get_worker_info().seed, not from a fixed number."
    return (
        "Each worker gets a copy of a generator that is made in __init__. Draw from the global "
        "generators, or in worker_init_fn seed yours from get_worker_info().seed."
    )


def _reseeded(target: Target, key: Any) -> Iterator[Finding]:
    outcomes = []
    for epoch in range(2):
        propagate_set_epoch([target.dataset], epoch)
        seed_globals(epoch << 31 | epoch)
        outcomes.append((digest(target.dataset[key]), *_states(_GLOBALS)))
    same_sample, *same_states = (a == b for a, b in zip(*outcomes, strict=True))
    if same_sample and any(same_states):
        yield Finding(
            "duplicated-randomness",
            "The dataset seeds a global generator for each sample, so every epoch draws the same "
            "numbers for it.",
            "Remove the seeding. For runs that can be repeated, pass seed= to liveloader.",
        )


def _among_streams(target: Target) -> Iterator[Finding]:
    """Report workers that deliver the same stream. All get one seed, so shuffled copies match."""
    alike = functools.partial(_init_alike, target.loader.worker_init_fn)
    (first, second), has_ended = _stream_heads(target, worker_init_fn=alike)
    pairs = list(zip(first, second, strict=False))
    is_equal = len(set(pairs)) > 1 and all(a == b for a, b in pairs)
    if not (is_equal or len(set(first) & set(second)) > max(3, len(pairs) / 2)):
        return
    dataset, workers = target.dataset, target.loader.num_workers
    if not (has_ended or hasattr(dataset, "__len__")):
        if not _overlap(*_stream_heads(target)[0]):
            return
        if _own_generators(dataset):
            message = "All workers generate the same samples, from the same random numbers."
            yield Finding("duplicated-randomness", message, _how_to_seed(target))
            return
    yield Finding(
        "duplicated-samples",
        f"Each of the {workers} workers delivers the whole of {type(dataset).__name__}, so every "
        f"sample comes {workers} times an epoch.",
        "In __iter__, shard the data by torch.utils.data.get_worker_info(), or pass num_workers=1.",
    )


def _init_alike(init: Callable[[int], None] | None, worker: int) -> None:
    if init is not None:
        init(worker)
    seed_globals(0)


def _by_field(samples: Any) -> tuple[int, Digests]:
    worker = get_worker_info()
    return 0 if worker is None else worker.id, tuple(digest(leaf) for _, leaf in leaves(samples))


def _stream_heads(target: Target, **changes: Any) -> tuple[list[list[Digests]], bool]:
    """Return digests of the first samples of two workers, and whether the stream has ended."""
    iterator = iter(target.reader(None, _by_field, persistent_workers=False, **changes))
    items = list(within(itertools.islice(iterator, _MAX_STREAMED), _SECONDS, at_least=16))
    streams = [[digests for worker, digests in items if worker == own] for own in range(2)]
    return streams, next(iterator, None) is None


def _overlap(first: list[Digests], second: list[Digests]) -> bool:
    """Return whether a field's values recur between two streams far more than within one."""
    fields = zip(zip(*first, strict=False), zip(*second, strict=False), strict=False)
    return any(len(set(a) & set(b)) > 6 + 8 * (len(a) - len(set(a))) for a, b in fields)
