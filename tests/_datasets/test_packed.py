"""`PackedDataset`, by itself and in both loaders."""

import collections
import copy
import hashlib
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import Stream, TorchLoader, assert_same, printed, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from packs import (
    EOS,
    PAD,
    STEP,
    all_tokens,
    documents,
    packs_in,
    packs_of,
    stored,
    tokens_in,
    uneven,
)
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from liveloader import DataLoader, FileDataset, Negatives, PackedDataset, TransformedDataset

ROWS = uneven(60, 15)
both_ways = pytest.mark.parametrize("split", [True, False])


def at_epoch(epoch, rows=ROWS, length=16, **options):
    packed = PackedDataset(rows, length, **options)
    packed.set_epoch(epoch)
    return packed


def pieces_of(pack):
    """The runs of tokens that the positions mark out, without the padding."""
    tokens, positions = pack
    starts = [place for place, position in enumerate(positions) if not position]
    spans = list(itertools.pairwise([*starts, len(tokens)]))
    assert [p for start, stop in spans for p in range(stop - start)] == positions
    pieces = [tokens[start:stop] for start, stop in spans]
    while pieces[-1] == [PAD]:
        pieces.pop()
    return pieces


def plain_best_fit(sizes, length):
    rooms = []
    for size in sorted(filter(None, sizes), reverse=True):
        if (room := min((room for room in rooms if room >= size), default=None)) is not None:
            rooms.remove(room)
        rooms.append((room or length) - size)
    return len(rooms)


lengths = st.lists(st.integers(0, 20), max_size=40)
ends = st.sampled_from([None, EOS])


