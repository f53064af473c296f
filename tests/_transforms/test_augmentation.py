"""Fused augmentation has torchvision's outcomes, at torchvision's frequencies."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_same
from scipy.stats import chi2_contingency, chisquare
from torch.utils.data import StackDataset
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision import MEAN, STD, cifar, pixels, recipe

from liveloader import DataLoader


def copies(transform, count, size=32):
    return cifar(transform, data=np.broadcast_to(pixels(size, size, 3), (count, size, size, 3)))


def outcome(image):
    return np.asarray(image).tobytes()


@pytest.mark.parametrize("t", [v1, v2])
def test_the_recipe_gives_each_of_its_162_outcomes_equally_often(t):
    dataset = copies(recipe(t), 16200)
    padded = v1.functional.pad(v1.functional.to_tensor(np.array(dataset.data[0])), 4)
    padded = v1.functional.normalize(padded, MEAN, STD)
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    possible = torch.stack([*crops, *(crop.flip(-1) for crop in crops)]).flatten(1)

    loader, seen = DataLoader(dataset, 128, num_workers=2), []
    for images, _ in loader:
        nearest = torch.cdist(images.flatten(1), possible).argmin(1)
        assert (images.flatten(1) - possible[nearest]).abs().max() <= 1e-6
        seen += nearest.tolist()
    assert loader.report().path == "fused"
    assert chisquare(np.bincount(seen, minlength=162)).pvalue > 1e-3
    neighbours = np.bincount(np.array(seen[1:]) % 9 * 9 + np.array(seen[:-1]) % 9)
    assert chisquare(neighbours).pvalue > 1e-3


PIPELINES = {
    **{
        mode: lambda t, mode=mode: [t.RandomCrop((5, 6), (1, 2), padding_mode=mode)]
        for mode in ("constant", "edge", "reflect", "symmetric")
    },
    "pad_if_needed": lambda t: [t.RandomCrop((8, 9), 1, True, padding_mode="reflect")],
    "uneven flips": lambda t: [t.RandomHorizontalFlip(0.2), t.RandomVerticalFlip(0.7)],
    "two crops": lambda t: [t.RandomCrop(4), t.RandomVerticalFlip(), t.RandomCrop(4, 1, fill=200)],
    "two fills": lambda t: [t.RandomCrop(5, 1, fill=9), t.RandomCrop((5, 7), (1, 0), fill=200)],
}


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize("steps", PIPELINES.values(), ids=PIPELINES)
@pytest.mark.slow
def test_frequencies_match_torchvisions(steps, t):
    dataset = copies(t.Compose([*steps(t), t.PILToTensor()]), 2500, size=5)
    loader = DataLoader(dataset, 100)
    ours = Counter(outcome(image) for images, _ in loader for image in images)
    theirs = Counter(outcome(dataset[index][0]) for index in range(len(dataset)))
    assert loader.report().path == "fused"
    assert set(ours) == set(theirs)
    assert chi2_contingency([[ours[key], theirs[key]] for key in ours]).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "collate_fn": lambda s: [s[0][0]]},
    ],
)
def test_every_epoch_is_new_and_a_seed_repeats_them(options):
    def three_epochs():
        torch.manual_seed(3)
        loader = DataLoader(cifar(recipe()), 2, **options)
        return [torch.cat([batch[0] for batch in loader]) for _ in range(3)]

    epochs = three_epochs()
    assert len({outcome(epoch) for epoch in epochs}) == 3
    assert_same(three_epochs(), epochs)


def test_a_sample_does_not_depend_on_the_batch_size_or_the_workers():
    def epoch(size, workers):
        torch.manual_seed(3)
        loader = DataLoader(cifar(recipe()), size, shuffle=True, num_workers=workers)
        return torch.cat([images for images, _ in loader])

    assert_same(epoch(3, 0), epoch(8, 2))


def test_two_views_are_augmented_independently():
    view = cifar(recipe(), count=200)
    (first, _), (second, _) = next(iter(DataLoader(StackDataset(view, view), 200)))
    assert (first == second).flatten(1).all(1).sum() < 10


def test_fuse_false_draws_as_torch_does():
    batches = []
    for loader in (
        DataLoader(cifar(recipe()), 8, shuffle=True, fuse=False),
        torch.utils.data.DataLoader(cifar(recipe()), 8, shuffle=True),
    ):
        torch.manual_seed(0)
        batches.append([list(loader), list(loader)])
    assert_same(*batches)
