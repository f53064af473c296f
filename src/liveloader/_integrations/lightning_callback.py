"""The callback that keeps Lightning's Trainer in step with live loaders.

Lightning counts a loader's batches once, and loads its state in some cases only. It has no public
way to change either, so this reaches into its loops, once the Trainer has a live loader.
"""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._compat import lightning as loops
from .._compat.versions import warn_of
from .._install.live_classes import InstalledLoader
from .._loader.control import LoaderControl
from .._loader.loader import DataLoader

_PLAIN = (
    "The Trainer treats the loader as torch's: it counts an epoch's batches once, so do not resize "
    "or exclude in training, and resuming may not restore the loader. With distributed=, pass "
    "use_distributed_sampler=False."
)


def callback(package: str) -> Any:
    """Return a new callback for one of Lightning's two packages, which accept only their own."""
    base = importlib.import_module(package).Callback
    return type("LiveLoaderCallback", (_TrainerHooks, base), {"_package": package})()


def attach(trainer: Any, package: str) -> _TrainerHooks:
    """Return the Trainer's callback, and add one if there is none, even while it runs."""
    callbacks = getattr(trainer, "callbacks", [])  # its constructor may have failed
    hooks = next((each for each in callbacks if isinstance(each, _TrainerHooks)), None)
    if hooks is None:
        hooks, saver = callback(package), importlib.import_module(package).callbacks.Checkpoint
        # As Lightning orders them. It may be iterating over the old list.
        trainer.callbacks = sorted([*callbacks, hooks], key=lambda each: isinstance(each, saver))
        if getattr(getattr(trainer, "state", None), "status", None) == "running":
            hooks.setup_late(trainer)
    return hooks


def follow_mesh(loader: DataLoader[Any], strategy: Any) -> None:
    """Have `distributed=True` shard as the strategy's own `DistributedSampler` would."""
    shard = getattr(strategy, "distributed_sampler_kwargs", None)
    has_group = dist.is_available() and dist.is_initialized()
    is_part = has_group and shard and shard["num_replicas"] != dist.get_world_size()
    rank = (shard["rank"], shard["num_replicas"]) if is_part and shard else None
    LoaderControl(loader).shard_as(rank)


