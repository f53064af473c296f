"""The resample, warp, colour, filter and erase families, against torchvision."""

import numpy as np
import pytest
import torch
from deferring import counts
from helpers import TorchLoader, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2
from vision import assert_same_distribution, fused, photo_folder, pixels, scene

from liveloader import DataLoader, TransformedDataset
from liveloader._kernels import codes
from liveloader._transforms.ragged import warps
from liveloader._transforms.ragged.scratch import ScratchMemory

INPUTS = [(v1, "pil"), (v2, "pil"), (v1, "tensor"), (v2, "tensor")]
inputs = pytest.mark.parametrize(("t", "kind"), INPUTS, ids=["v1 pil", "v2 pil", "v1", "v2"])
sides = st.integers(1, 70)
few = settings(max_examples=25)


def planes(height, width, channels=3, noise=False):
    image = pixels(height, width, 3) if noise else scene(height, width)
    return torch.from_numpy(image).permute(2, 0, 1)[None, :channels].contiguous()


def dataset_of(images, t, kind, *steps):
    steps = [t.ToPILImage(), *steps, t.PILToTensor()] if kind == "pil" else steps
    return TransformedDataset(TensorDataset(images), t.Compose(list(steps)))


def differences(images, t, kind, *steps):
    dataset = dataset_of(images, t, kind, *steps)
    ours, theirs = fused(dataset), next(iter(TorchLoader(dataset, len(dataset))))[0]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return (ours.int() - theirs.int()).abs()


@inputs
@few
@given(sides, sides, sides, sides, st.sampled_from([1, 3]))
def test_resampling(t, kind, height, width, new_height, new_width, channels):
    images = planes(height, width, channels, noise=True)
    for mode in (Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BILINEAR, Mode.BICUBIC):
        if (t, kind, mode) != (v1, "tensor", Mode.BICUBIC):
            allowed = kind == "tensor" and "bi" in mode.value
            assert (
                differences(images, t, kind, t.Resize((new_height, new_width), mode)).max()
                <= allowed
            )


@inputs
def test_a_fine_checkerboard_comes_out_grey(t, kind):
    board = (
        torch.from_numpy(np.indices((300, 300)).sum(axis=0) % 2 * 255).byte().expand(1, 3, -1, -1)
    )
    for step in (t.Resize(41), t.RandomResizedCrop(20, scale=(0.5, 1))):
        assert (fused(dataset_of(board, t, kind, step)).float() - 127.5).abs().max() < 2


def colour_steps(t, factor, turn):
    return [
        *(
            t.ColorJitter(**{name: (factor, factor)})
            for name in ("brightness", "contrast", "saturation")
        ),
        t.ColorJitter(hue=(turn, turn)),
        t.RandomAdjustSharpness(factor, p=1),
        t.RandomPosterize(int(factor * 4), p=1),
        t.RandomSolarize(factor * 127, p=1),
        *(
            step(p=1)
            for step in (t.RandomInvert, t.RandomAutocontrast, t.RandomEqualize, t.RandomGrayscale)
        ),
        t.Grayscale(1),
        t.Grayscale(3),
    ]


@inputs
@settings(max_examples=10)
@given(
    sides,
    sides,
    st.floats(0.25, 2, width=32),
    st.floats(-0.5, 0.5, width=32),
    st.sampled_from([1, 3]),
)
def test_colour(t, kind, height, width, factor, turn, channels):
    for step in colour_steps(t, factor, turn):
        images = torch.cat([planes(height, width, channels, noise) for noise in (False, True)])
        assert differences(images, t, kind, step).max() <= (kind == "tensor"), step


def test_hue_is_pillows_for_every_colour():
    everything = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    images = torch.from_numpy(everything).permute(2, 0, 1)[None]
    assert not differences(images, v1, "pil", v1.ColorJitter(hue=(0.125, 0.125))).any()


