"""How a state recognises the sampler that `set_sampler` gave, which it cannot hold."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from torch import Tensor

from .._compat.frames import warn_caller
from .._plan.sampler_state import is_plain_sampler, rank_of
from .._plan.samplers import as_planned
from .._util.arrays import numbers_of
from .._util.keys import as_indices


class SamplerDescriptions:
    """Describes a loader's sampler in plain values, and compares it with a saved description."""

    def __init__(self) -> None:
        self.is_sampler_set = False
        """Whether the sampler may be another than the one that the program begins with."""
        self._described: tuple[Any, object, dict[str, Any]] | None = None

    def of(self, sampler: Any, version: object) -> dict[str, Any]:
        """Return a description, cached for each `version` since Accelerate saves at each batch."""
        if (
            self._described is None
            or self._described[0] is not sampler
            or self._described[1] != version
        ):
            self._described = sampler, version, _describe(sampler)
        return self._described[2]

    def difference(self, saved: dict[str, Any] | None, sampler: Any) -> str | None:
        """Name the sampler that was saved, if it is known to be another than this one."""
        if saved is None:
            return None
        own = _describe(sampler)
        if saved["kind"] != own["kind"]:
            return f"a {saved['kind']}, and this loader has a {own['kind']}"
        # Ranks may each have their own indices, and load one rank's state.
        if saved["rank"] in (None, own["rank"]) and saved["checksum"] != own["checksum"]:
            return f"a {saved['kind']} of other indices, weights or labels than this loader's"
        return None

    def warn_unless_same(self, saved: dict[str, Any] | None, sampler: Any) -> None:
        if (other := self.difference(saved, sampler)) is not None:
            warn_caller(
                f"The loaded state was saved after set_sampler with {other}. A state holds no "
                "sampler, so call set_sampler again to go on with that one."
            )


def _describe(sampler: Any) -> dict[str, Any]:
    return {
        "kind": type(sampler).__name__,
        "rank": rank_of(sampler),
        "checksum": zlib.crc32(_contents(sampler)),
    }


def _contents(sampler: Any) -> bytes:
    """Return what a sampler draws from, if that shows. Any other is checked by its replay."""
    if (planned := as_planned(sampler)) is not None:
        labels = getattr(planned, "_labels", None)
        return labels.tobytes() if labels is not None and not labels.dtype.hasobject else b""
    if not is_plain_sampler(sampler):
        return b""
    weights = getattr(sampler, "weights", None)
    if isinstance(weights, Tensor):
        return numbers_of(weights).tobytes() + ascii(len(sampler)).encode()
    indices = as_indices(getattr(sampler, "indices", sampler))
    return np.int64(len(sampler)).tobytes() if indices is None else indices.tobytes()
