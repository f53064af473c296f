"""The kernels of deferred images, loaded by family and checked against the installed Pillow."""

from __future__ import annotations

import types
import warnings
from collections import Counter

from .._kernels.library import load_library
from .._kernels.loading import LOADING
from .._util.stopwatch import LOADING_KERNELS, timed
from .events import FAMILIES, MISSED, REFUSED, WORTH_COMPILING
from .examples import agrees_with_pillow
from .scope import Scope, current

kernels = types.SimpleNamespace()
"""The kernels of the families that have been loaded."""
_usable: dict[str, bool] = {}
_checking: set[str] = set()
_missed: Counter[str] = Counter()


def can_run(scope: Scope, family: str) -> bool:
    """Return whether a family's kernels may be called, loading them if the time has come."""
    scope.counts[family] += 1
    is_usable = _usable.get(family)
    if is_usable is None:
        is_wanted = scope.cache is not None or _missed[family] >= WORTH_COMPILING
        is_usable = load_family(family, may_compile=scope.may_compile and is_wanted)
    if not is_usable:
        scope.counts[(REFUSED if family in _usable else MISSED) + family] += 1
    return is_usable


def load_family(family: str, calls: int = 0, *, may_compile: bool) -> bool:
    """Load a family if it is stored or may be compiled. Pillow has taken `calls` elsewhere."""
    with LOADING:
        if family in _usable or family in _checking:
            return _usable.get(family, True)
        outer, current.scope = current.scope, None
        try:
            is_worth_trying = may_compile or not _missed[family]
            if is_worth_trying and (is_usable := _load(family, may_compile)) is not None:
                _usable[family] = is_usable
        finally:
            current.scope = outer
            _checking.discard(family)
        _missed[family] = max(_missed[family] + 1, calls)
        return _usable.get(family, False)


@timed(LOADING_KERNELS)
def _load(family: str, may_compile: bool) -> bool | None:
    """Return whether the family gives Pillow's bytes, or None if it is not compiled yet."""
    if family != "layout" and not load_family("layout", may_compile=may_compile):
        return _usable.get("layout")
    try:
        loaded = load_library(FAMILIES[family], may_compile=may_compile)
    except Exception as error:
        warnings.warn(
            f"liveloader cannot compile its {family} kernels ({error!r}), so Pillow does their "
            "work. Upgrade liveloader, or use an older Numba.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    if loaded is None:
        return None
    vars(kernels).update(loaded.functions)
    _checking.add(family)
    return agrees_with_pillow(family)
