"""Keeps Lightning's Trainer in step with our loaders. An entry point adds it to every Trainer.

Lightning counts a loader's batches once, and loads its state in some cases only. It has no public
way to change either, so this reaches into its loops. Other loaders are left alone.
"""

from __future__ import annotations

import functools
import importlib
import math
import warnings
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
        self._states = self._counted_for = None
        vars(trainer._data_connector).pop("_prepare_dataloader", None)

    # Checkpoints

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if (unused := _unused_batches(trainer.fit_loop)) and (states := _states_in(checkpoint)):
            for loader, place in _ours_among_stateful(trainer.fit_loop):
                for iterator in loader._runtime.running()[-1:]:
                    states[place] = loader._state_at(iterator.place_before(unused))

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """A checkpoint may yet be saved, when the batch that was read ahead is gone."""
        for loader in _ours(trainer.fit_loop) if _unused_batches(trainer.fit_loop) else ():
            for iterator in loader._runtime.running()[-1:]:
                iterator._shutdown_workers()
                progress, cursor = iterator.place_before(1)
                progress.cursor = cursor

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._states = _states_in(checkpoint)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        loop, states, self._states = trainer.fit_loop, self._states, None
        if loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch:
            self.on_train_batch_start(trainer)  # Lightning has loaded them, but counted first
            return
        ours = _ours_among_stateful(loop)
        if not (ours and states) or len(states) != len(_stateful(loop)):
            return
        for loader, place in ours:
            try:
                loader.load_state_dict(states[place])
            except ValueError:
                if states[place].get("edits"):  # without any, it is fine to go on with other data
                    raise
            loader._runtime.timeline.give_up_restored()  # a limit may have cut its epoch short
        # At an epoch's end, Lightning takes a stray step unless it finds the iterator closed.
        if not loop.restarted_on_epoch_end:
            self._begin_again(trainer)

    # Epochs and their lengths

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Lightning calls `iter` to no purpose, and may ask for a new loader at each epoch."""
        loop, is_behind = trainer.fit_loop, False
        will_iter = trainer.current_epoch > 0 and not (loop.is_resuming or loop.restarting)
        for loader in _ours(loop):
            timeline = loader._runtime.timeline
            if (unused := timeline.unused_epoch()) is not None:
                is_behind |= unused < trainer.current_epoch
                if will_iter or unused < trainer.current_epoch:
                    timeline.next_epoch = max(unused, trainer.current_epoch)
        if is_behind and not will_iter:
            self._begin_again(trainer)

    def _begin_again(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        tell_epoch = importlib.import_module(f"{self._package}.loops.fit_loop")._set_sampler_epoch
        for loader in _ours(loop):
            tell_epoch(loader, trainer.current_epoch)
        iter(loop._data_fetcher)

    def _has_changed(self, loop: Any) -> bool:
        before, now = self._counted_for, [_circumstances(loader) for loader in _ours(loop)]
        self._counted_for = now
        return bool(now) and now != before

    def on_train_batch_start(self, trainer: Any, *unused: Any) -> None:
        loop = trainer.fit_loop
        if not self._has_changed(loop):
            return
        limits = _limits(trainer, loop, trainer.limit_train_batches)
        if limits == loop._combined_loader.limits or (steps := _set_limits(loop, limits)) is None:
            return
        loop.max_batches, interval = steps, trainer.val_check_interval
        loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done
        if isinstance(interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(steps * interval))
        elif trainer.check_val_every_n_epoch and (trainer.val_check_batch or 0) > steps:
            warnings.warn(
                f"The epoch now has {steps} steps, fewer than val_check_interval={interval}, so "
                "it has no validation. Give the interval as a share of the epoch, such as 0.5.",
                stacklevel=1,
            )

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        steps = loop.batch_progress.current.ready
        ran_dry = fit_loop._data_fetcher.done and not loop.batch_progress.is_last_batch
        if _ours(fit_loop) and ran_dry and 0 < steps < fit_loop.max_batches < math.inf:
            # The rest was excluded or bad, so no step was known to be the last.
            loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            goes_by_epoch = isinstance(trainer.val_check_interval, float)
            if goes_by_epoch and loop._should_check_val_epoch() and steps % trainer.val_check_batch:
                trainer.validating = True
                loop.val_loop.run()
                trainer.training = True
        for loader in _ours(fit_loop):
            for iterator in loader._runtime.running():
                if iterator.epoch.progress.is_over(iterator.epoch.progress.cursor):
                    next(iterator, None)  # Lightning never asks for the StopIteration

    def on_validation_batch_start(self, trainer: Any, *unused: Any) -> None:
        loop = trainer._active_loop
        if self._has_changed(loop):
            limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
            loop._max_batches = _limits(trainer, loop, limit)
            _set_limits(loop, loop.max_batches)

    on_test_batch_start = on_validation_batch_start


def _unused_batches(loop: Any) -> int:
    """Those fetched and not trained on: one is read ahead if there is no length."""
    steps = loop.epoch_loop.batch_progress.current
    return int(len(getattr(loop._data_fetcher, "batches", ())) + steps.ready - steps.processed)


def _prepare(stock: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
    """Lightning makes a loader anew to shard it or to predict, from its constructor's arguments."""
    if not isinstance(loader, DataLoader):
        return stock(loader, shuffle, mode)
    options = loader._options
    if options.distributed:
        loader.sync()  # the edits from before training, when there was no process group
        return loader
    keeps_rows = options.on_error == "raise" and not options.edits.excludes_any()
    if mode == "predict" and (options.pad_last or not keeps_rows):
        return loader  # its batch sampler would record other indices than the batches hold
    rebuilt = stock(loader, shuffle, mode)
    if rebuilt is not loader:
        rebuilt._set_options(**options._asdict())
        rebuilt._start_afresh(loader._runtime.timeline.next_epoch)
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
        return object()  # such a length may fall at any step
    return (
        runtime.timeline.latest,
        loader.batch_size,
        options.edits.revision,
        runtime.weights.revision,
    )


