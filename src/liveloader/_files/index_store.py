"""The cache folder of index entries and downloaded files, which processes share."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._formats.readers import TEXT_FORMATS, compression_of, format_of
from .._formats.source import Malformed, Parsing, SourceFile, check_size
from . import remote
from .addresses import map_file
from .decoding import Types, decode
from .entries import VERSION, Entry, load_entry
from .file import File

_LEAST_LIMIT = 1 << 30
_MAX_RATIO = 200
_BLOCK = 1 << 20
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}


class Busy(Exception):
    """Another process holds the lock on the cache entry."""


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
        return self._path(file.path, self._options, targets and list(targets.items())) + ".rows"

    def find(self, file: File, targets: Types | None) -> Entry | None:
        return load_entry(self.entry_path(file, targets), file)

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
        with self._with_context(file), self._locked(path, wait):
            if entry := load_entry(path, file):
                return entry
            with _replacing(path) as part, self._staged(file, path, advance) as local:
                source = SourceFile(local, map_file(local), self._parsing, self._limit(file))
                format_name = self._format or format_of(file.name)
                assert format_name is not None
                is_whole = file.size or not compression_of(file.name)
                if not len(source.memory) and not (format_name in TEXT_FORMATS and is_whole):
                    raise Malformed("it is empty, which is not valid in its format.")
                with open(part, "wb", opener=_private) as stream:
                    decode(file, source, format_name, stream, targets, advance)
                file.check()
            if (entry := load_entry(path, file)) is None:
                raise OSError(errno.EIO, "What was written cannot be read back", path)
            return entry

    def copy(self, file: File, *, wait: bool = True) -> str:
        """Return a local path for a `reader`, downloading a remote file with its extensions."""
        if not file.is_remote:
            return file.path
        suffix = re.sub(r"^[^.]+|[^\w.]|_", "", file.name)
        path = self._path(file.path, file.size, file.version) + suffix[-64:]
        if not os.path.exists(path):
            with self._with_context(file), self._locked(path, wait):
                if not os.path.exists(path):
                    with _replacing(path) as part:
                        remote.download(file, part, self._storage_options)
        return path

    def _limit(self, file: File) -> int:
        return self._max_bytes or max(_LEAST_LIMIT, _MAX_RATIO * file.size)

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
    def _staged(self, file: File, path: str, advance: Callable[[int], None]) -> Iterator[str]:
        """Yield the path of a local, decompressed version of the file."""
        local = file.path
        with _temporary(f"{path}.copy") as copy, _temporary(f"{path}.plain") as plain:
            if file.is_remote:
                remote.download(file, local := copy, self._storage_options)
            if library := compression_of(file.name):
                packed = importlib.import_module(library).open(local)
                with packed, open(local := plain, "wb", opener=_private) as unpacked:
                    while data := packed.read(_BLOCK):
                        check_size(unpacked.tell() + len(data), self._limit(file))
                        unpacked.write(data)
                        advance(0)
            yield local

    @contextlib.contextmanager
    def _with_context(self, file: File) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            line = "" if error.line is None else f", line {error.line}"
            raise ValueError(f"{file.path}{line}: {error}") from error.__cause__
        except (Busy, ImportError, MemoryError):
            raise
        except Exception as error:
            code, about = getattr(error, "errno", None), str(getattr(error, "filename", ""))
            in_cache = about.startswith(self.folder) or self.folder.startswith(about or "\0")
            if code in _NO_ROOM or (code and in_cache):
                raise OSError(
                    code,
                    f"{os.strerror(code)}: cannot write the cache of {file.path} in {self.folder}. "
                    "Make room, or choose another folder with cache_dir= or LIVELOADER_CACHE.",
                ) from error
            if code or file.path in "".join([str(error), *getattr(error, "__notes__", ())]):
                raise
            file.check()
            raise ValueError(
                f"{file.path}: it is truncated, damaged or not what its name says "
                f"({type(error).__name__}: {error})"
            ) from error


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def _temporary(path: str) -> Iterator[str]:
    """Delete `path` on exit. Its name is fixed, so a later run cleans up after a killed one."""
    try:
        yield path
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    with _temporary(f"{path}.part") as part:
        yield part
        os.replace(part, path)
