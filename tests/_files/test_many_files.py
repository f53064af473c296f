"""Datasets of more files than can be mapped one by one, reached by lowering the limits."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
import types

import fsspec
import numpy as np
import pytest
import torch
from files import column, write, write_parts, write_tar
from helpers import TorchLoader, assert_same, start_script
from hypothesis import given
from hypothesis import strategies as st

from liveloader import DataLoader, FileDataset, PadCollate
from liveloader._files import change_check, grouping, index_store, maps, runs, single_rows

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


@pytest.fixture(autouse=True)
def _low_limits(monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_UNGROUPED", 3)
    monkeypatch.setattr(grouping, "_GROUP_FILES", 4)
    monkeypatch.setattr(runs, "_MAX_BISECTED", 3)


@pytest.fixture
def one_group(monkeypatch):
    monkeypatch.setattr(grouping, "_GROUP_FILES", 1 << 40)
    monkeypatch.setattr(grouping, "_GROUP_BYTES", 1 << 60)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded."""
    names, decode = [], index_store.decode

    def noting(file, *rest):
        names.append(file.name)
        decode(file, *rest)

    monkeypatch.setattr(index_store, "decode", noting)
    return names


def ids(dataset, **options):
    return sorted(
        n for batch in DataLoader(dataset, 7, True, **options) for n in batch["id"].tolist()
    )


def mappings(folder):
    with open("/proc/self/maps") as listed:
        return listed.read().count(f"{folder}/")


def write_kinds(folder, extension):
    """Files with every kind of field that their format has, and an empty one."""
    for part in range(9):
        rows = np.arange(10 * part, 10 * part + (part + 1) % 5)
        path = folder / f"{part}.{extension}"
        if extension == "tar":
            members = {f"{n}.{end}": b"x" * n for n in rows for end in ("a", "b")[: 2 - n % 2]}
            write_tar(path, members)
        elif extension == "npy":
            np.save(path, np.stack([rows, -rows], 1).astype(">i4" if part == 5 else "<i4"))
        elif extension == "bin":
            np.arange(part, 4 * part + 1, dtype="uint16").tofile(path)
        elif extension == "pt":
            half = torch.tensor(rows).bfloat16()
            torch.save(
                {"half": half, "none": torch.empty(len(rows), 0), "row": half[:, None]}, path
            )
        elif extension == "npz":
            write(path, {"id": rows, "x": rows[:, None] * np.ones(3, np.float32)})
        else:
            columns = {
                "id": rows / 2 if part == 7 else rows,  # so that the others are converted
                "small": rows.astype(np.int16),
                "is_odd": rows % 2 == 1,
                "text": ["é" * (n % 4) for n in rows],
                "tokens": [list(range(1 + n % 3)) for n in rows],
                "words": [["a"] * (1 + n % 2) for n in rows],
            }
            write(path, columns)
    return {"dtype": "uint16", "window": 3} if extension == "bin" else {}


@pytest.mark.parametrize(
    "extension", ["npy", "npz", "pt", "bin", "tar", "parquet", "arrow", "jsonl", "jsonl.gz"]
)
def test_groups_give_what_each_files_own_entry_does(tmp_path, monkeypatch, cache_folder, extension):
    options = write_kinds(tmp_path, extension)
    dataset = FileDataset(tmp_path, **options)
    assert list(cache_folder.rglob("*.group")) and not list(cache_folder.rglob("*.rows"))
    again, single = FileDataset(tmp_path, **options), list(dataset)
    monkeypatch.setattr(grouping, "_MAX_UNGROUPED", 100)
    wanted = list(FileDataset(tmp_path, cache_dir=tmp_path / ".own", **options))
    assert len(wanted) > 10
    assert_same(single, wanted)
    runs.load_kernel()
    for kernel in (None, runs._kernel):
        monkeypatch.setattr(runs, "_kernel", kernel)
        assert_same(again.__getitems__(range(len(wanted))), wanted)


