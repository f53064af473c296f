"""Unsupervised re-identification: cluster the drawings anew each epoch, and train on the clusters.

The dataset and the sampler are written by hand, as in re-identification projects, and one loader
with the same workers serves all epochs. The data is made up, unless --omniglot names a folder.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps
from sklearn.cluster import AgglomerativeClustering
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler
from torchvision import transforms

from examples.common import small_net
from examples.embedding import SIDE, precision_at_1, scribbles
from examples.options import positive
from liveloader import DataLoader

OUTLIER = -1
PLAIN = transforms.Compose([transforms.Resize(SIDE), transforms.ToTensor()])
DISTORT = transforms.RandomAffine(
    15, (0.12, 0.12), (0.8, 1.2), 12, transforms.InterpolationMode.BILINEAR, fill=255
)
AUGMENT = transforms.Compose([transforms.Resize(SIDE), DISTORT, transforms.ToTensor()])


class Drawings(Dataset):
    """Files of dark ink on white. No one knows which character each shows."""

    def __init__(self, paths: Sequence[Path], transform: transforms.Compose) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.open(self.paths[index]).convert("L")
        return 1 - self.transform(image), OUTLIER


class ClusterSampler(Sampler[int]):
    """`num_instances` drawings of each cluster in a row, and no cluster twice in a batch."""

    def __init__(self, labels: Sequence[int], batch_size: int, num_instances: int) -> None:
        self.batch_size, self.num_instances = batch_size, num_instances
        self.members = defaultdict(list)
        for index, label in enumerate(labels):
            if label != OUTLIER:
                self.members[label].append(index)
        self.clusters = min(batch_size // num_instances, len(self.members))
        self.batches = max(1, len(labels) // batch_size)

    def __len__(self) -> int:
        return self.batches * self.clusters * self.num_instances

    def __iter__(self) -> Iterator[int]:
        for _ in range(self.batches):
            for members in random.sample(list(self.members.values()), self.clusters):
                draw = random.sample if len(members) >= self.num_instances else random.choices
                yield from draw(members, k=self.num_instances)


@torch.no_grad()
def embed(model: nn.Module, loader: DataLoader) -> Tensor:
    return nn.functional.normalize(torch.cat([model.eval()(images) for images, _ in loader]))


def cluster(embeddings: Tensor, size: int = 3) -> list[int]:
    """Small clusters, which are the purest. A drawing that stays alone is an outlier."""
    clustering = AgglomerativeClustering(max(1, len(embeddings) // size))
    labels = torch.from_numpy(clustering.fit_predict(embeddings.numpy()))
    return labels.masked_fill(labels.bincount()[labels] == 1, OUTLIER).tolist()


def contrastive_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Each drawing should pick out the others of its cluster from the batch."""
    embeddings, itself = nn.functional.normalize(embeddings), torch.eye(len(labels), dtype=bool)
    scores = (embeddings @ embeddings.T / 0.1).masked_fill(itself, -torch.inf).log_softmax(1)
    return -scores[(labels[:, None] == labels) & ~itself].mean()


def run(paths: list[Path], epochs: int, workers: int) -> None:
    torch.manual_seed(0)
    characters = sorted({path.parent for path in paths})
    unseen = {folder: number for number, folder in enumerate(characters[::4])}
    training = [path for path in paths if path.parent not in unseen]
    test = [path for path in paths if path.parent in unseen]
    truth = torch.tensor([unseen[path.parent] for path in test])  # for the test alone

    plain, held_out = (DataLoader(Drawings(each, PLAIN), 256) for each in (training, test))
    loader = DataLoader(
        Drawings(training, AUGMENT), 64, seed=0, num_workers=workers, persistent_workers=workers > 0
    )
    model = small_net((1, SIDE, SIDE), outputs=64)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    print("How often the nearest drawing is of the same unseen character:")
    print(f"  untrained {precision_at_1(embed(model, held_out), truth):.1%}")
    for epoch in range(epochs):
        labels = cluster(embed(model, plain))
        # The sampler first: relabel warns if the sampler still groups by other labels.
        loader.set_sampler(ClusterSampler(labels, loader.batch_size, num_instances=4))
        loader.relabel(range(len(labels)), labels)
        if epoch == epochs // 2:
            loader.batch_size = 128  # the loader makes the sampler again for this size
        for images, clusters in loader:
            optimiser.zero_grad()
            contrastive_loss(model.train()(images), clusters).backward()
            optimiser.step()
        print(
            f"  epoch {epoch + 1:3} {precision_at_1(embed(model, held_out), truth):.1%}, from "
            f"{len(set(labels) - {OUTLIER})} clusters in batches of {len(images)}"
        )
    loader.close()


def write_scribbles(folder: Path) -> None:
    """Made-up characters, each drawn at other slants and sizes."""
    torch.manual_seed(0)
    for number, (image, character) in enumerate(zip(*scribbles(60), strict=True)):
        (own := folder / "made-up" / str(int(character))).mkdir(parents=True, exist_ok=True)
        DISTORT(ImageOps.invert(Image.fromarray(image[0].numpy()))).save(own / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--omniglot", type=Path, help="a folder such as images_background_small1")
    parser.add_argument("--epochs", type=positive, default=6)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as made_up:
        if arguments.omniglot is None:
            write_scribbles(Path(made_up))
        paths = sorted(Path(arguments.omniglot or made_up).glob("*/*/*.png"))
        if not paths:
            raise SystemExit(f"{arguments.omniglot} holds no alphabet/character/drawing.png")
        run(paths, arguments.epochs, arguments.workers)


if __name__ == "__main__":
    main()
