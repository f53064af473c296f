"""Under `seed=`, workers start on the next epoch early, and nothing but the wait shows it."""

import contextlib
import copy
import gc
import io
import multiprocessing
import os
import pickle
import random
import signal
import threading
import weakref
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from guessing import finish_guesses
from helpers import assert_same, run_script, through_a_file
from machines import next_or_interrupt
from PIL import Image, ImageFile
from torch.utils import data as stock
from torchvision import transforms as t
from torchvision.datasets import ImageFolder
from vision import cifar, photo_folder, recipe, scene

from liveloader import (
    BlockShuffleSampler,
    DataLoader,
    FileDataset,
    MixtureSampler,
    Negatives,
    RandomIdentitySampler,
    TransformedDataset,
)
from liveloader._transforms.pipeline import Pipeline

pytestmark = pytest.mark.filterwarnings("error::UserWarning:liveloader")
COUNT, SIZE = 24, 4
GUESSED = 2 * SIZE
"""A batch for each of two workers."""


def collate(samples):
    return stock.default_collate(samples)


def start_worker(worker):
    pass


WORKERS = {
    "threads": {},
    "persistent threads": {"persistent_workers": True},
    "fused processes": {"persistent_workers": True, "worker_init_fn": start_worker},
    "partly fused processes": {"persistent_workers": True, "collate_fn": collate},
}
threads_and_processes = pytest.mark.parametrize("kind", ["threads", "partly fused processes"])


def steps(side=8):
    return t.Compose([t.RandomResizedCrop(side), t.RandomHorizontalFlip(), t.PILToTensor()])


@pytest.fixture
def photos(tmp_path):
    sizes = [(20 + n % 5, 30 - n % 7) for n in range(COUNT)]
    return ImageFolder(photo_folder(tmp_path / "photos", sizes), steps())


class Work:
    """The calls of image pipelines in this process and its forks. A seed stands for an epoch."""

    def __init__(self, path):
        self.path, self.before_write = path, lambda seed: None
        path.touch()

    def by_epoch(self):
        """The images that were made with each seed, in the order in which the seeds came up."""
        counts = {}
        for seed, count in map(str.split, self.path.read_text().splitlines()):
            counts[seed] = counts.get(seed, 0) + int(count)
        return list(counts.values())

    def on_guess(self, action):
        """Call `action` before any image is made with another seed than each process's first."""
        seeds = []

        def before_write(seed):
            seeds.append(seed)
            if seed != seeds[0]:
                action()

        self.before_write = before_write


@pytest.fixture
def work(tmp_path, monkeypatch):
    log, write = Work(tmp_path / "work.txt"), Pipeline.write

    def logged(self, stored, rows, slots, positions, seed, out):
        log.before_write(seed)
        with open(log.path, "a") as file:
            file.write(f"{seed} {len(rows)}\n")
        return write(self, stored, rows, slots, positions, seed, out)

    monkeypatch.setattr(Pipeline, "write", logged)
    return log


@pytest.fixture
def make():
    """Makes a seeded loader, or with `twin` one without workers, which never guesses."""
    made = []

    def make(dataset, kind="threads", twin=False, **options):
        workers = {"num_workers": 2, **WORKERS[kind]}
        workers = {"collate_fn": workers.get("collate_fn")} if twin else workers
        options = {"batch_size": SIZE, "shuffle": "sampler" not in options, "seed": 3, **options}
        made.append(weakref.ref(loader := DataLoader(dataset, **workers, **options)))
        return loader

    yield make
    for reference in made:
        if (loader := reference()) is not None:
            loader.close()


def epoch(loader):
    batches = list(loader)
    finish_guesses(loader)
    return batches


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "liveloader"}


def assert_is_guessed(work, loader, twin, count=COUNT, between=lambda each: None):
    """The second epoch's first batches are made before it begins, once, and are the twin's."""
    got = [epoch(loader)]
    assert work.by_epoch() == [count, GUESSED]
    between(loader)
    got.append(epoch(loader))
    assert work.by_epoch() == [count, count, GUESSED]
    wanted = [list(twin)]
    between(twin)
    assert_same(got, [*wanted, list(twin)])


