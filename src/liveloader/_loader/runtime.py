"""The part of a loader that runs: its iterators, workers and memory."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler

from .._maker import BufferPool
from .._plan import resize_obstacle
from .._types import Settings
from .crew import Crew, choose_workers, recipe_of
from .epochs import begin_epoch
from .iterator import LoaderIterator
from .report import Journal, Report

if TYPE_CHECKING:
    from .loader import DataLoader


class Runtime:
    """Holds no reference to its loader, so that dropping the loader stops the workers at once."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        stock = type(loader.batch_sampler) is BatchSampler
        self.settings = Settings(loader.batch_sampler if stock else None)  # type: ignore[arg-type]
        self.journal = Journal()
        self.buffers = BufferPool()
        self._iterators: list[weakref.ref[LoaderIterator]] = []

    def resize(self, loader: DataLoader[Any], size: Any) -> None:
        BatchSampler([], size, False)  # rejects what torch rejects, in torch's words
        current = self.settings.batch_sampler
        if current is not None and size == current.batch_size == loader.batch_size:
            return
        if obstacle := resize_obstacle(loader.batch_sampler):
            raise ValueError(f"batch_size cannot be set to {size}: {obstacle}")
        assert current is not None
        # A new one, since wrappers and other loaders may share the old.
        resized = BatchSampler(current.sampler, size, current.drop_last)
        vars(loader).update(
            batch_size=size,
            batch_sampler=resized,
            sampler=resized.sampler,
            drop_last=resized.drop_last,
        )
        self.settings.batch_sampler = resized

    def iterate(self, loader: DataLoader[Any]) -> LoaderIterator:
        kept: Crew | None = loader._iterator
        live = self.live_iterators()
        if kept is not None and not kept.workers.usable:
            kept.workers.close()
            kept = None
        # As in torch, persistent workers serve one iterator, which each iter() rewinds.
        rewound = next((i for i in live if kept and i.epoch.crew.workers is kept.workers), None)
        if kept is not None:
            kept.workers.discard_all()

        journal = self.journal
        epoch = begin_epoch(loader, journal.epochs, kept)
        journal.epochs += 1
        journal.route, journal.workers = epoch.crew.route, epoch.crew.description
        vars(loader)["_iterator"] = epoch.crew if epoch.crew.persistent else None
        if rewound is not None:
            rewound.begin(epoch)
            return rewound
        iterator = LoaderIterator(epoch, journal)
        self._iterators = [weakref.ref(each) for each in (*live, iterator)]
        return iterator

    def live_iterators(self) -> list[LoaderIterator]:
        """Those that someone still holds, oldest first."""
        return [iterator for ref in self._iterators if (iterator := ref()) is not None]

    def batches(self) -> int | None:
        """The length of the newest epoch that is under way, if there is one and it knows."""
        running = [iterator for iterator in self.live_iterators() if not iterator.finished]
        return running[-1].epoch.engine.batches() if running else None

    def report(self, loader: DataLoader[Any]) -> Report:
        route, workers = self.journal.route, self.journal.workers
        if route is None:
            route = recipe_of(loader).prepare(self.buffers).route
            workers = choose_workers(loader, route)[1]
        return self.journal.report(route, workers)

    def close(self, loader: DataLoader[Any]) -> None:
        for iterator in self.live_iterators():
            iterator._shutdown_workers()
        if loader._iterator is not None:
            loader._iterator.workers.close()
            vars(loader)["_iterator"] = None
        self.buffers.clear()
