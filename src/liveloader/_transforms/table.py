"""The table of known transforms, and the questions that it answers."""

from __future__ import annotations

from typing import Any

from .._tree.identify import Unrecognised
from .containers import flatten
from .frontends.dense_rules import converts
from .frontends.ragged_rules import why_unfused
from .identify import library_name

_FIXED = {"Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "FiveCrop", "TenCrop"}


def is_conversion(transform: Any) -> bool:
    return converts(transform)


def why_no_kernel(transform: Any) -> str | None:
    return why_unfused(transform)


def is_deterministic(transform: Any) -> bool:
    """Return whether a transform is a library's that is never random, or is registered as such."""
    try:
        known = flatten(transform, translated=True)
        return all(converts(own) or library_name(own).rpartition(".")[2] in _FIXED for own in known)
    except Unrecognised:
        return False
