"""Checking and timing one loader."""

from __future__ import annotations

import itertools
import math
from time import perf_counter

import numpy as np
import torch

from ..harness import WORKERS, epoch_of
from .work import Endless, Loader, Work

_TRIAL_SECONDS, _TRIAL_BATCHES = 0.4, 2 * WORKERS
_SECONDS, _BATCHES = 1.5, 10 * WORKERS


def trial(loader: Loader, work: Work) -> float:
    """A quick rate for choosing among a library's ways: the better of two after the start."""
    batches = (batch for _ in itertools.count() for batch in loader)
    for _ in range(WORKERS):
        next(batches)
    rates = []
    for _ in range(2):
        started, samples = perf_counter(), 0
        for number, batch in enumerate(batches, 1):
            samples += len(batch[0])
            elapsed = perf_counter() - started
            if elapsed > _TRIAL_SECONDS and number >= _TRIAL_BATCHES and number % WORKERS == 0:
                break
        rates.append(samples / elapsed)
    return max(rates)


def rate(loader: Loader, work: Work) -> float:
    """Samples a second over whole epochs, or as projected from the start of a long one."""
    started, samples = perf_counter(), 0
    while (began := perf_counter()) - started < _SECONDS:
        before = samples
        for number, batch in enumerate(loader, 1):
            samples += len(batch[0])
            # Workers deliver at about the same moment, so only whole turns of them are compared.
            if number % WORKERS:
                continue
            now = perf_counter()
            if number == WORKERS:
                first, head = now, samples
            elif not before and number >= _BATCHES and now - began > _SECONDS:
                rest = (len(work) - head) * (now - first) / (samples - head)
                return len(work) / (first - began + rest)
    return samples / (began - started)


def check(loader: Loader, work: Work, values: bool) -> np.ndarray:
    """Raises unless an epoch is whole. Returns the mean and spread of each channel or column."""
    if isinstance(loader, Endless) and loader.position:
        epoch_of(loader)()
    sizes, keys, sums = [], [], np.zeros((2, work.shape[0]))
    for data, *labels in loader:
        found = (data.device.type, data.dtype, tuple(data.shape[1:]))
        if found != (wanted := ("cpu", torch.float32, work.shape)):
            raise ValueError(f"a batch is {found}, not {wanted}")
        sizes.append(len(data))
        if values:
            keys.append((labels[0] if labels else data[:, 0]).numpy().ravel().copy())
            planes = data.contiguous().numpy().reshape(len(data), work.shape[0], -1)
            sums += [planes.sum(2).sum(0), np.einsum("ncp,ncp->nc", planes, planes).sum(0)]
    if sum(sizes) != len(work) or sum(size != work.batch_size for size in sizes) > 1:
        raise ValueError(f"an epoch has {sum(sizes)} of {len(work)} samples, in sizes {set(sizes)}")
    if values:
        _check_order(np.concatenate(keys), work.keys)
    mean, square = sums / (len(work) * math.prod(work.shape[1:]))
    return np.array([mean, np.sqrt(square - mean**2)])


def _check_order(found: np.ndarray, keys: np.ndarray) -> None:
    if not np.array_equal(np.sort(found), np.sort(keys)):
        raise ValueError("an epoch's labels or rows are not the dataset's")
    if np.array_equal(found, keys) and len(np.unique(keys)) > 1:
        raise ValueError("an epoch is not shuffled")


def compare(moments: np.ndarray, reference: np.ndarray, work: Work) -> None:
    # The second term allows for the chance in a small dataset's random crops.
    if not (gap := np.abs(moments - reference).max()) < 0.02 + 3 / math.sqrt(len(work)):
        raise ValueError(f"its mean or spread is {gap:.2f} from torch's")
