"""Learn an embedding from batches of P characters × K drawings, with batch-hard triplets.

It is tested on characters that it never saw. They are made up, unless --omniglot names a folder.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

from examples.common import small_net
from examples.options import positive
from liveloader import DataLoader, RandomIdentitySampler, TransformedDataset

SIDE = 28


def omniglot(folder: Path) -> tuple[Tensor, Tensor]:
    """From `alphabet/character/drawing.png`. Omniglot is by Lake, Salakhutdinov and Tenenbaum."""
    paths = sorted(folder.glob("*/*/*.png"))
    if not paths:
        raise SystemExit(f"{folder} holds no alphabet/character/drawing.png")
    images = [ImageOps.invert(Image.open(path).convert("L")) for path in paths]
    characters = np.unique([str(path.parent) for path in paths], return_inverse=True)[1]
    return as_tensor(images), torch.from_numpy(characters)


def scribbles(characters: int = 120, drawings: int = 20) -> tuple[Tensor, Tensor]:
    random, images = np.random.default_rng(0), []
    for corners in random.uniform(20, 85, (characters, 6, 2)):
        for _ in range(drawings):
            points = corners + random.normal(0, 3, corners.shape) + random.normal(0, 6, 2)
            images.append(Image.new("L", (105, 105)))
            ImageDraw.Draw(images[-1]).line(points.ravel().tolist(), fill=255, width=3)
    return as_tensor(images), torch.arange(characters).repeat_interleave(drawings)


def as_tensor(images: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([image.resize((SIDE, SIDE)) for image in images]))[:, None]


def batch_hard_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Each drawing's furthest match should be nearer than its nearest stranger."""
    distances, same = torch.cdist(embeddings, embeddings), labels[:, None] == labels
    furthest = distances.masked_fill(~same, 0).amax(1)
    nearest = distances.masked_fill(same, torch.inf).amin(1)
    return nn.functional.softplus(furthest - nearest).mean()


def precision_at_1(embeddings: Tensor, labels: Tensor) -> float:
    distances = torch.cdist(embeddings, embeddings).fill_diagonal_(torch.inf)
    return (labels[distances.argmin(1)] == labels).float().mean().item()


def run(images: Tensor, labels: Tensor, epochs: int) -> tuple[float, float]:
    """The precision on held-out characters of raw pixels, and of the embedding."""
    torch.manual_seed(0)
    held_out = labels % 4 == 0
    augment = v2.Compose([v2.RandomCrop(SIDE, padding=2), v2.ToDtype(torch.float32, scale=True)])
    dataset = TransformedDataset(TensorDataset(images[~held_out], labels[~held_out]), augment)
    sampler = RandomIdentitySampler(dataset, batch_size=64, num_instances=4)
    loader = DataLoader(dataset, batch_size=64, sampler=sampler, seed=0)

    model = small_net((1, SIDE, SIDE), outputs=64)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for drawings, characters in loader:
            optimiser.zero_grad()
            batch_hard_loss(model(drawings), characters).backward()
            optimiser.step()

    pixels, truth = images[held_out] / 255, labels[held_out]
    with torch.no_grad():
        return precision_at_1(pixels.flatten(1), truth), precision_at_1(model.eval()(pixels), truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--omniglot", type=Path, help="a folder such as images_background")
    parser.add_argument("--epochs", type=positive, default=10)
    arguments = parser.parse_args()
    data = omniglot(arguments.omniglot) if arguments.omniglot else scribbles()
    pixels, learnt = run(*data, arguments.epochs)
    print("How often the nearest drawing is of the same unseen character:")
    print(f"  raw pixels {pixels:.1%}\n  embedding  {learnt:.1%}")


if __name__ == "__main__":
    main()
