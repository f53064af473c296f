"""Training pipelines as people write them, none of which knows about liveloader.

To run one, in either loader:

    dataset, arguments = PIPELINES["paths"].make()
    loader = DataLoader(dataset, num_workers=2, **arguments)
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import classification, detection, diffusion, libraries, segmentation, views
from .common import Built
from .corpus import stored_corpus


@dataclass(frozen=True)
class Pipeline:
    """A dataset with its loader's arguments, other than `num_workers`."""

    name: str
    build: Callable[[Path, int], Built]  # from the corpus's folder and a number of samples
    samples: int  # as many as torch's loader makes in 2 to 3 seconds on two cores
    summary: str
    needs: tuple[str, ...] = ()

    def missing(self) -> list[str]:
        return [name for name in self.needs if importlib.util.find_spec(name) is None]

    def make(self) -> Built:
        """Build it at the benchmark's size, on the benchmark's files."""
        return self.build(stored_corpus(), self.samples)


_ALL = [
    Pipeline("paths", classification.paths, 1152, "Image.open, self.transform, extras"),
    Pipeline("reid", classification.reid, 3072, "128×64 crops, own erasing and collate"),
    Pipeline("timm", libraries.timm, 1024, "create_dataset, create_loader", ("timm",)),
    Pipeline("moco", views.moco, 320, "2 views, own blur and solarize"),
    Pipeline("dino", views.dino, 160, "10 views, own blur and solarize"),
    Pipeline("simclr", views.simclr, 3584, "2 views of CIFAR"),
    Pipeline("dit", diffusion.dit, 768, "a Lambda that halves, resizes and slices"),
    Pipeline("mae", classification.mae, 1024, "a Lambda for convert in front"),
    Pipeline("inline", diffusion.inline, 896, "inline Pillow and NumPy"),
    Pipeline("masks", segmentation.masks, 272, "image and mask, own joint steps"),
    Pipeline("detr", detection.detr, 168, "boxes, own joint steps, padding"),
    Pipeline("clip", libraries.clip, 768, "a table and a tokenizer", ("pandas", "tokenizers")),
    Pipeline("huggingface", libraries.huggingface, 1024, "with_transform, v2", ("datasets",)),
    Pipeline(
        "albumentations",
        libraries.albumentations,
        1024,
        "cv2.imread and Albumentations",
        ("albumentations", "cv2", "pandas"),
    ),
]
PIPELINES = {pipeline.name: pipeline for pipeline in _ALL}
