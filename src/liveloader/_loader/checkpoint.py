"""Saving and loading a loader's place and edits. docs/randomness.md describes the format."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._edits.mixing import resized_mixture
from .._edits.probe import SampleProbe
from .._edits.saving import load_edits, save_edits
from .._edits.schema import Schema
from .._edits.store import Edits, renumbered
from .._edits.weights import renumbered_weights
from .._engine.base import EarlierPasses, Progress
from .._plan.orders.base import draw_seed
from .._plan.sampler_state import restore_sampler, save_sampler
from .._tree.epochs import give_epoch
from .._tree.search import with_set_epoch
from .._tree.streams import resumes_by_state, shard_of
from .._types import Cursor, ReplayRecord, WorkerStreamState, is_stateful
from .config import LoaderConfig
from .epoch_counter import EpochCounter, dataset_settings, epoch_numbers
from .file_states import FileFit, checksum_of_files, save_files
from .options import indexed_length
from .plain_values import checksum, from_plain, to_plain
from .ranks import lacks_common_order
from .session import Session

FORMAT, VERSION = "liveloader.state", 3
_CHECKED = ("length", "seed", "epoch", "finished", "position", "progress", "generators")
_ADDED = {1: (), 2: ("weights",), 3: ("weights",)}
"""The checksummed keys that each format version has beyond `_CHECKED`, edits and files."""


def save(
    session: Session, place: tuple[Progress, Cursor] | None, with_edits: bool
) -> dict[str, Any]:
    """Return the state of a loader that stands at `place`, or before its next epoch."""
    config = session.config
    epoch, seed, progress = session.epochs.next_epoch, config.options.seed, None
    shared_seed, finished = session.rank_sync.seed, session.epochs.restored_after is not None
    if place is not None:
        begun, cursor = place
        finished = cursor == begun.end if begun.is_outdated else begun.is_over(cursor)
        epoch = place[0].epoch + finished
    if place is None or finished:
        numbers = epoch_numbers(session.settings, config.dataset)
    elif place[0].is_outdated:
        raise ValueError(
            f"after= names a batch of epoch {epoch}, and the dataset has other files now. Pass an "
            "info of the running epoch."
        )
    else:
        seed, shared_seed, numbers = place[0].seed, place[0].shared_seed, place[0].numbers
        progress = _save_progress(config, *place)
    between_epochs = progress is None or progress["order"] is None
    generators = _save_generators(session, shared_seed, between_epochs=between_epochs)
    start, sampler = 0, config.key_sampler
    if place is not None and not finished:
        start, sampler = place[0].passes.positions, place[0].sampler
    if session.descriptions.is_sampler_set:
        described = session.descriptions.of(sampler, (epoch, session.settings.revision))
        for_all_ranks = {"rank": None} if config.options.distributed else {}
        generators["set_sampler"] = {**described, **for_all_ranks}
    state = {
        "length": indexed_length(config.dataset),
        "seed": seed,
        "epoch": epoch,
        "finished": finished,
        "position": 0 if place is None or finished else start + place[1].position,
        "progress": progress,
        "generators": {**generators, "set_epoch": numbers[0], "dataset_epochs": numbers[1]},
        "weights": session.weights.save(config.key_sampler, _carried_over(place)),
    }
    state = to_plain(state, "the state of the sampler or dataset")
    edits, edits_sum = _save_edits(config.options.edits) if with_edits else (None, checksum(None))
    files, files_sum = save_files(session, None if place is None or finished else place[0])
    total = checksum([state[key] for key in (*_CHECKED, *_ADDED[VERSION])], edits_sum ^ files_sum)
    if files is None:  # so that earlier releases can read it too
        return {"format": FORMAT, "version": 2, **state, "edits": edits, "checksum": total}
    rest = {"files": files, "edits": edits, "checksum": total}
    return {"format": FORMAT, "version": VERSION, **state, **rest}


def current_place(session: Session) -> tuple[Progress, Cursor] | None:
    """Return where a state saved now would stand, or None before an epoch has begun."""
    if session.epochs.latest is not None:
        session.xla.warn_if_ahead()
    running = [each.epoch for each in session.running() if not each.epoch.progress.is_outdated]
    if len(running) > 1 or session.epochs.latest is None:
        running = [each for each in running if not each.progress.is_over(each.progress.cursor)]
    if len(running) > 1:
        raise RuntimeError(
            f"{len(running)} iterators of this loader are unfinished, so it is not clear which "
            "to save. Delete those that you are done with, or make the loader with "
            "with_info=True and call state_dict(after=info)."
        )
    if running and running[0].overtaken:
        warnings.warn(
            "Saving the place of an unfinished iterator, though a later epoch has ended. "
            "If it was only a peek, delete it first.",
            stacklevel=3,
        )
    progress = running[0].progress if running else session.epochs.current
    return None if progress is None else (progress, progress.cursor)


def _carried_over(place: tuple[Progress, Cursor] | None) -> Any:
    if place is None or place[0].plan is None:
        return None
    return place[0].plan.order.carried_over(place[1].position)


def _save_progress(config: LoaderConfig, progress: Progress, cursor: Cursor) -> dict[str, Any]:
    order = None if progress.plan is None else progress.plan.order
    saved = None if order is None else order.save_at(cursor)
    # What differs from rank to rank is left out, so that any rank's state serves all.
    is_sharded = progress.plan is not None and progress.plan.rank.world_size > 1
    if is_sharded and isinstance(saved, dict) and "rank" in saved:
        saved = {**saved, "rank": 0}
    settings = dataset_settings(config.dataset) if progress.numbers.of_datasets else []
    return {
        **({"dataset_settings": settings} if settings else {}),
        **({"passes": list(progress.passes)} if any(progress.passes) else {}),
        "batches": cursor.batches,
        "all_batches": progress.plan and progress.plan.batcher.save(cursor),
        "errors": 0 if is_sharded else cursor.errors,
        "ahead": cursor.ahead,
        "lanes": cursor.streams and [stream[:3] for stream in cursor.streams],
        "replays": cursor.streams and [stream.replay for stream in cursor.streams],
        "shard": shard_of(config.dataset) if order is None else None,
        "num_workers": progress.num_workers if order is None else None,
        "base_seed": progress.base_seed if progress.seed is None else None,
        "pipe_seed": progress.pipe_seed,
        "order_kind": None if order is None else order.kind,
        "order_length": order and order.stored_length,
        "order": saved,
    }


def _save_generators(
    session: Session, shared: int | None, *, between_epochs: bool
) -> dict[str, Any]:
    """Return the random states that later epochs depend on. In mid-epoch the order has the rest."""
    config = session.config
    generator, sampler = config.generator, config.key_sampler
    own = generator is not None and generator is not torch.default_generator
    is_used = own and config.options.seed is None and shared is None
    return {
        "shared": shared,
        "loader": generator.get_state() if generator and is_used else None,
        "workers": session.persistent_seed() if between_epochs and shared is None else None,
        "sampler": save_sampler(sampler) if between_epochs else None,
        "sampler_state": sampler.state_dict() if between_epochs and is_stateful(sampler) else None,
    }


def _save_edits(edits: Edits) -> tuple[Any, int]:
    """Return the plain edits and their checksum, cached since Accelerate asks at each batch."""

    def convert() -> tuple[Any, int]:
        plain = to_plain(save_edits(edits), "the edits. Pass edits=False to leave them out")
        return plain, checksum(plain)

    plain, total = edits.derive("saved", convert)
    return [dict(column) for column in plain], total


def load(session: Session, state: Any) -> int | None:
    """Have the next epoch go on where `state` was saved, and return the state's seed."""
    _check_format(state)
    keys = *_CHECKED, *_ADDED[state["version"]]
    try:
        files = state["files"] if state["version"] >= 3 else None
        files_sum = 0 if files is None else checksum_of_files(files)
        intact = checksum([state[key] for key in keys], checksum(state["edits"]) ^ files_sum)
        if intact != state["checksum"]:
            raise ValueError("its contents do not match their checksum")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"This state is damaged: {cause}. Load an earlier one.") from error
    fit = FileFit(session)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(fit.trial(from_plain(files), in_epoch=bool(state["progress"])))
            plain = from_plain({key: state[key] for key in (*keys, "edits")})
            apply = _prepare(session, plain, fit)
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, OSError) as error:
            raise ValueError(f"This state does not fit this loader: {error}.") from error
        fit.commit()
    apply()
    return state["seed"]  # type: ignore[no-any-return]


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = (
            f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
        )
        raise ValueError(f"Expected what a liveloader's state_dict() returns, but got {found}.")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This state is of format version {version}, which is newer than the version "
            f"{VERSION} that this release reads. Upgrade liveloader."
        )
    if type(version) is not int or version not in _ADDED:
        raise ValueError(f"This state is damaged: there is no format version {version!r}.")


