"""`BudgetSampler` in torch's loader and in ours, and `loader.budget`."""

import io
import itertools
import math
import pickle
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from budgets import Tokens, budgeted, cost, indices, measured, text_lengths
from helpers import TorchLoader, numbers, seed_all, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from liveloader import (
    BudgetSampler,
    CannotClone,
    DataLoader,
    FileDataset,
    PadCollate,
    TransformedDataset,
    clone,
    upgrade,
)

LENGTHS = text_lengths(600)
ALL = list(range(len(LENGTHS)))


def sampler_of(lengths, budget, **options):
    return BudgetSampler(range(len(lengths)), budget, lengths=lengths, **options)


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def on_ranks(world_size, budget, lengths=LENGTHS, sampling=(), **options):
    options = {"seed": 0, "with_info": True, **options}
    shards = [(rank, world_size) for rank in range(world_size)]
    return [budgeted(lengths, budget, sampling, distributed=s, **options) for s in shards]


def real(steps):
    """The indices of all ranks' rows that are no padding."""
    return [i for step in steps for _, info in step for i in info.indices[info.mask].tolist()]


# As a sampler of torch's


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 300), max_size=150)
    | st.lists(st.floats(0, 300, allow_subnormal=True), max_size=60),
    spare=st.sampled_from([0, 0.1, 100, 5000]),
    max_samples=st.none() | st.integers(1, 9),
    multiple_of=st.sampled_from([1, 1, 7, 64]),
    num_shapes=st.none() | st.integers(2, 5),
    shuffle=st.booleans(),
)
def test_any_lengths_come_once_within_all_limits(
    lengths, spare, max_samples, multiple_of, num_shapes, shuffle
):
    def rounded(length):
        return length if multiple_of == 1 else math.ceil(length / multiple_of) * multiple_of

    budget = rounded(max([1, *lengths])) + spare
    options = {"max_samples": max_samples, "multiple_of": multiple_of, "num_shapes": num_shapes}
    sampler = sampler_of(lengths, budget, shuffle=shuffle, **options)
    batches = list(sampler)
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
    assert len(batches) == len(sampler) == len(list(sampler))
    for batch in batches:
        longest = max(lengths[index] for index in batch)
        assert (
            len(batch) * rounded(longest) <= len(batch) * sampler.padded_length(longest) <= budget
        )
        assert len(batch) <= (max_samples or math.inf)


def test_padding_is_small_and_budgets_are_full_while_batches_differ_each_epoch():
    lengths = text_lengths(20_000, 2048)
    sampler = sampler_of(lengths, 8192)
    first, second = list(sampler), list(sampler)
    padded = sum(len(batch) * lengths[batch].max() for batch in first)
    assert lengths.sum() / padded > 0.97
    assert padded / (8192 * len(first)) > 0.95
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.05 * len(first)
    # No part of an epoch has mostly long batches, or mostly short ones.
    longest = np.log([lengths[batch].max() for batch in first])
    assert abs(np.corrcoef(longest, np.arange(len(first)))[0, 1]) < 0.1


def test_without_shuffling_the_longest_come_first_and_nothing_is_drawn():
    state = torch.get_rng_state()
    sampler = sampler_of([3, 9, 1, 9, 4, 1], 18, shuffle=False)
    assert list(sampler) == list(sampler) == [[1, 3], [4, 0, 2, 5]]
    assert torch.equal(state, torch.get_rng_state())


def test_seconds_are_not_rounded():
    assert sorted(map(len, sampler_of([0.25] * 10 + [2.5] * 4, 5.0))) == [2, 2, 10]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("has_generator", [False, True])
def test_our_loader_gives_what_torchs_does(num_workers, has_generator):
    def two_epochs(kind):
        seed_all()
        generator = torch.Generator().manual_seed(3) if has_generator else None
        sampler = sampler_of(LENGTHS, 4096, generator=generator)
        loader = kind(
            Tokens(LENGTHS), batch_sampler=sampler, collate_fn=measured, num_workers=num_workers
        )
        return len(loader), list(loader), list(loader), torch.rand(()).item()

    assert two_epochs(DataLoader) == two_epochs(TorchLoader)


def test_it_serves_as_the_sampler_of_a_dataset_that_takes_lists():
    sampler = sampler_of(LENGTHS, 4096, shuffle=False)
    loader = DataLoader(numbers(len(LENGTHS)), batch_size=None, sampler=sampler)
    assert [batch[0].tolist() for batch in loader] == list(sampler)


