"""One first epoch in a new process, and the server's bandwidth."""

from __future__ import annotations

import contextlib
import http.client
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.servers import ServerProcess

from .contenders import BATCH, Contender, Setting
from .corpus import Corpus, numbers_in

_PATIENCE_SECONDS = 45
_CONNECTIONS = 32


class Failure(Exception):
    pass


class Crash(Failure):
    """An error in a call's process, with the traceback as its message."""


class Epoch(NamedTuple):
    seconds: float
    """From before the dataset is made to the last batch."""
    first_seconds: float
    first_bytes: int
    """What the server had sent when the first batch came."""
    bytes: int
    batches: list[np.ndarray]
    """The numbers of their rows."""

    def mixed_shards(self, corpus: Corpus) -> float:
        """The mean number of shards that a batch has rows of."""
        full = [batch for batch in self.batches if len(batch) == BATCH]
        return float(np.mean([len(np.unique(batch // corpus.shard_rows)) for batch in full]))


def in_process(function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
    """Call a function in a fork, which leaves no connection, thread or worker to the next one."""
    context = multiprocessing.get_context("fork")
    pipe, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(theirs, function, arguments))
    process.start()
    os.setpgid(process.pid, process.pid)
    theirs.close()
    try:
        if not pipe.poll(seconds):
            raise Failure(f"no end in {seconds:.0f} s")
        answer = pipe.recv()
    except EOFError:
        raise Crash("its process died") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.join()
        pipe.close()
    if isinstance(answer, Failure):
        raise answer
    return answer


def _answer(pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        pipe.send(function(*arguments))
    except Exception as error:
        pipe.send(Crash("".join(traceback.format_exception(error))))


def first_epoch(contender: Contender, setting: Setting, server: ServerProcess) -> Epoch:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        arguments = contender, setting, server, Path(cache)
        return in_process(_first_epoch, *arguments, seconds=_PATIENCE_SECONDS)


def _first_epoch(
    contender: Contender, setting: Setting, server: ServerProcess, cache: Path
) -> Epoch:
    if not contender.is_ours:  # their warnings would break up the table
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    server.reset_counts()
    started, times, batches, first_bytes = time.perf_counter(), [], [], 0
    for batch in contender.loader(setting, cache):
        times.append(time.perf_counter() - started)
        if not batches:
            first_bytes = server.sent.total()
        batches.append(numbers_in(batch))
    return Epoch(times[-1], times[0], first_bytes, server.sent.total(), batches)


def check_once(corpus: Corpus, *epochs: Epoch) -> None:
    numbers = np.concatenate([batch for epoch in epochs for batch in epoch.batches])
    if not np.array_equal(np.sort(numbers), np.arange(corpus.rows)):
        distinct = len(np.unique(numbers))
        raise Failure(f"{len(numbers):,} rows came, {distinct:,} distinct, of {corpus.rows:,}")


def bandwidth(server: ServerProcess, files: list[str]) -> float:
    """The bytes a second of downloading these files on many connections, and dropping them."""

    def download(names: list[str]) -> int:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        total, buffer = 0, bytearray(1 << 20)
        with contextlib.closing(connection):
            for name in names:
                connection.request("GET", f"/{name}")
                reply = connection.getresponse()
                while count := reply.readinto(buffer):
                    total += count
        return total

    started = time.perf_counter()
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        total = sum(pool.map(download, [files[n::_CONNECTIONS] for n in range(_CONNECTIONS)]))
    return total / (time.perf_counter() - started)
