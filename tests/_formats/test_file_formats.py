"""What each format's samples are."""

import datetime
import decimal
import gzip
import math
import os
import pickle
import warnings

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from files import ARRAYS, TABLES, column, write, write_parts, write_tar
from helpers import TorchLoader, assert_same
from hypothesis import given
from hypothesis import strategies as st

from liveloader import DataLoader, FileDataset
from liveloader._files import runs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def small_chunks(monkeypatch):
    sizes = "arrays.CHUNK_BYTES", "arrow_cells.CHUNK_BYTES", "parquet.CHUNK_BYTES"
    for name in (*sizes, "arrow._SMALL_BATCH", "lines._BLOCK"):
        monkeypatch.setattr(f"liveloader._formats.{name}", 100)


@pytest.fixture(params=["NumPy", "kernel"])
def either_way(request, monkeypatch):
    """Rows are gathered by NumPy until the kernel is loaded."""
    runs.load_kernel()
    if request.param == "NumPy":
        monkeypatch.setattr(runs, "_kernel", None)


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("extension", ARRAYS + TABLES)
def test_rows_run_through_the_files(tmp_path, extension, small_chunks, either_way):
    dataset = FileDataset(write_parts(tmp_path, [3, 0, 50], extension))
    assert len(dataset) == 53
    assert dataset.locate(3) == (str(tmp_path / f"part-2.{extension}"), 0)
    assert dataset.locate(-1)[1] == 49
    assert column(dataset, "id") == list(range(53))
    assert isinstance(dataset[0]["id"], torch.Tensor if extension in ARRAYS else int)
    if "sv" not in extension:
        dtype = torch.float64 if "jsonl" in extension else torch.float32
        assert_same(dataset[7]["x"], torch.tensor([7, 7.5], dtype=dtype))
    ours = DataLoader(dataset, 16)
    assert_same(list(ours), list(TorchLoader(dataset, 16)))
    assert ours.report().path == "fused"
    for index in (53, -54):
        with pytest.raises(IndexError, match="53 rows"):
            dataset[index]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=np.uint8).reshape(4, 2, 3),
        np.arange(5),
        np.arange(12, dtype=">f4").reshape(4, 3),
        np.asfortranarray(np.arange(24.0).reshape(4, 2, 3)),
        np.array([[True], [False]]),
        np.arange(6, dtype=np.complex64).reshape(3, 2),
        np.arange(30_000, dtype=np.float32).reshape(3, -1),
        np.empty((3, 0)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
@pytest.mark.parametrize("extension", ["npy", "npy.gz", "compressed.npz", "h5"])
def test_arrays_of_any_layout(tmp_path, array, extension, either_way):
    path = tmp_path / f"a.{extension}"
    if "npy" in extension:
        with (gzip.open if "gz" in extension else open)(path, "wb") as file:
            np.save(file, array)
    else:
        write(path, {"x": array})
    (batch,) = DataLoader(FileDataset(path), 10)
    wanted = torch.from_numpy(array.astype(array.dtype.name, order="C"))
    assert_same(batch if "npy" in extension else batch["x"], wanted, strides=False)


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_of_any_layout(tmp_path, zipped):
    base = torch.rand(20, 6)
    saved = {
        "view": base[3:9, 1:4],
        "turned": base[:6].T,
        "half": base[:6].bfloat16(),
        "wide": base[0].expand(6, 6),
        "learnt": torch.nn.Parameter(base[:6]),
        "ragged": [torch.arange(n) for n in range(6)],
        "names": list("abcdef"),
    }
    torch.save({**saved, "epoch": 3}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    if not zipped and torch.__version__ >= "2.15":
        pytest.skip("torch 2.16 loads only zip archives safely")
    dataset = FileDataset(tmp_path)
    for row in range(6):
        wanted = {k: v[row].detach() if k != "names" else v[row] for k, v in saved.items()}
        assert_same(dataset[row], wanted, strides=False)
    torch.save(base, tmp_path / "b.pt")
    assert_same(FileDataset(tmp_path / "b.pt")[4], base[4])


@pytest.mark.parametrize("extension", ["npy", "npz", "h5", "pt", "safetensors", "arrow", "tar"])
def test_what_can_be_mapped_is_not_copied(tmp_path, cache_folder, extension):
    if extension == "pt" and torch.__version__ < "2.14":
        pytest.skip("an older torch may not tell where a tensor lies")
    values, path = np.random.rand(100, 1000), tmp_path / f"a.{extension}"
    if extension == "npy":
        np.save(path, values)
    elif extension == "tar":
        write_tar(path, {f"{n}.x": row.tobytes() for n, row in enumerate(values)})
    else:
        write(path, {"x": values})
    sample = FileDataset(path)[99]
    value = sample if extension == "npy" else sample["x"]
    assert (value if extension == "tar" else value.numpy().tobytes()) == values[99].tobytes()
    assert cached_bytes(cache_folder) < values.nbytes / 50


def test_a_sample_is_the_callers(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    dataset = FileDataset(tmp_path)
    dataset[0].add_(1)
    assert not dataset[0].any() and not np.load(tmp_path / "a.npy").any()


def test_records_strings_and_groups(tmp_path):
    records = np.array([(1, [1, 2], "é")] * 2, [("n", "i2"), ("v", "f4", 2), ("s", "U3")])
    np.save(tmp_path / "a.npy", records)
    wanted = {"n": torch.tensor(1).short(), "v": torch.tensor([1.0, 2]), "s": "é"}
    assert_same(FileDataset(tmp_path / "a.npy")[1], wanted)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/name"], file["version"] = ["a", "é"], 3
        file.create_dataset("train/tokens", (2,), h5py.vlen_dtype("i4"))[1] = [1, 2, 3]
        file.create_dataset("unwritten", (2, 2), "f4", fillvalue=7)
    wanted = {"train/name": "é", "train/tokens": torch.tensor([1, 2, 3]).int()}
    assert_same(FileDataset(tmp_path / "a.h5")[1], {**wanted, "unwritten": torch.full([2], 7.0)})


def test_nothing_in_a_pt_or_hdf5_file_is_lost_quietly(tmp_path):
    torch.save({"inputs": {"ids": torch.eye(2)}, "names": ("a", "b")}, tmp_path / "a.pt")
    assert_same(FileDataset(tmp_path)[0], {"inputs": {"ids": torch.eye(2)[0]}, "names": "a"})
    for mixed in (
        [torch.ones(2), None],
        [(torch.ones(2), 1)],
        [torch.ones(1, 2), torch.ones(1, 3)],
    ):
        torch.save({"x": mixed}, tmp_path / "a.pt")
        with pytest.raises(ValueError, match=r"a\.pt: it has a list .*reader="):
            FileDataset(tmp_path)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["type"] = [1], h5py.SoftLink("/x"), np.dtype("f4")
        file["z"] = h5py.ExternalLink("other.h5", "x")
    with pytest.raises(ValueError, match="'z' keeps its values in other files"):
        FileDataset(tmp_path / "a.h5")
    assert FileDataset(tmp_path / "a.h5", columns=["y"])[0] == {"y": 1}


def test_arrays_of_different_lengths_need_a_choice(tmp_path):
    path = write(tmp_path / "a.npz", {"x_train": np.zeros(5), "x_test": np.zeros(2)})
    with pytest.raises(ValueError, match=r"a\.npz.*'x_test' has 2.*columns="):
        FileDataset(path)
    assert len(FileDataset(path, columns="x_test")) == 2


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_arrows_types(tmp_path, extension, either_way):
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5)
    cases = {
        "small": (pa.array([0, 1], pa.int8()), np.int8(1)),
        "single": (pa.array([None, 1.5], pa.float32()), np.float32(1.5)),
        "unsigned": (pa.array([0, 2**63], pa.uint64()), torch.tensor(2**63, dtype=torch.uint64)),
        "gappy": ([None, 3], 3.0),
        "truth": ([False, True], True),
        "no text": (["a", None], ""),
        "coded": (pa.array(["a", "b"]).dictionary_encode(), "b"),
        "bytes": ([None, b"\xff\0"], b"\xff\0"),
        "day": ([None, moment.date()], "2024-01-02"),
        "moment": ([moment] * 2, "2024-01-02 03:04:05"),
        "precise": (pa.array([1500] * 2, pa.timestamp("ms", "UTC")), "1970-01-01 00:00:01.5Z"),
        "lasting": (pa.array([0, 1500], pa.duration("ms")), 1.5),
        "price": ([decimal.Decimal("1.25")] * 2, 1.25),
        "id": ([decimal.Decimal(10**18 + 1)] * 2, 10**18 + 1),
        "nothing": ([None, None], ""),
        "grid": ([[[1, 2], [3, 4]]] * 2, torch.tensor([[1, 2], [3, 4]])),
        "boxes": ([None, [[1, 2]]], torch.tensor([[1, 2]])),
        "fixed": (pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8(), 2)), torch.tensor([3, 4]).byte()),
        "tensor": (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3), "f4")),
            torch.ones(2, 3),
        ),
        "uneven": ([[[1], [2, 3]]] * 2, [[1], [2, 3]]),
        "words": ([["a"], ["b", "c"]], ["b", "c"]),
        "image": (
            [{"bytes": b"x", "size": [1, 2]}] * 2,
            {"bytes": b"x", "size": torch.tensor([1, 2])},
        ),
        "images": ([[{"bytes": b"\xff"}]] * 2, [{"bytes": b"\xff"}]),
    }
    dataset = FileDataset(write(tmp_path / f"a.{extension}", {k: v[0] for k, v in cases.items()}))
    assert_same(dataset[1], {name: case[1] for name, case in cases.items()})
    assert math.isnan(dataset[0]["gappy"]) and dataset[0]["boxes"].shape == (0, 2)
    regular = FileDataset(tmp_path, columns=cases.keys() - {"boxes", "uneven", "words", "images"})
    loader = DataLoader(regular, 2)
    assert_same(list(loader), list(TorchLoader(regular, 2)))
    assert loader.report().path == "fused"


