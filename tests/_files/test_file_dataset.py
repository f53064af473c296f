"""Finding files, the cache, and a `FileDataset` under loaders."""

import os
import pickle
import shutil
import signal
import sys
import time
import zipfile

import fsspec
import h5py
import numpy as np
import pytest
import torch
from files import column, write, write_parts
from helpers import TorchLoader, assert_same, printed, run_script, start_script, through_a_file
from scipy.stats import chisquare
from torch.utils.data import ConcatDataset, StackDataset, Subset
from torchvision.transforms import v2

from liveloader import DataLoader, FileDataset, Negatives, RandomIdentitySampler, TransformedDataset


@pytest.fixture
def parts(tmp_path):
    return FileDataset(write_parts(tmp_path, [10, 0, 30, 60]))


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def names(dataset):
    return [os.path.basename(path) for path in dataset.files]


def test_files_come_in_natural_order_however_they_are_given(tmp_path, monkeypatch):
    folder = tmp_path / "my [data] é"
    order = ["part-2.csv", "Part-3.CSV", "part-10.csv"]
    for name in [*order, "._part-2.csv", "_temporary/part-1.csv", "sub/part-1.csv"]:
        write(folder / name, {"a": [1]})
    (folder / "README.md").touch()
    (folder / "sub" / "circle").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    assert names(FileDataset(folder)) == [*order, "part-1.csv"]
    listed = [folder / name for name in reversed(order)]
    for given in (
        folder / "*.csv",
        f"{folder.name}/*.csv",
        listed,
        iter(listed * 2),
        f"file://{folder}/*.csv",
    ):
        assert names(dataset := FileDataset(given)) == order
    monkeypatch.chdir(folder)
    assert dataset[0] == {"a": 1}


def test_what_lies_beside_the_data(tmp_path):
    for name in ("v1/a.csv", "v1/_temporary/a.csv", "v1/cache-0123456789abcdef.arrow"):
        write(tmp_path / name, {"a": [1]})
    (tmp_path / "v1" / "_SUCCESS").touch()
    (tmp_path / "latest").symlink_to("v1")
    for given in (
        tmp_path,
        tmp_path / "v1/**/*.csv",
        tmp_path / "v1/*",
        (tmp_path / "v1").as_uri(),
    ):
        assert FileDataset(given).files == (str(tmp_path / "v1" / "a.csv"),)
    assert len(FileDataset(tmp_path / "v1/_temp*/*.csv")) == 1
    (tmp_path / "b.csv.zst").touch()
    with pytest.warns(UserWarning, match=r"b\.csv\.zst"):
        FileDataset(tmp_path)


def test_urls_of_any_file_system(tmp_path):
    for value in (1, 2):
        fsspec.filesystem("memory").pipe("/rows/b[1].csv", b"a\n%d\n" % value)
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("rows/a.csv", f"a\n{value}\n")
        zipped = [f"zip://{inner}::{tmp_path}/a.zip" for inner in ("rows/a.csv", "", "*/*.csv")]
        for url in ("memory://rows", "memory://rows/*.csv", "memory://rows/b[1].csv", *zipped):
            assert list(FileDataset(url)) == [{"a": value}]


def test_a_file_that_is_rewritten_between_batches(tmp_path):
    for number in range(20):
        np.save(tmp_path / f"{number}.npy", np.ones((1000, 16)))
    iterator = iter(DataLoader(FileDataset(tmp_path), 256, shuffle=True))
    for _ in range(30):
        next(iterator)
    np.save(tmp_path / "0.npy", np.zeros((1000, 16)))
    time.sleep(0.01)
    with pytest.raises(RuntimeError, match=r"0\.npy has changed"):
        next(iterator)


