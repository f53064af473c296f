"""Running code with images deferred, as a batch does, and seeing what the kernels were given."""

import io
import os

from PIL import Image
from torch.utils.data import Dataset

from liveloader._cache.options import Cache
from liveloader._cache.sample_cache import SampleCache
from liveloader._deferred.events import FAMILIES, WORTH_COMPILING
from liveloader._deferred.image_cache import ImageCache
from liveloader._deferred.scope import Scope
from liveloader._fetch.deferral import Deferral


def load_kernels():
    """Compile what a machine's first few thousand images would."""
    Deferral(None, Scope(), is_in_worker=False).load_kernels(
        dict.fromkeys(FAMILIES, WORTH_COMPILING)
    )


def deferral(cache=None):
    scope = Scope()
    if cache is not None:
        store = SampleCache(Cache(cache))
        scope.cache = ImageCache(store.namespace("tests", store.run))
        store.open()
    return Deferral(None, scope, is_in_worker=False)


def deferred(function, within=None):
    return (within or deferral()).run(lambda _: function(), None)


def counts(loader):
    """How often a loader's workers have called each family of kernels, decoded or hit the cache."""
    return loader._session.stats.image_counts


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


class ImageFiles(Dataset):
    """A hand-written dataset over a folder, whose files `write` makes."""

    def __init__(self, folder, targets, transform, mode="RGB"):
        self.folder, self.targets, self.transform, self.mode = folder, targets, transform, mode

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.augment(self.open(index)), self.targets[index]

    def open(self, index):
        return Image.open(f"{self.folder}/{index}")

    def augment(self, image):
        return self.transform(image.convert(self.mode))

    def write(self, index, image, kind="JPEG"):
        """Neither the file's size nor its time shows that it is another."""
        with open(draft := f"{self.folder}/draft", "wb") as file:
            file.write(encoded(image, kind, quality=100).ljust(4096, b"\0"))
        os.utime(draft, (0, 0))
        os.replace(draft, f"{self.folder}/{index}")
