"""`BlockShuffleSampler`."""

import numpy as np
import pytest
import torch
from helpers import TorchLoader, flat, numbers, through_a_file
from torch.utils.data import ConcatDataset, Subset

from liveloader import BlockShuffleSampler, DataLoader, FileDataset, TransformedDataset, clone

SIZES = [30, 0, 1, 50, 20, 7, 40, 33, 19, 60, 25]
TOTAL = sum(SIZES)


@pytest.fixture
def dataset(tmp_path):
    for number, part in enumerate(np.split(np.arange(TOTAL), np.cumsum(SIZES)[:-1])):
        np.save(tmp_path / f"{number}.npy", part)
    return FileDataset(tmp_path)


def values(batches):
    return [number for batch in batches for number in batch.tolist()]


def most_open(blocks):
    """The most blocks that are between their first and last use at once."""
    last = {block: place for place, block in enumerate(blocks)}
    return max(len({b for b in blocks[: now + 1] if last[b] >= now}) for now in range(len(blocks)))


def seeded(dataset, seed=0, **options):
    return BlockShuffleSampler(dataset, generator=torch.Generator().manual_seed(seed), **options)


@pytest.mark.parametrize("blocks_open", [1, 3, 100])
def test_each_row_once_from_few_blocks(dataset, blocks_open):
    sampler = BlockShuffleSampler(dataset, blocks_open=blocks_open)
    first, second = list(sampler), list(sampler)
    assert sorted(first) == list(range(len(sampler))) and first != second
    opened = most_open([dataset.locate(index)[0] for index in first])
    assert min(blocks_open, 9) <= opened <= blocks_open
    assert np.mean(np.diff(first) == 1) < 0.15


def test_through_wrappers(dataset):
    picked = Subset(TransformedDataset(dataset), torch.randperm(TOTAL)[:200])
    wrapped = Subset(ConcatDataset([picked, Subset(dataset, [])]), range(199, -1, -1))
    order = list(BlockShuffleSampler(wrapped, blocks_open=2))
    assert sorted(order) == list(range(200))
    assert most_open([dataset.locate(wrapped[index])[0] for index in order]) == 2


def test_large_files_and_other_datasets_are_cut_up(tmp_path, monkeypatch):
    monkeypatch.setattr("liveloader._files.table._BLOCK_BYTES", 8 * 4200)
    np.save(tmp_path / "a.npy", np.arange(3 * 4096))
    for dataset in (FileDataset(tmp_path), numbers(3 * 4096)):
        order = np.array(list(BlockShuffleSampler(dataset, blocks_open=1)))
        blocks = order.reshape(3, -1) // 4096
        assert (blocks == blocks[:, :1]).all() and len(set(order)) == len(dataset)
    assert flat(DataLoader(numbers(0), sampler=BlockShuffleSampler(numbers(0)))) == []


def test_our_loader_gives_torchs_order(dataset):
    for sampler_of in (seeded, BlockShuffleSampler):
        epochs = []
        for kind in (DataLoader, TorchLoader):
            torch.manual_seed(0)
            loader = kind(dataset, 16, sampler=sampler_of(dataset), num_workers=2)
            epochs.append([values(loader), values(loader)])
        assert epochs[0] == epochs[1]


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("steps", [0, 1, 7, 18])
def test_resume_with_edits_and_another_batch_size(dataset, seed, steps):
    loader = DataLoader(dataset, 16, sampler=seeded(dataset, blocks_open=3), seed=seed)
    iterator = iter(loader)
    seen = values(next(iterator) for _ in range(steps))
    loader.exclude(excluded := sorted(set(range(0, TOTAL, 3)) - set(seen)))
    resumed = DataLoader(dataset, 5, sampler=seeded(dataset, int(steps > 0), blocks_open=3))
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    promised, rest = len(loader), list(iterator)
    assert promised == steps + len(rest)
    assert sorted(seen + values(rest) + excluded) == list(range(TOTAL))
    assert not rest or values(resumed) == values(rest)
    assert values(clone(loader, batch_size=3)) == values(resumed) == values(loader)


def test_a_state_of_other_blocks_is_refused(dataset):
    loader = DataLoader(dataset, 16, sampler=seeded(dataset, blocks_open=3))
    next(iter(loader))
    with pytest.raises(ValueError, match="blocks_open=3"):
        DataLoader(dataset, sampler=seeded(dataset)).load_state_dict(loader.state_dict())


def test_the_order_is_a_stored_format(dataset):
    loader = DataLoader(dataset, 6, sampler=BlockShuffleSampler(dataset, blocks_open=3), seed=0)
    assert next(iter(loader)).tolist() == [1, 9, 25, 11, 10, 8]


def test_the_sampler_resumes_by_itself(dataset):
    sampler, other = seeded(dataset), seeded(dataset, 1)
    iterator = iter(sampler)
    next(iterator)
    other.load_state_dict(through_a_file(sampler.state_dict()))
    assert (list(other), list(other)) == (list(iterator), list(sampler))
