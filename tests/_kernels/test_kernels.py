"""Random pipelines on random shapes, against torchvision. Run again with bounds checks on."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from deferring import deferred
from helpers import TorchLoader, assert_same
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision import cifar, pixels

from liveloader import DataLoader, TransformedDataset
from liveloader._transforms.dense.fused_pass import FusedPass
from liveloader._transforms.dense.ops import COLUMNS, IndexMap
from liveloader._transforms.dense.stored import Stored

BOUNDS_CHECKED = bool(os.environ.get("NUMBA_BOUNDSCHECK"))
many = settings(max_examples=settings.default.max_examples * 4)

lengths = st.integers(1, 50)
sides = st.integers(-2, 20)
paddings = st.one_of(sides, st.tuples(sides, sides), st.tuples(sides, sides, sides, sides))
fills = st.sampled_from([0, 0, 7, 255, 0.5, (1, 2, 3)])
modes = st.sampled_from(["constant", "constant", "edge", "reflect", "symmetric"])


def moves(t, random):
    odds = st.sampled_from([0.5, 0.3] if random else [0, 1])
    choices = [
        st.builds(t.Pad, paddings, fills, modes),
        st.builds(t.CenterCrop, st.tuples(lengths, lengths)),
        st.builds(t.RandomHorizontalFlip, odds),
        st.builds(t.RandomVerticalFlip, odds),
    ]
    if random:
        size = st.tuples(lengths, lengths)
        crop = st.builds(t.RandomCrop, size, st.none() | paddings, st.just(True), fills, modes)
        choices += [crop, crop]
    return st.lists(st.one_of(choices), max_size=3)


@st.composite
def datasets(draw, random):
    """A small dataset of any layout under a pipeline of known steps, which may be invalid."""
    t = draw(st.sampled_from([v1, v2]))
    height, width = draw(lengths), draw(lengths)
    steps = draw(moves(t, random))
    if draw(st.booleans()):
        channels = draw(st.sampled_from([1, 3]))
        layouts = [pixels(3, height, width, 3), pixels(3, 3, height, width).transpose(0, 2, 3, 1)]
        data = draw(st.sampled_from(layouts))
        dataset = cifar(data=data if channels == 3 else data[..., 0])
        steps.append(draw(st.sampled_from([t.ToTensor, t.PILToTensor, v2.ToImage]))())
    else:
        channels = draw(st.integers(1, 4))
        data = torch.from_numpy(pixels(3, height, width, channels)).permute(0, 3, 1, 2)
        data = data.to(draw(st.sampled_from([torch.uint8, torch.float32])))
        dataset = TensorDataset(data.contiguous() if draw(st.booleans()) else data)
    steps += draw(moves(t, random))[:1]
    if draw(st.booleans()):
        steps.append(t.ConvertImageDtype(torch.float32))
        values = st.lists(st.floats(0.05, 2), min_size=channels, max_size=channels)
        steps += [t.Normalize(draw(values), draw(values)), *draw(moves(t, random))[:1]]
    return TransformedDataset(dataset, t.Compose(steps or [v2.Identity()]))


def attempt(function):
    try:
        return function()
    except Exception as error:
        return type(error)


@many
@given(datasets(random=False))
def test_fused_batches_equal_torchvisions(dataset):
    loader = DataLoader(dataset, 2)
    wanted = attempt(lambda: list(TorchLoader(dataset, 2)))
    event("rejected" if isinstance(wanted, type) else loader.report().path)
    assert_same(attempt(lambda: list(loader)), wanted, atol=1e-6)


@many
@given(datasets(random=True))
def test_compiled_samples_equal_torchvisions_bit_for_bit(image_kernels, dataset):
    def run(transform):
        torch.manual_seed(0)
        images = [transform(dataset.dataset[index % 3][0]) for index in range(8)]
        return images, [torch.randn_like(image, dtype=torch.float32) for image in images]

    wanted = attempt(lambda: run(dataset.transform))
    got = attempt(lambda: deferred(lambda: run(dataset.transform)))
    assert_same(got, wanted, strides=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int16])
def test_other_output_types(dtype):
    steps = [v2.ToImage(), v2.Pad(2), v2.ToDtype(dtype, scale=True), v2.RandomVerticalFlip(1)]
    if dtype.is_floating_point:
        steps += [v2.Normalize([0.5], [0.2]), v2.Pad(1)]
    dataset = cifar(v2.Compose(steps))
    loader = DataLoader(dataset, 8)
    assert_same(list(loader), list(TorchLoader(dataset, 8)))
    assert loader.report().path == "fused"


def write(sweep, rows, slots):
    out = np.empty((1, *sweep.shape), np.uint8)
    rows, slots = np.array([rows]), np.array([slots])
    sweep.write(Stored(pixels(2, 1, 4, 32)), rows, slots, np.zeros(1, np.int64), 0, out)


@pytest.mark.parametrize(("row", "slot"), [(2, 0), (-3, 0), (0, 1), (0, -1)])
def test_the_kernel_itself_refuses_rows_out_of_range(row, slot):
    with pytest.raises(IndexError):
        write(FusedPass((1, 4, 32), torch.uint8, [], None, None), row, slot)


@pytest.mark.skipif(not BOUNDS_CHECKED, reason="it would really read out of bounds")
def test_bounds_checks_cover_the_vector_instructions():
    too_wide = FusedPass(
        (1, 4, 48), torch.uint8, [IndexMap.fixed(COLUMNS, np.arange(48))], None, None
    )
    with pytest.raises(IndexError):
        write(too_wide, 1, 0)


@pytest.mark.slow
@pytest.mark.skipif(BOUNDS_CHECKED, reason="this is that run")
@pytest.mark.timeout(400)
def test_this_file_with_bounds_checks(tmp_path):
    env = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_output"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
