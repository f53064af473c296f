"""The finding about images of over 8 bits that Pillow's `convert` clips."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from files import write_tar
from helpers import TorchLoader
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, get_worker_info
from torchvision import datasets, transforms

from liveloader import DataLoader, FileDataset, diagnose
from liveloader._diagnostics import clipping, diagnosing

RAMP = np.arange(64).reshape(8, 8) * 64
"""Values up to 4,032, of which 60 in 64 are over 255."""


@pytest.fixture(autouse=True)
def only_this_probe(monkeypatch):
    probes = {n: p for n, p in diagnosing._PROBES.items() if p is clipping.find_clipping}
    monkeypatch.setattr(diagnosing, "_PROBES", probes)


def message(loader):
    diagnosis = diagnose(TorchLoader(loader, 2) if isinstance(loader, Dataset) else loader)
    assert not diagnosis.unfinished
    assert {finding.kind for finding in diagnosis.findings} <= {"clipped-images"}
    return "".join(finding.message for finding in diagnosis.findings)


def saved(path, values):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(values).save(path)
    return path


class Opening(Dataset):
    def __init__(self, path, then):
        self.path, self.then = path, then

    def __len__(self):
        return 3

    def __getitem__(self, index):
        with open(self.path, "rb") as file:
            return np.array(self.then(Image.open(file)))


def grey(image):
    return image.convert("L")


@pytest.mark.parametrize(
    ("name", "dtype", "mode"),
    [
        ("a.png", "<u2", "I;16"),
        ("a.tif", ">u2", "I;16B"),
        ("a.tif", "i4", "I"),
        ("a.tif", "f4", "F"),
    ],
)
def test_each_deep_mode_is_clipped_and_its_file_named(tmp_path, name, dtype, mode):
    dataset = Opening(saved(tmp_path / name, RAMP.astype(dtype)), grey)
    assert (dataset[0] == RAMP.clip(0, 255)).all()  # which is the finding's claim about Pillow
    text = message(dataset)
    assert f"mode {mode})" in text and f"({tmp_path / name})" in text
    assert "from 0 to 4032, and 93.8% of" in text and "3 of the 3 samples" in text


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
def test_one_file_among_the_photos_of_a_folder(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(clipping, "_SECONDS", 0)
    for number in range(40):
        saved(tmp_path / "a" / f"{number}.jpg", np.zeros((8, 8, 3), np.uint8))
    scan = saved(tmp_path / "a" / "25.png", RAMP.astype("u2"))
    folder = datasets.ImageFolder(tmp_path, transforms.ToTensor())
    assert f"({scan})" in message(kind(Subset(folder, range(41)), 2, num_workers=1))


def test_the_images_of_a_file_dataset(tmp_path):
    data = saved(tmp_path / "a.png", RAMP.astype("u2")).read_bytes()
    write_tar(shard := tmp_path / "shard.tar", {"0.png": data})
    assert f"index 0 ({shard})" in message(DataLoader(FileDataset(shard, images=["png"])))
    assert not message(DataLoader(FileDataset(shard)))


def test_wherever_the_code_converts(tmp_path):
    path = saved(tmp_path / "a.png", RAMP.astype("u2"))

    class Streaming(IterableDataset):
        def __iter__(self):
            return (np.array(grey(Image.open(path))) for _ in range(2))

    def set_up(worker):
        get_worker_info().dataset.path = path

    def collate(samples):
        return [grey(Image.fromarray(sample)) for sample in samples]

    assert str(path) in message(Opening(path, lambda it: it.crop((0, 0, 4, 4)).convert("RGB")))
    assert str(path) in message(Opening(path, transforms.Grayscale()))
    assert f"sample 0 ({path})" in message(Streaming())
    assert f"batch 0 ({path})" in message(iter(Streaming()))
    assert message(TorchLoader(Opening(None, grey), num_workers=1, worker_init_fn=set_up))
    assert message(TorchLoader(Opening(path, np.array), 2, collate_fn=collate))
    assert "from -1000 to" in message(
        Opening(saved(tmp_path / "ct.tif", RAMP.astype("i4") - 1000), grey)
    )


def colour_png(values):
    """A PNG of 16-bit RGB, which Pillow cannot write."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_no_finding_where_nothing_is_clipped(tmp_path):
    deep = saved(tmp_path / "deep.png", RAMP.astype("u2"))
    for remedy in (
        lambda it: Image.fromarray((np.asarray(it) / 65535 * 255).astype(np.uint8)).convert("RGB"),
        lambda it: torch.from_numpy(np.asarray(it, np.float32) / 65535).numpy(),
        lambda it: it.convert("F"),
    ):
        dataset = Opening(deep, remedy)
        assert len(np.unique(dataset[0])) > 5 and not message(dataset)
    for values in (RAMP.clip(0, 255), (RAMP > 99) * 65535):
        assert not message(Opening(saved(tmp_path / "fits.png", values.astype("u2")), grey))
    (colour := tmp_path / "colour.png").write_bytes(data := colour_png(RAMP))
    assert (np.array(grey(Image.open(io.BytesIO(data)))) == RAMP >> 8).all()
    assert not message(Opening(colour, grey))
