"""The Transformers Trainer builds torch's loader from a dataset. This has it train on ours."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._cloning import upgrade
from .._loader import DataLoader

if TYPE_CHECKING:
    Trainer = Any
else:
    Trainer = object

_STATE_FILE = "liveloader_state.pt"


class TransformersMixin(Trainer):  # type: ignore[misc]
    """Put it before `transformers.Trainer` among the bases of your trainer's class.

    Args:
        loader_options: For the training loader, as `upgrade` takes them.

    Attributes:
        train_loader: The loader that was made last. Its edits carry over to the next.
    """

    def __init__(
        self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if not hasattr(super(), "get_resumed_dataloader"):
            raise TypeError(
                "TransformersMixin goes before a Trainer that has get_resumed_dataloader, as in "
                "class MyTrainer(TransformersMixin, Trainer). Check the order of the bases, and "
                "upgrade transformers."
            )
        self.loader_options = dict(loader_options or {})
        self.train_loader: DataLoader[Any] | None = None
        self._loader_source: Any = None
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        options = dict(self.loader_options)
        if self.train_loader is not None and self._loader_source is self.train_dataset:
            options.setdefault("edits", self.train_loader.edits)
        self.train_loader = upgrade(super().get_train_dataloader(), **options)
        self._loader_source = self.train_dataset
        return self.train_loader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._running_loader, self._planned_batches = dataloader, _length(dataloader)
        self._resumed: tuple[Any, int] = None, 0
        """A loaded epoch, and the steps that it lacks for having begun with other batches."""
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer counts the steps of an epoch once, before it trains."""
        planned, now = self._planned_batches, _length(self._running_loader)
        timeline, (resumed, lacking) = self._running_loader._runtime.timeline, self._resumed
        if resumed is not None and resumed is timeline.current:
            now = resumed.plan.batches(resumed.cursor) + lacking
        if planned is not None and now is not None and now > planned:
            raise RuntimeError(
                f"The loader now has {now} batches, but the Trainer stops each epoch at the "
                f"{planned} that it began with, so samples would be lost. Keep the batch size at "
                "least as it was, and revert no exclusion that was made before train()."
            )
        if planned != now:
            warnings.warn(
                f"The loader now has fewer batches than the {planned} that the Trainer began with. "
                "Epochs end sooner, so the learning rate will not reach the end of its schedule.",
                stacklevel=1,
            )
        return super().get_batch_samples(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every process calls this for every checkpoint that can be resumed."""
        super()._save_rng_state(output_dir)
        loader = self._running_loader
        # A stream's own state may leave out its shuffle buffer, so the Trainer's replay is safer.
        if not _is_stream(loader) and (self.args.should_save or not _is_shared(loader)):
            torch.save(loader.state_dict(), self._state_path(output_dir))

    def _state_path(self, folder: str) -> Path:
        rank = self.args.process_index
        is_own = rank and not _is_shared(self._running_loader)
        return Path(folder, f"{rank}_{_STATE_FILE}" if is_own else _STATE_FILE)

    def _init_training_state(
        self, max_steps: int, steps: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Gives the epoch to go on with, and the batches of it that are done."""
        counted: tuple[int, int] = super()._init_training_state(
            max_steps, steps, epochs, checkpoint, trial
        )
        if checkpoint is None or not self._state_path(checkpoint).exists():
            return counted
        state = torch.load(self._state_path(checkpoint), weights_only=True)
        self._running_loader.load_state_dict(state)
        timeline = self._running_loader._runtime.timeline
        if self.args.ignore_data_skip:
            timeline.restored = None
        if timeline.restored is None or self._planned_batches is None:
            return timeline.next_epoch, 0
        self._resumed = timeline.restored, self._planned_batches - len(self._running_loader)
        done = max(0, timeline.restored.cursor.batches + self._resumed[1])
        return timeline.next_epoch, done - done % self.args.gradient_accumulation_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if dataloader._runtime.timeline.is_restored:
            return dataloader
        if not _is_stream(dataloader):
            warnings.warn(
                f"The checkpoint has no {_STATE_FILE}, so torch's loader finishes this epoch.",
                stacklevel=1,
            )
        return super().get_resumed_dataloader(super().get_train_dataloader(), num_batches)


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _is_shared(loader: Any) -> bool:
    """Whether any rank's state serves all."""
    return bool(loader._options.distributed)
