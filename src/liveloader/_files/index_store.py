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
from typing import Any

from .._formats.readers import REVISIONS, format_of
from .._formats.source import Parsing
from . import remote
from .decoding import Types, decode
from .entries import VERSION, Entry, load_entry
from .file import File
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

    def _path(self, *key: Any) -> str:
        return os.path.join(self.folder, hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32])

    def entry_path(self, file: File, targets: Types | None) -> str:
        """Return an entry's path. It omits the file's version, so new entries replace stale."""
        key = [file.path, self._options, targets and list(targets.items())]
        return self._path(*key, *file.partition) + ".rows"

    def _format_of(self, file: File) -> str:
        name = self._format or format_of(file.name)
        assert name is not None
        return name

    def _load(self, path: str, file: File) -> Entry | None:
        return load_entry(path, file, REVISIONS.get(self._format_of(file), 0))

    def find(self, file: File, targets: Types | None) -> Entry | None:
        return self._load(self.entry_path(file, targets), file)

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
        with naming_errors(file, self.folder), self._locked(path, wait):
            if entry := self._load(path, file):
                return entry
            name, limit = self._format_of(file), decoded_limit(file, self._max_bytes)
            local = staged(file, name, path, limit, self._storage_options, advance)
            with _replacing(path) as part, local as plain:
                source = source_of(file, name, plain, self._parsing, limit)
                with open(part, "wb", opener=private) as stream:
                    decode(file, source, name, stream, targets, advance)
                file.check()
            if (entry := self._load(path, file)) is None:
                raise OSError(errno.EIO, "What was written cannot be read back", path)
            return entry

    def copy(self, file: File, *, wait: bool = True) -> str:
        """Return a local path for a `reader`, downloading a remote file with its extensions."""
        if not file.is_remote:
            return file.path
        suffix = re.sub(r"^[^.]+|[^\w.]|_", "", file.name)
        path = self._path(file.path, file.size, file.version) + suffix[-64:]
        if not os.path.exists(path):
            with naming_errors(file, self.folder), self._locked(path, wait):
                if not os.path.exists(path):
                    with _replacing(path) as part:
                        remote.download(file, part, self._storage_options)
        return path

    @contextlib.contextmanager
    def _locked(self, path: str, wait: bool) -> Iterator[None]:
        """Hold an entry's file lock, which the system releases if the process is killed."""
        import filelock

        os.makedirs(self.folder, 0o700, exist_ok=True)
        try:
            lock = filelock.FileLock(f"{path}.lock", mode=0o600).acquire(blocking=wait)
        except filelock.Timeout:
            raise Busy from None
        with lock:
            yield


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    with temporary(f"{path}.part") as part:
        yield part
        os.replace(part, path)
