"""Keeps Lightning's Trainer in step with our loaders. An entry point adds it to every Trainer.

Lightning counts a loader's batches once, and loads its state in some cases only. It has no public
way to change either, so this reaches into its loops. Other loaders are left alone.
"""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

from .._loader import DataLoader


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    """The two distributions of Lightning each accept only their own `Callback`."""
    base = importlib.import_module(package).Callback
    return type("LiveLoaderCallback", (_Hooks, base), {"_package": package})()


class _Hooks:
    _package: str
    _states: list[Any] | None = None
    _counted_for: list[object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        connector = trainer._data_connector
        stock = functools.partial(type(connector)._prepare_dataloader, connector)
        connector._prepare_dataloader = functools.partial(_prepare, stock)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._counted_for = None
        vars(trainer._data_connector).pop("_prepare_dataloader", None)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Put back a batch that was fetched and not yet trained on."""
        loop = trainer.fit_loop
        steps = loop.epoch_loop.batch_progress.current
        if steps.ready == steps.processed and not getattr(loop._data_fetcher, "batches", None):
            return
        for loader, place in _ours_among_stateful(loop):
            if (states := _states_in(checkpoint)) and loader._runtime.running():
                states[place] = loader._state_before_last_batch()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._states = _states_in(checkpoint)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        loop, states, self._states = trainer.fit_loop, self._states, None
        ours = _ours_among_stateful(loop)
        is_mid_epoch = loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch
        if not (ours and states) or is_mid_epoch or len(states) != len(_stateful(loop)):
            return
        for loader, place in ours:
            loader.load_state_dict(states[place])
            loader._runtime.give_up_restored()  # limit_train_batches may have cut its epoch short
        # At an epoch's end, Lightning takes a stray step unless it finds the iterator closed.
        if not loop.restarted_on_epoch_end:
            self._begin_again(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Lightning calls `iter` to no purpose, and may ask for a new loader at each epoch."""
        loop, is_behind = trainer.fit_loop, False
        will_iter = trainer.current_epoch > 0 and not (loop.is_resuming or loop.restarting)
        for loader in _ours(loop):
            runtime = loader._runtime
            if (unused := runtime.unused_epoch()) is not None:
                is_behind |= unused < trainer.current_epoch
                if will_iter or unused < trainer.current_epoch:
                    runtime.next_epoch = max(unused, trainer.current_epoch)
        if is_behind and not will_iter:
            self._begin_again(trainer)

    def _begin_again(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        tell_epoch = importlib.import_module(f"{self._package}.loops.fit_loop")._set_sampler_epoch
        for loader in _ours(loop):
            tell_epoch(loader, trainer.current_epoch)
        iter(loop._data_fetcher)

    def on_train_batch_start(self, trainer: Any, *unused: Any) -> None:
        loop = trainer.fit_loop
        circumstances = [_circumstances(loader) for loader in _ours(loop)]
        if not circumstances or circumstances == self._counted_for or loop.max_batches == math.inf:
            return
        self._counted_for = circumstances
        limits = _limits(trainer, loop, trainer.limit_train_batches)
        if limits == loop._combined_loader.limits:
            return
        loop.max_batches = _set_limits(loop, limits)
        loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))

    def on_train_batch_end(self, trainer: Any, *unused: Any) -> None:
        """The step itself may have made this batch the last, as by excluding the rest."""
        loop = trainer.fit_loop.epoch_loop
        was_last = loop.batch_progress.is_last_batch
        self.on_train_batch_start(trainer)
        if loop.batch_progress.is_last_batch and not was_last:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Lightning never asks for the `StopIteration` that ends an epoch."""
        for loader in _ours(trainer.fit_loop):
            for iterator in loader._runtime.running():
                if iterator.epoch.progress.is_over(iterator.epoch.progress.cursor):
                    next(iterator, None)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        loop = trainer._active_loop
        if _ours(loop) and math.inf not in loop._max_batches:
            loop._max_batches = _limits(trainer, loop, trainer.limit_val_batches)
            _set_limits(loop, loop.max_batches)


def _prepare(stock: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
    """Lightning makes a loader anew to shard it or to predict, from its constructor's arguments."""
    if not isinstance(loader, DataLoader):
        return stock(loader, shuffle, mode)
    if loader._options.distributed or (mode == "predict" and loader._options.pad_last):
        return loader
    rebuilt = stock(loader, shuffle, mode)
    if rebuilt is not loader:
        rebuilt._set_options(**loader._options._asdict())
        rebuilt._start_afresh(loader._runtime.next_epoch)
        loader._runtime.is_superseded |= mode != "predict"
    return rebuilt


def _loaders(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _ours(loop: Any) -> list[DataLoader[Any]]:
    return [loader for loader in _loaders(loop) if isinstance(loader, DataLoader)]


def _stateful(loop: Any) -> list[Any]:
    methods = "state_dict", "load_state_dict"
    return [each for each in _loaders(loop) if all(hasattr(each, name) for name in methods)]


def _ours_among_stateful(loop: Any) -> list[tuple[DataLoader[Any], int]]:
    """With their places in a checkpoint."""
    return [(each, n) for n, each in enumerate(_stateful(loop)) if isinstance(each, DataLoader)]


def _states_in(checkpoint: dict[str, Any]) -> Any:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    return fit_loop.get("state_dict", {}).get("combined_loader")


def _circumstances(loader: DataLoader[Any]) -> object:
    """Equal to an earlier result if the epoch's length is too."""
    runtime, options = loader._runtime, loader._options
    if options.edits.excludes_any() or options.on_error == "skip":
        return object()
    return runtime.latest, loader.batch_size, options.edits.revision, runtime.weights.revision


def _limits(trainer: Any, loop: Any, limit: float) -> list[int]:
    lengths = [_length(trainer, each) for each in _loaders(loop)]
    return [min(n, limit) if isinstance(limit, int) else max(1, int(n * limit)) for n in lengths]


def _length(trainer: Any, loader: Any) -> int:
    if not isinstance(loader, DataLoader):
        return len(loader)
    options = loader._options
    excludes = options.edits.excludes_any()
    if excludes and trainer.training and trainer.world_size > 1 and not options.distributed:
        raise RuntimeError(
            "Exclusions would give the ranks unequal numbers of steps, and training would hang. "
            "Make the loader with distributed=True."
        )
    if not (excludes or options.on_error == "skip"):
        return len(loader)
    # Here `len` may be only an upper bound.
    running = loader._runtime.running() if trainer.training else []
    if running and not running[-1].epoch.engine.has_more():
        return running[-1].epoch.progress.cursor.batches
    return len(loader)


def _set_limits(loop: Any, limits: list[int]) -> int:
    """Gives the number of steps."""
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    combined.limits = combined._iterator.limits = limits
    fetcher.length = steps = len(combined)
    fetcher.done = fetcher.fetched >= steps
    return steps
