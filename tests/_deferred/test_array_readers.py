"""With `cache=`, torchvision's decoders give what they give without. OpenCV's are in frameworks."""

import threading

import numpy as np
import pytest
import torch
from array_reading import Reads, assert_cached_like_torch, write_images
from deferring import counts, encoded
from helpers import TorchLoader, assert_same
from PIL import Image
from torchvision import io
from torchvision.io import decode_image
from vision import scene

from liveloader import Cache, DataLoader

pytestmark = [
    pytest.mark.usefixtures("image_kernels"),
    pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning"),
]
READS = {
    "imported": lambda path: decode_image(str(path)),
    "read_image": lambda path: io.read_image(str(path), io.ImageReadMode.GRAY),
    "oriented": lambda path: io.decode_image(io.read_file(str(path)), "RGB", True),
    "jpeg": lambda path: io.decode_jpeg(io.read_file(str(path)), apply_exif_orientation=True),
    "jpegs": lambda path: io.decode_jpeg([io.read_file(str(path))], io.ImageReadMode.RGB)[0],
    "png": lambda path: io.decode_png(io.read_file(str(path)), io.ImageReadMode.RGB),
    "strided": lambda path: decode_image(io.read_file(str(path)).repeat_interleave(2)[::2]),
}


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path)


@pytest.mark.parametrize("name", READS)
def test_results_and_errors_are_torchvisions(paths, name, tmp_path):
    for cache in ("20MB", Cache("20MB", dir=tmp_path / "cache")):
        seen = assert_cached_like_torch(Reads(paths, READS[name]), cache)
        assert seen["cached"] >= (0 if name == "strided" else 8)


def test_options_have_entries_of_their_own_and_workers_share_them(paths):
    dataset = Reads(paths[:8], *(READS[name] for name in ("imported", "read_image", "oriented")))
    seen = assert_cached_like_torch(dataset, "20MB", num_workers=2)
    assert (seen["files"], seen["decoded"], seen["cached"]) == (72, 24, 48)


def test_a_rewritten_file_and_another_version_are_decoded_again(paths, monkeypatch):
    loader = DataLoader(Reads(paths[:1], READS["imported"]), None, cache="20MB")
    list(loader)
    paths[0].write_bytes(encoded(Image.fromarray(scene(30, 40, 99))))
    assert_same(list(loader), list(TorchLoader(loader.dataset, None)))
    monkeypatch.setattr("torchvision.__version__", "99.0")
    list(loader)
    assert (counts(loader)["decoded"], counts(loader)["cached"]) == (3, 0)


def test_a_hit_warns_as_torchvision_does(paths, recwarn):
    def warned(loader):
        recwarn.clear()
        list(loader)
        return [(each.category, str(each.message), each.filename) for each in recwarn]

    dataset = Reads(paths[:2], READS["imported"])
    loader = DataLoader(dataset, None, cache="20MB")
    wanted = [warned(TorchLoader(dataset, None)) for _ in range(2)]
    warned(loader)
    assert warned(loader) == wanted[1] and counts(loader)["cached"] == 2


@pytest.mark.parametrize("options", [{}, {"cache": "20MB", "fuse": False}, {"cache": "20MB"}])
def test_the_operator_is_replaced_in_a_first_batch_only_with_a_cache(paths, options):
    operator = torch.ops.image.decode_image
    dataset = Reads(paths[:1], lambda _: np.array(torch.ops.image.decode_image is operator))
    for (is_original,) in DataLoader(dataset, None, **options):
        assert is_original[0].item() != (options == {"cache": "20MB"})
        assert torch.ops.image.decode_image is operator


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_threads_bypass_the_cache_and_can_script_the_decoder(paths):
    results = []

    def elsewhere(path):
        data = io.read_file(str(path))
        script = getattr(torch.jit, "script", lambda same: same)  # torch 2.16 has none
        decoders = io.decode_jpeg, script(io.decode_jpeg)
        results.extend(decode(data) for decode in decoders)

    def read(path):
        (thread := threading.Thread(target=elsewhere, args=[path])).start()
        thread.join()
        return np.zeros(1)

    loader = DataLoader(Reads(paths[:1], read), None, cache="20MB")
    list(loader)
    assert_same(results, [decode_image(str(paths[0]))] * 2)
    assert not counts(loader)["files"]