def _limits(trainer: Any, loop: Any, limit: float) -> list[float]:
    """An integer `limit` is a number of batches, and a float is a share of them."""
    lengths = [_length(trainer, each) for each in _loaders(loop)]
    if isinstance(limit, int):
        return [min(length, limit) for length in lengths]
    return [n if n in (0, math.inf) else max(1, int(n * limit)) for n in lengths]


def _length(trainer: Any, loader: Any) -> float:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        return math.inf
    if not isinstance(loader, DataLoader):
        return length
    options = loader._options
    excludes = options.edits.excludes_any()
    if excludes and trainer.training and trainer.world_size > 1 and not options.distributed:
        raise RuntimeError(
            "Exclusions would give the ranks unequal numbers of steps, and training would hang. "
            "Make the loader with distributed=True."
        )
    for iterator in loader._runtime.running()[-1:]:
        progress, dataset = iterator.epoch.progress, loader.dataset
        if progress.plan is None:  # a stream's `len` takes no account of what was delivered
            left = len(dataset) - progress.cursor.position  # type: ignore[arg-type]
            return progress.cursor.batches + progress.settings.batches_of(left)
        if excludes and not iterator.epoch.engine.has_more():  # `len` may be an upper bound
            return progress.cursor.batches
    return length


def _set_limits(loop: Any, limits: list[float]) -> int | None:
    """Gives the number of steps, if it is known."""
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    combined.limits = combined._iterator.limits = limits
    if fetcher.length is None:
        return None
    joint = min if combined._mode == "min_size" else max
    fetcher.length = steps = int(sum(limits) if combined._mode == "sequential" else joint(limits))
    fetcher.done = fetcher.fetched >= steps
    return steps