def _if_active(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def guarded(self: _TrainerHooks, *args: Any, **kwargs: Any) -> None:
        if self._is_active:
            hook(self, *args, **kwargs)

    return guarded


class _TrainerHooks:
    _package: str
    _is_active = False
    """Whether this Trainer has had a live loader, and has all the private names that we use."""
    _has_given_up = False
    _is_intercepting = False
    _states: list[Any] | None = None
    _all_states: list[Any] | None = None
    """A checkpoint's states with those that were hidden from Lightning, for live loaders."""
    _counted_for: list[object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return callback, (self._package,)

    def _act_unless(self, why: str | None) -> None:
        if why is not None and not self._has_given_up:
            self._has_given_up = True
            warn_of(why, _PLAIN)
        self._is_active = not self._has_given_up

    def activate(self, trainer: Any) -> None:
        """Begin to act, since the Trainer has a live loader; or warn that we cannot."""
        self._act_unless(loops.trainer_obstacle(self._package, trainer))

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if not self._has_given_up and loops.trainer_obstacle(self._package, trainer) is None:
            loops.intercept_loaders(trainer, self._prepare_any)
            self._is_intercepting = True

    def setup_late(self, trainer: Any) -> None:
        """Make up for the hooks that ran before the callback was added."""
        self.setup(trainer, None, "")
        if loops.trainer_obstacle(self._package, trainer) is None and trainer.ckpt_path is not None:
            self._states = loops.states_to_load(trainer)

    def _prepare_any(self, trainer: Any, loader: Any, prepare: Callable[[], Any]) -> Any:
        """Let Lightning rebuild a loader to shard it or to predict, and carry the options over."""
        if not isinstance(loader, DataLoader):
            return prepare()
        self.activate(trainer)
        if self._all_states and trainer.training:
            self._states, self._all_states = self._all_states, None
            loops.states_to_load(trainer)[:] = self._states
        follow_mesh(loader, trainer.strategy)
        options = LoaderControl(loader).options
        if options.distributed:
            loader.sync()  # the edits from before training, when there was no process group
            return loader
        keeps_rows = options.on_error == "raise" and not options.edits.excludes_any()
        if trainer.predicting and (options.pad_last or not keeps_rows):
            return loader  # its batch sampler would record other indices than the batches hold
        rebuilt = prepare()
        if rebuilt is not loader:
            if isinstance(rebuilt, InstalledLoader):  # its seed suits the new sampler
                options = options._replace(seed=LoaderControl(rebuilt).options.seed)
            LoaderControl(rebuilt).take_over(loader, weights=False, **options._asdict())
            if not trainer.predicting:
                LoaderControl(loader).supersede()
        return rebuilt

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._states = self._all_states = self._counted_for = None
        if self._is_intercepting:
            loops.stop_intercepting(trainer)
            self._is_intercepting = False

    @_if_active
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._act_unless(loops.loop_obstacle(self._package, loops.active_loop(trainer)))

    on_test_start = on_validation_start

    # Checkpoints

    @_if_active
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if not (states := loops.states_in(checkpoint)):
            return
        live = _numbered_live_loaders(trainer.fit_loop)
        if unused := loops.unused_batches(trainer.fit_loop):
            for loader, place in live:
                states[place] = LoaderControl(loader).state_before(unused) or states[place]
        # Without install() these loaders are torch's, and Lightning refuses a state too many.
        if installed := [place for loader, place in live if isinstance(loader, InstalledLoader)]:
            loops.hide_states(checkpoint, installed)

    @_if_active
    def on_train_end(self, trainer: Any, module: Any) -> None:
        # A checkpoint may yet be saved, when the batch that was read ahead is gone.
        if loops.unused_batches(trainer.fit_loop):
            for loader in _live_loaders(trainer.fit_loop):
                LoaderControl(loader).stop_before_last_batch()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._states = loops.states_in(checkpoint)
        self._all_states = loops.states_with_hidden(checkpoint)

    @_if_active
    def on_train_start(self, trainer: Any, module: Any) -> None:
        loop, states, self._states = trainer.fit_loop, self._states, None
        self._act_unless(loops.loop_obstacle(self._package, loop))
        if not self._is_active:
            return
        if states and loop.restarting and _live_loaders(loop):
            loops.count_saved_step(self._package, loop)
        if loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch:
            self.on_train_batch_start(trainer)  # Lightning has loaded them, but counted first
            return
        live = _numbered_live_loaders(loop)
        if not (live and states) or len(states) != len(loops.stateful_loaders(loop)):
            return
        for loader, place in live:
            try:
                loader.load_state_dict(states[place])
            except ValueError:
                if states[place].get("edits"):  # without any, it is fine to go on with other data
                    raise
            LoaderControl(loader).epochs.give_up_restored()  # a limit may have cut it short
        # At an epoch's end, Lightning takes a stray step unless it finds the iterator closed.
        if not getattr(loop, "restarted_on_epoch_end", False):
            loops.iterate_again(self._package, trainer, _live_loaders(loop))

    # Epochs and their lengths

    @_if_active
    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # Lightning calls `iter` to no purpose, and may ask for a new loader at each epoch.
        loop, is_behind = trainer.fit_loop, False
        is_resuming = loop.restarting or getattr(loop, "is_resuming", False)
        will_iter = trainer.current_epoch > 0 and not is_resuming
        for loader in _live_loaders(loop):
            epochs = LoaderControl(loader).epochs
            if (unused := epochs.unused_epoch()) is not None:
                is_behind |= unused < trainer.current_epoch
                if will_iter or unused < trainer.current_epoch:
                    epochs.next_epoch = max(unused, trainer.current_epoch)
        if is_behind and not will_iter:
            loops.iterate_again(self._package, trainer, _live_loaders(loop))

    def _has_changed(self, loop: Any) -> bool:
        now = [LoaderControl(loader).length_token() for loader in _live_loaders(loop)]
        before, self._counted_for = self._counted_for, now
        return bool(now) and now != before

    @_if_active
    def on_train_batch_start(self, trainer: Any, *unused: Any) -> None:
        loop = trainer.fit_loop
        if not self._has_changed(loop):
            return
        limits = _limits(trainer, loop, trainer.limit_train_batches)
        if (steps := loops.set_training_limits(loop, limits)) is None:
            return
        interval = trainer.val_check_interval
        if isinstance(interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(steps * interval))
        elif trainer.check_val_every_n_epoch and (trainer.val_check_batch or 0) > steps:
            warnings.warn(
                f"The epoch now has {steps} steps, fewer than val_check_interval={interval}, so "
                "it has no validation. Give the interval as a share of the epoch, such as 0.5.",
                stacklevel=1,
            )

    @_if_active
    def on_train_batch_end(self, trainer: Any, *unused: Any) -> None:
        if trainer.is_last_batch:  # a change during that step may have given the epoch more
            self.on_train_batch_start(trainer)

    @_if_active
    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if _live_loaders(trainer.fit_loop):
            loops.finish_epoch(self._package, trainer)
        for loader in _live_loaders(trainer.fit_loop):
            LoaderControl(loader).finish_complete_epochs()

    @_if_active
    def on_validation_batch_start(self, trainer: Any, *unused: Any) -> None:
        loop = loops.active_loop(trainer)
        if self._has_changed(loop):
            limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
            loops.set_evaluation_limits(loop, _limits(trainer, loop, limit))

    on_test_batch_start = on_validation_batch_start


def _live_loaders(loop: Any) -> list[DataLoader[Any]]:
    return [loader for loader in loops.loaders_of(loop) if isinstance(loader, DataLoader)]


def _numbered_live_loaders(loop: Any) -> list[tuple[DataLoader[Any], int]]:
    """Return the loop's live loaders, each with the index of its state in a checkpoint."""
    stateful = loops.stateful_loaders(loop)
    return [(each, n) for n, each in enumerate(stateful) if isinstance(each, DataLoader)]


def _limits(trainer: Any, loop: Any, limit: float) -> list[float]:
    """Return each loader's batches under `limit`, which is a count, or as a float a share."""
    lengths = [_length(trainer, each) for each in loops.loaders_of(loop)]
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
    options = LoaderControl(loader).options
    excludes = options.edits.excludes_any()
    if excludes and trainer.training and trainer.world_size > 1 and not options.distributed:
        raise RuntimeError(
            "Exclusions would give the ranks unequal numbers of steps, and training would hang. "
            "Make the loader with distributed=True."
        )
    if (epoch := LoaderControl(loader).running) is None:
        return length
    progress, dataset = epoch.progress, loader.dataset
    if progress.plan is None:  # a stream's `len` takes no account of what was delivered
        left = len(dataset) - progress.cursor.position  # type: ignore[arg-type]
        length = progress.batches + progress.settings.batches_of(left)
    elif excludes and not epoch.has_more():  # `len` may be an upper bound
        length = progress.batches
    return length + epoch.put_back  # Lightning has counted those as steps
