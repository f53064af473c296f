"""`cache=`."""

import gc
import importlib.util
import os
import random
import re
import signal
import sys
import time

import numpy as np
import pyarrow as pa
import pytest
import torch
from deferring import counts
from files import write_tar
from helpers import Numbers, assert_same, printed, start_script
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from vision import photo_folder

from liveloader import Cache, DataLoader, FileDataset, TransformedDataset, clone, register_transform
from liveloader._cache.sample_cache import CacheNamespace

pytestmark = pytest.mark.filterwarnings("error::UserWarning:liveloader")
COUNT = 12


def own_step(image):
    return image.rotate(random.uniform(0, 90))


PIPELINES = {
    "fused": [v1.RandomResizedCrop(16), v1.ToTensor()],
    "fused after Resize": [v1.Resize(30), v1.Grayscale(), v1.RandomCrop(16), v1.ToTensor()],
    "partly fused": [v1.Resize((20, 20)), own_step, v1.ToTensor()],
    "per sample": [v1.Resize(30), own_step, v1.RandomCrop(16), v1.ToTensor()],
}


@pytest.fixture
def root(tmp_path):
    return photo_folder(tmp_path / "photos", [(40 + n, 50) for n in range(COUNT)])


@pytest.fixture(params=PIPELINES)
def dataset(request, root):
    return ImageFolder(root, v1.Compose(PIPELINES[request.param]))


@pytest.fixture(params=["memory", "folder"])
def cache(request, tmp_path):
    return Cache("10MB", tmp_path / "cache" if request.param == "folder" else None)