def _prepare(session: Session, state: dict[str, Any], fit: FileFit) -> Callable[[], None]:
    """Check a state against the loader, and return the function that applies it."""
    config, length = session.config, indexed_length(session.config.dataset)
    if fit.differs:
        _follow_files(session, state, fit)
    elif state["length"] != length:
        raise ValueError(
            f"it was saved over a dataset of length {state['length']}, and this one has {length}. "
            "Load it into a loader over the same data"
        )
    shared_seed = state["generators"].get("shared")
    if state["seed"] is None and shared_seed is None and lacks_common_order(config):
        raise ValueError(
            "it was saved without seed=, so its ranks could not agree on later epochs. Resume it "
            "with distributed=True"
        )
    described = state["generators"].get("set_sampler")
    if (other := session.descriptions.difference(described, config.key_sampler)) is not None:
        if state["progress"] is not None:
            raise ValueError(
                f"it was saved in the middle of an epoch, after set_sampler with {other}. Call "
                "set_sampler with that sampler first, and then load the state"
            )
        state["generators"].update(sampler=None, sampler_state=None)
    progress = None if state["progress"] is None else _load_progress(session, state, shared_seed)

    def dataset_schema(index: int, before: bool, field: Any) -> Schema:
        index = max(0, int(fit.indices(np.array([index]))[0]))
        return SampleProbe(config.dataset, index).template(before, field).schema

    edits = None
    if state["edits"] is not None:
        edits = load_edits(state["edits"], dataset_schema)
        edits = renumbered(edits, fit.indices) if fit.differs else edits
    generators, sampler = state["generators"], config.key_sampler
    load_weights = session.weights.prepare_load(state.get("weights"), sampler)
    if generators["loader"] is not None and config.generator is not None:
        torch.Generator(config.generator.device).set_state(generators["loader"])

    def apply() -> None:
        session.close()
        if not state["finished"]:  # or else the next epoch's number is the user's to give
            if (epoch_stamp := generators.get("set_epoch")) is not None:
                session.propagate_epoch(epoch_stamp)
            _restore_dataset_epochs(session, generators.get("dataset_epochs"), progress)
        if generators["sampler_state"] is not None and is_stateful(sampler):
            sampler.load_state_dict(generators["sampler_state"])
        restore_sampler(sampler, generators["sampler"] or [])
        if generators["loader"] is not None and config.generator is not None:
            config.generator.set_state(generators["loader"])
        load_weights()
        session.rank_sync.seed = shared_seed
        ended = state["epoch"] - 1 if state["finished"] else None
        restored = progress, ended, generators["workers"], other and described
        session.epochs = EpochCounter(state["epoch"], None, *restored)
        session.descriptions.is_sampler_set |= described is not None
        if edits is not None:
            config.options.edits.reset(edits, length or 0)
            session.rank_sync.waiting = []

    return apply


