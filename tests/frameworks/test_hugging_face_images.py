"""A replacement before the transform stands in for the image that `with_transform` decodes."""

import time

import datasets
import pytest
from deferring import encoded
from helpers import assert_same
from PIL import Image
from torchvision import transforms
from vision import scene

from liveloader import DataLoader

AUGMENT = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


def table(numbers, *columns):
    files = [{"bytes": encoded(Image.fromarray(scene(20, 30, n)), "PNG")} for n in numbers]
    features = datasets.Features(dict.fromkeys(columns, datasets.Image()))
    dataset = datasets.Dataset.from_dict(dict.fromkeys(columns, files), features)
    return dataset.with_transform(lambda rows: {"pixels": list(map(AUGMENT, rows["image"]))})


@pytest.mark.parametrize("workers", [0, 2])
def test_the_replacement_is_augmented(workers):
    options = {"batch_size": 2, "seed": 0, "num_workers": workers, "cache": "20MB"}
    loader = DataLoader(table(range(4), "image"), **options)
    other = DataLoader(table([0, 9, 2, 3], "image"), **options)
    (image,) = other.fetch([1], before_transform=True)
    assert image == Image.fromarray(scene(20, 30, 9))
    loader.replace([1], [image], field="pixels", before_transform=True)
    assert_same([list(loader), list(loader)], [list(other), list(other)])


def test_two_columns_of_images_are_refused():
    with pytest.raises(TypeError, match=r"opens 2 images.*TransformedDataset"):
        DataLoader(table(range(4), "image", "mask")).fetch([0], before_transform=True)


def test_the_report_names_the_function_given_to_with_transform():
    def prepare(rows):
        time.sleep(0.02)
        return {"width": [image.width for image in rows["image"]]}

    loader = DataLoader(table(range(4), "image").with_transform(prepare), 2)
    list(loader)
    place = f"{__file__}:{prepare.__code__.co_firstlineno}"
    assert f"costliest step: Dataset.__getitem__ with prepare ({place})" in loader.report()
