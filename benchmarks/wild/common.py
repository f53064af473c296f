"""What several pipelines have in common."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchvision.datasets import ImageFolder

Built = tuple[Any, dict[str, Any]]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def image_folder(root: Path, count: int, transform: Any) -> ImageFolder:
    """The first photos, in an `ImageFolder` itself, as a `Subset` would be another shape."""
    dataset = ImageFolder(root / "train", transform)
    del dataset.samples[count:], dataset.targets[count:]
    return dataset


class JointCompose:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, image, target):
        for step in self.steps:
            image, target = step(image, target)
        return image, target
