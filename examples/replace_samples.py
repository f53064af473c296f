"""Replace the samples that the model gets wrong, in mid-epoch and with the workers running.

Most of the training digits are faded. Those that are misclassified get their contrast restored, one
by one or a batch at a time, and the restored images go on being augmented.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from examples.common import AUGMENT_DIGIT, TO_FLOAT, accuracy, learn, raw_digits, small_net
from examples.options import positive
from liveloader import DataLoader, TransformedDataset

Repair = Callable[[DataLoader, Tensor], None]


def faded(digits: TensorDataset) -> TensorDataset:
    images, labels = digits.tensors
    chosen = torch.rand(len(images), 1, 1, 1) < 0.9
    return TensorDataset(torch.where(chosen, images // 60, images), labels)


def per_sample(loader: DataLoader, indices: Tensor) -> None:
    """For processing that takes one image. `replace` is given a list."""
    samples = loader.fetch(indices, before_transform=True)
    restored = [(image / image.max() * 240).byte() for image, _ in samples]
    loader.replace(indices, restored, field=0, before_transform=True)


def per_batch(loader: DataLoader, indices: Tensor) -> None:
    """For processing that takes many at once, as a net does. `replace` is given one tensor."""
    images = torch.stack([image for image, _ in loader.fetch(indices, before_transform=True)])
    restored = (images / images.amax((1, 2, 3), keepdim=True) * 240).byte()
    loader.replace(indices, restored, field=0, before_transform=True)


def train(loader: DataLoader, repair: Repair | None, epochs: int) -> tuple[nn.Module, set[int]]:
    """The model, and the indices that were replaced."""
    torch.manual_seed(0)
    model, replaced = small_net((1, 8, 8)), set()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(epochs):
        for (images, labels), info in loader:
            wrong = info.indices[~learn(model, optimiser, images, labels).cpu()]
            if repair and len(wrong):
                repair(loader, wrong)
                replaced.update(wrong.tolist())
    return model, replaced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=positive, default=5)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, test = raw_digits()
    dataset = TransformedDataset(faded(training), AUGMENT_DIGIT)
    tests = DataLoader(TransformedDataset(test, TO_FLOAT), 256)
    for name, repair in (("untouched", None), ("per sample", per_sample), ("per batch", per_batch)):
        # Edits belong to the loader, so each run starts from the same faded dataset.
        loader = DataLoader(dataset, 64, shuffle=True, num_workers=2, seed=0, with_info=True)
        model, replaced = train(loader, repair, arguments.epochs)
        print(f"{name:10}  {len(replaced):4} replaced  test accuracy {accuracy(model, tests):.1%}")

    index = min(replaced)
    views = torch.stack([image for image, _ in loader.fetch([index] * 100)]).unique(dim=0)
    print(f"Read 100 times, replaced sample {index} came in {len(views)} different crops")


if __name__ == "__main__":
    main()
