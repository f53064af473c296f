"""The life of a worker process."""

from __future__ import annotations

import gc
import os
import pickle
import random
import socket
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from .._messages import add_note
from .._types import Maker, Watch
from . import signals
from .board import IDLE, Board, CalledOff
from .channel import PASSES_FILES, Channel
from .failures import Failure
from .parcels import Packer, Parcel, load_task
from .segments import Segment, SegmentPool


class Recipe(Protocol):
    @property
    def dataset(self) -> Any: ...

    @property
    def collate_fn(self) -> Any: ...

    def __call__(self, watch: Watch) -> Maker: ...


class Launch(NamedTuple):
    """What every worker of a loader starts from."""

    recipe: Recipe
    num_workers: int
    base_seed: int
    worker_init_fn: Callable[[int], None] | None


class Wiring(NamedTuple):
    """What connects one worker with its parent."""

    worker: int
    connection: socket.socket
    lifeline: socket.socket
    stacks: Any
    """The end of a pipe for stack dumps, whose many small writes would fill a socket."""
    board: Board
    parent: int
    parent_catches_sigterm: bool


def main(wiring: Wiring, launch: Launch | Literal[False]) -> None:
    """Serve jobs until the parent hangs up. Without `launch`, the first message is that."""
    for connection in (wiring.connection, wiring.lifeline):
        connection.setblocking(True)  # whatever socket.setdefaulttimeout() was told
    signals.settle_in(
        wiring.lifeline, wiring.stacks.fileno(), wiring.parent, wiring.parent_catches_sigterm
    )
    gc.freeze()  # collecting would copy the parent's pages, and finalise objects that are its own
    channel = Channel(wiring.connection)
    pool = SegmentPool()
    packer = Packer(pool if PASSES_FILES else None)
    in_transit: deque[tuple[int, int]] = deque()  # descriptors, each after its job's number
    try:
        messages = _messages(channel)
        maker = _start(wiring, launch or next(messages), packer)
        for job, heard, returned, task in messages:
            # macOS may drop a descriptor that its sender closes before it has arrived.
            while in_transit and in_transit[0][0] <= heard:
                os.close(in_transit.popleft()[1])
            pool.take_back(returned)
            outcome, segments = _work(wiring, job, task, maker, packer)
            news, created = pool.news(segments)
            files = [segment.detach_descriptor() for segment in created]
            # Plain tuples, because they pickle several times faster.
            parcel, failure = (outcome, None) if type(outcome) is Parcel else (None, outcome)
            channel.send((job, parcel and tuple(parcel), failure, tuple(news)), files)
            in_transit.extend((job, file) for file in files)
    except (EOFError, ConnectionError):
        pass
    finally:
        torch_worker._worker_info = None


def _messages(channel: Channel) -> Iterator[Any]:
    while True:
        yield from channel.receive()


def _start(wiring: Wiring, launch: Launch | bytes, packer: Packer) -> Maker | Failure:
    """Set the process up as torch does, in torch's order."""
    try:
        torch.set_num_threads(1)
        recipe, count, base_seed, worker_init_fn = _unpickled(launch)
        seed = base_seed + wiring.worker
        random.seed(seed)
        torch.manual_seed(seed)
        entropy = [wiring.worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
        np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=wiring.worker, num_workers=count, seed=seed, dataset=recipe.dataset
        )
        packer.take_over_collation()
        if worker_init_fn is not None:
            worker_init_fn(wiring.worker)
        return recipe(wiring.board.watch)
    except Exception as error:
        return Failure.of(error, wiring.worker)


def _unpickled(launch: Launch | bytes) -> Launch:
    try:
        return pickle.loads(launch) if isinstance(launch, bytes) else launch
    except Exception as error:
        add_note(
            error,
            "Raised while a new worker unpickled the dataset and the loader's functions. It must "
            "be able to import them: move those of a notebook or prompt into a module.",
        )
        raise


def _work(
    wiring: Wiring, job: int, task: bytes, maker: Maker | Failure, packer: Packer
) -> tuple[Parcel | Failure | None, list[Segment]]:
    if isinstance(maker, Failure):
        return maker, []
    if wiring.board.is_called_off(job):
        return None, []
    wiring.board.show(job)
    try:
        packer.begin()
        made = maker(load_task(task))
        try:
            return packer.pack(tuple(made))
        except Exception as error:
            add_note(error, "Raised while pickling a batch, to send it to the training process.")
            raise
    except CalledOff:
        return None, []
    except Exception as error:
        return Failure.of(error, wiring.worker), []
    finally:
        wiring.board.show(IDLE)
