"""Hand-written datasets that open images give torch's batches, cached or not."""

import collections
import copy
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from deferring import counts, deferred, encoded, opened
from helpers import TorchLoader, assert_same, realdata, run_script, seed_all
from PIL import Image, ImageFile, ImageFilter
from torch.utils.data import Dataset, IterableDataset
from torchvision import transforms as v1
from torchvision.transforms import functional, v2
from vision import MEAN, STD, scene

from liveloader import Cache, DataLoader
from liveloader._deferred import jpeg_headers, kernels

pytestmark = pytest.mark.usefixtures("image_kernels")
TAIL = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
RECIPE = v1.Compose([v1.RandomResizedCrop(64), v1.RandomHorizontalFlip(), *TAIL])
KINDS = [{}, {"subsampling": 0}, {"progressive": True}, {"kind": "PNG"}, {"kind": "WEBP"}]


@pytest.fixture
def paths(tmp_path):
    made = [tmp_path / f"{number}.img" for number in range(20)]
    for number, path in enumerate(made):
        image = Image.fromarray(scene(70 + 3 * number, 140 - 2 * number, number))
        path.write_bytes(encoded(image if number % 7 else image.convert("L"), **KINDS[number % 5]))
    return made


def by_path(path):
    return Image.open(path).convert("RGB")


def by_file(path):
    with open(path, "rb") as file, Image.open(file) as image:
        return image.convert("RGB")


def by_bytes(path):
    return opened(path.read_bytes()).convert("RGB")


class Files(Dataset):
    def __init__(self, paths, transform=RECIPE, read=by_path):
        self.paths, self.transform, self.read = paths, transform, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(self.read(self.paths[index])), index, random.random()


class Stream(IterableDataset):
    """Holds decoded images in a shuffle buffer, from one batch to the next."""

    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        buffer = []
        for path in self.paths:
            buffer.append(by_bytes(path))
            if len(buffer) > 5:
                yield RECIPE(buffer.pop(random.randrange(len(buffer))))
        yield from map(RECIPE, buffer)


def epochs(loader, count=3):
    seed_all()
    return [list(loader) for _ in range(count)]


def assert_like_torch(dataset, size=4, cache=None, **options):
    loader = DataLoader(dataset, size, cache=cache, **options)
    assert_same(epochs(loader), epochs(TorchLoader(dataset, size, **options)))
    return counts(loader)


@pytest.mark.parametrize("cache", [None, "50MB", "folder", "60kB"])
@pytest.mark.parametrize("read", [by_path, by_file, by_bytes])
def test_batches_are_torchs(paths, read, cache, tmp_path):
    given = Cache("50MB", dir=tmp_path / "cache") if cache == "folder" else cache
    for options in ({}, {"num_workers": 2}):
        seen = assert_like_torch(Files(paths, read=read), cache=given, shuffle=True, **options)
        assert seen["resample"] == 60
        if cache in ("50MB", "folder"):
            assert seen["decoded"] <= 16 and seen["cached"] >= 32  # all but the WebP files


@pytest.mark.slow
def test_persistent_and_spawned_workers(paths):
    options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
    assert assert_like_torch(Files(paths), cache="50MB", num_workers=1, **options)["cached"] == 32


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream(paths, workers):
    assert assert_like_torch(Stream(paths), cache="50MB", num_workers=workers)["cached"] >= 32


def test_the_views_of_a_sample_share_one_decoding(paths):
    views = Files(paths[1:2] * 20, lambda image: [RECIPE(image) for _ in range(5)])
    assert assert_like_torch(views)["decoded"] <= 3 * (20 + 1)  # an epoch learns it anew


def test_a_fixed_resize_is_cached_in_place_of_the_file(paths):
    def cached_megabytes(resize):
        dataset = Files(paths * 2, v1.Compose([resize, v1.CenterCrop(16), *TAIL]))
        loader = DataLoader(dataset, 4, cache="50MB")
        assert_same(epochs(loader), epochs(TorchLoader(dataset, 4)))
        return float(str(loader.report()).split(" of 50.0 MB")[0].split()[-1])

    def to_any_size(image):
        return image.resize((random.randint(16, 60), random.randint(16, 60)))

    assert cached_megabytes(v1.Resize(20)) < 0.5 < cached_megabytes(to_any_size) < 0.8


