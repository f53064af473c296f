"""A dataset that shows all about what OpenCV or torchvision reads, and files of many kinds."""

import numpy as np
import torch
from deferring import counts, encoded
from helpers import TorchLoader, assert_same
from PIL import ExifTags, Image
from vision import scene

from liveloader import DataLoader


def write_images(folder):
    """Eight JPEGs, one in each orientation; then other formats; then bad files."""
    photos = [Image.fromarray(scene(30 + number, 50 - number, number)) for number in range(8)]
    files = []
    for number, photo in enumerate(photos):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = number + 1
        files.append(encoded(photo, exif=exif))
    files += [encoded(photos[0].convert(mode), "PNG") for mode in ("RGB", "L", "P", "RGBA")]
    files.append(encoded(Image.fromarray(scene(9, 7, 0)[..., 0] * np.uint16(257)), "PNG"))
    files += [encoded(photos[1].convert("L")), encoded(photos[2], "WEBP")]
    files += [encoded(photos[3], "GIF"), files[0][:-200], files[8][:-200], b"", b"no image"]
    paths = [folder / f"{number}.img" for number in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    return [*paths, folder / "missing.img", folder]


def described(image):
    """A copy of an image with its layout. The image itself is then overwritten."""
    if isinstance(image, torch.Tensor):
        found = image.clone(), image.stride()
    elif isinstance(image, np.ndarray):
        found = torch.tensor(image), image.strides, str(image.flags)
    else:
        return repr(image)
    image[...] = 1
    return found


class Reads:
    def __init__(self, paths, *reads):
        self.paths, self.reads = paths, reads

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            return [described(read(self.paths[index])) for read in self.reads]
        except Exception as error:
            return f"{type(error)} {error}"


def assert_cached_like_torch(dataset, cache, **options):
    loader, wanted = DataLoader(dataset, None, cache=cache, **options), TorchLoader(dataset, None)
    assert_same([list(loader) for _ in range(3)], [list(wanted)] * 3)
    return counts(loader)
