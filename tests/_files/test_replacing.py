"""Replacing and deleting the cache's files, under Windows' rule that a mapped file must stay."""

import gc
import gzip
import os
import pickle
import sys

import fsspec
import numpy as np
import pytest
from files import column, write, write_parts

from liveloader import FileDataset
from liveloader._files import grouping, index_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


@pytest.fixture(autouse=True)
def refused(monkeypatch):
    """Makes `os` refuse what Windows would, and lists the refused paths."""
    refused = []

    def refusing(function):
        def call(*paths, **options):
            with open("/proc/self/maps") as listed:
                mapped = {line.split(maxsplit=5)[-1].strip() for line in listed}
            for path in mapped.intersection(map(os.fspath, paths)):
                refused.append(path)
                raise PermissionError(13, "Permission denied", path)
            return function(*paths, **options)

        return call

    for name in ("unlink", "remove", "replace", "rename"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return refused


def kept(folder):
    """The extensions of the files in a cache, other than locks."""
    return sorted(p.suffix for p in folder.rglob("*") if p.is_file() and p.suffix != ".lock")


def in_memory(path):
    url = f"memory://{path.parent.name}/{path.name}"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    return url


def compressed(path):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    return packed


@pytest.mark.parametrize("extension", ["npz", "pt", "h5", "arrow", "parquet", "csv", "jsonl"])
@pytest.mark.parametrize("place", [compressed, in_memory, lambda path: in_memory(compressed(path))])
def test_a_staged_copy_is_unmapped_and_deleted(tmp_path, cache_folder, refused, extension, place):
    path = write(tmp_path / f"a.{extension}", {"id": np.arange(3)})
    assert column(FileDataset(place(path)), "id") == [0, 1, 2]
    assert (kept(cache_folder), refused) == ([".rows"], [])


@pytest.mark.parametrize("extension", ["npy", "arrow", "jsonl"])
def test_a_bad_file_keeps_its_error_and_leaves_no_copy(tmp_path, cache_folder, extension):
    (path := tmp_path / f"a.{extension}").write_bytes(b"not what its name says")
    with pytest.raises(ValueError, match=rf"a\.{extension}\.gz"):
        FileDataset(compressed(path))
    assert kept(cache_folder) == []


def test_a_staged_copy_that_stays_mapped_is_not_overwritten(tmp_path, cache_folder, monkeypatch):
    held, decode = [], index_store.decode
    monkeypatch.setattr(
        index_store, "decode", lambda *given: held.append(given[1].memory) or decode(*given)
    )
    for text in ("one\n", "another\n"):
        (tmp_path / "a.txt").write_text(text)
        assert list(FileDataset(compressed(tmp_path / "a.txt"))) == [text.strip()]
    assert [memory.tobytes() for memory in held] == [b"one\n", b"another\n"]


@pytest.mark.parametrize("suffix", [".rows", ".group"])
def test_an_entry_is_made_again_while_older_datasets_map_it(
    tmp_path, cache_folder, monkeypatch, refused, suffix
):
    if suffix == ".group":
        monkeypatch.setattr(grouping, "_MAX_UNGROUPED", 0)
    datasets = []
    for rows in (1, 2, 3):
        datasets.append(FileDataset(write_parts(tmp_path, [rows], "csv")))
        assert column(datasets[-1], "id") == list(range(rows))
    assert refused and kept(cache_folder) == [suffix] * 3
    assert column(FileDataset(tmp_path), "id") == [0, 1, 2]
    assert column(pickle.loads(pickle.dumps(datasets[-1])), "id") == [0, 1, 2]
    assert kept(cache_folder) == [suffix] * 3
    datasets.clear()
    gc.collect()
    assert len(FileDataset(write_parts(tmp_path, [4], "csv"))) == 4
    assert kept(cache_folder) == [suffix]


def test_a_pickled_dataset_takes_a_later_revision_of_its_entry(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setitem(index_store.REVISIONS, "csv", 0)
        sent = pickle.dumps(FileDataset(write_parts(tmp_path, [3], "csv")))
    monkeypatch.setitem(index_store.REVISIONS, "csv", 7)
    FileDataset(tmp_path)
    assert column(pickle.loads(sent), "id") == [0, 1, 2]


def test_a_readers_copy_is_replaced_by_a_new_version(tmp_path, cache_folder):
    def dataset(rows, reader):
        np.save(tmp_path / "a.npy", np.arange(rows))
        return FileDataset(in_memory(tmp_path / "a.npy"), reader=reader)

    mapping = dataset(1, lambda path: np.load(path, mmap_mode="r"))
    assert list(mapping) == [0]
    assert list(dataset(2, np.load)) == [0, 1] and list(mapping) == [0]
    assert kept(cache_folder) == [".npy"] * 2
    del mapping
    older = dataset(3, np.load)
    assert list(dataset(4, np.load)) == [0, 1, 2, 3] and kept(cache_folder) == [".npy"]
    with pytest.raises(RuntimeError, match=r"a\.npy has changed"):
        older[0]
