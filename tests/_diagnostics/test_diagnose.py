"""Each fault is built on purpose, beside its nearest healthy neighbour."""

import functools
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
import time
import types
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from helpers import TESTS, Numbers, Stream, TorchLoader, items, numbers, seed_all
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, TensorDataset, get_worker_info
from torchvision import transforms
from vision import MEAN, STD, cifar, recipe

from liveloader import (
    DataLoader,
    FileDataset,
    RandomIdentitySampler,
    TransformedDataset,
    contact_sheet,
    diagnose,
)
from liveloader._diagnostics import diagnosing, speed

PLAIN = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", 0.01)


@pytest.fixture
def findings(monkeypatch):
    """Skips the probes that find no fault."""
    probes = {name: probe for name, probe in diagnosing._PROBES.items() if probe != speed.measure}
    monkeypatch.setattr(diagnosing, "_PROBES", probes)

    def run(loader, **options):
        diagnosis = diagnose(loader, **options)
        assert all(finding.message and finding.remedy for finding in diagnosis.findings)
        assert diagnosis.findings or not diagnosis.unfinished
        return {finding.kind: finding.message for finding in diagnosis.findings}

    return run


@pytest.fixture
def whole_scan(monkeypatch):
    """Reading samples ends after a time, in which a busy machine might not reach a late one."""
    monkeypatch.setattr("liveloader._diagnostics.samples._SECONDS", 30)


def images(*steps):
    return cifar(transforms.Compose(steps))


def frozen():
    return TensorDataset(*next(iter(TorchLoader(cifar(recipe()), 64))))


class Noise(Dataset):
    def __init__(self, draw=None):
        self.generator, self.draw = np.random.default_rng(0), draw

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.draw(index) if self.draw else index + self.generator.random()


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
def test_healthy_loaders_give_no_finding_and_are_measured(kind):
    training = diagnose(kind(cifar(recipe()), 8, True, num_workers=2), training=True)
    assert (training.findings, training.unfinished) == ([], [])
    names = ["RandomCrop", "RandomHorizontalFlip", "ToTensor", "Normalize", "default_collate"]
    assert [step.name for step in training.steps] == ["reading from CIFAR10", *names]
    assert training.best_workers in {rate.workers for rate in training.rates} >= {0, 2}
    assert (training.gain is None) == (kind is DataLoader)
    assert "fused" in str(training) and json.dumps(training.to_dict())
    assert diagnose(kind(images(*PLAIN), 8)).findings == []


def test_the_time_goes_to_the_step_that_takes_it():
    def nap(image):
        time.sleep(0.05)
        return image

    steps = diagnose(TorchLoader(TransformedDataset(numbers(2), nap))).steps
    assert {step.name: step.seconds >= 0.05 for step in steps}["nap"]


def test_frozen_augmentation(findings, tmp_path):
    class Copying(Dataset):
        stored = frozen()

        def __len__(self):
            return len(self.stored)

        def __getitem__(self, index):
            return self.stored[index][0].clone()

    def flipping(samples):
        return torch.stack([x + random.random() for x, _ in samples])

    for number, sample in enumerate(stored := frozen()):
        torch.save(sample[0].clone(), tmp_path / f"{number}.pt")
    on_disk = Noise(lambda n: torch.load(tmp_path / f"{n}.pt"))
    remembering = Noise(functools.cache(cifar(recipe()).__getitem__))
    cast = TransformedDataset(stored, torch.Tensor.double)
    for dataset in (stored, list(stored), Copying(), on_disk, remembering, cast):
        assert list(findings(TorchLoader(dataset, 8, True))) == ["frozen-augmentation"]
    augmented = TransformedDataset(frozen(), transforms.RandomHorizontalFlip())
    table = TensorDataset(torch.randn(64, 30))
    for dataset in (augmented, images(*PLAIN), table):
        assert not findings(TorchLoader(dataset, 8, True))
    assert not findings(TorchLoader(frozen(), 8))
    assert not findings(TorchLoader(frozen(), 8, True, collate_fn=flipping))


