"""Batches by budget: their padding, and the cost of planning them."""

from __future__ import annotations

import functools
import io
import statistics
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from liveloader import BudgetSampler, DataLoader

from ..harness import Options, race, show
from .corpus import documents

BUDGET, MAX_LENGTH = 8192, 2048


def budgets(options: Options) -> None:
    lengths = np.array([len(tokens) for tokens in documents(MAX_LENGTH)])
    _padding(lengths)
    large = np.random.default_rng(0).choice(lengths, 10**7)
    _planning(large, options.rounds)
    _changes(large)


def _sampler(lengths: np.ndarray, **options: int) -> BudgetSampler:
    return BudgetSampler(range(len(lengths)), BUDGET, lengths=lengths, **options)


def _padding(lengths: np.ndarray) -> None:
    def describe(name: str, sampler: Iterable[list[int]], pad: Callable[[int], float]) -> None:
        first, second = list(sampler), list(sampler)
        shapes = [(len(batch), pad(lengths[batch].max())) for batch in first]
        padding = 1 - lengths.sum() / sum(rows * width for rows, width in shapes)
        repeated = len(set(map(frozenset, first)) & set(map(frozenset, second))) / len(first)
        print(f"  {name:<32}{padding:9.1%}{len(first):9,}{len(set(shapes)):8,}{repeated:10.1%}")

    print(f"\nPadding of {len(lengths):,} documents, with {lengths.sum():,} tokens")
    print(f"  {'':<32}{'padding':>9}{'batches':>9}{'shapes':>8}{'repeated':>10}")
    describe("shuffled batches of 32", BatchSampler(RandomSampler(lengths), 32, False), int)
    for options in ({}, {"multiple_of": 8}, {"num_shapes": 16}, {"num_shapes": 4}):
        sampler = _sampler(lengths, **options)
        name = ", ".join(f"{k}={value}" for k, value in {"budget": BUDGET, **options}.items())
        describe(name, sampler, sampler.padded_length)


def _planning(lengths: np.ndarray, rounds: int) -> None:
    def plan(count: int) -> None:
        deque(_sampler(lengths[:count]), maxlen=0)

    sizes = {"1M lengths": len(lengths) // 10, "10M lengths": len(lengths)}
    seconds = race({name: functools.partial(plan, count) for name, count in sizes.items()}, rounds)
    show("From the lengths to the last of an epoch's batches", seconds, "1M lengths")


def _changes(lengths: np.ndarray) -> None:
    tracemalloc.start()
    loader = DataLoader(range(len(lengths)), batch_sampler=_sampler(lengths), collate_fn=list)
    iterator = iter(loader)
    next(iterator)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\nA loader over 10M lengths, which takes at most {peak / len(lengths):.0f} bytes a row")
    changes: dict[str, Callable[[int], object]] = {
        "nothing": lambda step: None,
        "a new budget": lambda step: setattr(loader, "budget", BUDGET + 64 * step),
        "state_dict()": lambda step: loader.state_dict(),
        "an exclusion": loader.exclude,
    }
    for name, change in changes.items():
        seconds = []
        for step in range(1, 10):
            started = time.perf_counter()
            change(step)
            next(iterator)
            seconds.append(time.perf_counter() - started)
        print(f"  {name + ', and the next batch':<46}{statistics.median(seconds) * 1e3:9.2f} ms")
    torch.save(loader.state_dict(edits=False), file := io.BytesIO())
    print(f"  Its state has {file.tell():,} bytes")