@settings(max_examples=60)
@given(lengths, st.integers(1, 30), ends, st.integers(0, 3))
def test_split_packs_are_the_documents_joined_and_cut(sizes, length, eos, epoch):
    rows = documents(sizes)
    packs = packs_of(at_epoch(epoch, rows, length, eos=eos))
    joined = [token for tokens, _ in packs for token in tokens]
    order = [token // STEP - 1 for token in joined if token and not token % STEP]
    assert sorted(order) == [i for i, size in enumerate(sizes) if size]
    ended = [rows[i] + [EOS] * bool(eos) for i in order]
    wanted = [token for row in ended for token in row]
    assert joined == wanted + [PAD] * (-len(wanted) % length)
    starts = {*itertools.accumulate(map(len, ended)), *range(0, len(wanted), length)}
    pieces = [wanted[a:b] for a, b in itertools.pairwise(sorted(starts))]
    assert [piece for pack in packs for piece in pieces_of(pack)] == pieces


@settings(max_examples=60)
@given(
    lengths | st.lists(st.integers(6, 14), min_size=30),
    st.integers(21, 50),
    ends,
    st.integers(0, 3),
)
def test_whole_documents_take_no_more_packs_than_best_fit(sizes, length, eos, epoch):
    rows = documents(sizes)
    ended = [row + [EOS] * bool(eos) for row in rows if row]
    packs = packs_of(at_epoch(epoch, rows, length, eos=eos, split=False))
    assert sorted(piece for pack in packs for piece in pieces_of(pack)) == ended
    assert len(packs) <= plain_best_fit(map(len, ended), length)


@pytest.mark.parametrize(
    "sizes, length",
    [
        (np.random.default_rng(0).lognormal(3, 1, 3000).clip(1, 256).astype(int), 256),
        (range(1, 400), 999),  # no two documents can change places
        (range(100, 333), 1000),  # nor here, where best fit would fill 97%
        (np.random.default_rng(0).integers(25, 85, 1500), 256),
    ],
)
@both_ways
def test_packs_are_full_and_differ_between_epochs_and_seeds(sizes, length, split):
    rows, groups = [np.full(size, i + 1) for i, size in enumerate(sizes)], []
    for epoch, seed in [(0, 0), (1, 0), (0, 1), (0, 0)]:
        packs = packs_of(at_epoch(epoch, rows, length, split=split, seed=seed))
        assert (len(packs) - 1) * length < sum(sizes) or sum(sizes) >= 0.99 * len(packs) * length
        assert np.bincount(np.ravel([tokens for tokens, _ in packs]))[1:].tolist() == list(sizes)
        groups.append([frozenset(tokens) for tokens, _ in packs])
    assert groups[0] == groups[3] and len(set(map(len, groups))) == 1
    assert all(len({*groups[0]} & {*other}) < len(other) / 4 for other in groups[1:3])


@both_ways
def test_every_order_of_documents_is_as_likely(split):
    packed, orders = PackedDataset([[2], [3], [4], [5]], 2, split=split), collections.Counter()
    for epoch in range(960):
        packed.set_epoch(epoch)
        orders[tuple(token for tokens, _ in packs_of(packed) for token in tokens)] += 1
    assert len(orders) == 24 and sum((n - 40) ** 2 / 40 for n in orders.values()) < 50  # p = 0.001


@both_ways
def test_more_documents_than_are_planned_at_a_time(tmp_path, split):
    ends = np.random.default_rng(0).integers(0, 4, 140_000).cumsum()
    column = pa.ListArray.from_arrays(np.append(0, ends).astype("i4"), np.arange(ends[-1]) + 1)
    pq.write_table(pa.table({"ids": column}), tmp_path / "rows.parquet")
    packed = PackedDataset(FileDataset(tmp_path / "rows.parquet"), 64, split=split)
    (batch,) = DataLoader(packed, len(packed))
    assert batch["ids"].flatten().bincount()[1:].tolist() == [1] * ends[-1]


def test_the_packs_of_a_seed_never_change():
    """Saved states rely on them."""
    many = documents([i * i % 7 for i in range(200)])
    rows = documents([i * i % 16 for i in range(20)] + list(range(16)))
    cases = (many, 16), (rows, 16), (documents(range(100, 333)), 1000)
    packs = [packs_of(at_epoch(3, *c, split=s, seed=5)) for c in cases for s in (True, False)]
    assert hashlib.sha256(repr(packs).encode()).hexdigest()[:16] == "4163b35989b6824f"


@pytest.mark.parametrize(
    "sample, field, key",
    [
        (lambda row: torch.tensor(row, dtype=torch.int32), None, "input_ids"),
        (lambda row: np.array(row, np.uint16), None, "input_ids"),
        (lambda row: tuple(row) or None, None, "input_ids"),
        (lambda row: (row, 3), None, "input_ids"),
        (lambda row: ([7], row), 1, "input_ids"),
        (lambda row: {"mask": [1] * len(row), "input_ids": row}, None, "input_ids"),
        (lambda row: {"text": "a", "label": 2, "tokens": row}, None, "tokens"),
        (lambda row: {"input_ids": [7], "codes": row}, "codes", "codes"),
    ],
)
def test_tokens_are_found_in_any_sample(sample, field, key):
    packed = PackedDataset([sample(row) for row in ROWS], 16, field=field)
    assert packs_of(packed) == packs_of(at_epoch(0))
    assert {k: v.dtype for k, v in packed[-1].items()} == {
        key: torch.int64,
        "position_ids": torch.int64,
    }


def test_padding_and_the_description():
    packed = PackedDataset([b"abc", b""], 6, eos=256, pad=-1)
    assert packs_of(packed) == [([97, 98, 99, 256, -1, -1], [0, 1, 2, 3, 0, 0])]
    assert repr(packed) == "<PackedDataset of 1 documents in 1 packs of 6 tokens, 66.67% full>"
    assert len(list(packed)) == 1 and not list(DataLoader(PackedDataset([[]], 4, split=False)))


@pytest.mark.parametrize(
    "rows, options, error, text",
    [
        (documents([2, 9, 3, 12]), {"split": False}, ValueError, "Document 1 has 9 .* 1 more.* 12"),
        (
            documents([2, 8]),
            {"split": False, "eos": 1},
            ValueError,
            "Document 1 has 8 tokens and eos",
        ),
        ([[1], "some text"], {}, TypeError, "Document 1 .*some text.*Tokenise"),
        ([[1], [0.5]], {}, TypeError, "Document 1 should be a flat sequence of integers"),
        ([[1], [[1], [2, 3]]], {}, TypeError, "Document 1 should be a flat"),
        ([{"a": [1], "b": [2]}], {}, ValueError, r"Several of the fields \['a', 'b'\].*field="),
        ([{"a": [1]}, {"b": [2]}], {}, ValueError, r"Document 1 has no field='a'. It has \['b'\]"),
        ([{"position_ids": [1]}], {}, ValueError, "made by PackedDataset"),
        (Stream(3), {}, TypeError, "can be indexed, but got a Stream"),
        ({"train": [[1]]}, {}, TypeError, r"dataset\['train'\]"),
        ([[1]], {"split": "train"}, ValueError, "split='train'"),
        ([{"a": [1], "b": [2]}], {"field": ["a", "b"]}, TypeError, "StackDataset"),
        ([[1]], {"length": 0}, ValueError, "length=0"),
        ([[1]], {"eos": "</s>"}, ValueError, "eos='</s>'"),
        ([[1]], {"pad": None}, ValueError, "pad=None"),
        ([[1]], {"seed": 0.5}, ValueError, "seed=0.5"),
    ],
)
def test_bad_input_is_named(rows, options, error, text):
    with pytest.raises(error, match=text):
        PackedDataset(rows, **{"length": 8, **options})


@both_ways
def test_packs_of_two_fields_stay_aligned_in_every_epoch(tmp_path, split):
    tokens = PackedDataset(stored(tmp_path, ROWS), 16, split=split, eos=torch.tensor(EOS))
    negated = [{"labels": [-token for token in row]} for row in ROWS]
    labels = PackedDataset(negated, 16, split=split, eos=-EOS)
    loader = DataLoader(StackDataset(tokens, labels), 4, shuffle=True)
    for first, second in [*loader, *loader]:
        assert torch.equal(first["input_ids"], -second["labels"])


def test_bad_columns_indices_and_epochs_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"'x' holds torch\.float32"):
        PackedDataset(stored(tmp_path / "floats", [[0.5], [1, 2]], "x", pa.float32()), 8)
    with pytest.raises(ValueError, match=r"named 'title'\. It has 'input_ids'"):
        PackedDataset(stored(tmp_path / "text", ROWS), 8, field="title")
    with pytest.raises(IndexError, match=r"Index -3 .* 2 packs"):
        PackedDataset([[1, 2, 3]], 2)[-3]
    with pytest.raises(TypeError, match="integer, but got 'a'"):
        PackedDataset([[1]], 2)["a"]
    with pytest.raises(ValueError, match="epoch should be"):
        at_epoch(-1)