@pytest.mark.parametrize("extension", ["parquet", "jsonl", "csv", "npz"])
def test_a_column_has_one_type_in_all_files(tmp_path, extension):
    write(tmp_path / f"1.{extension}", {"Price ": [1, 2], "n": [1, 2]})
    write(tmp_path / f"2.{extension}", {"N": [3], "price": [0.5]})
    (batch,) = DataLoader(FileDataset(tmp_path), 3)
    assert_same(batch, {"Price": torch.tensor([1, 2, 0.5]).double(), "n": torch.tensor([1, 2, 3])})
    assert list(FileDataset(tmp_path, columns=["N", "PRICE"])[2]) == ["n", "Price"]

    if extension == "jsonl":  # whose files may lack a key
        return
    write(tmp_path / f"3.{extension}", {"n": [3]})
    with pytest.raises(ValueError, match=rf"3\.{extension} has no column 'Price'"):
        FileDataset(tmp_path)
    with pytest.raises(ValueError, match=rf"3\.{extension}: it has no column 'price'.*'n'"):
        FileDataset(tmp_path, columns=["price"])
    with pytest.raises(ValueError, match=rf"3\.{extension} has no column 'm'"):
        FileDataset([tmp_path / f"3.{extension}", write(tmp_path / "4.csv", {"n": [1], "m": [1]})])
    assert column(FileDataset(tmp_path, columns=["n"]), "n") == [1, 2, 3, 3, 1]


