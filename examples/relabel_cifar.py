"""Change every label and keep the augmentation, against the usual way, which freezes it.

The data is a few of scikit-learn's digits, unless --cifar10 names a folder.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.utils.data import Dataset, TensorDataset

from examples.common import CIFAR_HELP, accuracy, at_most, learn, pictures, small_net
from examples.options import positive
from liveloader import DataLoader

Curve = list[tuple[float, float]]  # training and test accuracy, by epoch


def new_labels(dataset: Dataset) -> torch.Tensor:
    """Any rule would do. This one changes every label, and leaves the task as hard as it was."""
    return 9 - torch.cat([labels for _, labels in DataLoader(dataset, 1024)])


def frozen(dataset: Dataset) -> DataLoader:
    """The trap: the transform runs once here, so every epoch gets the same crops."""
    images = torch.stack([image for image, _ in dataset])
    return DataLoader(TensorDataset(images, new_labels(dataset)), 50, shuffle=True, seed=0)


def fresh(dataset: Dataset) -> DataLoader:
    loader = DataLoader(dataset, 50, shuffle=True, seed=0)
    loader.relabel(range(len(dataset)), new_labels(dataset))
    return loader


def train(loader: DataLoader, test: DataLoader, epochs: int) -> Curve:
    model, curve = small_net(loader.dataset[0][0].shape), []
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, epochs * len(loader))
    for _ in range(epochs):
        right = []
        for images, labels in loader:
            right.append(learn(model, optimiser, images, labels))
            schedule.step()
        curve.append((torch.cat(right).double().mean().item(), accuracy(model, test)))
    return curve


def plot(curves: dict[str, Curve], title: str) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="Epoch", ylabel="Accuracy, %")
    for (name, curve), colour in zip(curves.items(), ("tab:orange", "tab:blue"), strict=True):
        training, test = 100 * torch.tensor(curve).T
        epochs = range(1, len(curve) + 1)
        axes.plot(epochs, training, ":", c=colour, label=f"{name}, training: {training[-1]:.1f}%")
        axes.plot(epochs, test, c=colour, label=f"{name}, test: {test[-1]:.1f}%")
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, help=CIFAR_HELP)
    parser.add_argument("--samples", type=positive, help="default: 200, or 5000 of CIFAR-10")
    parser.add_argument("--epochs", type=positive, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("build/frozen-and-fresh.png"))
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    training, test = pictures(arguments.cifar10)
    training = at_most(arguments.samples or (5000 if arguments.cifar10 else 200), training)
    tests, curves = fresh(at_most(2000, test)), {}
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    for way in (frozen, fresh):
        loader = way(training)
        torch.manual_seed(arguments.seed)  # both nets start from the same weights
        curves[way.__name__] = curve = train(loader, tests, arguments.epochs)
        print(f"{way.__name__:6}  training {curve[-1][0]:7.2%}  test {curve[-1][1]:.2%}")
    data = "CIFAR-10 images" if arguments.cifar10 else "digits"
    plot(curves, f"Augmentation of {len(training):,} relabelled {data}").savefig(arguments.plot)
    print(f"The plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
