"""The rows of the table. A library is imported only in the process that runs it."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from importlib import metadata

from .work import TITLES, Ways, Work


@dataclass(frozen=True)
class Contender:
    name: str
    distribution: str
    module: str
    functions: dict[str, str]
    """The module's function for each workload that the library applies to."""
    difference: str = ""

    @property
    def ours(self) -> bool:
        return self.distribution == "liveloader"

    @property
    def version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def ways(self, work: Work) -> Ways:
        module = importlib.import_module(f".{self.module}", __package__)
        return getattr(module, self.functions[work.name])(work)


_EACH = {name: name for name in TITLES}
_IMAGES = {"cifar": "cifar", "photos": "photos"}
_USUAL, _BATCHED = dict.fromkeys(TITLES, "usual"), dict.fromkeys(TITLES, "batched")

TORCH = Contender("torch", "torch", "with_torch", _USUAL)
FLOOR = Contender(
    "The floor",
    "numba",
    "floor",
    _EACH,
    "no shuffling, decoding, augmentation or labels; it gathers rows or reads files in an order "
    "shuffled beforehand, and writes floats to one buffer",
)
CONTENDERS = [
    TORCH,
    Contender(
        "torch, by hand",
        "torch",
        "with_torch",
        _BATCHED,
        "the dataset is rewritten to make whole batches in NumPy and OpenCV, with CIFAR-10 padded "
        "beforehand and no antialiasing; the other rows by hand run the same code",
    ),
    Contender("torchdata, by hand", "torchdata", "with_torchdata", _BATCHED),
    Contender("Grain, by hand", "grain", "with_grain", _BATCHED),
    Contender("SPDL, by hand", "spdl", "with_spdl", {**_BATCHED, "photos": "photos"}),
    Contender(
        "Albumentations",
        "albumentations",
        "with_albumentations",
        _IMAGES,
        "CIFAR-10 is padded beforehand, and there is no antialiasing",
    ),
    Contender("Kornia", "kornia", "with_kornia", _IMAGES, "there is no antialiasing"),
    Contender(
        "FFCV, raw",
        "ffcv",
        "with_ffcv",
        _EACH,
        "conversion to its format, which decodes the photos, is not timed; `RandomTranslate` "
        "stands for the padded crop; it resizes by area; images are channels-last in memory",
    ),
    Contender(
        "FFCV, JPEG",
        "ffcv",
        "with_ffcv",
        {"photos": "jpegs"},
        "as in raw mode, but conversion encodes the photos again, with subsampled chroma",
    ),
    Contender(
        "DALI",
        "nvidia-dali-cuda120",
        "with_dali",
        _EACH,
        "it is built for a GPU; NumPy gathers its CIFAR-10, padded beforehand, and its table",
    ),
    Contender("liveloader", "liveloader", "with_liveloader", _USUAL),
    Contender(
        "liveloader, cache=",
        "liveloader",
        "with_liveloader",
        {"photos": "cached"},
        "the epoch that decodes the photos into the cache is not timed",
    ),
    FLOOR,
]