@given(st.lists(st.integers(1, 4) | st.integers(1, 200), min_size=4, max_size=30))
def test_each_row_is_found_in_its_piece(counts):
    table = runs.Runs(np.empty((0, len(counts), 3), np.int64), [], np.array(counts), None)
    wanted = [piece for piece, count in enumerate(counts) for _ in range(count)]
    assert table.pieces_of(np.arange(len(wanted))).tolist() == wanted


def test_a_change_is_noticed_in_a_file_that_no_checked_batch_reads(tmp_path, monkeypatch):
    """The clock stands still, and one batch in two is due for a check."""
    monkeypatch.setattr(change_check, "perf_counter", lambda: 0.0)
    dataset = FileDataset(write_parts(tmp_path, [1] * 40, "npz"))
    dataset.__getitems__(range(40))
    write(tmp_path / "part-35.npz", {"id": [0]})
    for _ in range(5):  # neither the skipped nor the checked ones read it
        dataset._rows.watch._due = 1.0
        dataset.__getitems__(range(10, 20))
        dataset._rows.watch.forget()
        dataset.__getitems__(range(10))
    dataset._rows.watch._due = 1.0
    with pytest.raises(RuntimeError, match=r"part-35\.npz has changed"):
        dataset.__getitems__(range(30, 40))


def test_sequences_are_padded_from_groups(tmp_path):
    write_kinds(tmp_path, "arrow")
    dataset = FileDataset(tmp_path, columns=["tokens"])
    loader = DataLoader(dataset, 4, collate_fn=PadCollate(-1), num_workers=2)
    assert_same(list(loader), list(TorchLoader(dataset, 4, collate_fn=PadCollate(-1))))
    assert loader.report().path == "fused"


