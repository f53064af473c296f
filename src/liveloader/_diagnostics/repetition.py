"""Augmentation that never changes, and workers that repeat each other."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._adapters import file_of, tell_epoch
from .._randomness import GENERATORS, global_states, seed_globals
from .results import Finding
from .steps import TRANSFORM_NAMES
from .subject import Subject, within
from .values import as_numbers, digest, first_image

_DRAWS = 32
_SECONDS = 1.0
_MAX_STREAMED = 20_000
_OWN_GENERATOR = (
    "Each worker gets a copy of a generator that is made in __init__. Draw from the global "
    "generators, or in worker_init_fn seed yours from get_worker_info().seed."
)


def find_repetition(subject: Subject) -> Iterator[Finding]:
    if subject.is_stream:
        yield from _among_streams(subject)
    elif subject.is_indexed:
        keys = _readable_keys(subject)
        if keys and subject.loader.num_workers:
            yield from _among_workers(subject, keys[0])
        if keys and subject.is_for_training():
            with contextlib.suppress(Exception):  # it may be readable in workers alone
                yield from _frozen(subject, keys)
                yield from _reseeded(subject, keys[0])


def _readable_keys(subject: Subject) -> list[Any]:
    keys, readable = subject.some_keys(8), []
    iterator = iter(subject.reader(keys, id, persistent_workers=False))
    for key in within(keys, _SECONDS):
        with contextlib.suppress(Exception):
            next(iterator)
            readable.append(key)
    return readable


def _fingerprint(collate: Callable[[Any], Any] | None, samples: Any) -> tuple[int, int]:
    """The worker, and a digest of the sample and of what collation, which may be random, gives."""
    worker, seen = get_worker_info(), [samples]
    if collate is not None:
        with contextlib.suppress(Exception):  # it may need a whole batch
            seen.append(collate(samples))
    return 0 if worker is None else worker.id, digest(seen)


def _among_workers(subject: Subject, key: Any) -> Iterator[Finding]:
    """Read one sample over and over. Whatever varies is random, and should never do so alike."""
    count = min(2, subject.loader.num_workers)
    look = functools.partial(_fingerprint, subject.loader.collate_fn)
    reader, epochs = subject.reader([key] * (count * _DRAWS), look), []
    for epoch in range(2):
        tell_epoch([subject.dataset], epoch)
        digests = [each for _, each in within(reader, _SECONDS, at_least=6 * count)]
        epochs.append([digests[worker::count] for worker in range(count)])
    repeats = []
    if count > 1 and _is_same_noise(*epochs[0]):
        repeats.append("in all workers")
    if _is_same_noise(epochs[0][0], epochs[1][0]):
        repeats.append("in every epoch")
    if repeats:
        has_own = any(isinstance(each, GENERATORS) for each in subject.objects())
        yield Finding(
            "duplicated-randomness",
            f"The dataset draws the same random numbers {' and '.join(repeats)}.",
            _OWN_GENERATOR
            if has_own or subject.loader.worker_init_fn is None
            else "In worker_init_fn, seed from get_worker_info().seed, not from a fixed number.",
        )


def _is_same_noise(first: list[int], second: list[int]) -> bool:
    pairs = list(zip(first, second, strict=False))
    unusual = len(pairs) - max(Counter(pairs).values())  # enough to rule out chance
    return unusual >= 4 and all(ours == theirs for ours, theirs in pairs)


def _reseeded(subject: Subject, key: Any) -> Iterator[Finding]:
    states, digests = [], []
    for epoch in range(2):
        tell_epoch([subject.dataset], epoch)
        seed_globals(epoch << 31 | epoch)
        digests.append(digest(subject.dataset[key]))
        python, numpy, state = global_states()
        states.append([python, repr(numpy), state.tolist()])
    if digests[0] == digests[1] and any(a == b for a, b in zip(*states, strict=True)):
        yield Finding(
            "duplicated-randomness",
            "The dataset seeds a global generator for each sample, so every epoch draws the same "
            "numbers for it.",
            "Remove the seeding. For runs that can be repeated, pass seed= to liveloader.",
        )


def _frozen(subject: Subject, keys: list[Any]) -> Iterator[Finding]:
    objects = list(subject.objects())
    held = (getattr(each, "__dict__", {}) for each in objects)
    if any(callable(each.get(name)) for each in held for name in TRANSFORM_NAMES):
        return
    look, found = functools.partial(_fingerprint, subject.loader.collate_fn), []
    for key in keys:
        if len({look([subject.dataset[key]]) for _ in range(4)}) > 1:
            return
        found.append([first_image(subject.dataset[key]) for _ in range(2)])
    pairs = [(first[1], second[1]) for first, second in found if first and second]
    if not any(_is_normalised(image) for image, _ in pairs):
        return
    is_stored = (
        np.may_share_memory(*pairs[0])
        or file_of(subject.dataset, keys[0]) is not None
        or any(map(_holds_normalised_images, objects))
    )
    if is_stored:
        yield Finding(
            "frozen-augmentation",
            "The images are stored already normalised, and nothing transforms them, so every epoch "
            "sees the same pixels. If they were augmented beforehand, that one draw is frozen, and "
            "test accuracy will suffer.",
            "Keep the raw images and their transform, as in TransformedDataset(raw, transform). To "
            "change labels or samples, use liveloader's relabel() and replace().",
        )


def _is_normalised(numbers: Any) -> bool:
    return bool(numbers.dtype.kind == "f" and numbers.size and numbers.min() < -0.1)


def _holds_normalised_images(value: Any) -> bool:
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim < 3:
        return False
    numbers = as_numbers(value[:8])
    return numbers is not None and _is_normalised(numbers)


def _init_alike(init: Callable[[int], None] | None, worker: int) -> None:
    if init is not None:
        init(worker)
    seed_globals(0)


def _among_streams(subject: Subject) -> Iterator[Finding]:
    workers, dataset = subject.loader.num_workers, subject.dataset
    if workers < 2:
        return
    look, changes = functools.partial(_fingerprint, None), {"persistent_workers": False}
    # With one seed, copies that shuffle or augment show as equal. Endless noise would too.
    alike = functools.partial(_init_alike, subject.loader.worker_init_fn)
    seeding = {"worker_init_fn": alike} if hasattr(dataset, "__len__") else {}
    both, has_ended = _beginning(subject.reader(None, look, **changes, **seeding))
    if has_ended:
        alone, also_ended = _beginning(subject.reader(None, look, **changes, num_workers=1))
        is_doubled = also_ended and len(both) == 2 * len(alone) > 0
    else:
        first, second = ({each for worker, each in both if worker == own} for own in range(2))
        is_doubled = len(first & second) > max(3, len(both) / 4)
    if not is_doubled:
        return
    if not has_ended and not seeding and any(isinstance(x, GENERATORS) for x in subject.objects()):
        message = "All workers generate the same samples, from the same random numbers."
        yield Finding("duplicated-randomness", message, _OWN_GENERATOR)
        return
    yield Finding(
        "duplicated-samples",
        f"Each of the {workers} workers delivers the whole of {type(dataset).__name__}, so every "
        f"sample comes {workers} times an epoch.",
        "In __iter__, take the share that torch.utils.data.get_worker_info() names, or pass "
        "num_workers=1.",
    )


def _beginning(reader: Any) -> tuple[list[Any], bool]:
    """Its first items, and whether they are all."""
    iterator = iter(reader)
    items = list(within(itertools.islice(iterator, _MAX_STREAMED), _SECONDS, at_least=16))
    return items, next(iterator, None) is None
