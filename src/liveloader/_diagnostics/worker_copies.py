"""The probe for large collections of Python objects, of which each worker process gets a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._cloning.upgrading import upgrade
from .._loader.control import LoaderControl
from .object_sizes import collections_in
from .results import Finding
from .target import Target

_LARGE = 50e6
"""The bytes in each worker from which a copy is worth a finding."""
_MAX_NAMED = 3
_REMEDY = (
    "Keep them in a few flat buffers, and delete the original: numbers in a tensor, text in "
    "np.array(texts, dtype=bytes) or an Arrow array, and records in a file that liveloader's "
    "FileDataset maps. An array with dtype=object is copied as a list is."
)


def find_copies(target: Target) -> Iterator[Finding]:
    if not (target.is_torch and (workers := target.loader.num_workers)):
        return
    if target.is_liveloader and not LoaderControl(target.local_copy()).uses_processes():
        return
    found = collections_in({"dataset": target.dataset, "collate_fn": target.loader.collate_fn})
    # Collections often hold the same objects, so their whole sizes do not add up.
    each = max(sum(one.share for one in found), found[0].size) if found else 0
    if each < _LARGE:
        return
    large = [one for one in found if one.size >= found[0].size / 10]
    names = [f"{one.path} ({one.length:,} items, {_spell(one.size)})" for one in large[:_MAX_NAMED]]
    if more := len(large) - len(names):
        names.append(f"{more:,} more")
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    remedy = _REMEDY
    if target.start_method == "fork":
        how = (
            "Reading an object changes its reference count, so a forked worker copies the memory "
            "of all that it reads, and grows as the epoch goes on"
        )
    else:
        how = f"With the start method {target.start_method!r}, each worker unpickles its own copy"
        remedy += " Of the buffers in memory, such workers share only tensors."
    with contextlib.suppress(Exception):  # it may refuse a copy
        if not (target.is_liveloader or LoaderControl(upgrade(target.loader)).uses_processes()):
            remedy += " Or use liveloader's DataLoader, which reads this dataset on threads."
    yield Finding(
        "copied-objects",
        f"There are about {_spell(each)} of Python objects in {listed}. {how}: up to "
        f"{_spell(each * workers)} more with num_workers={workers}.",
        remedy,
    )


def _spell(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{float(f'{size / 1e6:.2g}'):g} MB"
