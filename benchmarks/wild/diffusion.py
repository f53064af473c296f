"""The loaders of diffusion models, which mix Pillow with NumPy."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from .common import Built, image_folder
from .corpus import read_index


def central_square(image, side):
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), resample=Image.BOX)
    factor = side / min(image.size)
    size = round(image.width * factor), round(image.height * factor)
    pixels = np.array(image.resize(size, resample=Image.BICUBIC))
    top, left = (pixels.shape[0] - side) // 2, (pixels.shape[1] - side) // 2
    return Image.fromarray(pixels[top : top + side, left : left + side])


def dit(root: Path, count: int) -> Built:
    """DiT's training, with ADM's centre crop."""
    transform = transforms.Compose(
        [
            transforms.Lambda(lambda image: central_square(image, 256)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(mean=[0.5] * 3, std=[0.5] * 3, inplace=True),
        ]
    )
    dataset = image_folder(root, count, transform)
    return dataset, {"batch_size": 32, "shuffle": True, "drop_last": True}


class Squares(Dataset):
    def __init__(self, files, labels, side):
        self.files, self.labels, self.side = files, labels, side

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with open(self.files[index], "rb") as file:
            image = Image.open(file)
            image.load()
        if image.mode != "RGB":
            image = image.convert("RGB")

        pixels = np.array(image).astype(np.uint8)
        height, width = pixels.shape[:2]
        short = min(height, width)
        top, left = (height - short) // 2, (width - short) // 2
        image = Image.fromarray(pixels[top : top + short, left : left + short])
        image = image.resize((self.side, self.side), resample=Image.BICUBIC)
        if np.random.rand() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)

        pixels = np.array(image).astype(np.float32) / 127.5 - 1
        label = np.array(self.labels[index], dtype=np.int64)
        return {"image": pixels.transpose(2, 0, 1), "label": label, "file": self.files[index]}


def inline(root: Path, count: int) -> Built:
    """Latent diffusion's square crop between ADM's reading and scaling, with no transform."""
    rows = read_index(root, count)
    files, labels = [str(root / row["file"]) for row in rows], [row["label"] for row in rows]
    return Squares(files, labels, 256), {"batch_size": 32, "shuffle": True}