@pytest.mark.parametrize("cache", [None, "50MB"])
@pytest.mark.parametrize("tolerant", [False, True])
def test_a_dataset_that_catches_errors_and_picks_another_sample(
    paths, cache, tolerant, monkeypatch
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    for number, path in enumerate(paths[:15]):
        data = path.read_bytes()
        middle, table = len(data) * 2 // 3, data.find(b"\xff\xc4") + 5
        damaged = [
            data[:middle],
            data[:-2],
            b"",
            b"<html>",
            data[:middle] + b"\xff\x7f" + data[middle:],
        ]
        damaged += [data[:table] + b"\xff" + data[table + 1 :], data[:middle] + data[middle + 40 :]]
        path.write_bytes(damaged[number % 7])

    class Retrying(Files):
        def __getitem__(self, index):
            errors = []
            while True:
                try:
                    stage = "open"
                    image = Image.open(self.paths[index])
                    stage = "convert"
                    image = image.convert("RGB")
                    break
                except (OSError, SyntaxError) as error:
                    errors.append((index, stage, repr(error)))
                    index = random.randrange(len(self))
            return RECIPE(image), repr(errors)

    assert_like_torch(Retrying(paths), cache=cache)
    assert "convert" in str(next(iter(TorchLoader(Retrying(paths), 20)))[1]) or tolerant


def test_pillows_limits_may_be_lifted_only_while_a_file_is_loaded(paths, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)
    for path in paths[:4]:
        path.write_bytes(path.read_bytes()[:-200])

    def leniently(path):
        with monkeypatch.context() as patch:
            patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
            patch.setattr(Image, "MAX_IMAGE_PIXELS", None)
            return by_path(path)

    dataset = Files(paths, v1.Compose([v1.RandomCrop(32), *TAIL]), leniently)
    assert_like_torch(dataset, cache="60kB")  # too small for the pixels, so they are decoded late
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("cache", [None, "200MB"])
def test_the_odd_images(cache):
    def pixels(image):
        small = image.resize((24, 20))
        return [np.array(each).tobytes() for each in (image.convert("RGB"), image, small)], repr(
            image.info
        )

    files = sorted(
        path for path in realdata().odd_images().rglob("*") if path.suffix in (".jpg", ".png")
    )
    assert len(files) == 179
    assert_like_torch(Files(files, pixels, Image.open), cache=cache)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_rewritten_file_is_never_served_stale(tmp_path, kind):
    path = tmp_path / "one"
    loader = DataLoader(
        Files([path] * 8, v1.Compose([v1.Resize(9), v1.ToTensor()])), 8, cache="9MB"
    )
    for level in range(0, 250, 50):
        data = encoded(Image.new("RGB", (30, 30), (level,) * 3), kind)
        path.write_bytes(data.ljust(2000, b"\0"))
        os.utime(path, (0, 0))
        for _ in range(2):
            assert (next(iter(loader))[0] * 255).round().unique().tolist() == [level]
    assert counts(loader)["cached"] > 60


def pillows_own():
    owners = Image, Image.Image, ImageFile.ImageFile, functional, v1.Compose, v2.Compose
    return [
        {k: v for k, v in vars(owner).items() if callable(v) or isinstance(v, property)}
        for owner in owners
    ]


def test_nothing_is_left_patched_between_batches_or_after_an_error(paths):
    by_path(paths[0])
    before, loader = pillows_own(), DataLoader(Files([*paths, "missing"]), 4)
    with pytest.raises(FileNotFoundError):
        for _ in loader:
            assert pillows_own() == before
    assert pillows_own() == before and counts(loader)["resample"]


@pytest.mark.parametrize("workers", [0, 1])
def test_fuse_false_patches_nothing(paths, workers):
    def is_untouched(image):
        return pillows_own() == before

    by_path(paths[0])
    before = pillows_own()
    for fuse in (True, False):
        loader = DataLoader(Files(paths, is_untouched), 20, num_workers=workers, fuse=fuse)
        assert next(iter(loader))[0].tolist() == [not fuse] * 20


def test_other_threads_get_real_images_and_may_use_deferred_ones(paths):
    def on_a_thread(image):
        with ThreadPoolExecutor(2) as pool:
            own = pool.submit(lambda: type(vars(by_path(paths[1]))["_im"]).__name__)
            blurred = pool.submit(image.resize((32, 32)).filter, ImageFilter.GaussianBlur(1))
            return own.result(), functional.to_tensor(blurred.result())

    assert_like_torch(Files(paths, on_a_thread))


def test_two_threads_make_batches_at_once(paths):
    dataset = Files(paths, v1.Compose([v1.Resize((64, 64)), *TAIL]))
    before, wanted = pillows_own(), [batch[0] for batch in TorchLoader(dataset, 2)]
    threads = set(threading.enumerate())
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: [batch[0] for batch in DataLoader(dataset, 2)], range(6)):
            assert_same(got, wanted)
    assert pillows_own() == before and set(threading.enumerate()) <= threads


