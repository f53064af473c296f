"""What the ranks of `distributed=True` share: a seed, and each other's edits."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._engine import Progress
from .._plan import draw_seed
from .._types import listed
from .editing import detached
from .ranks import exchange, facts_of, rank_in

if TYPE_CHECKING:
    from .loader import DataLoader

_COMPARED_KEYS = 64


class Team:
    def __init__(self) -> None:
        self.seed: int | None = None
        """Rank 0's, which takes the place of `seed=` for the order and the fused steps."""
        self.has_met = False
        self.waiting: list[tuple[str, tuple[Any, ...]]] = []
        """This rank's edits since the last `sync`: a method of the editor, and its arguments."""

    def begin_again(self, seed: int | None) -> None:
        """From a loaded state, which the ranks have yet to compare."""
        self.seed, self.has_met, self.waiting = seed, False, []

    def meet(self, loader: DataLoader[Any], epoch: int) -> None:
        generator = getattr(loader.sampler, "generator", None) or loader.generator
        needs_seed = self.seed is None and loader._options.seed is None
        seeds = exchange(facts_of(loader, epoch), draw_seed(generator) if needs_seed else self.seed)
        self.seed = seeds[0]

    def compare_orders(self, progress: Progress) -> None:
        """A sampler may have a generator of its own, which no seed of ours reaches."""
        assert progress.plan is not None
        position = progress.cursor.position
        keys = progress.plan.order.keys(position, position + _COMPARED_KEYS)
        exchange({"the position": position, "the sampler's order": repr(list(listed(keys)))})
        self.has_met = True

    def edit(self, loader: DataLoader[Any], method: str, *arguments: Any) -> None:
        """It is checked at once, wherever it waits."""
        waits = loader._options.distributed is True
        if waits:
            arguments = tuple(list(a) if isinstance(a, Iterator) else a for a in arguments)
        commit = getattr(loader._runtime.editor, method)(loader, *arguments)
        if waits:
            self.waiting.append((method, detached(arguments, to_cpu=True)))
        else:
            commit()

    def sync(self, loader: DataLoader[Any]) -> None:
        if loader._options.distributed is not True:
            return
        runtime = loader._runtime
        rank_in(loader)
        facts = facts_of(loader, runtime.next_epoch)
        everyones, self.waiting = exchange({**facts, "sync": True}, self.waiting), []
        refusal = None
        with loader._options.edits.lock:
            for method, arguments in (edit for own in everyones for edit in own):
                try:
                    getattr(runtime.editor, method)(loader, *arguments)()
                except ValueError as error:  # it is so on all ranks, and the rest still apply
                    refusal = refusal or error
        if refusal is not None:
            raise refusal

    def warn_if_waiting(self, moment: str) -> None:
        if self.waiting:
            warnings.warn(
                f"{len(self.waiting)} edits of this rank have not taken effect {moment}. Under "
                "distributed=True they wait for loader.sync(), which all ranks must call.",
                stacklevel=4,
            )