def test_too_many_columns_for_views_are_read_by_address(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_UNGROUPED", 100)
    write_kinds(tmp_path, "arrow")
    wanted = list(FileDataset(tmp_path))
    monkeypatch.setattr(single_rows, "_MAX_VIEWS", 5)
    monkeypatch.setattr(maps, "_MAX_MAPPED", 2)
    assert_same(list(FileDataset(tmp_path)), wanted)


@on_linux
@pytest.mark.parametrize("extension", ["npz", "parquet"])
def test_a_group_takes_one_mapping(tmp_path, cache_folder, one_group, extension):
    dataset = FileDataset(write_parts(tmp_path, [2] * 20, extension))
    assert ids(dataset) == column(dataset, "id") == list(range(40))
    assert (mappings(tmp_path), mappings(cache_folder)) == (0, 1)
    assert [path.stat().st_mode & 0o077 for path in cache_folder.rglob("*.*")] in ([0], [0, 0])


@on_linux
@pytest.mark.parametrize("why", ["large to copy", "large to group", "no room"])
def test_other_files_are_read_in_place(tmp_path, monkeypatch, one_group, why):
    write_parts(tmp_path, [2, 1000, 2, 2, 2], "npz")
    if why == "no room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=30_000))
    else:
        monkeypatch.setattr(grouping, "_MAX_COPIED" if "copy" in why else "_MAX_MEMBER", 10_000)
    dataset = FileDataset(tmp_path)
    assert ids(dataset) == column(dataset, "id") == list(range(1008))
    assert mappings(tmp_path) == (5 if why == "no room" else 1)


@on_linux
def test_only_the_oldest_mappings_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_COPIED", 0)
    monkeypatch.setattr(maps, "_MAX_MAPPED", 16)
    dataset = FileDataset(write_parts(tmp_path, [1] * 40, "npz"))
    for index in range(40):
        assert dataset[index]["id"] == index
        assert min(index + 1, 14) <= mappings(tmp_path) <= 16


@on_linux
def test_groups_keep_to_the_limit_on_mappings(tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(grouping, "_GROUP_FILES", 2)
    monkeypatch.setattr(maps, "_MAX_MAPPED", 3)
    dataset = FileDataset(write_parts(tmp_path, [2] * 40, "npz"))
    assert ids(dataset, num_workers=2) == list(range(80))
    assert column(dataset, "id") == list(range(80)) and 0 < mappings(cache_folder) <= 3


def test_only_new_and_changed_files_are_decoded(tmp_path, cache_folder, decoded, one_group):
    FileDataset(write_parts(tmp_path, [2] * 3, "csv"))
    for name, values in (("3", [6]), ("4", [7]), ("3", [60, 61])):
        decoded.clear()
        write(tmp_path / f"part-{name}.csv", {"id": values, "label": values})
        dataset = FileDataset(tmp_path)
        assert decoded == [f"part-{name}.csv"]
    assert column(dataset, "id") == [*range(6), 60, 61, 7]
    (group,) = cache_folder.rglob("*.group")
    written = group.stat().st_mtime_ns
    assert len(FileDataset(tmp_path)) == 9 and group.stat().st_mtime_ns == written


def test_a_new_file_rewrites_one_group(tmp_path, cache_folder):
    FileDataset(write_parts(tmp_path, [1] * 40, "npz"))
    before = {(path, path.stat().st_ino) for path in cache_folder.rglob("*.group")}
    shutil.copy(tmp_path / "part-20.npz", tmp_path / "part-20b.npz")
    assert column(FileDataset(tmp_path), "id") == sorted([*range(40), 20])
    after = {(path, path.stat().st_ino) for path in cache_folder.rglob("*.group")}
    assert len(after - before) == 1 < len(before)


def test_a_change_whose_time_was_set_back_is_indexed_again(tmp_path):
    FileDataset(write_parts(tmp_path, [1] * 5, "csv"))
    status = (path := tmp_path / "part-2.csv").stat()
    time.sleep(0.02)  # file times move in ticks
    write(path, {"id": [9], "label": [9]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert column(FileDataset(tmp_path), "id") == [0, 1, 9, 3, 4]


def test_a_rewritten_group_drops_removed_files(tmp_path, cache_folder, one_group):
    FileDataset(write_parts(tmp_path, [1, 5000, 1, 1, 1], "npz"))
    (group,) = cache_folder.rglob("*.group")
    assert group.stat().st_size > 100_000
    (tmp_path / "part-1.npz").unlink()
    shutil.copy(tmp_path / "part-4.npz", tmp_path / "part-5.npz")
    assert len(FileDataset(tmp_path)) == 5 and group.stat().st_size < 10_000


def test_overlapping_datasets_share_a_group(tmp_path, decoded, one_group):
    paths = sorted(write_parts(tmp_path, [1] * 8, "npz").iterdir())
    first, second = FileDataset(paths[:5]), FileDataset([paths[0], *paths[4:]])
    assert ids(first) == [0, 1, 2, 3, 4] and ids(second) == [0, 4, 5, 6, 7]
    assert ids(FileDataset(paths[:5])) == [0, 1, 2, 3, 4] and len(decoded) == 8


@pytest.mark.parametrize("extension", ["npz", "parquet"])
@pytest.mark.parametrize("since", ["read", "indexed again", "cleared"])
def test_a_changed_file_is_an_error_only_when_it_is_read(
    tmp_path, cache_folder, one_group, extension, since
):
    dataset = FileDataset(write_parts(tmp_path, [3] * 6, extension))
    if since == "read":
        ids(dataset)
    write_parts(tmp_path, [1], extension)
    if since == "indexed again":
        assert len(FileDataset(tmp_path)) == 16
    if since == "cleared":
        shutil.rmtree(cache_folder)
    assert [int(dataset[index]["id"]) for index in range(3, 18)] == list(range(3, 18))
    for read in (lambda: list(DataLoader(dataset, 18)), lambda: dataset[2]):
        with pytest.raises(RuntimeError, match=f"part-0.{extension} has changed"):
            read()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[8:],
        lambda data: data.replace(b'"pieces":[2', b'"pieces":[3'),
    ],
    ids=["empty", "cut", "shifted", "index"],
)
def test_a_damaged_group_is_made_again(tmp_path, cache_folder, damage):
    older = FileDataset(write_parts(tmp_path, [2] * 6, "npz"))
    for dataset in (lambda: older, lambda: FileDataset(tmp_path)):
        for path in cache_folder.rglob("*.group"):
            shutil.move(path, moved := tmp_path / ".moved")
            path.write_bytes(damage(moved.read_bytes()))
        assert ids(dataset()) == list(range(12))


def test_a_dataset_outlives_its_groups_in_forked_workers(tmp_path, cache_folder):
    write_parts(tmp_path, [2] * 10, "jsonl")
    write(tmp_path / "part-9.jsonl", {"id": [18.0, 19.0], "label": [0, 0], "x": [[0, 1], [2, 3]]})
    sent = pickle.dumps(FileDataset(tmp_path))
    shutil.rmtree(cache_folder)
    assert ids(pickle.loads(sent), num_workers=2, worker_init_fn=int) == list(range(20))


def test_a_bad_file_is_named_and_leaves_nothing(tmp_path, cache_folder, one_group):
    write_parts(tmp_path, [2] * 6, "jsonl")
    (tmp_path / "part-3.jsonl").write_text('{"id": 1}\n{"id"\n')
    with pytest.raises(ValueError, match=r"^\S*part-3\.jsonl, line 2"):
        FileDataset(tmp_path)
    assert not [path for path in cache_folder.rglob("*.*") if path.stat().st_size]


def test_a_full_disk_names_the_remedy(tmp_path, cache_folder, one_group):
    resource = pytest.importorskip("resource")
    write_parts(tmp_path, [1000] * 6, "npz")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write the cache .*cache_dir="):
            FileDataset(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in cache_folder.rglob("*.*") if path.stat().st_size]
    assert len(FileDataset(tmp_path)) == 6000


def test_remote_files_are_grouped_without_their_urls(tmp_path, cache_folder):
    system = fsspec.filesystem("memory")
    for path in write_parts(tmp_path, [2] * 6, "npz").iterdir():
        system.pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    assert ids(FileDataset(f"memory://{tmp_path.name}")) == list(range(12))
    groups = [path.read_bytes() for path in cache_folder.rglob("*.group")]
    assert groups and not any(b"part-" in group for group in groups)


def test_progress_counts_files(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("liveloader._files.indexing._QUIET_SECONDS", 0)
    FileDataset(write_parts(tmp_path, [2] * 9, "npz"))
    assert capsys.readouterr().err.endswith("indexed 9 of 9 files, 18 rows read\n")


def _open_and_count(folder, decoded, counts):
    assert len(FileDataset(folder)) == 40
    counts.put(len(decoded))


@on_linux
def test_ranks_decode_each_file_once_between_them(tmp_path, decoded):
    write_parts(tmp_path, [1] * 40, "npz")
    counts = multiprocessing.SimpleQueue()
    arguments = {"target": _open_and_count, "args": (tmp_path, decoded, counts)}
    ranks = [multiprocessing.Process(**arguments) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 3
    assert sum(counts.get() for _ in ranks) == 40


@pytest.mark.slow
def test_killed_while_writing_a_group(tmp_path, cache_folder, one_group):
    write_parts(tmp_path, [2] * 5, "npz")
    script = """
        import os, signal
        from liveloader import FileDataset
        from liveloader._files import grouping
        grouping._MAX_UNGROUPED, grouping._GROUP_FILES = 3, 1 << 40
        grouping._GROUP_BYTES = 1 << 60
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        FileDataset("*.npz")
    """
    with start_script(tmp_path, script) as process:
        assert process.wait() == -signal.SIGKILL
    assert list(cache_folder.rglob("*.part"))
    assert ids(FileDataset(tmp_path / "*.npz")) == list(range(10))
    assert not list(cache_folder.rglob("*.part"))