def test_what_cannot_be_read_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No file matches .*\*\.parquet"):
        FileDataset(tmp_path / "*.parquet")
    (tmp_path / "a.xlsx").write_bytes(b"PK\x03\x04")
    with pytest.raises(FileNotFoundError, match="holds no file of a format"):
        FileDataset(tmp_path)
    with pytest.raises(ValueError, match=r"a\.xlsx.*format=.*reader="):
        FileDataset(tmp_path / "*")
    with pytest.raises(ValueError, match="Excel workbook"):
        FileDataset(tmp_path, format="csv")
    write(tmp_path / "a.csv", {"a": [1]})
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(
        ValueError, match=r"a\.csv have columns, and those of .*notes\.txt have none"
    ):
        FileDataset(tmp_path)
    wrong = {"columns": [0], "encoding": "zip", "delimiter": "::", "decimal": ";", "skip_lines": -1}
    for name, value in {**wrong, "format": "xls", "reader": 1, "text_columns": ["b"]}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            FileDataset(tmp_path / "a.csv", **{name: value})


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    write_parts(tmp_path, [1], "h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"needs h5py: .*liveloader\[files\]"):
        FileDataset(tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_batches_are_torchs_and_mix_all_files(parts, workers):
    def epoch(kind):
        generator = torch.Generator().manual_seed(1)
        return list(kind(parts, 50, True, num_workers=workers, generator=generator))

    assert_same(batches := epoch(DataLoader), epoch(TorchLoader))
    assert sorted(ids(batches)) == list(range(100))
    assert all(len({parts.locate(i)[0] for i in batch["id"]}) == 3 for batch in batches)


def test_within_torchs_wrappers(parts, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(100))))
    lines = FileDataset(tmp_path / "a.txt")
    joined = Subset(ConcatDataset([parts, parts]), [150, 3, -1, 99])
    for dataset in (
        joined,
        StackDataset(parts, lines),
        StackDataset(lines, lines),
        ConcatDataset([lines] * 2),
    ):
        loader = DataLoader(dataset, 3)
        assert_same(list(loader), list(TorchLoader(dataset, 3)))
        assert loader.report().path == "fused"


def test_a_subclass_is_read_as_written(parts, tmp_path):
    class Pairs(FileDataset):
        def __getitem__(self, index):
            row = super().__getitem__(index)
            return row["x"], row["label"]

    for kind in (DataLoader, TorchLoader):
        assert next(iter(kind(Pairs(tmp_path), 3)))[1].tolist() == [0, 1, 2]


def test_transforms(parts, tmp_path):
    pairs = TransformedDataset(parts, lambda row: (row["x"] * 2, row["label"]))
    loader = DataLoader(pairs, 7, num_workers=2)
    assert_same(list(loader), list(TorchLoader(pairs, 7)))
    (row,) = loader.fetch([1], before_transform=True)
    loader.replace([0], [row], before_transform=True)
    assert next(iter(loader))[0][0].tolist() == [2, 3]


@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8)])
def test_images_are_augmented_as_they_are_from_memory(tmp_path, shape):
    images = torch.randint(256, (20, *shape), dtype=torch.uint8)
    np.save(tmp_path / "1.npy", images[:5].numpy())
    torch.save(images[5:].clone(), tmp_path / "2.pt")
    steps = v2.Compose([v2.RandomCrop(6), v2.ToDtype(torch.float32, scale=True)])
    epochs = []
    for dataset in (FileDataset(tmp_path), images):
        loader = DataLoader(TransformedDataset(dataset, steps), 8, True, seed=0)
        loader.replace([3], images[:1], before_transform=True)
        epochs.append((list(loader), loader.report().path))
    assert_same(epochs[0][0], epochs[1][0])
    assert epochs[0][1] == "fused" or len(shape) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_edits_and_resume(tmp_path, workers):
    columns = {"id": list(range(12)), "label": [0] * 12, "name": list("abcdefghijkl")}
    dataset = FileDataset(write(tmp_path / "a.csv", columns))
    loader = DataLoader(dataset, 4, num_workers=workers, pad_last=True)
    next(iterator := iter(loader))
    loader.relabel([4], [7])
    loader.exclude([5])
    loader.replace([6, 11], ["new", "last"], field="name")
    resumed = DataLoader(dataset, 4, pad_last=True)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert_same(rest := list(iterator), list(resumed))
    assert [batch["name"] for batch in rest] == [["e", "new", "h", "i"], ["j", "k", "last", "last"]]
    assert rest[0]["label"].tolist() == [7, 0, 0, 0]


