"""`BlockShuffleSampler`."""

import pickle
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from helpers import (
    Drawing,
    Numbers,
    TorchLoader,
    assert_same,
    flat,
    numbers,
    rows,
    run_ranks,
    through_a_file,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from liveloader import BlockShuffleSampler, DataLoader, FileDataset, TransformedDataset, clone
from liveloader._loader.control import TrainerLoader
from liveloader._plan.batchers import Holes
from liveloader._samplers.block_dealing import deal
from liveloader._samplers.block_shares import Pieces, Shares, ShuffledLine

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
    firsts = np.unique(blocks, return_index=True)[1]
    lasts = len(blocks) - 1 - np.unique(blocks[::-1], return_index=True)[1]
    return max(np.sum((firsts <= now) & (now <= lasts)) for now in firsts)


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


@pytest.mark.parametrize("by_rank", [False, True])
def test_the_sampler_resumes_by_itself(dataset, by_rank):
    sampler, other = seeded(dataset, by_rank=by_rank), seeded(dataset, 1, by_rank=by_rank)
    iterator = iter(sampler)
    next(iterator)
    other.load_state_dict(through_a_file(sampler.state_dict()))
    other = pickle.loads(pickle.dumps(other))
    assert (list(other), list(other)) == (list(iterator), list(sampler))


# by_rank=True


class Blocked(TensorDataset):
    """Sample i is (i,), in blocks of the given sizes."""

    def __init__(self, sizes):
        super().__init__(torch.arange(sum(sizes)))
        self.sizes, self.block_of = np.array(sizes), np.repeat(np.arange(len(sizes)), sizes)

    def _block_sizes(self):
        return self.sizes


def by_rank(dataset, world_size, size, state=None, blocks_open=8, kind=DataLoader, **options):
    """The loaders of all ranks."""
    options, loaders = {"seed": 0, "with_info": True, **options}, []
    for rank in range(world_size):
        sampler = BlockShuffleSampler(dataset, blocks_open=blocks_open, by_rank=True)
        loaders.append(
            kind(dataset, size, sampler=sampler, distributed=(rank, world_size), **options)
        )
        if state is not None:
            loaders[-1].load_state_dict(state)
    return loaders


def take(iterators, count=None):
    """The infos of some steps, in which all ranks must have batches of one size."""
    steps = [[item[-1] for item in step] for step in islice(zip(*iterators, strict=True), count)]
    assert all(len({len(info.indices) for info in step}) == 1 for step in steps)
    return steps


def real(steps):
    return [index for step in steps for info in step for index in info.indices[info.mask].tolist()]


def common_state(loaders):
    first, *others = (loader.state_dict() for loader in loaders)
    for other in others:
        assert_same(other, first)
    return through_a_file(first)


def blocks_read(dataset, steps):
    """For each rank, the block of each row that it has read."""
    ranks = zip(*steps, strict=True)
    return [dataset.block_of[torch.cat([info.indices for info in own]).numpy()] for own in ranks]


def overhead(dataset, steps):
    """The rows in the blocks of the rank that touches most, over its share of those that came."""
    touched = [dataset.sizes[np.unique(blocks)].sum() for blocks in blocks_read(dataset, steps)]
    return max(touched) * len(touched) / len(real(steps))


LAYOUTS = {
    "equal": lambda rng: [41] * 200,
    "uniform": lambda rng: rng.integers(1, 80, 200),
    "log-normal": lambda rng: np.ceil(rng.lognormal(3.2, 1, 200)).astype(int),
    "two sizes": lambda rng: rng.choice([10, 250], 200, p=[0.9, 0.1]),
}


@pytest.mark.parametrize("kind", [DataLoader, TrainerLoader])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rank_reads_its_share_of_the_blocks(layout, kind):
    for seed in range(2):
        dataset = Blocked(LAYOUTS[layout](np.random.default_rng(seed)))
        loaders = by_rank(dataset, 8, 64, seed=seed, kind=kind, pad_last=not seed)
        (length,), steps = {len(loader) for loader in loaders}, take(loaders)
        assert sorted(real(steps)) == list(range(len(dataset)))
        assert len(steps) == length == -(-len(dataset) // 512)
        assert overhead(dataset, steps) <= 1.2
        assert all(4 <= most_open(blocks) <= 8 for blocks in blocks_read(dataset, steps))
        masks = torch.cat([info.mask for info in steps[-1]]).tolist()
        assert kind is DataLoader or masks == sorted(masks, reverse=True)  # as Accelerate needs


def test_ranks_split_blocks_if_there_are_too_few():
    dataset = Blocked([300, 300, 200])
    steps = take(by_rank(dataset, 8, 10))
    assert sorted(real(steps)) == list(range(800))
    assert [len(set(blocks)) for blocks in blocks_read(dataset, steps)] == [1] * 8
    assert np.mean(np.abs(np.diff(real(steps))) == 1) < 0.03
    assert sorted(real(take(by_rank(Blocked([2, 1]), 8, 10)))) == [0, 1, 2]
    assert take(by_rank(Blocked([0]), 2, 10)) == []


def test_every_row_is_as_likely_at_every_place():
    sampler = BlockShuffleSampler(Blocked([7, 7]), by_rank=True)
    counts = np.zeros((14, 14))
    for _ in range(140):
        counts[list(sampler), np.arange(14)] += 1
    assert stats.chisquare(counts[:7].ravel(), ddof=6).pvalue > 0.001


def test_resuming_again_and_again_keeps_the_ranks_to_their_blocks():
    dataset, state, seen = Blocked([40] * 400), None, []
    for world_size, size, count in (8, 50, 5), (3, 70, 7), (5, 99, 4), (1, 300, 5), (8, 60, 3):
        iterators = list(map(iter, loaders := by_rank(dataset, world_size, size, state)))
        seen += real(take(iterators, count))
        state, rest = common_state(loaders), take(iterators)
        assert sorted(seen + real(rest)) == list(range(len(dataset)))
        read = blocks_read(dataset, rest)
        assert all(most_open(blocks) <= 8 for blocks in read)
        assert sum(len(set(b)) for b in read) < len(set(np.concatenate(read))) + 2 * world_size
        assert len(state["progress"]["order"]["runs"]) < 200
    assert real(take(by_rank(dataset, 8, 60, state))) == real(rest)


def test_exclusions_leave_the_steps_full_and_the_ranks_to_their_blocks():
    dataset, rng = Blocked([40] * 200), np.random.default_rng(0)
    loaders, excluded = by_rank(dataset, 8, 64), set(range(0, 8000, 9)) | set(range(4000, 4400))
    for loader in loaders:
        loader.exclude(sorted(excluded))
    iterators, steps = list(map(iter, loaders)), []
    while step := take(iterators, 1):
        assert excluded.isdisjoint(real(step))
        steps += step
        more = rng.integers(0, 8000, 5).tolist()
        excluded |= set(more)
        for loader in loaders:
            loader.exclude(more)
    assert len(real(steps[:-1])) == 512 * (len(steps) - 1)
    assert len(set(real(steps))) == len(real(steps))
    assert excluded | set(real(steps)) == set(range(8000))
    assert max(len(set(blocks)) for blocks in blocks_read(dataset, steps)) <= 1.2 * 190 / 8


@given(st.data())
@settings(max_examples=25)
def test_shares_against_a_list_of_their_rows(data):
    sizes = np.array(data.draw(st.lists(st.integers(1, 20), min_size=1, max_size=20)))
    line, total, blocks_open = ShuffledLine(sizes, 0), sizes.sum(), data.draw(st.integers(1, 9))
    everything = np.arange(total)
    assert line.places_of(line.rows_in(everything)).tolist() == everything.tolist()
    pieces, left = Pieces(line.edges[:-1], line.edges[1:], np.full(len(sizes), -1)), set(everything)
    for world_size in data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)):
        excluded = data.draw(st.sets(st.integers(0, total - 1)))
        quotas = np.bincount(np.arange(len(left - excluded)) % world_size, minlength=world_size)
        runs = deal(line, pieces, Holes(None, np.array(list(excluded), int)), quotas)
        shares = Shares(line, runs, world_size, blocks_open)
        places = shares.places_at(np.arange(len(left)))
        assert sorted(places) == sorted(left)
        assert shares.slots_of(everything).tolist() == places.argsort().tolist()
        assert [len(set(own) - excluded) for own in np.split(places, shares.bounds[1:-1])] == [
            *quotas
        ]
        heads = [data.draw(st.integers(*ends)) for ends in pairwise(shares.bounds.tolist())]
        pieces = shares.rest(np.array(heads))
        left = {
            p for head, end in zip(heads, shares.bounds[1:], strict=True) for p in places[head:end]
        }


