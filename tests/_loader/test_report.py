"""`report()` says what ran and what costs most, and a cache that keeps nothing warns."""

import functools
import inspect
import itertools
import re
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from deferring import encoded
from helpers import Numbers, numbers
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from vision import scene

from liveloader import DataLoader, TransformedDataset, diagnose
from liveloader._deferred import kernels
from liveloader._fetch import timing

pytestmark = pytest.mark.usefixtures("image_kernels")
COUNT, SIDE = 12, 48
SMALL = v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor()])
_BUDGETS = itertools.count()


def own_cache(size=9_000_000):
    """Loaders with the same budget would share their entries."""
    return size + next(_BUDGETS)


def write(folder, kind="JPEG", **options):
    (folder / "cats").mkdir(exist_ok=True)
    paths = [folder / "cats" / f"{number}.{kind.lower()}" for number in range(COUNT)]
    for number, path in enumerate(paths):
        path.write_bytes(encoded(Image.fromarray(scene(SIDE, SIDE, number)), kind, **options))
    return paths


class Files(Dataset):
    def __init__(self, paths, transform=SMALL):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


class Stream(IterableDataset):
    def __init__(self, *arguments):
        self.files = Files(*arguments)

    def __iter__(self):
        return (self.files[index] for index in range(COUNT))


def slow(value):
    time.sleep(0.015)
    return value


class Slow:
    def __call__(self, value):
        return slow(value)


class SlowToRead(Files):
    def __getitem__(self, index):
        return slow(super().__getitem__(index))


def slow_collate(samples):
    return default_collate(list(map(slow, samples)))


def place(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1]}"


def report_after(dataset, epochs=1, **options):
    loader = DataLoader(dataset, 4, **options)
    for _ in range(epochs):
        list(loader)
    return loader.report()


def costliest(report):
    pattern = r"Your costliest step: (.*) \((.*)\) takes (\d+)%.* ([\d.]+)×.* ([\d.,]+)×"
    name, where, share, *gains = re.search(pattern, report).groups()
    saved = [1 - 1 / float(gain.replace(",", "")) for gain in gains]
    assert saved == pytest.approx([int(share) / 200, int(share) / 100], abs=0.03)
    return name, where


class TestWhatRan:
    @pytest.mark.parametrize("workers", [0, 2])
    def test_who_decoded_the_files(self, tmp_path, workers):
        paths = write(tmp_path)[:8] + write(tmp_path, "WEBP")[:4]
        report = report_after(Files(paths), 3, num_workers=workers, cache=own_cache())
        ways = "8 decoded by liveloader, 12 decoded by Pillow, 16 taken from the cache"
        assert f"Image files: {ways}\n" in report
        assert "Cache: 8 entries, 0.1 of 9.0 MB, in memory, with 16 hits" in report

    def test_kernels_that_work_without_any_compose(self, tmp_path):
        loader = DataLoader(Files(write(tmp_path), np.array), 4)
        assert loader.report().startswith("Path: as written, in the calling thread (expected)")
        list(loader)
        assert loader.report().startswith("Path: compiled per sample, in the calling thread\n")
        loader.fuse = False
        list(loader)
        assert loader.report().path == "as written" and "Image files" not in loader.report()

    def test_the_steps_inside_a_random_apply(self):
        steps = v1.Compose([v1.RandomApply([v1.ColorJitter(0.4), Slow()])])
        report = DataLoader(Files([], steps)).report()
        assert re.search(r"ColorJitter +compiled per sample\n +Slow +as written", report)

    def test_a_compose_that_no_kernel_runs(self):
        dataset = Files([], v1.Compose([v1.Normalize([0.0], [2.0])]))
        loader = DataLoader(TransformedDataset(Subset(Numbers(4), range(4)), Holding(dataset)), 2)
        assert loader.report().path == "compiled per sample"
        list(loader)
        assert loader.report().path == "as written" and "no kernel has run" in loader.report()

    @pytest.mark.parametrize("usable", [{}, {"layout": False}, {"layout": True, "jpeg": False}])
    def test_kernels_that_are_missing_or_refused(self, tmp_path, monkeypatch, usable):
        monkeypatch.setattr(kernels, "_usable", dict(usable))
        monkeypatch.setattr(kernels, "_missed", type(kernels._missed)())
        monkeypatch.setattr(kernels, "load_library", lambda *_, **__: None)
        report = report_after(Files(write(tmp_path), np.array))
        assert report.path == "as written" and "Image files: 12 decoded by Pillow\n" in report
        refused = [family for family in usable if not usable[family]]
        assert ("were compiled: layout (" in report) == (not refused)
        assert re.findall(r"this build of Pillow: (\w+)", report) == refused

    def test_the_call_that_loaded_an_image(self, tmp_path):
        def halved(image):
            return np.array(image.reduce(2))

        line = inspect.getsourcelines(halved)[1] + 1
        assert f"their image: reduce ({__file__}:{line})" in report_after(
            Files(write(tmp_path), halved)
        )

    @pytest.mark.parametrize("workers", [0, 2])
    def test_the_hits_of_a_fused_cache(self, tmp_path, workers):
        write(tmp_path)
        report = report_after(
            ImageFolder(tmp_path, SMALL), 3, cache=own_cache(), num_workers=workers
        )
        assert re.search("Cache: 12 entries, .* with 24 hits", report)