def test_negatives_come_from_all_files_in_proportion(parts):
    loader = DataLoader(parts, 10, seed=0, negatives=Negatives(50, differ="label"), num_workers=2)
    drawn = []
    for anchors, negatives in loader:
        assert (negatives["label"] != anchors["label"][:, None]).all()
        assert_same(negatives["x"][..., 0].long(), negatives["id"], strides=False)
        drawn += negatives["id"].flatten().tolist()
    counts = np.histogram(drawn, [0, 10, 40, 100])[0]
    assert chisquare(counts, [500, 1500, 3000]).pvalue > 0.001
    assert loader.report().path == "fused"


def table_rows(path):
    with h5py.File(path) as file:
        return [{"label": n, "x": x} for n, x in zip(file["label"], file["x"], strict=True)]


@pytest.mark.parametrize("kind", [DataLoader, TorchLoader])
@pytest.mark.parametrize("reader", [None, table_rows])
def test_identities_by_column(tmp_path, kind, reader):
    dataset = FileDataset(write_parts(tmp_path, [10, 30], "h5"), reader=reader)
    for labels in ("label", None):
        sampler = RandomIdentitySampler(dataset, 8, 4, labels=labels)
        for batch in kind(dataset, 8, sampler=sampler):
            assert batch["label"].unique(return_counts=True)[1].tolist() == [4, 4]


class Opened:
    """Holds a file open, as a reader's sequence may, and refuses use in another process."""

    def __init__(self, path):
        self.values, self.process = h5py.File(path)["id"], os.getpid()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        assert self.process == os.getpid()
        return {"id": self.values[row]}


@pytest.mark.parametrize("kind", [DataLoader, TorchLoader])
@pytest.mark.parametrize("options", [{}, {"reader": Opened, "max_open": 2}])
def test_hdf5_in_four_forked_workers(tmp_path, kind, options):
    write_parts(tmp_path, [20] * 5, "chunked.h5")
    dataset = FileDataset(tmp_path, **options)
    assert dataset[99]["id"] == 99
    loader = kind(dataset, 8, num_workers=4, multiprocessing_context="fork", worker_init_fn=int)
    assert ids(loader) == list(range(100))
    assert column(pickle.loads(pickle.dumps(dataset)), "id") == list(range(100))
    assert len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)) <= options.get("max_open", 0)


