"""Keeps Lightning's Trainer in step with our loaders.

Lightning counts a loader's batches once, and loads its state in some cases only. It has no public
way to change either, so this reaches into its loops, once the Trainer has a loader of ours.
"""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._compat.versions import is_older, obstacle, warn_of
from .._loader.loader import DataLoader

_TRAINER_NAMES = (
    "_active_loop",
    "_data_connector._prepare_dataloader",
    "_data_connector.trainer",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._restarting",
    "fit_loop.epoch_progress.total.completed",
    "fit_loop.max_batches",
    "fit_loop.restarting",
    "fit_loop.epoch_loop._should_check_val_epoch",
    "fit_loop.epoch_loop.batch_progress.current.processed",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.batch_progress.increment_completed",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.update_lr_schedulers",
    "fit_loop.epoch_loop.val_loop._max_batches",
    "fit_loop.epoch_loop.val_loop.run",
)
_LATER_NAMES = {"fit_loop.restarted_on_epoch_end": "2.5", "fit_loop.is_resuming": "2.5.3"}
"""With the version that brought each."""
_RUNNING_LOOP_NAMES = (
    "_combined_loader._iterator",
    "_combined_loader._mode",
    "_data_fetcher.done",
    "_data_fetcher.fetched",
    "_data_fetcher.length",
)
_PLAIN = (
    "The Trainer treats the loader as torch's: it counts an epoch's batches once, so do not resize "
    "or exclude in training, and resuming may not restore the loader. With distributed=, pass "
    "use_distributed_sampler=False."
)


def callback(package: str) -> Any:
    """The two distributions of Lightning each accept only their own `Callback`."""
    base = importlib.import_module(package).Callback
    return type("LiveLoaderCallback", (_Hooks, base), {"_package": package})()


def attach(trainer: Any, package: str) -> _Hooks:
    """The Trainer's callback, which is added if it has none, also while the Trainer runs."""
    callbacks = getattr(trainer, "callbacks", [])  # its constructor may have failed
    hooks = next((each for each in callbacks if isinstance(each, _Hooks)), None)
    if hooks is None:
        hooks, saver = callback(package), importlib.import_module(package).callbacks.Checkpoint
        # As Lightning orders them. It may be iterating over the old list.
        trainer.callbacks = sorted([*callbacks, hooks], key=lambda each: isinstance(each, saver))
        if _is_running(trainer):
            hooks.setup_late(trainer)
    return hooks


def _is_running(trainer: Any) -> bool:
    return getattr(getattr(trainer, "state", None), "status", None) == "running"


def follow_mesh(loader: DataLoader[Any], strategy: Any) -> None:
    """Have `distributed=True` shard as the strategy's own `DistributedSampler` would."""
    shard = getattr(strategy, "distributed_sampler_kwargs", None)
    has_group = dist.is_available() and dist.is_initialized()
    is_part = has_group and shard and shard["num_replicas"] != dist.get_world_size()
    loader._data_parallel_rank = (
        (shard["rank"], shard["num_replicas"]) if is_part and shard else None
    )


