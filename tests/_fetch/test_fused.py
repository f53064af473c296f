"""The fused tier gives what torchvision gives."""

import functools
import itertools
import os
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same, printed, realdata
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, random_split
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision import MEAN, STD, cifar, mnist, pixels, qmnist, recipe, stl10, svhn

from liveloader import DataLoader, TransformedDataset
from liveloader._fetch.fused import FusedFetcher
from liveloader._transforms.dense import stored
from liveloader._workers import threads


def assert_like_torch(dataset, path="fused", **options):
    loader = DataLoader(dataset, 7, **options)
    assert loader.report().path == path, loader.report()
    batches = []
    for each in (loader, TorchLoader(dataset, 7, **options)):
        torch.manual_seed(1)
        batches.append(list(each))
    assert_same(*batches, atol=1e-6)


def plain():
    steps = [v1.Pad(3, fill=9), v1.CenterCrop((30, 21)), v1.RandomHorizontalFlip(1), v1.ToTensor()]
    return v1.Compose([*steps, v1.Normalize([0.4], [0.3])])


def table(count=20):
    return TensorDataset(torch.rand(count, 5), torch.arange(count))


def with_attribute(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


def read_only(array):
    array.flags.writeable = False
    return array


def split_halves():
    train, test = random_split(cifar(), [12, 8])
    flipped = v1.Compose([v1.RandomVerticalFlip(1), v1.ToTensor()])
    return ConcatDataset(
        [TransformedDataset(train, flipped), TransformedDataset(test, v1.ToTensor())]
    )


def images(*shape, dtype=torch.uint8):
    return TensorDataset(torch.from_numpy(pixels(9, *shape)).to(dtype), torch.arange(9))


SOURCES = {
    "CIFAR10": lambda: cifar(plain()),
    "CIFAR100": lambda: cifar(plain(), kind=datasets.CIFAR100),
    "interleaved": lambda: cifar(plain(), data=read_only(pixels(20, 32, 32, 3))),
    "reversed": lambda: cifar(plain(), data=pixels(40, 32, 32, 3)[::-2, :, ::-1, ::-1]),
    "MNIST": lambda: mnist(plain()),
    "FashionMNIST": lambda: mnist(plain(), kind=datasets.FashionMNIST),
    "KMNIST": lambda: mnist(plain(), kind=datasets.KMNIST),
    "EMNIST": lambda: mnist(plain(), kind=datasets.EMNIST),
    "QMNIST": lambda: qmnist(plain()),
    "QMNIST in full": lambda: qmnist(plain(), compat=False),
    "SVHN": lambda: svhn(plain()),
    "STL10": lambda: stl10(plain()),
    "array targets": lambda: with_attribute(cifar(plain()), targets=np.arange(20, dtype=np.int32)),
    "NumPy scalar targets": lambda: with_attribute(cifar(plain()), targets=list(np.ones(20, "f4"))),
    "soft targets": lambda: with_attribute(cifar(plain()), targets=torch.rand(20, 10)),
    "float targets": lambda: with_attribute(cifar(plain()), targets=[0.1] * 20),
    "MNIST list targets": lambda: with_attribute(mnist(plain()), targets=[3] * 20),
    "table": table,
    "strided table": lambda: TensorDataset(torch.rand(6, 40).T[::2], torch.ones(1).expand(20)),
    "types": lambda: TensorDataset(
        *(torch.rand(9, 2).to(t) for t in (torch.bfloat16, torch.bool, torch.cdouble, torch.uint16))
    ),
    "subsets": lambda: Subset(Subset(table(), torch.arange(19, 2, -1)), [0, -1, 5, 5]),
    "subset by array": lambda: Subset(table(), np.array([3, 1, -2], np.int8)),
    "concat": lambda: ConcatDataset([table(3), table(0), Subset(table(), range(9)), table(5)]),
    "stack": lambda: StackDataset(cifar(plain()), StackDataset(a=table(), b=mnist(plain()))),
    "a tensor": lambda: torch.rand(20, 3),
    "an array": lambda: np.arange(40, dtype=np.float32).reshape(20, 2),
    "a transformed tensor": lambda: TransformedDataset(torch.rand(9, 3, 8, 8), v1.Pad(1)),
    "stacked columns": lambda: StackDataset(a=torch.rand(9, 2), b=np.arange(9), c=table(9)),
    "split halves": split_halves,
    "transform on transform": lambda: TransformedDataset(
        cifar(v1.ToTensor()) + cifar(v1.ToTensor()), v1.Normalize(MEAN, STD)
    ),
    "through PIL": lambda: TransformedDataset(
        images(3, 20, 20), v1.Compose([v1.ToPILImage(), plain()])
    ),
    "grey through PIL": lambda: TransformedDataset(
        images(20, 20), v1.Compose([v1.ToPILImage(), plain()])
    ),
    "floats through PIL": lambda: TransformedDataset(
        TensorDataset(torch.rand(9, 3, 20, 20)), v1.Compose([v1.ToPILImage(), plain()])
    ),
    "floats": lambda: TransformedDataset(
        images(3, 20, 20, dtype=torch.float32),
        torch.nn.Sequential(
            v1.Normalize(MEAN, STD, inplace=False), v1.Pad(2, 0.5), v1.CenterCrop(22)
        ),
    ),
    "masks": lambda: TransformedDataset(
        TensorDataset(torch.rand(9, 2), torch.arange(144).view(9, 1, 4, 4)), None, v1.Pad(1, -1)
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_sources(make, workers):
    assert_like_torch(make(), shuffle=True, num_workers=workers)


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_collate_fn_gets_the_samples_that_torch_would_give_it(make):
    dataset = make()
    loader = DataLoader(dataset, 7, collate_fn=list)
    assert_same(list(loader), list(TorchLoader(dataset, 7, collate_fn=list)), 1e-6, strides=False)
    assert loader.report().path == "partly fused"


@pytest.mark.parametrize("fuse_steps", [[], [v1.Pad(2)], [v1.ToTensor(), v1.ToPILImage()]])
@pytest.mark.parametrize("make", [cifar, mnist])
def test_a_collate_fn_gets_pil_images(make, fuse_steps):
    def describe(samples):
        return [(image.mode, image.size, image.tobytes(), label) for image, label in samples]

    assert_like_torch(make(v1.Compose(fuse_steps)), "partly fused", collate_fn=describe)


def test_scaled_bytes_are_exact_so_that_they_can_be_multiplied_back():
    for steps in (v1.ToTensor(), v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)])):
        assert_same(list(DataLoader(cifar(steps), 8)), list(TorchLoader(cifar(steps), 8)))
    centred = cifar(v1.Compose([v1.ToTensor(), v1.Normalize(0.5, 0.5)]))
    batch, _ = next(iter(DataLoader(centred, 20)))
    assert (batch.min().item(), batch.max().item()) == (-1, 1)