def test_arrays_are_widened_but_never_reshaped_or_rounded(tmp_path):
    torch.save(torch.full((1, 2), 1.5).bfloat16(), tmp_path / "1.pt")
    np.save(tmp_path / "2.npy", np.full((1, 2), 3, np.uint8))
    assert_same(
        next(iter(DataLoader(FileDataset(tmp_path), 2))), torch.tensor([[1.5] * 2, [3] * 2])
    )
    np.save(tmp_path / "3.npy", np.zeros((1, 3)))
    with pytest.raises(ValueError, match=r"1\.pt has .*\(2,\), and .*3\.npy has .*\(3,\)"):
        FileDataset(tmp_path)
    np.save(tmp_path / "3.npy", np.full((1, 2), 2**60 + 1))
    with pytest.raises(ValueError, match=r"3\.npy: .* lose digits"):
        FileDataset(tmp_path)


_VALUES = [
    st.integers(-9, 9),
    st.integers(-9, 9) | st.none(),
    st.integers(-9, 9) | st.floats(-9, 9),
    st.integers(-(2**64), 2**64) | st.floats(0, 1) | st.none(),
    st.booleans() | st.none() | st.integers(0, 1),
    st.text(max_size=2) | st.integers(0, 9) | st.none(),
    st.lists(st.integers(0, 9) | st.floats(0, 1) | st.none(), max_size=2) | st.none(),
    st.lists(st.lists(st.integers(0, 9), max_size=2), max_size=2) | st.integers(0, 1),
]