def test_duplicated_randomness(findings):
    def message(dataset, **options):
        return findings(TorchLoader(dataset, 4, True, **options)).get("duplicated-randomness", "")

    def reseed(worker):
        get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)

    assert "in all workers and in every epoch" in message(Noise(), num_workers=2)
    assert "numbers in all workers." in message(Noise(), num_workers=2, persistent_workers=True)
    global_noise = Noise(lambda _: np.random.rand())
    fixed = {"num_workers": 2, "worker_init_fn": np.random.seed}
    assert "numbers in every epoch" in message(global_noise, **fixed)
    assert "for each sample" in message(Noise(lambda n: (np.random.seed(n), np.random.rand())[1]))
    assert message(TransformedDataset(Noise(), lambda x: x + random.random()), num_workers=2)
    assert not message(Noise())
    assert not message(Noise(), num_workers=2, worker_init_fn=reseed)
    assert not message(global_noise, num_workers=2)


def test_duplicated_samples(findings):
    class Whole(IterableDataset):
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            return iter(range(self.count))

    class Endless(IterableDataset):
        def __init__(self, generator):
            self.generator = generator

        def __iter__(self):
            return iter(self.generator.random, None)

    class Augmented(Whole):
        def __iter__(self):
            return ((number, random.random()) for number in range(self.count))

    class Sharded(Whole):
        def __iter__(self):
            return iter(range(get_worker_info().id * 10, get_worker_info().id * 10 + 10))

    for dataset in (Whole(10), Augmented(10**12)):
        assert list(findings(TorchLoader(dataset, 2, num_workers=2))) == ["duplicated-samples"]
    copied = Endless(random.Random(0))
    assert list(findings(TorchLoader(copied, 2, num_workers=2))) == ["duplicated-randomness"]
    assert not findings(TorchLoader(Whole(10), 2, num_workers=1))
    for dataset in (Stream(10), Sharded(10), Endless(random)):
        assert not findings(TorchLoader(dataset, 2, num_workers=2))


