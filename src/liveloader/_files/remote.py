"""Listing and downloading remote files through fsspec."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import IO, Any

from .._formats.source import optional_import
from .._types import T
from .._util.messages import add_note
from .file import File
from .names import ignoring_case, is_wanted

_RETRY_DELAYS = (0.2, 1.0, 4.0)
"""The seconds to wait before each retry."""
_NOT_RETRIED = (FileNotFoundError, PermissionError, ImportError, TypeError, ValueError)
_VERSIONS = (
    "ETag",
    "etag",
    "CRC",
    "mtime",
    "LastModified",
    "last_modified",
    "Last-Modified",
    "created",
)


def files_at(
    url: str, is_data: Callable[[str], bool], options: Mapping[str, Any]
) -> tuple[list[File], bool]:
    """Return the data files at a URL, and whether the URL matches anything at all."""
    system, path = _open(url, options)
    first, chained, rest = url.partition("::")
    # What fsspec strips, such as a host, is part of a file's address.
    own = first if not path.strip("/") else first.rstrip("/")
    prefix = own.removesuffix(path.rstrip("/")) if own.endswith(path.rstrip("/")) else None
    wildcards = "[*]" if first.startswith("http") else "[*?]"

    def listing() -> tuple[dict[str, Any], bool]:
        system.invalidate_cache()
        matches = {} if re.search(wildcards, path) else _named(system, path)
        if not matches and re.search(rf"{wildcards}|\[", path):
            matches = system.glob(ignoring_case(path), detail=True)
            matches = {name: matches[name] for name in matches if is_wanted(name, path)}
        found = {}
        for name, info in matches.items():
            if info["type"] == "directory":
                inside = system.find(name, detail=True)
                found.update({n: inside[n] for n in inside if is_data(n[len(name) :].lstrip("/"))})
            else:
                found[name] = system.info(name) if info.get("size") is None else info
        return found, bool(matches)

    def address(name: str) -> str:
        whole: str = system.unstrip_protocol(name) if prefix is None else prefix + name
        return whole + chained + rest

    found, exists = _with_retries(listing, f"listing {url}")
    return [_file(address(name), info) for name, info in found.items()], exists


def _named(system: Any, path: str) -> dict[str, Any]:
    try:
        return {path: system.info(path) if path.strip("/") else {"type": "directory"}}
    except FileNotFoundError as error:
        # Over HTTP, fsspec says this of any failure.
        if error.__cause__ is not None and getattr(error.__cause__, "status", 404) >= 429:
            raise error.__cause__ from None
        return {}


def read(file: File, start: int, stop: int, options: Mapping[str, Any]) -> bytes:
    """Return a small range of a file's bytes."""
    system, path = _open(file.path, options)
    return _with_retries(lambda: system.cat_file(path, start, stop), f"reading {file.path}")


def fetch(
    file: File,
    ranges: Sequence[tuple[int, int]] | None,
    stream: IO[bytes],
    options: Mapping[str, Any],
) -> None:
    """Write ranges of a file's bytes back to back, or all of it. Raise if it has changed."""
    for start, stop in ranges or [(0, file.size)]:
        stream.write(read(file, start, stop, options))


def download(file: File, destination: str, options: Mapping[str, Any]) -> None:
    system, path = _open(file.path, options)

    def copy_if_unchanged() -> bool:
        system.invalidate_cache(path)
        system.get_file(path, destination)
        now = _file(file.path, system.info(path))
        # Versions of different kinds, such as an ETag and an mtime, cannot be compared.
        is_comparable = now.version.partition("=")[0] == file.version.partition("=")[0]
        if now.size != file.size or (is_comparable and now.version != file.version):
            return False
        if file.size >= 0 and (size := os.path.getsize(destination)) != file.size:
            raise OSError(f"{size:,} of its {file.size:,} bytes arrived")
        return True

    if not _with_retries(copy_if_unchanged, f"copying {file.path}"):
        raise file.changed()


def _open(url: str, options: Mapping[str, Any]) -> Any:
    return optional_import("fsspec", "Reading a URL").core.url_to_fs(url, **options)


def _file(url: str, info: Mapping[str, Any]) -> File:
    """Build a `File` from fsspec's info. Without a version it gets a random one, so never stale."""
    version = uuid.uuid4().hex
    if key := next(filter(info.get, _VERSIONS), None):
        value = info[key].timestamp() if isinstance(info[key], datetime) else info[key]
        version = f"{key}={round(value, 6) if isinstance(value, float) else value}"
    size = info.get("size")
    return File(url, -1 if size is None else size, version, is_remote=True)


def _with_retries(action: Callable[[], T], doing: str) -> T:
    waits = iter(_RETRY_DELAYS)
    while True:
        try:
            return action()
        except Exception as error:
            if isinstance(error, _NOT_RETRIED) or (wait := next(waits, None)) is None:
                add_note(error, f"Raised while {doing}.")
                raise
            time.sleep(wait)
