"""The cache folder of index entries and downloaded files, which processes share."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from .._formats.readers import REVISIONS, format_of
from .._formats.source import Parsing
from . import remote
from .decoding import Types, decode
from .entries import VERSION, Entry, entry_of, load_entry, read_index
from .file import File
from .replacing import names_of, remove, replace
from .staging import Busy, decoded_limit, naming_errors, private, source_of, staged, temporary


def default_folder() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.environ.get("LIVELOADER_CACHE") or os.path.join(caches, "liveloader")


class IndexStore:
    def __init__(
        self,
        folder: str,
        parsing: Parsing,
        format_name: str | None,
        max_bytes: int | None,
        storage_options: Mapping[str, Any],
    ) -> None:
        self.folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), f"files-v{VERSION}")
        self._parsing, self._format, self._max_bytes = parsing, format_name, max_bytes
        self._storage_options = storage_options
        options = dataclasses.asdict(parsing)
        if parsing.dtype is None:  # so that entries made before this option keep their names
            del options["dtype"]
        self._options = json.dumps([format_name, options])

    def entry_name(self, file: File, targets: Types | None) -> str:
        """Return an entry's hash. It omits the file's version, so new entries replace stale."""
        return _hash(file.path, self._options, targets and list(targets.items()), *file.partition)

    def entry_path(self, file: File, targets: Types | None) -> str:
        return os.path.join(self.folder, f"{self.entry_name(file, targets)}.rows")

    @property
    def format_name(self) -> str | None:
        """The format of all files, or None if their extensions tell it."""
        return self._format

    def _format_of(self, file: File) -> str:
        name = self._format or format_of(file.name)
        assert name is not None
        return name

    def revision_of(self, file: File) -> int:
        return REVISIONS.get(self._format_of(file), 0)

    def find(self, file: File, targets: Types | None) -> Entry | None:
        paths, revision = names_of(self.entry_path(file, targets)), self.revision_of(file)
        return next(filter(None, (load_entry(path, file, revision) for path in paths)), None)

    def make(
        self,
        file: File,
        targets: Types | None,
        advance: Callable[[int], None] = lambda rows: None,
        *,
        wait: bool = True,
    ) -> Entry:
        """Return a file's entry, building it if needed. `targets` override the inferred types."""
        path = self.entry_path(file, targets)
        with naming_errors(file, self.folder), self.locked(path, wait):
            if entry := self.find(file, targets):
                return entry
            with temporary(f"{path}.part") as part:
                with open(part, "w+b", opener=private) as stream:
                    self.write(file, targets, stream, path, advance)
                    # After a power cut, a whole index must not point at values that were lost.
                    if (index := read_index(stream)) and index.contents["data"]:
                        os.fsync(stream.fileno())
                if index is None:
                    raise OSError(errno.EIO, "What was written cannot be read back", path)
                return entry_of(index.contents, replace(part, path), index.size, index.checksum)

    def write(
        self,
        file: File,
        targets: Types | None,
        stream: IO[bytes],
        locked: str,
        advance: Callable[[int], None],
    ) -> None:
        """Write a file's entry to `stream`. Staged copies are named after the path `locked`."""
        name, limit = self._format_of(file), decoded_limit(file, self._max_bytes)
        with staged(file, name, locked, limit, self._storage_options, advance) as plain:
            source = source_of(file, name, plain, self._parsing, limit)
            try:
                decode(file, source, name, stream, targets, advance)
            finally:
                del source  # Windows cannot delete a staged copy while it is mapped
        stream.flush()
        file.check()

    def copy(self, file: File, *, wait: bool = True) -> str:
        """Return a local path for a `reader`, downloading a remote file with its extensions.

        A URL has a folder of its own, in which a new version deletes the others.
        """
        if not file.is_remote:
            return file.path
        suffix = re.sub(r"^[^.]+|[^\w.]|_", "", file.name)
        folder = os.path.join(self.folder, f"{_hash(file.path)}.copies")
        path = os.path.join(folder, name := _hash(file.size, file.version) + suffix[-64:])
        if not os.path.exists(path):
            with naming_errors(file, self.folder), self.locked(folder, wait):
                if not os.path.exists(path):
                    os.makedirs(folder, 0o700, exist_ok=True)
                    with temporary(f"{path}.part") as part:
                        remote.download(file, part, self._storage_options)
                        os.replace(part, path)
                    for other in set(os.listdir(folder)) - {name}:
                        remove(os.path.join(folder, other))
        return path

    @contextlib.contextmanager
    def locked(self, path: str, wait: bool) -> Iterator[None]:
        """Hold a path's file lock, which the system releases if the process is killed."""
        import filelock

        os.makedirs(self.folder, 0o700, exist_ok=True)
        try:
            lock = filelock.FileLock(f"{path}.lock", mode=0o600).acquire(blocking=wait)
        except filelock.Timeout:
            raise Busy from None
        with lock:
            yield


def _hash(*key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
