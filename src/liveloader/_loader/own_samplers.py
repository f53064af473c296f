"""A live loader's care for a sampler of the user's: its size, its groups and its epoch."""

from __future__ import annotations

import warnings
from typing import Any

from .._engine.base import Progress
from .._plan.groups import already_follows, grouping_of
from .._plan.rebuilding.arguments import epoch_of
from .._plan.rebuilding.resizing import (
    CannotResize,
    check_groups,
    needs_rebuilding,
    resized_batch_sampler,
    resized_sampler,
)
from .._plan.sampler_state import nested_samplers
from .._plan.samplers import as_planned
from .config import LoaderConfig
from .epoch_counter import EpochCounter

_EFFECTS = {
    "exclude": "Batches close up over excluded samples, or get shorter, which breaks those groups",
    "relabel": "It goes on grouping by the labels that it was made with",
}


class OwnSamplers:
    """Rebuilds the user's samplers for a new batch size, and warns of edits that they miss."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, int | None]] = []
        """The samplers that were rebuilt, which the user may still hold, each with its epoch."""
        self._successor: Any = None
        self._warned: set[str] = set()
        self._ungrouped: Any = None
        """The sampler last seen to have no groups. Looking takes far longer than an edit."""

    def resized(
        self, config: LoaderConfig, size: int, running: list[Progress], epochs: EpochCounter
    ) -> tuple[Any, bool]:
        """Return what takes the place of `config.key_sampler`, or raise `ValueError`.

        Also says whether the running epochs, which have then delivered nothing, begin anew with it.
        """
        sampler, dataset, is_whole = config.key_sampler, config.dataset, config.has_own_batches
        begun = running if epochs.restored is None else [*running, epochs.restored]
        is_sized = is_whole or needs_rebuilding(sampler, size)
        is_running = is_sized and not all(each.is_over(each.cursor) for each in begun)
        has_delivered = epochs.restored is not None or any(p.cursor.delivered for p in running)
        in_mid_epoch = is_running and has_delivered
        try:
            if is_whole and config.index_sampler is not config.batch_sampler:
                raise CannotResize(f"the batches are formed by a {type(sampler).__name__}")
            if is_whole:
                made = resized_batch_sampler(sampler, dataset, size)
            elif in_mid_epoch:
                check_groups(sampler, dataset, size)
                made = None
            else:
                made = resized_sampler(sampler, dataset, config.index_sampler.batch_size, size)
        except CannotResize as error:
            why = f"{error}. {error.remedy or _remedy(is_whole, size)}"
            raise ValueError(f"batch_size cannot be set to {size}: {why}") from error.__cause__
        if made is not sampler and in_mid_epoch:
            raise ValueError(
                f"batch_size cannot be set to {size} in the middle of an epoch, which the "
                f"{type(sampler).__name__} has arranged for the old size. "
                f"{_remedy(is_whole, size)} Or assign the size between epochs, or after close()."
            )
        if made is sampler:
            return made, False
        self._remember(sampler, made)
        latest = epochs.latest
        if latest is not None and latest not in running and not latest.is_over(latest.cursor):
            epochs.latest = None  # the new sampler could not resume an epoch that was left
        for progress in running:
            progress.is_sampler_rebuilt = not is_running
        return made, is_running

    def _remember(self, old: Any, new: Any) -> None:
        kept = set(map(id, nested_samplers(new)))
        numbered = [
            s for s in nested_samplers(old) if hasattr(s, "set_epoch") and id(s) not in kept
        ]
        if old is not self._successor:
            self._replaced = []
        for sampler in numbered:
            if epoch_of(sampler) is None and old is not self._successor:
                warnings.warn(
                    f"The loader now has a new {type(sampler).__name__}, which set_epoch on the "
                    "old one does not reach. Call loader.set_epoch() instead.",
                    stacklevel=6,
                )
        self._replaced += [(s, epoch_of(s)) for s in numbered if epoch_of(s) is not None]
        self._successor = new

    def follow_epochs(self, config: LoaderConfig) -> None:
        """Pass on a `set_epoch` that the user has called on a sampler from before a resize."""
        if config.key_sampler is not self._successor:
            self._replaced, self._successor = [], None
        for place, (old, known) in enumerate(self._replaced):
            if (epoch := epoch_of(old)) != known:
                self._replaced[place] = old, epoch
                for sampler in nested_samplers(self._successor):
                    if type(sampler) is type(old):
                        _bring_to_epoch(sampler, epoch)

    def warn_of_edit(self, config: LoaderConfig, method: str, *arguments: Any) -> None:
        """Warn, once for each kind of edit, if the sampler's groups do not follow this one."""
        sampler = config.key_sampler
        if method not in _EFFECTS or method in self._warned or sampler is self._ungrouped:
            return
        if as_planned(sampler) or (grouping := grouping_of(sampler, config.dataset)) is None:
            self._ungrouped = sampler
        elif not already_follows(grouping.sampler, *arguments):
            self._warned.add(method)
            warnings.warn(
                f"The sampler does not follow {method}(): {grouping}. {_EFFECTS[method]}. Use "
                "liveloader.RandomIdentitySampler, which follows edits, or first give "
                "loader.set_sampler() a sampler that is made for the new labels.",
                stacklevel=5,
            )


def _bring_to_epoch(sampler: Any, kept: int | None) -> None:
    """Call `set_epoch` so that the sampler keeps this number, which may be seed plus epoch."""
    sampler.set_epoch(kept)
    now = epoch_of(sampler)
    if kept is not None and now is not None and now != kept and (epoch := kept - (now - kept)) >= 0:
        sampler.set_epoch(epoch)
        if epoch_of(sampler) != kept:  # it was no sum
            sampler.set_epoch(kept)


def _remedy(is_whole: bool, size: int) -> str:
    if is_whole:
        return "Pass a new batch_sampler to loader.set_sampler(batch_sampler=...)."
    return f"Pass a new sampler to loader.set_sampler(sampler, batch_size={size})."
