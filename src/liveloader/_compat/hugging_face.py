"""The private names of Hugging Face `datasets`."""

from __future__ import annotations

from typing import Any

from .versions import obstacle


def why_no_indices(dataset: Any) -> str | None:
    """Return why `indices_of` cannot be used, or None."""
    return obstacle("datasets", dataset, "_indices")


def indices_of(dataset: Any) -> Any:
    """Return the table of row numbers that `select`, `shuffle` or `filter` left, or None."""
    return dataset._indices
