"""Windows on flat files of tokens, and reading single rows."""

import gzip
import os
import pickle

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same

from liveloader import DataLoader, FileDataset, PadCollate
from liveloader._files import change_check, file, maps
from liveloader._files.index_store import IndexStore
from liveloader._formats.source import Parsing


def header(count):
    return np.array([20240520, 1, count, *[0] * 253], "<i4").tobytes()


WRITERS = {
    "bin": lambda path, tokens: tokens.tofile(path),
    "npy": np.save,
    "bin.gz": lambda path, tokens: path.write_bytes(gzip.compress(tokens.tobytes())),
    "llm.bin": lambda path, tokens: path.write_bytes(header(len(tokens)) + tokens.tobytes()),
}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, "uint16") for kind in WRITERS), ("bin", ">u4"), ("bin", "int64"), ("npy", "float32")],
)
def test_rows_are_the_windows_of_each_file(tmp_path, kind, dtype):
    parts = [np.random.randint(0, 2**16, count).astype(dtype) for count in (50, 4, 9, 23)]
    for number, part in enumerate(parts):
        WRITERS[kind](tmp_path / f"{number}.{kind}", part)
    (tmp_path / "notes.txt").write_text("which is not taken")
    for window, stride in [(9, 8), (5, None), (3, 7), (9, 2**62)]:
        given = None if kind == "npy" else dtype
        dataset = FileDataset(tmp_path, dtype=given, window=window, stride=stride)
        wanted = [
            torch.tensor(part[start : start + window].tolist())
            for part in parts
            for start in range(0, len(part) - window + 1, stride or window)
        ]
        assert_same(list(dataset), wanted)
        assert_same(list(pickle.loads(pickle.dumps(dataset))), wanted)
        assert dataset.locate(-1)[0] == str(tmp_path / f"3.{kind}")
        batches = list(TorchLoader(wanted, 4))
        assert_same(list(TorchLoader(dataset, 4)), batches)
        for collate in (None, PadCollate()):
            loader = DataLoader(dataset, 4, collate_fn=collate)
            assert_same(list(loader), batches)
            assert loader.report().path == "fused"


def test_windows_take_no_room_and_no_index_of_their_own(tmp_path, cache_folder):
    tokens = np.arange(5_000_000).astype("uint16")  # more than one chunk
    tokens.tofile(tmp_path / "a.tokens")
    for window in (1025, 2049):
        dataset = FileDataset(tmp_path, format="bin", dtype=torch.uint16, window=window, stride=1)
        assert dataset[-1].tolist() == tokens[-window:].tolist()
    (entry,) = cache_folder.rglob("*.rows")
    assert entry.stat().st_size < 1000
    wider = FileDataset(tmp_path, format="bin", dtype="uint32", window=2)
    assert wider[0].tolist() == tokens.view("uint32")[:2].tolist()


def test_entries_keep_the_names_that_they_were_released_with():
    store = IndexStore("/cache", Parsing(), None, None, {})
    assert store.entry_path(file.File("/data/a.csv", 0, ""), None).endswith(
        "d0002d3b7fac2cb45b7aabe5b0415528.rows"
    )


def test_bad_files_and_options_are_explained(tmp_path):
    (tmp_path / "odd.bin").write_bytes(bytes(7))
    (tmp_path / "cut.bin").write_bytes(header(9) + bytes(8))
    (tmp_path / "a.csv").write_text("a\n1\n")
    np.save(tmp_path / "flat.npy", np.zeros(6, "uint16"))
    np.save(tmp_path / "rows.npy", np.zeros((6, 2)))
    (tmp_path / "named.bin").write_bytes((tmp_path / "flat.npy").read_bytes())
    torch.save(torch.zeros(3), tmp_path / "model.bin")
    tokens = {"dtype": "uint16", "window": 2}
    for name, options, message in [
        ("odd.bin", {}, r'odd\.bin.*dtype="uint16", window='),
        ("odd.bin", {"window": 2}, r"odd\.bin.*dtype="),
        ("odd.bin", tokens, r"odd\.bin: its 7 bytes.*uint16.*Pass the dtype="),
        ("odd.bin", {"dtype": "uint8"}, "need window="),
        ("odd.bin", {"dtype": "text", "window": 2}, "but got 'text'"),
        ("cut.bin", tokens, r"cut\.bin: its header counts 9 tokens"),
        ("named.bin", tokens, 'format="npy"'),
        ("model.bin", tokens, 'format="pt"'),
        ("flat.npy", {"stride": 2}, "need window="),
        ("flat.npy", {"window": 0}, "window=0"),
        ("flat.npy", {"window": 2, "stride": -1}, "stride=-1"),
        ("flat.npy", {"window": 7}, "the longest has 6 tokens"),
        ("flat.npy", {"dtype": "int32", "window": 2}, "holds uint16, not int32"),
        ("flat.npy", {"window": 2, "reader": np.load}, "A reader decides"),
        ("rows.npy", {"window": 2}, r"rows\.npy: window= needs one flat array"),
        ("a.csv", {"window": 2}, r"a\.csv.*PackedDataset"),
    ]:
        with pytest.raises(ValueError, match=message):
            FileDataset(tmp_path / name, **options)


def test_a_folder_of_other_data_may_hold_a_bin_file(tmp_path):
    (tmp_path / "training_args.bin").write_bytes(bytes(8))
    with pytest.raises(FileNotFoundError, match="dtype= and window="):
        FileDataset(tmp_path)
    (tmp_path / "a.txt").write_text("line\n")
    assert list(FileDataset(tmp_path)) == ["line"]


@pytest.mark.parametrize("reader", [None, np.load])
@pytest.mark.parametrize(("gap", "most_reads"), [(1e-4, 1), (1e-5, 1200)])
def test_single_rows_notice_a_change(tmp_path, monkeypatch, reader, gap, most_reads):
    """At once after a pause, and soon without one. The clock moves only between reads."""
    now = [0.0]
    monkeypatch.setattr(change_check, "perf_counter", lambda: now[0])
    np.save(tmp_path / "a.npy", np.zeros((4, 2)))
    dataset = FileDataset(tmp_path, reader=reader)
    dataset[0]
    os.utime(tmp_path / "a.npy", ns=(1, 1))
    with pytest.raises(RuntimeError, match=r"a\.npy has changed"):
        for _ in range(most_reads):
            now[0] += gap
            dataset[1]
    with pytest.raises(RuntimeError, match=r"a\.npy has changed"):
        dataset[1]


def test_single_rows_are_the_callers_and_keep_to_the_limit_on_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "_MAX_MAPPED", 4)
    for number in range(20):
        np.save(tmp_path / f"{number}.npy", np.full((1, 2), number))
    dataset = FileDataset(tmp_path)
    rows = [dataset[index].add_(1) for index in range(20)]
    assert [row.tolist() for row in rows] == [(row + 1).tolist() for row in dataset]
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as mappings:
            assert mappings.read().count(str(tmp_path)) <= 4


@pytest.mark.parametrize("size", [None, "1MB"])
def test_an_empty_file_is_left_out(tmp_path, size):
    (tmp_path / "0.bin").touch()
    np.arange(4, dtype="uint16").tofile(tmp_path / "1.bin")
    dataset = FileDataset(tmp_path, dtype="uint16", window=2, cache_size=size)
    assert [row.tolist() for row in dataset] == [[0, 1], [2, 3]]