@inputs
@few
@given(
    st.integers(12, 70),
    st.integers(12, 70),
    st.integers(0, 11),
    st.integers(0, 11),
    st.floats(0.125, 8, width=32),
)
def test_blur(t, kind, height, width, across, down, sigma):
    step = t.GaussianBlur((2 * across + 1, 2 * down + 1), sigma)
    assert (
        differences(planes(height, width, 1 + 2 * (down % 2), noise=True), t, kind, step).max() <= 1
    )


def assert_warp_tolerance(found):
    """The manual's: a centre that falls just on a pixel's border may go to either side."""
    assert (found > 1).float().mean() <= 0.01


@pytest.mark.slow
@inputs
@few
@given(
    st.integers(20, 70),
    st.integers(20, 70),
    st.integers(0, 10**6),
    st.sampled_from([0, 200, (9, 99, 199)]),
)
def test_warps(t, kind, height, width, seed, fill):
    turn, scale, x, y = np.random.default_rng(seed).uniform([-180, 0.5, -30, -30], [180, 2, 30, 30])
    centre = None if seed % 2 else [7, 11]
    for mode in (Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC)[: 2 + (kind == "pil")]:
        options = {"interpolation": mode, "fill": fill, "center": centre}
        affine = t.RandomAffine((turn, turn), None, (scale, scale), (x, x, y, y), **options)
        for step in (t.RandomRotation((turn, turn), **options), affine):
            assert_warp_tolerance(differences(planes(height, width), t, kind, step))


@inputs
def test_perspective(t, kind, monkeypatch):
    corners, moved = [[0, 0], [49, 0], [49, 39], [0, 39]], [[3, 7], [41, 2], [47, 30], [9, 36]]
    solve = warps.homography
    monkeypatch.setattr(warps, "homography", lambda _, to: solve(np.array(moved)[..., None], to))
    ours = fused(dataset_of(images := planes(40, 50), t, kind, t.RandomPerspective(p=1, fill=77)))

    def warp(image):
        return v2.functional.perspective(image, corners, moved, fill=77)

    assert_warp_tolerance((ours[0].int() - dataset_of(images, t, kind, warp)[0][0]).abs())


@inputs
def test_each_automatic_action_is_torchvisions(t, kind):
    step, images = t.TrivialAugmentWide(4, Mode.BILINEAR, fill=50), planes(33, 41)
    outcomes = []
    for name, (magnitudes, signed) in v1.TrivialAugmentWide()._augmentation_space(4).items():
        for amount in magnitudes.reshape(-1).tolist():
            for sign in (1, -1)[: 1 + signed]:

                def act(image, name=name, amount=amount * sign):
                    fill = 50 if kind == "pil" else [50.0] * 3
                    return v1.autoaugment._apply_op(image, name, amount, Mode.BILINEAR, fill)

                outcomes.append(dataset_of(images, t, kind, act)[0][0])
    ours = fused(dataset_of(images.expand(1500, -1, -1, -1), t, kind, step)).unique(dim=0)
    wrong = torch.stack(
        [((ours.int() - each).abs() > 1).float().mean((1, 2, 3)) for each in outcomes]
    )
    assert wrong.amin(0).max() <= 0.02 and wrong.amin(1).max() <= 0.02


