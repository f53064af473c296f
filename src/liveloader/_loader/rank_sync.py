"""What the ranks of a process group share: a seed, and each other's edits."""

from __future__ import annotations

import contextlib
import pickle
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._edits.editor import detached
from .._engine.base import Progress
from .._plan.orders.identity import IdentityOrder
from .._plan.orders.permutations import draw_seed
from .._types import listed
from .ranks import common_seed, communicates, exchange, facts_of

if TYPE_CHECKING:
    from .loader import DataLoader

_COMPARED_KEYS = 64


class RankSync:
    def __init__(self) -> None:
        self.seed: int | None = None
        """Rank 0's, which takes the place of `seed=` for the order and the fused steps."""
        self.waiting: list[bytes] = []
        """This rank's edits since the last `sync`: a method of the editor, and its arguments."""

    def meet(self, loader: DataLoader[Any], epoch: int) -> None:
        generator = getattr(loader.sampler, "generator", None) or loader.generator
        needs_seed = self.seed is None and loader._options.seed is None
        own = draw_seed(generator) if needs_seed else self.seed
        seed, is_new = exchange(loader, facts_of(loader, epoch), (own, needs_seed))[0]
        self.seed = common_seed(loader, seed) if is_new else seed

    def compare_orders(self, loader: DataLoader[Any], progress: Progress) -> None:
        """A sampler may have a generator of its own, which no seed of ours reaches."""
        assert progress.plan is not None
        order, position = progress.plan.order, progress.cursor.position
        facts: dict[str, Any] = {"the position": position, "the number of steps": None}
        with contextlib.suppress(TypeError):  # it has no length
            facts["the number of steps"] = progress.plan.batches(progress.cursor)
        if isinstance(order, IdentityOrder):
            facts["the labels (a checksum)"] = order.basis().fingerprint
        keys = order.keys(position, position + _COMPARED_KEYS)
        exchange(loader, {**facts, "the sampler's order": repr(list(listed(keys)))})

    def edit(self, loader: DataLoader[Any], method: str, given: Any, *rest: Any) -> None:
        """It is checked at once, even if it has to wait."""
        check = getattr(loader._session.editor, method)
        if not communicates(loader):
            check(loader, given, *rest)()
            return
        given = list(given) if isinstance(given, Iterable) and not hasattr(given, "ndim") else given
        check(loader, given, *rest)
        # Now, so that what cannot be sent fails here, and not while the others wait for it.
        self.waiting.append(pickle.dumps((method, detached((given, *rest), to_cpu=True))))

    def sync(self, loader: DataLoader[Any]) -> None:
        if not communicates(loader):
            return
        session = loader._session
        facts = facts_of(loader, session.epochs.next_epoch)
        place = session.epochs.latest and session.epochs.latest.cursor.position
        everyones = exchange(loader, {**facts, "the position": place}, self.waiting)
        self.waiting = []
        refusal = None
        with loader._options.edits.lock:
            for method, arguments in (pickle.loads(edit) for own in everyones for edit in own):
                try:
                    getattr(session.editor, method)(loader, *arguments)()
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
