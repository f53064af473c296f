"""Before the transform of a hand-written dataset lies the one image that it opens.

The right batches are those of the same dataset over files that hold the replacements.
"""

import contextlib
import io
import itertools
import random
import types

import numpy as np
import pytest
import torch
from deferring import counts, encoded, opened
from helpers import TorchLoader, assert_same, run_script, seed_all, through_a_file
from machines import next_or_interrupt
from PIL import ExifTags, Image, ImageOps
from PIL.Image import open as open_image
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.io import decode_image
from vision import scene

from liveloader import DataLoader, RandomIdentitySampler, TransformedDataset

pytestmark = [
    pytest.mark.usefixtures("image_kernels"),
    pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning"),
    pytest.mark.filterwarnings("error:.*stay frozen"),
]
AUGMENT = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


def by_path(path):
    return Image.open(path).convert("RGB")


def by_file(path):
    with open(path, "rb") as file, Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def verified(path):
    open_image(path).verify()
    return open_image(fp=path).convert("RGB")


def compressed(path):
    return opened(encoded(by_path(path), quality=30))


class Photos(Dataset):
    def __init__(self, paths, read=by_path):
        self.paths, self.read, self.transform = list(paths), read, AUGMENT

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(self.read(self.paths[index])), index

    def holding(self, images):
        """The same dataset, with these images in files of their own."""
        other = type(self)(self.paths, self.read)
        for index, image in images.items():
            other.paths[index] = self.paths[index].with_suffix(".png")
            image.save(other.paths[index])
        return other


class Retrying(Photos):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except Exception:
            return self[(index + 1) % len(self)]


class Batched(Photos):
    def __getitems__(self, indices):
        return [(by_path(self.paths[i]).getpixel((0, 0))[0], "batched") for i in indices]


def picture(number, mode="RGB"):
    return Image.fromarray(scene(20 + number % 9, 30 - number % 7, number)).convert(mode)