def test_a_large_batch_of_odd_size():
    dataset = cifar(plain(), count=300)
    assert_same(list(DataLoader(dataset, 201)), list(TorchLoader(dataset, 201)), atol=1e-6)


def test_edits_to_the_dataset_show_in_the_next_epoch():
    dataset = cifar(v1.ToTensor())
    loader = DataLoader(dataset, 20, num_workers=2, persistent_workers=True)
    list(loader)
    dataset.targets[3] = 77
    dataset.data[4] = 0
    dataset.transform = plain()
    assert_same(list(loader), list(TorchLoader(dataset, 20)), atol=1e-6)
    dataset.targets[:] = map(float, dataset.targets)
    assert_same(list(loader), list(TorchLoader(dataset, 20)), atol=1e-6)


def test_a_tensor_that_moves_to_shared_memory_is_followed():
    values = torch.rand(4000, 100)
    iterator = iter(DataLoader(TensorDataset(values), 2000))
    next(iterator)
    values.share_memory_().fill_(7)
    assert (next(iterator)[0] == 7).all()


@pytest.mark.parametrize("targets", [["cat"] * 20, [1, 2.5] * 10, [[1, 2]] * 20, [True] * 20])
def test_targets_of_any_kind(targets):
    assert_like_torch(with_attribute(cifar(plain()), targets=targets), "partly fused")


@pytest.mark.parametrize("workers", [0, 2])
def test_user_steps_run_in_torchs_order_and_in_torchs_place(workers):
    drawn = []

    def noise(image):
        drawn.append(torch.rand(()))
        return image + drawn[-1]

    steps = [v1.CenterCrop(20), v1.ToTensor(), noise, v1.RandomCrop(9), v1.Normalize(MEAN, STD)]
    here = os.getpid()
    dataset = cifar(v1.Compose(steps), lambda label: (label, drawn[-1], os.getpid() == here))
    dataset = TransformedDataset(dataset, noise, joint=lambda image, label: (-image, label))
    assert_like_torch(dataset, "partly fused", num_workers=workers)


