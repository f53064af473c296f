"""Compressed files, and what is said of files that are not text."""

import bz2
import gzip
import io
import lzma
import zlib

import numpy as np
import pyarrow as pa
import pytest
from files import column, write, write_tar

from liveloader import FileDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "".join(f'{{"x": {n * n}}}\n' for n in range(500)).encode()
SQUARES = [n * n for n in range(500)]
SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0note"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def frame(data, window_log):
    """A Zstandard frame with one raw block, which declares its window as `zstd --long` does."""
    header = b"\x28\xb5\x2f\xfd\0" + bytes([window_log - 10 << 3])
    return header + (len(data) << 3 | 1).to_bytes(3, "little") + data


def opened(path, content, **options):
    path.write_bytes(content)
    return FileDataset(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        zstd(TEXT),
        zstd(TEXT[:1000]) + zstd(b"") + zstd(TEXT[1000:]),
        SKIPPABLE + zstd(TEXT[:1000]) + SKIPPABLE + zstd(TEXT[1000:]) + SKIPPABLE,
        frame(TEXT, 27),
    ],
    ids=["one frame", "several", "as pzstd writes", "long window"],
)
def test_zstandard(tmp_path, content):
    for name in ("a.jsonl.zst", "a.JSON.zstd"):
        assert column(opened(tmp_path / name, content), "x") == SQUARES


def test_a_tar_in_zstandard(tmp_path):
    plain = write_tar(tmp_path / "a.tar", {"1.cls": b"7"}).read_bytes()
    for name in ("a.tzst", "a.tar.zst"):
        assert list(opened(tmp_path / name, zstd(plain))) == [{"__key__": "1", "cls": b"7"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (frame(TEXT, 31), "it was compressed with a window above 128 MiB.*--long=31"),
        (zstd(TEXT) + frame(TEXT, 28), "it was compressed with a window above 128 MiB"),
        (zstd(TEXT)[:-1], "it is truncated"),
        (zstd(TEXT) + zstd(TEXT)[:5], "it is truncated"),
        (TEXT, ".*not what its name says"),
        (zstd(TEXT * 100), ".*max_decoded_bytes="),
    ],
    ids=["long", "long later", "cut", "cut later", "plain", "large"],
)
def test_what_zstandard_cannot_give_is_told_apart(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"a\.jsonl\.zst: {message}"):
        opened(tmp_path / "a.jsonl.zst", content, max_decoded_bytes=100_000)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


RANDOM = np.random.default_rng(0)
NOT_TEXT = {
    r"gzip.*\.gz": gzip.compress(TEXT),
    r"Zstandard.*\.zst": zstd(TEXT),
    "Zstandard": SKIPPABLE + zstd(TEXT),
    r"bzip2.*\.bz2": bz2.compress(TEXT),
    r"xz.*\.xz": lzma.compress(TEXT),
    "LZ4": pa.compress(TEXT, "lz4", asbytes=True),
    'format="npy"': npy(np.arange(9)),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "binary data. If it is compressed": zlib.compress(TEXT),
    "binary data.*decompress": pa.compress(TEXT, "brotli", asbytes=True),
    "binary data.*format=": RANDOM.random(500).tobytes(),
    "binary data.*reader=": RANDOM.integers(50_000, size=500, dtype="int32").tobytes(),
    "binary data": np.arange(500, dtype="uint16").tobytes(),
}


@pytest.mark.parametrize("message", NOT_TEXT)
def test_what_is_not_text_is_never_told_to_name_an_encoding(tmp_path, message):
    for extension in ("csv", "jsonl", "json", "txt"):
        with pytest.raises(ValueError, match=f"it is not text, but .*{message}") as caught:
            opened(tmp_path / f"a.{extension}", NOT_TEXT[message])
        assert "encoding=" not in str(caught.value)


@pytest.mark.parametrize(
    ("extension", "format"), [("parquet", "parquet"), ("arrows", "arrow"), ("h5", "hdf5")]
)
def test_a_misnamed_table_is_told_its_format(tmp_path, extension, format):
    content = write(tmp_path / f"a.{extension}", {"x": [1, 2]}).read_bytes()
    with pytest.raises(ValueError, match=f'format="{format}"'):
        opened(tmp_path / "a.csv", content)
    assert column(FileDataset(tmp_path / "a.csv", format=format), "x") == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line", ["plain words", "Привет"])
def test_wide_encodings_without_a_mark_are_named(tmp_path, encoding, line):
    content = f"{line}\n".encode(encoding) * 2
    with pytest.raises(ValueError, match=f'encoding="{encoding}"'):
        opened(tmp_path / "a.txt", content)
    assert list(FileDataset(tmp_path, encoding=encoding)) == [line] * 2
