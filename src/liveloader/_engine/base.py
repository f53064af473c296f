from __future__ import annotations

from typing import Protocol, TypeAlias

from .._types import Cursor, Keys, Made

Delivery: TypeAlias = tuple[Made, Keys, int]
"""What was made, the keys of its real rows, and the size that it was padded to."""


class Engine(Protocol):
    """One pass over the data."""

    cursor: Cursor

    def prefetch(self) -> None:
        """Give the workers all the jobs that they may have ahead of time."""

    def next(self) -> Delivery | None:
        """The next result, or None at the end. After an error, the next call goes on."""

    def batches(self) -> int | None:
        """The batches delivered and those to come, if that can be known."""
