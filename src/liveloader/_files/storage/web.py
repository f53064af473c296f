"""An HTTP server as a storage: ranges, encoded replies, and folders as pages of links."""

from __future__ import annotations

import contextlib
import functools
import gzip
import html
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, cast

from ..._formats.compression import compression_of
from ..._formats.source import optional_import
from ..file import File
from . import connections
from .async_replies import AiohttpReply
from .base import CHUNK_SIZE, Chunks, Status, Storage
from .connections import Reply
from .file_systems import file_system
from .retries import BadStatus, is_passing
from .secrets import public_url

_LINK = re.compile(
    r"""<a\s[^<>]*?\bhref\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))|(https?://[^\s"'<>]+)""",
    re.IGNORECASE,
)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_VERSION_HEADERS = ("ETag", "Last-Modified", "Content-MD5", "Digest")
_LONGEST_PAGE = 256 << 20
_TAKES_RANGES: dict[str, bool] = {}
"""For each server, whether its latest reply to a range was that range."""


class WebStorage(Storage):
    wildcards = "*["
    checks_replies = is_thread_safe = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.path, _, self._query = url.partition("?")
        self._server = "/".join(self.path.split("/", 3)[:3])
        configured = optional_import("fsspec", "Reading a URL").config.conf
        self._send: Callable[[str, str, Mapping[str, str]], Reply]
        if options.keys() <= {"headers"} and not configured.keys() & {"http", "https"}:
            self._send, self._headers = connections.request, dict(options.get("headers") or {})
        else:
            self._send = functools.partial(AiohttpReply, file_system(url, options)[0])
            self._headers = {}

    @property
    def is_concurrent(self) -> bool:
        return _TAKES_RANGES.get(self._server, False)

    def address(self, name: str) -> str:
        return f"{name}?{self._query}" if self._query and "?" not in name else name

    def spelling(self, name: str) -> str:
        return urllib.parse.unquote(name.partition("?")[0])

    def status(self, name: str) -> Status | None:
        url = self.address(name)
        # A presigned URL is for one method, and some servers have no HEAD.
        is_signed = "?" in url and public_url(url).partition("?")[2] != url.partition("?")[2]
        for method in ("GET",) if is_signed else ("HEAD", "GET"):
            reply = self._request(method, url, (0, 1) if method == "GET" else None)
            reply.close()
            is_told = reply.status < 300 and ("Content-Length" in reply.headers or _is_page(reply))
            if is_told or is_passing(reply.status):
                break
        if reply.status in (404, 410):
            return None
        if reply.status != 416:  # which is said of an empty file
            _check_status(reply)
        leaf = name.partition("?")[0].rpartition("/")[2]
        if _is_page(reply) and (_ends_in_slash(reply) or ("." not in leaf and self.children(name))):
            return Status(is_folder=True)
        return _status(reply, leaf)

    def children(self, folder: str) -> dict[str, Status | None]:
        folder = folder.partition("?")[0].rstrip("/")
        reply = self._request("GET", self.address(f"{folder}/"))
        if reply.status == 404:
            reply.close()
            reply = self._request("GET", self.address(folder))
        with contextlib.closing(reply):
            _check_status(reply)
            page = bytearray()
            read = _decoding_reader(reply, "")
            while _is_page(reply, default="text/html") and (data := read(CHUNK_SIZE)):
                page += data
                if len(page) > _LONGEST_PAGE:
                    raise ValueError(f"its page is longer than {_LONGEST_PAGE:,} bytes, the limit")
        base = reply.url.partition("?")[0].rstrip("/") + "/"
        inside = _host_and_path(base)
        found: dict[str, Status | None] = {}
        for spellings in _LINK.findall(page.decode(errors="replace")):
            link = urllib.parse.urljoin(base, html.unescape("".join(spellings)).partition("#")[0])
            target, mark, query = link.partition("?")
            if (own := _host_and_path(target))[: len(inside)] == inside and own != inside:
                name = "/".join([folder, *target.rstrip("/").split("/")[len(inside) + 2 :]])
                if target.endswith("/"):
                    found[name] = Status(is_folder=True)
                elif not query or name not in found:
                    found[name + mark + query] = None
        # A page may link to a file twice, as `a.csv` and `a.csv?download=1`.
        return {n: s for n, s in found.items() if "?" not in n or n.partition("?")[0] not in found}

    def chunks(self, file: File, start: int, stop: int | None) -> Chunks:
        # Where the size is not told, the reply may be encoded, and a range of that is of no use.
        span = None if stop is None or stop - start == file.size else (start, stop)
        with contextlib.closing(self._request("GET", self.address(self.path), span)) as reply:
            if reply.status == 416:
                raise file.changed()
            _check_status(reply)
            _status(reply, file.name).check(file)
            if span:
                _TAKES_RANGES[self._server] = reply.status == 206
            position = 0
            if reply.status == 206:
                sent = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
                position = int(sent[1]) if sent and sent[1] else -1
                if not 0 <= position <= start or _encoding(reply, file.name):
                    raise ValueError("the server answered with other bytes than were asked for")
            read = _decoding_reader(reply, file.name)
            while data := read(CHUNK_SIZE):
                yield position, data
                position += len(data)

    def _request(self, method: str, url: str, span: tuple[int, int] | None = None) -> Reply:
        headers = {**self._headers, "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        return self._send(method, url, headers)


def _check_status(reply: Reply) -> None:
    if reply.status >= 300:
        raise BadStatus(reply.status, reply.headers.get("Retry-After", ""))


def _is_page(reply: Reply, default: str = "") -> bool:
    is_html = reply.headers.get("Content-Type", default).lower().startswith("text/html")
    return bool(is_html) and reply.status < 300


def _ends_in_slash(reply: Reply) -> bool:
    return urllib.parse.urlsplit(reply.url).path[-1:] in ("", "/")


def _host_and_path(url: str) -> list[str]:
    parts = url.rstrip("/").split("/")[2:] or [""]
    return [parts[0].rpartition("@")[2].lower(), *map(urllib.parse.unquote, parts[1:])]


def _status(reply: Reply, name: str) -> Status:
    size = reply.headers.get("Content-Length", "")
    if reply.status in (206, 416):
        sent = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        size = sent[2] if sent else "0" * (reply.status == 416)
    is_told = size.isdecimal() and not _encoding(reply, name)
    facts = {key: reply.headers.get(key) for key in _VERSION_HEADERS}
    return Status(int(size) if is_told else -1, facts)


def _encoding(reply: Reply, name: str) -> str:
    """Return the encoding to undo. Servers label a `.gz` file as encoded, and send it as it is."""
    encoding: str = reply.headers.get("Content-Encoding", "").lower().removeprefix("x-")
    is_own = encoding and encoding in (compression_of(name) or "")
    return "" if is_own or encoding not in ("gzip", "deflate", "br", "zstd") else encoding


def _decoding_reader(reply: Reply, name: str) -> Callable[[int], bytes]:
    if not (encoding := _encoding(reply, name)):
        return reply.read
    if encoding != "gzip":
        raise ValueError(f"it is sent with Content-Encoding: {encoding}, and only gzip is read")
    return gzip.GzipFile(fileobj=cast(Any, reply), mode="rb").read