class Holding:
    """Holds a `Compose`, which it never calls."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __call__(self, value):
        return value


class TestTheCostliestStep:
    @pytest.mark.parametrize("kind", [Files, Stream])
    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_transform(self, tmp_path, kind, workers):
        dataset = kind(write(tmp_path), v1.Compose([Slow(), SMALL]))
        assert costliest(report_after(dataset, num_workers=workers)) == (
            "Slow",
            place(Slow.__call__),
        )

    @pytest.mark.parametrize("step", [slow, v1.Lambda(slow), functools.partial(slow)])
    def test_a_function_among_the_steps(self, tmp_path, step):
        dataset = Files(write(tmp_path), v1.Compose([v1.RandomApply([step], 1), SMALL]))
        assert costliest(report_after(dataset)) == ("slow", place(slow))

    def test_the_datasets_own_code(self, tmp_path):
        report = report_after(Subset(SlowToRead(write(tmp_path)), range(8)))
        assert costliest(report) == ("SlowToRead.__getitem__", place(SlowToRead.__getitem__))

    def test_a_lone_transform_of_a_stock_dataset(self):
        report = report_after(TransformedDataset(numbers(8), slow))
        assert costliest(report) == ("TensorDataset.__getitem__ with slow", place(slow))

    @pytest.mark.parametrize("make", [Numbers, numbers])
    def test_a_collate_fn(self, make):
        report = report_after(make(8), collate_fn=slow_collate)
        assert costliest(report) == ("slow_collate", place(slow_collate))

    def test_the_only_step_that_keeps_a_folder_from_being_fused(self, tmp_path):
        write(tmp_path)
        advice = f"Slow ({place(Slow.__call__)}) is the only step that cannot be fused"
        assert advice in report_after(ImageFolder(tmp_path, v1.Compose([Slow(), SMALL])))
        two = v1.Compose([Holding(None), Holding(None), SMALL])
        assert "register_transform" not in report_after(ImageFolder(tmp_path, two))

    def test_the_advised_cache_holds_every_file(self, tmp_path, monkeypatch):
        decode = kernels.kernels.decode_jpeg
        monkeypatch.setattr(kernels.kernels, "decode_jpeg", lambda *args: decode(*slow(args)))
        paths = write(tmp_path)
        loader, line = DataLoader(Files(paths), 4), inspect.currentframe().f_lineno
        list(loader)
        advice = rf'With cache="(\w+)" on the loader \({re.escape(__file__)}:{line}\)'
        loader.cache = re.search(advice, loader.report())[1]
        list(loader), list(loader)
        assert "12 taken from the cache" in loader.report() and "Decoding" not in loader.report()

    @pytest.mark.filterwarnings("ignore:The image decoding")
    def test_torchvisions_decoder_is_advised_a_cache(self, tmp_path):
        class Decoding(Files):
            def __getitem__(self, index):
                return decode_image(str(self.paths[index]))[0, 0]

        path = tmp_path / "noise.jpg"
        noise = np.random.default_rng(0).integers(256, size=(500, 500, 3), dtype=np.uint8)
        path.write_bytes(encoded(Image.fromarray(noise), quality=100, progressive=True))
        assert 'With cache="11MB"' in report_after(Decoding([path] * COUNT))

    def test_a_stock_dataset_is_not_blamed_but_its_loader_is(self, tmp_path):
        def read(path):
            return slow(Image.open(path))

        write(tmp_path)
        steps = v1.Compose([Holding(None), SMALL])
        assert "step: ImageFolder" not in report_after(ImageFolder(tmp_path, steps))
        report = report_after(ImageFolder(tmp_path, steps, loader=read))
        assert costliest(report) == ("ImageFolder.__getitem__ with read", place(read))

    def test_a_slow_start_does_not_count(self):
        def slow_at_first(samples):
            return slow_collate(samples * 3) if samples[0] < 8 else samples

        class Reading(Numbers):
            def __getitem__(self, index):
                return slow(index) if index % 4 == 0 else index

        report = report_after(Reading(16), collate_fn=slow_at_first)
        assert costliest(report)[0] == "Reading.__getitem__"

    def test_few_quick_batches_are_timed_and_no_hook_is_set(self, monkeypatch):
        class Looking(Numbers):
            def __getitem__(self, index):
                now[0] += 1e-4
                hooks.add((sys.getprofile(), sys.gettrace()))
                return index

        now, hooks = [0.0], set()
        monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
        timed = int(re.search(r"Time in (\d+) timed", report_after(Looking(4000)))[1])
        assert 5 < timed < 15 and hooks == {(sys.getprofile(), sys.gettrace())}


def cache_warnings(dataset, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = report_after(dataset, 2, **{"cache": own_cache(), **options})
    return [each for each in caught if "cache" in str(each.message)], report


USELESS = {
    "no image file was decoded": lambda root: (Numbers(8), {}),
    "fuse=False": lambda root: (Files(write(root)), {"fuse": False}),
    "straight from memory": lambda root: (numbers(8), {}),
    "3,000 bytes have no room": lambda root: (Files(write(root)), {"cache": 3000}),
    "3,001 bytes have no room": lambda root: (Files(write(root, "PNG")), {"cache": 3001}),
    "3,002 bytes have no room": lambda root: (
        write(root) and ImageFolder(root, SMALL),
        {"cache": 3002},
    ),
    "not these WEBP files": lambda root: (Stream(write(root, "WEBP")), {}),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cause", USELESS)
def test_a_cache_that_keeps_nothing_warns_once(tmp_path, cause, workers):
    dataset, options = USELESS[cause](tmp_path)
    (warning,), report = cache_warnings(dataset, num_workers=workers, **options)
    assert cause in str(warning.message) and warning.filename == __file__
    assert re.search(f"Cache: it keeps nothing, since .*{cause}", report)


def test_a_long_epoch_warns_before_its_end():
    batches = iter(DataLoader(Numbers(10**6), 1000, cache="1MB"))
    next(batches)
    with pytest.warns(UserWarning, match="no image file was decoded for 2,000 samples"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_that_keeps_something_is_silent(tmp_path, workers):
    files = Files(write(tmp_path))
    declared = TransformedDataset(torch.ones(8), torch.sqrt, deterministic=True)
    for dataset in (files, Stream(files.paths), declared):
        assert cache_warnings(dataset, num_workers=workers)[0] == []
    caught, report = cache_warnings(files, num_workers=workers, cache=own_cache(30_000))
    assert not caught and "(full)" in report


def test_diagnose_measures_with_the_kernels_that_a_long_run_has(tmp_path, monkeypatch):
    def never_stored(module, *, may_compile):
        return load(module, may_compile=True) if may_compile else None

    load = kernels.load_library
    monkeypatch.setattr(kernels, "load_library", never_stored)
    monkeypatch.setattr(kernels, "_usable", {})
    monkeypatch.setattr(kernels, "WORTH_COMPILING", 10**9)
    monkeypatch.setattr("liveloader._diagnostics.speed._SECONDS", 0.05)
    rates = diagnose(torch.utils.data.DataLoader(Files(write(tmp_path)), 4)).rates
    assert {rate.path for rate in rates} == {None, "compiled per sample"}
