"""`Negatives`, against the valid rows as a plain loop finds them."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from helpers import Drawing, Numbers, Stream, assert_same, numbers, printed, rows, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import ConcatDataset, Dataset, StackDataset, TensorDataset, default_collate
from vision import cifar, recipe

from liveloader import DataLoader, Negatives, RandomIdentitySampler, TransformedDataset, clone


def labelled(labels):
    return TensorDataset(torch.arange(len(labels)), torch.as_tensor(labels))


class Dicts(Dataset):
    """Its fields can be found only by reading it."""

    def __init__(self, **columns):
        self._columns = columns

    def __len__(self):
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index):
        return {"row": index, **{name: values[index] for name, values in self._columns.items()}}


def with_negatives(dataset, size, negatives, **options):
    return DataLoader(dataset, size, negatives=negatives, with_info=True, **options)


def drawn(loader):
    return torch.cat([info.negative_indices for *_, info in loader])


def test_they_mirror_the_samples_on_all_workers(counting):
    loader = counting(10, 4, negatives=Negatives(3), with_info=True, pad_last=True)
    for (x,), (negatives,), info in loader:
        assert negatives.shape == info.negative_log_q.shape == info.negative_mask.shape == (4, 3)
        assert torch.equal(negatives, info.negative_indices)
        assert (negatives != x[:, None]).all() and info.negative_mask.all()
        torch.testing.assert_close(info.negative_log_q, torch.full((4, 3), 1 / 9).log())
    assert torch.equal(negatives[1], negatives[3])
    batch = next(iter(clone(loader, with_info=False)))
    assert type(batch) is tuple and len(batch) == 2


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("weights", [None, [30.0] * 10 + [0.0] * 100 + [0.5] * 1000])
def test_they_fall_on_all_sources_in_proportion(workers, weights):
    parts = [labelled([part] * size) for part, size in enumerate((10, 100, 1000))]
    negatives = Negatives(40, weights=weights)
    loader = with_negatives(ConcatDataset(parts), 370, negatives, num_workers=workers)
    masses = np.array([10, 100, 1000] if weights is None else [300, 0, 500])
    for _, (_, part), _ in loader:
        counts = np.bincount(part.flatten(), minlength=3)
        assert not counts[masses == 0].any()
        expected = masses / masses.sum() * counts.sum()
        assert stats.chisquare(counts[masses > 0], expected[masses > 0]).pvalue > 0.001


SMALL = st.integers(0, 3)
ROWS = st.lists(st.tuples(SMALL, SMALL, st.integers(0, 7), SMALL), min_size=2, max_size=14)


@pytest.mark.filterwarnings("ignore:No value of field")
@given(
    ROWS,
    ROWS,
    st.lists(st.booleans(), min_size=7, max_size=7),
    st.sets(st.integers(0, 13), max_size=2),
)
@settings(max_examples=250)
def test_any_rules_give_just_the_valid_rows_with_their_chances(own, other, flags, excluded):
    differ, unseen, weighted, separate, distinct, shared, relabel = flags

    def table(entries):
        columns = dict(zip(("label", "user", "item"), torch.tensor(entries).T, strict=False))
        return StackDataset(**columns)

    source = other if separate else own
    weights = [entry[3] * 0.1 for entry in source] if weighted else [1] * len(source)
    if not any(weights):
        return
    k = 2 if distinct else 400
    negatives = Negatives(
        k,
        source=table(other) if separate else None,
        weights=weights if weighted else None,
        shared=shared,
        replacement=not distinct,
        differ="label" if differ else None,
        unseen=("user", "item") if unseen else None,
    )
    loader = with_negatives(table(own), 1, negatives)
    if relabel:
        loader.relabel(0, 9)
        own[0] = (9, *own[0][1:])
    excluded = {index for index in excluded if index < len(own)}
    loader.exclude(list(excluded))
    iterator = iter(loader)
    for anchor in sorted(set(range(len(own))) - excluded):
        seen = {item for _, user, item, _ in own if user == own[anchor][1]}
        allowed = [
            (separate or row != anchor)
            and not (differ and label == own[anchor][0])
            and not (unseen and item in seen)
            for row, (label, _, item, _) in enumerate(source)
        ]
        masses = np.array(
            [
                weight * (shared or allowed[row]) * (separate or row not in excluded)
                for row, weight in enumerate(weights)
            ]
        )
        if np.count_nonzero(masses) < (k if distinct else 1):
            with pytest.raises(ValueError, match="this batch" if shared else f"index {anchor}\\b"):
                next(iterator)
            continue
        _, delivered, info = next(iterator)
        indices, chances = info.negative_indices.flatten().numpy(), masses / masses.sum()
        assert delivered["label"].flatten().tolist() == [source[row][0] for row in indices]
        np.testing.assert_allclose(info.negative_log_q.exp().flatten(), chances[indices], 1e-5)
        assert info.negative_mask.tolist() == [[allowed[row] for row in indices]]
        if distinct:
            assert len(set(indices)) == k
        elif np.count_nonzero(masses) > 1:
            counts = np.bincount(indices, minlength=len(source))[masses > 0]
            assert stats.chisquare(counts, chances[masses > 0] * k).pvalue > 1e-6


def test_without_replacement_is_successive_sampling():
    weights = np.array([1.0, 2.0, 3.0, 6.0])
    negatives = Negatives(4, source=numbers(4), weights=weights, replacement=False)
    indices = drawn(with_negatives(numbers(6000), 2000, negatives))
    assert (indices.sort().values == torch.arange(4)).all()
    counts = collections.Counter(map(tuple, indices[:, :2].tolist()))
    chances = [weights[a] / 12 * weights[b] / (12 - weights[a]) for a, b in counts]
    assert stats.chisquare(list(counts.values()), np.array(chances) * 6000).pvalue > 0.001


def test_one_class_or_one_row_with_nearly_everything():
    labels = torch.zeros(100_000, dtype=torch.int64)
    labels[::1000] = 1
    for (_, y), (_, others), _ in with_negatives(
        labelled(labels), 20_000, Negatives(4, differ="label")
    ):
        assert (others != y[:, None]).all()
    heavy = Negatives(3, source=numbers(3), weights=[1e-200, 1e200, 1], replacement=False)
    assert (drawn(with_negatives(numbers(50), 50, heavy)).sum(1) == 3).all()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fuse", [True, False])
def test_edits_show_in_the_next_negatives(workers, fuse):
    dataset = labelled(torch.arange(60) % 3)
    loader = with_negatives(
        dataset, 6, Negatives(30, differ="label"), num_workers=workers, fuse=fuse
    )
    values, labels, excluded = (*(t.clone() for t in dataset.tensors), set())
    for step, ((_, y), (x, others), info) in enumerate(loader):
        indices = info.negative_indices
        assert torch.equal(x, values[indices]) and torch.equal(others, labels[indices])
        assert (others != y[:, None]).all()
        assert excluded.isdisjoint(indices.flatten().tolist())
        some = indices[0, :10].unique()
        if step % 3 == 0:
            loader.replace(some, values.index_fill_(0, some, -step)[some], field=0)
        elif step % 3 == 1:
            loader.relabel(some, labels.index_fill_(0, some, step % 4)[some])
        else:
            loader.exclude(some[:3])
            excluded.update(some[:3].tolist())
    assert step > 6


def test_edits_do_not_reach_a_separate_source():
    loader = with_negatives(numbers(3), 3, Negatives(20, source=numbers(3)))
    loader.replace([0, 1], [7, 7], field=0)
    loader.exclude(2)
    (x,), (negatives,), _ = next(iter(loader))
    assert x.tolist() == [7, 7] and set(negatives.flatten().tolist()) == {0, 1, 2}


def test_labels_are_those_after_the_transforms():
    dataset = TransformedDataset(labelled(range(40)), target_transform=lambda y: y % 2)
    loader = with_negatives(dataset, 40, Negatives(20, differ="label"))
    loader.replace([0, 1], [5, 6], field=1, before_transform=True)
    (_, y), (_, others), _ = next(iter(loader))
    assert y[:2].tolist() == [1, 0] and (others != y[:, None]).all()


def test_targets_that_the_samples_do_not_hold_are_not_believed():
    dataset = Dicts(label=[index % 2 for index in range(20)])
    dataset.targets = list(range(20))
    batch, negatives, _ = next(iter(with_negatives(dataset, 20, Negatives(20, differ="label"))))
    assert (negatives["label"] != batch["label"][:, None]).all()


def test_a_change_to_the_dataset_shows_after_refresh_or_in_the_next_epoch():
    labels = [0, 0, 1, 1] * 10
    scanned, stored = Dicts(label=labels), StackDataset(label=labels)
    loaders = [with_negatives(d, 20, Negatives(30, differ="label")) for d in (scanned, stored)]
    iterator = iter(loaders[0])
    next(iterator)
    list(loaders[1])
    labels[38] = 0
    loaders[0].refresh()
    for batch, negatives, _ in [next(iterator), *loaders[1]]:
        assert (negatives["label"] != batch["label"][:, None]).all()


USERS, ITEMS = ["ann", "ann", "bo", "cy"], [10, 20, 20, 30]
CATALOGUE = torch.tensor([40, 30, 20, 10])


@pytest.mark.parametrize(
    ("dataset", "source", "unseen"),
    [
        (Dicts(user=USERS, item=ITEMS), StackDataset(item=CATALOGUE), ("user", "item")),
        (Dicts(user=USERS, item=ITEMS), Dicts(id=CATALOGUE), ("user", "item", "id")),
        (Dicts(user=USERS, item=ITEMS), TensorDataset(CATALOGUE), ("user", "item")),
        (list(zip(USERS, ITEMS, strict=True)), TensorDataset(CATALOGUE), (0, 1)),
        (list(zip(USERS, ITEMS, strict=True)), TensorDataset(CATALOGUE, -CATALOGUE), (0, 1, 0)),
    ],
)
def test_an_item_table_as_the_source(dataset, source, unseen):
    items = CATALOGUE[
        drawn(with_negatives(dataset, 4, Negatives(60, source=source, unseen=unseen)))
    ]
    assert [set(row) for row in items.tolist()] == [{30, 40}, {30, 40}, {10, 30, 40}, {10, 20, 40}]


@pytest.mark.parametrize("fuse", [True, False])
def test_fields_keep_the_container(fuse):
    x = torch.arange(24.0).view(6, 2, 2)
    cases = [
        (TensorDataset(x, -x, x * 2), [-1, 0], lambda i: [x[i] * 2, x[i]]),
        (TensorDataset(x, -x), "label", lambda i: [-x[i]]),
        (StackDataset(a=TensorDataset(x), b=TensorDataset(-x)), ["b"], lambda i: {"b": [-x[i]]}),
    ]
    for dataset, fields, wanted in cases:
        for shared in (False, True):
            negatives = Negatives(3, fields=fields, shared=shared)
            loader = with_negatives(dataset, 4, negatives, fuse=fuse)
            _, delivered, info = next(iter(loader))
            assert info.negative_indices.shape == ((3,) if shared else (4, 3))
            assert_same(delivered, wanted(info.negative_indices))
            assert loader.report().path == ("fused" if fuse else "as written")


@pytest.mark.parametrize(("size", "k"), [(1, 2), (2, 1), (3, 2)])
def test_text_is_nested_like_the_tensors(size, k):
    dataset = [(f"text {index}", index) for index in range(6)]
    _, (texts, numbers), _ = next(iter(with_negatives(dataset, size, Negatives(k))))
    assert texts == [[f"text {index}" for index in row] for row in numbers.tolist()]


def test_which_collate_fn_serves():
    def pad(samples):
        return pad_sequence([sample["tokens"] for sample in samples], batch_first=True)

    dataset = Dicts(tokens=[torch.ones(length) for length in range(1, 7)])
    for negatives in (
        Negatives(2),
        Negatives(2, source=Dicts(tokens=dataset._columns["tokens"])),
        Negatives(2, fields="tokens", collate_fn=pad),
    ):
        _, padded, info = next(iter(with_negatives(dataset, 3, negatives, collate_fn=pad)))
        assert torch.equal(padded.sum(2), info.negative_indices + 1.0)
    for negatives in (Negatives(2, fields="row"), Negatives(2, source=[{"row": 0}])):
        _, plain, info = next(iter(with_negatives(dataset, 3, negatives, collate_fn=pad)))
        assert_same(plain, {"row": info.negative_indices})


TIERS = {
    "fused": lambda: (cifar(recipe()), {}),
    "partly fused": lambda: (cifar(recipe()), {"collate_fn": lambda s: default_collate(s)}),
    "as written": lambda: (Drawing(20), {}),
}


@pytest.mark.parametrize("tier", TIERS)
def test_under_a_seed_they_are_the_same_for_any_workers_size_and_resume(tier):
    def new(size, workers=0):
        dataset, options = TIERS[tier]()
        negatives = Negatives(2, replacement=False)
        return DataLoader(
            dataset, size, True, num_workers=workers, negatives=negatives, seed=1, **options
        )

    before = torch.get_rng_state()
    loader = new(3)
    iterator = iter(loader)
    first = rows([next(iterator)])
    state = through_a_file(loader.state_dict())
    rest = rows(iterator)
    assert loader.report().path == tier
    assert rows(new(7, 2)) == first + rest != rows(loader)
    resumed = new(5)
    resumed.load_state_dict(state)
    assert rows(resumed) == rest
    assert torch.equal(before, torch.get_rng_state()) or tier != "as written"


def test_each_negative_is_augmented_afresh():
    dataset = cifar(recipe())
    negatives = Negatives(8, weights=torch.arange(len(dataset)) == 5)
    _, (images, _), _ = next(iter(with_negatives(dataset, 2, negatives)))
    assert len(images.flatten(0, 1).unique(dim=0)) > 12


def test_with_other_samplers():
    dataset = labelled(torch.arange(24) % 6)
    for options in (
        {"batch_size": 4, "sampler": RandomIdentitySampler(dataset, 4, 2)},
        {"batch_sampler": [[0, -1, 2], [5]]},
    ):
        loader = DataLoader(dataset, negatives=Negatives(9, differ=1), **options)
        assert all((others != y[:, None]).all() for (_, y), (_, others) in loader)


def test_they_can_be_assigned_at_any_moment(counting):
    loader, shapes = counting(12, 3), []
    for batch, negatives in zip(loader, [Negatives(2), Negatives(5), None, None], strict=True):
        shapes.append(batch[-1][0].shape)
        loader.negatives = negatives
    assert shapes == [(), (3, 2), (3, 5), ()]
    with pytest.raises(ValueError, match="field 'item'"):
        loader.negatives = Negatives(1, fields="item")
    assert loader.negatives is None and len(list(loader)) == 4


def test_set_epoch_reaches_the_source():
    class Told(Numbers):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    loader = DataLoader(
        numbers(2),
        2,
        num_workers=1,
        persistent_workers=True,
        negatives=Negatives(1, source=Told(3)),
    )
    for epoch in (4, 9):
        loader.set_epoch(epoch)
        assert next(iter(loader))[1].tolist() == [[epoch]] * 2


@pytest.mark.parametrize("on_error", ["skip", "substitute"])
@pytest.mark.parametrize("workers", [0, 1])
def test_bad_samples_leave_the_shapes_and_the_rules_intact(on_error, workers):
    negatives = Negatives(4, replacement=False)
    options = {"on_error": on_error, "pad_last": True, "num_workers": workers}
    loader = with_negatives(Numbers(20, bad={3, 7}), 6, negatives, **options)
    loader.replace([9], [-9], field=0)
    for _, (others,), info in loader:
        indices = info.negative_indices
        assert torch.equal(others, torch.where(indices == 9, -9, indices))
        assert others.shape == (6, 4) and (indices != info.indices[:, None]).all()
        assert all(len(set(row) - {3, 7}) == 4 for row in indices.tolist())
    assert {index for index, _ in loader.report().bad_samples} == {3, 7}


def test_a_bad_negative_is_named():
    source = Numbers(1, bad={0})
    with pytest.raises(ValueError, match="broken") as raised:
        list(DataLoader(numbers(4), 2, negatives=Negatives(1, source=source)))
    assert "index 0" in printed(raised.value) and "negatives" in printed(raised.value)
    with pytest.raises(RuntimeError, match=r"negative at index 0.*broken"):
        list(DataLoader(numbers(4), 2, negatives=Negatives(1, source=source), on_error="skip"))
    slow = Negatives(1, source=Numbers(3, slow={2}), weights=[0, 0, 1])
    with pytest.raises(RuntimeError, match="reading the negative at index 2"):
        list(DataLoader(numbers(4), 2, negatives=slow, num_workers=1, timeout=1))


def test_an_anchor_without_negatives_can_be_excluded_in_time():
    dataset = StackDataset(user=[0, 1, 2, 2], item=[0, 1, 0, 1])
    loader = DataLoader(dataset, num_workers=2, negatives=Negatives(1, unseen=("user", "item")))
    iterator = iter(loader)
    next(iterator)
    loader.exclude([2, 3])
    assert [others["item"].item() for _, others in iterator] == [0]


PAIRS = labelled([0, 1, 1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Negatives(0), "k=0"),
        (lambda: Negatives(1, weights=[1, -1]), "index 1 is -1"),
        (lambda: Negatives(1, weights=[0, 0]), "positive"),
        (lambda: Negatives(1, unseen="user"), "two fields"),
        (lambda: Negatives(1, fields=[]), "keys or positions"),
        (lambda: Negatives(1, source=Stream(3)), "map-style"),
        (lambda: DataLoader(PAIRS, negatives=4), "Negatives\\(k\\)"),
        (lambda: DataLoader(Stream(3), negatives=Negatives(1)), "map-style"),
        (lambda: DataLoader(PAIRS, None, negatives=Negatives(1)), "batch_size"),
        (
            lambda: list(DataLoader(PAIRS, negatives=Negatives(1, weights=[1]))),
            "1 weights.* 3 rows",
        ),
        (lambda: list(DataLoader(PAIRS, negatives=Negatives(1, differ="y"))), "fields \\[0, 1\\]"),
        (
            lambda: list(DataLoader(numbers(3), negatives=Negatives(1, differ="label"))),
            "label_field",
        ),
        (lambda: list(DataLoader(numbers(1), negatives=Negatives(1))), "anchor at index 0"),
        (lambda: Negatives(1, source=[]), "is empty"),
        (lambda: Negatives(1, weights="uniform"), "a number for each row"),
        (lambda: list(DataLoader(PAIRS, negatives=Negatives(3, replacement=False))), "Only 2"),
        (
            lambda: list(
                DataLoader(PAIRS, negatives=Negatives(1, source=labelled([7, 8]), unseen=(0, 1)))
            ),
            "unseen=\\(0, 1, 0\\)",
        ),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_mask_that_nobody_can_see_is_pointed_out():
    with pytest.warns(UserWarning, match="with_info=True"):
        iter(DataLoader(PAIRS, negatives=Negatives(1, shared=True, differ="label")))


@dataclasses.dataclass(frozen=True)
class Collated:
    time_first: torch.Tensor
    batch_first: torch.Tensor
    packed: object
    samples: list


def test_lengths_that_equal_the_count_by_chance_do_not_deceive():
    def collate(samples):
        tokens = [sample["tokens"] for sample in samples]
        packed = pack_sequence([row[:1] for row in tokens])
        return Collated(pad_sequence(tokens), pad_sequence(tokens, True), packed, tokens)

    dataset = Dicts(tokens=[torch.full((4,), index) for index in range(6)])
    for _, got, info in with_negatives(dataset, 2, Negatives(2), collate_fn=collate):
        wanted = info.negative_indices[..., None].expand(2, 2, 4)
        assert torch.equal(got.batch_first, wanted)
        assert torch.equal(got.time_first, wanted.reshape(4, 4).T)
        assert torch.equal(got.packed.data, info.negative_indices.flatten())
        assert [[row.tolist() for row in rows] for rows in got.samples] == wanted.tolist()
    fields = TensorDataset(*[torch.arange(6)] * 4)
    for _, got, info in with_negatives(
        fields, 2, Negatives(2), collate_fn=lambda s: list(zip(*s, strict=True))
    ):
        assert torch.equal(torch.tensor(got), info.negative_indices.expand(4, 2, 2))


def test_a_bad_row_counts_once_however_often_it_is_drawn():
    loader = with_negatives(Numbers(20, bad=[3]), 2, Negatives(8), on_error="skip", max_errors=2)
    assert 3 not in drawn(loader)


def test_rules_that_cannot_hold_are_pointed_out():
    ratings = Dicts(user=[0, 1], item=["7", "8"])
    negatives = Negatives(1, source=Dicts(item=[7, 8]), unseen=("user", "item"))
    with pytest.warns(UserWarning, match="such as 7.*such as '7'"):
        iter(with_negatives(ratings, 2, negatives))
    with pytest.warns(UserWarning, match="1 samples could not be read.*index 3, with ValueError"):
        iter(with_negatives(Numbers(9, bad=[3]), 2, Negatives(1, differ=0)))