def _if_active(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def guarded(self: _Hooks, *args: Any, **kwargs: Any) -> None:
        if self._is_active:
            hook(self, *args, **kwargs)

    return guarded


class _Hooks:
    _package: str
    _is_active = False
    """Whether this Trainer has had a loader of ours, and has all the private names that we use."""
    _has_given_up = False
    _connector: Any = None
    _states: list[Any] | None = None
    _counted_for: list[object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return callback, (self._package,)

    # Deciding whether to act

    @property
    def _library(self) -> str:
        return self._package.partition(".")[0]

    def _obstacle(self, trainer: Any) -> str | None:
        later = [name for name, since in _LATER_NAMES.items() if not is_older(self._library, since)]
        return obstacle(self._library, trainer, *_TRAINER_NAMES, *later) or obstacle(
            self._library,
            importlib.import_module(self._package),
            "loops.fit_loop._set_sampler_epoch",
        )

    def _act_unless(self, why: str | None) -> None:
        if why is not None and not self._has_given_up:
            self._has_given_up = True
            warn_of(why, _PLAIN)
        self._is_active = not self._has_given_up

    def activate(self, trainer: Any) -> None:
        """Begin to act, since the Trainer has a loader of ours; or warn that we cannot."""
        self._act_unless(self._obstacle(trainer))

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if not self._has_given_up and self._obstacle(trainer) is None:
            self._connector = connector = trainer._data_connector
            connector._prepare_dataloader = functools.partial(self._prepare_any, connector)

    def setup_late(self, trainer: Any) -> None:
        """Make up for the hooks that ran before the callback was added."""
        self.setup(trainer, None, "")
        if self._obstacle(trainer) is None and trainer.ckpt_path is not None:
            self._states = trainer.fit_loop._combined_loader_states_to_load

    def _prepare_any(self, connector: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(type(connector)._prepare_dataloader, connector)
        if not isinstance(loader, DataLoader):
            return stock(loader, *args, **kwargs)
        self.activate(trainer := connector.trainer)
        follow_mesh(loader, trainer.strategy)
        return _prepare(lambda: stock(loader, *args, **kwargs), loader, trainer.predicting)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._states = self._counted_for = None
        if self._connector is not None:
            vars(self._connector).pop("_prepare_dataloader", None)
            self._connector = None

    @_if_active
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        names = ("max_batches", *_RUNNING_LOOP_NAMES)
        self._act_unless(obstacle(self._library, trainer._active_loop, *names))

    on_test_start = on_validation_start

    # Checkpoints

    @_if_active
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if (unused := _unused_batches(trainer.fit_loop)) and (states := _states_in(checkpoint)):
            for loader, place in _ours_among_stateful(trainer.fit_loop):
                for iterator in loader._session.running()[-1:]:
                    states[place] = loader._state_at(iterator.place_before(unused))

    @_if_active
    def on_train_end(self, trainer: Any, module: Any) -> None:
        """A checkpoint may yet be saved, when the batch that was read ahead is gone."""
        for loader in _ours(trainer.fit_loop) if _unused_batches(trainer.fit_loop) else ():
            for iterator in loader._session.running()[-1:]:
                iterator._shutdown_workers()
                progress, cursor = iterator.place_before(1)
                progress.cursor = cursor

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._states = _states_in(checkpoint)

    @_if_active
    def on_train_start(self, trainer: Any, module: Any) -> None:
        loop, states, self._states = trainer.fit_loop, self._states, None
        self._act_unless(obstacle(self._library, loop, *_RUNNING_LOOP_NAMES))
        if not self._is_active:
            return
        if states and loop.restarting and _ours(loop) and is_older(self._library, "2.5"):
            _count_saved_step(loop)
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
            loader._session.epochs.give_up_restored()  # a limit may have cut its epoch short
        # At an epoch's end, Lightning takes a stray step unless it finds the iterator closed.
        if not getattr(loop, "restarted_on_epoch_end", False):
            self._begin_again(trainer)

    # Epochs and their lengths

    @_if_active
    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Lightning calls `iter` to no purpose, and may ask for a new loader at each epoch."""
        loop, is_behind = trainer.fit_loop, False
        is_resuming = loop.restarting or getattr(loop, "is_resuming", False)
        will_iter = trainer.current_epoch > 0 and not is_resuming
        for loader in _ours(loop):
            epochs = loader._session.epochs
            if (unused := epochs.unused_epoch()) is not None:
                is_behind |= unused < trainer.current_epoch
                if will_iter or unused < trainer.current_epoch:
                    epochs.next_epoch = max(unused, trainer.current_epoch)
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

    @_if_active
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

    @_if_active
    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        if _ours(fit_loop) and is_older(self._library, "2.5"):
            fit_loop._restarting = False  # or a resumed epoch would step its schedulers twice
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
            for iterator in loader._session.running():
                if iterator.epoch.progress.is_over(iterator.epoch.progress.cursor):
                    next(iterator, None)  # Lightning never asks for the StopIteration

    @_if_active
    def on_validation_batch_start(self, trainer: Any, *unused: Any) -> None:
        loop = trainer._active_loop
        if self._has_changed(loop):
            limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
            loop._max_batches = _limits(trainer, loop, limit)
            _set_limits(loop, loop.max_batches)

    on_test_batch_start = on_validation_batch_start


def _count_saved_step(loop: Any) -> None:
    """Lightning 2.4 would repeat the step, or the end of the epoch, at which it saved."""
    steps = loop.epoch_loop.batch_progress
    if steps.current.processed > steps.current.completed:
        steps.increment_completed()
    if steps.is_last_batch and steps.current.processed == steps.current.ready:
        for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
            epochs.ready = epochs.started = epochs.processed = epochs.completed = (
                epochs.completed + 1
            )
        # The public setter keeps it True under max_steps.
        loop._restarting = loop.epoch_loop.restarting = False


def _unused_batches(loop: Any) -> int:
    """Those fetched and not trained on: one is read ahead if there is no length."""
    steps = loop.epoch_loop.batch_progress.current
    return int(len(getattr(loop._data_fetcher, "batches", ())) + steps.ready - steps.processed)


def _prepare(stock: Callable[[], Any], loader: DataLoader[Any], is_predicting: bool) -> Any:
    """Lightning makes a loader anew to shard it or to predict, from its constructor's arguments."""
    options = loader._options
    if options.distributed:
        loader.sync()  # the edits from before training, when there was no process group
        return loader
    keeps_rows = options.on_error == "raise" and not options.edits.excludes_any()
    if is_predicting and (options.pad_last or not keeps_rows):
        return loader  # its batch sampler would record other indices than the batches hold
    rebuilt = stock()
    if rebuilt is not loader:
        rebuilt._set_options(**options._asdict())
        rebuilt._start_afresh(loader._session.epochs.next_epoch)
        loader._session.is_superseded |= not is_predicting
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
    session, options = loader._session, loader._options
    if options.edits.excludes_any() or options.on_error == "skip":
        return object()  # such a length may fall at any step
    return (
        session.epochs.latest,
        loader.batch_size,
        options.edits.revision,
        session.weights.revision,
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
    for iterator in loader._session.running()[-1:]:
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