def test_a_document_that_changes_its_length_is_a_bad_sample():
    packed = PackedDataset(rows := documents([4, 4, 4]), 4)
    rows[1].pop()
    with pytest.raises(ValueError, match="Document 1 now has 3 tokens, and had 4") as raised:
        list(DataLoader(packed))
    assert "on_error" in printed(raised.value)
    assert tokens_in(packs_in(DataLoader(packed, 3, on_error="skip"))) == rows[0] + rows[2]


# In loaders


@both_ways
@pytest.mark.parametrize("workers", [0, 2])
def test_files_are_fused_and_give_what_torchs_loader_does(tmp_path, split, workers):
    def corpus(first, second):
        options = {"eos": EOS, "split": split, "pad": 7}
        chosen = ConcatDataset([Subset(first, range(50, 3, -1)), second])
        parts = [PackedDataset(chosen, 16, **options), PackedDataset(second, 16, seed=1, **options)]
        return parts, ConcatDataset([Subset(parts[0], [3, -1, 5]), *parts])

    others = uneven(30, 15, 100)
    _, fused = corpus(stored(tmp_path / "a", ROWS), stored(tmp_path / "b", others, kind=pa.int64()))
    parts, plain = corpus(ROWS, others)
    loader = DataLoader(pickle.loads(pickle.dumps(fused)), 7, True, num_workers=workers)
    for epoch in range(2):
        for part in parts:
            part.set_epoch(epoch)
        torch.manual_seed(epoch)
        batches = list(loader)
        torch.manual_seed(epoch)
        assert_same(batches, list(TorchLoader(plain, 7, True)))
    assert loader.report().path == "fused"


