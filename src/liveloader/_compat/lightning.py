"""The private parts of Lightning's loops. Ask the two `*_obstacle` functions before the others.

`package` is "lightning.pytorch" or "pytorch_lightning".
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

from .versions import is_older, obstacle

_TRAINER_NAMES = (
    "_active_loop",
    "_data_connector._prepare_dataloader",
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
"""The names that older versions lack, each with the version that brought it."""
_RUNNING_LOOP_NAMES = (
    "_combined_loader._iterator",
    "_combined_loader._mode",
    "_data_fetcher.done",
    "_data_fetcher.fetched",
    "_data_fetcher.length",
)


def _library(package: str) -> str:
    return package.partition(".")[0]


def trainer_obstacle(package: str, trainer: Any) -> str | None:
    """Return why this Trainer's private names cannot be used, or None."""
    library, module = _library(package), importlib.import_module(package)
    later = [name for name, since in _LATER_NAMES.items() if not is_older(library, since)]
    why = obstacle(library, trainer, *_TRAINER_NAMES, *later)
    return why or obstacle(library, module, "loops.fit_loop._set_sampler_epoch")


def loop_obstacle(package: str, loop: Any) -> str | None:
    """Return why the private names of a loop that has started cannot be used, or None."""
    return obstacle(_library(package), loop, "max_batches", *_RUNNING_LOOP_NAMES)


def active_loop(trainer: Any) -> Any:
    return trainer._active_loop


def states_to_load(trainer: Any) -> Any:
    return trainer.fit_loop._combined_loader_states_to_load


def intercept_loaders(trainer: Any, hook: Callable[..., Any]) -> None:
    """Have `hook(trainer, loader, prepare)` replace `prepare()`, Lightning's setup of a loader."""
    trainer._data_connector._prepare_dataloader = functools.partial(_intercepted, trainer, hook)


def _intercepted(trainer: Any, hook: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
    connector = trainer._data_connector
    original = type(connector)._prepare_dataloader
    return hook(trainer, loader, lambda: original(connector, loader, *args, **kwargs))


def stop_intercepting(trainer: Any) -> None:
    vars(trainer._data_connector).pop("_prepare_dataloader", None)


def iterate_again(package: str, trainer: Any, loaders: list[Any]) -> None:
    """Give `loaders` the Trainer's epoch, and have the training loop make new iterators."""
    set_epoch = importlib.import_module(f"{package}.loops.fit_loop")._set_sampler_epoch
    for loader in loaders:
        set_epoch(loader, trainer.current_epoch)
    iter(trainer.fit_loop._data_fetcher)


def finish_epoch(package: str, trainer: Any) -> None:
    """Do what Lightning leaves out at the end of an epoch that was resumed or ended early."""
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if is_older(_library(package), "2.5"):
        fit_loop._restarting = False  # or a resumed epoch would step its schedulers twice
    steps = loop.batch_progress.current.ready
    ended_early = fit_loop._data_fetcher.done and not loop.batch_progress.is_last_batch
    if ended_early and 0 < steps < fit_loop.max_batches < math.inf:
        # The rest was excluded or bad, so no step was known to be the last.
        loop.batch_progress.is_last_batch = True
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        goes_by_epoch = isinstance(trainer.val_check_interval, float)
        if goes_by_epoch and loop._should_check_val_epoch() and steps % trainer.val_check_batch:
            trainer.validating = True
            loop.val_loop.run()
            trainer.training = True


def count_saved_step(package: str, loop: Any) -> None:
    """Keep Lightning 2.4 from repeating the step, or the end of the epoch, at which it saved."""
    if not is_older(_library(package), "2.5"):
        return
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


def unused_batches(loop: Any) -> int:
    """Count the batches fetched and not trained on. One is read ahead if there is no length."""
    steps = loop.epoch_loop.batch_progress.current
    return int(len(getattr(loop._data_fetcher, "batches", ())) + steps.ready - steps.processed)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def stateful_loaders(loop: Any) -> list[Any]:
    methods = "state_dict", "load_state_dict"
    return [each for each in loaders_of(loop) if all(hasattr(each, name) for name in methods)]


def _loop_state(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def states_in(checkpoint: dict[str, Any]) -> Any:
    return _loop_state(checkpoint).get("combined_loader")


def hide_states(checkpoint: dict[str, Any], places: list[int]) -> None:
    """Take some loaders' states out of the list that Lightning reads, and keep all beside it."""
    saved = _loop_state(checkpoint)
    saved["liveloader"] = states = saved["combined_loader"]
    saved["combined_loader"] = [each for place, each in enumerate(states) if place not in places]


def states_with_hidden(checkpoint: dict[str, Any]) -> Any:
    return _loop_state(checkpoint).get("liveloader")


def set_training_limits(loop: Any, limits: list[float]) -> int | None:
    """Set each loader's batches. Return the epoch's steps, or None if unchanged or unknown."""
    if limits == loop._combined_loader.limits or (steps := _set_limits(loop, limits)) is None:
        return None
    loop.max_batches = steps
    loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done
    return steps


def set_evaluation_limits(loop: Any, limits: list[float]) -> None:
    loop._max_batches = limits
    _set_limits(loop, loop.max_batches)


def _set_limits(loop: Any, limits: list[float]) -> int | None:
    """Set each loader's number of batches, and return the number of steps if it is known."""
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    combined.limits = combined._iterator.limits = limits
    if fetcher.length is None:
        return None
    joint = min if combined._mode == "min_size" else max
    fetcher.length = steps = int(sum(limits) if combined._mode == "sequential" else joint(limits))
    fetcher.done = fetcher.fetched >= steps
    return steps
