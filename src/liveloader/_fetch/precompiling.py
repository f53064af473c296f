"""`python -m liveloader compile`: compiling and storing every kernel before its first use."""

from __future__ import annotations

import functools
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from .._deferred.events import FAMILIES
from .._files import runs
from .._kernels.folders import PACKAGE_FOLDER, folders, locations
from .._kernels.library import load_library, processor_name
from .._negatives.pool import drawing_kernel
from .._transforms.dense.fused_pass import FusedPass, ramp
from .._transforms.dense.stored import load_taking_kernel
from .._transforms.ragged import kernels as ragged
from .._tree import slices
from .._util.compile_clock import compiling

_TYPE_OF_EACH_SIZE = (torch.uint8, torch.int16, torch.int32, torch.int64)
"""Kernels that only copy values are compiled for a size, and serve all types of that size."""


class CannotStore(RuntimeError):
    """A kernel was compiled, but a later process would not find it."""


def _load_rows() -> None:
    runs.load_kernel()
    load_taking_kernel()


def _load_tables() -> None:
    ragged.tables()
    for dtype in _TYPE_OF_EACH_SIZE:
        ragged.box_filler(dtype.itemsize)


def _load_images() -> None:
    for dtype in _TYPE_OF_EACH_SIZE:
        FusedPass((1, 1, 1), dtype, [], None, None).prepare()
    for dtype in (*_TYPE_OF_EACH_SIZE, torch.float32):  # to which bytes are converted
        FusedPass((1, 1, 1), torch.uint8, [], None, ramp(1).to(dtype)).prepare()


LOADERS: dict[str, Callable[[], object]] = {
    "rows": _load_rows,
    "tables": _load_tables,
    "images": _load_images,
    "negatives": drawing_kernel,
    "sequences.copying": slices.load_kernels,
    "ragged.calls": ragged.call_kernels,
    **{f"ragged.{name}": functools.partial(ragged.load_kernel, name) for name in ragged.KERNELS},
    **{name: functools.partial(load_library, name, may_compile=True) for name in FAMILIES.values()},
}
"""For each module of `_kernels`, a function that loads every signature that is in use."""


def compile_all(say: Callable[[str], object]) -> None:
    """Compile and store the kernels that are not stored yet, and `say` each line of progress."""
    began = time.perf_counter()
    for module, load in LOADERS.items():
        started, before = time.perf_counter(), compiling.spans
        load()
        if not locations or None in locations.values():
            raise CannotStore(
                f"liveloader could not store the kernels of {module!r} in "
                f"{' or '.join(map(str, folders()))}, so each process would compile them again. "
                "Make one of those writable, with some megabytes free. Or set NUMBA_CACHE_DIR to "
                "a folder that is, both for this command and for training."
            )
        taken = f"compiled in {time.perf_counter() - started:.1f} s"
        say(f"  {module:<20}{'already stored' if compiling.spans == before else taken}")
    used = Counter(filter(None, locations.values()))
    say(f"All kernels are ready, after {time.perf_counter() - began:.1f} s.")
    for folder, count in used.items():
        say(f"{count} of them are stored in {folder}{_who_finds(folder)}.")
    say(
        f"They are for this processor ({processor_name()}). On another model, or with another "
        "version of Python, NumPy, Numba or liveloader, they may have to be compiled again."
    )


def _who_finds(folder: Path) -> str:
    if folder == PACKAGE_FOLDER:
        return ""
    if (chosen := os.environ.get("NUMBA_CACHE_DIR")) and folder.parent == Path(chosen):
        return ", where they are found while NUMBA_CACHE_DIR is the same"
    return (
        ", where other users do not look. To share them, run this as a user who can write to "
        "the package, or set NUMBA_CACHE_DIR both for this command and for training"
    )
