"""Moving the bytes only: one order shuffled beforehand, no augmentation, and one reused buffer."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ..harness import WORKERS
from .work import Batch, Ways, Work

_LINE_BYTES, _AHEAD_BYTES = 64, 4096


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return numba.void(address), generate


@numba.njit(parallel=True, cache=True)
def _gather(rows: np.ndarray, order: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    base, size = np.int64(rows.ctypes.data), rows.strides[0]
    ahead = max(_AHEAD_BYTES // size, 1)
    for place in numba.prange(stop - start):
        coming = base + size * order[min(start + place + ahead, len(order) - 1)]
        for line in range(0, size, _LINE_BYTES):
            _prefetch(coming + line)
        row = order[start + place]
        for column in range(rows.shape[1]):
            out[place, column] = rows[row, column]


class _Gathered:
    def __init__(self, work: Work, rows: np.ndarray, bundle: int) -> None:
        """Each call of the kernel fills `bundle` batches, which trades calls for cache misses."""
        numba.set_num_threads(min(WORKERS, numba.config.NUMBA_NUM_THREADS))
        self._rows, self._order = rows, np.random.default_rng().permutation(len(work))
        span = bundle * work.batch_size
        out = torch.empty(span, *work.shape)
        self._out = out.flatten(1).numpy()
        self._calls = []
        for start in range(0, len(work), span):
            stop = min(start + span, len(work))
            batches = [(part,) for part in out[: stop - start].split(work.batch_size)]
            self._calls.append((start, stop, batches))

    def __iter__(self) -> Iterator[Batch]:
        for start, stop, batches in self._calls:
            _gather(self._rows, self._order, start, stop, self._out)
            yield from batches


class _Read:
    def __init__(self, work: Work) -> None:
        paths = [Path(path) for path, _ in work.dataset.samples]
        self._paths = [paths[index] for index in np.random.default_rng().permutation(len(work))]
        self._out = torch.empty(work.batch_size, *work.shape)
        self._pool = ThreadPoolExecutor(WORKERS)

    def _fill(self, paths: list[Path], worker: int) -> None:
        for path, out in list(zip(paths, self._out.numpy(), strict=False))[worker::WORKERS]:
            path.read_bytes()
            ctypes.memset(out.ctypes.data, 1, out.nbytes)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self._paths), len(self._out)):
            paths = self._paths[start : start + len(self._out)]
            list(self._pool.map(partial(self._fill, paths), range(WORKERS)))
            yield (self._out[: len(paths)],)


def _by_bundle(work: Work, rows: np.ndarray) -> Ways:
    return {f"{count} at a time": partial(_Gathered, work, rows, count) for count in (1, 8)}


def cifar(work: Work) -> Ways:
    return _by_bundle(work, np.ascontiguousarray(work.dataset.data).reshape(len(work), -1))


def photos(work: Work) -> Ways:
    return {f"{WORKERS} threads": partial(_Read, work)}


def table(work: Work) -> Ways:
    return _by_bundle(work, work.dataset.tensors[0].numpy())
