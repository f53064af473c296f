"""What would go wrong in silence gives a warning, and ordinary use gives none."""

import contextlib
import functools
import itertools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same, seed_all
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)
from torchvision import datasets, transforms

from liveloader import DataLoader, RandomIdentitySampler, TransformedDataset


@contextlib.contextmanager
def warned():
    """Gives a list that afterwards holds our warnings, which must point at this file."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield messages
    ours = [each for each in caught if each.category is UserWarning]
    assert {each.filename for each in ours} <= {__file__}
    messages += [str(each.message) for each in ours]


def next_draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


# Positions in labels= and cameras=


class Crops(Dataset):
    def __init__(self, make, bad=()):
        self.dataset = [(f"{i}.jpg", i // 8, i % 6) for i in range(320)]
        self.make, self.bad, self.reads, self.rng = make, bad, 0, random.Random(0)

    def __len__(self):
        return 320

    def __getitem__(self, index):
        self.reads += 1
        if index in self.bad:
            raise OSError("a broken file")
        return self.make(torch.tensor([*next_draws(), self.rng.random()]), *self.dataset[index])


def with_path(image, path, person, camera):
    return image, path, person, camera


@pytest.mark.parametrize(
    "wrap",
    [
        lambda crops: crops,
        lambda crops: Subset(crops, range(319, 40, -1)),
        lambda crops: ConcatDataset([crops, crops]),
        lambda crops: TransformedDataset(crops, torch.neg),
        lambda crops: TransformedDataset(crops.dataset, joint=lambda *record: (0, *record)),
    ],
)
def test_a_position_that_means_two_things_warns_once_and_keeps_its_meaning(wrap):
    dataset = wrap(Crops(with_path))
    with warned() as messages:
        sampler = RandomIdentitySampler(dataset, 8, 4, labels=2)
        epochs = [list(kind(dataset, 8, sampler=sampler)) for kind in (DataLoader, TorchLoader)]
    (message,) = messages
    assert "labels=2 is read from the records" in message and "position 1 of the" in message
    assert all(batch[3].view(2, 4).diff().eq(0).all() for batch in itertools.chain(*epochs))


def test_the_warning_shows_both_values():
    with warned() as messages:
        RandomIdentitySampler(Crops(with_path), 8, 4, cameras=2)
    (message,) = messages
    assert message.startswith("cameras=2")
    first, second = map(int, message.split("indices ")[1].split(",")[0].split(" and "))
    assert f"have {first % 6} and {second % 6}, and the samples {first // 8} and" in message


@pytest.mark.parametrize(
    "make",
    [
        lambda image, path, person, camera: (image, person, camera, path),
        lambda image, path, person, camera: [image, torch.tensor(99 - person), f"c{camera}"],
        lambda image, path, person, camera: (image, torch.eye(40)[person]),
        lambda image, path, person, camera: {"img": image, "pid": person, "camid": camera},
        lambda image, path, person, camera: image,
    ],
)
def test_records_that_agree_with_their_samples_give_no_warning(make):
    with warned() as messages:
        RandomIdentitySampler(Crops(make), 8, 4, labels=1, cameras=2)
    assert not messages


@pytest.mark.parametrize(("bad", "count"), [(range(0, 320, 5), 1), (range(320), 0)])
def test_comparing_passes_over_bad_samples_and_draws_nothing(bad, count):
    crops, wanted = Crops(with_path, bad), next_draws()
    seed_all()
    with warned() as messages:
        RandomIdentitySampler(crops, 8, 4, labels=2)
    assert len(messages) == count and 0 < crops.reads <= 12
    assert next_draws() == wanted and crops.rng.random() == random.Random(0).random()


def test_no_sample_is_read_without_a_position_or_off_the_main_thread():
    crops = Crops(with_path)
    RandomIdentitySampler(crops, 8, 4, cameras=True)
    thread = threading.Thread(target=lambda: RandomIdentitySampler(crops, 8, 4, labels=2))
    thread.start()
    thread.join()
    assert crops.reads == 0


# Private generators

GENERATORS = {
    "python": random.Random,
    "numpy": np.random.default_rng,
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "legacy": np.random.RandomState,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
each_generator = pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
MODULE_RNG = random.Random(0)


def draw(rng):
    return torch.rand((), generator=rng).item() if type(rng) is torch.Generator else rng.random()


def reseed(rng, seed):
    """In place, so that only its state can tell."""
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = type(rng.bit_generator)(seed).state
    else:
        (rng.manual_seed if type(rng) is torch.Generator else rng.seed)(seed)


class Own(Dataset):
    def __init__(self, rng, read=lambda rng, index: draw(rng)):
        self.rng, self.read = rng, read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(self.rng, index)


class OwnStream(IterableDataset):
    def __init__(self, rng, reseeds):
        self.rng, self.reseeds, self.epoch = rng, reseeds, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        if self.reseeds:
            reseed(self.rng, self.epoch)
        return (draw(self.rng) for _ in range(4))


class SeededByEpoch(Own):
    def set_epoch(self, epoch):
        reseed(self.rng, epoch)


class Slotted:
    __slots__ = ("rng",)

    def __call__(self, value):
        return value + draw(self.rng)


def three_epochs(dataset, batch_size=2, **options):
    """Whether all were alike, and the warnings."""
    loader, epochs = DataLoader(dataset, batch_size, **{"num_workers": 1, **options}), []
    with warned() as messages:
        for epoch in range(3):
            loader.set_epoch(epoch)
            epochs.append(torch.cat(list(loader)).tolist())
    loader.close()
    return epochs[0] == epochs[1] == epochs[2], messages


@each_generator
@pytest.mark.parametrize("options", [{"num_workers": 2}, {"seed": 0, "shuffle": True}])
def test_a_generator_that_repeats_is_named_once(make, options):
    repeats, (message,) = three_epochs(Own(make(0)), **options)
    assert repeats and "generator dataset.rng gives the same numbers" in message


def holders():
    plain, step, rng = torch.zeros(8), Slotted(), np.random.default_rng(0)
    step.rng = rng

    def noisy(samples, rng):
        return default_collate(samples) + draw(rng)

    yield "dataset.dataset.datasets[1].rng", Subset(ConcatDataset([plain, Own(rng)]), range(16)), {}
    composed = TransformedDataset(plain, transforms.Compose([torch.neg, step]))
    yield "dataset.transform.transforms[1].rng", composed, {}
    yield "dataset.rng.__self__", Own(random.Random(0).random, lambda call, _: call()), {}
    yield "<global MODULE_RNG>", Own(None, lambda *_: MODULE_RNG.random()), {}
    yield "dataset.rng", OwnStream(rng, reseeds=False), {}
    yield "collate_fn.keywords['rng']", plain, {"collate_fn": functools.partial(noisy, rng=rng)}
    yield "collate_fn.<closure rng>", plain, {"collate_fn": lambda samples: noisy(samples, rng)}
    by_worker = {"worker_init_fn": lambda worker: reseed(get_worker_info().dataset.rng, worker)}
    yield "dataset.rng", Own(rng), by_worker


@pytest.mark.parametrize(("path", "dataset", "options"), list(holders()))
def test_a_generator_is_found_wherever_it_is_held(path, dataset, options):
    repeats, (message,) = three_epochs(dataset, **options)
    assert repeats and f"{path} gives" in message


def seed_from_torch(worker):
    reseed(get_worker_info().dataset.rng, get_worker_info().seed % 2**32)


def by_index(rng, index):
    reseed(rng, index)
    return draw(rng)


@pytest.mark.slow
@each_generator
def test_a_generator_that_is_seeded_anew_or_unused_gives_no_warning(make):
    assert three_epochs(Own(make(0)), worker_init_fn=seed_from_torch) == (False, [])
    assert three_epochs(SeededByEpoch(make(0)), num_workers=2) == (False, [])
    assert three_epochs(OwnStream(make(0), reseeds=True)) == (False, [])
    assert three_epochs(Own(make(0), by_index), batch_size=1) == (True, [])
    assert three_epochs(Own(make(0), lambda rng, index: index)) == (True, [])


class Replacing(Own):
    def __getitem__(self, index):
        if index == 0:
            self.rng = random.Random(self.rng.getrandbits(32) + get_worker_info().seed)
        return self.rng.random()


def test_a_generator_that_moves_on_gives_no_warning():
    assert three_epochs(Own(random.Random(0)), num_workers=0) == (False, [])
    assert three_epochs(Own(random.Random(0)), persistent_workers=True) == (False, [])
    assert three_epochs(Replacing(random.Random(0))) == (False, [])
    assert three_epochs(Own(random.SystemRandom())) == (False, [])
    assert three_epochs(Own(torch.default_generator), seed=0) == (False, [])


def test_a_peek_or_a_refresh_is_no_repeat_but_epochs_that_are_cut_short_are():
    dataset = SeededByEpoch(random.Random(0))
    loader = DataLoader(dataset, 2, num_workers=1)
    with warned() as messages:
        next(iter(loader))
        for epoch in range(2):
            dataset.set_epoch(epoch)
            for _ in loader:
                loader.refresh()
    assert not messages
    loader = DataLoader(dataset, 2, num_workers=1)
    with warned() as messages:
        assert len({next(iter(loader))[0].item() for _ in range(3)}) == 1
    assert len(messages) == 1


# Replacements that stay frozen

IMAGES = torch.arange(8 * 3 * 4 * 4.0).view(8, 3, 4, 4)
FLIP = transforms.RandomHorizontalFlip()


class Augmenting(Dataset):
    def __init__(self, step, caption=lambda: "a"):
        self.step, self.caption = step, caption

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.step(IMAGES[index]), index, self.caption()


def replace(dataset, field=0, indices=(2, 3), **options):
    loader = DataLoader(dataset, 4)
    samples = loader.fetch(indices, before_transform=bool(options.get("before_transform")))
    values = samples if field is None else [sample[field] for sample in samples]
    with warned() as messages:
        for _ in range(2):
            loader.replace(indices, values, field, **options)
            loader.refresh()
    return messages


def inner_steps():
    own = np.random.default_rng(0)
    return {
        "library": FLIP,
        "seldom": transforms.RandomHorizontalFlip(1e-9),
        "python": lambda x: x.flip(-1) if random.random() < 0.3 else x,
        "own generator": lambda x: x.flip(-1) if own.random() < 0.3 else x,
        "entropy": lambda x: x + np.random.default_rng().random(),
    }


@pytest.mark.parametrize("outer", [None, torch.neg, FLIP])
@pytest.mark.parametrize("inner", inner_steps())
def test_a_replacement_after_the_datasets_own_randomness_warns_once(inner, outer):
    dataset = TransformedDataset(Augmenting(inner_steps()[inner]), outer)
    (message,) = replace(dataset, before_transform=True)
    assert message.startswith("Augmenting.__getitem__ makes field 0 of the sample at index")
    assert "frozen" in message and "TransformedDataset" in message


def test_other_ways_to_freeze_a_replacement_warn_too(tmp_path):
    fixed = TransformedDataset(Augmenting(torch.neg), FLIP)
    both = ConcatDataset([fixed, TransformedDataset(Augmenting(FLIP))])
    assert len(replace(both, None, (0, 12), before_transform=True)) == 1
    assert len(replace(Augmenting(inner_steps()["python"]))) == 1
    (tmp_path / "cat").mkdir()
    Image.linear_gradient("L").save(tmp_path / "cat" / "0.png")
    folder = datasets.ImageFolder(
        tmp_path, loader=lambda path: Image.open(path).rotate(random.uniform(0, 90))
    )
    assert len(replace(folder, indices=[0], before_transform=True)) == 1


def test_a_replacement_that_loses_no_randomness_gives_no_warning():
    captioned = Augmenting(torch.neg, lambda: random.choice("abc"))
    for dataset in (TensorDataset(IMAGES), Augmenting(torch.neg), captioned):
        assert not replace(TransformedDataset(dataset, FLIP), before_transform=True)
    assert not replace(TransformedDataset(Augmenting(FLIP)), 1, before_transform=True)
    assert not replace(TransformedDataset(Augmenting(FLIP)), before_transform=False)
    assert not replace(Augmenting(torch.neg))


def test_looking_for_randomness_draws_nothing_and_the_edit_is_made():
    loader = DataLoader(TransformedDataset(Augmenting(FLIP), torch.neg), 4)
    wanted = next_draws()
    seed_all()
    with pytest.warns(UserWarning, match="frozen"):
        loader.replace([0], IMAGES[5:6], 0, before_transform=True)
    assert next_draws() == wanted
    assert_same(next(iter(loader))[0][0], -IMAGES[5])
