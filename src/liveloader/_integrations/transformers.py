"""The mixin by which the Transformers Trainer, which builds its own loader, uses a live one."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._cloning.upgrading import upgrade
from .._compat.versions import can_use, is_older
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader

if TYPE_CHECKING:
    Trainer = Any
else:
    Trainer = object

_STATE_FILE = "liveloader_state.pt"
_OVERRIDDEN = (
    "_init_training_state",
    "_run_epoch",
    "_save_rng_state",
    "get_batch_samples",
    "set_initial_training_values",
)


def _if_live(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an override so that the Trainer's own method runs on an unknown version."""

    @functools.wraps(method)
    def guarded(self: TransformersMixin, *args: Any, **kwargs: Any) -> Any:
        if self._is_live:
            return method(self, *args, **kwargs)
        return getattr(super(TransformersMixin, self), method.__name__)(*args, **kwargs)

    return guarded


class TransformersMixin(Trainer):  # type: ignore[misc]
    """A mixin that trains on a live loader. List it before `transformers.Trainer` as a base.

    Args:
        loader_options: For the training loader, as `upgrade` takes them.

    Attributes:
        train_loader: The loader that was made last. Its edits carry over to the next.
    """

    def __init__(
        self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if not hasattr(super(), "get_train_dataloader"):
            raise TypeError(
                "TransformersMixin goes before a Trainer, as in "
                "class MyTrainer(TransformersMixin, Trainer). Check the order of the bases."
            )
        plain = "The Trainer runs on torch's loader, and ignores loader_options."
        later = () if is_older("transformers", "5.25") else ("get_resumed_dataloader",)
        self._is_live = can_use("transformers", super(), *_OVERRIDDEN, *later, otherwise=plain)
        self.loader_options = dict(loader_options or {})
        self.train_loader: DataLoader[Any] | None = None
        self._loader_source: Any = None
        self._live_epoch: Any = None
        super().__init__(*args, **kwargs)

    @_if_live
    def get_train_dataloader(self) -> DataLoader[Any]:
        options = dict(self.loader_options)
        if self.train_loader is not None and self._loader_source is self.train_dataset:
            options.setdefault("edits", self.train_loader.edits)
        loader = upgrade(super().get_train_dataloader(), **options)
        self._is_live = isinstance(loader, DataLoader)  # it is not, on an unknown Accelerate
        self.train_loader = loader if self._is_live else None
        self._loader_source = self.train_dataset
        return loader

    @_if_live
    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._running_loader, self._planned_batches = dataloader, _length(dataloader)
        self._resumed: tuple[Any, int] = None, 0
        """The restored epoch, and the steps that it lacks for having begun with other batches."""
        return super().set_initial_training_values(args, dataloader)

    @_if_live
    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Check the loader's length against the one that the Trainer counted before training."""
        planned, now = self._planned_batches, _length(self._running_loader)
        resumed, lacking = self._resumed
        current: Any = LoaderControl(self._running_loader).epochs.current
        if resumed is not None and resumed is current:
            now = resumed.length() + lacking
        if now is not None and (epoch := LoaderControl(self._running_loader).running):
            now += epoch.put_back  # the Trainer has counted those as steps
        if planned is not None and now is not None and now > planned:
            raise _too_long(now, planned)
        if planned != now:
            warnings.warn(
                f"The loader now has fewer batches than the {planned} that the Trainer began with. "
                "Epochs end sooner, so the learning rate will not reach the end of its schedule.",
                stacklevel=1,
            )
        batches = super().get_batch_samples(*args, **kwargs)
        self._live_epoch = LoaderControl(self._running_loader).running
        return batches

    @_if_live
    def _save_rng_state(self, output_dir: str) -> None:
        """Save the loader's state too. Every process calls this for each resumable checkpoint."""
        super()._save_rng_state(output_dir)
        loader = self._running_loader
        # A stream's own state may leave out its shuffle buffer, so the Trainer's replay is safer.
        if not _is_stream(loader) and (self.args.should_save or not _is_shared(loader)):
            torch.save(loader.state_dict(), self._state_path(output_dir))

    def _state_path(self, folder: str) -> Path:
        rank = self.args.process_index
        is_own = rank and not _is_shared(self._running_loader)
        return Path(folder, f"{rank}_{_STATE_FILE}" if is_own else _STATE_FILE)

    @_if_live
    def _init_training_state(
        self, max_steps: int, steps: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Restore the loader, and return the epoch to resume and its finished batches."""
        counted: tuple[int, int] = super()._init_training_state(
            max_steps, steps, epochs, checkpoint, trial
        )
        if checkpoint is None or not self._state_path(checkpoint).exists():
            return counted
        state = torch.load(self._state_path(checkpoint), weights_only=True)
        self._running_loader.load_state_dict(state)
        counter = LoaderControl(self._running_loader).epochs
        if self.args.ignore_data_skip:
            counter.restored = None
        if counter.restored is None or self._planned_batches is None:
            return counter.next_epoch, 0
        self._resumed = counter.restored, self._planned_batches - len(self._running_loader)
        done = max(0, counter.restored.batches + self._resumed[1])
        return counter.next_epoch, done - done % self.args.gradient_accumulation_steps

    @_if_live
    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """Run an epoch, and check its last step, which no `get_batch_samples` follows."""
        self._live_epoch = None
        try:
            result = self._run_resumable_epoch(*args, **kwargs)
            epoch, planned = self._live_epoch, self._planned_batches
        finally:
            self._live_epoch = None  # it holds the epoch's workers
        is_stopped = self.control.should_training_stop or self.control.should_epoch_stop
        if planned and epoch and epoch.put_back and not (epoch.finished or is_stopped):
            progress = epoch.progress
            if progress.plan is not None and (left := progress.length() - progress.batches):
                raise _too_long(planned + left, planned)
        return result

    def _run_resumable_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """Route resuming through `get_resumed_dataloader`, which Trainers before 5.25 lack."""
        if hasattr(super(), "get_resumed_dataloader"):
            return super()._run_epoch(*args, **kwargs)
        module: Any = sys.modules["transformers.trainer"]
        original = module.skip_first_batches

        def skip(loader: Any, count: int) -> Any:
            is_running = loader is self._running_loader
            return (self.get_resumed_dataloader if is_running else original)(loader, count)

        module.skip_first_batches = skip
        try:
            return super()._run_epoch(*args, **kwargs)
        finally:
            module.skip_first_batches = original

    @_if_live
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if LoaderControl(dataloader).epochs.is_restored:
            return dataloader
        if not _is_stream(dataloader):
            warnings.warn(
                f"The checkpoint has no {_STATE_FILE}, so torch's loader finishes this epoch.",
                stacklevel=1,
            )
        from accelerate import skip_first_batches

        resume = getattr(super(), "get_resumed_dataloader", skip_first_batches)
        return resume(super().get_train_dataloader(), num_batches)


def _too_long(now: int, planned: int) -> RuntimeError:
    return RuntimeError(
        f"The loader now has {now} batches, but the Trainer stops each epoch at the "
        f"{planned} that it began with, so samples would be lost. Keep the batch size or "
        "the budget at least as it was, put no batch back, set no longer sampler, and "
        "revert no exclusion that was made before train()."
    )


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _is_shared(loader: Any) -> bool:
    """Return whether any rank's state serves all ranks."""
    return bool(LoaderControl(loader).options.distributed)
