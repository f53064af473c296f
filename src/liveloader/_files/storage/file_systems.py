"""Any of fsspec's file systems as a storage, and the local disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any

from ..._formats.source import optional_import
from ..file import File
from .async_replies import read_on_loop
from .base import CHUNK_SIZE, Chunks, Status, Storage
from .retries import is_absence

_REQUEST_SIZE = 8 << 20
"""The bytes to ask for at a time where a reply cannot be read as it arrives."""
_FLAT_PROTOCOLS = {"s3", "gcs", "hf"}
"""Those that list any depth in one go, and raise if that fails. fsspec's own `find` does not."""
_KEPT_ALIVE: set[Any] = set()
"""Freeing a parent's session after a fork would take its sockets out of their shared epoll set."""


def file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, for this thread and process, and the path in it."""
    system, path = optional_import("fsspec", "Reading a URL").core.url_to_fs(url, **options)
    if system.async_impl:
        _KEPT_ALIVE.add(system)
    return system, path


class FsspecStorage(Storage):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._system, self.path = file_system(url, options)
        protocols = self._system.protocol
        self._protocols = {protocols} if isinstance(protocols, str) else set(protocols)
        self.checks_replies = "s3" in self._protocols and hasattr(self._system, "call_s3")
        # The others may have one connection, or one position in an archive.
        self.is_thread_safe = bool(self._system.async_impl)
        first, chained, rest = url.partition("::")
        self._chain = chained + rest
        # What fsspec strips, such as a host, is part of a file's address.
        own, path = first.rstrip("/") if self.path.strip("/") else first, self.path.rstrip("/")
        self._prefix = own.removesuffix(path) if own.endswith(path) else None

    def address(self, name: str) -> str:
        whole = self._system.unstrip_protocol(name) if self._prefix is None else self._prefix + name
        return f"{whole}{self._chain}"

    def status(self, name: str) -> Status | None:
        if not name.strip("/"):
            return Status(is_folder=True)
        self._system.invalidate_cache(name)
        try:
            return _status(self._system.info(name))
        except FileNotFoundError as error:
            if is_absence(error):
                return None
            raise

    def children(self, folder: str) -> dict[str, Status | None]:
        self._system.invalidate_cache(folder)
        return _statuses(self._system.ls(folder, detail=True), folder)

    def descendants(self, folder: str, prefix: str) -> dict[str, Status | None] | None:
        if not (self._protocols & _FLAT_PROTOCOLS and folder) or (
            prefix and "hf" in self._protocols
        ):
            return None
        self._system.invalidate_cache()
        found = self._system.find(folder, detail=True, **{"prefix": prefix} if prefix else {})
        return _statuses(found.values(), folder)

    def chunks(self, file: File, start: int, stop: int | None) -> Chunks:
        system, base = self._system, optional_import("fsspec", "Reading a URL").AbstractFileSystem
        if self.checks_replies and stop is not None:
            yield from self._object_chunks(file, start, stop)
        elif stop is None or (type(system).cat_file is base.cat_file and not system.async_impl):
            # That `cat_file` opens the file anew, so it unpacks an archive's member from its start.
            with system.open(self.path, "rb", cache_type="none") as stream:
                yield from _stream_chunks(stream, start, stop, _REQUEST_SIZE)
        else:
            while start < stop and (
                data := system.cat_file(
                    self.path, start=start, end=min(stop, start + _REQUEST_SIZE)
                )
            ):
                yield start, data
                start += len(data)

    def _object_chunks(self, file: File, start: int, stop: int) -> Chunks:
        """Read from S3 in one request, whose reply tells the version. `cat_file` drops that."""
        system = self._system
        bucket, key, version = system.split_path(self.path)
        asked = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        asked.update(system.req_kw, **{"VersionId": version} if version else {})
        try:
            reply = system.call_s3("get_object", **asked)
        except OSError as error:
            answer = getattr(error.__cause__, "response", None) or {}
            if answer.get("Error", {}).get("Code") == "InvalidRange":
                raise file.changed() from None
            raise
        try:
            size = reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"]
            Status(int(size), reply).check(file)
            start = start if "ContentRange" in reply else 0
            while data := read_on_loop(system.loop, reply["Body"], CHUNK_SIZE):
                yield start, data
                start += len(data)
        finally:
            system.loop.call_soon_threadsafe(reply["Body"].close)


def local_chunks(file: File, start: int, stop: int | None) -> Chunks:
    with open(file.path, "rb", buffering=0) as stream:
        yield from _stream_chunks(stream, start, stop, CHUNK_SIZE)


def _stream_chunks(stream: IO[bytes], start: int, stop: int | None, size: int) -> Chunks:
    if start:
        stream.seek(start)
    while start != stop and (
        data := stream.read(size if stop is None else min(size, stop - start))
    ):
        yield start, data
        start += len(data)


def _status(info: Mapping[str, Any]) -> Status:
    size = info.get("size")
    return Status(-1 if size is None else int(size), info, info["type"] == "directory")


def _statuses(infos: Any, folder: str) -> dict[str, Status | None]:
    found: dict[str, Status | None] = {}
    for info in infos:
        # An object whose key ends in "/" only marks a folder.
        is_marker = info["name"].endswith("/") and info["type"] != "directory"
        if (name := info["name"].rstrip("/")).strip("/") != folder.strip("/") and not is_marker:
            status = _status(info)
            found[name] = status if status.is_folder or status.size >= 0 else None
    return found
