from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, Dataset, Sampler

from .._maker import BufferPool
from .._plan import resize_obstacle
from .._types import OnError, Settings
from .crew import Crew, choose_workers, recipe_of
from .epochs import begin_epoch
from .iterator import LoaderIterator
from .options import OPTIONS, check_option
from .report import Journal, Report

T_co = TypeVar("T_co", covariant=True)

_RUNTIME = ("_settings", "_journal", "_buffers", "_iterators", "_iterator")


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, faster, and open to change while it runs.

    Every argument of torch's class means what it means there. `loader.batch_size` may be assigned
    at any moment, and shows in the very next batch.

    Args:
        fuse: False runs the dataset and its transforms exactly as written.
        with_info: True yields `(batch, info)`, where `info` is a `BatchInfo`.
        pad_last: True gives every batch the same size, by repeating its last row. `info.mask`
            marks the real ones.
        on_error: What becomes of a sample that raises: "raise", "skip", which shortens its batch,
            or "substitute", which puts another sample of the epoch in its place.
        max_errors: How many samples an epoch may skip or substitute before it raises.
    """

    _iterator: Crew | None  # type: ignore[assignment]

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        fuse: bool = True,
        with_info: bool = False,
        pad_last: bool = False,
        on_error: OnError = "raise",
        max_errors: int = 100,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Options stay in __dict__ under their own names: trainers rebuild a loader from there.
        self.fuse = fuse
        self.with_info = with_info
        self.pad_last = pad_last
        self.on_error = on_error
        self.max_errors = max_errors
        self._start_afresh()

    def _start_afresh(self) -> None:
        stock = self.batch_sampler if type(self.batch_sampler) is BatchSampler else None
        vars(self).update(
            _settings=Settings(stock),
            _journal=Journal(),
            _buffers=BufferPool(),
            _iterators=[],
            _iterator=None,
        )

    _settings: Settings
    _journal: Journal
    _buffers: BufferPool
    _iterators: list[weakref.ref[LoaderIterator]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "batch_size" and "_settings" in vars(self):
            self._resize(value)
            return
        if name in OPTIONS:
            check_option(self, name, value)
        super().__setattr__(name, value)

    def _resize(self, size: Any) -> None:
        BatchSampler([], size, False)  # rejects what torch rejects, in torch's words
        current = self._settings.batch_sampler
        if current is not None and size == current.batch_size == self.batch_size:
            return
        if obstacle := resize_obstacle(self.batch_sampler):
            raise ValueError(f"batch_size cannot be set to {size}: {obstacle}")
        assert current is not None
        # A new one, since wrappers and other loaders may share the old.
        resized = BatchSampler(current.sampler, size, current.drop_last)
        vars(self).update(
            batch_size=size,
            batch_sampler=resized,
            sampler=resized.sampler,
            drop_last=resized.drop_last,
        )
        self._settings.batch_sampler = resized

    def __iter__(self) -> LoaderIterator:
        return self._get_iterator()

    def _get_iterator(self) -> LoaderIterator:
        kept, live = self._iterator, self._live_iterators()
        if kept is not None and not kept.workers.usable:
            kept.workers.close()
            kept = None
        # As in torch, persistent workers serve one iterator, which each iter() rewinds.
        rewound = next((i for i in live if kept and i.epoch.crew.workers is kept.workers), None)
        if kept is not None:
            kept.workers.discard_all()

        journal = self._journal
        epoch = begin_epoch(self, journal.epochs, kept)
        journal.epochs += 1
        journal.route, journal.workers = epoch.crew.route, epoch.crew.description
        vars(self)["_iterator"] = epoch.crew if epoch.crew.persistent else None
        if rewound is not None:
            rewound.begin(epoch)
            return rewound
        iterator = LoaderIterator(epoch, journal)
        self._iterators[:] = map(weakref.ref, [*live, iterator])
        return iterator

    def _live_iterators(self) -> list[LoaderIterator]:
        """Those that someone still holds, oldest first."""
        return [iterator for ref in self._iterators if (iterator := ref()) is not None]

    def __len__(self) -> int:
        """The batches delivered this epoch and those to come. Between epochs, the next one's."""
        running = [iterator for iterator in self._live_iterators() if not iterator.finished]
        batches = running[-1].epoch.engine.batches() if running else None
        return super().__len__() if batches is None else batches

    def report(self) -> Report:
        """How each step runs and why, what was delivered, and which samples were bad."""
        route, workers = self._journal.route, self._journal.workers
        if route is None:
            route = recipe_of(self).prepare(self._buffers).route
            workers = choose_workers(self, route)[1]
        return self._journal.report(route, workers)

    def close(self) -> None:
        """End every running epoch, stop all workers and free the buffers.

        Batches already delivered stay valid, and the loader can be iterated again.
        """
        for iterator in self._live_iterators():
            iterator._shutdown_workers()
        if self._iterator is not None:
            self._iterator.workers.close()
            vars(self)["_iterator"] = None
        self._buffers.clear()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options of this loader, and none of its workers or running epochs."""
        return {name: value for name, value in vars(self).items() if name not in _RUNTIME}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()
