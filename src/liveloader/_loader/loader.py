from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from .._types import OnError
from .options import check_option

if TYPE_CHECKING:
    from .crew import Crew
    from .iterator import LoaderIterator
    from .report import Report
    from .runtime import Runtime

T_co = TypeVar("T_co", covariant=True)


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

    _runtime: Runtime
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
        from .runtime import Runtime  # most of the library, which a mere import need not pay for

        vars(self).update(_runtime=Runtime(self), _iterator=None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "batch_size" and "_runtime" in vars(self):
            self._runtime.resize(self, value)
        else:
            check_option(self, name, value)
            super().__setattr__(name, value)

    def __iter__(self) -> LoaderIterator:
        return self._get_iterator()

    def _get_iterator(self) -> LoaderIterator:
        return self._runtime.iterate(self)

    def __len__(self) -> int:
        """The batches delivered this epoch and those to come. Between epochs, the next one's."""
        batches = self._runtime.batches()
        return super().__len__() if batches is None else batches

    def report(self) -> Report:
        """How each step runs and why, what was delivered, and which samples were bad."""
        return self._runtime.report(self)

    def close(self) -> None:
        """End every running epoch, stop all workers and free the buffers.

        Batches already delivered stay valid, and the loader can be iterated again.
        """
        self._runtime.close(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options of this loader, and none of its workers or running epochs."""
        return {**vars(self), "_runtime": None, "_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()