def test_a_readers_faults_name_the_file(parts, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        FileDataset(tmp_path, reader=lambda path: 1 / 0)
    assert "part-0.parquet" in printed(caught.value)
    with pytest.raises(TypeError, match=r"part-0\.parquet it returned a dict"):
        FileDataset(tmp_path, reader=lambda path: {"a": 1})


@pytest.mark.slow
def test_five_thousand_files_under_a_low_limit(tmp_path):
    script = """
        import resource, numpy as np
        from torch.utils.data import DataLoader as TorchLoader
        from liveloader import DataLoader, FileDataset
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for number in range(5000):
            np.save(f"{number}.npy", np.arange(2 * number, 2 * number + 2))
        dataset = FileDataset("*.npy")
        ours = DataLoader(dataset, 999, True, num_workers=2)
        for loader in (ours, TorchLoader(dataset, 999, True)):
            assert sorted(n for batch in loader for n in batch.tolist()) == list(range(10000))
        mapped = FileDataset("*.npy", reader=lambda path: np.load(path, mmap_mode="r"))
        print(np.concatenate(list(DataLoader(mapped, 999))).tolist() == list(range(10000)))
    """
    with start_script(tmp_path, script) as process:
        out, err = process.communicate()
    assert out == "True\n", err


def test_mappings_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("liveloader._files.maps._MAX_MAPPED", 4)
    monkeypatch.setattr("liveloader._workers.threads._MAX_BUNDLE", 1)
    dataset = FileDataset(write_parts(tmp_path, [2] * 40, "npz"))
    assert sorted(ids(DataLoader(dataset, 3, True, num_workers=2))) == list(range(80))
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            # Each of the two threads may add a batch's files before the limit is seen.
            assert 0 < maps.read().count(str(tmp_path)) < 4 + 2 * 3


@pytest.mark.parametrize("extension", ["npz", "parquet", "csv"])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_changed_file_is_an_error_until_it_is_indexed_again(tmp_path, extension, was_read):
    dataset = FileDataset(write_parts(tmp_path, [5000] + [2] * 20, extension))
    loader = DataLoader(dataset, 5040, num_workers=1, on_error="skip")
    if was_read:
        list(loader)
    write_parts(tmp_path, [1], extension)
    for read in (lambda: list(loader), lambda: dataset[4999]):
        with pytest.raises(RuntimeError, match=f"part-0.{extension} has changed"):
            read()
    assert len(FileDataset(tmp_path)) == 41
    os.remove(dataset.files[0])
    with pytest.raises(RuntimeError, match="was removed"):
        dataset[0]


def entries(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.rows")}


def test_the_cache_is_private_reused_and_never_stale(tmp_path, cache_folder):
    path = write(tmp_path / "a.csv", {"a": [1]})
    FileDataset(path)
    before, status = entries(cache_folder), path.stat()
    assert [entry.stat().st_mode & 0o077 for entry in before] == [0]
    assert FileDataset(path)[0] == {"a": 1} and entries(cache_folder) == before
    time.sleep(0.02)  # file times move in ticks
    write(path, {"a": [2]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert FileDataset(path)[0] == {"a": 2} and len(entries(cache_folder)) == 1
    assert FileDataset(path, text_columns="a")[0] == {"a": "2"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[8:],
        lambda data: data.replace(b'"pieces":[', b'"pieces":[1'),
        lambda data: data[:-1] + b"\x63",
    ],
    ids=["empty", "cut", "shifted", "index", "version"],
)
def test_a_damaged_entry_is_made_again(parts, tmp_path, cache_folder, damage):
    for path in entries(cache_folder):
        path.write_bytes(damage(path.read_bytes()))
    assert column(FileDataset(tmp_path), "id") == column(parts, "id") == list(range(100))


def test_a_dataset_outlives_its_cache(parts, cache_folder):
    sent = pickle.dumps(parts)
    shutil.rmtree(cache_folder)
    assert column(pickle.loads(sent), "id") == list(range(100))


def test_a_full_disk_names_the_file_and_leaves_nothing(tmp_path, cache_folder):
    resource = pytest.importorskip("resource")
    path = write(tmp_path / "a.parquet", {"a": np.arange(100_000)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cache of .*a\.parquet in .*cache_dir="):
            FileDataset(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in cache_folder.rglob("*.*") if path.stat().st_size]
    assert FileDataset(path)[-1] == {"a": 99_999}
    with pytest.raises(OSError, match="cache_dir="):
        FileDataset(path, cache_dir=path)


@pytest.mark.slow
def test_killed_while_indexing(tmp_path, cache_folder):
    write_parts(tmp_path, [100] * 4)
    script = """
        import os, signal
        from liveloader import FileDataset
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        FileDataset("*.parquet")
    """
    with start_script(tmp_path, script) as process:
        assert process.wait() == -signal.SIGKILL
    assert list(cache_folder.rglob("*.part"))
    assert column(FileDataset(tmp_path), "id") == list(range(400))
    assert not list(cache_folder.rglob("*.part"))


@pytest.mark.slow
def test_ranks_decode_each_file_once_between_them(tmp_path):
    write_parts(tmp_path, [100] * 12)
    script = """
        import os, time
        from liveloader import FileDataset
        os.fsync = lambda descriptor: (os.write(1, b"x"), time.sleep(0.1))
        if not os.fork():
            os._exit(FileDataset("*.parquet")[-1]["id"] != 1199)
        assert FileDataset("*.parquet")[-1]["id"] == 1199 and not os.wait()[1]
    """
    with start_script(tmp_path, script) as process:
        out, err = process.communicate()
    assert (process.returncode, out) == (0, "x" * 12), err


def test_only_long_indexing_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("liveloader._files.indexing._QUIET_SECONDS", 1000)
    FileDataset(write_parts(tmp_path, [1]))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("liveloader._files.indexing._QUIET_SECONDS", 0)
    FileDataset(write_parts(tmp_path, [2, 3]))
    assert capsys.readouterr().err.endswith("indexed 2 of 2 files, 5 rows read\n")


@pytest.mark.slow
def test_a_second_opening_imports_no_format_and_no_numba(parts, tmp_path):
    script = """
        import sys
        from liveloader import DataLoader, FileDataset
        batches = list(DataLoader(FileDataset("*.parquet"), 10))
        print(len(batches), {"pyarrow", "numba"} & set(sys.modules))
    """
    assert run_script(tmp_path, script) == "10 set()\n"
