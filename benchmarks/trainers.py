"""Behind each trainer, whose steps do nothing. It needs requirements-frameworks.txt."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch

from liveloader import DataLoader, TransformersMixin, upgrade

from .data import cifar10, recipe
from .harness import WORKERS, Options, Run, TorchLoader, behind_wrapper, epoch_of

Wrap = Callable[[Any], Run]
"""Takes our loader or a list of batches, and gives what runs an epoch of it."""


def trainers(options: Options) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dataset = cifar10(options.data, recipe())
    wrappers: dict[str, Wrap] = {
        "Lightning's Trainer": _lightning,
        "Lightning Fabric": _fabric,
        "Accelerate": _accelerate,
        "The Transformers Trainer": _transformers,
        "Ray Train": _ray,
    }
    batches = list(DataLoader(dataset, 128, True))
    for name, wrap in wrappers.items():
        alone, wrapped = (DataLoader(dataset, 128, True, num_workers=WORKERS) for _ in range(2))
        runs = {"alone": epoch_of(alone), "ready": wrap(batches), "wrapped": wrap(wrapped)}
        behind_wrapper(f"{name}, the CIFAR-10 recipe", len(dataset), options.rounds, **runs)


def _only(samples: list[Any]) -> Any:
    return samples[0]


def _as_loader(source: Any) -> Any:
    return TorchLoader(source, collate_fn=_only) if isinstance(source, list) else source


def _lightning(source: Any) -> Run:
    import lightning

    class Idle(lightning.LightningModule):
        def training_step(self, batch: Any) -> None:
            pass

        def configure_optimizers(self) -> None:
            pass

    shown = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    options = {"accelerator": "cpu", "max_epochs": 1, **dict.fromkeys(shown, False)}
    return lambda: lightning.Trainer(**options).fit(Idle(), _as_loader(source))


def _fabric(source: Any) -> Run:
    import lightning

    return epoch_of(lightning.Fabric(accelerator="cpu").setup_dataloaders(_as_loader(source)))


def _accelerate(source: Any) -> Run:
    from accelerate import Accelerator

    prepared = Accelerator(cpu=True).prepare(_as_loader(source))
    return epoch_of(prepared if isinstance(source, list) else upgrade(prepared))


def _transformers(source: Any) -> Run:
    import transformers

    class Idle(transformers.Trainer):
        def training_step(self, *unused: Any) -> torch.Tensor:
            return torch.zeros(())

    class Live(TransformersMixin, Idle):
        pass

    is_ready, folder = isinstance(source, list), tempfile.TemporaryDirectory()

    def run() -> None:
        arguments = transformers.TrainingArguments(
            folder.name,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=1 if is_ready else source.batch_size,
            dataloader_num_workers=0 if is_ready else WORKERS,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = (Idle if is_ready else Live)(
            torch.nn.Linear(1, 1),
            arguments,
            _only if is_ready else torch.utils.data.default_collate,
            source if is_ready else source.dataset,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    return run


def _ray(source: Any) -> Run:
    """What `prepare_data_loader` returns, made directly since that needs a cluster."""
    from ray.train.torch.train_loop_utils import _WrappedDataLoader

    return epoch_of(_WrappedDataLoader(_as_loader(source), torch.device("cpu"), False))