def test_rows_of_one_length_and_steps_of_your_own(tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.uint16(documents([5] * 9)))
    packed = PackedDataset(FileDataset(tmp_path / "rows.npy"), 16)
    loader = DataLoader(TransformedDataset(packed, lambda pack: pack["input_ids"] + 1), 9)
    assert (next(iter(loader)) - 1).tolist() == [pack[0] for pack in packs_of(at_epoch(0, rows))]
    assert loader.report().path == "partly fused"
    assert "reads its documents as samples" in str(DataLoader(at_epoch(0)).report())


class Unknown(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


PERSISTENT = {"num_workers": 2, "persistent_workers": True}


@pytest.fixture(params=["inline", "threads", "persistent", "fused persistent"])
def packing(request, tmp_path):
    """A `PackedDataset`, and a function that makes a loader of it behind a wrapper."""
    is_fused = request.param in ("threads", "fused persistent")
    packed = PackedDataset(stored(tmp_path, ROWS) if is_fused else ROWS, 16)
    wrapped = Subset(ConcatDataset([packed]), range(len(packed))) if is_fused else Unknown(packed)
    workers = {
        "threads": {"num_workers": 2},
        "persistent": PERSISTENT,
        "fused persistent": {**PERSISTENT, "worker_init_fn": abs},
    }.get(request.param, {})
    return packed, lambda *args, **options: DataLoader(wrapped, *args, **workers, **options)


def test_packs_follow_the_loader_until_the_dataset_is_given_an_epoch(packing):
    packed, make = packing
    loader = make(4)
    epochs = [packs_in(loader), packs_in(loader)]
    assert packs_of(packed) == epochs[1]
    loader.set_epoch(5)
    epochs += [packs_in(loader), packs_in(loader)]
    packed.set_epoch(2)
    epochs += [packs_in(loader), packs_in(loader)]
    packed.set_epoch(9)
    epochs += [packs_in(loader)]
    assert epochs == [packs_of(at_epoch(epoch)) for epoch in (0, 1, 5, 6, 2, 2, 9)]


def test_nothing_repacks_a_running_epoch(packing):
    packed, make = packing
    loader, other = make(2), DataLoader(packed, 2)
    other.set_epoch(7)
    changes = [lambda: iter(other), loader.refresh, lambda: loader.set_epoch(3)]
    changes += [lambda: packed.set_epoch(4), loader.refresh]
    batches = []
    for batch in loader:
        batches.append(batch)
        if changes:
            changes.pop(0)()
    assert packs_in(batches) == packs_of(at_epoch(0))


def test_another_sampler_and_a_batch_that_is_put_back_keep_the_packs(packing):
    packed, make = packing
    list(loader := make(2))
    next(batches := iter(loader))
    packed.set_epoch(5)
    loader.set_sampler([3, 4, 5])
    first = next(batches)
    loader.put_back()
    assert packs_in([first, *batches]) == [packs_of(at_epoch(1))[i] for i in (3, 4, 3, 4, 5)]


def test_copies_of_a_dataset_have_epochs_of_their_own():
    second = copy.deepcopy(first := PackedDataset(ROWS, 16))
    second.set_epoch(4)
    wanted = packs_of(at_epoch(0)) + packs_of(at_epoch(4))
    assert packs_in(DataLoader(ConcatDataset([first, second]), 5)) == wanted


def test_negatives_are_packs_of_the_same_epoch():
    packed = PackedDataset(ROWS, 16)
    loader = DataLoader(packed, 4, negatives=Negatives(1), with_info=True, **PERSISTENT)
    for _ in range(2):
        for _, negatives, info in loader:
            wanted = [packed[i]["input_ids"] for i in info.negative_indices.flatten()]
            assert_same(negatives["input_ids"][:, 0], torch.stack(wanted))


@both_ways
@pytest.mark.parametrize("own_epoch", [None, 8])
def test_saved_on_two_ranks_and_resumed_on_three(tmp_path, split, own_epoch):
    files = stored(tmp_path, ROWS)

    def ranks(count, size):
        options = {"shuffle": True, "seed": 0, "with_info": True}
        packed = [PackedDataset(files, 16, split=split) for _ in range(count)]
        return [
            DataLoader(p, size, distributed=(r, count), **options) for r, p in enumerate(packed)
        ]

    def real(items):
        return packs_in({k: v[info.mask] for k, v in batch.items()} for batch, info in items)

    before, after = ranks(2, 3), ranks(3, 2)
    for loader in before:
        list(loader)
        if own_epoch:
            loader.dataset.set_epoch(own_epoch)
    packs = real(item for loader in before for item in itertools.islice(loader, 2))
    state = through_a_file(before[1].state_dict())
    for loader in after:
        loader.load_state_dict(state)
    rests = [list(loader) for loader in after]
    packs += real(itertools.chain(*rests))
    assert len(set(map(len, rests))) == 1 and tokens_in(packs) == all_tokens(ROWS)
    assert sorted(packs) == sorted(packs_of(at_epoch(own_epoch or 1, split=split)))
    later = real(itertools.chain(*after))
    assert sorted(later) == sorted(packs_of(at_epoch(2, split=split)))


@pytest.mark.parametrize("wrap", [lambda p: p, lambda p: ConcatDataset([TransformedDataset(p)])])
@pytest.mark.parametrize("change", [{"seed": 1}, {"length": 17}, {"eos": EOS}, {"split": False}])
def test_other_packs_refuse_a_state_from_mid_epoch(change, wrap):
    def make(**options):
        packed = PackedDataset(ROWS, **{"length": 16, **options})
        return DataLoader(wrap(Subset(packed, range(8))), 2, True, seed=0)

    saving, other = make(), make(**change)
    batches = iter(saving)
    next(batches)
    [(name, value)] = change.items()
    with pytest.raises(ValueError, match=f"PackedDataset with .* this one has .*{name}={value}"):
        other.load_state_dict(through_a_file(saving.state_dict()))
    assert_same(list(other), list(make(**change)))
    list(batches)
    other.load_state_dict(saving.state_dict())
    assert len(list(other)) == 4


@both_ways
def test_reordered_documents_refuse_a_state_from_mid_epoch(split):
    saving, other = (DataLoader(PackedDataset(r, 16, split=split), 2) for r in (ROWS, ROWS[::-1]))
    next(iter(saving))
    assert len(saving) == len(other)
    with pytest.raises(ValueError, match="the same arguments and documents"):
        other.load_state_dict(saving.state_dict())


def test_a_state_does_not_grow_with_the_data():
    def size(count):
        loader = DataLoader(PackedDataset([[1, 2, 3]] * count, 4), 2, True, seed=0)
        next(iter(loader))
        return len(pickle.dumps(loader.state_dict()))

    assert size(5000) - size(50) < 16


def test_a_subclass_is_read_as_written():
    class Labelled(PackedDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["input_ids"], self.epoch

    loader = DataLoader(Labelled(ROWS, 16), 100)
    for epoch in range(2):
        ((tokens, epochs),) = loader
        assert tokens.tolist() == [pack[0] for pack in packs_of(at_epoch(epoch))]
        assert set(epochs.tolist()) == {epoch}


class WithEpoch(TransformedDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("wrap", [lambda p: StackDataset(p, PackedDataset(ROWS, 16)), WithEpoch])
def test_a_state_from_mid_epoch_is_refused_if_the_packs_epoch_cannot_be_matched(wrap):
    plain = DataLoader(PackedDataset(ROWS, 16), 2, True, seed=0)
    wrapped = DataLoader(wrap(PackedDataset(ROWS, 16)), 2, True, seed=0)
    for saving, other in (plain, wrapped), (wrapped, plain):
        saving.set_epoch(1)
        next(batches := iter(saving))
        with pytest.raises(ValueError, match="Put the dataset together as it was"):
            other.load_state_dict(saving.state_dict())
        list(batches)
        other.load_state_dict(saving.state_dict())