@pytest.mark.parametrize("workers", [0, 1])
def test_images_that_escape_stay_valid(paths, workers):
    class Remembering(Files):
        def __getitem__(self, index):
            if index not in kept:
                kept[index] = by_file(self.paths[index]).resize((40, 30))
            return kept[index], Image.open(self.paths[index])

    kept = {}
    loader = DataLoader(Remembering(paths), 4, num_workers=workers, collate_fn=list, cache="9MB")
    got = [image for batch in epochs(loader)[-1] for sample in batch for image in sample]
    wanted = [each for path in paths for each in (by_path(path).resize((40, 30)), Image.open(path))]
    loader.close()
    assert [(type(image), image.tobytes()) for image in got] == [
        (type(w), w.tobytes()) for w in wanted
    ]
    assert pickle.loads(pickle.dumps(kept)) == kept


@pytest.mark.parametrize("change", [Image.Image.close, lambda image: image.thumbnail((9, 9)), id])
def test_pixel_access_outlives_its_image(paths, change):
    def pixels(image):
        access = image.load()
        change(image)
        access[1, 2] = access[30, 30]
        return access[1, 2], access[2, 1], change is id and image.tobytes()

    assert_like_torch(Files(paths, pixels))


def test_tensors_have_torchvisions_strides_and_gradients(paths):
    mean = torch.nn.Parameter(torch.tensor(MEAN))
    as_image = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def described(image):
        grey = image.convert("L")
        sources = grey, np.array(grey), np.array(grey).reshape(-1, grey.width, 1)
        tensors = [step(each) for step in (v1.Compose(TAIL[:1]), as_image) for each in sources]
        tensors += functional.pil_to_tensor(grey), v1.Normalize(mean, STD)(TAIL[0](image))
        return repr([(each.stride(), each.requires_grad, each.sum().item()) for each in tensors])

    assert_like_torch(Files(paths, described))


class TestRowsOfTheBatch:
    """A tail writes to the sample's row of the batch, which nobody may be able to tell."""

    @pytest.mark.parametrize("workers", [0, 1])
    def test_collation_copies_nothing_after_the_first_batch(self, paths, workers, monkeypatch):
        def stack(tensors, *args, **kwargs):
            copies.add_(tensors[0].ndim == 3)
            return original(tensors, *args, **kwargs)

        dataset = Files(paths, lambda image: (RECIPE(image), RECIPE(image)))
        seed_all()
        wanted = list(TorchLoader(dataset, 6, num_workers=workers))
        copies, original = torch.zeros(1).share_memory_(), torch.stack
        monkeypatch.setattr(torch, "stack", stack)
        seed_all()
        assert_same(list(DataLoader(dataset, 6, num_workers=workers)), wanted)
        assert copies <= 4  # of 8: the first batch shows the rows, and the last is short

    def test_a_batch_is_no_view(self, paths):
        assert all(batch.detach_() is batch for batch, _, _ in DataLoader(Files(paths), 4))

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_dataset_that_keeps_its_tensors(self, paths, workers):
        class Keeping(Files):
            def __getitem__(self, index):
                tensor = super().__getitem__(index)[0]
                return kept.setdefault(index, tensor) if index > 9 else tensor

        def run(kind):
            kept.clear()
            loader = kind(Keeping(paths), 4, num_workers=workers, persistent_workers=bool(workers))
            seed_all()
            return [[batch.clone(), batch.zero_()][0] for _ in range(3) for batch in loader]

        kept = {}
        assert_same(run(DataLoader), run(TorchLoader))

    @pytest.mark.parametrize("workers", [0, 1])
    def test_steps_that_replace_reorder_or_write_to_the_tensors(self, paths, workers):
        def views(image):
            first, second = RECIPE(image), v1.RandomErasing()(RECIPE(image))
            first[:, :3] += 1
            return random.choice(
                [(first, second), (second, first), (first, first), (-first, first.mT)]
            )

        assert_like_torch(Files(paths * 2, views), num_workers=workers)


