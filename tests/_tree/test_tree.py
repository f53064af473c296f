"""One entry in a table teaches every feature a new dataset class."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.transforms import v2

from liveloader import (
    BlockShuffleSampler,
    Cache,
    DataLoader,
    FileDataset,
    RandomIdentitySampler,
    TransformedDataset,
    register_dataset,
)
from liveloader._tree.nodes import Concat, Map, Rule, Select
from liveloader._tree.resolve import IN_MEMORY_IMAGES, WRAPPERS, ImageArrays

IMAGES = torch.arange(12 * 3 * 8 * 8).reshape(12, 3, 8, 8).remainder(251).to(torch.uint8)
LABELS = torch.arange(12) % 3


class Picked:
    def __init__(self, base, rows):
        self.base, self.rows = base, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.base[self.rows[index]]


class Halves:
    def __init__(self, first, second):
        self.halves, self.stops = [first, second], [len(first), len(first) + len(second)]

    def __len__(self):
        return self.stops[1]

    def __getitem__(self, index):
        is_second = index >= self.stops[0]
        return self.halves[is_second][index - is_second * self.stops[0]]


class Augmented:
    def __init__(self, base, augment):
        self.base, self.augment = base, augment

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        image, label = self.base[index]
        return image if self.augment is None else self.augment(image), label


@pytest.fixture
def teach(monkeypatch):
    def add_rules():
        rules = {
            Picked: Rule(Select, "base", "rows"),
            Halves: Rule(Concat, "halves", "stops"),
            Augmented: Rule(Map, "base", transforms={0: "augment"}),
        }
        for kind, rule in rules.items():
            monkeypatch.setitem(WRAPPERS, f"{__name__}.{kind.__name__}", rule)

    return add_rules


def wrapped(first, second, step=None):
    return Augmented(Picked(Halves(first, second), [9, 0, 7, 2, 11, 4, 6, 1]), step)


def tensors(step=None):
    halves = (TensorDataset(IMAGES[rows], LABELS[rows]) for rows in (slice(6), slice(6, 12)))
    return wrapped(*halves, step)


def test_a_new_wrapper_is_fused(teach):
    dataset = tensors(v2.CenterCrop(4))
    assert DataLoader(dataset, 4).report().path != "fused"
    teach()
    loader = DataLoader(dataset, 4)
    assert_same(list(loader), list(TorchLoader(dataset, 4)))
    assert loader.report().path == "fused"


def test_a_new_wrapper_is_cached(teach, tmp_path):
    pairs = list(zip(IMAGES, LABELS.tolist(), strict=True))
    dataset = wrapped(pairs[:6], pairs[6:], v2.CenterCrop(4))
    loader = DataLoader(dataset, 4, cache=Cache("10MB", dir=tmp_path))
    assert "kept in the cache" not in str(loader.report())
    teach()
    for _ in range(2):
        assert_same(list(loader), list(TorchLoader(dataset, 4)), strides=False)
    assert "Cache: 8 entries" in str(loader.report())


def test_a_new_wrapper_takes_edits_before_its_transform(teach):
    dataset = tensors(lambda image: image + 1)
    with pytest.raises(TypeError, match="hidden inside Augmented"):
        DataLoader(dataset).fetch([0], before_transform=True)
    teach()
    loader = DataLoader(dataset, 8)
    assert_same(loader.fetch([0], before_transform=True), [(IMAGES[9], LABELS[9])])
    loader.replace([2], IMAGES[:1] * 0, field=0, before_transform=True)
    wanted = next(iter(TorchLoader(dataset, 8)))
    wanted[0][2] = 1
    assert_same(next(iter(loader)), wanted)


def test_labels_are_found_through_a_new_wrapper(teach):
    dataset = tensors()

    def batches(**options):
        sampler = RandomIdentitySampler(dataset, 4, 2, **options)
        return list(DataLoader(dataset, 4, sampler=sampler, seed=0))

    with pytest.raises(ValueError, match="cannot be found"):
        batches()
    teach()
    assert_same(batches(), batches(labels=[int(label) for _, label in dataset]))


def test_blocks_are_found_through_a_new_wrapper(teach, tmp_path):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.arange(3))
    files = [FileDataset([tmp_path / f"{n}.npy" for n in pair]) for pair in ((0, 1), (2, 3))]
    dataset = wrapped(*files)

    def order(dataset):
        generator = torch.Generator().manual_seed(0)
        return list(BlockShuffleSampler(dataset, blocks_open=1, generator=generator))

    wanted = order(Subset(ConcatDataset(files), dataset.base.rows))
    assert order(dataset) != wanted
    teach()
    assert order(dataset) == wanted


def test_set_epoch_goes_through_a_new_wrapper(teach):
    class Timed(list):
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

    first, second = Timed(range(6)), Timed(range(6))
    loader = DataLoader(wrapped(first, second))
    loader.set_epoch(1)
    assert (first.epoch, second.epoch) == (None, None)
    teach()
    loader.set_epoch(2)
    assert (first.epoch, second.epoch) == (2, 2)


class Digits:
    def __init__(self, transform):
        self.data, self.digits = IMAGES[:, 0].numpy(), LABELS.numpy()
        self.transform, self.target_transform = transform, None

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image = Image.fromarray(self.data[index])
        return image if self.transform is None else self.transform(image), int(self.digits[index])


def test_a_new_vision_dataset_is_one_entry(monkeypatch):
    dataset = Digits(v2.PILToTensor())
    assert DataLoader(dataset, 4).report().path != "fused"
    layout = ImageArrays(np.ndarray, None, "digits")
    monkeypatch.setitem(IN_MEMORY_IMAGES, f"{__name__}.Digits", layout)
    loader = DataLoader(dataset, 4)
    assert_same(list(loader), list(TorchLoader(dataset, 4)))
    assert loader.report().path == "fused"
    [(image, _)] = loader.fetch([5], before_transform=True)
    assert np.array_equal(image, dataset.data[5])


def test_one_sample_resolves_only_its_own_part():
    class Part(list):
        pass

    asked = []
    register_dataset(Part, lambda part: asked.append(part[0]))
    dataset = TransformedDataset(ConcatDataset([Part([n]) for n in range(1000)]), abs)
    assert DataLoader(dataset).fetch([700], before_transform=True) == [700]
    assert asked == [700]


def test_fetch_copies_the_tensors_in_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Sample:
        image: torch.Tensor

    dataset = [Sample(torch.zeros(2))]
    DataLoader(dataset).fetch([0])[0].image.add_(1)
    assert not dataset[0].image.any()