def test_sorted_labels(findings, tmp_path):
    by_class = TensorDataset(torch.rand(200, 2), torch.arange(200) // 50)
    assert "single class" in findings(TorchLoader(by_class, 8), training=True)["sorted-labels"]
    assert "sorted-labels" in findings(list(TorchLoader(by_class, 8)), training=True)
    one_hot = TensorDataset(torch.rand(200, 2), torch.eye(4)[torch.arange(200) // 50])
    assert "sorted-labels" in findings(TorchLoader(one_hot, 8), training=True)
    assert not findings(TorchLoader(by_class, 8))
    identities = RandomIdentitySampler(by_class, 8, 4)
    rare = TensorDataset(torch.rand(200, 2), (torch.arange(200) < 3).long())
    for loader in (DataLoader(by_class, 8, sampler=identities), TorchLoader(rare, 4, True)):
        assert not findings(loader, training=True)

    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.random.rand(40, 3))
    files = FileDataset(tmp_path / "*.npy")
    for dataset in (files, ConcatDataset([numbers(40)] * 4)):
        assert "single file" in findings(DataLoader(dataset, 8), training=True)["sorted-labels"]
    assert not findings(DataLoader(files, 8, True), training=True)


def test_bad_values(findings, whole_scan):
    def message(dataset):
        return findings(TorchLoader(dataset, 4)).get("bad-values", "")

    table = torch.rand(5000, 4)
    table[3210, 2] = torch.nan
    assert "sample[0] holds nan at index 3210" in message(TensorDataset(table))
    assert "sample['x'] holds inf at index 7" in message(
        Noise(lambda n: {"x": np.inf if n == 7 else 0.5})
    )
    divide, (to_tensor, normalise) = transforms.Lambda(lambda x: x / 255), PLAIN
    assert "255 twice" in message(images(to_tensor, divide))
    assert "255 twice" in message(images(to_tensor, divide, normalise))
    assert "for 0 to 1" in message(images(to_tensor, normalise, normalise))
    assert "for 0 to 1" in message(images(transforms.PILToTensor(), torch.Tensor.float, normalise))
    assert "255 twice" in message(TensorDataset(torch.rand(9, 28, 28) / 255))
    mask = torch.full((9, 9), -torch.inf).triu()
    assert not message(TensorDataset(torch.zeros(9, 3, 8, 8), torch.rand(9, 100) / 255, mask))

    (edited := DataLoader(TensorDataset(table), 4)).exclude([3210])
    assert not findings(edited)


def test_unreadable_samples(findings, whole_scan):
    def message(dataset, **options):
        return findings(TorchLoader(dataset, 4, **options))["unreadable-sample"]

    class Breaking(IterableDataset):
        def __iter__(self):
            return (1 / (3 - n) for n in range(9))

    assert "index 77 raised ValueError: a broken sample" in message(Numbers(99, bad={77}))
    assert "At least 100 more" in message(Numbers(10**6, bad=range(10**6)), num_workers=1)
    assert "sample 3 raised ZeroDivisionError" in message(Breaking())
    odd = [torch.zeros(3)] * 2000 + [torch.zeros(1)]
    assert "the shape (1,) at index 2000" in message(odd)
    assert "Making batch 0 raised TypeError" in message([object()] * 4)
    crashing = Noise(lambda n: os._exit(3) if n == 5 else n)
    assert "exit code 3" in message(crashing)
    assert "5" in message(crashing, num_workers=1).partition("exited")[2]


def test_a_sample_that_hangs_ends_it(findings, monkeypatch):
    monkeypatch.setattr(diagnosing, "_TIMEOUT", 1)
    assert "took over 1 s" in findings(TorchLoader(Numbers(4, slow={2})))["unreadable-sample"]


def test_odd_but_healthy_loaders(findings):
    def open_it(worker):
        get_worker_info().dataset.draw = lambda index: index

    needy = Noise(lambda index: 1 / 0)
    groups = torch.utils.data.BatchSampler(range(9), 3, False)
    loaders = [
        TorchLoader(needy, 4, True, num_workers=1, worker_init_fn=open_it),
        TorchLoader(numbers(9), None, sampler=groups),
        TorchLoader({"a": 1.0, "b": 2.0}, sampler=["b", "a"]),
        TorchLoader(Noise(lambda n: torch.zeros(n)), 4, collate_fn=list),
        TorchLoader(numbers(0)),
        DataLoader(numbers(9), 2, True, distributed=True, with_info=True, pad_last=True),
    ]
    assert [findings(loader, training=True) for loader in loaders] == [{}] * len(loaders)
    with pytest.raises(TypeError, match="Expected a loader"):
        diagnose(numbers(3))


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_nothing_is_disturbed_even_in_mid_epoch(kind, workers):
    def run(look):
        seed_all()
        dataset = TransformedDataset(Noise(), lambda x: (x + random.random() + torch.rand(()),))
        loader = kind(dataset, 2, True, generator=torch.Generator().manual_seed(1), **workers)
        first = next(iterator := iter(loader))
        look(loader)
        return items([first, *iterator, *loader]), np.random.rand(), torch.rand(()).item()

    assert run(diagnose) == run(lambda loader: None)


def test_an_epoch_in_shared_memory_is_kept(findings):
    class Scheduled(Noise):
        def set_epoch(self, epoch):
            self.tensor.fill_(epoch)
            self.value.value = epoch

    dataset = Scheduled()
    dataset.tensor, dataset.value = torch.tensor(17).share_memory_(), multiprocessing.Value("i", 17)
    findings(TorchLoader(dataset, 2, True))
    assert dataset.tensor == dataset.value.value == 17


def test_a_rate_counts_samples_whatever_a_batch_looks_like(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(speed, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    loader = TorchLoader(Numbers(64), 16, collate_fn=lambda samples: torch.zeros(3, 5))
    assert diagnose(loader).rates[0].samples_per_second == 16
    assert "yields no batch" in str(diagnose(TorchLoader(Numbers(3), 4, drop_last=True)))


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_open_file_keeps_its_place(findings, tmp_path, mode):
    (tmp_path / "lines").write_text("".join(f"{n}\n" for n in range(9)))
    with open(tmp_path / "lines", mode) as file:
        findings(map(int, file))
        assert list(map(int, file)) == list(range(9))


def red_pixels(sheet):
    return int((np.array(sheet)[:-22] == (209, 36, 47)).all(2).sum())


def test_a_contact_sheet_frames_what_does_not_change():
    noisy = images(transforms.ToTensor(), lambda x: x + torch.rand(()))
    one, six = (red_pixels(contact_sheet(frozen(), *given)) for given in ([[0], 2], [[0, 1], 4]))
    assert six == 6 * one > 0 == red_pixels(contact_sheet(TorchLoader(noisy, 4, num_workers=1)))
    tile = np.array(contact_sheet(dataset := images(*PLAIN), [3], 1))[20:116:3, 60:156:3]
    assert np.abs(tile.astype(int) - dataset.data[3]).max() <= 2
    with pytest.raises(ValueError, match="no image"):
        contact_sheet(numbers(4))


def test_users_text_stays_text_in_notebooks():
    class Tags(HTMLParser):
        def __init__(self, page):
            super().__init__()
            self.tags, self.text = set(), ""
            self.feed(page)

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)

        def handle_data(self, data):
            self.text += data

    def step(value):
        if value == 1:
            raise ValueError("<script>1 & 2</script>")
        return torch.rand(3, 8, 8)

    step.__name__ = "<marquee>"
    loader = DataLoader(TransformedDataset(numbers(40), step), 4, on_error="skip")
    list(loader)
    for shown in (loader.report(), diagnose(loader)):
        page = Tags(shown._repr_html_())
        assert "<script>1 & 2</script>" in page.text and "<marquee>" in page.text
        assert "table" in page.tags and not page.tags & {"script", "marquee"}


def test_the_report_tells_how_long_training_waited(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds
        return 0

    loader = DataLoader(Noise(lambda _: spend(1)), 5)
    for _ in loader:
        spend(10)
    report = loader.report()
    assert (report.waited, report.waiting_share) == (20, 0.4)
    assert "Waiting for data: 20.000 s, or 40% of the 50.000 s" in report


def test_the_command_line(tmp_path):
    source = """
        import argparse, torch
        argparse.ArgumentParser().parse_args()
        print("chatter")
        images = torch.utils.data.TensorDataset(torch.randn(16, 3, 8, 8))
        healthy = torch.utils.data.DataLoader(images, 4)
        def frozen():
            return torch.utils.data.DataLoader(images, 4, shuffle=True)
        if __name__ == "__main__":
            raise SystemExit("training began")
    """
    (tmp_path / "my train.py").write_text(textwrap.dedent(source))

    def run(*arguments):
        command = [sys.executable, "-m", "liveloader", "diagnose", *arguments]
        env = {**os.environ, "PYTHONPATH": str(TESTS.parent / "src")}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    found = run("my train.py:frozen", "--json", "--sheet", "sheet.png")
    assert found.returncode == 1 and (tmp_path / "sheet.png").exists()
    assert [each["kind"] for each in json.loads(found.stdout)["findings"]] == [
        "frozen-augmentation"
    ]
    healthy, missing = run("my train.py:healthy"), run("my train.py:absent")
    assert (healthy.returncode, healthy.stdout[:11]) == (0, "No findings")
    assert missing.returncode == 2 and "has no absent" in missing.stderr
