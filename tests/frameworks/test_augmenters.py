"""The generators of Albumentations and MONAI are named when they repeat, and only then."""

import os
import warnings

import numpy as np
import pytest

from liveloader import DataLoader, TransformedDataset

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
IMAGES = list(np.zeros((4, 8, 8, 3), np.float32))


def albumentations_noise():
    import albumentations

    pipeline = albumentations.Compose([albumentations.GaussNoise(p=1)], seed=0)
    return lambda image: pipeline(image=image)["image"]


def monai_noise():
    from monai import transforms

    return transforms.Compose([transforms.RandGaussianNoise(prob=1)])


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("make", [albumentations_noise, monai_noise])
def test_a_pipeline_is_named_unless_seed_reaches_it(make, seed):
    loader = DataLoader(TransformedDataset(IMAGES, make()), 2, num_workers=1, seed=seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first, second = ([batch.tolist() for batch in loader] for _ in range(2))
    named = [each for each in caught if "dataset.transform" in str(each.message)]
    assert len(named) == (first == second) == (seed is None)