@pytest.fixture
def paths(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    made = [folder / f"{number}.jpg" for number in range(8)]
    for number, path in enumerate(made):
        picture(number, "RGB" if number % 4 else "L").save(path)
    return made


def epochs(loader):
    seed_all()
    return [list(loader) for _ in range(2)]


@pytest.mark.parametrize(
    "options",
    [{}, {"fuse": False}, {"cache": "20MB"}, {"cache": "20MB", "num_workers": 2}, {"seed": 3}],
    ids=str,
)
@pytest.mark.parametrize("read", [by_path, by_file, verified, compressed])
def test_a_replacement_is_augmented_as_its_file_would_be(paths, read, options):
    def wanted(dataset):
        if "seed" in options:
            return epochs(DataLoader(dataset, 3, fuse=False, **options))
        return epochs(TorchLoader(dataset, 3, num_workers=options.get("num_workers", 0)))

    dataset, images = Photos(paths, read), {0: picture(50), 5: picture(51, "P")}
    loader, original = DataLoader(dataset, 3, **options), Image.open
    loader.replace(list(images), list(images.values()), before_transform=True)
    assert_same(got := epochs(loader), wanted(dataset.holding(images)))
    assert not torch.equal(got[0][0][0][0], got[1][0][0][0])
    loader.revert(list(images))
    loader.set_epoch(0)
    assert_same(epochs(loader), wanted(dataset))
    assert Image.open is open_image is original
    assert bool(counts(loader)["cached"]) == ("cache" in options)


def test_ctrl_c_at_any_line_leaves_pillow_as_it_was(paths):
    loader = DataLoader(Photos(paths[:1], lambda path: Image.open(path).convert("L")), fuse=False)
    loader.replace(0, picture(50), before_transform=True)
    for line in itertools.count(1):
        with contextlib.suppress(KeyboardInterrupt):
            next_or_interrupt(iter(loader), line)
            break
        assert type(Image.open) is type(open_image) is types.FunctionType, line
    assert line > 100


def test_an_unknown_pillow_takes_replacements_too(paths, monkeypatch):
    monkeypatch.setattr("PIL.__version__", "99.0")
    loader = DataLoader(dataset := Photos(paths), 3)
    loader.replace(1, picture(50), before_transform=True)
    assert_same(epochs(loader), epochs(TorchLoader(dataset.holding({1: picture(50)}), 3)))
    assert not counts(loader)


def test_fetch_gives_the_opened_image_or_its_replacement_and_draws_nothing(paths):
    loader, state = DataLoader(Photos(paths, by_file)), torch.get_rng_state()
    loader.replace([1], [picture(50)], field=0, before_transform=True)
    found = loader.fetch([0, 1], True) + loader.fetch([1], True, edited=False)
    assert found == [Image.open(paths[0]).copy(), picture(50), Image.open(paths[1]).copy()]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F"])
def test_a_state_holds_an_image_of_any_mode_with_its_metadata(paths, mode):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image = picture(50, "L" if mode == "I;16" else mode).convert(mode)
    image.info = {"exif": exif.tobytes(), **({"transparency": 3} if mode == "P" else {})}
    loader, resumed = (DataLoader(Photos(paths, by_file), 4, seed=0) for _ in range(2))
    loader.replace(2, image, before_transform=True)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert resumed.fetch(2, before_transform=True) == [image]
    assert_same(list(resumed), list(loader))


def test_bytes_in_a_tensor_or_an_array_become_an_image_and_other_values_are_refused(paths):
    loader, pixels = DataLoader(Photos(paths)), np.array(picture(50))
    loader.replace([0], torch.tensor(pixels).permute(2, 0, 1)[None], before_transform=True)
    loader.replace([1], [pixels], before_transform=True)
    for value, words in [(pixels / 256, "does not fit"), (pixels.T, "channels"), ("a", "PIL")]:
        with pytest.raises((TypeError, ValueError), match=words):
            loader.replace([0], [value], before_transform=True)
    with pytest.raises(ValueError, match="before_transform=False"):
        loader.replace([0], [pixels], field=1, before_transform=True)
    assert loader.fetch([0, 1], before_transform=True) == [picture(50)] * 2


def test_it_ends_only_the_images_later_edits(paths):
    loader = DataLoader(dataset := Photos(paths))
    loader.relabel([0], [70])
    loader.replace([1], [71], field=1)
    loader.replace([0, 1], torch.zeros(2, 3, 16, 16), field=0, before_transform=False)
    loader.replace([0, 1], [picture(50)] * 2, before_transform=True)
    seed_all()
    found = loader.fetch([0, 1])
    seed_all()
    assert_same(found, [(dataset.transform(picture(50)), label) for label in (70, 71)])


def test_it_ends_the_edits_of_every_view_but_not_of_boxes(paths):
    class Views(Photos):
        def __getitem__(self, index):
            image = by_path(self.paths[index])
            return torch.zeros(1, 4), self.transform(image), self.transform(image)

    loader, boxes = DataLoader(Views(paths)), torch.ones(1, 4)
    loader.replace(0, boxes, field=0, before_transform=False)
    loader.replace(0, torch.zeros(3, 16, 16), field=2, before_transform=False)
    loader.replace(0, Image.new("RGB", (20, 20), "white"), field=1, before_transform=True)
    assert_same(loader.fetch(0), [(boxes, *torch.ones(2, 3, 16, 16))])


def test_identity_batches_hold_the_replacement(paths):
    class People(Photos):
        targets = (0, 1) * 4

        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.targets[index]

    def batches(dataset, images):
        sampler = RandomIdentitySampler(dataset, 4, 2)
        loader = DataLoader(dataset, 4, sampler=sampler, seed=0, num_workers=2)
        loader.replace(list(images), list(images.values()), before_transform=True)
        return epochs(loader)

    dataset, images = People(paths), {3: picture(50)}
    assert_same(batches(dataset, images), batches(dataset.holding(images), {}))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fused_stack_of_datasets_takes_the_image_that_it_opens(paths, workers):
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.PILToTensor()])
    dataset = StackDataset(datasets.ImageFolder(paths[0].parents[1], steps), torch.arange(8))
    loader = DataLoader(dataset, 8, num_workers=workers)
    loader.replace(1, picture(50), before_transform=True)
    (wanted,) = TorchLoader(dataset, 8)
    wanted[0][0][1] = steps(picture(50))
    assert_same(list(loader), [wanted])
    assert loader.report().path == "fused"