@pytest.fixture
def opened(monkeypatch):
    """The images that this process has read."""
    paths, plain = [], open

    def noting(path, *arguments, **options):
        if str(path).endswith(".jpg") and "w" not in "".join(arguments[:1]):
            paths.append(path)
        return plain(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", noting)
    return paths


def epochs(dataset, count=2, **options):
    loader = DataLoader(dataset, 5, True, seed=0, **options)
    return [list(loader) for _ in range(count)]


def kept(loader):
    return int(re.search(r"Cache: (\d+) entries", loader.report())[1])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_cached_runs_are_the_uncached_ones(dataset, cache, workers, opened):
    wanted = epochs(dataset, 3)
    loader = DataLoader(dataset, 5, True, seed=0, cache=cache, num_workers=workers)
    first = list(loader)
    opened.clear()
    decoded = counts(loader)["decoded"]
    alone = clone(loader, num_workers=0)
    alone.set_epoch(2)
    assert_same([first, list(loader), list(alone)], wanted)
    if loader.report().path == "compiled per sample":  # its own code still opens the files
        assert decoded == counts(loader)["decoded"] and counts(alone)["cached"] == COUNT
    else:
        assert not opened and kept(loader) == COUNT and "kept in the cache" in loader.report()


def test_the_memory_is_still_shared_once_its_first_loader_is_gone(root, opened):
    dataset = ImageFolder(root, v1.Compose(PIPELINES["fused"]))
    first, second, third = (DataLoader(dataset, 5, cache="9MB") for _ in range(3))
    list(first), list(second)
    del first
    gc.collect()
    opened.clear()
    assert len(list(third)) == 3 and not opened


@pytest.mark.slow
def test_spawned_workers_share_the_memory(root):
    loader = DataLoader(
        ImageFolder(root, np.array),
        None,
        num_workers=1,
        multiprocessing_context="spawn",
        cache=True,
    )
    assert len(list(loader)) == kept(loader) == COUNT


def test_a_small_cache_helps_in_proportion(root, cache, opened, tmp_path):
    dataset = ImageFolder(root, v1.Compose([v1.Resize((100, 100)), v1.ToTensor()]))
    small = Cache(4 * 30_000 + 10_000, cache.dir)
    loader = DataLoader(dataset, 5, True, cache=small)
    for wanted in (COUNT, COUNT - 4, COUNT - 4):
        opened.clear()
        list(loader)
        assert len(opened) == wanted
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.samples")) <= small.size


def test_a_folder_outlasts_its_loader_and_makes_room_for_new_work(root, tmp_path, opened):
    cache = Cache("400kB", tmp_path / "cache")
    for size, reads in ((100, COUNT), (100, 0), (101, COUNT), (101, 0)):
        opened.clear()
        list(
            DataLoader(
                ImageFolder(root, v1.Compose([v1.Resize((size, size)), v1.ToTensor()])), cache=cache
            )
        )
        assert len(opened) == reads
    (file,) = (tmp_path / "cache" / "samples-v1").glob("*.samples")
    assert not (file.stat().st_mode | file.parent.stat().st_mode) & 0o077


def test_a_changed_file_or_parameter_is_never_stale(dataset, cache):
    loader = DataLoader(dataset, 5, True, seed=0, cache=cache)

    def check():
        loader.set_epoch(0)
        assert_same([list(loader)], epochs(dataset, 1))

    for _ in range(3):  # an entry is made, then found, and then remembered
        check()
    dataset.samples[:2] = dataset.samples[1::-1]
    check()
    path = dataset.samples[3][0]
    status = os.stat(path)
    time.sleep(0.02)  # file times move in ticks
    Image.new("RGB", (50, 43), "red").save(path)
    os.truncate(path, status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    check()
    first = dataset.transform.transforms[0]
    dataset.transform.transforms = [
        type(first)(first.size, interpolation=0),
        *dataset.transform.transforms[1:],
    ]
    check()


@pytest.mark.skipif(sys.platform != "linux", reason="it takes statx")
def test_entries_in_memory_are_looked_up_once(root, monkeypatch):
    dataset = ImageFolder(root, v1.Compose(PIPELINES["fused"]))
    loader = DataLoader(dataset, 5, True, seed=0, cache="10MB")
    first = [list(loader), list(loader)]
    monkeypatch.setattr("liveloader._cache.arena.Arena.find", None)
    assert_same([*first, list(loader)], epochs(dataset, 3))
    assert f"{2 * COUNT} hits" in loader.report()
    os.unlink(dataset.samples[4][0])
    with pytest.raises(FileNotFoundError, match=r"004\.jpg"):
        list(loader)


def test_stale_entries_give_their_room_back(root, cache, opened):
    dataset = ImageFolder(root, v1.Compose([v1.Resize((100, 100)), v1.ToTensor()]))
    loader = DataLoader(dataset, 5, cache=Cache("400kB", cache.dir))
    list(loader)
    time.sleep(0.02)
    for path, _ in dataset.samples:
        os.utime(path)
    for _ in range(3):
        opened.clear()
        list(loader)
    assert not opened


class Scale:
    calls = 0

    def __init__(self, factor):
        self.settings, self.seen = {"factor": factor}, []

    def __call__(self, values):
        Scale.calls += 1
        self.seen.append(None)
        return values * self.settings["factor"]


register_transform(Scale, deterministic=True)


def test_declared_steps_run_once_and_follow_their_parameters_and_input(cache):
    values, scale = torch.arange(6.0), Scale(2)
    steps = v1.Compose([scale, lambda value: value.add_(1)])
    loader = DataLoader(
        Subset(ConcatDataset([TransformedDataset(values, steps)]), range(6)), 6, cache=cache
    )
    for _ in range(3):
        (batch,) = loader
        assert batch.tolist() == [1, 3, 5, 7, 9, 11]
        batch.zero_()
    assert len(scale.seen) == 6
    values[0] = 10
    assert next(iter(loader))[0] == 21 and len(scale.seen) == 7
    scale.settings["factor"] = 3
    assert next(iter(loader))[1] == 4


def test_a_functions_code_closure_and_globals_are_parameters(cache):
    def first(step):
        dataset = TransformedDataset(torch.ones(1), step, deterministic=True)
        return next(iter(DataLoader(dataset, cache=cache))).item()

    steps = [
        lambda x: x + 1,
        lambda x: x + 2,
        lambda x: x - 2,
        *(lambda x, n=n: x * n for n in (5, 6)),
    ]
    assert list(map(first, steps)) == [2, 3, -1, 5, 6]
    scope = {"offset": 1}
    step = eval("lambda x: x + offset", scope)
    assert [first(step) for scope["offset"] in (1, 7)] == [2, 8]


class Sized:
    """It tidies its own parameters, once."""

    def __init__(self, size):
        self.size, self.options = size, {"fill": 0}

    @torch.no_grad()
    def __call__(self, value):
        self.size = (self.size,) if isinstance(self.size, int) else self.size
        self.options.setdefault("dtype", None)
        return torch.full(self.size, self.options["fill"] + Sized.offset)

    offset = 0


register_transform(Sized, deterministic=True)


def test_parameters_that_a_step_itself_has_changed_still_count(cache, monkeypatch):
    def rows(step):
        return next(
            iter(DataLoader(TransformedDataset(torch.ones(4), step), 4, cache=cache))
        ).tolist()

    step = Sized(2)
    assert [rows(Sized(1)), rows(step)] == [[[0]] * 4, [[0, 0]] * 4]
    step.options["fill"] = 5
    assert rows(step) == [[5, 5]] * 4
    monkeypatch.setattr(Sized, "offset", 1)
    assert rows(step) == [[6, 6]] * 4


def test_tables_and_maps_are_parameters(cache, tmp_path):
    def first(table):
        dataset = TransformedDataset(
            torch.ones(1), lambda x: float(np.array(table).sum()), deterministic=True
        )
        return next(iter(DataLoader(dataset, cache=cache))).item()

    np.save(tmp_path / "a.npy", [[1], [2]])
    assert list(map(first, np.load(tmp_path / "a.npy", mmap_mode="r"))) == [1, 2]
    assert [first(pa.array([0] * 99 + [n] + [0] * 99)) for n in (3, 4)] == [3, 4]


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_library_outside_site_packages_goes_by_its_version(tmp_path, monkeypatch, is_installed):
    from liveloader._cache.fingerprints import parts_of

    (tmp_path / "aside").mkdir()
    (tmp_path / "aside" / "__init__.py").write_text("calls = 0\nstep = [].append\n")
    if is_installed:
        (tmp_path / "aside-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.util.spec_from_file_location("aside", tmp_path / "aside" / "__init__.py")
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "aside", library)
    library.step.__module__ = "aside"  # as a compiled function of its own would say
    before = parts_of(library)
    library.calls += 1
    assert (parts_of(library) == before) == is_installed


def test_a_change_in_mid_epoch_is_not_kept_under_the_old_parameters(cache):
    step = Sized(1)
    loader = DataLoader(TransformedDataset(torch.ones(6), step), cache=cache)
    for _ in loader:
        step.options["fill"] = 9
    step.options["fill"] = 0
    assert not torch.cat(list(loader)).any()


def test_a_larger_budget_is_not_held_to_a_smaller_one(root, cache):
    dataset = ImageFolder(root, v1.Compose(PIPELINES["fused"]))
    small, large = (DataLoader(dataset, cache=Cache(size, cache.dir)) for size in ("20kB", "1MB"))
    list(small), list(large)
    assert kept(large) == COUNT


def test_what_is_seldom_random_is_not_cached():
    private = random.Random(0)
    dataset = TransformedDataset(torch.zeros(200), lambda value: value + (private.random() < 0.01))
    loader = DataLoader(dataset, 200, cache=True)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(5)}) > 1
    assert "no step is both" in loader.report()


