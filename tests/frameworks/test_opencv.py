"""OpenCV's readers give the same with `cache=` as without."""

import os
import random

import cv2
import numpy as np
import pytest
from array_reading import Reads, assert_cached_like_torch, write_images
from cv2 import imread
from cv2 import imread as renamed
from deferring import counts
from helpers import TorchLoader, assert_same, run_script, seed_all

from liveloader import Cache, DataLoader

pytestmark = pytest.mark.usefixtures("image_kernels")
READS = {
    "plain": lambda path: cv2.imread(str(path)),
    "imported": lambda path: imread(path, cv2.IMREAD_UNCHANGED),
    "renamed": lambda path: renamed(filename=str(path), flags=cv2.IMREAD_GRAYSCALE),
    "reduced": lambda path: cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_2),
    "unturned": lambda path: cv2.imread(str(path), 1 | cv2.IMREAD_IGNORE_ORIENTATION),
    "buffer": lambda path: cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR),
}
UNUSUAL = [
    lambda path: cv2.imread(str(path), 1.5),
    lambda path: cv2.imread(str(path), 1, flags=1),
    lambda path: cv2.imread(None),
    lambda path: cv2.imread(os.fsencode(path)),
    lambda path: cv2.imdecode(path.read_bytes(), 1),
    lambda path: cv2.imdecode(np.fromfile(path, np.uint8)),
    lambda path: cv2.imdecode(np.fromfile(path, np.uint8).repeat(2)[::2], 1),
]


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path)


@pytest.mark.parametrize("name", READS)
def test_results_and_errors_are_opencvs(paths, name, tmp_path):
    for cache in ("20MB", Cache("20MB", dir=tmp_path / "cache")):
        assert assert_cached_like_torch(Reads(paths, READS[name]), cache)["cached"] >= 30
    assert imread is renamed is cv2.imread and type(imread) is type(len)


@pytest.mark.parametrize("read", UNUSUAL)
def test_unusual_calls_are_left_to_opencv(paths, read):
    assert not assert_cached_like_torch(Reads(paths[:2], read), "20MB")["cached"]


def test_flags_have_entries_of_their_own_and_workers_share_them(paths):
    seen = assert_cached_like_torch(Reads(paths[:8], *READS.values()), "20MB", num_workers=2)
    assert (seen["files"], seen["decoded"], seen["cached"]) == (144, 48, 96)


def test_a_file_rewritten_with_the_same_size_and_time_is_decoded_again(tmp_path):
    path = tmp_path / "image.bmp"
    loader = DataLoader(Reads([path], READS["plain"]), None, cache="20MB")
    for value in (3, 4, 4):
        cv2.imwrite(str(path), np.full((9, 9, 3), value, np.uint8))
        os.utime(path, (0, 0))
        assert_same(list(loader), list(TorchLoader(loader.dataset, None)))
    assert (counts(loader)["decoded"], counts(loader)["cached"]) == (2, 1)


def test_it_needs_no_pillow(paths, tmp_path):
    script = f"""
import sys
sys.modules["PIL"] = None
from cv2 import imread
from liveloader import DataLoader

class Files:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return imread({str(paths[0])!r})

loader = DataLoader(Files(), 3, cache="20MB")
assert (next(iter(loader)).numpy() == Files()[0]).all()
print(loader._session.stats.image_counts["cached"])
"""
    assert run_script(tmp_path, script) == "2\n"


class Crops(Reads):
    def __getitem__(self, index):
        image, top = imread(str(self.paths[index])), random.randrange(20)
        image = cv2.imdecode(cv2.imencode(".jpg", image)[1], cv2.IMREAD_COLOR)
        return image[top : top + 8, :8], index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replacement_stands_in_for_what_imread_gives(paths, tmp_path, workers):
    loader = DataLoader(Crops(paths[:4]), 2, cache="20MB", num_workers=workers)
    (image,) = loader.fetch([1], before_transform=True)
    assert_same(image, imread(str(paths[1])))
    loader.replace([1], [255 - image[2:]], before_transform=True)
    cv2.imwrite(str(other := tmp_path / "other.png"), 255 - image[2:])
    found = []
    for each in (
        loader,
        TorchLoader(Crops([paths[0], other, *paths[2:4]]), 2, num_workers=workers),
    ):
        seed_all()
        found.append([list(each), list(each)])
    assert_same(*found)
    with pytest.raises(OSError, match=r"cv2\.imread cannot read"):
        DataLoader(Crops(paths[-2:])).fetch([0], before_transform=True)
