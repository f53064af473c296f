"""Tensors that a worker makes straight in shared memory are what they would be anywhere else."""

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms, tv_tensors

from liveloader import DataLoader
from liveloader._workers.serialization import Packer

pytestmark = pytest.mark.usefixtures("image_kernels")


class Pictures(Dataset):
    def __init__(self, transform=None, is_ragged=False):
        self.transform, self.is_ragged = transform or transforms.ToTensor(), is_ragged

    def __len__(self):
        return 24

    def __getitem__(self, index):
        shape = (200 + index * self.is_ragged, 210, 3)
        pixels = np.random.default_rng(index).integers(0, 256, shape, np.uint8)
        return self.transform(Image.fromarray(pixels))


@pytest.fixture
def copies(monkeypatch):
    """Counts the large buffers that workers copy in order to send them."""
    count, place = torch.zeros(1).share_memory_(), Packer._place

    def counting(self, buffers, pool):
        regions, segments = place(self, buffers, pool)
        made = {segment.number for segment in self._stacked}
        count.add_(sum(number not in made for number, _, _ in regions))
        return regions, segments

    monkeypatch.setattr(Packer, "_place", counting)
    return count


def assert_like_torch(dataset, collate_fn):
    ours, theirs = (
        list(kind(dataset, 4, num_workers=1, collate_fn=collate_fn))
        for kind in (DataLoader, TorchLoader)
    )
    assert_same(ours, theirs)
    for pair in zip(ours, theirs, strict=True):
        assert not torch.is_tensor(pair[0]) or pair[0].stride() == pair[1].stride()


def padded_by(make):
    def collate(images):
        batch = make(images[0], (len(images), 3, 230, 210))
        for row, image in enumerate(images):
            batch[row, :, : image.shape[1]] = image
        return batch

    return collate


def channels_last(images):
    return [image.permute(1, 2, 0).contiguous().permute(2, 0, 1) for image in images]


SHARED = {
    "stack": torch.stack,
    "stack, changed in place": lambda images: torch.stack(images, dim=0).mul_(2),
    "stack of channels last": lambda images: torch.stack(channels_last(images)),
    "stack of a subclass": lambda images: torch.stack([*map(tv_tensors.Image, images)], 0),
    "stack, detached": lambda images: torch.stack(images).detach_(),
    "cat": lambda images: torch.cat([image[: 1 + n % 3] for n, image in enumerate(images)]),
    "zeros": padded_by(lambda _, shape: torch.zeros(*shape, dtype=torch.float16)),
    "full": padded_by(lambda _, shape: torch.full(shape, 7, device="cpu")),
    "new_full": padded_by(lambda image, shape: image.new_full(list(shape), -1)),
    "new_ones": padded_by(lambda image, shape: image.new_ones(shape)),
}
OTHERS = {
    "another dimension": lambda images: torch.stack(images, dim=1),
    "keywords": lambda images: torch.stack(tensors=images),
    "mixed types": lambda images: torch.stack([images[0].half(), *images[1:]]),
    "cat of channels last": lambda images: torch.cat([i[None] for i in channels_last(images)]),
    "cat of one channel, last": lambda images: torch.cat(
        [image.view(1, 600, 210, 1).permute(0, 3, 1, 2) for image in images]
    ),
    "resized": lambda images: torch.stack(images).resize_(5, 3, 200, 210)[:4] + 0,
    "size=": padded_by(lambda _, shape: torch.zeros(size=shape)),
    "fill_value=": padded_by(lambda _, shape: torch.full(shape, fill_value=0.5)),
}


@pytest.mark.parametrize("name", SHARED)
def test_only_the_first_result_of_a_collate_fn_is_copied(name, copies):
    assert_like_torch(Pictures(), SHARED[name])
    assert copies == 1


@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_are_left_alone(name):
    assert_like_torch(Pictures(), OTHERS[name])


def test_images_that_differ_in_size_are_made_in_the_batch(copies):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.2])])
    assert_like_torch(Pictures(steps, is_ragged=True), list)
    assert copies == 4


def test_a_buffer_that_collate_fn_uses_again_is_not_shared():
    buffers = []

    def collate(images):
        buffers.append(torch.zeros(4, 3, 200, 210))
        return torch.stack(images, out=buffers[len(buffers) // 2])

    batches = list(DataLoader(Pictures(), 4, num_workers=1, collate_fn=collate))
    assert_same(batches, list(TorchLoader(Pictures(), 4)))


def test_a_model_in_collate_fn_takes_its_usual_path():
    layer = torch.nn.TransformerEncoderLayer(210, 2, 8, batch_first=True).eval()
    assert_like_torch(Pictures(), torch.no_grad()(lambda images: layer(images[0][:, :9])))


def test_an_error_is_torchs_own():
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(DataLoader(Pictures(is_ragged=True), 4, num_workers=1, collate_fn=torch.stack))
