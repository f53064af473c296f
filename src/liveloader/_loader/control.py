"""What trainers and `clone` may do to a loader beyond its public methods."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from .._deferred.events import MISSED, WORTH_COMPILING, details
from .._workers.processes import ProcessPool
from .checkpoint import save
from .epoch_counter import EpochCounter
from .iterator import Epoch
from .loader import DataLoader
from .options import Options
from .session import Session
from .worker_setup import choose_workers

T_co = TypeVar("T_co", covariant=True)


class TrainerLoader(DataLoader[T_co]):
    """A base for a trainer's loader, whose padding follows all ranks' real rows."""

    _pads_at_end = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._owns_options = True


class LoaderControl:
    """The access to a loader that the packages above `_loader` have."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    @property
    def options(self) -> Options:
        return self._loader._options

    @property
    def has_begun(self) -> bool:
        return "_session" in vars(self._loader)

    @property
    def session(self) -> Session:
        return self._loader._session

    @property
    def epochs(self) -> EpochCounter:
        return self._loader._session.epochs

    @property
    def running(self) -> Epoch | None:
        """The newest epoch that has begun and not ended."""
        iterators = self._loader._session.running()
        return iterators[-1].epoch if iterators else None

    def begin(self, **options: Any) -> None:
        """Do the rest of our constructor, for a loader that only torch's has made."""
        self._loader._set_options(**options)
        self._loader._start_afresh(next_epoch=0)

    def update_samplers(self) -> None:
        """Pass on a `set_epoch` of a sampler that a resize has replaced, before a copy is made."""
        session = self._loader._session
        session.own_samplers.follow_epochs(session.config)

    def take_over(self, source: DataLoader[Any], *, weights: bool, **options: Any) -> None:
        """Begin at the next epoch of `source`, with these options and perhaps its weights."""
        self._loader._set_options(**options)
        own = copy.copy(source._session.weights) if weights else None
        self._loader._start_afresh(source._session.epochs.next_epoch, own)

    def inherit(self, source: DataLoader[Any]) -> None:
        """Take the place of `source`, with its epoch, weights, waiting edits and loaded state."""
        self._loader._start_afresh(*source._session.inheritance())
        if source._session.epochs.is_restored:
            self._loader.load_state_dict(source.state_dict(edits=False))
        LoaderControl(source).supersede()

    def supersede(self) -> None:
        """Have changes to the loader warn that training runs on a copy."""
        self._loader._session.is_superseded = True

    def shard_as(self, rank: tuple[int, int] | None) -> None:
        """Have `distributed=True` take this rank and world size, or with None those of the job."""
        self._loader._data_parallel_rank = rank

    def state_before(self, batches: int) -> dict[str, Any] | None:
        """Return the state without the last one or two batches, if an epoch is running."""
        if (epoch := self.running) is None:
            return None
        cursors = epoch.progress.cursor, *epoch.progress.earlier[:batches]
        return save(self._loader._current(), (epoch.progress, cursors[-1]), True)

    def latest_state(self, *, edits: bool) -> dict[str, Any]:
        """Return the state of the newest epoch, whatever older iterators are unfinished."""
        progress = self.epochs.current
        place = None if progress is None else (progress, progress.cursor)
        return save(self._loader._current(), place, edits)

    def stop_before_last_batch(self) -> None:
        """End the running epoch as if its last batch had not been delivered."""
        if (epoch := self.running) is not None:
            epoch.stop()
            epoch.progress.cursor = (*epoch.progress.earlier, epoch.progress.cursor)[0]

    def finish_complete_epochs(self) -> None:
        """End the epochs that have nothing left, for a trainer that never asks for more."""
        for iterator in self._loader._session.running():
            if iterator.epoch.progress.is_over(iterator.epoch.progress.cursor):
                next(iterator, None)

    def length_token(self) -> object:
        """Return a value that is equal to an earlier one if the epoch's length is too."""
        session, options = self._loader._session, self.options
        if options.edits.excludes_any() or options.on_error == "skip":
            return object()  # such a length may fall at any step
        revisions = options.edits.revision, session.weights.revision
        return session.epochs.latest, self._loader.batch_size, self._loader.budget, revisions

    def uses_processes(self) -> bool:
        """Return whether the next epoch's workers would be processes."""
        session = self._loader._current()
        compiled = session.workers.fetch_spec(session.config).prepare(session.workers.buffers)
        return choose_workers(session.config, compiled.execution)[0] is ProcessPool

    def load_kernels(self) -> bool:
        """Load the kernels that would otherwise wait until a run proves long.

        Those of deferred images are known only from the batches that have run. Return whether
        any such was called before it was compiled.
        """
        session = self._loader._current()
        compiled = session.workers.fetch_spec(session.config).prepare(session.workers.buffers)
        counts = session.stats.image_counts
        for deferral in compiled.deferrals:
            deferral.load_kernels(dict.fromkeys(counts, WORTH_COMPILING))
        compiled.warm_up(True)
        return bool(details(counts, MISSED))
