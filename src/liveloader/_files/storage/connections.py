"""HTTP requests over connections that are kept open, on the thread that makes them.

An event loop would wait for the GIL at every read of every download in turn, beside a training
loop that holds it.
"""

from __future__ import annotations

import base64
import functools
import http.client
import os
import re
import ssl
import threading
import urllib.parse
from collections.abc import Mapping
from typing import Any, Protocol

STALL_SECONDS = 30.0
"""How long a server may be silent. A download as a whole may take any time."""
_MAX_IDLE = 64
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_DRAINED_BYTES = 1 << 14
"""An unwanted body up to this size is read, which costs less than a new connection."""
_PRIVATE_HEADERS = ("authorization", "cookie", "proxy-authorization")
_PRINTABLE = "".join(map(chr, range(33, 127)))
_Origin = tuple[str, str, int | None]


class Reply(Protocol):
    status: int
    headers: Any
    url: str
    """The URL after all redirects."""

    def read(self, size: int, /) -> bytes:
        """Return at most `size` bytes as sent, and none only at the body's end."""

    def close(self) -> None: ...


class _IdleConnections:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[_Origin, http.client.HTTPConnection]] = []

    def take(self, origin: _Origin) -> http.client.HTTPConnection | None:
        with self._lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0] == origin:
                    return self._idle.pop(place)[1]
        return None

    def put(self, origin: _Origin, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle.append((origin, connection))
            if len(self._idle) > _MAX_IDLE:
                self._idle.pop(0)[1].close()

    def after_fork(self) -> None:
        """Leave the connections to the parent. Closing a copy of a socket sends nothing."""
        for _, connection in self._idle:
            if connection.sock:
                connection.sock.close()
        self.clear()


_IDLE = _IdleConnections()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_IDLE.after_fork)


class _SocketReply:
    def __init__(self, method: str, url: str, headers: Mapping[str, str]) -> None:
        parts = urllib.parse.urlsplit(url)
        self.url, self._origin = url, _origin(parts)
        target = _quoted((parts.path or "/") + "?" * bool(parts.query) + parts.query)
        while True:
            idle = _IDLE.take(self._origin)
            self._connection = idle or _connect(*self._origin)
            try:
                self._connection.request(method, target, headers=headers)
                self._response = self._connection.getresponse()
                break
            except BaseException as error:
                self._connection.close()
                # A server may close an idle connection at any time, which is no failure.
                if not (idle and isinstance(error, ConnectionError | ssl.SSLError)):
                    raise
        self.status, self.headers = self._response.status, self._response.headers
        self._is_sound = True

    def read(self, size: int, /) -> bytes:
        self._is_sound = False
        data = self._response.read1(size)
        if size and not data and self._response.length:
            raise ConnectionError(f"the reply ended {self._response.length:,} bytes early")
        self._is_sound = True
        return data

    def close(self) -> None:
        response, is_reusable = self._response, False
        try:
            if self._is_sound and not response.will_close:
                if response.length is not None and response.length <= _DRAINED_BYTES:
                    response.read()
                is_reusable = response.isclosed()
        except (OSError, http.client.HTTPException):
            pass
        finally:
            response.close()
            if is_reusable:
                _IDLE.put(self._origin, self._connection)
            else:
                self._connection.close()


def request(method: str, url: str, headers: Mapping[str, str]) -> Reply:
    """Send a request and follow its redirects. Credentials go only to the URL's own origin."""
    own_origin = _origin(urllib.parse.urlsplit(url))
    cookies: dict[str | None, dict[str, str]] = {}
    logins: dict[_Origin, str] = {}
    for _ in range(_MAX_REDIRECTS + 1):
        origin = _origin(parts := urllib.parse.urlsplit(url))
        sent = {"user-agent": "liveloader"}
        for name, value in headers.items():
            if "\n" in value or "\r" in value:  # http.client's own error would quote a token
                raise ValueError(f"the header {name} in storage_options= has a line break")
            if origin == own_origin or name.lower() not in _PRIVATE_HEADERS:
                sent[name.lower()] = value
        if parts.username is not None:
            login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            logins[origin] = f"Basic {base64.b64encode(login).decode()}"
        if origin in logins:
            sent["authorization"] = logins[origin]
        if jar := cookies.setdefault(parts.hostname, {}):
            sent["cookie"] = "; ".join(filter(None, [sent.get("cookie"), *jar.values()]))
        reply = _SocketReply(method, url, sent)
        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
            return reply
        reply.close()
        for line in reply.headers.get_all("Set-Cookie", []):
            jar[line.partition("=")[0]] = line.partition(";")[0]
        # http.client reads headers as Latin-1.
        location = urllib.parse.quote(reply.headers["Location"], _PRINTABLE, "latin-1")
        url = urllib.parse.urljoin(url, location)
    raise ValueError(f"it is redirected more than {_MAX_REDIRECTS} times")


def _origin(parts: urllib.parse.SplitResult) -> _Origin:
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{parts.geturl()} is no HTTP URL")
    return parts.scheme, parts.hostname, parts.port


def _quoted(target: str) -> str:
    """Escape what a request cannot hold, and leave escapes as they are, as signatures need."""
    return urllib.parse.quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", target), "%/?:@!$&'()*+,;=")


def _connect(scheme: str, host: str, port: int | None) -> http.client.HTTPConnection:
    if scheme == "https":
        context = _tls_context(os.getpid())
        return http.client.HTTPSConnection(
            host, port or 443, timeout=STALL_SECONDS, context=context
        )
    return http.client.HTTPConnection(host, port or 80, timeout=STALL_SECONDS)


@functools.cache
def _tls_context(process: int) -> ssl.SSLContext:
    """Return a process's own context: another thread may hold a lock of the parent's at a fork."""
    return ssl.create_default_context()
