"""A stock Compose inside a hand-written dataset: faster, and nobody can tell."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same, run_script, seed_all
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision import MEAN, STD, pixels, recipe

from liveloader import DataLoader
from liveloader._transforms.dense.fused_pass import FusedPass, load_kernels

DATA = pixels(40, 32, 32, 3)


class Own(Dataset):
    def __init__(self, transform, wrap=Image.fromarray):
        self.transform, self.wrap, self.reads = transform, wrap, 0

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        self.reads += 1
        return self.apply(self.wrap(DATA[index]), index), torch.rand(()), self.reads

    def apply(self, image, index):
        return self.transform(image)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Counts the images that kernels make in this process."""
    load_kernels()
    calls, apply = [], FusedPass.apply

    def counted(sweep, pixels, *args):
        calls.extend([1] * (len(pixels) != 256))  # not the probe of a formula
        return apply(sweep, pixels, *args)

    monkeypatch.setattr(FusedPass, "apply", counted)
    return calls


def assert_like_torch(make, **options):
    epochs = []
    for kind in (DataLoader, TorchLoader):
        seed_all()
        loader = kind(make(), 8, **options)
        epochs.append([list(loader) for _ in range(3)])
    assert_same(*epochs)


def noise(image):
    return image + torch.randn_like(image)


def tensor(array):
    return torch.from_numpy(array).permute(2, 0, 1)


PIPELINES = {
    "v1": lambda: Own(recipe(v1)),
    "v2": lambda: Own(recipe(v2)),
    "then noise": lambda: Own(v2.Compose([recipe(v2), noise])),
    "unknown between": lambda: Own(
        v1.Compose([*recipe().transforms[:2], v1.ColorJitter(0.4), *recipe().transforms[2:]])
    ),
    "array": lambda: Own(v1.Compose([v1.ToPILImage(), recipe()]), np.asarray),
    "array to tensor": lambda: Own(
        v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]), np.asarray
    ),
    "tensor": lambda: Own(recipe(v2), tensor),
    "grey": lambda: Own(
        v1.Compose([v1.RandomCrop(28), v1.ToTensor()]), lambda a: Image.fromarray(a[..., 0])
    ),
    "pad last": lambda: Own(v1.Compose([recipe(), v1.RandomCrop(32, 4)])),
    "in a subset": lambda: Subset(Own(recipe()), range(30)),
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_bit_for_bit(make, compiled):
    assert DataLoader(make()).report().path == "compiled per sample"
    assert_like_torch(make, shuffle=True)
    assert len(compiled) > 70
    assert_like_torch(make, shuffle=True, num_workers=2)


@pytest.mark.parametrize("mode", ["RGBA", "P", "F", "1"])
def test_images_that_no_kernel_takes_run_as_written(mode, compiled):
    steps = v1.Compose([v1.RandomCrop(32, 4), v1.ToTensor()])
    assert_like_torch(lambda: Own(steps, lambda array: Image.fromarray(array).convert(mode)))
    assert not compiled


def test_images_of_many_sizes():
    class Sized(Own):
        def apply(self, image, index):
            return self.transform(image.resize((24 + index % 3 * 100, 30 + index)))

    assert_like_torch(lambda: Sized(recipe()))


GLOBAL = recipe()


class UsesGlobal(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return GLOBAL(Image.fromarray(DATA[index]))


class Streams(IterableDataset):
    def __init__(self):
        self.parts = {"train": [recipe()]}

    def __iter__(self):
        return (self.parts["train"][0](Image.fromarray(array)) for array in DATA)


@pytest.mark.parametrize("make", [UsesGlobal, Streams])
def test_where_a_compose_is_found(make, compiled):
    assert_like_torch(make)
    assert compiled


@pytest.mark.parametrize("every", [1, 17])
def test_steps_that_the_dataset_changes_as_it_goes(every):
    class Changes(Own):
        def apply(self, image, index):
            if index % every == 0:
                self.transform.transforms[1].p = index % 2
                self.transform.transforms[-1].mean[0] = index / 40
            if index == 30:
                self.transform.transforms.insert(2, v2.RandomVerticalFlip())
                self.transform.transforms[1], self.transform.transforms[2] = (
                    v2.RandomHorizontalFlip(),
                    v2.RandomVerticalFlip(),
                )
            return self.transform(image)

    assert_like_torch(lambda: Changes(recipe(v2)))


def test_an_image_and_its_mask_stay_aligned(compiled):
    class Pairs(Own):
        def apply(self, image, index):
            state = torch.get_rng_state()
            first = self.transform(image)
            torch.set_rng_state(state)
            return first, self.transform(image), self.transform(image, image)

    assert_like_torch(lambda: Pairs(recipe(v2)))
    assert compiled


@pytest.mark.parametrize("t", [v1, v2])
def test_the_users_objects_are_left_as_they_were(t):
    class Copies(Own):
        def apply(self, image, index):
            assert isinstance(self.transform, t.Compose)
            assert type(copy.deepcopy(self.transform)) is t.Compose
            assert type(pickle.loads(pickle.dumps(self.transform))) is t.Compose
            return self.transform(image) if index < 30 else 1 / 0

    dataset = Copies(recipe(t))
    compose, before = dataset.transform, pickle.dumps(dataset.transform)
    with pytest.raises(ZeroDivisionError):
        for _ in DataLoader(dataset, 8):
            assert type(compose) is t.Compose
    assert dataset.transform is compose
    assert pickle.dumps(compose) == before


def test_fuse_false_compiles_nothing(compiled):
    list(DataLoader(Own(recipe()), 8, fuse=False))
    assert not compiled


def test_numba_is_loaded_only_once_it_pays(tmp_path):
    script = """
        import sys
        from PIL import Image
        from liveloader import DataLoader, TransformedDataset
        from vision import pixels, recipe

        images = [Image.fromarray(pixels(32, 32, 3))]
        for count in (100, 2000):
            list(DataLoader(TransformedDataset(images * count, recipe()), 50))
            print("numba" in sys.modules)
    """
    assert run_script(tmp_path, script) == "False\nTrue\n"


@pytest.mark.parametrize(
    "steps",
    [
        [v1.CenterCrop(20), v1.RandomHorizontalFlip(), lambda image: str(image.info)],
        [v1.RandomCrop(20, 2), v1.RandomHorizontalFlip(), lambda image: str(image.info)],
        [v2.Pad(1, {Image.Image: 99, "others": 0}), v2.PILToTensor()],
    ],
)
def test_what_an_opened_file_carries(steps):
    def opened(array):
        file = io.BytesIO()
        Image.fromarray(array).save(file, "PNG", dpi=(7, 7))
        return Image.open(file)

    assert_like_torch(lambda: Own(v1.Compose(steps), opened))


def test_objects_that_resent_being_looked_at():
    class Configured:
        __module__ = None

        def __getattr__(self, name):
            raise KeyError(name)

        def __call__(self, image):
            return image

    assert_like_torch(lambda: Own(v1.Compose([recipe(), Configured()])))
