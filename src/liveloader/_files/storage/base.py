"""What listing and reading need of a storage, and how a file's version is told."""

from __future__ import annotations

import abc
from collections.abc import Generator, Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

from ..file import File

Chunks: TypeAlias = Generator[tuple[int, bytes], None, None]
"""Consecutive bytes of a file, each part with its offset."""
CHUNK_SIZE = 1 << 20
HASHED = "sha256="
"""How the version of a file begins whose storage tells none: it is a hash of its first bytes."""
_VERSION_KEYS = (
    *("ETag", "etag", "CRC", "mtime", "LastModified", "last_modified", "Last-Modified", "created"),
    *("blob_id", "xet_hash", "sha", "hex", "generation", "md5Hash", "Content-MD5", "Digest"),
    *("checksum", "modify", "modified", "modificationTime", "updated"),
)
"""What file systems call a version. Cache entries hold the first that is present, so add last."""


class Status(NamedTuple):
    """What a storage says of a name."""

    size: int = -1
    """The number of bytes, or -1 if it is not told."""
    facts: Mapping[str, Any] = {}
    """fsspec's info, or a reply's headers."""
    is_folder: bool = False

    def version(self) -> str:
        """Return the version as `key=value`, or "" if there is none."""
        return next(filter(None, map(self._spelled, _VERSION_KEYS)), "")

    def check(self, file: File) -> None:
        """Raise if this is known to be of another version than `file`."""
        # Versions of different kinds, such as an ETag and an mtime, cannot be compared.
        version = self._spelled(file.version.partition("=")[0]) or file.version
        # A proxy may mark an ETag as weak in one reply and not in the next.
        is_same = version.replace("=W/", "=") == file.version.replace("=W/", "=")
        if not is_same or (self.size != file.size and min(self.size, file.size) >= 0):
            raise file.changed()

    def _spelled(self, key: str) -> str:
        if not (value := self.facts.get(key)):
            return ""
        value = value.timestamp() if isinstance(value, datetime) else value
        return f"{key}={round(value, 6) if isinstance(value, float) else value}"


class Storage(abc.ABC):
    """The storage behind one URL. Nothing here is retried, and errors may hold secrets."""

    path: str
    """The URL as a name in this storage. Names are separated by "/"."""
    wildcards = "*?["
    is_thread_safe = False
    checks_replies = False
    """Whether `chunks` raises for another version by itself, with no further request."""

    @property
    def is_concurrent(self) -> bool:
        """Whether several threads gain by reading ranges of one file."""
        return self.is_thread_safe

    @abc.abstractmethod
    def address(self, name: str) -> str:
        """Return the URL of a name, with the credentials of this one."""

    def spelling(self, name: str) -> str:
        """Return a name as it is spelled in a folder."""
        return name

    @abc.abstractmethod
    def status(self, name: str) -> Status | None:
        """Ask for a name's status, which is None if it does not exist."""

    @abc.abstractmethod
    def children(self, folder: str) -> dict[str, Status | None]:
        """List a folder. A file's status is None if the listing does not tell it."""

    def descendants(self, folder: str, prefix: str) -> dict[str, Status | None] | None:
        """List the files at any depth that start with `folder/prefix`, if one listing does that."""
        return None

    @abc.abstractmethod
    def chunks(self, file: File, start: int, stop: int | None) -> Chunks:
        """Yield the bytes of a range of `path`. They may begin earlier, and end elsewhere.

        `stop` is None if the size of the file is not known.
        """
