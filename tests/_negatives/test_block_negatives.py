"""Negatives and substitutes from the open blocks, against what a plain loop finds in them."""

import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import Numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import ConcatDataset, StackDataset, Subset

from liveloader import BlockShuffleSampler, DataLoader, FileDataset, Negatives, TransformedDataset
from liveloader._files.on_demand.table import OnDemandTable

ROWS = 10
"""Of each block."""


def in_blocks(dataset):
    """Each part of a concatenation is a block."""
    starts = range(0, len(dataset), ROWS)
    return ConcatDataset(
        [Subset(type(dataset)(**rows_of(dataset, s)), range(ROWS)) for s in starts]
    )


def rows_of(dataset, start):
    return {name: column[start : start + ROWS] for name, column in dataset.datasets.items()}


def table(**columns):
    return in_blocks(StackDataset(**{name: torch.tensor(c) for name, c in columns.items()}))


def loader_of(dataset, size, negatives, blocks_open=2, by_rank=True, **options):
    sampler = BlockShuffleSampler(dataset, blocks_open=blocks_open, by_rank=by_rank)
    options = {"seed": 0, "negatives": negatives, "with_info": True, **options}
    return DataLoader(dataset, size, sampler=sampler, **options)


def blocks_in(indices):
    return set((torch.as_tensor(indices) // ROWS).flatten().tolist())


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(0, 4))
@settings(max_examples=10)
def test_any_rules_give_the_valid_rows_of_the_open_blocks_with_their_chances(flags, seed):
    differ, unseen, weighted, distinct, shared, is_picked = flags
    rng = np.random.default_rng(seed)
    labels, users, items = rng.integers(0, [[4], [20], [40]], (3, 80))
    weights = rng.integers(0, 4, 80) if weighted else np.ones(80)
    stored = rng.permutation(80) if is_picked else np.arange(80)
    dataset = Subset(table(label=labels, user=users, item=items), stored)
    labels, users, items = labels[stored], users[stored], items[stored]
    negatives = Negatives(
        2 if distinct else 400,
        weights=weights if weighted else None,
        shared=shared,
        replacement=not distinct,
        differ="label" if differ else None,
        unseen=("user", "item") if unseen else None,
    )
    # A batch is one window.
    loader = loader_of(dataset, 20, negatives, distributed=(1, 2))
    for _, others, info in loader:
        anchors, drawn = info.indices.numpy(), info.negative_indices.numpy()
        is_open = np.isin(stored // ROWS, stored[anchors] // ROWS)
        assert is_open.sum() == 20 and others["label"].tolist() == labels[drawn].tolist()
        for place, anchor in enumerate(anchors):
            is_valid = np.arange(80) != anchor
            is_valid &= (labels != labels[anchor]) | (not differ)
            is_valid &= ~np.isin(items, items[users == users[anchor]]) | (not unseen)
            chances = weights * is_open * (is_valid | shared)
            chances = chances / chances.sum()
            own = drawn if shared else drawn[place]
            log_q = info.negative_log_q if shared else info.negative_log_q[place]
            np.testing.assert_allclose(log_q.exp(), chances[own], rtol=1e-5)
            assert info.negative_mask[place].tolist() == is_valid[own].tolist()
            if not distinct:
                counts = np.bincount(own, minlength=80)[chances > 0]
                assert stats.chisquare(counts, 400 * chances[chances > 0]).pvalue > 1e-6
        labels[changed := rng.permutation(80)[:20]] = 9
        loader.relabel(changed, 9)


def test_exclusions_and_a_batch_across_two_windows():
    loader = loader_of(table(row=range(40)), 15, Negatives(500))
    iterator = iter(loader)
    first = next(iterator)[-1]
    assert len(blocks_in(first.negative_indices)) == 2
    loader.exclude(first.indices)
    second = next(iterator)[-1]
    assert set(second.negative_indices.flatten().tolist()) == set(range(40)) - set(
        first.indices.tolist()
    )
    np.testing.assert_allclose(second.negative_log_q.exp(), 1 / 24, rtol=1e-5)


def test_another_source_is_drawn_from_whole():
    negatives = Negatives(200, source=table(row=range(60)))
    info = next(iter(loader_of(table(row=range(40)), 10, negatives, blocks_open=1)))[-1]
    assert len(blocks_in(info.negative_indices)) == 6


def test_a_window_without_a_valid_negative_reaches_further():
    negatives = Negatives(100, differ="label")
    infos = [item[-1] for item in loader_of(table(label=np.arange(60) // 10), 10, negatives, 1)]
    for place, info in enumerate(infos):
        near = [infos[n].indices[0] for n in (place - 1, place + 1) if 0 <= n < 6]
        assert blocks_in(info.negative_indices) == blocks_in(near)
        np.testing.assert_allclose(info.negative_log_q.exp(), 0.1 / len(near), rtol=1e-5)
    for *_, info in loader_of(table(label=[0] * 59 + [1]), 10, negatives, 1):
        assert (info.negative_indices[info.indices != 59] == 59).all()
    with pytest.raises(ValueError, match="No valid negative exists"):
        next(iter(loader_of(table(label=[0] * 60), 10, negatives, 1)))


@pytest.mark.parametrize("negatives", [None, Negatives(3)])
@pytest.mark.parametrize("bad", [range(0, 4096 * 4, 3), range(4096)])
def test_substitutes_come_from_the_open_blocks_unless_all_are_bad(bad, negatives):
    options = {"on_error": "substitute", "max_errors": 10**6}
    loader = loader_of(Numbers(4096 * 4, bad), 4, negatives, 1, distributed=(0, 1024), **options)
    for rank in range(0, 1024, 256):
        loader.distributed = rank, 1024
        loader.set_epoch(0)
        *_, info = next(iter(loader))
        read = info.indices.tolist() + (
            [] if negatives is None else info.negative_indices.flatten().tolist()
        )
        assert not any(index in bad for index in read)
        assert len(bad) == 4096 or len({index // 4096 for index in read}) == 1
        loader.close()


def test_a_dropped_iterator_is_freed_after_it_ran_out_of_spares():
    loader = DataLoader(Numbers(900, range(899)), 1, on_error="substitute", max_errors=9)
    gc.disable()
    try:
        next(iterator := iter(loader))
        reference, iterator = weakref.ref(iterator), None
        assert reference() is None
    finally:
        gc.enable()


# Files that are fetched on demand


@pytest.fixture
def fetched(monkeypatch):
    """The blocks that have been read."""
    blocks, gather, sample = set(), OnDemandTable.gather, OnDemandTable.sample

    def noting(read):
        return lambda table, rows, *rest: blocks.update(blocks_in(rows)) or read(table, rows, *rest)

    monkeypatch.setattr(OnDemandTable, "gather", noting(gather))
    monkeypatch.setattr(OnDemandTable, "sample", noting(sample))
    return blocks


def on_demand(folder, labels):
    for start in range(0, len(labels), ROWS):
        rows = np.arange(start, start + ROWS)
        np.savez(folder / f"{start}.npz", row=rows, label=labels[rows], user=rows % 17)
    return FileDataset(folder, cache_size="100MB")


@pytest.mark.parametrize("by_rank", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_only_the_open_blocks_are_read(tmp_path, fetched, by_rank, is_wrapped):
    dataset = on_demand(tmp_path, labels := np.arange(120) % 3)
    if is_wrapped:
        parts = (
            Subset(TransformedDataset(dataset), range(60)),
            Subset(dataset, torch.arange(60, 120)),
        )
        dataset = ConcatDataset(parts)
    negatives = Negatives(100, differ="label", fields=["row", "label"])
    loader = loader_of(dataset, 10, negatives, by_rank=by_rank)
    for step, (batch, others, info) in enumerate(loader):
        assert fetched == blocks_in(info.negative_indices) and len(fetched) == 2
        assert others["label"].tolist() == labels[others["row"]].tolist()
        assert (others["label"] != batch["label"][:, None]).all()
        valid = np.isin(np.arange(120) // ROWS, [*fetched]) & (
            labels != batch["label"][:, None].numpy()
        )
        np.testing.assert_allclose(info.negative_log_q[:, 0].exp(), 1 / valid.sum(1), rtol=1e-5)
        loader.relabel(range(step, 120, 12), 7)
        labels[step::12] = 7
        fetched.clear()


def test_the_samplers_dataset_tells_of_files_that_the_loaders_hides(tmp_path):
    class Wrapper(Numbers):
        def __getitem__(self, index):
            return files[index]["row"]

    sampler = BlockShuffleSampler(files := on_demand(tmp_path, np.arange(120)), blocks_open=2)
    _, others = next(iter(DataLoader(Wrapper(120), 4, sampler=sampler, negatives=Negatives(20))))
    assert len(blocks_in(others)) == 2


def test_unseen_scans_the_files_once(tmp_path, fetched):
    dataset = on_demand(tmp_path, np.arange(120))
    loader = loader_of(dataset, 10, Negatives(50, unseen=("user", "label")))
    for epoch in range(2):
        fetched.clear()
        batch, others, _ = next(iter(loader))
        assert len(fetched) == (2 if epoch else 12)
        assert (others["user"] != batch["user"][:, None]).all()


def test_no_far_block_is_fetched_for_a_negative(tmp_path, fetched):
    dataset, negatives = on_demand(tmp_path, np.zeros(120, int)), Negatives(2, differ="label")
    with pytest.raises(ValueError, match=r"open blocks hold 0 of the 2.*Raise blocks_open"):
        next(iter(loader_of(dataset, 10, negatives, by_rank=False)))
    assert len(fetched) == 4


def test_a_full_shuffle_still_draws_from_all_files(tmp_path):
    dataset = on_demand(tmp_path, np.arange(120) // ROWS)
    batch, others = next(
        iter(DataLoader(dataset, 4, True, negatives=Negatives(99, differ="label")))
    )
    assert (
        len(blocks_in(others["row"])) == 12 and (others["label"] != batch["label"][:, None]).all()
    )


def test_a_substitute_fetches_no_block(tmp_path, fetched):
    def checked(sample):
        if sample["label"] == 0:
            raise ValueError("a broken sample")
        return sample

    dataset = TransformedDataset(on_demand(tmp_path, np.arange(120) % 3), checked)
    for batch, _ in loader_of(dataset, 20, None, by_rank=False, on_error="substitute"):
        assert len(fetched) == 2 and len(batch["row"]) == 20 and batch["label"].all()
        fetched.clear()
