"""Saying what a file is when it cannot be read as text."""

from __future__ import annotations

import codecs
import contextlib
import re

from .source import Malformed

_COMPRESSED = "compressed with {}. End its name with .{}, or decompress it."
_UNSUPPORTED = "{}, which is not read. Unpack it first."
_OTHER = '{}. Pass format="{}", or correct its extension.'
_SIGNATURES = {
    rb"\x1f\x8b": _COMPRESSED.format("gzip", "gz"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _COMPRESSED.format("Zstandard", "zst"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": _COMPRESSED.format("bzip2", "bz2"),
    rb"\xfd7zXZ\0": _COMPRESSED.format("xz", "xz"),
    rb"\x04\x22\x4d\x18": _UNSUPPORTED.format("compressed with LZ4"),
    rb"7z\xbc\xaf\x27\x1c": _UNSUPPORTED.format("a 7-Zip archive"),
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as text.",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "an Excel workbook or another Office file. Save it as text.",
    rb"PAR1\x15": _OTHER.format("a Parquet file", "parquet"),
    rb"ARROW1\0\0|\xff{4}..\0\0": _OTHER.format("an Arrow file", "arrow"),
    rb"\x93NUMPY": _OTHER.format("a NumPy array", "npy"),
    rb"\x89HDF\r\n": _OTHER.format("an HDF5 file", "hdf5"),
    rb".{257}ustar(\x0000|  \0)": _OTHER.format("a tar archive", "tar"),
    rb"version https://git-lfs\S+\r?\noid ": "a Git LFS pointer. Fetch the data with git lfs pull.",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<_%d>%s)" % pair for pair in enumerate(_SIGNATURES)), re.DOTALL
)
_CONTROL = re.compile(rb"[\0\x02-\x08\x0e-\x19]")
"""Bytes that are a twelfth of random data. Those that some programs delimit with are left out."""
_BINARY = (
    "it is not text, but binary data. If it is compressed, decompress it; otherwise pass its "
    "format=, or a reader=."
)


def refuse_other_formats(head: bytes) -> None:
    """Raise if a file's first bytes are the signature of a format that is not text."""
    if found := _SIGNATURE.match(head):
        advice = list(_SIGNATURES.values())[int(str(found.lastgroup)[1:])]
        raise Malformed(f"it is not text, but {advice}")


def refuse_zero_bytes(head: bytes) -> None:
    """Raise if a file without a byte-order mark starts as UTF-16, UTF-32 or binary data does."""
    if 0 not in head or 4 * len(_CONTROL.findall(head)) <= len(head):
        return
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        with contextlib.suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(encoding)().decode(head)
            words = text.split()
            if "".join(words).isprintable() and (text.isascii() or " " in text or "\n" in text):
                raise Malformed(
                    f"it has zero bytes, as {encoding[:6].upper()} does, but no byte-order mark. "
                    f'If it is text, pass encoding="{encoding}".'
                )
    if 4 * head.count(0) > len(head):
        raise Malformed(_BINARY)


def decoding_error(text: str, place: int, encoding: str, line: int, head: bytes) -> Malformed:
    """Return the error for the escaped byte at `place` in `text`, in a file with this `head`."""
    if 50 * len(_CONTROL.findall(head)) > len(head) and not re.match("(?i)utf.?(16|32)", encoding):
        return Malformed(_BINARY)
    problem = f"the byte 0x{ord(text[place]) & 0xFF:02x} is not valid {encoding}."
    example = ': for one saved by Excel in the West, encoding="cp1252"' * (encoding == "utf-8")
    return Malformed(f"{problem} Name the file's encoding{example or ' with encoding='}.", line)
