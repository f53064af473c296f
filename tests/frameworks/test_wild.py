"""The pipelines of the `wild` benchmark give torch's batches, bit for bit.

None is exempt: where one has an `ImageFolder`, its transform begins with code of its own, so no
random step is fused and draws from another stream.
"""

import dataclasses
import functools
import io

import pytest
import torch
from helpers import TorchLoader, assert_same, seed_all
from PIL import ExifTags, Image, JpegImagePlugin

from benchmarks.wild import PIPELINES
from benchmarks.wild.corpus import write_corpus
from liveloader import DataLoader

COUNT = 12


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wild")
    write_corpus(folder, photos=COUNT, people=COUNT, tiny=COUNT, scenes=1)
    return folder


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, torch's threads wait for each other for longer than they work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def opened(batch):
    """`assert_same` does not look inside a dataclass."""
    if isinstance(batch, tuple):
        return tuple((type(x), vars(x)) if dataclasses.is_dataclass(x) else x for x in batch)
    return batch


def two_epochs(kind, name, root, workers, **options):
    seed_all()
    dataset, arguments = PIPELINES[name].build(root, COUNT)
    if "batch_size" in arguments:
        arguments["batch_size"] = 4
    loader = kind(dataset, num_workers=workers, **arguments, **options)
    return [[opened(batch) for batch in loader] for _ in range(2)]


@functools.lru_cache(maxsize=1)
def from_torch(name, root, workers):
    return two_epochs(TorchLoader, name, root, workers)


@pytest.mark.filterwarnings("ignore:The random generators")  # Albumentations', under torch as well
@pytest.mark.parametrize("cache", [None, "200MB"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_batches_are_torchs(root, name, workers, cache):
    if missing := PIPELINES[name].missing():
        pytest.skip(f"needs {' and '.join(missing)}")
    wanted = from_torch(name, root, workers)
    assert min(map(len, wanted)) >= 3
    assert_same(two_epochs(DataLoader, name, root, workers, cache=cache), wanted)


def test_even_a_few_photos_are_of_every_kind(root):
    photos = [Image.open(io.BytesIO(path.read_bytes())) for path in root.glob("train/*/*.jpg")]
    assert {photo.mode for photo in photos} == {"L", "RGB"}
    assert {JpegImagePlugin.get_sampling(photo) for photo in photos} >= {0, 1, 2}
    assert {"progressive" in photo.info for photo in photos} == {False, True}
    assert {photo.getexif().get(ExifTags.Base.Orientation) for photo in photos} == {None, 1, 6}
    assert min(min(photo.size) for photo in photos) < 224
    assert max(min(photo.size) for photo in photos) > 1024