@pytest.mark.parametrize("kind", WORKERS)
def test_the_first_batches_are_made_before_iter_and_used(photos, work, make, kind):
    assert_is_guessed(work, make(photos, kind), make(photos, kind, twin=True))


@threads_and_processes
def test_set_epoch_with_the_expected_number_keeps_the_guess(photos, work, make, kind):
    class Numbered(stock.Subset):
        def set_epoch(self, epoch):
            pass

    dataset = Numbered(photos, range(COUNT))
    loaders = make(dataset, kind), make(dataset, kind, twin=True)
    assert_is_guessed(work, *loaders, between=lambda loader: loader.set_epoch(1))


def halves(photos):
    return stock.ConcatDataset([stock.Subset(photos, range(n, COUNT, 2)) for n in (0, 1)])


SAMPLERS = {
    "sequential": stock.SequentialSampler,
    "list": lambda photos: list(range(COUNT))[::-1],
    "subset": lambda photos: stock.SubsetRandomSampler(range(COUNT)),
    "replacement": lambda photos: stock.RandomSampler(photos, replacement=True),
    "weighted": lambda photos: stock.WeightedRandomSampler(torch.ones(COUNT), COUNT),
    "identities": lambda photos: RandomIdentitySampler(photos, SIZE, 2, epoch_covers="samples"),
    "blocks": BlockShuffleSampler,
    "mixture": lambda photos: MixtureSampler(halves(photos), [3, 1]),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_samplers_that_can_be_foreseen(photos, work, make, name):
    dataset = halves(photos) if name == "mixture" else photos
    loader, twin = (make(dataset, twin=n, sampler=SAMPLERS[name](photos)) for n in (False, True))
    if name == "weighted":
        loader.reweight([1, 2], 5.0), twin.reweight([1, 2], 5.0)
    assert_is_guessed(work, loader, twin)
    assert_same(loader.state_dict(), twin.state_dict())


def test_a_distributed_sampler_is_expected_to_get_the_next_number(photos, work, make):
    samplers = [stock.DistributedSampler(photos, 2, 1) for _ in range(2)]
    loader, twin = make(photos, sampler=samplers[0]), make(photos, twin=True, sampler=samplers[1])
    assert_is_guessed(work, loader, twin, COUNT // 2, lambda each: each.sampler.set_epoch(1))
    assert samplers[0].epoch == 1


def test_a_rank_guesses_its_own_shard(photos, work, make):
    loaders = [make(photos, twin=twin, distributed=(1, 2)) for twin in (False, True)]
    assert_is_guessed(work, *loaders, COUNT // 2)


def test_edits_are_applied_to_guessed_images(photos, work, make):
    def edit(loader):
        loader.relabel(range(COUNT), 7)
        loader.replace([0, 5], torch.ones(2, 3, 8, 8, dtype=torch.uint8), 0, before_transform=False)

    loaders = [make(photos, twin=twin, shuffle=False) for twin in (False, True)]
    assert_is_guessed(work, *loaders, between=edit)


def test_images_that_go_to_a_device_as_bytes_are_guessed(photos, work, make, gpu):
    photos.transform = t.Compose([t.RandomResizedCrop(8), t.ToTensor(), t.Normalize(0.5, 0.25)])
    loader, twin = (make(photos, twin=n, device=gpu) for n in (False, True))
    assert "as bytes" in loader.report()
    assert_is_guessed(work, loader, twin)


def test_anchors_are_guessed_beside_negatives(photos, make):
    loader, twin = (make(photos, twin=n, negatives=Negatives(2)) for n in (False, True))
    assert_same([epoch(loader), epoch(loader)], [list(twin), list(twin)])


def test_a_guess_that_is_still_being_made_is_waited_for(photos, work, make):
    loader, may_guess = make(photos), threading.Event()
    work.on_guess(lambda: may_guess.wait(60))
    list(loader)  # which does not wait for the guesses
    iterator = iter(loader)
    may_guess.set()
    got = list(iterator)
    assert work.by_epoch()[:2] == [COUNT, COUNT]
    (twin := make(photos, twin=True)).set_epoch(1)
    assert_same(got, list(twin))


def rewrite(photos):
    for number, (path, _) in enumerate(photos.samples):
        status = os.stat(path)
        Image.fromarray(scene(22, 22, 100 + number)).save(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def load_first_state(loader):
    loader.load_state_dict(loader.first_state)


OF_LOADERS = {
    "another epoch": lambda loader: loader.set_epoch(5),
    "the same epoch": lambda loader: loader.set_epoch(0),
    "batch_size": lambda loader: setattr(loader, "batch_size", 3),
    "seed": lambda loader: setattr(loader, "seed", 4),
    "fuse": lambda loader: setattr(loader, "fuse", False),
    "distributed": lambda loader: setattr(loader, "distributed", (1, 2)),
    "exclude": lambda loader: loader.exclude(range(0, COUNT, 2)),
    "replace": lambda loader: loader.replace(
        range(COUNT), [Image.fromarray(scene(9, 9))] * COUNT, 0, before_transform=True
    ),
    "set_sampler": lambda loader: loader.set_sampler(stock.SubsetRandomSampler(range(COUNT))),
    "load_state_dict": load_first_state,
}


@threads_and_processes
@pytest.mark.parametrize("change", OF_LOADERS)
def test_a_change_of_the_loader_shows_in_the_first_batch(photos, make, change, kind):
    results = []
    for loader in (make(photos, kind), make(photos, kind, twin=True)):
        iterator = iter(loader)
        next(iterator)
        loader.first_state = loader.state_dict()
        list(iterator)
        finish_guesses(loader)
        OF_LOADERS[change](loader)
        results.append(list(loader))
    assert_same(*results)


def assert_change_shows(make, dataset, change, kind="threads", **options):
    loader, twin = (make(dataset, kind, twin=n, **options) for n in (False, True))
    epoch(loader)
    assert len(loader._session.ahead._jobs) == 2
    twin.set_epoch(1)
    unchanged = next(iter(twin))
    change()
    twin.set_epoch(1)
    got = list(loader)
    assert_same(got, list(twin))
    with pytest.raises(AssertionError):
        assert_same(got[0], unchanged)


OF_DATASETS = {
    "transform": lambda photos: setattr(photos, "transform", steps(12)),
    "size": lambda photos: setattr(photos.transform.transforms[0], "size", (12, 12)),
    "scale": lambda photos: setattr(photos.transform.transforms[0], "scale", (0.9, 1)),
    "a step of the user's": lambda photos: photos.transform.transforms.append(torch.neg),
    "paths": lambda photos: photos.samples.reverse(),
    "labels": lambda photos: setattr(photos, "samples", [(p, 9) for p, _ in photos.samples]),
    "files": rewrite,
}


@pytest.mark.parametrize("change", OF_DATASETS)
def test_a_change_of_the_dataset_shows_in_the_first_batch(photos, make, change):
    assert_change_shows(make, photos, lambda: OF_DATASETS[change](photos))


@pytest.mark.parametrize("kind", ["fused processes", "partly fused processes"])
def test_persistent_processes_notice_rewritten_files(photos, make, kind):
    assert_change_shows(make, photos, lambda: rewrite(photos), kind, cache="10MB")


@pytest.mark.parametrize("written", ["pixels", "targets", "indices"])
def test_writes_in_place_show_in_the_first_batch(make, written):
    stored, indices = cifar(steps(), count=COUNT), np.arange(COUNT)
    stored.targets = torch.arange(COUNT)
    changes = {
        "pixels": lambda: np.invert(stored.data, out=stored.data),
        "targets": lambda: stored.targets.mul_(2),
        "indices": lambda: np.copyto(indices, indices[::-1]),
    }
    assert_change_shows(make, stock.Subset(stored, indices), changes[written])


def test_shared_memory_that_is_written_between_epochs_reaches_persistent_processes(make):
    pixels = torch.randint(256, (COUNT, 3, 12, 12), dtype=torch.uint8).share_memory_()
    stored = stock.TensorDataset(pixels, torch.arange(COUNT))
    dataset = TransformedDataset(stored, t.RandomResizedCrop(8))
    assert_change_shows(make, dataset, pixels.bitwise_not_, "fused processes")


def test_images_in_memory_are_guessed_if_they_are_resampled(work, make):
    dataset = cifar(steps(), count=COUNT)
    assert_is_guessed(work, make(dataset), make(dataset, twin=True))


def test_reweight_shows_in_the_first_batch(photos, make):
    loader = make(photos, sampler=SAMPLERS["weighted"](photos), with_info=True)
    epoch(loader)
    loader.reweight(range(1, COUNT), 0.0)
    batch, info = next(iter(loader))
    (twin := make(photos, twin=True, sampler=[0] * SIZE)).set_epoch(1)
    assert info.indices.tolist() == [0] * SIZE
    assert_same(batch, next(iter(twin)))


def test_refresh_drops_the_guess(photos, work, make):
    epoch(loader := make(photos))
    loader.refresh()
    epoch(loader)
    assert work.by_epoch()[1] == COUNT + GUESSED


def write_photos(path, first):
    def encoded(number):
        Image.fromarray(scene(20, 24, number)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    images = [encoded(number) for number in range(first, first + COUNT)]
    pq.write_table(pa.table({"image": images}), path)


@pytest.fixture
def in_files(tmp_path):
    from torchvision.transforms import v2

    write_photos(tmp_path / "0.parquet", 0)
    files = FileDataset(f"{tmp_path}/*.parquet", images="image")
    return TransformedDataset(files, v2.Compose([v2.RandomResizedCrop(8), v2.ToImage()]))


@pytest.mark.parametrize("cache", [None, "10MB"])
def test_images_in_a_file_dataset_are_guessed(in_files, work, make, cache):
    assert_is_guessed(work, make(in_files, cache=cache), make(in_files, twin=True))


@pytest.mark.parametrize("name", ["0.parquet", "1.parquet"])
def test_new_and_rewritten_files_show_in_the_first_batch(in_files, make, tmp_path, name):
    epoch(loader := make(in_files))
    write_photos(tmp_path / name, 100)
    loader.refresh()
    got = list(loader)
    (twin := make(in_files, twin=True)).set_epoch(1)
    assert_same(got, list(twin))


def test_pillows_settings_show_in_the_first_batch(photos, make, monkeypatch):
    path = Path(photos.samples[0][0])
    path.write_bytes(path.read_bytes()[:-20])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    epoch(loader := make(photos, shuffle=False))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    with pytest.raises(OSError, match="truncated"):
        next(iter(loader))


def test_a_file_that_was_deleted_raises_in_the_first_batch(photos, make):
    epoch(loader := make(photos, shuffle=False))
    os.remove(photos.samples[1][0])
    with pytest.raises(FileNotFoundError):
        next(iter(loader))


@threads_and_processes
def test_putting_back_and_two_iterators(photos, make, kind):
    def run(loader):
        first = iter(loader)
        batches = [next(first) for _ in range(len(loader))]
        finish_guesses(loader)
        loader.put_back()
        loader.batch_size = 3
        batches.append(next(first))
        second = iter(loader)
        batches += [next(second), *(first if kind == "threads" else ())]
        for _, batch in zip(range(6), second, strict=False):  # and this one is left early
            batches.append(batch)
        del first, second
        return [*batches, *loader]

    assert_same(run(make(photos, kind)), run(make(photos, kind, twin=True)))


def test_the_users_code_does_not_run_early(photos, work, make, tmp_path):
    calls = tmp_path / "calls.txt"

    def noted(name, value=None):
        with open(calls, "a") as file:
            file.write(f"{name}\n")
        return value

    class Numbered(stock.Subset):
        def set_epoch(self, epoch):
            noted("set_epoch")

    photos.transform.transforms.append(lambda image: noted("step", image))
    options = {"collate_fn": lambda samples: noted("collate", 0), "persistent_workers": True}
    epoch(make(Numbered(photos, range(COUNT)), **options))
    assert work.by_epoch() == [COUNT, GUESSED]
    assert sorted(calls.read_text().split()) == ["collate"] * (COUNT // SIZE) + ["step"] * COUNT


def test_a_dataset_of_the_users_is_not_read_early(photos, make):
    reads = multiprocessing.Value("i")

    class Counting(stock.Dataset):
        def __len__(self):
            return COUNT

        def __getitem__(self, index):
            with reads.get_lock():
                reads.value += 1
            return photos[index]

    epoch(loader := make(Counting(), persistent_workers=True))
    assert (reads.value, loader._session.ahead._jobs) == (COUNT, [])


def test_a_worker_whose_dataset_is_no_longer_fused_ignores_a_guess(photos, make):
    reads = multiprocessing.Value("i")

    def load(path):
        with reads.get_lock():
            reads.value += 1
        return Image.open(path).convert("RGB")

    def use_own_loader(worker):
        stock.get_worker_info().dataset.loader = load

    epoch(make(photos, persistent_workers=True, worker_init_fn=use_own_loader))
    assert reads.value == COUNT


def test_a_sampler_of_the_users_is_not_called_early(photos, work, make):
    class Counting(stock.RandomSampler):
        calls = 0

        def __iter__(self):
            self.calls += 1
            return super().__iter__()

    epoch(make(photos, sampler=(sampler := Counting(photos))))
    assert (sampler.calls, work.by_epoch()) == (1, [COUNT])


def test_a_replaced_open_is_not_called_early(photos, work, make, monkeypatch):
    opened = []

    def noting(path, *arguments, **options):
        opened.append(str(path))
        return io.open(path, *arguments, **options)  # noqa: UP020

    monkeypatch.setattr("builtins.open", noting)
    epoch(make(photos))
    assert sum(path.endswith(".jpg") for path in opened) == COUNT


def test_no_generator_is_drawn_from(photos, work, make):
    def states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), own.get_state()

    own = torch.Generator()
    loader = make(photos, sampler=stock.SubsetRandomSampler(range(COUNT), own), generator=own)
    before = states()
    epoch(loader)
    assert work.by_epoch() == [COUNT, GUESSED]
    assert_same(states(), before)


@pytest.mark.parametrize(
    "options", [{"seed": None}, {"collate_fn": collate}], ids=["no seed", "not persistent"]
)
def test_nothing_is_guessed_where_it_could_not_be_used(photos, work, make, options):
    epoch(make(photos, **options))
    assert work.by_epoch() == [COUNT]


def test_a_gather_from_memory_needs_no_guess(make):
    before = our_threads()
    list(loader := make(cifar(recipe())))
    assert (loader._session.ahead._jobs, our_threads() - before) == ([], set())


@threads_and_processes
def test_the_report_and_the_state_do_not_show_a_guess(photos, work, make, kind):
    def shown(loader):
        lines = [line for line in loader.report().splitlines() if line.startswith(("Del", "Cac"))]
        state = through_a_file(loader.state_dict())
        return lines, len(loader), state["epoch"], state["position"]

    # In this order, the images of the guess are in the cache by the time that it is made.
    loader = make(photos, kind, cache="10MB", shuffle=False)
    seen = [(epoch(loader), shown(loader))[1] for _ in range(2)]
    assert work.by_epoch() == [COUNT, COUNT, GUESSED]
    assert [lines[1].rpartition("with ")[2] for lines, *_ in seen] == ["0 hits", f"{COUNT} hits"]
    twin = make(photos, kind, twin=True, cache="10MB", shuffle=False)
    wanted = [(list(twin), shown(twin))[1] for _ in range(2)]
    assert [(s[0][0], *s[1:]) for s in seen] == [(s[0][0], *s[1:]) for s in wanted]
    copies = pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)
    third = list(twin)
    for each in (*copies, loader):
        assert_same(list(each), third)
        each.close()


@threads_and_processes
def test_an_error_in_a_guess_is_not_seen(photos, work, make, kind):
    has_begun = multiprocessing.Event()
    work.on_guess(lambda: has_begun.is_set() or 1 / 0)
    epoch(loader := make(photos, kind, on_error="skip", max_errors=0))
    has_begun.set()
    got = list(loader)
    (twin := make(photos, kind, twin=True)).set_epoch(1)
    assert_same(got, list(twin))
    assert loader.report().bad_samples == []


def test_a_worker_that_dies_in_a_guess_is_replaced_without_a_word(photos, work, make):
    kind, has_ended = "partly fused processes", multiprocessing.RawValue("b")
    work.on_guess(lambda: has_ended.value or os.kill(os.getpid(), signal.SIGKILL))
    loader, twin = make(photos, kind), make(photos, kind, twin=True)
    iterator = iter(loader)
    got = [next(iterator) for _ in range(len(loader))]
    for worker in iterator._workers:
        worker.join(60)
    loader.put_back()
    got[-1:] = [next(iterator)]
    has_ended.value = True
    assert_same([got, list(loader)], [list(twin), list(twin)])
    assert "died" not in loader.report()


def test_an_interrupt_while_a_guess_is_started_loses_nothing(photos, make):
    few = stock.Subset(photos, range(2 * SIZE))
    loader, twin = make(few), make(few, twin=True)
    for line in range(1, 400, 5):
        iterator, got = iter(loader), []
        with contextlib.suppress(KeyboardInterrupt):
            got.append(next_or_interrupt(iterator, line))
        assert_same([*got, *iterator], list(twin))


@pytest.mark.parametrize("end", ["itself", "close", "drop"])
def test_threads_and_memory_are_released(photos, work, make, end):
    before, may_guess = our_threads(), threading.Event()
    work.on_guess(lambda: may_guess.wait(60))
    list(loader := make(photos))
    threads = our_threads() - before
    guesses = [weakref.ref(guess) for _, guess in loader._session.ahead._jobs]
    assert len(threads) == len(guesses) == 2
    gc.disable()
    try:
        may_guess.set()
        if end == "itself":
            for thread in threads:
                thread.join(60)
        elif end == "close":
            loader.close()
        else:
            del loader
        assert not any(thread.is_alive() for thread in threads)
        assert [guess() is None for guess in guesses] == [end != "itself"] * 2
    finally:
        gc.enable()


def test_a_forked_child_does_not_wait_for_its_parents_guess(photos, work, make):
    (twin := make(photos, twin=True)).set_epoch(1)
    wanted, may_guess, parent = list(twin), threading.Event(), os.getpid()
    work.on_guess(lambda: os.getpid() != parent or may_guess.wait(60))
    list(loader := make(photos))
    child = multiprocessing.Process(target=lambda: assert_same(list(loader), wanted), daemon=True)
    child.start()
    child.join(30)
    may_guess.set()
    assert child.exitcode == 0
    assert_same(list(loader), wanted)


@pytest.mark.slow
def test_a_program_exits_cleanly_during_a_guess(photos, tmp_path):
    script = f"""
        from torchvision import datasets, transforms as t
        from liveloader import DataLoader

        steps = t.Compose([t.RandomResizedCrop(400), t.PILToTensor()])
        photos = datasets.ImageFolder({str(photos.root)!r}, steps)
        loader = DataLoader(photos, 200, sampler=[0] * 401, num_workers=2, seed=0)
        print(len(list(loader)))
    """
    assert run_script(tmp_path, script) == "3\n"