def _follow_files(session: Session, state: dict[str, Any], fit: FileFit) -> None:
    """Bring what a state holds of its sampler to the rows that the dataset has now."""
    config, generators = session.config, state["generators"]
    state["weights"] = renumbered_weights(state["weights"], fit.indices)
    if config.mixes:
        ends = config.key_sampler.cumulative_sizes
        state["weights"] = resized_mixture(state["weights"], ends)
        generators["sampler_state"] = resized_mixture(generators["sampler_state"], ends)
    if (described := generators.get("set_sampler")) is not None and fit.is_sampler_following:
        described["checksum"] = session.descriptions.of(config.key_sampler, object())["checksum"]


def _load_progress(session: Session, state: dict[str, Any], shared_seed: int | None) -> Progress:
    saved = state["progress"]
    if settings := saved.get("dataset_settings"):
        _check_packs(settings, state["generators"]["dataset_epochs"], session.config.dataset)
    passes = EarlierPasses(*saved.get("passes", ()))
    position = state["position"] - passes.positions
    progress = session.new_progress(
        state["epoch"], state["seed"], shared_seed, saved["order_length"], passes
    )
    order = None if progress.plan is None else progress.plan.order
    if saved["order_kind"] != (kind := None if order is None else order.kind):
        raise ValueError(
            f"it was saved in the middle of a {saved['order_kind'] or 'streamed'} epoch, and this "
            f"loader's are {kind or 'streamed'}. Give the loader the same shuffle or sampler"
        )
    streams = None
    if order is None or progress.plan is None:
        streams = _load_streams(session.config, saved)
    else:
        order.restore(_with_first_key(saved), position)
        progress.plan.seed = saved["base_seed"] or 0
    ahead = tuple((start, stop) for start, stop in saved["ahead"])
    progress.cursor = Cursor(position, saved["batches"], ahead, streams, saved["errors"])
    if progress.plan is not None:
        progress.plan.batcher.restore(progress.cursor, saved.get("all_batches") or saved["batches"])
    progress.base_seed, progress.pipe_seed = saved["base_seed"], saved["pipe_seed"]
    return progress


