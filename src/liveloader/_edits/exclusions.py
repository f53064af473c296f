"""The excluded indices, for readers to whom a change of them is costly and other edits are not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._types import Integers
from .changes import Derived
from .store import Edits


class ExcludedIndices:
    """The indices that were excluded at one moment, in ascending order."""

    def __init__(self, indices: Integers) -> None:
        self.indices = indices


ExcludedT = TypeVar("ExcludedT", bound=ExcludedIndices)


class LiveExclusions(Derived[ExcludedT]):
    """The current exclusions, which stay one object through edits of other kinds."""

    def __init__(self, make: Callable[[Integers], ExcludedT]) -> None:
        self._make = make

    def _compute(self, edits: Edits) -> ExcludedT:
        if (latest := self._latest) is None:
            return self._make(np.sort(edits.excluded()))
        changes = edits.changes_since(latest[1])[1] if latest[0] is edits else None
        if changes is not None and not any(changes.values()):
            return latest[2]
        indices = np.sort(edits.excluded())
        return latest[2] if np.array_equal(indices, latest[2].indices) else self._make(indices)
