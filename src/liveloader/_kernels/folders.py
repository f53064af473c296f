"""The folders of compiled kernels. All are read, and the first that allows it is written to.

So kernels that were compiled into a container image serve any user, on a read-only file system too.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_HASH_SIZE = hashlib.sha256().digest_size
PACKAGE_FOLDER = Path(__file__).with_name("__pycache__")
locations: dict[str, Path | None] = {}
"""The folder of each file that this process has asked for, or None while it is not stored."""


def folders() -> list[Path]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = [PACKAGE_FOLDER, Path(home, "numba", "liveloader")]
    if not (chosen := os.environ.get("NUMBA_CACHE_DIR")):
        return usual
    folder = Path(chosen, "liveloader")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return [folder]
    return [folder, *usual]


def read_code(name: str, sources: bytes) -> bytes | None:
    """Return the code in a file, unless that is missing, damaged or made from other `sources`."""
    locations[name] = None
    for folder in folders() if sources else ():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:_HASH_SIZE] == _checksum(name, sources, code := stored[_HASH_SIZE:]):
                locations[name] = folder
                return code
    return None


def write_code(name: str, sources: bytes, code: bytes) -> None:
    """Replace a file atomically, if there is any folder that takes it."""
    for folder in folders() if sources else ():
        partial = folder / f"{name}.{uuid.uuid4().hex[:16]}.tmp"
        with contextlib.suppress(OSError):  # the folder is read-only, or the disk is full
            folder.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(_checksum(name, sources, code) + code)
                os.replace(partial, folder / name)
                locations[name] = folder
                return
            finally:
                partial.unlink(missing_ok=True)


def _checksum(name: str, sources: bytes, code: bytes) -> bytes:
    return hashlib.sha256(sources + name.encode() + code).digest()
