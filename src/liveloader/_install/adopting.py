"""Making a loader live as torch's constructor ends, with the options that can apply to it."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, get_worker_info

from .._compat import accelerate
from .._compat.frames import constructing_module
from .._compat.loaders import THREAD_LOADER
from .._compat.torch_data import sampling_of
from .._loader.control import LoaderControl
from .._loader.frameworks import TracedTimeout
from .._loader.loader import DataLoader
from .._loader.options import checked, indexed_length
from .._plan.sampler_state import shards_of
from .._tree.resolve import class_names
from .._util.rng import mix
from . import exit_report
from .live_classes import AccelerateBaseLoader, live_class, make_live
from .subclasses import own_iteration, why_unsafe


def adopt(loader: Any, options: dict[str, Any], made: Counter[int | None]) -> None:
    """Make a new loader of torch's live, or note why it cannot be.

    Args:
        made: The number of loaders so far for each length of a dataset. This one is added.
    """
    if isinstance(loader, DataLoader):
        return
    maker = constructing_module()
    if maker.startswith("liveloader."):  # such as the one that diagnose() compares with
        exit_report.ignore(loader)
    elif why := why_unsafe(loader) or _convert(loader, maker, options, made):
        exit_report.note(loader, f"It stays torch's, since {why}.")


def _convert(
    loader: Any, maker: str, options: dict[str, Any], made: Counter[int | None]
) -> str | None:
    """Make the loader live, or return why that failed."""
    try:
        if options.get("seed") is not None:
            options = {**options, "seed": _next_seed(options["seed"], loader, made)}
        taken, skipped = _sort_options(loader, options)
        timeout = vars(loader)["timeout"]
        origin = timeout.origin if isinstance(timeout, TracedTimeout) else None
        if origin is not None:  # a framework is rebuilding a live loader
            taken["edits"] = LoaderControl(origin).options.edits
        kind = AccelerateBaseLoader if maker == accelerate.LOADERS else live_class(type(loader))
        make_live(loader, kind, taken)
    except Exception as error:  # the program is right for torch, and must run
        return f"making it live raised {error!r}"
    if origin is not None:
        LoaderControl(origin).supersede()
    for name, why in skipped.items():
        exit_report.note(loader, f"{name}= is left out, since {why}.")
    return None


def _sort_options(loader: Any, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the options that this loader takes, and for each of the others the reason."""
    taken, skipped = {}, {}
    for name, value in options.items():
        try:
            why = None if value is None or value is False else _why_not(loader, name)
            checked(loader, name, value)
        except ValueError as error:
            why = str(error).partition(". ")[0]
        if why is None:
            taken[name] = value
        else:
            skipped[name] = why
    return taken, skipped


def _why_not(loader: Any, option: str) -> str | None:
    """Return why an option would do harm or nothing here, though the loader would accept it."""
    if option in ("seed", "cache") and get_worker_info() is not None:
        return "the loader is made in another loader's worker"
    if option == "with_info" and (owner := own_iteration(type(loader))):
        return f"{owner.__name__} would take the info for a part of the batch"
    if option != "seed":
        return None
    keys = sampling_of(loader)[1]
    sampler = keys.sampler if type(keys) is BatchSampler else keys
    if loader.generator is not None or getattr(sampler, "generator", None) is not None:
        return "the program has given the loader or its sampler a generator"
    if THREAD_LOADER in class_names(loader) and not loader.num_workers:
        return "its samples are made off the main thread, where they cannot be seeded"
    if _world_size() > 1 and shards_of(keys) == 1:
        return "its sampler takes no rank's share, so all ranks would draw alike"
    return None


def _world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    stated = os.environ.get("WORLD_SIZE", "")
    return int(stated) if stated.isdigit() else 1


def _next_seed(seed: int, loader: Any, made: Counter[int | None]) -> int:
    """Return a seed that no earlier loader has, or one made anew for each epoch would repeat.

    Loaders are counted by their dataset's length, so that one which only rank 0 makes leaves the
    ranks agreed on the seeds of the others.
    """
    try:
        length = indexed_length(loader.dataset)
    except (TypeError, NotImplementedError):
        length = None
    is_first = not made and _world_size() == 1
    made[length] += 1
    return seed if is_first else mix(seed, length or 0, made[length])