def test_a_subclass_with_its_own_iter_is_iterated():
    class Reversed(BudgetSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    sampler = Reversed(ALL, 4096, lengths=LENGTHS, shuffle=False)
    loader = DataLoader(ALL, batch_sampler=sampler, collate_fn=list)
    assert list(loader) == list(sampler)
    with pytest.raises(ValueError, match="Assign the BudgetSampler's own budget"):
        loader.budget = 2048


def test_the_seeded_stream_stays_the_same():
    """Saved states rely on it."""
    lengths = np.arange(3000) * 7919 % 997 // 3
    loader = DataLoader(
        range(3000), batch_sampler=sampler_of(lengths, 4000), collate_fn=list, seed=1
    )
    assert zlib.crc32(repr(list(loader)).encode()) == 4257753310


def test_planning_takes_under_40_bytes_a_row():
    lengths = text_lengths(1_000_000)
    tracemalloc.start()
    try:
        sampler = sampler_of(lengths, 8192)
        next(iter(DataLoader(range(len(lengths)), batch_sampler=sampler, collate_fn=len)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * len(lengths)


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([1, 101, 200], {}, ValueError, "index 2 has a length of 200.*budget=100.*longest of 2"),
        ([1, 99, 2], {"multiple_of": 8}, ValueError, "index 1 .* 99, or 104 with multiple_of"),
        ([1, -2, 3], {}, ValueError, "index 1 is -2"),
        ([1, 2, math.nan], {}, ValueError, "index 2 is nan"),
        ([math.inf, 2, 3], {}, ValueError, "index 0 is inf"),
        ([1, 2], {}, ValueError, "3 samples, but has 2"),
        ([1, None, 3], {}, TypeError, "index 1 is None"),
        ([[1], [2, 3], [4]], {}, TypeError, r"index 0 is \[1\]"),
        (len, {}, TypeError, "sequence of numbers or the name of a column"),
        ("tokens", {}, ValueError, "'tokens' cannot be found without reading.*Pass lengths="),
        ([1, 2, 3], {"budget": 0}, ValueError, "budget=0"),
        ([1, 2, 3], {"budget": math.nan}, ValueError, "budget=nan"),
        ([1, 2, 3], {"budget": "8k"}, ValueError, "budget='8k'"),
        ([1, 2, 3], {"max_samples": 0}, ValueError, "max_samples=0"),
        ([1, 2, 3], {"multiple_of": 0.5}, ValueError, "multiple_of=0.5"),
        ([1, 2, 3], {"num_shapes": True}, ValueError, "num_shapes=True"),
        ([1, 2, 3], {"shuffle": None}, ValueError, "shuffle=None"),
        ([1, 2, 3], {"generator": 0}, TypeError, "torch.Generator"),
    ],
)
def test_bad_arguments_are_named(lengths, options, error, message):
    with pytest.raises(error, match=message):
        BudgetSampler(Tokens([1, 2, 3]), **{"budget": 100, **options}, lengths=lengths)


def test_a_loader_that_does_not_fit_is_refused():
    sampler = sampler_of(LENGTHS, 4096)
    with pytest.raises(ValueError, match="Pass it as batch_sampler="):
        DataLoader(ALL, sampler=sampler)
    with pytest.raises(ValueError, match=r"made for 600 samples.* has 5"):
        DataLoader(ALL[:5], batch_sampler=sampler)
    with pytest.raises(ValueError, match="num_shapes= to a BudgetSampler"):
        DataLoader(ALL, batch_sampler=sampler, pad_last=True)
    with pytest.raises(ValueError, match="Set budget instead"):
        DataLoader(ALL, batch_sampler=sampler).batch_size = 4


# Columns


@pytest.fixture
def files(tmp_path):
    for number, part in enumerate(np.array_split(np.array(ALL), 3)):
        tokens = [[int(index) + 1] * LENGTHS[index] for index in part]
        table = pa.table({"index": part, "input_ids": tokens, "seconds": LENGTHS[part] / 50})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    return FileDataset(tmp_path / "*.parquet")


def test_lengths_are_found_in_a_column_behind_any_wrappers(files):
    def unreadable(sample):
        raise AssertionError("a sample was read")

    in_memory = [{"input_ids": [0] * n, "seconds": n / 50} for n in (7, 900)]
    dataset = TransformedDataset(ConcatDataset([Subset(files, ALL[::-2]), in_memory]), unreadable)
    lengths = np.append(LENGTHS[::-2], [7, 900])
    for column, scale in ("input_ids", 1), ("seconds", 50):
        named = BudgetSampler(dataset, 4000 / scale, lengths=column, shuffle=False)
        assert list(named) == list(sampler_of(lengths / scale, 4000 / scale, shuffle=False))
    with pytest.raises(ValueError, match=r"named 'tokens'.* It has 'input_ids'"):
        BudgetSampler(files, 4000, lengths="tokens")


@pytest.mark.parametrize(("column", "budget"), [("input_ids", 2000), ("seconds", 40)])
def test_a_named_column_follows_replacements(files, column, budget):
    sampler = BudgetSampler(files, budget, lengths=column)
    loader = DataLoader(files, batch_sampler=sampler, collate_fn=measured)
    tokens, other = files[0]["input_ids"], int(LENGTHS.argmin())
    loader.replace([0], [np.resize(tokens, 1500)], "input_ids")
    loader.replace([other], [files[other] | {column: files[int(LENGTHS.argmax())][column]}])
    batches = list(loader)
    assert [(0, 1500)] in batches and max(map(cost, batches)) <= 2000
    assert [len(batch) for batch in batches if other in indices([batch])] in ([1], [2])


# A live budget


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "in_order": False}])
def test_a_new_budget_shows_in_the_next_batch(options):
    loader = budgeted(LENGTHS, 8192, **options)
    original, iterator = loader.batch_sampler, iter(loader)
    early = take(iterator, 5)
    loader.budget = 2048
    length, late = len(loader), list(iterator)
    assert max(map(cost, early)) > 7000 and 2000 < max(map(cost, late)) <= 2048
    assert sorted(indices(early + late)) == ALL
    assert length == len(early + late)
    assert (loader.budget, loader.batch_sampler.budget, original.budget) == (2048, 2048, 8192)
    assert len(loader) == len(list(loader)) == len(sampler_of(LENGTHS, 2048))


