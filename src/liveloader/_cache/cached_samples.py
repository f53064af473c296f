"""Caching whole samples, for pipelines that run sample by sample."""

from __future__ import annotations

import hashlib
import warnings
from typing import Any

from .._types import CacheableWork, CacheProvider
from .._util.rng import global_draws
from .codec import Unpackable, pack, unpack
from .fingerprints import Fingerprint


class CachedSamples:
    """A function that gives `work.finish(work.read(index))`, from the cache where it can."""

    def __init__(self, work: CacheableWork, cache: CacheProvider) -> None:
        self._work, self._fingerprint = work, Fingerprint(work.depends_on)
        self._namespace = cache.namespace(f"samples {self._fingerprint.digest}")
        self._is_usable = True

    def __call__(self, index: Any) -> Any:
        read, finish, identify, _ = self._work
        if not self._is_usable:
            return finish(read(index))
        source = read(index) if identify is None else None

        def make() -> Any:
            return finish(source if identify is None else read(index))

        try:
            identity = _by_content(index, source) if identify is None else identify(index)
        except Unpackable as kind:
            self._stop_caching(f"a sample holds {kind}")
            return make()
        if (data := self._namespace.get(*identity)) is not None:
            return unpack(data)
        if self._namespace.is_full:
            return make()
        before = global_draws()
        sample, holds = self._fingerprint.run(make)
        try:
            if global_draws() != before or self._fingerprint.draws:
                self._stop_caching("what was declared deterministic draws random numbers")
            elif holds:
                self._namespace.put(*identity, pack(sample))
        except Unpackable as kind:
            self._stop_caching(f"a sample holds {kind}")
        return sample

    def _stop_caching(self, reason: str) -> None:
        self._is_usable = False
        warnings.warn(f"These samples are not cached, because {reason}.", stacklevel=2)


def _by_content(index: Any, sample: Any) -> tuple[str, str]:
    return repr(index), hashlib.sha256(pack(sample).data).hexdigest()
