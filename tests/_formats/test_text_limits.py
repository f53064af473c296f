"""The limits on columns and on values in a row, which hold before memory is spent."""

import gzip
import json
import subprocess
import sys

import pytest

from liveloader import FileDataset
from liveloader._formats.lines import MAX_VALUES
from liveloader._formats.source import MAX_COLUMNS

MB = 1 << 20
KEYS = "".join(f'{{"k{n}":1}}\n' for n in range(MAX_COLUMNS + 1)).encode()
BOMBS = {
    # name: what comes first, what is repeated for 60 MB, what comes last, and the message
    "header.csv": (b"", b",", b"a\n1\n", "line 1: .*limit of 65,536 columns"),
    "wide.tsv": (b"", b"a\t" * 70_000 + b"\n", b"", "line 1: .*limit of 65,536 columns"),
    "late.csv": (b"a,b\n" + b"1,2\n" * 300, b"xy,", b"\n", "line 302: .*4,194,304"),
    "quoted.csv": (b"a,b\n" + b"1,2\n" * 300, b"xy," * 999 + b'"\n",', b"\n", "line 302: .*4,19"),
    "lists.jsonl": (b'{"a":[', b"[],", b"[]]}\n", "line 1: .*4,194,304 values"),
    "lists.json": (b'[{"a":1},\n{"a":[', b"[],", b"[]]}]", "line 2: .*4,194,304 values"),
    "coco.json": (b'{"images":[', b'{"id":1},', b"{}]}", "line 1: .*limits on a row.*reader="),
    "keys.jsonl": (KEYS, b"\n", b"", "max_decoded_bytes=|limit on columns"),
    "row.jsonl": (KEYS.replace(b"}\n{", b","), b"{}\n", b"", "line 1: .*limit on columns"),
}
CAPPED = """
import os, re, resource, sys
import liveloader._formats.delimited
from liveloader import FileDataset

for path, message in zip(sys.argv[1::2], sys.argv[2::2]):
    if not os.fork():
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (800 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        try:
            FileDataset(path)
        except ValueError as error:
            if re.search(message, str(error)):
                os._exit(0)
            raise
        sys.exit("It was not refused.")
    if status := os.wait()[1]:
        sys.exit(f"{path}: {os.waitstatus_to_exitcode(status)}")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_small_file_with_a_huge_row_is_refused_under_caps_on_memory_and_time(tmp_path):
    arguments = []
    for name, (first, unit, last, message) in BOMBS.items():
        middle = gzip.compress(unit * (MB // len(unit))) * 60
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(first) + middle + gzip.compress(last))
        arguments += [tmp_path / f"{name}.gz", message]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("extension", ["jsonl", "json"])
def test_only_values_count_towards_the_limit(tmp_path, monkeypatch, extension):
    monkeypatch.setattr("liveloader._formats.json_files._READ", 5)
    for module in ("json_records", "json_files", "text"):
        monkeypatch.setattr(f"liveloader._formats.{module}.MAX_VALUES", 10)
    monkeypatch.setattr("liveloader._formats.json_records._SLICE", 7)
    path, text = tmp_path / f"a.{extension}", '\\",[{' * 20 + "\\"

    def save(count):
        row = {"text": text, "v": [1] * count}
        path.write_text(json.dumps([row] if extension == "json" else row))

    save(8)
    assert FileDataset(path)[0]["text"] == text
    save(9)
    with pytest.raises(ValueError, match=f"line 1: .*more than {MAX_VALUES:,} values"):
        FileDataset(path)


def test_the_limit_on_keys_is_on_all_files_and_not_on_those_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("liveloader._formats.json_records.MAX_COLUMNS", 3)
    monkeypatch.setattr("liveloader._files.common_schema.MAX_COLUMNS", 3)
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text(f'{{"id": 1, "k{number}": 2}}')
    with pytest.raises(ValueError, match=r"up to .*2\.jsonl have more than 3 .*columns="):
        FileDataset(tmp_path)
    (tmp_path / "3.jsonl").write_text('{"id": 1, "a": 1, "b": 1, "c": 1}')
    with pytest.raises(ValueError, match=r"3\.jsonl, line 1: .*more than 3 .*columns="):
        FileDataset(tmp_path)
    assert list(FileDataset(tmp_path, columns=["id"])) == [{"id": 1}] * 4
