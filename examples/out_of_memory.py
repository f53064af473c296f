"""Recover from running out of memory by halving the batch, without losing a sample.

The error is simulated, so that this runs without a GPU: the net refuses batches of over --fits
rows, and from half-way through the first epoch those of over half as many, as if another job had
started. The data is scikit-learn's digits.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from examples.common import accuracy, learn, pictures, small_net
from examples.options import positive
from liveloader import DataLoader


def train_epoch(loader: DataLoader, step: Callable[[Tensor, Tensor], object]) -> list[int]:
    """Call `step` on every sample once, and return their indices."""
    trained: list[int] = []
    for (images, labels), info in loader:
        try:
            step(images, labels)
        except torch.OutOfMemoryError:
            if len(images) == 1:
                raise
            loader.put_back()
            loader.batch_size = len(images) // 2
            print(f"Out of memory at {len(images)} rows: going on with {loader.batch_size}")
        else:
            trained += info.indices.tolist()
    return trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=positive, default=100, help="default: 100")
    parser.add_argument("--epochs", type=positive, default=4, help="default: 4")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, test = pictures()
    loader = DataLoader(training, 512, shuffle=True, num_workers=2, seed=0, with_info=True)
    model = small_net(test[0][0].shape)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    seen = 0

    def step(images: Tensor, labels: Tensor) -> None:
        nonlocal seen
        fits = arguments.fits if seen < len(training) // 2 else max(1, arguments.fits // 2)
        if len(images) > fits:
            raise torch.OutOfMemoryError(f"Simulated: there is memory for {fits} rows")
        learn(model, optimiser, images, labels)
        seen += len(images)

    for epoch in range(arguments.epochs):
        trained = train_epoch(loader, step)
        counts = f"{len(trained)} samples, {len(set(trained))} distinct, of {len(training)}"
        print(f"Epoch {epoch}: trained on {counts}")
    print(f"Test accuracy {accuracy(model, DataLoader(test, 256)):.1%}")


if __name__ == "__main__":
    main()
