"""Decoding a text file into lines, with detection of its encoding."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Iterable, Iterator

from .not_text import decoding_error, refuse_other_formats, refuse_zero_bytes
from .source import CHUNK_BYTES, Malformed, SourceFile

MAX_LINE = 64 << 20
MAX_VALUES = 4 << 20
"""The most cells or JSON values in a row. Each takes far more memory parsed than written."""
LINE_COST = 64
"""The bytes of memory that a line takes beyond its characters."""
MIXED_ENDINGS = (
    "some of its lines end in a carriage return alone, and others in a line feed. Both start a "
    "new row, so remove any carriage return that should not."
)
_BLOCK = CHUNK_BYTES // 2
_HEAD_BYTES = 1024
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextFile:
    """An open text file, whose lines are checked for length and for bytes that do not decode."""

    def __init__(self, source: SourceFile, newline: str | None = None) -> None:
        """`newline` is `open`'s. By default every kind of line ending becomes a line feed."""
        self._head = source.memory[:_HEAD_BYTES].tobytes()
        encoding = _encoding(source, self._head)
        self._file = open(  # noqa: SIM115
            source.path, encoding=encoding, errors="surrogateescape", newline=newline
        )

    def __enter__(self) -> TextFile:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[str]:
        read = functools.partial(self._file.readline, MAX_LINE + 1)
        for number, line in enumerate(iter(read, ""), 1):
            if len(line) > MAX_LINE and line[-1] != "\n":
                raise too_long(number)
            if not line.isascii():
                self._check_decoded(line, number)
            yield line

    def read(self, size: int, line: int) -> str:
        """Read up to `size` characters. `line` is the one that they start on, for errors."""
        if not (text := self._file.read(size)).isascii():
            self._check_decoded(text, line)
        return text

    def mixes_endings(self) -> bool:
        """Return whether, so far, some lines ended in a lone carriage return and some did not."""
        return isinstance(endings := self._file.newlines, tuple) and "\r" in endings

    def _check_decoded(self, text: str, line: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise decoding_error(text, error.start, self._file.encoding, line, self._head) from None


class TooLarge(Malformed):
    """A row is beyond a limit on its size."""


def too_long(line: int) -> TooLarge:
    return TooLarge(f"its row is longer than the limit of {MAX_LINE:,} characters.", line)


def too_many_values(line: int) -> TooLarge:
    return TooLarge(
        f"its row has more than {MAX_VALUES:,} values, the limit. Save such rows as arrays, in "
        ".npy or Parquet.",
        line,
    )


def fills_block(size: int) -> bool:
    """Return whether lines that take `size` bytes are enough to decode at a time."""
    return size >= _BLOCK


def blocks_of(lines: Iterable[str]) -> Iterator[list[str]]:
    """Group lines into blocks without reading ahead, so the caller may take lines in between."""
    block, size = [], 0
    for line in lines:
        block.append(line)
        if (size := size + len(line) + LINE_COST) >= _BLOCK:
            yield block
            block, size = [], 0
    if block:
        yield block


def _encoding(source: SourceFile, head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    refuse_other_formats(head)
    if (given := source.parsing.encoding) is not None:
        return "utf-8" if _is_surely_utf8(source) else given
    refuse_zero_bytes(head)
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
