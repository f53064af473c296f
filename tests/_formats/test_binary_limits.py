"""Small files that stand for too much are refused before the memory or the time is spent."""

import io
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from files import column, write, write_tar
from helpers import run_script

from liveloader import FileDataset

LONG, MANY = pa.array(["x" * 500_000]), 100_000
LIMIT = 50 << 20


def repeated(count=MANY):
    return pa.DictionaryArray.from_arrays(np.zeros(count, "i4"), LONG)


def nulls(count):
    return pa.Array.from_buffers(pa.null(), count, [None])


def arrow_columns():
    view = LONG.cast(pa.string_view()).buffers()
    views = [None, pa.py_buffer(view[1].to_pybytes()[:16] * MANY), view[2]]
    starts, sizes = np.zeros(MANY, "i4"), np.full(MANY, MANY, "i4")
    return {
        "dictionary": repeated(),
        "nested": pa.StructArray.from_arrays(
            [pa.ListArray.from_arrays([0, MANY], repeated())], "a"
        ),
        "nulls": nulls(2 * 10**9),
        "lists of nulls": pa.LargeListArray.from_arrays([0, 10**11], nulls(10**11)),
        "runs": pa.RunEndEncodedArray.from_arrays([10**10], [1.0]),
        "views": pa.Array.from_buffers(pa.string_view(), MANY, views),
        "list views": pa.ListViewArray.from_arrays(starts, sizes, pa.array(np.zeros(MANY))),
        "zeros": pa.array(np.zeros(80_000_000)),
    }


def write_too_large(folder):
    options = pa.ipc.IpcWriteOptions(compression="zstd", allow_64bit=True)
    for name, values in arrow_columns().items():
        batch = pa.record_batch({"a": values})
        for new, extension in [(pa.ipc.new_file, "arrow"), (pa.ipc.new_stream, "arrows")]:
            with new(folder / f"{name}.{extension}", batch.schema, options=options) as writer:
                writer.write_batch(batch)
    late = pa.DictionaryArray.from_arrays(
        (np.arange(MANY) > 99).astype("i4"), ["", LONG[0].as_py()]
    )
    for name, values in {
        "dictionary": repeated(),
        "late": late,
        "list": pa.ListArray.from_arrays([0, MANY], repeated()),
        "zeros": pa.ListArray.from_arrays([0, 10**7], np.zeros(10**7)),
    }.items():
        options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
        pq.write_table(pa.table({"a": values}), folder / f"{name}.parquet", **options)
    with h5py.File(folder / "chunk.h5", "w") as file:
        array = file.create_dataset(
            "x", (1,), "u1", chunks=(2**31,), maxshape=(None,), compression=1
        )
        array.id.write_direct_chunk((0,), b"never read")
    with h5py.File(folder / "empty rows.h5", "w") as file:
        file.create_dataset("x", (10**15, 0), "u1")
    np.save(folder / "empty rows.npy", np.empty((10**15, 0)))
    columns = np.zeros((5000, 1000), order="F")
    np.savez_compressed(folder / "columns.npz", **{f"a{n}": columns for n in range(3)})
    torch.save({"x": [torch.zeros(MANY)] * 20_000}, folder / "repeated.pt")
    write_tar(folder / "hashes.tar", {f"{n}.rf.{n}.jpg": b"" for n in range(12_000)})


def write_too_wide(folder):
    names = [f"c{n}" for n in range((1 << 16) + 1)]
    table = pa.table(dict.fromkeys(names, pa.array([1], pa.int8())))
    pa.feather.write_feather(table, folder / "a.arrow", "uncompressed")
    write(folder / "struct.arrow", {"a": table.to_struct_array()})
    pq.write_table(table, folder / "a.parquet", write_statistics=False, use_dictionary=False)
    safetensors.numpy.save_file(dict.fromkeys(names, np.zeros(0)), folder / "a.safetensors")
    write_tar(folder / "a.tar", {f"0.{name}": b"" for name in names})
    np.save(member := io.BytesIO(), np.zeros(1))
    with zipfile.ZipFile(folder / "a.npz", "w") as archive:
        for name in names:
            archive.writestr(f"{name}.npy", member.getvalue())
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"] = [1]
        for name in names:
            file.id.links.create_hard(name.encode(), file.id, b"x")


_CAPPED = """
    import io, pathlib, resource, sys, time
    import h5py, psutil, pyarrow.compute, pyarrow.parquet
    from liveloader import FileDataset

    room = psutil.Process().memory_info().data + (600 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    seconds = int(time.process_time()) + 30
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    sys.stderr = io.StringIO()  # the progress line
    for path in sorted(pathlib.Path("files").iterdir()):
        try:
            FileDataset(path, max_decoded_bytes=%d)
        except (ValueError, MemoryError) as error:
            print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize(
    ("make", "cause"), [(write_too_large, "max_decoded_bytes="), (write_too_wide, "65,536 columns")]
)
def test_refusals_under_caps_on_memory_and_time(tmp_path, make, cause):
    (folder := tmp_path / "files").mkdir()
    make(folder)
    # Arrow's default allocator reserves address space by the gigabyte.
    lines = run_script(tmp_path, _CAPPED % LIMIT, env={"ARROW_DEFAULT_MEMORY_POOL": "system"})
    refused = [line.partition(": ")[0] for line in lines.splitlines() if cause in line]
    assert refused == [str(path) for path in sorted(folder.iterdir())], lines


@pytest.mark.parametrize("extension", ["parquet", "arrow", "feather", "npz", "h5", "safetensors"])
def test_columns_can_be_chosen_from_too_many(tmp_path, monkeypatch, extension):
    monkeypatch.setattr("liveloader._formats.column_types.MAX_COLUMNS", 2)
    path = write(tmp_path / f"a.{extension}", {name: np.arange(2) for name in "abc"})
    with pytest.raises(ValueError, match=r"more than 2 columns.*columns="):
        FileDataset(path)
    assert FileDataset(path, columns=["c", "a"])[1] == {"c": 1, "a": 1}


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_repeated_strings_within_the_limit_are_read(tmp_path, extension):
    words = pa.DictionaryArray.from_arrays(
        np.arange(3000, dtype="i4") // 2999, ["a", "x" * 500_000]
    )
    lists = pa.ListArray.from_arrays([0] * 3000 + [3000], words)
    path = write(tmp_path / f"a.{extension}", {"flat": words, "lists": lists})
    dataset = FileDataset(path, max_decoded_bytes=2 << 20)
    assert column(dataset, "flat") == dataset[-1]["lists"] == words.to_pylist()


def test_what_is_mapped_in_place_is_not_decoded(tmp_path):
    path = write(tmp_path / "a.arrow", {"x": np.zeros((10, 10_000))})
    assert len(FileDataset(path, max_decoded_bytes=10_000)) == 10