@pytest.mark.parametrize("source", [random, random.Random(0), np.random.default_rng(0)])
def test_a_false_declaration_is_vetoed(source):
    dataset = TransformedDataset(
        torch.zeros(200), lambda value: value + (source.random() < 0.01), deterministic=True
    )
    loader = DataLoader(dataset, 200, cache=True)
    with pytest.warns(UserWarning, match="draws random numbers"):
        assert len({tuple(next(iter(loader)).tolist()) for _ in range(5)}) > 1
    flipped = TransformedDataset(
        torch.rand(9, 1, 2, 2), v1.RandomHorizontalFlip(), deterministic=True
    )
    assert "keeps nothing" in DataLoader(flipped, cache=True).report()


class Everything(Numbers):
    def __init__(self):
        super().__init__(3)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        picture = Image.fromarray(np.eye(3, dtype=np.uint8) * 99).convert("RGB").quantize(2)
        tensors = (
            torch.arange(6).view(2, 3).T.bfloat16(),
            tv_tensors.Mask(torch.ones(1, 2)),
            torch.tensor(1),
        )
        return {
            "a": (index, 0.5, None, "é", b"\0"),
            7: [*tensors, np.eye(2), np.int8(3)],
            "picture": picture,
        }


def test_a_declared_dataset_of_ones_own(cache):
    inner = Everything()
    loader = DataLoader(
        TransformedDataset(inner, deterministic=True), 3, collate_fn=list, cache=cache
    )
    assert_same(list(loader), list(loader))
    assert inner.read == [0, 1, 2]
    loader.refresh()
    list(loader)
    assert inner.read == [0, 1, 2] * 2
    unknown = TransformedDataset(Numbers(2), lambda value: object(), deterministic=True)
    with pytest.warns(UserWarning, match="holds a object"):
        assert len(list(DataLoader(unknown, collate_fn=len, cache=cache))) == 2


def test_edits_and_writes_never_reach_the_cache(dataset, cache):
    loader = DataLoader(dataset, 5, True, seed=0, cache=cache)
    loader.replace([0], [Image.new("RGB", (50, 50))], field=0, before_transform=True)
    for _ in range(2):
        for images, _ in loader:
            images.zero_()
    loader.revert([0])
    loader.set_epoch(0)
    assert_same([list(loader)], epochs(dataset, 1))