def test_a_worker_init_fn_is_run_and_heeded():
    def swap(worker):
        torch.utils.data.get_worker_info().dataset.transform = plain()

    assert_like_torch(cifar(v1.ToTensor()), num_workers=2, worker_init_fn=swap)


class Inverted(datasets.CIFAR10):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return -image, label


class Batched(datasets.CIFAR10):
    def __getitems__(self, indices):
        return [self[0] for _ in indices]


class Relabelled(datasets.CIFAR10):
    targets = property(lambda self: [5] * 20)


class Renamed(datasets.CIFAR10):
    pass


class AlwaysFlip(v1.RandomHorizontalFlip):
    def forward(self, image):
        return v1.functional.hflip(image)


@pytest.mark.parametrize("kind", [Inverted, Batched, Relabelled])
def test_a_dataset_subclass_runs_as_written(kind):
    assert_like_torch(cifar(v1.ToTensor(), kind=kind), "as written")


def test_a_subclass_that_overrides_nothing_is_fused():
    assert_like_torch(cifar(v1.ToTensor(), kind=Renamed))


def test_a_transform_subclass_runs_as_written():
    dataset = cifar(v1.Compose([AlwaysFlip(0), v1.ToTensor()]))
    assert_like_torch(dataset, "compiled per sample")
    assert "as written: a subclass of RandomHorizontalFlip" in DataLoader(dataset).report()


def test_hooks_and_patches_are_heeded(monkeypatch):
    normalize = v1.Normalize(MEAN, STD)
    dataset = cifar(torch.nn.Sequential(v2.ToTensor(), normalize))
    with normalize.register_forward_hook(lambda module, given, result: -result):
        assert_like_torch(dataset, "partly fused")
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, given, result: -result
    ):
        assert_like_torch(dataset, "as written")
    for patched in (normalize, v1.Normalize):
        with monkeypatch.context() as patch:
            patch.setattr(patched, "forward", lambda *args: -args[-1])
            assert_like_torch(dataset, "partly fused")
    stock = datasets.CIFAR10.__getitem__
    first = functools.wraps(stock)(lambda self, index: stock(self, 0))
    monkeypatch.setattr(datasets.CIFAR10, "__getitem__", first)
    assert_like_torch(dataset, "as written")


def test_a_changed_default_collation_is_heeded(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert_like_torch(cifar(plain()), "partly fused")


def test_torchvisions_settings_are_heeded():
    with tv_tensors.set_return_type("TVTensor"):
        assert_like_torch(cifar(v2.ToImage()), "partly fused")
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_torch(cifar(plain()))
    finally:
        torch.set_default_dtype(torch.float32)


def test_tensors_that_need_gradients_are_left_to_torch():
    dataset = TensorDataset(torch.rand(8, 2, requires_grad=True))
    assert next(iter(DataLoader(dataset, 4)))[0].grad_fn is not None


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda t: [t.RandomCrop(33), t.ToTensor()],
        lambda t: [t.RandomCrop(41, padding=4), t.ToTensor()],
        lambda t: [t.ToTensor(), t.Normalize([0.5, 0.5], [1, 1])],
        lambda t: [t.ToTensor(), t.Normalize([0.5], [0.0])],
        lambda t: [t.Normalize(MEAN, STD), t.ToTensor()],
        lambda t: [t.PILToTensor(), t.Normalize(MEAN, STD)],
        lambda t: [t.Pad(1, fill=(1, 2)), t.ToTensor()],
        lambda t: [t.ToTensor(), t.Pad(40, padding_mode="reflect")],
        lambda t: [t.RandomHorizontalFlip()],
    ],
)
def test_what_torchvision_rejects_is_rejected(mistake, t):
    dataset = cifar(t.Compose(mistake(t)))
    with pytest.raises((ValueError, TypeError, RuntimeError)) as theirs:
        list(TorchLoader(dataset, 4))
    with pytest.raises(theirs.type) as ours:
        list(DataLoader(dataset, 4))
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("index", [20, -21, 2**40, 2**70])
def test_an_index_out_of_range_is_named(index, workers):
    for dataset in (cifar(recipe()), Subset(cifar(recipe()), range(20)), table(10) + table(10)):
        iterator = iter(DataLoader(dataset, 2, sampler=[0, index, 1], num_workers=workers))
        with pytest.raises((IndexError, ValueError, OverflowError)) as caught:
            next(iterator)
        assert f"index {index}" in printed(caught.value)
        assert len(next(iterator)[0]) == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_the_callers(workers):
    dataset = cifar(plain(), count=640)
    before, wanted = dataset.data.copy(), list(TorchLoader(dataset, 16))
    loader = DataLoader(dataset, 16, num_workers=workers)
    kept = list(loader)
    views = [images[3, 1] for images, _ in loader]
    arrays = [images.numpy()[2] for images, _ in loader]
    for batch in loader:
        batch[0].zero_(), batch[1].zero_()
    assert_same(kept, wanted, atol=1e-6)
    assert_same(views, [images[3, 1] for images, _ in wanted], atol=1e-6)
    np.testing.assert_allclose(arrays, [images[2].numpy() for images, _ in wanted], atol=1e-6)
    assert np.array_equal(dataset.data, before)
    assert dataset.targets == [index % 10 for index in range(640)]


