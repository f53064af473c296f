"""Train a recommender against items that each user has not seen, all from one loader.

Each user's last rating is held out. The ratings are made up, unless --movielens names a file.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset

from examples.options import positive
from liveloader import DataLoader, Negatives


def read_ratings(path: Path) -> tuple[Tensor, Tensor]:
    """Users and items from MovieLens (GroupLens), oldest first and numbered from 0."""
    if not path.is_file():
        raise SystemExit(f"{path} is not a file. Name u.data, ratings.dat or ratings.csv.")
    rows = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
        if match := re.fullmatch(r"(\d+)(\t|,|::)(\d+)\2[\d.]+\2(\d+)", line.strip()):
            rows.append([int(match[group]) for group in (1, 3, 4)])
        elif number > 1 and line.strip():
            raise SystemExit(f"{path}, line {number}: expected user, item, rating and time")
    if not rows:
        raise SystemExit(f"{path} holds no ratings")
    users, items, times = torch.tensor(rows).T
    order = times.argsort(stable=True)
    return users[order].unique(return_inverse=True)[1], items[order].unique(return_inverse=True)[1]


def made_up_ratings(users: int = 1000, items: int = 1500, each: int = 100) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    tastes, traits = (torch.randn(count, 6, generator=generator) for count in (users, items))
    liked = torch.multinomial((tastes @ traits.T).softmax(1), each, generator=generator)
    order = torch.randperm(users * each, generator=generator)
    return torch.arange(users).repeat_interleave(each)[order], liked.flatten()[order]


def run(users: Tensor, items: Tensor, epochs: int) -> tuple[float, float]:
    """How often the held-out item is in the top ten: by popularity, and by the model."""
    torch.manual_seed(0)
    user_count, item_count = int(users.max()) + 1, int(items.max()) + 1
    rows = torch.arange(len(users))
    last = torch.zeros(user_count, dtype=torch.int64).scatter_reduce(0, users, rows, "amax")
    training = ~torch.isin(rows, last)
    ratings = StackDataset(user=users[training], item=items[training])
    catalogue = StackDataset(item=torch.arange(item_count))
    negatives = Negatives(8, source=catalogue, unseen=("user", "item"))
    loader = DataLoader(ratings, batch_size=2048, shuffle=True, seed=0, negatives=negatives)

    tastes, traits = (nn.Parameter(torch.randn(n, 32) / 10) for n in (user_count, item_count))
    optimiser = torch.optim.AdamW([tastes, traits], 0.01, weight_decay=0.3)
    for _ in range(epochs):
        for batch, unseen in loader:
            candidates = torch.cat([batch["item"][:, None], unseen["item"]], dim=1)
            scores = (
                nn.functional.embedding(candidates, traits) * tastes[batch["user"], None]
            ).sum(2)
            optimiser.zero_grad()
            (-scores.log_softmax(1)[:, 0].mean()).backward()
            optimiser.step()

    def hit_rate(scores: Tensor) -> float:
        scores = scores.index_put((users[training], items[training]), torch.tensor(-torch.inf))
        return (scores.topk(10).indices == items[last, None]).any(1).float().mean().item()

    popularity = items[training].bincount(minlength=item_count).float().repeat(user_count, 1)
    return hit_rate(popularity), hit_rate((tastes @ traits.T).detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="u.data, ratings.dat or ratings.csv")
    parser.add_argument("--epochs", type=positive, default=12)
    arguments = parser.parse_args()
    ratings = read_ratings(arguments.movielens) if arguments.movielens else made_up_ratings()
    popular, learnt = run(*ratings, arguments.epochs)
    print("How often a user's next item is among the top ten of all unseen ones:")
    print(f"  most popular {popular:.1%}\n  recommender  {learnt:.1%}")


if __name__ == "__main__":
    main()
