"""Under a `MixtureSampler`, each part of a `ConcatDataset` keeps its own fast path."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import TorchLoader, assert_same
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from liveloader import (
    DataLoader,
    FileDataset,
    MixtureSampler,
    Negatives,
    PackedDataset,
    PadCollate,
    TransformedDataset,
)

PIXELS = torch.arange(12 * 3 * 4 * 4).remainder(251).byte().view(12, 3, 4, 4)


class ByHand(Dataset):
    def __init__(self):
        self.reads = []

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.reads.append(index)
        return PIXELS[index] // 2, torch.tensor(100 + index)


def stored():
    return TensorDataset(PIXELS, torch.arange(12))


def loader_of(dataset, weights, kind=DataLoader, **options):
    sampler = MixtureSampler(dataset, weights, generator=torch.Generator().manual_seed(0))
    return kind(dataset, 6, sampler=sampler, **options)


def hows(loader):
    return dict(loader.report()._parts[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_fused_parts_beside_one_that_runs_as_written(workers):
    flipped = TransformedDataset(stored(), transforms.RandomHorizontalFlip(1.0))
    parts = ConcatDataset([flipped, ByHand(), Subset(stored(), [5, 1, 3])])
    dataset = TransformedDataset(parts, transforms.RandomVerticalFlip(1.0))
    loader = loader_of(dataset, [3, 2, 1], num_workers=workers)
    assert_same(list(loader), list(loader_of(dataset, [3, 2, 1], TorchLoader)))
    assert loader.report().path == "partly fused"
    assert hows(loader)["RandomHorizontalFlip"].startswith("fused")
    assert hows(loader)["ByHand"].startswith("as written")


def test_a_fused_part_is_augmented_as_among_its_like():
    def first_rows(other):
        flipped = TransformedDataset(stored(), transforms.RandomHorizontalFlip())
        loader = loader_of(ConcatDataset([flipped, other]), [1, 1], seed=4)
        return torch.cat([batch[0][::2] for batch in loader])

    assert torch.equal(first_rows(ByHand()), first_rows(Subset(stored(), range(9))))


def test_parts_of_other_shapes_and_types(tmp_path):
    np.save(tmp_path / "short.npy", np.arange(21, dtype=np.int32).reshape(7, 3))
    wide = torch.arange(50).view(10, 5)
    dataset = ConcatDataset([FileDataset(tmp_path / "short.npy"), wide, stored()])
    loader = loader_of(dataset, [1, 1, 1], collate_fn=list)
    assert_same(list(loader), list(loader_of(dataset, [1, 1, 1], TorchLoader, collate_fn=list)))
    kinds = "FileDataset", "Tensor", "TensorDataset"
    assert {hows(loader)[kind] for kind in kinds} == {"read in whole batches"}


def test_like_parts_are_fused_whole_and_unknown_ones_not_at_all():
    assert loader_of(ConcatDataset([stored(), stored()]), [1, 1]).report().path == "fused"
    assert loader_of(ConcatDataset([ByHand(), ByHand()]), [1, 1]).report().path == "as written"


def test_like_files_are_gathered_into_one_batch(tmp_path):
    for name, first in (("a", 0), ("b", 50)):
        columns = {"n": range(first, first + 8), "text": [f"{name}{n}" for n in range(8)]}
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    dataset = ConcatDataset([FileDataset(tmp_path / f"{name}.parquet") for name in "ab"])
    loader = loader_of(dataset, [2, 1])
    assert_same(list(loader), list(loader_of(dataset, [2, 1], TorchLoader)))
    assert loader.report().path == "fused"


def test_edits_bad_images_and_negatives(tmp_path):
    (tmp_path / "a").mkdir()
    for index in range(4):
        Image.fromarray(PIXELS[index].permute(1, 2, 0).numpy()).save(tmp_path / f"a/{index}.png")
    (tmp_path / "a/2.png").write_bytes(b"not an image")
    steps = transforms.Compose([transforms.Resize((4, 4)), transforms.PILToTensor()])
    dataset = ConcatDataset([ByHand(), ImageFolder(tmp_path, steps, torch.tensor)])
    loader = loader_of(dataset, [1, 1], on_error="skip", with_info=True, negatives=Negatives(1))
    loader.replace([1, 10], PIXELS[[7, 8]], 0, before_transform=False)
    wanted = {i: dataset[i][0] for i in range(13) if i != 11} | {1: PIXELS[7], 10: PIXELS[8]}
    seen = set()
    for (images, _), (negatives, _), info in (item for _ in range(2) for item in loader):
        indices = info.indices.tolist() + info.negative_indices[:, 0].tolist()
        assert torch.equal(
            torch.cat([images, negatives[:, 0]]), torch.stack([*map(wanted.get, indices)])
        )
        seen.update(info.indices.tolist())
    assert seen == set(wanted) and hows(loader)["Resize"].startswith("fused")


def test_a_part_that_is_declared_deterministic_is_still_cached():
    by_hand = ByHand()
    dataset = ConcatDataset([stored(), TransformedDataset(by_hand, torch.neg, deterministic=True)])
    loader = loader_of(dataset, [1, 2], cache="8MB")
    ours = [list(loader), list(loader)]
    assert sorted(by_hand.reads) == list(range(9))
    theirs = loader_of(dataset, [1, 2], TorchLoader)
    assert_same(ours, [list(theirs), list(theirs)])


@pytest.mark.parametrize("packs", [False, True])
def test_text_from_files_and_from_a_list(tmp_path, packs):
    documents = [list(range(n, n + 1 + n % 7)) for n in range(40)]
    pq.write_table(pa.table({"ids": documents}), tmp_path / "text.parquet")

    def epochs(kind):
        files = FileDataset(tmp_path / "text.parquet")
        parts = [files, [{"ids": files[index]["ids"] + 100} for index in range(20)]]
        if packs:
            parts = [PackedDataset(part, 8, field="ids") for part in parts]
        options = {} if packs else {"collate_fn": PadCollate()}
        loader, batches = loader_of(ConcatDataset(parts), [2, 1], kind, **options), []
        for epoch in range(2):
            for part in parts if packs else ():
                part.set_epoch(epoch)
            batches += loader
        return batches, loader

    ours, loader = epochs(DataLoader)
    assert_same(ours, epochs(TorchLoader)[0])
    assert loader.report().path == "partly fused"
