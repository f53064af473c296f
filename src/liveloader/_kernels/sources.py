"""The hash by which stored machine code is known to come from today's kernels."""

from __future__ import annotations

import hashlib
import importlib.resources
import pickle

from .._compat.numba import NO_RUNTIME
from . import codes

_IMPORTED = {"ragged": ("jpeg", "planar")}
"""The other folders of kernels from which a folder imports."""


def hash_sources(module: str) -> bytes:
    """Hash the common sources and those that `module` may use. Return nothing if none is there."""
    own = module.rpartition(".")[0] or __package__
    others = (f"{__package__}.{name}" for name in _IMPORTED.get(own.rpartition(".")[2], ()))
    packages = {__package__, own, *others}
    files = (file for package in packages for file in importlib.resources.files(package).iterdir())
    texts = sorted((file.name, file.read_bytes()) for file in files if file.name.endswith(".py"))
    # `codes` is imported long before the rest, and the package may have been upgraded since.
    constants = [(name, value) for name, value in vars(codes).items() if name.isupper()]
    inputs = pickle.dumps((texts, repr(constants), NO_RUNTIME))
    return hashlib.sha256(inputs).digest() if texts else b""
