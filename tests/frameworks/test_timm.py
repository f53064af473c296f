"""timm's `create_transform` on the fused path."""

import pytest
from helpers import TorchLoader, assert_same
from timm.data import create_transform
from torchvision.datasets import ImageFolder
from vision import assert_same_distribution, fused, photo_folder


@pytest.mark.parametrize("options", [{}, {"interpolation": "bicubic", "crop_mode": "squash"}])
def test_evaluation(tmp_path, options):
    dataset = ImageFolder(
        photo_folder(tmp_path, [(70, 90), (33, 20)]), create_transform(32, **options)
    )
    assert_same(fused(dataset), next(iter(TorchLoader(dataset, 2)))[0], atol=1e-6)


STILL = {"scale": (1, 1), "ratio": (1, 1), "hflip": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "random", "grayscale_prob": 0.2, "gaussian_blur_prob": 0.3},
        {"use_prefetcher": True},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"},
        {**STILL, "auto_augment": "rand-m7-n1-p1.0-mstd2"},
        {**STILL, "auto_augment": "rand-m15-mmax20-n1-p1.0-inc1-mstd101"},
        {**STILL, "auto_augment": "rand-m9-n3-tweights"},
        {**STILL, "auto_augment": "original"},
        {**STILL, "auto_augment": "v0r-mstd0.5"},
        {**STILL, "color_jitter": None, "re_prob": 0.8, "re_mode": "rand", "re_count": 3},
    ],
    ids=str,
)
def test_training(tmp_path, options):
    dataset = ImageFolder(photo_folder(tmp_path, [(30, 30)]), create_transform(24, True, **options))
    dataset.samples *= 2500
    assert_same_distribution(dataset)
