"""Writing the same rows in every format, with each format's own library."""

import csv
import gzip
import io
import json
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import safetensors.torch
import torch

ARRAYS = ["npz", "compressed.npz", "h5", "chunked.h5", "pt", "safetensors"]
TABLES = ["parquet", "arrow", "feather", "arrows", "jsonl", "jsonl.gz", "csv", "csv.gz", "tsv"]


def write(path, columns):
    """`columns` are arrays or lists, by name. The path's extensions choose the format."""
    name = path.name.lower()
    path.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".npz"):
        (np.savez_compressed if "compressed" in name else np.savez)(path, **columns)
    elif name.endswith(".h5"):
        with h5py.File(path, "w") as file:
            for key, values in columns.items():
                packed = "chunked" in name and len(values)
                file.create_dataset(key, data=values, compression="gzip" if packed else None)
    elif name.endswith(".safetensors"):
        safetensors.torch.save_file({k: torch.as_tensor(v) for k, v in columns.items()}, path)
    elif name.endswith(".pt"):
        torch.save({key: torch.as_tensor(values) for key, values in columns.items()}, path)
    elif name.endswith((".parquet", ".arrow", ".arrows", ".feather")):
        _write_arrow(path, pa.table({key: _arrow(values) for key, values in columns.items()}))
    else:
        _write_text(path, {key: _listed(values) for key, values in columns.items()})
    return path


def _listed(values):
    return values.tolist() if isinstance(values, np.ndarray) else values


def _arrow(values):
    return list(values) if isinstance(values, np.ndarray) and values.ndim > 1 else values


def _write_arrow(path, table):
    if path.suffix == ".parquet":
        pa.parquet.write_table(table, path)
    elif path.suffix == ".feather":
        pa.feather.write_feather(table, path, compression="lz4")
    else:
        new = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
        with new(path, table.schema) as writer:
            writer.write_table(table)


def _write_text(path, columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        if "jsonl" in path.name:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, columns, delimiter="\t" if "tsv" in path.name else ",")
            writer.writeheader()
            writer.writerows(rows)


def write_tar(path, members):
    """`members` are bytes by name, or pairs of a name and bytes."""
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_parts(folder, sizes, extension="parquet"):
    """Row i of all has the id i, the label i % 5, and the x [i, i + 0.5]."""
    start = 0
    for number, size in enumerate(sizes):
        ids = np.arange(start, start := start + size)
        x = np.stack([ids, ids + 0.5], axis=1).astype(np.float32)
        columns = {"id": ids, "label": ids % 5, "x": x}
        if "sv" in extension:
            del columns["x"]
        write(folder / f"part-{number}.{extension}", columns)
    return folder


def column(dataset, name):
    values = [dataset[index][name] for index in range(len(dataset))]
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]
