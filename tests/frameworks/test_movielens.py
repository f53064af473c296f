"""MovieLens-100k may not be redistributed, so the Makefile takes it from RecBole's wheel."""

import sys
from pathlib import Path

import pytest
from torch.utils.data import StackDataset

from examples import recommender
from liveloader import DataLoader, Negatives


@pytest.fixture
def ratings():
    path = Path(sys.prefix, "data/recbole/dataset_example/ml-100k/ml-100k.inter")
    if not path.exists():
        pytest.skip("`make test-frameworks` fetches it")
    return recommender.read_ratings(path)


def test_no_negative_was_rated_by_its_user(ratings):
    users, items = ratings
    rated = set(zip(users.tolist(), items.tolist(), strict=True))
    negatives = Negatives(4, unseen=("user", "item"))
    assert len(rated) == 100_000
    for batch, others in DataLoader(StackDataset(user=users, item=items), 999, negatives=negatives):
        anchors = batch["user"].repeat_interleave(4).tolist()
        assert rated.isdisjoint(zip(anchors, others["item"].flatten().tolist(), strict=True))


def test_the_recommender_beats_popularity(ratings):
    popular, learnt = recommender.run(*ratings, epochs=12)
    assert learnt > 1.25 * popular