def test_a_budget_may_change_at_every_step():
    loader, batches = budgeted(LENGTHS, 1000), []
    for batch in loader:
        assert cost(batch) <= loader.budget
        batches.append(batch)
        loader.budget += 50
    assert sorted(indices(batches)) == ALL


def test_planning_again_goes_on_as_before():
    lengths = text_lengths(4000)
    plain, disturbed = (
        DataLoader(range(4000), batch_sampler=sampler_of(lengths, 3000), collate_fn=list, seed=0)
        for _ in range(2)
    )
    for step, (batch, same) in enumerate(zip(plain, disturbed, strict=True)):
        assert batch == same
        disturbed.budget = 3000 + step % 2 / 10


def test_the_samplers_own_budget_may_be_assigned():
    loader = budgeted(LENGTHS, 8192)
    iterator = iter(loader)
    next(iterator)
    loader.batch_sampler.budget = 1000
    assert loader.budget == 1000 and max(map(cost, iterator)) <= 1000


@pytest.mark.parametrize("budget", [LENGTHS.max() - 1, 0, -1, math.nan, None, True])
def test_a_refused_budget_changes_nothing(budget):
    loader, twin = (budgeted(LENGTHS, 4096, seed=0) for _ in range(2))
    iterator = iter(loader)
    first = next(iterator)
    with pytest.raises(ValueError, match=f"index {LENGTHS.argmax()} has|positive number"):
        loader.budget = budget
    assert loader.budget == 4096 and [first, *iterator] == list(twin)


