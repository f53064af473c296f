"""Opening a JPEG whose header is like one that Pillow has parsed, which it does in Python.

The files of a dataset have a few sets of quantisation tables between them. Their sizes differ, and
so do their Huffman tables, which Pillow skips.
"""

from __future__ import annotations

import contextlib
import io
import marshal
from collections.abc import Callable
from typing import Any

from .._compat.pillow import resize_header
from .scope import current

_FRAMES, _HUFFMAN_TABLE, _SCAN = (0xC0, 0xC1, 0xC2), 0xC4, 0xDA
_PLAIN = {0xDB, 0xDD, 0xE0, 0xEE, 0xFE, _SCAN}
"""The other markers whose meaning does not depend on where they lie, and that give no warning."""
_MAX_BYTES, _MAX_HEADERS = 1024, 1024
_parsed: dict[bytes, tuple[bytes, list[Any]]] = {}
"""The attributes and the tiles that Pillow made of each kind of header."""


def remembering(parse: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return a replacement for the method that parses a JPEG's header."""

    def parse_or_recall(image: Any) -> None:
        file, kind = image.fp, b""
        if current.scope and type(file) in (io.BufferedReader, io.BytesIO) and not image.info:
            kind, size, length = _outline(_peek(file))
            if known := _parsed.get(kind):
                file.read(length)
                vars(image).update(marshal.loads(known[0]), tile=known[1])
                resize_header(image, size)
                return
        before = dict(vars(image))
        parse(image)
        if kind and len(_parsed) < _MAX_HEADERS:
            after = vars(image).items()
            own = {k: v for k, v in after if k == "info" or before.get(k, before) is not v}
            own.pop("tile", None)
            with contextlib.suppress(ValueError):  # an attribute is not plain data
                _parsed[kind] = marshal.dumps(own), list(image.tile)

    return parse_or_recall


def _peek(file: Any) -> bytes:
    if type(file) is io.BufferedReader:  # where seeking would be a system call
        return file.peek()[:_MAX_BYTES]
    head: bytes = file.read(_MAX_BYTES)
    file.seek(-len(head), io.SEEK_CUR)
    return head


def _outline(head: bytes) -> tuple[bytes, tuple[int, int], int]:
    """Return a header without its size and Huffman tables, the size, and the header's length.

    The first is empty unless the header is a plain one.
    """
    parts: list[bytes] = []
    size, at = None, 2
    while head.startswith(b"\xff\xd8") and at + 4 <= len(head) and head[at] == 0xFF:
        marker, stop = head[at + 1], at + 2 + (head[at + 2] << 8 | head[at + 3])
        if not at + 4 <= stop <= len(head):
            break
        if marker in _FRAMES and size is None and stop >= at + 10:
            size = head[at + 7] << 8 | head[at + 8], head[at + 5] << 8 | head[at + 6]
            parts += head[at : at + 5], head[at + 9 : stop]
        elif marker in _PLAIN:
            parts.append(head[at:stop])
        elif marker != _HUFFMAN_TABLE:
            break
        if marker == _SCAN:
            return (b"".join(parts), size, stop) if size else (b"", (0, 0), 0)
        at = stop
    return b"", (0, 0), 0
