"""With `device=`, images travel as bytes, and become exactly the batches of the CPU path."""

import numpy as np
import pytest
import torch
from devices import on_cpu, send_bytes_to_the_cpu
from helpers import TorchLoader, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from vision import MEAN, STD, cifar, mnist, photo_folder, pixels, recipe

from liveloader import DataLoader, FileDataset, Negatives, TransformedDataset
from liveloader._fetch.in_bytes import SENT_AS_BYTES
from liveloader._transforms.dense import byte_images, device_steps
from liveloader._workers.devices import takes_bytes

NORMALISE = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])


def after(*steps):
    return v1.Compose([recipe(), *steps])


def erasing():
    return after(v1.RandomErasing(0.7, value="random"))


def converting(dtype, *steps):
    return v2.Compose([v2.ToImage(), v2.ToDtype(dtype, scale=True), *steps])


def no_init(worker):
    """Having a `worker_init_fn` puts a fused pipeline into processes."""


WORKERS = {
    "inline": {},
    "threads": {"num_workers": 2},
    "processes": {"num_workers": 2, "worker_init_fn": no_init},
}


@pytest.fixture
def finished(monkeypatch):
    """The number of images in each batch that a device has been given as bytes."""
    counts, finish = [], byte_images.ImageFinisher.__call__

    def counting(self, images, copy):
        assert images.pixels.dtype == torch.uint8
        counts.append(len(images.pixels))
        return finish(self, images, copy)

    monkeypatch.setattr(byte_images.ImageFinisher, "__call__", counting)
    return counts


def compare(dataset, device, size=8, edit=lambda loader: None, **options):
    """Check an epoch on the device against one on the CPU. Return whether the report has bytes."""
    options = {"shuffle": True, "seed": 3, **options}
    loaders = [DataLoader(dataset, size, device=each, **options) for each in (device, None)]
    for loader in loaders:
        edit(loader)
    got, wanted = map(list, loaders)
    assert_same(on_cpu(got, device), wanted)
    assert SENT_AS_BYTES not in loaders[1].report()
    return SENT_AS_BYTES in loaders[0].report()


AS_BYTES = {
    "the CIFAR recipe": recipe(),
    "the same in v2": recipe(v2),
    "conversion alone": v1.ToTensor(),
    "half": converting(torch.float16, v2.Normalize(MEAN, STD)),
    "bfloat16": converting(torch.bfloat16, v2.RandomErasing(1, value=0.3)),
    "half after Normalize": after(v2.ToDtype(torch.float16), v2.RandomErasing(value="random")),
    "a flip after Normalize": after(v1.RandomVerticalFlip(), v1.RandomCrop((20, 27))),
    "a fill that the table has": v1.Compose([v1.ToTensor(), v1.Pad(3, fill=1)]),
    "two fills": v1.Compose([v1.Pad(1, fill=9), v1.Pad(2, fill=200), NORMALISE]),
    "erasing with noise": erasing(),
    "erasing twice": after(v1.RandomErasing(1, value=(1, 2, 3)), v1.RandomErasing(value="random")),
    "erasing that never happens": after(v1.RandomErasing(0)),
    "erasing of bytes": v2.Compose([v2.ToImage(), v2.RandomErasing(1), converting(torch.float32)]),
    "ragged steps": v1.Compose([v1.RandomResizedCrop(40), v1.ColorJitter(0.4), erasing()]),
}
AS_THEY_ARE = {
    "no conversion": v1.PILToTensor(),
    "a fill that the table lacks": after(v1.Pad(2, fill=0.123)),
    "a flip after erasing": v1.Compose([erasing(), v1.RandomHorizontalFlip()]),
    "Normalize after erasing": v1.Compose([erasing(), v1.Normalize(0.1, 2)]),
    "the user's step": after(v1.Lambda(lambda image: image + 1)),
}


@pytest.mark.parametrize("name", [*AS_BYTES, *AS_THEY_ARE])
def test_a_pipeline_gives_what_it_gives_on_the_cpu(gpu, finished, name):
    assert compare(cifar({**AS_BYTES, **AS_THEY_ARE}[name]), gpu) == (name in AS_BYTES)
    assert finished == [8, 8, 4] * (name in AS_BYTES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_byte_becomes_what_torchs_loader_gives(gpu, finished, dtype):
    every_byte = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 16, 16, 3).repeat(4, 0)
    for steps, atol in ([], 0), ([v2.Normalize(MEAN, STD)], 1e-6):
        dataset = cifar(converting(dtype, *steps), data=every_byte)
        got = on_cpu(list(DataLoader(dataset, 4, device=gpu)), gpu)
        assert_same(got, list(TorchLoader(dataset, 4)), atol)
        assert_same(got, list(DataLoader(dataset, 4)))
    assert finished == [4, 4]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("pad_last", [False, True])