def test_other_loaders_have_no_budget_and_a_subclass_may_use_the_name():
    class Own(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.budget = "mine"

    loader = DataLoader(ALL, 4)
    with pytest.raises(ValueError, match="needs batch_sampler=BudgetSampler"):
        loader.budget = 100
    assert (loader.budget, Own(ALL).budget) == (None, "mine")


# Edits


def test_batches_fill_up_over_exclusions_and_reverted_samples_still_come():
    loader = budgeted(LENGTHS, 2048)
    loader.exclude(ALL[::2])
    assert len(loader) <= len(sampler_of(LENGTHS[1::2], 2048)) + 1
    iterator = iter(loader)
    early = take(iterator, len(loader) - 2)
    loader.revert(ALL[::4])
    length, late = len(loader), list(iterator)
    assert sorted(indices(early + late)) == sorted(ALL[1::2] + ALL[::4])
    assert length == len(early + late)


def test_excluding_long_samples_allows_a_lower_budget_until_they_are_reverted():
    loader, long = budgeted(LENGTHS, 2048), np.flatnonzero(LENGTHS > 300)
    loader.exclude(long)
    loader.budget = 300
    with pytest.raises(ValueError, match=f"index {long[0]} has a length of {LENGTHS[long[0]]}"):
        loader.revert(long[:1])
    batches = list(loader)
    assert max(map(cost, batches)) <= 300 and len(indices(batches)) == len(ALL) - len(long)


def test_a_replacement_moves_a_sample_to_batches_of_its_new_length():
    loader = budgeted(LENGTHS, 2048, num_workers=1)
    iterator = iter(loader)
    early = take(iterator, 10)
    lengths = LENGTHS.copy()
    lengths[::3] = LENGTHS[::3][::-1] * 2
    values = [torch.ones(length, dtype=torch.int64) for length in lengths[::3]]
    loader.replace(ALL[::3], values, "input_ids")
    length, late = len(loader), list(iterator)
    assert sorted(indices(early + late)) == ALL and length == len(early + late)
    assert all(size == lengths[index] for batch in late for index, size in batch)
    assert max(map(cost, late)) <= 2048
    assert lengths[indices(late)].sum() > 0.9 * sum(map(cost, late))


def test_a_replacement_over_the_budget_is_refused():
    loader = budgeted(LENGTHS, 2048)
    values = [torch.ones(length, dtype=torch.int64) for length in (5, 2049)]
    with pytest.raises(ValueError, match=r"index 7 has a length of 2049.*budget=2048"):
        loader.replace([3, 7], values, "input_ids")
    assert loader.edits.is_empty()


def test_another_loaders_edit_over_the_budget_raises_until_it_is_mended():
    loader = budgeted(LENGTHS, 2048)
    iterator = iter(loader)
    first = next(iterator)
    index = min(set(ALL) - set(indices([first])))
    other = DataLoader(loader.dataset, edits=loader.edits)
    other.replace([index], [torch.ones(3000, dtype=torch.int64)], "input_ids")
    with pytest.raises(ValueError, match=f"index {index} has a length of 3000"):
        next(iterator)
    loader.budget = 3000
    assert sorted(indices([first, *iterator])) == ALL


def test_seconds_follow_a_replaced_waveform_and_its_transform():
    def doubled(wave):
        return wave.repeat(1, 2)

    clips = [(torch.zeros(2, 80 * int(length)), index) for index, length in enumerate(LENGTHS[:99])]
    dataset = TransformedDataset(clips, doubled)
    sampler = BudgetSampler(dataset, 20.0, lengths=np.round(LENGTHS[:99] / 100, 2))
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=list)
    loader.replace([4], [torch.zeros(2, 16_000 * 15)], 0, before_transform=False)
    loader.replace([5], [torch.zeros(2, 8_000 * 15)], 0, before_transform=True)
    labels = [[label for _, label in batch] for batch in loader]
    assert [4] in labels and [5] in labels
    with pytest.raises(ValueError, match="index 6 has a length of 22"):
        loader.replace([6], [torch.zeros(2, 8_000 * 22)], 0, before_transform=True)


def test_a_replacement_warns_if_the_lengths_measure_no_field():
    loader = DataLoader(Tokens(LENGTHS), batch_sampler=sampler_of(LENGTHS[::-1], 2048))
    loader.replace([0], [5], "index")
    with pytest.warns(UserWarning, match="not the sizes of any field"):
        loader.replace([0], [torch.ones(9, dtype=torch.int64)], "input_ids")


def test_refresh_reads_the_lengths_again_and_the_dataset_may_grow():
    lengths = LENGTHS.tolist()
    loader = budgeted(lengths, 2048)
    iterator = iter(loader)
    early = take(iterator, 10)
    lengths[:] = [*lengths[::-1], 2000, 1]
    loader.refresh()
    early += take(iterator, 5)
    resumed = budgeted(lengths, 2048)
    resumed.load_state_dict(loader.state_dict())
    late = list(iterator)
    assert max(map(cost, early + late)) <= 2048
    assert sorted(indices(early + late)) == list(range(602)) and list(resumed) == late


