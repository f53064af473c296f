"""The finding about Python objects that workers copy, held to what a worker really copies."""

import collections
import dataclasses
import json
import pathlib
import re
import sys

import numpy as np
import pytest
import torch
from helpers import Numbers, TorchLoader, run_script
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms
from vision import photo_folder

from liveloader import DataLoader, diagnose
from liveloader._diagnostics import diagnosing, object_sizes, worker_copies
from liveloader._diagnostics.target import Target

COUNT = 20_000


@pytest.fixture(autouse=True)
def a_megabyte_is_large(monkeypatch):
    monkeypatch.setattr(worker_copies, "_LARGE", 1e6)


def paths(count=COUNT):
    return [f"/data/train/n{n % 1000:08}/{n:012}.JPEG" for n in range(count)]


def holding(value):
    dataset = Numbers(4)
    dataset.held = value
    return dataset


def finding(dataset, kind=TorchLoader, **options):
    loader = kind(dataset, 2, **{"num_workers": 2, **options})
    return next(worker_copies.find_copies(Target(loader, False)), None)


def megabytes(found):
    return [float(number) for number in re.findall(r"([\d.]+) MB", found.message)]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object
    unset: int = dataclasses.field(init=False)


HOLDERS = {
    "dataset.held (20,000": [
        list,
        tuple,
        set,
        collections.deque,
        dict.fromkeys,
        lambda names: dict(enumerate(names)),
        lambda names: np.array(names, object),
        lambda names: np.array([(name, 1) for name in names], "O,i4"),
        lambda names: list(map(Slotted, names)),
        lambda names: list(map(pathlib.PurePath, names)),
    ],
    "dataset.held.value (20,000": [Slotted],
    "dataset.held['train'][1] (20,000": [lambda names: {"train": ([], names)}],
    "dataset.held (100 ": [lambda names: {n: names[n::100] for n in range(100)}],
}


def test_pandas_columns_of_objects_are_named():
    pd = pytest.importorskip("pandas")
    objects = pd.Series(paths(), dtype=object)
    for name, held in (
        ("dataset.held (20,000", objects),
        ("dataset.held (20,000", pd.Series(paths(), dtype="string[python]")),
        ("dataset.held['path'] (20,000", pd.DataFrame({"path": objects, "label": 0})),
        ("dataset.held.index (20,000", pd.Series(0, pd.Index(paths(), object))),
    ):
        assert name in finding(holding(held)).message
    in_arrow = pd.DataFrame({"path": pd.Series(paths(), dtype="string[pyarrow]"), "label": 0})
    for held in (in_arrow, pd.Series(0, pd.MultiIndex.from_product([range(200)] * 2))):
        assert finding(holding(held)) is None


def test_each_kind_of_collection_is_named():
    for name, makers in HOLDERS.items():
        for make in makers:
            found = finding(holding(make(paths())))
            assert found.kind == "copied-objects" and name in found.message
            assert megabytes(found)[0] >= 1.5


def test_wrappers_of_any_depth_and_many_small_parts():
    dataset = holding(paths())
    for _ in range(20):
        dataset = ConcatDataset([Numbers(1), Subset(dataset, [0])])
    assert f"dataset{'.datasets[1].dataset' * 20}.held " in finding(dataset).message
    parts = finding(ConcatDataset([holding(paths(100)) for _ in range(200)]))
    assert re.search(r"and 19\d more", parts.message) and 1.5 < megabytes(parts)[0] < 2.5
    whole = holding(paths())
    views = finding(ConcatDataset([Subset(whole, [0]) for _ in range(200)]))
    assert 1.5 < megabytes(views)[0] < 2.5


def test_what_is_not_copied_gives_no_finding():
    cycle = [[] for _ in range(100)]
    for item in cycle:
        item.append(cycle)
    for held in (
        paths(100),
        np.array(paths(), bytes),
        torch.zeros(10**6),
        [n % 10 for n in range(10**6)],
        paths(10) * 10**5,
        [np.empty(10**5) for _ in range(100)],
        [bytes(10**5) for _ in range(100)],
        cycle,
    ):
        assert finding(holding(held)) is None
    assert finding(holding(paths()), num_workers=0) is None


def test_an_image_folder_is_copied_by_processes_but_not_by_threads(tmp_path):
    photo_folder(tmp_path, [(8, 8)] * 2)
    folder = datasets.ImageFolder(
        tmp_path, transforms.Compose([transforms.Resize((4, 4)), transforms.ToTensor()])
    )
    folder.samples = folder.imgs = [(path, 0) for path in paths()]
    found = finding(folder, num_workers=2)
    each, _, total = megabytes(found)
    assert total == pytest.approx(2 * each, rel=0.05) and "on threads" in found.remedy
    assert finding(folder, DataLoader) is None
    for options in ({"fuse": False}, {"worker_init_fn": print}):
        assert "on threads" not in finding(folder, DataLoader, **options).remedy
    assert "unpickles" in finding(folder, multiprocessing_context="spawn").message


def test_the_work_does_not_grow_with_the_collection(monkeypatch):
    visits, own_size = [], object_sizes._own_size
    monkeypatch.setattr(object_sizes, "_own_size", lambda it: visits.append(1) or own_size(it))
    object_sizes.collections_in({"dataset": holding([paths(10**4)] * 10**7)})
    assert 0 < len(visits) <= object_sizes._MAX_SAMPLED


def test_diagnose_gives_the_finding(monkeypatch):
    probes = {n: p for n, p in diagnosing._PROBES.items() if p is worker_copies.find_copies}
    monkeypatch.setattr(diagnosing, "_PROBES", probes)
    diagnosis = diagnose(TorchLoader(holding(paths()), num_workers=1))
    assert [each.kind for each in diagnosis.findings] == ["copied-objects"]


MEASURING = """
    import copy, json, numpy as np, psutil
    from helpers import Numbers, TorchLoader
    from liveloader._diagnostics.object_sizes import collections_in

    class Reading(Numbers):
        def __getitem__(self, index):
            before = psutil.Process().memory_full_info().uss
            for item in self.read:
                copy.deepcopy(item)
            return psutil.Process().memory_full_info().uss - before

    def compare(read, **others):
        dataset = Reading(1)
        vars(dataset).update(read=read, **others)
        del read, others
        estimate = sum(each.share for each in collections_in({"dataset": dataset}))
        return estimate, next(iter(TorchLoader(dataset, None, num_workers=1)))

    samples = compare([(f"/data/train/{n:040}.JPEG", n % 100) for n in range(200_000)])
    records = ({"id": n, "bbox": [n / 2] * 4, "outline": [[n / 4] * 40]} for n in range(20_000))
    annotations = json.loads(f"[{','.join(map(json.dumps, records))}]")
    coco = compare(annotations, by_id={each["id"]: each for each in annotations})
    flat = compare(np.array([f"/data/train/{n:040}.JPEG" for n in range(200_000)], bytes))
    print(json.dumps([samples, coco, flat]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it measures a forked worker")
def test_the_estimate_is_near_what_a_forked_worker_copies(tmp_path):
    *objects, flat = json.loads(run_script(tmp_path, MEASURING))
    for estimate, measured in objects:
        assert estimate == pytest.approx(measured, rel=0.4) and measured > 20e6
    assert flat[0] == 0 and flat[1] < 3e6  # the remedy works
