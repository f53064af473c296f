"""A stock Compose inside a hand-written dataset: faster, and nobody can tell."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from deferring import deferred
from helpers import TorchLoader, assert_same, seed_all
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision import MEAN, STD, pixels, recipe

from liveloader import DataLoader
from liveloader._transforms.per_sample.tails import Tail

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
def compiled(monkeypatch, image_kernels):
    """Counts the tensors that kernels make in this process."""
    calls, make = [], Tail.__call__
    monkeypatch.setattr(Tail, "__call__", lambda *args: calls.append(1) or make(*args))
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
            assert type(self.transform) is t.Compose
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


def steps_of(t):
    modes, jitter = v1.InterpolationMode, t.ColorJitter(0.4, 0.4, 0.4, 0.1)
    return [
        *(t.RandomResizedCrop((9, 40), interpolation=m) for m in (modes.LANCZOS, modes.NEAREST)),
        *(t.RandomResizedCrop(32, (0.9, 3), ratio) for ratio in ((2, 3), (0.2, 0.3), (1, 1))),
        *(
            t.Resize(20),
            t.Resize([32, 32]),
            t.Resize(20, max_size=21),
            t.Resize((9, 50), modes.BOX),
        ),
        *(
            t.RandomCrop((32, 20)),
            t.RandomCrop(32),
            t.RandomCrop(30, 0),
            t.RandomCrop(30, (1, 2, 3, 4)),
        ),
        *(t.RandomCrop(40, pad_if_needed=True), t.RandomCrop(32, 2, fill=9), t.RandomCrop(40)),
        *(t.Pad((1, 2)), t.Pad(-2), t.Pad(2, padding_mode="reflect"), t.RandomVerticalFlip(0.3)),
        *(jitter, t.RandomApply([jitter], 0.6), t.ColorJitter(saturation=0.5), t.ColorJitter()),
        *(t.ColorJitter(hue=0.5), t.RandomGrayscale(0.5), t.RandAugment(), t.RandomRotation(30)),
    ]


@pytest.mark.parametrize("step", [*steps_of(v1), *steps_of(v2)], ids=lambda s: type(s).__name__)
def test_each_rule_draws_and_gives_what_its_step_does(step):
    def run():
        seed_all()
        for number, array in enumerate(DATA[:12]):
            image = Image.fromarray(array[number % 2 :]).convert(
                ["RGB", "RGB", "L", "P"][number % 4]
            )
            image.info["number"] = number
            try:
                result = v1.Compose([step])(image)
                yield result.mode, result.size, result.tobytes(), result.info, result is image
            except (ValueError, OSError, NotImplementedError) as error:
                yield str(error)
        yield torch.get_rng_state().tolist()

    assert deferred(lambda: list(run())) == list(run())


def test_a_compose_that_is_made_for_each_sample(compiled):
    assert_like_torch(lambda: Own(lambda image: recipe()(image)))
    assert len(compiled) > 100


def test_functional_calls_in_steps_of_ones_own(compiled):
    def steps(image):
        tensor = v1.functional.to_tensor(v1.functional.adjust_hue(image, -0.2))
        as_bytes = v1.functional.pil_to_tensor(image)
        channels_last = v1.functional.normalize(as_bytes / 3, [9], STD)
        return v1.functional.normalize(tensor, MEAN, [0.3]), as_bytes, channels_last

    assert_like_torch(lambda: Own(steps))
    assert len(compiled) > 100


def test_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_torch(lambda: Own(recipe()))
    finally:
        torch.set_default_dtype(torch.float32)


def test_objects_that_resent_being_looked_at():
    class Configured:
        __module__ = None

        def __getattr__(self, name):
            raise KeyError(name)

        def __call__(self, image):
            return image

    assert_like_torch(lambda: Own(v1.Compose([recipe(), Configured()])))