def test_a_window_of_billions_of_rows():
    line = ShuffledLine(np.array([3 << 38, 1 << 39, 12345, 7 << 36]), 0)
    shares = Shares(line, np.array([[0, line.edges[-1], 1]]), 1, 8)
    slots = np.arange(1000) + line.edges[-1] // 3
    rows = line.rows_in(shares.places_at(slots))
    assert shares.slots_of(line.places_of(rows)).tolist() == slots.tolist()


def test_a_rank_of_a_thousand_computes_its_own_rows_only(monkeypatch):
    class Huge(Numbers):
        def _block_sizes(self):
            return np.full(50_000, self.count // 50_000)

    asked, rows_in = [], ShuffledLine.rows_in
    monkeypatch.setattr(ShuffledLine, "rows_in", lambda *a: asked.append(len(a[1])) or rows_in(*a))
    sampler = BlockShuffleSampler(dataset := Huge(5 * 10**10), by_rank=True)
    loader = DataLoader(dataset, 32, sampler=sampler, seed=0, distributed=(700, 1000))
    assert len(set(flat(islice(loader, 10)))) == 320 and sum(asked) <= 4096
    assert len(pickle.dumps(loader.state_dict())) < 60_000


def test_augmentation_is_the_same_on_any_world_size():
    def draws(*loaders):
        return sorted(rows(batch for loader in loaders for batch, _ in loader))

    assert draws(*by_rank(Drawing(24), 1, 5)) == draws(*by_rank(Drawing(24), 3, 2))


def test_by_rank_on_one_rank_and_in_torchs_loader(dataset):
    wrapped = Subset(ConcatDataset([TransformedDataset(dataset)] * 2), range(100, 100 + TOTAL))
    epochs = []
    for kind, options in (TorchLoader, {}), (DataLoader, {"in_order": False}):
        sampler = seeded(wrapped, blocks_open=2, by_rank=True)
        loader = kind(wrapped, 16, sampler=sampler, num_workers=2, **options)
        epochs.append([values(loader), values(clone(loader, batch_size=5))])
    (first, second), ours = epochs
    assert [first, second] == ours and first != second and sorted(first) == list(range(TOTAL))


def test_by_rank_resumes_without_a_seed_or_ranks(dataset):
    loader = DataLoader(dataset, 16, sampler=seeded(dataset, by_rank=True))
    next(iterator := iter(loader))
    resumed = DataLoader(dataset, 5, sampler=seeded(dataset, 1, by_rank=True))
    resumed.load_state_dict(state := through_a_file(loader.state_dict()))
    assert (values(resumed), values(resumed)) == (values(iterator), values(loader))
    with pytest.raises(ValueError, match=r"by_rank=True.*same shuffle or sampler"):
        DataLoader(dataset, sampler=seeded(dataset)).load_state_dict(state)
    next(iter(sampler := seeded(dataset, by_rank=True)))
    with pytest.raises(ValueError, match="with by_rank=True"):
        seeded(dataset).load_state_dict(sampler.state_dict())
    with pytest.raises(TypeError, match="by_rank should be True or False, but got 3"):
        BlockShuffleSampler(dataset, by_rank=3)


def test_the_order_by_rank_is_a_stored_format(dataset):
    steps = take(by_rank(dataset, 2, 4, blocks_open=3), 1)
    assert real(steps) == [174, 154, 3, 162, 265, 115, 260, 121]


def test_batches_are_put_back_across_a_limited_number_of_changes(monkeypatch):
    monkeypatch.setattr("liveloader._samplers.block_rank_order._KEPT_STRETCHES", 2)
    (loader,), infos = by_rank(Blocked([30, 30]), 1, 1), []
    for _, info in islice(iterator := iter(loader), 8):
        infos.append(info)
        loader.batch_size += 1
    with pytest.raises(ValueError, match="more recent info"):
        loader.put_back(infos[1])
    with pytest.raises(ValueError, match="more recent info"):
        loader.state_dict(after=infos[1])
    loader.put_back(infos[-3])
    assert sorted(real([infos[:-3], *take([iterator])])) == list(range(60))


@pytest.mark.slow
def test_by_rank_in_a_process_group(tmp_path):
    script = """
        import pytest, torch, torch.distributed as dist
        from helpers import TorchLoader, assert_same, flat, numbers
        from liveloader import BlockShuffleSampler, DataLoader
        from trainers import everyones

        dist.init_process_group("gloo")
        torch.manual_seed(rank := dist.get_rank())
        dataset = numbers(4 * 4096)

        def make(**options):
            sampler = BlockShuffleSampler(dataset, by_rank=True, **options)
            return DataLoader(dataset, 1024, sampler=sampler, distributed=True)

        loader = make(generator=torch.Generator().manual_seed(rank))
        own = flat([next(iterator := iter(loader))])
        assert len({index // 4096 for index in own}) == 2
        loader.exclude(gone := sorted(set(range(4 * 4096)) - set(seen := everyones(own)))[:2048])
        loader.sync()
        resumed = make()
        resumed.load_state_dict(everyones([loader.state_dict()])[1])
        assert flat(resumed) == (rest := flat(iterator)) and len(rest) == 6 * 1024
        assert sorted(seen + gone + everyones(rest)) == list(range(4 * 4096))
        with pytest.raises(RuntimeError, match="ranks differ in blocks_open"):
            iter(make(blocks_open=1 + rank))
        with pytest.warns(UserWarning, match="by_rank=True has no effect"):
            assert len(flat(TorchLoader(dataset, 4096, sampler=loader.sampler))) == 4 * 4096
        dist.destroy_process_group()
    """
    run_ranks(tmp_path, script)
