"""A sound file is read, or refused with the true cause. It is never called damaged."""

import datetime
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from files import column, write
from helpers import assert_same

from liveloader import FileDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def refused(path, cause, **options):
    with pytest.raises(ValueError, match=f"{path.name}: .*{cause}") as caught:
        FileDataset(path, **options)
    assert "damaged" not in str(caught.value)


def test_safetensors_of_every_type(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 int64 uint64 float16 bfloat16 float64 complex64"
    tensors = {n: (torch.rand(3, 2) * 9).to(getattr(torch, n)) for n in sorted(names.split())}
    path = tmp_path / "a.safetensors"
    safetensors.torch.save_file(tensors | {"step": torch.tensor(1)}, path, {"format": "pt"})
    assert_same(FileDataset(path)[2], {name: values[2] for name, values in tensors.items()})


def test_safetensors_that_are_no_rows(tmp_path):
    path = tmp_path / "a.safetensors"
    weights = {f"{n}.weight": torch.zeros(n + 1, 2) for n in range(300)}
    safetensors.torch.save_file(weights | {"q": torch.zeros(2).to(torch.float8_e5m2)}, path)
    refused(path, "'q' holds F8_E5M2")
    assert len(FileDataset(path, columns="4.weight")) == 5
    safetensors.torch.save_file(weights, path)
    refused(path, "differ in length: '0.weight' has 1, .{,200}a model's weights")


def test_a_parquet_footer_that_counts_no_rows(tmp_path):
    data = bytearray(write(tmp_path / "a.parquet", {"x": list(range(6))}).read_bytes())
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    data[data.index(b"\x16\x0c\x19", footer) + 1] = 0
    (tmp_path / "a.parquet").write_bytes(data)
    assert pq.read_metadata(tmp_path / "a.parquet").num_rows == 0
    assert column(FileDataset(tmp_path), "x") == list(range(6))


def test_parquet_with_empty_row_groups_and_dotted_names(tmp_path):
    table = pa.table({"a": [{"b": 1}], "a.b": [2]})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for part in (table[:0], table, table[:0], table):
            writer.write_table(part)
    assert list(FileDataset(tmp_path)) == table.to_pylist() * 2
    assert list(FileDataset(tmp_path, columns="a.b")) == [{"a.b": 2}] * 2


def test_parquet_without_its_rows(tmp_path):
    metadata = pq.read_metadata(write(tmp_path / "a.parquet", {"x": [1]}))
    metadata.set_file_path("a.parquet")
    metadata.write_metadata_file(tmp_path / "summary.parquet")
    refused(tmp_path / "summary.parquet", "in other files, such as 'a.parquet'")
    (tmp_path / "b.parquet").write_bytes(b"PARE" + bytes(100) + b"PARE")
    refused(tmp_path / "b.parquet", "encrypted")


@pytest.mark.filterwarnings("ignore:Feather V1")
def test_the_first_version_of_feather(tmp_path):
    table = pa.table({"n": [1, 2], "s": ["a", "b"], "coded": pa.array("cd").dictionary_encode()})
    pa.feather.write_feather(table, tmp_path / "a.feather", version=1)
    assert list(FileDataset(tmp_path)) == table.to_pylist()
    assert FileDataset(tmp_path, columns="s")[1] == {"s": "b"}


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_arrows_tensors(tmp_path, extension):
    def tensors(values, kind, **options):
        kind = pa.fixed_shape_tensor(kind, values.shape[1:], **options)
        flat = pa.array(values.reshape(len(values), -1).tolist(), kind.storage_type)
        return pa.ExtensionArray.from_storage(kind, flat)

    values = np.arange(48).reshape(2, 2, 3, 4)
    turned = tensors(values, pa.int16(), permutation=[2, 0, 1])  # as the format defines it
    gappy = tensors(np.array([[[1, 2]], [[None, 3]]]), pa.int8())
    columns = {"mask": tensors(values % 3 == 0, pa.bool_()), "turned": turned, "gappy": gappy}
    wanted = {
        "mask": torch.tensor(values[1] % 3 == 0),
        "turned": torch.tensor(values[1]).short().permute(2, 0, 1),
        "gappy": torch.tensor([[np.nan, 3]]).double(),
    }
    assert_same(FileDataset(write(tmp_path / f"a.{extension}", columns))[1], wanted, strides=False)


def test_arrows_rarer_layouts(tmp_path):
    codes, places = pa.array([0, 1], pa.int8()), pa.array([0, 0], pa.int32())
    cases = {
        "view": (pa.array(["a", "b" * 20], pa.string_view()), "b" * 20),
        "list view": (pa.array([None, [1, 2]], pa.list_view(pa.int64())), torch.tensor([1, 2])),
        "runs": (pa.RunEndEncodedArray.from_arrays([2], ["a"]), "a"),
        "dense": (pa.UnionArray.from_dense(codes, places, [pa.array([1]), pa.array(["a"])]), "a"),
        "sparse": (pa.UnionArray.from_sparse(codes, [pa.array([1, 2]), pa.array("ab")]), "b"),
        "map": (pa.array([None, [("k", 1)]], pa.map_(pa.string(), pa.int8())), [["k", 1]]),
        "interval": (pa.array([None, (1, 2, 3)], pa.month_day_nano_interval()), [1, 2, 3]),
        "pairs": (pa.array([None, ["a", "b"]], pa.list_(pa.string(), 2)), ["a", "b"]),
        "no fields": (pa.array([{}, {}], pa.struct([])), {}),
    }
    path = write(tmp_path / "a.arrow", {name: case[0] for name, case in cases.items()})
    assert_same(FileDataset(path)[1], {name: case[1] for name, case in cases.items()})


def test_a_stream_whose_dictionaries_change(tmp_path):
    kind, words = pa.dictionary(pa.int8(), pa.string()), [f"w{n}" for n in range(300)]
    with pa.ipc.new_stream(tmp_path / "a.arrows", pa.schema({"x": kind})) as writer:
        for start in range(0, 300, 100):
            writer.write_table(pa.table({"x": pa.array(words[start : start + 100], kind)}))
    assert column(FileDataset(tmp_path), "x") == words


def test_times_in_a_zone(tmp_path):
    def times(zone):
        return {"t": pa.array([1500, None, 0], pa.timestamp("ms", zone))}

    known = FileDataset(write(tmp_path / "a.arrow", times("Etc/UTC")))
    assert column(FileDataset(write(tmp_path / "b.arrow", times("UTC"))), "t") == [
        "1970-01-01 00:00:01.5Z",
        "",
        "1970-01-01 00:00:00Z",
    ]
    assert known[0]["t"] == "1970-01-01 00:00:01.5+0000"
    refused(write(tmp_path / "c.arrow", times("Mars/Olympus")), "'Mars/Olympus'.*tzdata")


def test_hdf5_links_that_lead_nowhere(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["g/x"], file["old"], file["loop"] = [1], h5py.SoftLink("/gone"), h5py.SoftLink("/loop")
    with pytest.warns(UserWarning, match="a link is left out, since 'loop' links to '/loop'"):
        assert FileDataset(path)[0] == {"g/x": 1}
    assert FileDataset(path, columns="g/x")[0] == {"g/x": 1}
    refused(path, "'old' links to '/gone'", columns="old")
    refused(path, "no column 'g'. Its columns are 'g/x'", columns="g")


def test_an_hdf5_filter_that_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (2,), "compression": 32099, "allow_unknown_filter": True}
        file.create_dataset("x", (2,), "u1", **options).id.write_direct_chunk((0,), b"packed")
    refused(tmp_path / "a.h5", "'x' is compressed with the filter 32099.*hdf5plugin")


def test_hdf5_chunks_of_any_shape(tmp_path, monkeypatch):
    monkeypatch.setattr("liveloader._formats.hdf5._CHUNKS_A_READ", 4)
    monkeypatch.setattr("liveloader._formats.arrays.CHUNK_BYTES", 100)
    values = np.arange(150).reshape(50, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for chunks in [(1, 1), (7, 2), (20, 1)]:
            file.create_dataset(str(chunks), data=values, chunks=chunks, compression="gzip")
    dataset = FileDataset(tmp_path)
    assert [column(dataset, name) for name in dataset[0]] == [values.tolist()] * 3


@pytest.mark.parametrize("zipped", [True, False])
def test_what_torchs_safe_loader_does_not_read(tmp_path, zipped):
    path, options = tmp_path / "a.pt", {"_use_new_zipfile_serialization": zipped}
    for protocol in (4, 5):
        torch.save(torch.ones(2), path, pickle_protocol=protocol, **options)
        refused(path, "pickle_protocol=")
    torch.save({"x": torch.ones(2), "day": datetime.date.today()}, path, **options)
    is_read = zipped or torch.__version__ < "2.15"
    refused(path, r"holds datetime\.date" if is_read else "(holds datetime|before torch 1.6)")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_torchscript_model(tmp_path):
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(str(tmp_path / "a.pt"))
    refused(tmp_path / "a.pt", "TorchScript model")


def test_an_npz_that_zipfile_cannot_unpack(tmp_path):
    data = bytearray(write(tmp_path / "a.npz", {"x": np.ones(2)}).read_bytes())
    data[data.index(zipfile.stringCentralDir) + 10] = 9  # Deflate64, as Windows writes
    (tmp_path / "a.npz").write_bytes(data)
    refused(tmp_path / "a.npz", "'x.npy' is encrypted, or compressed in a way")