def _check_packs(saved: Sequence[str], epochs: Sequence[int | None], dataset: Any) -> None:
    """Raise unless the dataset can give the packs of the saved epoch."""
    own, count = dataset_settings(dataset), len(list(with_set_epoch([dataset])))
    if (len(saved), len(epochs)) != (len(own), count):  # the epochs are matched by their order
        raise ValueError(
            f"it was saved in the middle of an epoch over {len(saved)} PackedDatasets and "
            f"{len(epochs) - len(saved)} other datasets with set_epoch, and this loader has "
            f"{len(own)} and {count - len(own)}, so tokens would be lost and repeated. Put the "
            "dataset together as it was, or load a state from the end of an epoch"
        )
    for then, now in zip(saved, own, strict=True):
        if then != now:
            raise ValueError(
                f"it was saved in the middle of an epoch over a PackedDataset with {then}, and "
                f"this one has {now}, so tokens would be lost and repeated. Make it with the same "
                "arguments and documents, or load a state from the end of an epoch"
            )


def _with_first_key(progress: dict[str, Any]) -> Any:
    """Return the saved order, adding for an older state that the base seed was drawn first."""
    order = progress["order"]
    if not isinstance(order, dict) or "first_key" in order or "witnesses" not in order:
        return order
    if order["globals"] is None or progress["base_seed"] is None:
        return order
    generator = torch.Generator().set_state(order["globals"][2])
    if draw_seed(generator) != progress["base_seed"]:
        return order
    return {**order, "first_key": [order["sampler"], [None, None, generator.get_state()]]}


def _restore_dataset_epochs(
    session: Session, epochs: Sequence[int | None] | None, progress: Progress | None
) -> None:
    """Give each dataset the `epoch` that it had, since its `set_epoch` may be called directly."""
    root = session.config.dataset
    datasets, now = list(with_set_epoch([root])), epoch_numbers(session.settings, root).of_datasets
    if epochs is None and progress is not None:  # an older state has it in the dataset's own
        states = [stream.snapshot[1] for stream in progress.cursor.streams or () if stream.snapshot]
        epochs = [state.get("epoch") for state in states[:1] if isinstance(state, dict)]
    if epochs is not None and len(epochs) == len(datasets):
        for dataset, epoch, current in zip(datasets, epochs, now, strict=True):
            if type(epoch) is int and current not in (None, epoch):
                give_epoch(dataset, epoch)
    if progress is not None:
        progress.numbers = epoch_numbers(session.settings, root)


def _load_streams(config: LoaderConfig, saved: dict[str, Any]) -> tuple[WorkerStreamState, ...]:
    if saved["num_workers"] != config.num_workers:
        raise ValueError(
            f"each worker has its own copy of an iterable dataset, so it needs num_workers="
            f"{saved['num_workers']} as when it was saved, and not {config.num_workers}"
        )
    name, (rank, world_size) = type(config.dataset).__name__, shard_of(config.dataset)
    saved_rank, saved_size = saved.get("shard") or (rank, world_size)
    if saved_size != world_size:
        raise ValueError(
            f"it was saved in the middle of an epoch on {saved_size} ranks, each with its own "
            f"share of the iterable dataset, and there are {world_size} now. Resume on "
            f"{saved_size}, once the process group is made, or from the end of an epoch"
        )
    # Another rank has read other samples, though as many.
    replays = saved.get("replays") if saved_rank == rank else None
    streams = tuple(
        WorkerStreamState(*stream)._replace(
            replay=ReplayRecord(*replays[number]) if replays else ReplayRecord()
        )
        for number, stream in enumerate(saved["lanes"])
    )
    if not resumes_by_state(config.dataset, for_other_rank=saved_rank != rank):
        streams = tuple(stream._replace(snapshot=None) for stream in streams)
    if skipped := sum(stream.samples for stream in streams if stream.snapshot is None):
        warnings.warn(
            f"{name} gave no state_dict that holds its exact place, so its first {skipped:,} "
            "samples will be read again and dropped. That is right if it repeats its order.",
            stacklevel=6,
        )
    elif saved_rank != rank:
        warnings.warn(
            f"Rank {rank} resumes its {name} from the state_dict of rank {saved_rank}. That is "
            "right only if that state is the same on all ranks. If not, save a state on each.",
            stacklevel=6,
        )
    return streams