RANDOM = {
    "resized crop": lambda t: t.RandomResizedCrop(12),
    "resized crop that often fails": lambda t: t.RandomResizedCrop(12, (0.7, 1), (1.5, 3)),
    "rotation": lambda t: t.RandomRotation((-10, 60)),
    "affine": lambda t: t.RandomAffine(10, (0.3, 0.1), (0.6, 1.2), (0, 20, -5, 0)),
    "perspective": lambda t: t.RandomPerspective(0.7, p=0.8),
    "jitter": lambda t: t.ColorJitter(0.8, (1, 2), 0.4, (0, 0.3)),
    "blur": lambda t: t.GaussianBlur(5),
    "gates": lambda t: t.RandomChoice(
        [t.RandomApply([t.RandomInvert(1), t.RandomVerticalFlip()], 0.7), t.RandomGrayscale(0.4)],
        [3, 1],
    ),
    "crop first": lambda t: t.Compose(
        [t.RandomCrop(30, 2, True, padding_mode="reflect"), t.Resize(9)]
    ),
    "RandAugment": lambda t: t.RandAugment(2, 15),
    "TrivialAugmentWide": lambda t: t.TrivialAugmentWide(),
    "AutoAugment": lambda t: t.AutoAugment(t.AutoAugmentPolicy.CIFAR10),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize(("t", "kind"), [INPUTS[0], INPUTS[3]], ids=["v1 pil", "v2"])
def test_distributions(t, kind, name):
    images = planes(24, 20).expand(1200, -1, -1, -1)
    assert_same_distribution(dataset_of(images, t, kind, RANDOM[name](t)))


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize("value", [0, (1, 2, 3), "random"])
def test_erasing(t, value):
    images = planes(16, 24).float().div(100).expand(1200, -1, -1, -1)
    erase = t.RandomErasing(0.7, (0.1, 0.9), (0.2, 1), value)
    assert_same_distribution(dataset_of(images, t, "tensor", erase, t.RandomHorizontalFlip()))
    ours = fused(dataset_of(images, t, "tensor", erase))
    for erased in (ours != images).any(dim=1)[:50]:
        assert_same(erased, erased.any(1)[:, None] & erased.any(0), strides=False)


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_index_steps_on_images_of_any_size(tmp_path, t, mode):
    sizes = np.random.default_rng(0).integers(1, 60, (30, 2))
    pad, flips = (
        t.Pad((3, 0, 5, 9), (1, 2, 3), mode),
        [t.RandomHorizontalFlip(1), t.RandomVerticalFlip(1)],
    )
    for steps in ([pad, *flips], [*flips, t.Resize(20, max_size=31)], [t.Resize(17), pad]):
        transform = t.Compose([*steps, t.CenterCrop((26, 33)), t.PILToTensor()])
        dataset = ImageFolder(photo_folder(tmp_path, sizes[sizes.min(1) > 3], "png"), transform)
        assert_same(fused(dataset), next(iter(TorchLoader(dataset, 99)))[0])


@few
@given(sides, sides, sides, sides, st.sampled_from([1, 3]))
def test_kernels_stay_within_their_memory(height, width, new_height, new_width, channels):
    """They work by address, where Numba's bounds checks see nothing."""
    blocks, slack = [], codes.SLACK

    def fenced(space, size):
        blocks.append(np.full(256 + size + slack + 4096, 0xA5, np.uint8))
        return blocks[-1][256:][:size]

    resize = v2.Resize((new_height, new_width), Mode.BICUBIC)
    steps = v2.Pad(6, padding_mode="edge"), v2.GaussianBlur(13, 9), v2.RandAugment(6), resize
    images = planes(height, width, channels).expand(8, -1, -1, -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScratchMemory, "take", fenced)
        for own in (steps, [resize]):
            fused(dataset_of(images, v2, "pil", *own))
    assert all((block[:256] == 0xA5).all() and (block[-4096:] == 0xA5).all() for block in blocks)
    assert blocks


def test_a_samples_augmentation_depends_on_its_position_alone():
    steps = [
        *(make(v2) for make in RANDOM.values() if make is not RANDOM["crop first"]),
        v2.ToDtype(torch.float32),
        v2.RandomErasing(value="random"),
    ]
    dataset = dataset_of(planes(24, 20).expand(40, -1, -1, -1), v2, "tensor", *steps)
    loaders = [DataLoader(dataset, size, seed=3, num_workers=size % 3) for size in (40, 1, 14)]
    first, *others = (torch.cat([images for (images,) in loader]) for loader in loaders)
    assert_same(others, [first, first])
    assert len(first.unique(dim=0)) == 40 and loaders[0].report().path == "fused"


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (v2.Resize(9, antialias=False), "not antialiased"),
        (v1.Resize(9, Mode.BICUBIC), "in floats"),
        (v2.RandomRotation((90, 90), expand=True), "expands"),
        (v2.RandomApply([v2.Grayscale()], 1), "change the type"),
        (v2.RandomApply([v2.Lambda(torch.neg)], 1), "holds a Lambda"),
        (v2.Compose([v2.ToDtype(torch.float32), v2.Resize(9)]), "8-bit"),
    ],
)
def test_what_no_kernel_follows_runs_as_written(step, reason):
    dataset = dataset_of(planes(24, 20), v2, "tensor", v2.RandomHorizontalFlip(1), step)
    loader = DataLoader(dataset)
    assert_same(list(loader), list(TorchLoader(dataset)))
    assert reason in loader.report()


