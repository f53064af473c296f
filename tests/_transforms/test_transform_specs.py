"""One spec is all that the loader needs to learn a transform."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same
from PIL import Image, ImageOps
from torch.nn import ZeroPad2d
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from vision import cifar, pixels

from liveloader import DataLoader, register_transform
from liveloader._transforms import table
from liveloader._transforms.dense.ops import IndexMap
from liveloader._transforms.frontends.parameters import image_size
from liveloader._transforms.ragged.batch import RaggedImageBatch
from liveloader._transforms.ragged.counter_rng import CounterRNG
from liveloader._transforms.ragged.ops import RaggedOp
from liveloader._transforms.ragged.scratch import ScratchMemory
from liveloader._transforms.spec import TransformSpec


@dataclass(frozen=True)
class Trim(RaggedOp):
    border: int

    def apply(self, images, rows, params):
        heights, widths = images.sizes(rows)
        both = 2 * self.border
        images.crop(rows, self.border, self.border, heights - both, widths - both)

    def size_after(self, size):
        return size and (size[0] - 2 * self.border, size[1] - 2 * self.border)


def dense_trim(step, example):
    border = -step.padding[0]
    inner = [np.arange(border, n - border) for n in image_size(step, example)]
    return [IndexMap.fixed(axis, kept) for axis, kept in enumerate(inner)], step(example)


TRIM = TransformSpec(
    dense=dense_trim,
    ragged=lambda step, _: Trim(-step.padding[0]),
    deterministic=True,
    exact=lambda step, image: ImageOps.crop(image, -step.padding[0]),
)
"""The spec of a `ZeroPad2d` whose padding is negative, and the same on all sides."""


@pytest.fixture
def teach(monkeypatch):
    monkeypatch.setattr("liveloader._transforms.compile._programs", {})
    return lambda: monkeypatch.setitem(table.SPECS, "torch.nn.modules.padding.ZeroPad2d", TRIM)


def epochs(dataset, kind=DataLoader, **options):
    torch.manual_seed(0)
    loader = kind(dataset, 4, **options)
    return [list(loader) for _ in range(2)]


def folder(root, steps):
    (root / "cats").mkdir()
    for number in range(8):
        Image.fromarray(pixels(30 + number, 40, 3)).save(root / "cats" / f"{number}.png")
    return ImageFolder(root, v1.Compose(steps))


def test_a_new_spec_is_fused(teach):
    dataset = cifar(v1.Compose([v1.PILToTensor(), ZeroPad2d(-3)]))
    assert "there is no kernel for it" in str(DataLoader(dataset).report())
    teach()
    assert DataLoader(dataset).report().path == "fused"
    assert_same(epochs(dataset), epochs(dataset, TorchLoader))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_new_spec_is_cached(teach, tmp_path, monkeypatch, fuse):
    dataset = folder(tmp_path, [v1.PILToTensor(), ZeroPad2d(-3), v1.CenterCrop(16)])
    if not fuse:  # a loader of the user's own is called for each sample
        dataset.loader = lambda path: Image.open(path).convert("RGB")
        register_transform(dataset.loader, deterministic=True)
    [wanted, _] = epochs(dataset, TorchLoader)
    teach()
    loader = DataLoader(dataset, 4, cache=True)
    assert (loader.report().path == "fused") == fuse
    assert any("ZeroPad2d" in line and "cache" in line for line in str(loader.report()).split("\n"))
    assert_same(list(loader), wanted)
    monkeypatch.setattr(Trim, "apply", None)
    monkeypatch.setattr(Image, "open", None)
    monkeypatch.setattr(torch.nn.functional, "pad", None)
    assert_same(list(loader), wanted)


class Handwritten:
    def __init__(self):
        self.transform = v1.Compose([v1.ToTensor(), ZeroPad2d(-3), v1.RandomHorizontalFlip()])

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(Image.fromarray(pixels(12, 20, 24, 3)[index]))


def test_a_new_spec_is_compiled_per_sample(teach, monkeypatch):
    wanted = epochs(Handwritten(), TorchLoader)
    teach()
    monkeypatch.setattr(torch.nn.functional, "pad", None)
    trimming = Handwritten()
    trimming.transform.transforms[:2] = [ZeroPad2d(-3), v1.ToTensor()]
    assert_same(epochs(trimming), wanted)


@pytest.mark.parametrize(
    "step",
    [
        v1.RandomResizedCrop(9),
        v1.RandomCrop(9, padding=2),
        v1.RandomApply([v1.RandomRotation(40)]),
        v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v1.GaussianBlur(3),
        v1.RandomPerspective(),
        v1.RandAugment(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_parameters_drawn_for_blank_images_apply_to_others_of_their_size(step):
    planes, rows = pixels(6, 3, 12, 14), np.arange(6)
    op, _ = table.lower_ragged(step, Image.new("RGB", (14, 12)))
    blank, at_once, later = (
        RaggedImageBatch.of_planes(each, rows, ScratchMemory())
        for each in (0 * planes, planes, planes)
    )
    op.run(at_once, rows, CounterRNG.of(1, rows))
    op.apply(later, rows, op.draw(blank, rows, CounterRNG.of(1, rows)))
    np.testing.assert_equal(later.arrays(), at_once.arrays())
    assert not np.array_equal(later.arrays(), planes)
