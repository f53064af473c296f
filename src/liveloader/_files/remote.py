"""Reading ranges of a source file's bytes, all of one version, and going on after failures."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any

from .._formats.source import Malformed
from .daemons import in_daemon
from .file import File
from .storage.base import HASHED, Chunks, Storage
from .storage.file_systems import local_chunks
from .storage.opening import storage_of
from .storage.retries import is_absence, with_retries

_Span = tuple[int, int]
_END = sys.maxsize
"""Stands for the end of a file whose size is not told."""
_AHEAD = 8
_HELD_BYTES = 4 << 20
"""Requests up to this size are made ahead, and held in memory until their turn."""
_FREE_GAP, _GAP_SHARE, _LARGEST_GAP = 512, 16, 1 << 18
"""One request spans a gap that costs no more than headers do, or a small share of what follows."""


def read(file: File, start: int, stop: int, options: Mapping[str, Any]) -> bytes:
    """Return a small range of a file's bytes, or fewer where the file ends."""
    stop, stream = stop if file.size < 0 else min(stop, file.size), io.BytesIO()
    fetch(file, [(min(start, stop), stop)], stream, options)
    return stream.getvalue()


def download(file: File, destination: str, options: Mapping[str, Any]) -> None:
    with open(destination, "wb") as stream:
        fetch(file, None, stream, options)


def fetch(
    file: File, ranges: Sequence[_Span] | None, stream: IO[bytes], options: Mapping[str, Any]
) -> None:
    """Write ranges of a file's bytes back to back, or with None all of it.

    Raises `file.changed()` if the source has another version, perhaps only after the last write.
    So after any error, what was written is to be thrown away.
    """
    whole = [(0, _END if file.size < 0 else file.size)]
    if not (requests := _requests(file, whole if ranges is None else ranges)):
        return
    storage = None
    if file.is_remote:
        url = file.secret_url or file.path
        storage = with_retries(lambda: storage_of(url, options), "read", url, file.path)

    def held(spans: list[_Span]) -> io.BytesIO:
        with contextlib.closing(_Reader(file, storage)) as own:
            own.copy(spans, (buffer := io.BytesIO()).write)
        return buffer

    submitted = 0
    ahead: dict[int, Future[io.BytesIO]] = {}
    with contextlib.closing(_Reader(file, storage)) as reader:
        for number, spans in enumerate(requests):
            # A server is known to take ranges only after it has answered one.
            if len(requests) > 1 and storage and storage.is_concurrent and file.size >= 0:
                stop = min(number + 1 + _AHEAD, len(requests))
                for later in range(max(number + 1, submitted), submitted := stop):
                    if requests[later][-1][1] - requests[later][0][0] <= _HELD_BYTES:
                        ahead[later] = in_daemon(
                            functools.partial(held, requests[later]), "liveloader-ranges"
                        )
            if future := ahead.pop(number, None):
                stream.write(future.result().getvalue())
            else:
                reader.copy(spans, stream.write)
        reader.check_version()


def _requests(file: File, ranges: Sequence[_Span]) -> list[list[_Span]]:
    """Group ranges that follow each other closely, each group for one request."""
    requests: list[list[_Span]] = []
    for start, stop in ranges:
        start, stop = int(start), int(stop)
        if not 0 <= start <= stop <= (_END if file.size < 0 else file.size):
            raise Malformed(
                f"it refers to the bytes {start:,} to {stop:,}, which it does not have."
            )
        if start == stop:
            continue
        allowed = max(_FREE_GAP, min((stop - start) // _GAP_SHARE, _LARGEST_GAP))
        if requests and 0 <= start - requests[-1][-1][1] <= allowed:
            requests[-1].append((start, stop))
        else:
            requests.append([(start, stop)])
    return requests


class _Reader:
    """One thread's place in a file. A reply serves for as long as it holds the next bytes.

    So a server that ignores `Range` sends the file once for all ranges that are in order.
    """

    def __init__(self, file: File, storage: Storage | None) -> None:
        self._file, self._storage, self._url = file, storage, file.secret_url or file.path
        self._chunks: Chunks | None = None
        self._offset, self._data, self._has_copied = 0, b"", False

    def copy(self, spans: list[_Span], write: Callable[[Any], object]) -> None:
        for position, stop in spans:
            while position < stop:
                # Each chunk has all attempts anew, so only failures in a row end a download.
                attempt = functools.partial(self._advance_to, position, spans[-1][1])
                if not with_retries(attempt, "read", self._url, self._file.path):
                    return
                part = memoryview(self._data)[position - self._offset : stop - self._offset]
                write(self._data if len(part) == len(self._data) else part)
                position, self._has_copied = position + len(part), True

    def check_version(self) -> None:
        with_retries(self._check_version, "read", self._url, self._file.path)

    def close(self) -> None:
        chunks, self._chunks, self._offset, self._data = self._chunks, None, 0, b""
        if chunks:
            chunks.close()

    def _advance_to(self, position: int, stop: int) -> bool:
        """Get the chunk that holds `position`. Return False if a file of unknown size ends."""
        if position < self._offset:
            self.close()
        is_new = False
        try:
            while position >= self._offset + len(self._data):
                if self._chunks is None:
                    self._chunks, is_new = self._open(position, stop), True
                if chunk := next(self._chunks, None):
                    self._offset, self._data = chunk
                elif self._file.size < 0:
                    return False
                elif is_new:
                    raise ConnectionError(f"{position:,} of its {self._file.size:,} bytes arrived")
                else:
                    self.close()
        except Exception as error:
            self.close()
            if is_absence(error):
                raise self._file.changed("was removed") from None
            self._check_version()
            if self._has_copied and self._file.size < 0 and self._file.version.startswith(HASHED):
                raise ValueError(
                    f"its server tells no size or version to go on with, after {error!r}"
                ) from None
            raise
        return True

    def _open(self, start: int, stop: int) -> Chunks:
        chunks = self._storage.chunks if self._storage else local_chunks
        return chunks(self._file, start, stop if self._file.size >= 0 else None)

    def _check_version(self) -> None:
        if self._storage is None:
            self._file.check()
        elif not self._storage.checks_replies:
            if (status := self._storage.status(self._storage.path)) is None:
                raise self._file.changed("was removed")
            status.check(self._file)