@pytest.mark.slow
@given(st.sampled_from(_VALUES).flatmap(lambda v: st.lists(v, min_size=2, max_size=6)), st.data())
def test_it_does_not_matter_how_rows_are_cut(tmp_path_factory, values, data):
    def read(parts, block):
        folder = tmp_path_factory.mktemp("cut")
        for number, part in enumerate(parts):
            write(folder / f"{number}.jsonl", {"v": part})
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            patch.setattr("liveloader._formats.lines._BLOCK", block)
            return repr([(type(row["v"]), row["v"]) for row in FileDataset(folder)])

    cut = data.draw(st.integers(1, len(values) - 1))
    assert read([values], 10**6) == read([values], 1) == read([values[:cut], values[cut:]], 10**6)


@pytest.mark.parametrize("extension", [*ARRAYS, *TABLES[:4], "npy", "csv.gz", "tar"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9])
def test_a_truncated_file_is_named(tmp_path, extension, share):
    path, values = tmp_path / f"cut.{extension}", np.random.rand(20_000)
    if extension == "npy":
        np.save(path, values)
    elif extension == "tar":
        write_tar(path, {f"{n}.x": b"x" * 512 for n in range(98)})
    else:
        write(path, {"x": values})
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(ValueError, match=f"cut.{extension}"):
        FileDataset(path)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_opening_a_file_runs_none_of_its_code(tmp_path):
    bomb = Bomb(tmp_path / "ran")
    np.save(tmp_path / "a.npy", np.array([bomb]))
    np.savez(tmp_path / "a.npz", x=np.array([bomb]))
    torch.save({"x": bomb}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(bomb, protocol=2))
    for name in ("a.npy", "a.npz", "a.pt", "b.pt"):
        with pytest.raises(ValueError, match=f"{name}: .*can run any code"):
            FileDataset(tmp_path / name)
    assert not bomb.path.exists()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", external=[(str(tmp_path / "a.npy"), 0, 4)])
    with pytest.raises(ValueError, match="other files"):
        FileDataset(tmp_path / "a.h5")


@pytest.mark.parametrize("extension", ["compressed.npz", "chunked.h5", "parquet", "csv.gz"])
def test_decoded_size_has_a_limit(tmp_path, extension, cache_folder):
    path = write(tmp_path / f"a.{extension}", {"x": np.zeros(100_000)})
    with pytest.raises(ValueError, match=f"a.{extension}: .*max_decoded_bytes="):
        FileDataset(path, max_decoded_bytes=100_000)
    assert not cached_bytes(cache_folder)
    assert len(FileDataset(path)) == 100_000


def test_a_declared_petabyte_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**15,), "u1", chunks=True)
    with pytest.raises(ValueError, match="1,000,000,000,000,000 bytes"):
        FileDataset(tmp_path)


@pytest.mark.parametrize(("version", "is_safe"), [("2.9.1+cpu", False), ("2.10.0", True)])
def test_a_torch_that_cannot_load_safely_is_named(tmp_path, monkeypatch, version, is_safe):
    torch.save(torch.arange(3), tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(FileDataset(tmp_path / "a.pt")) == 3
    assert any("upgrade to torch 2.10" in str(each.message) for each in caught) != is_safe


def test_a_warning_that_is_raised_does_not_pass_for_damage(tmp_path, monkeypatch):
    torch.save(torch.arange(3), tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    warnings.simplefilter("error", UserWarning)
    with pytest.raises(UserWarning, match="safely"):
        FileDataset(tmp_path / "a.pt")