@pytest.mark.slow
def test_a_spawned_worker_whose_dataset_imports_its_reader_late(paths, tmp_path):
    script = f"""
import torch, liveloader

class Late:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        from torchvision.io import decode_image

        return decode_image({str(paths[1])!r}), torch.rand(())

if __name__ == "__main__":
    loader = liveloader.DataLoader(Late(), seed=0, num_workers=1, multiprocessing_context="spawn")
    loader.replace(0, 255 - loader.fetch(0, before_transform=True)[0], before_transform=True)
    (image, draw), _ = loader
    (own, own_draw), _ = liveloader.DataLoader(Late(), seed=0)
    print(torch.equal(image, 255 - own), torch.equal(draw, own_draw))
"""
    assert run_script(tmp_path, script) == "True True\n"


def test_through_wrappers_beside_a_known_dataset(paths):
    def joined(photos):
        known = TransformedDataset(TensorDataset(torch.ones(2, 3, 16, 16), torch.arange(2)), abs)
        return Subset(ConcatDataset([photos, known]), [9, 2, 7])

    options = {"batch_size": 3, "collate_fn": list}
    loader = DataLoader(joined(dataset := Photos(paths)), **options)
    loader.replace([0, 2], [-torch.ones(3, 16, 16), picture(50)], field=0, before_transform=True)
    wanted = TorchLoader(joined(dataset.holding({7: picture(50)})), **options)
    assert_same(epochs(loader), epochs(wanted))


def test_getitems_reads_the_replacement(paths):
    loader = DataLoader(dataset := Batched(paths), 4)
    loader.replace(1, picture(50), before_transform=True)
    assert_same(list(loader), list(TorchLoader(dataset.holding({1: picture(50)}), 4)))


@pytest.mark.parametrize("kept", [0, -100])
def test_a_broken_file_is_not_mistaken_for_the_next_and_can_be_repaired(paths, kept):
    paths[2].write_bytes(paths[2].read_bytes()[:kept])
    loader = DataLoader(dataset := Retrying(paths), 4)
    with pytest.raises(OSError, match=r"truncated|cannot identify"):
        loader.fetch([2], before_transform=True)
    loader.replace(2, picture(50), before_transform=True)
    assert_same(epochs(loader), epochs(TorchLoader(dataset.holding({2: picture(50)}), 4)))


def test_an_image_that_the_transform_fails_on_can_be_fetched_and_repaired(paths):
    loader = DataLoader(Photos(paths, lambda path: Image.merge("RGB", Image.open(path).split())), 8)
    grey = loader.fetch([0, 4], before_transform=True)
    loader.replace([0, 4], [image.convert("RGB") for image in grey], before_transform=True)
    assert len(next(iter(loader))[0]) == 8


def test_several_images_are_refused_at_once_or_else_in_their_batch(paths):
    def with_mask(path):
        image = by_path(path)
        if path != paths[0]:
            Image.open(io.BytesIO(paths[0].read_bytes()))
        return image

    loader = DataLoader(Retrying(paths, with_mask), 4)
    refused = pytest.raises(TypeError, match=r"opens 2 images for index 1.*TransformedDataset")
    with refused:
        loader.fetch([1], before_transform=True)
    with refused:
        loader.replace(1, picture(50), before_transform=True)
    loader.replace([0, 1], [picture(50)] * 2, before_transform=True)
    with refused:
        list(loader)


def test_a_dataset_that_keeps_what_it_opened_is_refused(paths):
    kept = {}
    loader = DataLoader(Photos(paths, lambda p: kept.get(p) or kept.setdefault(p, by_path(p))))
    with pytest.raises(TypeError, match=r"calls none of Image\.open.*TransformedDataset"):
        loader.replace(1, picture(50), before_transform=True)


def test_replacing_an_image_that_is_picked_at_random_warns(paths):
    loader = DataLoader(Photos(paths, lambda _: by_path(random.choice(paths))))
    with pytest.warns(UserWarning, match="stay frozen"):
        loader.replace(1, picture(50), before_transform=True)


def test_torchvisions_decoder_takes_a_tensor(paths):
    def read(path):
        return transforms.functional.to_pil_image(decode_image(str(path), "RGB"))

    loader = DataLoader(dataset := Photos(paths, read), 4, cache="20MB")
    (image,) = loader.fetch([1], before_transform=True)
    assert torch.equal(image, decode_image(str(paths[1])))
    loader.replace([1], [255 - image], before_transform=True)
    inverted = transforms.functional.to_pil_image(255 - image)
    assert_same(epochs(loader), epochs(TorchLoader(dataset.holding({1: inverted}), 4)))