def test_all_kinds_of_workers_send_bytes(gpu, finished, workers, pad_last):
    dataset = cifar(after(v1.RandomErasing(1, value="random")), count=405)  # enough for bundles
    assert compare(dataset, gpu, 16, pad_last=pad_last, **WORKERS[workers])
    assert sum(finished) == (416 if pad_last else 405)


@pytest.mark.parametrize("workers", ["threads", "processes"])
def test_batches_out_of_order_are_the_same_batches(gpu, finished, workers):
    dataset, options = cifar(erasing(), count=64), {"seed": 1, "with_info": True}
    loader = DataLoader(dataset, 4, device=gpu, in_order=False, **options, **WORKERS[workers])
    got = [batch for batch, _ in sorted(loader, key=lambda item: int(item[1].indices[0]))]
    assert_same(on_cpu(got, gpu), [batch for batch, _ in DataLoader(dataset, 4, **options)])
    assert sum(finished) == 64


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    sizes = [(40 + 7 * number, 90 - 3 * number) for number in range(10)]
    return photo_folder(tmp_path_factory.mktemp("photos"), sizes)


@pytest.mark.parametrize("cache", [None, "10MB"])
def test_photos(gpu, finished, photos, cache):
    dataset = ImageFolder(photos, v1.Compose([v1.RandomResizedCrop(48), erasing()]))
    assert compare(dataset, gpu, 4, num_workers=2, cache=cache)
    assert sum(finished) == 10


@pytest.mark.parametrize("mode", ["pixel", "rand", "const"])
def test_timms_recipe_with_overlapping_boxes(gpu, finished, photos, mode):
    timm = pytest.importorskip("timm")
    erase = {"re_prob": 0.9, "re_mode": mode, "re_count": 4}
    transform = timm.data.create_transform(32, True, auto_augment="rand-m9-mstd0.5-inc1", **erase)
    assert compare(ImageFolder(photos, transform), gpu, 4, pad_last=True)
    assert finished == [4, 4, 4]


def test_a_batch_with_a_bad_photo_is_made_as_floats(gpu, finished, tmp_path):
    root = photo_folder(tmp_path, [(40, 50)] * 8)
    (root / "class0" / "001.jpg").write_bytes(b"no photo")
    dataset = ImageFolder(root, v1.Compose([v1.RandomResizedCrop(48), erasing()]))
    assert compare(dataset, gpu, 4, on_error="substitute")
    assert finished == [4]


def test_images_in_files(gpu, finished, tmp_path):
    torch.save(torch.from_numpy(pixels(9, 3, 12, 10)), tmp_path / "images.pt")
    transform = converting(torch.float32, v2.RandomErasing(1))
    assert compare(TransformedDataset(FileDataset(tmp_path / "images.pt"), transform), gpu)
    assert finished == [8, 1]


def test_each_field_has_its_own_table_and_its_own_draws(gpu, finished):
    view, grey = cifar(erasing()), mnist(v1.Compose([v1.ToTensor(), v1.RandomErasing(1)]))
    kept = Subset(cifar(v1.PILToTensor()), range(19, -1, -1))
    dataset = StackDataset(a=view, kept=kept, b=StackDataset(grey, Subset(view, range(20))))
    assert compare(dataset, gpu, 20)
    assert finished == [20] * 3


@pytest.mark.parametrize(
    ("other", "is_alike"),
    [
        (erasing(), True),
        (v1.Compose([v1.RandomVerticalFlip(), erasing()]), True),
        (recipe(), False),
        (v1.Compose([v1.ToTensor(), erasing().transforms[-1]]), False),
        (v1.Compose([erasing(), v1.RandomHorizontalFlip()]), False),
    ],
    ids=["the same", "other moves", "other erasing", "another table", "floats"],
)
def test_a_concatenation_sends_bytes_if_its_parts_end_alike(gpu, finished, other, is_alike):
    assert compare(ConcatDataset([cifar(erasing()), cifar(other)]), gpu) == is_alike
    assert sum(finished) == 40 * is_alike