@pytest.mark.parametrize("own", [[], [lambda row: row]])
def test_encoded_images_in_files(root, tmp_path, own):
    shard = write_tar(
        tmp_path / "a.tar", {path.name: path.read_bytes() for path in root.rglob("*.jpg")}
    )
    steps = v2.Compose([*own, v2.RandomResizedCrop(16), v2.ToImage()])
    dataset = TransformedDataset(FileDataset(shard, images="jpg"), steps)
    loader = DataLoader(dataset, 5, True, seed=0, cache=True)
    assert_same([list(loader), list(loader)], epochs(dataset))
    assert kept(loader) == COUNT


@pytest.mark.parametrize("damage", ["flips", "zeros", "truncation", "header", "deletion"])
def test_damage_never_reaches_a_batch(dataset, tmp_path, damage):
    loader = DataLoader(dataset, 5, True, seed=0, cache=Cache("1MB", tmp_path / "cache"))
    seen = [list(loader)]
    iterator = iter(loader)
    (file,) = tmp_path.rglob("*.samples")
    data = np.fromfile(file, np.uint8)
    if damage == "flips":
        data[64::331] ^= 0x41
    elif damage in ("zeros", "header"):
        data[slice(len(data) // 2, None) if damage == "zeros" else slice(16, 48)] = (
            damage == "header"
        )
    data[: len(data) // (1 + (damage == "truncation"))].tofile(file)
    if damage == "deletion":
        file.unlink()
    assert_same([*seen, list(iterator), list(loader)], epochs(dataset, 3))


def test_a_full_disk(root, tmp_path):
    resource = pytest.importorskip("resource")
    dataset = ImageFolder(root, v1.Compose(PIPELINES["fused"]))
    wanted, limits = epochs(dataset), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="takes no more"):
            found = epochs(dataset, cache=Cache("1MB", tmp_path / "cache"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(found, wanted)


@pytest.mark.slow
def test_two_processes_fill_one_cache_and_one_is_killed_in_mid_write(root, cache, tmp_path):
    script = f"""
        import os, signal, sys
        from torchvision import transforms as t
        from torchvision.datasets import ImageFolder
        from liveloader import Cache, DataLoader

        def dying(descriptor, data, offset, write=os.pwrite, seen=[]):
            seen += [0] * (len(data) > 1000)
            if len(seen) == 5:
                write(descriptor, data[:500], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            return write(descriptor, data, offset)

        os.pwrite = dying
        dataset = ImageFolder({str(root)!r}, t.Compose([t.RandomResizedCrop(16), t.ToTensor()]))
        list(DataLoader(dataset, cache=Cache("10MB", {cache.dir!r})))
    """
    dataset = ImageFolder(root, v1.Compose(PIPELINES["fused"]))
    loader = DataLoader(dataset, 5, True, seed=0, cache=cache)
    iterator = iter(loader)
    with start_script(tmp_path, script) as process:
        assert process.wait() == -signal.SIGKILL
    assert kept(loader) == 4
    assert_same([list(iterator), list(loader)], epochs(dataset))
    assert kept(loader) == COUNT


def test_sizes():
    assert [Cache(size).size for size in ("8GB", "1.5 MiB", "2k", 77)] == [
        8 * 10**9,
        3 << 19,
        2000,
        77,
    ]
    for wrong in ("/tmp/cache", 0, -1, "8 gigs"):
        with pytest.raises(ValueError, match="8GB") as caught:
            DataLoader(TensorDataset(torch.ones(1)), cache=wrong)
        assert repr(wrong) in printed(caught.value)


def test_a_folder_class_that_sets_only_its_samples(root):
    class Listed(ImageFolder):
        def __init__(self, folder):
            self.samples, self.loader, self.target_transform = folder.samples, folder.loader, None
            self.transform = v1.Compose(PIPELINES["per sample"])

    dataset = Listed(ImageFolder(root))
    assert_same(epochs(dataset, cache="10MB"), epochs(dataset))


@pytest.mark.skipif(sys.platform != "linux", reason="notes need statx and a cache in memory")
@pytest.mark.parametrize("cut", [4, COUNT // 2])
def test_parts_with_the_same_root_are_each_looked_up_once(root, cut, monkeypatch):
    parts = [ImageFolder(root, v1.Compose(PIPELINES["fused"])) for _ in range(2)]
    parts[0].samples, parts[1].samples = parts[0].samples[:cut], parts[1].samples[cut:]
    dataset = ConcatDataset(parts)
    wanted = epochs(dataset, 3)
    loader = DataLoader(dataset, 5, True, seed=0, cache="9MB")
    filled, looked_up = list(loader), list(loader)
    monkeypatch.setattr(CacheNamespace, "get", lambda *_: pytest.fail("it was looked up again"))
    assert_same([filled, looked_up, list(loader)], wanted)