def test_a_family_that_disagrees_with_pillow_is_not_used(paths, monkeypatch):
    monkeypatch.setattr(kernels, "_usable", {"layout": True})
    monkeypatch.setattr(kernels, "_missed", collections.Counter())
    monkeypatch.setattr(
        "liveloader._deferred.resizing._MAY_GO_DOWN_FIRST", Image.__version__ < "13"
    )
    assert_like_torch(Files(paths))
    assert kernels._usable["resample"] is False and kernels._usable["jpeg"]


def test_a_users_own_patch_of_pillow_is_respected(paths, monkeypatch):
    original = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda self, size, *a: original(self, size, 0))
    assert not assert_like_torch(Files(paths))


SCRIPT = """
    import sys
    import numpy as np
    from PIL import Image
    from liveloader import DataLoader

    class Flipped:
        def __len__(self):
            return {count}

        def __getitem__(self, index):
            return np.array(Image.fromarray(np.zeros((4, 4, 3), "u1")).transpose(0))

    list(DataLoader(Flipped(), 50))
    from liveloader._deferred.kernels import _usable
    print("numba" in sys.modules, _usable)
"""


@pytest.mark.slow
def test_kernels_are_compiled_once_it_pays_and_then_load_without_numba(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    printed = [run_script(tmp_path, SCRIPT.format(count=count)) for count in (100, 4000, 1)]
    assert printed == ["False {}\n", "True {'layout': True}\n", "False {'layout': True}\n"]
    (stored,) = (tmp_path / "kernels").rglob("*.library")
    stored.write_bytes(stored.read_bytes()[:-9] + bytes(9 * [255]))
    assert run_script(tmp_path, SCRIPT.format(count=1)) == "False {}\n"


def test_a_header_like_an_earlier_one_gives_pillows_attributes(monkeypatch):
    def attributes(data):
        image = opened(data)
        found = {name: value for name, value in vars(image).items() if name != "fp"}
        result = copy.deepcopy(found), image.fp.tell()
        image.quantization[0].reverse(), image.info.clear(), image.tile.clear()
        return result

    def outcome(data):
        try:
            return attributes(data)
        except Exception as error:
            return type(error)

    options = [{}, {"optimize": True}, {"progressive": True, "dpi": (300, 7)}, {"comment": "x"}]
    files = [
        encoded(Image.fromarray(scene(20 + n, 300 - n, n)).convert(mode), **each)
        for mode in ("RGB", "L", "CMYK")
        for each in options
        for n in range(3)
    ]
    rng = random.Random(0)
    for data in files[:6] * 100:
        at = rng.randrange(2, 630)
        files.append(data[:at] + bytes([rng.choice([0, 1, 255, 0xC0])]) + data[at + 1 :])
    monkeypatch.setattr(jpeg_headers, "_parsed", {})
    for _ in range(2):
        assert deferred(lambda: [*map(outcome, files)]) == [*map(outcome, files)]
    jpeg_headers._parsed.clear()
    deferred(lambda: [*map(opened, files[:3])])
    assert len(jpeg_headers._parsed) == 1