@pytest.mark.parametrize("fuse", [True, False])
def test_masks_and_boxes_stay_aligned(fuse):
    def with_targets(image):
        mask = tv_tensors.Mask(image[0] // 255)
        box = tv_tensors.BoundingBoxes([[8, 4, 20, 24]], format="XYXY", canvas_size=(32, 32))
        return steps(tv_tensors.Image(image), mask, box)

    images = torch.zeros(30, 3, 32, 32, dtype=torch.uint8)
    images[..., 4:24, 8:20] = 255
    steps = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.RandomResizedCrop(160, (0.6, 1), interpolation=Mode.NEAREST_EXACT),
            v2.RandomVerticalFlip(),
        ]
    )
    dataset = TransformedDataset(
        TransformedDataset(TensorDataset(images), v2.Resize(32)), joint=with_targets
    )
    ((images, masks, boxes),) = DataLoader(dataset, 30, fuse=fuse)
    assert ((images[:, 0] > 0) != masks).float().mean() < 0.02 and len(masks.unique(dim=0)) > 20
    from_masks = torch.stack(
        [torch.cat([(where := m.nonzero().flip(1)).amin(0), where.amax(0) + 1]) for m in masks]
    )
    assert (from_masks - boxes[:, 0]).abs().max() <= 4


@pytest.mark.parametrize("mix", [v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)])
def test_mixing_in_a_collate_fn(mix):
    labels = torch.arange(16) % 2
    images = (labels * 255).byte()[:, None, None, None].expand(-1, 3, 20, 20)
    steps = v2.Compose([v2.RandomResizedCrop(16), v2.ToDtype(torch.float32, scale=True)])
    loader = DataLoader(
        TransformedDataset(TensorDataset(images, labels), steps),
        8,
        num_workers=2,
        collate_fn=lambda samples: mix(*torch.utils.data.default_collate(samples)),
    )
    for mixed, soft in loader:
        assert_same(mixed.mean((1, 2, 3)), soft[:, 1], atol=1e-5, strides=False)
    assert loader.report().path == "partly fused"


class Handwritten:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = Image.fromarray(scene(90 + 17 * index, 200, index))
        image.info["index"] = index
        result = self.transform(
            image.convert("L").convert("RGB" if index % 6 else "L") if index % 3 == 0 else image
        )
        return np.array(result.convert("RGB")), str(result.info), torch.rand(1)


@pytest.mark.parametrize("t", [v1, v2])
def test_the_per_sample_tier_is_bit_for_bit(t, image_kernels):
    jitter = t.RandomApply([t.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    for steps in (
        [t.RandomResizedCrop(130), jitter, t.GaussianBlur(3), t.RandomRotation(9)],
        [
            t.Resize(140, Mode.BICUBIC),
            t.ColorJitter(contrast=0.5, saturation=0.5),
            t.CenterCrop(99),
        ],
        *([t.Resize((128, 128)), t.ColorJitter(**{name: 0.3})] for name in ("brightness", "hue")),
    ):
        dataset, epochs = Handwritten(t.Compose(steps)), []
        for loader in (ours := DataLoader(dataset, 4), TorchLoader(dataset, 4)):
            torch.manual_seed(1)
            epochs.append(list(loader))
        assert_same(*epochs)
        assert counts(ours)["resample"] and counts(ours)["colour"]