def test_a_substitute_keeps_the_budget():
    bad = set(np.flatnonzero(LENGTHS < 60)[::2].tolist())
    loader = budgeted(LENGTHS, 1000, bad=bad, on_error="substitute", max_errors=600)
    batches = list(loader)
    assert max(map(cost, batches)) <= 1000 and set(indices(batches)) == set(ALL) - bad


# Shapes


def shapes_of(batches, *fields):
    return {tuple(batch[field].shape for field in fields) for batch, _ in batches}


@pytest.mark.parametrize(
    ("num_shapes", "options"),
    [(4, {}), (4, {"pad_last": True}), (4, {"fuse": False, "num_workers": 1}), (1, {})],
)
def test_num_shapes_bounds_what_pad_collate_gives(files, num_shapes, options):
    sampler = BudgetSampler(files, 7000, lengths="input_ids", num_shapes=num_shapes)
    loader = DataLoader(
        files, batch_sampler=sampler, collate_fn=PadCollate(), with_info=True, **options
    )
    batches = [*loader, *loader]
    assert len(shapes_of(batches, "input_ids")) == num_shapes
    assert sorted(real([batches])) == sorted(ALL * 2)
    assert all(info.mask.all() for _, info in batches) == (
        num_shapes > 1 and "pad_last" not in options
    )
    for batch, info in batches:
        assert batch["input_ids"].numel() <= 7000
        assert (
            batch["input_ids"].count_nonzero(1).tolist() == LENGTHS[info.indices.numpy()].tolist()
        )


def test_the_padded_lengths_are_the_cheapest():
    lengths = np.random.default_rng(0).integers(1, 30, 200) ** 2 // 30 + 1
    sampler = sampler_of(lengths, 1000, num_shapes=4)
    choices = itertools.combinations(np.unique(lengths)[:-1], 2)
    widths = (np.array([*choice, lengths.max()]) for choice in choices)
    least = min(each[each.searchsorted(lengths)].sum() for each in widths)
    assert sum(map(sampler.padded_length, lengths)) == least


def test_edits_and_ranks_make_no_new_shapes_under_pad_last():
    ranks = on_ranks(3, 2000, sampling={"num_shapes": 3}, collate_fn=PadCollate(), pad_last=True)
    batches = []
    for number, step in enumerate(zip(*ranks, strict=True)):
        batches += step
        for loader in ranks:
            loader.exclude([number, int(LENGTHS.argsort()[-1 - number])])
            loader.replace([599 - number], [torch.ones(500, dtype=torch.int64)], "input_ids")
    assert len(shapes_of(batches, "input_ids")) == 3


def test_speech_has_few_shapes_in_its_audio_and_its_transcripts(tmp_path):
    audio, words = [[0.5] * 16 * n for n in LENGTHS[:200]], [[1] * n for n in LENGTHS[200:400]]
    pq.write_table(pa.table({"audio": audio, "words": words}), tmp_path / "speech.parquet")

    def epoch(dataset):
        sampler = BudgetSampler(dataset, 20, lengths=LENGTHS[:200] / 100, num_shapes=4)
        return list(
            DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate(), with_info=True)
        )

    assert len(shapes_of(epoch(FileDataset(tmp_path / "speech.parquet")), "audio", "words")) == 4
    with pytest.warns(UserWarning, match="cannot bound the shapes of the field 1") as caught:
        assert len(shapes_of(epoch(list(zip(audio, words, strict=True))), 0)) == 4
    assert len(caught) == 1


@pytest.mark.parametrize("column", ["audio", "seconds"])
def test_shapes_fit_the_features_that_a_transform_makes_of_a_column(tmp_path, column):
    frames = LENGTHS[:100]
    table = pa.table({"audio": [[0.5] * 16 * n for n in frames], "seconds": frames / 100})
    pq.write_table(table, tmp_path / "speech.parquet")
    files = FileDataset(tmp_path / "speech.parquet")
    dataset = TransformedDataset(files, lambda row: row | {"audio": row["audio"].view(-1, 16)})
    budget = 2000 * 16 if column == "audio" else 20
    sampler = BudgetSampler(dataset, budget, lengths=column, num_shapes=4)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate())
    shapes = {batch["audio"].shape for batch in loader}
    assert len(shapes) <= 4 and max(shape[1] for shape in shapes) == frames.max()


