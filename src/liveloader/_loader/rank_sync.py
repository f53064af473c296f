"""What the ranks of a process group share: a seed, and each other's edits."""

from __future__ import annotations

import contextlib
import pickle
import warnings
from collections.abc import Iterable
from typing import Any

from .._edits.editor import Editor, EditScope, detached
from .._engine.base import Progress
from .._plan.orders.base import draw_seed
from .._types import listed
from .config import LoaderConfig
from .epoch_counter import EpochCounter
from .ranks import common_seed, communicates, exchange, facts_of

_COMPARED_KEYS = 64


class RankSync:
    """Keeps the ranks of a process group on one seed, one order and the same edits."""

    def __init__(self) -> None:
        self.seed: int | None = None
        """Rank 0's seed, which takes the place of `seed=` for the order and the fused steps."""
        self.waiting: list[bytes] = []
        """This rank's edits since the last `sync`: a method of the editor, and its arguments."""

    def agree_on_seed(self, config: LoaderConfig, epoch: int) -> bool:
        """Check that the ranks agree and take rank 0's seed. Return whether that seed is new."""
        if not communicates(config):
            return False
        generator, had_seed = getattr(config.sampler, "generator", None), self.seed is not None
        needs_seed = not had_seed and config.options.seed is None
        own = draw_seed(generator or config.generator) if needs_seed else self.seed
        seed, is_new = exchange(config, facts_of(config, epoch), (own, needs_seed))[0]
        self.seed = common_seed(config, seed) if is_new else seed
        return self.seed is not None and not had_seed

    def compare_orders(self, config: LoaderConfig, progress: Progress) -> None:
        """Check that the ranks draw alike, since a sampler may have a generator of its own."""
        assert progress.plan is not None
        order, position = progress.plan.order, progress.cursor.position
        facts: dict[str, Any] = {"the position": position, "the number of steps": None}
        with contextlib.suppress(TypeError):  # it has no length
            facts["the number of steps"] = progress.plan.batches(progress.cursor)
        keys = repr(list(listed(order.keys(position, position + _COMPARED_KEYS))))
        exchange(config, {**facts, **order.facts(), "the sampler's order": keys})

    def defer(self, editor: Editor, scope: EditScope, method: str, given: Any, *rest: Any) -> None:
        """Check an edit now, and keep it for the next `sync`."""
        given = list(given) if isinstance(given, Iterable) and not hasattr(given, "ndim") else given
        getattr(editor, method)(scope, given, *rest)
        # Now, so that what cannot be sent fails here, and not while the others wait for it.
        self.waiting.append(pickle.dumps((method, detached((given, *rest), to_cpu=True))))

    def sync(
        self, config: LoaderConfig, epochs: EpochCounter, editor: Editor, scope: EditScope
    ) -> None:
        """Apply the waiting edits of all ranks, in the order of the ranks."""
        position = epochs.latest and epochs.latest.cursor.position
        facts = {**facts_of(config, epochs.next_epoch), "the position": position}
        everyones, self.waiting = exchange(config, facts, self.waiting), []
        refusal = None
        with scope.edits.lock:
            for method, arguments in (pickle.loads(edit) for own in everyones for edit in own):
                try:
                    getattr(editor, method)(scope, *arguments)()
                except ValueError as error:  # it is so on all ranks, and the rest still apply
                    refusal = refusal or error
        if refusal is not None:
            raise refusal

    def warn_if_waiting(self, moment: str) -> None:
        if self.waiting:
            warnings.warn(
                f"{len(self.waiting)} edits of this rank have not taken effect {moment}. Under "
                "distributed= they wait for loader.sync(), which all ranks must call.",
                stacklevel=3,
            )
