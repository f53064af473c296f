"""Decoding a text file into lines, with detection of its encoding."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Generator, Iterable, Iterator

from .source import CHUNK_BYTES, Malformed, SourceFile

MAX_LINE = 64 << 20
_BLOCK = CHUNK_BYTES // 2
_LINE_COST = 64
"""The bytes of memory that a line takes beyond its characters."""
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"\x1f\x8b": "is gzipped. End its name with .gz.",
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save it as text.",
}


def lines_of(source: SourceFile) -> Generator[str]:
    """Yield a file's lines, with every kind of line ending turned into a line feed."""
    encoding = _encoding(source)
    with open(source.path, encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE and line[-1] != "\n":
                raise Malformed(f"it is longer than the limit of {MAX_LINE:,} characters.", number)
            if not line.isascii():
                _check_decoded(line, encoding, number)
            yield line


def blocks_of(lines: Iterable[str]) -> Iterator[list[str]]:
    """Group lines into blocks without reading ahead, so the caller may take lines in between."""
    block, size = [], 0
    for line in lines:
        block.append(line)
        if (size := size + len(line) + _LINE_COST) >= _BLOCK:
            yield block
            block, size = [], 0
    if block:
        yield block


def _encoding(source: SourceFile) -> str:
    head, given = source.memory[:1024].tobytes(), source.parsing.encoding
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    for magic, advice in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise Malformed(f"it is not text, but {advice}")
    if given is not None:
        return "utf-8" if _is_surely_utf8(source) else given
    if 4 * head.count(0) > len(head):
        order = "be" if head[0] == 0 else "le"
        raise Malformed(
            "it is full of zero bytes, as UTF-16 is, but has no byte-order mark. If it is text, "
            f'pass encoding="utf-16-{order}".'
        )
    return "utf-8"


def _is_surely_utf8(source: SourceFile) -> bool:
    """Return whether a file is clearly UTF-8, so that `encoding=` can serve a mixed folder."""
    decode, is_ascii = codecs.getincrementaldecoder("utf-8")().decode, True
    try:
        for start in range(0, len(source.memory), _BLOCK):
            data = source.memory[start : start + _BLOCK].tobytes()
            is_ascii &= decode(data, start + _BLOCK >= len(source.memory)).isascii()
            if b"\0" in data:
                return False
    except UnicodeDecodeError:
        return False
    return not is_ascii or "\n".encode(source.parsing.encoding or "") != b"\n"


def _check_decoded(line: str, encoding: str, number: int) -> None:
    try:
        line.encode()
    except UnicodeEncodeError as error:
        raise Malformed(
            f"the byte 0x{ord(line[error.start]) & 0xFF:02x} is not valid {encoding}. Name the "
            'file\'s encoding: for one saved by Excel in the West, encoding="cp1252".',
            number,
        ) from None