def test_nested_fields_have_few_shapes_and_follow_replacements():
    dataset = [({"input_ids": [1] * n, "rate": 8}, 0) for n in LENGTHS]
    sampler = BudgetSampler(dataset, 2000, lengths=LENGTHS, num_shapes=4)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate())
    assert len({inputs["input_ids"].shape for inputs, _ in loader}) <= 4
    shortest, other = LENGTHS.argsort()[:2].tolist()
    loader.replace([shortest], [{"input_ids": [2] * 1500, "rate": 8}], 0)
    loader.replace([other], [({"input_ids": [2] * 900, "rate": 8}, 1)])
    batches = [inputs["input_ids"] for inputs, _ in loader]
    assert max(batch.numel() for batch in batches) <= 2000
    assert sum((batch == 2).sum() for batch in batches) == 2400
    with pytest.raises(ValueError, match="length of 2001"):
        loader.replace([other], [{"input_ids": [2] * 2001, "rate": 8}], 0)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([{"audio": {"array": [0.5], "rate": 8}}], "numbers, but that of index 0 is {'array'"),
        ([{"audio": [0.5]}, {"text": "a"}], r"index 1 has \['text'\]"),
        ({"train": [{"audio": [0.5]}]}, r"dataset\['train'\]"),
    ],
)
def test_a_column_without_lengths_is_refused(dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BudgetSampler(dataset, 10, lengths="audio")


def test_padding_further_than_the_sampler_counts_is_warned_of():
    with pytest.warns(UserWarning, match="multiple_of=64, and the BudgetSampler multiple_of=8"):
        budgeted(LENGTHS, 2048, {"multiple_of": 8}, collate_fn=PadCollate(multiple_of=64))
    loader = budgeted(LENGTHS, 2048, {"multiple_of": 64}, collate_fn=PadCollate(multiple_of=64))
    assert max(batch["input_ids"].numel() for batch in loader) == 2048


# Putting back, and other samplers


def test_batches_that_are_put_back_come_again_under_a_lower_budget():
    loader = budgeted(LENGTHS, 4096, with_info=True)
    iterator = iter(loader)
    kept, (_, info) = take(iterator, 3), next(iterator)
    loader.budget = 3000
    take(iterator, 2)
    loader.put_back(info)
    loader.budget = 1000
    length, late = len(loader), list(iterator)
    assert sorted(real([kept + late])) == ALL and length == 3 + len(late)
    assert max(cost(batch) for batch, _ in late) <= 1000


def test_set_sampler_gives_a_loader_a_budget_and_takes_it_away():
    loader = DataLoader(Tokens(LENGTHS), 8, collate_fn=measured)
    iterator = iter(loader)
    next(iterator)
    loader.set_sampler(batch_sampler=sampler_of(LENGTHS, 4096))
    batches = take(iterator, 3)
    with pytest.raises(ValueError, match="made for 5 samples"):
        loader.set_sampler(batch_sampler=sampler_of(LENGTHS[:5], 4096))
    loader.budget = 1000
    batches += take(iterator, len(loader) - 4)
    assert sorted(indices(batches)) == ALL and max(map(cost, batches[3:])) <= 1000
    loader.set_sampler(ALL[:6], batch_size=3)
    assert loader.budget is None and indices(iterator) == ALL[:6]


# Ranks and resuming


def test_ranks_take_equal_steps_of_like_cost():
    lengths = text_lengths(4000)
    ranks = on_ranks(3, 4096, lengths, {"max_samples": 32})
    (length,) = set(map(len, ranks))
    steps = list(zip(*ranks, strict=True))
    assert len(steps) == length and sorted(real(steps)) == list(range(4000))
    costs = np.array([[cost(batch) for batch, _ in step] for step in steps])
    assert costs.max() <= 4096 and costs.std() > 500
    assert np.median(costs.min(axis=1) / costs.max(axis=1)) > 0.9


@pytest.mark.parametrize("count", range(1, 20))
def test_a_rank_repeats_samples_only_if_there_are_too_few(count):
    steps = list(zip(*on_ranks(3, 20, [10] * count), strict=True))
    assert sorted(real(steps)) == list(range(count)) and len(steps) == math.ceil(count / 6)
    assert all(batch for step in steps for batch, _ in step)
    assert all(info.mask.all() for step in steps for _, info in step) == (count >= 3)


def test_ranks_need_no_seed_without_shuffling():
    ranks = on_ranks(2, 2048, sampling={"shuffle": False}, seed=None)
    assert sorted(real(zip(*ranks, strict=True))) == ALL
    with pytest.raises(ValueError, match="same seed="):
        on_ranks(2, 2048, seed=None)


def test_saved_on_two_ranks_and_resumed_on_three_with_another_budget():
    ranks = on_ranks(2, 2048)
    steps = zip(*ranks, strict=True)
    early = take(steps, 4)
    for loader in ranks:
        loader.budget = 3000
    early += take(steps, 3)
    state = through_a_file(ranks[1].state_dict())
    ranks = on_ranks(3, 1000)
    for loader in ranks:
        loader.load_state_dict(state)
    (length,) = set(map(len, ranks))
    late = list(zip(*ranks, strict=True))
    assert sorted(real(early + late)) == ALL and length == len(early + late)
    assert max(cost(batch) for step in late for batch, _ in step) <= 1000


@pytest.mark.parametrize("source", ["seed", "generator", "global"])
def test_a_state_from_any_step_goes_on_with_the_same_batches(source):
    def make(seed):
        seed_all(seed)
        sampling = (
            {"generator": torch.Generator().manual_seed(seed)} if source == "generator" else {}
        )
        options = {"seed": seed} if source == "seed" else {}
        return budgeted(LENGTHS[:90], 1000, sampling, with_info=True, **options)

    loader = make(0)
    items = list(loader)
    states = [loader.state_dict(after=info) for _, info in items]
    following = [batch for batch, _ in loader]
    for step, state in enumerate(states[:-1], 1):
        resumed = make(1)
        resumed.load_state_dict(through_a_file(state))
        assert [batch for batch, _ in resumed] == [batch for batch, _ in items[step:]]
    assert ([batch for batch, _ in resumed] == following) == (source != "global")


def test_a_state_grows_neither_with_the_data_nor_with_changes_of_budget():
    def size(count):
        sampler = sampler_of(text_lengths(count), 20_000)
        loader = DataLoader(range(count), batch_sampler=sampler, collate_fn=len)
        iterator = iter(loader)
        for _ in range(len(loader) // 3):
            next(iterator)
            loader.budget += 1
        torch.save(loader.state_dict(), file := io.BytesIO())
        return file.tell()

    assert size(100_000) <= size(5_000) + 256 < 8000


@pytest.mark.parametrize(
    ("lengths", "sampling", "message"),
    [(LENGTHS[::-1], {}, "other lengths"), (LENGTHS, {"shuffle": False}, "shuffle=True")],
)
def test_a_state_of_another_sampler_is_refused(lengths, sampling, message):
    loader = budgeted(LENGTHS, 2048)
    next(iterator := iter(loader))
    with pytest.raises(ValueError, match=message):
        budgeted(lengths, 2048, sampling).load_state_dict(loader.state_dict())
    del iterator


# Copies


def test_a_clone_has_its_own_budget_and_a_pickle_keeps_it():
    loader = budgeted(LENGTHS, 4096, seed=0)
    loader.exclude(np.flatnonzero(LENGTHS > 500))
    loader.budget = 2048
    twin, small = clone(loader), clone(loader, budget=500, shuffle=False)
    unpickled = pickle.loads(pickle.dumps(loader))
    assert list(twin) == list(unpickled) == list(loader)
    assert list(small) == list(small) and 450 < max(map(cost, small)) <= 500
    twin.budget = 1000
    assert (loader.budget, loader.batch_sampler.shuffle) == (2048, True)
    with pytest.raises(CannotClone, match="Pass budget="):
        clone(loader, batch_size=8)
    with pytest.raises(CannotClone, match="BudgetSampler"):
        clone(DataLoader(ALL), budget=8)


def test_torchs_loader_can_be_cloned_and_upgraded():
    plain = TorchLoader(
        Tokens(LENGTHS), batch_sampler=sampler_of(LENGTHS, 4096), collate_fn=measured
    )
    assert max(map(cost, clone(plain, budget=1000))) <= 1000
    live = upgrade(plain)
    live.budget = 2000
    assert max(map(cost, live)) <= 2000 < max(map(cost, plain))
