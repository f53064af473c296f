"""Image folders and columns of encoded images."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from files import write, write_tar
from helpers import TorchLoader, assert_same, printed, realdata
from PIL import Image, ImageFile
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import DatasetFolder, ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2
from vision import MEAN, STD, fused, photo_folder, scene

from liveloader import (
    DataLoader,
    FileDataset,
    Negatives,
    TransformedDataset,
    register_dataset,
    register_transform,
)
from liveloader._transforms import pipeline
from liveloader._transforms.ragged import batch as ragged_batch
from liveloader._transforms.ragged import cached, decoders, opening

SIZES = [(40 + 7 * n, 90 - 5 * n) for n in range(10)]
EVALUATION = v1.Compose([v1.Resize(36), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD)])
TRAINING = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()])


def assert_like_torch(dataset, path="fused", **options):
    loader = DataLoader(dataset, 4, **options)
    assert loader.report().path == path, loader.report()
    assert_same(list(loader), list(TorchLoader(dataset, 4, **options)), atol=1e-6)


def encoded(image, kind="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


@pytest.mark.parametrize("workers", [0, 2])
def test_folders_and_their_wrappers(tmp_path, workers):
    dataset = ImageFolder(photo_folder(tmp_path, SIZES), EVALUATION)
    plain = DatasetFolder(tmp_path, pil_loader, (".jpg",))
    wrapped = ConcatDataset([TransformedDataset(Subset(plain, [7, -1, 2]), EVALUATION), dataset])
    for each in (dataset, wrapped, StackDataset(dataset, dataset)):
        assert_like_torch(each, num_workers=workers)
    assert_like_torch(ImageFolder(tmp_path, EVALUATION, str), "partly fused", num_workers=workers)
    own = ImageFolder(tmp_path, EVALUATION, loader=lambda path: pil_loader(path).rotate(9))
    assert_like_torch(own, "compiled per sample")


def test_images_that_no_step_brings_to_one_size(tmp_path):
    root = photo_folder(tmp_path, [(8, 9)] * 40)
    assert_like_torch(ImageFolder(root, v1.ToTensor()))
    Image.new("RGB", (5, 5)).save(root / "class0" / "001.jpg")
    dataset = ImageFolder(root, v1.ToTensor())
    assert_same(list(DataLoader(dataset, num_workers=2)), list(TorchLoader(dataset)))
    assert_like_torch(
        ImageFolder(photo_folder(root, SIZES), v1.ToTensor()), "as written", collate_fn=list
    )


def test_every_kind_of_file(tmp_path):
    image = Image.fromarray(scene(67, 83))
    files = {
        **{
            f"{n}{name}.jpg": encoded(image, subsampling=n, **{name: 1})
            for n in range(3)
            for name in ("progressive", "optimize", "restart_marker_rows")
        },
        **{f"{mode}.jpg": encoded(image.convert(mode)) for mode in ("L", "CMYK")},
        "rgb.jpg": encoded(image, keep_rgb=True),
        "trailing.jpg": encoded(image) + b"\0\0",
        "two.jpg": encoded(image, "MPO", save_all=True, append_images=[image.rotate(90)]),
        "png.jpg": encoded(image.convert("RGBA"), "PNG"),
        "a.webp": encoded(image, "WEBP"),
        "a.bmp": encoded(image.convert("P"), "BMP"),
    }
    (tmp_path / "all").mkdir()
    for name, data in files.items():
        (tmp_path / "all" / name).write_bytes(data)
    # A crop's last row falls on every place within a block, where decoding stops.
    for height in range(1, 68, 2):
        assert_like_torch(
            ImageFolder(tmp_path, v1.Compose([v1.CenterCrop((height, 83)), v1.PILToTensor()]))
        )


def top_rows(folder, data, rows=20):
    (folder / "all").mkdir(exist_ok=True)
    (folder / "all" / "a.jpg").write_bytes(data)
    return ImageFolder(folder, v1.Compose([v1.CenterCrop((rows, 83)), v1.PILToTensor()]))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"\n", bytes(5000), b"\xff", b"\xff\xd8\xff\xc0 ftypmp42"])
def test_bytes_after_a_jpegs_end_do_not_send_it_to_pillow(tmp_path, monkeypatch, tail, progressive):
    if progressive:
        pytest.importorskip("simplejpeg")
    for module in (ragged_batch, decoders):
        monkeypatch.setattr(module, "decode_with_pillow", None)
    data = encoded(Image.fromarray(scene(67, 83)), progressive=progressive)
    for rows in (5, 67):
        assert_like_torch(top_rows(tmp_path, data + tail, rows))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"", bytes(9), b"\xff\xd9\0", b"\xff\xd8\xff\xd9\0"])
def test_a_cut_jpeg_with_a_tail_gives_pillows_pixels_or_error(tmp_path, tail, progressive):
    def outcome(loader):
        try:
            return list(loader)
        except OSError as error:
            return type(error)

    image = Image.fromarray(scene(67, 83))
    data = encoded(image, progressive=progressive, comment=b"a thumbnail's end: \xff\xd9")
    for cut in (1, 2, 3, 200, len(data) // 2):
        for rows in (5, 67):
            dataset = top_rows(tmp_path, data[:-cut] + tail, rows)
            assert_same(outcome(DataLoader(dataset)), outcome(TorchLoader(dataset)))


@pytest.mark.parametrize("cache", [None, "10MB"])
@pytest.mark.parametrize("chunk", [300, 3000, 20_000])
@pytest.mark.parametrize("modules", [(opening, cached), (pipeline,)], ids=["read", "written"])
def test_files_and_pixels_that_pass_a_chunks_size(tmp_path, monkeypatch, modules, chunk, cache):
    root = photo_folder(tmp_path, SIZES)
    for number, size in enumerate(SIZES[:4]):
        Image.fromarray(scene(*size)).save(root / "class0" / f"00{number}.png")
    for module in modules:
        monkeypatch.setattr(module, "CHUNK_BYTES", chunk)
    dataset = ImageFolder(root, EVALUATION)
    loader = DataLoader(dataset, 14, cache=cache)
    assert_same([*loader, *loader], 2 * list(TorchLoader(dataset, 14)), atol=1e-6)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_flips_and_crops_before_the_decoding(tmp_path, mode):
    top_rows(tmp_path, encoded(Image.fromarray(scene(67, 83)).convert(mode)))
    across, down = v1.RandomHorizontalFlip(1), v1.RandomVerticalFlip(1)
    for flips in ([across], [down], [across, down]):
        for last in ([], [v1.Resize(20)]):
            steps = [*flips, v1.CenterCrop((40, 50)), *flips[:1], v1.CenterCrop((21, 33)), *last]
            assert_like_torch(ImageFolder(tmp_path, v1.Compose([*steps, v1.PILToTensor()])))


def test_paths_of_every_kind(tmp_path):
    dataset = ImageFolder(photo_folder(tmp_path / "fotos é 写真", SIZES), EVALUATION)
    kinds = [str, Path, os.fsencode, os.path.relpath]
    dataset.samples = [(kinds[n % 4](path), y) for n, (path, y) in enumerate(dataset.samples)]
    assert_like_torch(dataset)
    dataset.samples[1] = (f"{dataset.samples[0][0]}\0", 0)
    dataset.samples[2] = (str(tmp_path), 0)
    loader = DataLoader(dataset, 10, on_error="skip", with_info=True)
    assert next(iter(loader))[1].indices.tolist() == [0, *range(3, 10)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Palette images")
def test_the_odd_images():
    for first in (v1.Resize((24, 40)), v1.CenterCrop(200)):
        assert_like_torch(
            ImageFolder(realdata().odd_images(), v1.Compose([first, v1.PILToTensor()]))
        )


@pytest.fixture(params=["truncated", "empty", "oversized", "missing", "no image"])
def broken(request, tmp_path, monkeypatch):
    """A folder whose sample 2 cannot be read."""
    dataset = ImageFolder(photo_folder(tmp_path, SIZES), TRAINING)
    path = tmp_path / "class0" / "002.jpg"
    if request.param == "oversized":
        Image.new("RGB", (300, 300)).save(path)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 40_000)
    elif request.param == "missing":
        path.unlink()
    else:
        path.write_bytes(
            {"truncated": path.read_bytes()[:-200], "empty": b""}.get(request.param, b"<html>")
        )
    return dataset


@pytest.mark.parametrize("fuse", [True, False])
def test_a_bad_file_is_named(broken, fuse):
    with pytest.raises(Exception) as theirs:
        broken[2]
    with pytest.raises(theirs.type) as ours:
        list(DataLoader(broken, 4, fuse=fuse, num_workers=fuse))
    assert "002.jpg" in printed(ours.value) and "index 2" in printed(ours.value)


def test_a_bad_file_follows_on_error(broken):
    def epoch(size, on_error, **options):
        loader = DataLoader(broken, size, seed=0, on_error=on_error, with_info=True, **options)
        batches = list(loader)
        assert "002.jpg" in loader.report()
        return torch.cat([batch[0] for batch, _ in batches]), torch.cat(
            [i.indices for _, i in batches]
        )

    state = torch.get_rng_state()
    images, indices = epoch(4, "skip", num_workers=2)
    assert indices.tolist() == [0, 1, *range(3, 10)]
    assert_same(epoch(1, "skip")[0], images)
    substituted, indices = epoch(4, "substitute", num_workers=2)
    assert len(indices) == 10 and 2 not in indices
    assert_same(substituted[[0, 1, *range(3, 10)]], images)
    assert_same(epoch(3, "substitute")[0], substituted)
    assert_same(torch.get_rng_state(), state)


def test_truncated_images_load_if_pillow_is_told_to(tmp_path, monkeypatch):
    path = photo_folder(tmp_path, SIZES) / "class0" / "002.jpg"
    path.write_bytes(path.read_bytes()[:-200])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_like_torch(ImageFolder(tmp_path, EVALUATION))


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("height", [20, 67])
def test_damaged_jpegs_give_what_pillow_makes_of_them(tmp_path, monkeypatch, lenient, height):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    (tmp_path / "all").mkdir()
    rng, image = np.random.default_rng(0), Image.fromarray(scene(67, 83))
    kinds = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}]
    for number in range(600):
        data = bytearray(encoded(image, **kinds[number % 4]))
        at = rng.integers(data.index(b"\xff\xda") + 14, len(data) - 4)
        if number % 3 == 0:
            del data[at:-2]
        else:
            data[at : at + 2] = 0xFF if number % 3 == 1 else rng.integers(256), rng.integers(256)
        (tmp_path / "all" / f"{number}.jpg").write_bytes(data)
    dataset = ImageFolder(tmp_path, v1.Compose([v1.CenterCrop((height, 83)), v1.PILToTensor()]))
    ours, plain = (
        DataLoader(dataset, 50, fuse=fuse, on_error="skip", max_errors=600)
        for fuse in (True, False)
    )
    assert_same(list(ours), list(plain))
    assert lenient or len(ours.report().bad_samples) > 20


def test_a_crop_that_does_not_fit_names_the_file(tmp_path):
    dataset = ImageFolder(
        photo_folder(tmp_path, SIZES), v1.Compose([v1.RandomCrop(44), v1.ToTensor()])
    )
    with pytest.raises(ValueError, match=r"000\.jpg: a crop of \(44, 44\) does not fit"):
        list(DataLoader(dataset, 4))


def test_without_simplejpeg(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "_simplejpeg", lambda: None)
    assert_like_torch(top_rows(tmp_path, encoded(Image.fromarray(scene(67, 83)), progressive=True)))


def test_edits_and_negatives(tmp_path):
    dataset = ImageFolder(photo_folder(tmp_path, SIZES), EVALUATION)
    loader = DataLoader(
        dataset, 10, num_workers=1, negatives=Negatives(2, differ=1), with_info=True
    )
    originals = loader.fetch([8, 9], before_transform=True)
    loader.replace([0, 1], [image for image, _ in originals], field=0, before_transform=True)
    (((images, labels), (others, other_labels), info),) = loader
    assert_same(images[:2], images[8:])
    assert_same(others, images[info.negative_indices])
    assert (other_labels != labels[:, None]).all() and loader.report().path == "fused"


def test_encoded_images_in_files(tmp_path):
    data = [encoded(Image.fromarray(scene(*size))) for size in SIZES]
    write_tar(
        tmp_path / "a.tar",
        {f"{n}.{e}": v for n, d in enumerate(data) for e, v in (("jpg", d), ("cls", b"1"))},
    )
    write(
        tmp_path / "a.parquet",
        {"image": [{"bytes": d, "path": ""} for d in data], "label": range(10)},
    )
    steps = v2.Compose(
        [v2.Resize(36), v2.CenterCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, True)]
    )
    for name, column in (("a.tar", "jpg"), ("a.parquet", "image")):
        dataset = TransformedDataset(FileDataset(tmp_path / name, images=column), steps)
        assert_like_torch(dataset, num_workers=2)
        assert_like_torch(Subset(ConcatDataset([dataset, dataset]), [11, 3, 19]))
    assert FileDataset(tmp_path / "a.tar", images="jpg")[3]["jpg"].size == SIZES[3][::-1]

    broken = FileDataset(
        write_tar(tmp_path / "b.tar", {"0.jpg": data[0], "1.jpg": b"?"}), images="jpg"
    )
    for kind in (DataLoader, TorchLoader):
        with pytest.raises(OSError) as caught:
            list(kind(TransformedDataset(broken, steps), 2))
        assert "b.tar, row 1" in printed(caught.value)
    with pytest.raises(ValueError, match=r"images has 'label'.*'image'"):
        FileDataset(tmp_path / "a.parquet", images="label")


def test_registering_a_dataset_and_a_transform():
    class Arrays(Dataset):
        def __init__(self, transform):
            self.images, self.transform = (
                torch.from_numpy(np.stack([scene(9, 9, n).T for n in range(6)])),
                transform,
            )

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            return (self.transform(self.images[index]),)

    class Border:
        def __init__(self, width):
            self.width = width

        def __call__(self, image):
            return torch.nn.functional.pad(image, [self.width] * 4)

    dataset = Arrays(
        v2.Compose([Border(1), v2.RandomApply([inner := Border(0)], 1), v2.Resize((7, 7))])
    )
    register_dataset(
        Arrays, lambda own: TransformedDataset(TensorDataset(own.images), own.transform)
    )
    assert DataLoader(dataset).report().path != "fused"
    register_transform(Border, lambda step: v2.Pad(step.width))
    for inner.width in (0, 2):
        (wanted,) = next(iter(TorchLoader(dataset, 6)))
        assert_same(fused(dataset), wanted, atol=1, strides=False)  # tensors round by processor
    assert_same(DataLoader(dataset).fetch([2], before_transform=True), [(dataset.images[2],)])

    register_transform(Border, lambda step: None)
    assert "Border" in DataLoader(dataset).report() and DataLoader(dataset).report().path != "fused"
    register_dataset(Arrays, lambda own: TensorDataset(own.images[:1]))
    with pytest.raises(ValueError, match="a dataset of 6 samples"):
        list(DataLoader(dataset))
    with pytest.raises(TypeError, match="a class and a function"):
        register_dataset(dataset, print)
