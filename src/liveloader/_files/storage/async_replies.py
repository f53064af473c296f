"""Replies that arrive on fsspec's event loop, read from any other thread."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from . import connections


def read_on_loop(loop: Any, stream: Any, size: int) -> bytes:
    """Read `size` bytes or up to the end, with one change of threads."""

    async def gather() -> bytes:
        parts, missing = [], size
        while missing and (data := await stream.read(missing)):
            parts.append(data)
            missing -= len(data)
        return b"".join(parts)

    gathered: bytes = importlib.import_module("fsspec.asyn").sync(loop, gather)
    return gathered


class AiohttpReply:
    """A request through fsspec's session, for `storage_options` that only aiohttp understands."""

    def __init__(self, system: Any, method: str, url: str, headers: Mapping[str, str]) -> None:
        options = {"allow_redirects": True, **system.kwargs, "auto_decompress": False}
        options["headers"] = {**options.get("headers", {}), **headers}
        if "timeout" not in system.client_kwargs:  # aiohttp's own is five minutes for a whole body
            silence = connections.STALL_SECONDS
            limits = importlib.import_module("aiohttp").ClientTimeout
            options.setdefault("timeout", limits(sock_connect=silence, sock_read=silence))

        async def send() -> Any:
            session = await system.set_session()
            return await session.request(method, system.encode_url(url), **options)

        self._loop = system.loop
        self._response = importlib.import_module("fsspec.asyn").sync(self._loop, send)
        self.status: int = self._response.status
        self.headers, self.url = self._response.headers, str(self._response.url)

    def read(self, size: int, /) -> bytes:
        return read_on_loop(self._loop, self._response.content, size)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._response.release)
