"""The entry point and the main loop of a worker process."""

from __future__ import annotations

import gc
import itertools
import os
import pickle
import random
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch

from .._compat.torch_data import set_worker_info
from .._types import BatchMemory, Fetcher, RowMonitor
from .._util.compile_clock import compiling
from .._util.messages import add_note
from . import signals
from .channel import PASSES_FILES, Channel
from .errors import WorkerError
from .heap import reuse_freed_memory
from .serialization import PackedBatch, Packer, load_task
from .shared_memory import Segment, SegmentPool
from .status import IDLE, Cancelled, WorkerStatus


class FetcherFactory(Protocol):
    @property
    def dataset(self) -> Any: ...

    @property
    def collate_fn(self) -> Any: ...

    def __call__(self, monitor: RowMonitor, memory: BatchMemory) -> Fetcher: ...


class WorkerSpec(NamedTuple):
    """The arguments from which every worker of a loader starts."""

    spec: FetcherFactory
    num_workers: int
    base_seed: int
    worker_init_fn: Callable[[int], None] | None


class WorkerEndpoints(NamedTuple):
    """The sockets, pipe and shared status that connect one worker with its parent."""

    worker: int
    connection: socket.socket
    parent_link: socket.socket
    """A socket that carries nothing. The worker dies when the parent's end closes."""
    stacks: Any
    """The end of a pipe for stack dumps, whose many small writes would fill a socket."""
    status: WorkerStatus
    parent: int
    parent_catches_sigterm: bool
    spares: list[Any]
    """Mappings of an earlier worker's segments, which only a forked worker inherits."""


def main(endpoints: WorkerEndpoints, worker_spec: WorkerSpec | Literal[False]) -> None:
    """Run jobs until the parent disconnects. If `worker_spec` is False, it is the first message."""
    for connection in (endpoints.connection, endpoints.parent_link):
        connection.setblocking(True)  # whatever socket.setdefaulttimeout() has set
    signals.install_handlers(
        endpoints.parent_link,
        endpoints.stacks.fileno(),
        endpoints.parent,
        endpoints.parent_catches_sigterm,
    )
    gc.freeze()  # collecting would copy the parent's pages, and finalise objects that are its own
    reuse_freed_memory()
    compiling.watcher = endpoints.status.set_compiling_until
    channel = Channel(endpoints.connection)
    pool = SegmentPool(endpoints.spares)
    packer = Packer(pool if PASSES_FILES else None)
    in_transit: deque[tuple[int, int]] = deque()  # descriptors, each after its job's number
    try:
        messages = itertools.chain.from_iterable(iter(channel.receive, None))  # until EOFError
        fetcher = _start(endpoints, worker_spec or next(messages), packer)
        for job, acknowledged, released, task in messages:
            # macOS may drop a descriptor that its sender closes before it has arrived.
            while in_transit and in_transit[0][0] <= acknowledged:
                os.close(in_transit.popleft()[1])
            pool.reclaim(released)
            outcome, segments = _run_job(endpoints, job, task, fetcher, packer)
            created, dropped = pool.update(segments)
            sizes = [(segment.number, segment.size) for segment in created]
            files = [segment.detach_descriptor() for segment in created]
            # Plain tuples, because they pickle several times faster.
            packed, failure = (outcome, None) if type(outcome) is PackedBatch else (None, outcome)
            channel.send((job, packed and tuple(packed), failure, sizes, dropped), files)
            in_transit.extend((job, file) for file in files)
    except (EOFError, ConnectionError):
        pass
    finally:
        set_worker_info()


def _start(
    endpoints: WorkerEndpoints, worker_spec: WorkerSpec | bytes, packer: Packer
) -> Fetcher | WorkerError:
    """Set the process up as torch does, in torch's order."""
    try:
        torch.set_num_threads(1)
        spec, count, base_seed, worker_init_fn = _unpickled(worker_spec)
        seed = base_seed + endpoints.worker
        random.seed(seed)
        torch.manual_seed(seed)
        entropy = [endpoints.worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
        np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        set_worker_info(id=endpoints.worker, num_workers=count, seed=seed, dataset=spec.dataset)
        packer.patch_collation()
        if worker_init_fn is not None:
            worker_init_fn(endpoints.worker)
        return spec(endpoints.status.watch, packer.memory)
    except Exception as error:
        return WorkerError.of(error, endpoints.worker)


def _unpickled(worker_spec: WorkerSpec | bytes) -> WorkerSpec:
    try:
        return pickle.loads(worker_spec) if isinstance(worker_spec, bytes) else worker_spec
    except Exception as error:
        add_note(
            error,
            "Raised while a new worker unpickled the dataset and the loader's functions. It must "
            "be able to import them: move those of a notebook or prompt into a module.",
        )
        raise


def _run_job(
    endpoints: WorkerEndpoints,
    job: int,
    task: bytes,
    fetcher: Fetcher | WorkerError,
    packer: Packer,
) -> tuple[PackedBatch | WorkerError | None, list[Segment]]:
    if isinstance(fetcher, WorkerError):
        return fetcher, []
    if endpoints.status.is_cancelled(job):
        return None, []
    endpoints.status.set_job(job)
    try:
        packer.begin()
        result = fetcher(load_task(task))
        if compiling.spans:  # with every batch, since any one may be discarded
            result = result._replace(compile_spans=compiling.spans)
        try:
            return packer.pack(tuple(result))
        except Exception as error:
            add_note(error, "Raised while pickling a batch, to send it to the training process.")
            raise
    except Cancelled:
        return None, []
    except Exception as error:
        return WorkerError.of(error, endpoints.worker), []
    finally:
        endpoints.status.set_job(IDLE)