def test_floats_and_a_collate_fn_of_the_users_send_no_bytes(gpu, finished):
    floats = TransformedDataset(TensorDataset(torch.rand(9, 3, 8, 8)), v1.Normalize(MEAN, STD))
    assert not compare(floats, gpu)
    assert not compare(cifar(erasing()), gpu, collate_fn=lambda samples: default_collate(samples))
    assert finished == []


@pytest.mark.parametrize("workers", WORKERS)
def test_only_a_batch_with_a_replaced_output_is_made_as_floats(gpu, finished, workers):
    image, output = cifar()[19][0], torch.randn(3, 32, 32)

    def edit(loader):
        loader.relabel([0], [7])
        loader.replace([1, 2], [image, image], field=0, before_transform=True)
        loader.replace([9], [output], field=0, before_transform=False)

    dataset = cifar(after(v1.RandomErasing(1, value="random")))
    assert compare(dataset, gpu, edit=edit, shuffle=False, **WORKERS[workers])
    assert sorted(finished) == [4, 8]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("k", "shared"), [(3, False), (1, False), (5, True)])
def test_negatives_travel_as_bytes_too(gpu, finished, workers, k, shared):
    options = {"negatives": Negatives(k, shared=shared), "pad_last": True, **WORKERS[workers]}
    assert compare(cifar(erasing()), gpu, **options)
    assert sum(finished) == 3 * (8 + (k if shared else 8 * k))


def test_a_batch_is_an_ordinary_tensor(gpu):
    with torch.inference_mode():
        iterator = iter(DataLoader(cifar(erasing()), 8, device=gpu))
        next(iterator)
    images, _ = next(iterator)
    assert not images.is_inference() and images.detach_().requires_grad_().is_leaf


@settings(max_examples=settings.default.max_examples // 2)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(1, 12), st.integers(1, 12)),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    fills=st.lists(st.sampled_from(["random", 0.0, -2.5]), max_size=3),
    limit=st.sampled_from([1, 300, 2000]),
    seed=st.integers(0, 2**63 - 1),
)
def test_any_shape_in_chunks_of_any_size_without_streams(shape, dtype, fills, limit, seed):
    erasers = [v2.RandomErasing(0.8, (0.001, 0.9), value=fill) for fill in fills]
    normalise = v2.Normalize(torch.rand(shape[1]).tolist(), [0.3] * shape[1])
    stored = TensorDataset(torch.from_numpy(pixels(*shape)))
    steps = v2.Compose([v2.ToDtype(dtype, scale=True), normalise, *erasers])
    with pytest.MonkeyPatch.context() as patch:
        send_bytes_to_the_cpu(patch)
        patch.setattr(byte_images, "_MAX_INDICES", limit)
        patch.setattr(device_steps, "_CANVAS_BYTES", limit)
        assert compare(TransformedDataset(stored, steps), "cpu", 7, seed=seed, pad_last=True)


def test_the_cpu_and_xla_get_floats(finished):
    assert not compare(cifar(recipe()), "cpu") and finished == []
    assert not takes_bytes(torch.device("xla")) and takes_bytes(torch.device("cuda:1"))


def test_the_report_tells_of_bytes_before_the_first_batch(gpu):
    assert SENT_AS_BYTES in DataLoader(cifar(recipe()), 8, device=gpu).report()


def test_a_quarter_of_the_memory_is_pinned_and_the_table_once(stand_in):
    list(DataLoader(cifar(recipe(), count=24), 8, device="meta"))
    images, labels = (torch.uint8, 8 * 3 * 32 * 32), (torch.int64, 8 * 8)
    pinned = [(pin.dtype, pin.nbytes) for pin in stand_in.pins]
    assert pinned == [images, (torch.float32, 3 * 256 * 4), labels, *[images, labels] * 2]


def test_all_work_is_on_the_side_stream_with_small_indices(stand_in, monkeypatch):
    """The meta device has no values, so any operation that would wait for one raises."""
    streams, index_bytes = [], []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if torch.is_tensor(result) and result.is_meta:
                streams.append(stand_in.local.stream)
                if result.dtype in (torch.int32, torch.int64):
                    index_bytes.append(result.nbytes)
            return result

    monkeypatch.setattr(byte_images, "_MAX_INDICES", 16 * 3 * 32 * 32)
    iterator = iter(DataLoader(cifar(erasing(), count=128), 64, device="meta"))
    next(iterator)
    with Watching():
        images, _ = next(iterator)
    assert streams and all(stream is stand_in.streams[0] for stream in streams)
    assert max(index_bytes) == images.nbytes // 4