def test_writing_into_a_batch_leaves_a_table_alone():
    dataset = table()
    before = [tensor.clone() for tensor in dataset.tensors]
    for rows, labels in DataLoader(dataset, 20):
        rows.zero_(), labels.zero_()
    assert_same(list(dataset.tensors), before)


def test_memory_is_reused():
    addresses = Counter(
        images.data_ptr() for images, _ in DataLoader(cifar(plain(), count=640), 16)
    )
    assert len(addresses) <= 3


def test_real_cifar10():
    steps = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    dataset = Subset(realdata().cifar10(train=False, transform=steps), range(0, 10000, 10))
    assert_like_torch(dataset, shuffle=True, num_workers=2)


@pytest.mark.parametrize("options", [{}, {"distributed": (1, 3)}, {"pad_last": True}])
def test_bundled_batches_equal_single_ones_and_follow_changes(monkeypatch, options):
    bundles, together = [], FusedFetcher.together
    monkeypatch.setattr(threads, "_BUNDLE_SECONDS", 1e3)
    monkeypatch.setattr(
        FusedFetcher, "together", lambda *given: bundles.append(len(given[1])) or together(*given)
    )
    images = torch.randint(256, (2999, 1, 6, 6), dtype=torch.uint8)
    crop = v1.RandomCrop(4)
    dataset = TransformedDataset(TensorDataset(images, torch.arange(2999)), crop)

    def run(workers):
        loader, batches = DataLoader(dataset, 3, True, num_workers=workers, seed=0, **options), []
        loader.exclude([5, 6])
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step == 50:
                loader.relabel(range(0, 2999, 97), -1)
            if step == 120:
                loader.batch_size = 4
            if step == 190:
                loader.revert([5, 6])
        return batches

    assert_same(run(2), run(0))
    assert max(bundles) == 16


def test_a_kept_batch_holds_at_most_8_mib_of_its_neighbours(monkeypatch):
    monkeypatch.setattr(threads, "_BUNDLE_SECONDS", 1e3)
    rows = torch.zeros(1, 1 << 18).expand(400, -1)
    places = [x.data_ptr() for (x,) in DataLoader(TensorDataset(rows), 2, num_workers=2)]
    runs = [0]
    for before, place in itertools.pairwise(places):
        runs.append(runs[-1] + 1 if place - before == 2 << 20 else 0)
    assert max(runs) + 1 == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_the_kernel_for_large_tables_gathers_as_torch_does(monkeypatch, workers):
    monkeypatch.setattr(stored, "_BEYOND_THE_CACHE", 1)
    stored.load_taking_kernel()
    taken, take = [], stored._take
    monkeypatch.setattr(stored, "_take", lambda *given: taken.append(take(*given)) or taken[-1])
    columns = torch.rand(50, 3, 5), torch.arange(50), torch.rand(50, 7).bfloat16()
    dataset = TensorDataset(*columns, torch.rand(50) > 0.5, torch.rand(3, 50).T)
    assert_like_torch(dataset, shuffle=True, num_workers=workers)
    assert set(taken) == {True}
    assert_like_torch(dataset, sampler=[3, -1, -50], num_workers=workers)
    with pytest.raises(IndexError):
        list(DataLoader(dataset, 2, sampler=[3, 50], num_workers=workers))
