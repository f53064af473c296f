"""`RandomIdentitySampler`, in torch's loader and in ours."""

import collections
import copy
import itertools
import math
import pickle
import time

import numpy as np
import pytest
import torch
from helpers import Numbers, TorchLoader, flat, items, realdata, run_script, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from liveloader import DataLoader, RandomIdentitySampler, TransformedDataset, clone, upgrade


def table(labels):
    return TensorDataset(torch.arange(len(labels)), torch.as_tensor(labels))


class Handwritten(Dataset):
    def __init__(self, labels):
        self.targets = list(labels)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return index, self.targets[index]


class Unreadable(Handwritten):
    def __getitem__(self, index):
        raise AssertionError("a sample was decoded")


def cut(indices, size):
    indices = list(indices)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def fewest(labels, size, instances):
    needs = [math.ceil(n / instances) for n in collections.Counter(labels).values()]
    return max(math.ceil(sum(needs) * instances / size), *needs)


def check_batch(batch, labels, size, instances, usable=None):
    counts = collections.Counter(labels[i] for i in usable or range(len(labels)))
    groups = cut(batch, instances)
    assert len(batch) == size
    assert len({labels[group[0]] for group in groups}) == len(groups)
    for group in groups:
        (label,) = {labels[index] for index in group}
        assert len(set(group)) == min(instances, counts[label])


def check_epoch(batches, labels, size, instances):
    for batch in batches:
        check_batch(batch, labels, size, instances)
    assert set(itertools.chain(*batches)) == set(range(len(labels)))
    assert len(batches) == fewest(labels, size, instances)


def people(count=12, most=9):
    sizes = np.random.default_rng(0).integers(1, most + 1, count)
    return np.random.default_rng(1).permutation(np.repeat(np.arange(count), sizes)).tolist()


def loader_over(dataset, size=8, instances=2, sampler=None, **options):
    sampler = RandomIdentitySampler(dataset, size, instances, **sampler or {})
    return DataLoader(dataset, size, sampler=sampler, **options)


def test_market1501():
    records = realdata().market1501()
    labels = [person for _, person, _ in records]
    sampler = RandomIdentitySampler(records, 64, 4)
    epochs = [cut(sampler, 64) for _ in range(2)]
    assert len(labels) == 12_936 and epochs[0] != epochs[1]
    for batches in epochs:
        assert len(sampler) == 64 * len(batches)
        check_epoch(batches, labels, 64, 4)

    spread = cut(RandomIdentitySampler(records, 64, 4, cameras=True), 64)
    check_epoch(spread, labels, 64, 4)
    cameras = [
        np.mean([len({records[i][2] for i in group}) for group in cut(itertools.chain(*e), 4)])
        for e in (epochs[0], spread)
    ]
    assert cameras[1] > cameras[0] + 0.4


def test_a_long_tail():
    labels = np.repeat(np.arange(500), 900 // np.arange(1, 501) + 1).tolist()
    sampler = RandomIdentitySampler(labels, 64, 4, labels=labels)
    batches = cut(sampler, 64)
    check_epoch(batches, labels, 64, 4)
    assert len(sampler) == 64 * len(batches) == 64 * 226


def test_more_samples_than_are_grouped_at_a_time():
    labels = np.random.default_rng(0).integers(4000, size=50_000)
    sampler = RandomIdentitySampler(labels, 256, 4, labels=labels, cameras=np.arange(50_000) % 3)
    grid = np.array(list(sampler)).reshape(-1, 64, 4)
    assert len(np.unique(grid)) == 50_000
    assert (labels[grid] == labels[grid[..., :1]]).all()
    assert np.diff(np.sort(labels[grid[..., 0]])).all()


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=14), min_size=1, max_size=9),
    st.integers(1, 5),
    st.integers(1, 9),
    st.booleans(),
)
@settings(max_examples=300)
def test_any_labels_and_cameras(identities, instances, width, use_cameras):
    labels = [n for n, cameras in enumerate(identities) for _ in cameras]
    cameras = list(itertools.chain(*identities))
    size = instances * min(width, len(identities))
    options = {"labels": labels, "cameras": cameras if use_cameras else None}
    indices = list(RandomIdentitySampler(labels, size, instances, **options))
    check_epoch(cut(indices, size), labels, size, instances)
    for label, own in enumerate(identities if use_cameras else ()):
        groups = [group for group in cut(indices, instances) if labels[group[0]] == label]
        counts = collections.Counter(own).values()
        forced_twice = sum(max(0, count - len(groups)) for count in counts)
        best = min(len(groups) * instances - forced_twice, len(groups) * len(counts))
        assert sum(len({cameras[i] for i in group}) for group in groups) == best

    once = cut(
        RandomIdentitySampler(labels, size, instances, epoch_covers="identities", **options), size
    )
    assert len(once) == math.ceil(len(identities) * instances / size)
    assert {labels[i] for batch in once for i in batch} == set(labels)
    fixed = cut(RandomIdentitySampler(labels, size, instances, num_batches=3, **options), size)
    assert len(fixed) == 3
    for batch in once + fixed:
        check_batch(batch, labels, size, instances)


def test_who_meets_whom_and_which_samples_come_is_uniform():
    labels = np.repeat(np.arange(7), 5)
    sampler = RandomIdentitySampler(labels, 6, 2, labels=labels)
    pairs, samples = collections.Counter(), collections.Counter()
    for _ in range(300):
        batch = cut(sampler, 6)[0]
        pairs[frozenset(labels[batch[:4]])] += 1
        samples[batch[0]] += 1
    assert (len(pairs), len(samples)) == (21, 35)
    assert min(stats.chisquare(list(c.values())).pvalue for c in (pairs, samples)) > 0.001


@pytest.mark.parametrize("make", [table, Handwritten])
def test_the_same_batches_in_either_loader_with_any_workers(make):
    dataset, runs = make(people()), []
    for kind, workers in [(TorchLoader, 0), (DataLoader, 0), (DataLoader, 1), (DataLoader, 4)]:
        torch.manual_seed(3)
        sampler = RandomIdentitySampler(dataset, 8, 2)
        loader = kind(dataset, 8, sampler=sampler, num_workers=workers)
        runs.append([len(loader), items(loader), items(loader)])
    assert all(run == runs[0] for run in runs)
    check_epoch(runs[0][1], people(), 8, 2)
    assert runs[0][0] == len(runs[0][1])


class Records(Unreadable):
    def __init__(self, records):
        self.data = records

    def __len__(self):
        return len(self.data)


LABELS = people()
RECORDS = [(f"{i}.jpg", label, i % 3) for i, label in enumerate(LABELS)]
CAMERAS = [camera for _, _, camera in RECORDS]
SOURCES = {
    "records": lambda: (RECORDS, {}),
    "records in a dataset": lambda: (Records(RECORDS), {}),
    "targets": lambda: (Unreadable(LABELS), {}),
    "subset": lambda: (Subset(Unreadable(LABELS[::-1]), range(len(LABELS))[::-1]), {}),
    "concat": lambda: (ConcatDataset([table(LABELS[:9]), Unreadable(LABELS[9:])]), {}),
    "transformed": lambda: (TransformedDataset(Unreadable(LABELS), abs), {}),
    "column": lambda: (StackDataset(x=RECORDS, who=LABELS), {"labels": "who"}),
    "position": lambda: (TensorDataset(*[torch.tensor(LABELS)] * 3), {"labels": 2}),
    "array": lambda: (Numbers(len(LABELS)), {"labels": np.array(LABELS, np.uint8)}),
    "tensors": lambda: (Numbers(len(LABELS)), {"labels": list(torch.tensor(LABELS))}),
    "floats": lambda: (table(torch.tensor(LABELS).float()[:, None]), {}),
    "far apart": lambda: (Unreadable([2**62 + label * 10**9 for label in LABELS]), {}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_labels_are_found_without_reading_a_sample(name):
    source, options = SOURCES[name]()
    found, given = (
        list(RandomIdentitySampler(s, 8, 2, generator=torch.Generator(), **o))
        for s, o in [(source, options), (LABELS, {"labels": LABELS})]
    )
    assert found == given


@pytest.mark.parametrize(
    "name_of",
    [
        str,
        lambda n: (n, "a"),
        lambda n: [None, 2**70, 0.5, b"x", *"abcdefgh"][n],
        lambda n: 2**63 + n,
    ],
)
def test_any_hashable_labels(name_of):
    labels = [name_of(label) for label in LABELS]
    check_epoch(cut(RandomIdentitySampler(labels, 8, 2, labels=labels), 8), labels, 8, 2)


@pytest.mark.slow
def test_the_order_does_not_depend_on_the_hash_seed(tmp_path):
    script = """
        import torch
        from liveloader import RandomIdentitySampler
        names = [f"person {i % 7}" for i in range(30)]
        cameras = [f"camera {i % 3}" for i in range(30)]
        options = {"labels": names, "cameras": cameras, "generator": torch.Generator()}
        print(list(RandomIdentitySampler(names, 4, 2, **options)))
    """
    assert len({run_script(tmp_path, script, env={"PYTHONHASHSEED": s}) for s in "12"}) == 1


def test_outliers_are_left_out():
    labels = [0, -1, 1, 1, -1, 0]
    assert sorted(RandomIdentitySampler(table(labels), 4, 2)) == [0, 2, 3, 5]
    assert len(RandomIdentitySampler(table(labels), 6, 2, ignore_label=None)) == 6
    named = RandomIdentitySampler(labels, 2, 2, labels=list("a?bb?a"), ignore_label="?")
    assert sorted(named) == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: RandomIdentitySampler(d, 30, 4), "batch_size=28 or 32, or num_instances=3 or 5"),
        (lambda d: RandomIdentitySampler(d, 4, 8), "smaller.*batch_size=8, or num_instances=4"),
        (lambda d: RandomIdentitySampler(d, 64, 4), "only 12.*batch_size=48, or num_instances=8"),
        (lambda d: RandomIdentitySampler(d, 8, 0), "num_instances=0"),
        (lambda d: RandomIdentitySampler(d, 8, 2, epoch_covers="all"), "'all'"),
        (lambda d: RandomIdentitySampler(d, 8, 2, labels=[1, 2]), "each of the.*list of 2"),
        (lambda d: RandomIdentitySampler(d, 8, 2, cameras=True), "Pass cameras="),
        (lambda d: RandomIdentitySampler(Numbers(9), 8, 2), "Pass labels="),
        (lambda d: RandomIdentitySampler(TensorDataset(*d.tensors * 2), 8, 2), "Pass labels="),
        (lambda d: RandomIdentitySampler(table([-1, -1]), 2, 2), "No identity"),
        (lambda d: RandomIdentitySampler([], 2, 2), "is empty"),
        (lambda d: RandomIdentitySampler(Handwritten(LABELS), 8, 2, labels="y"), "leave it out"),
        (lambda d: DataLoader(d, 16, sampler=RandomIdentitySampler(d, 8, 2)), "batch_size=8\\.$"),
        (lambda d: DataLoader(d, batch_sampler=RandomIdentitySampler(d, 8, 2)), "as sampler="),
        (lambda d: setattr(loader_over(d), "batch_size", 7), "batch_size=6 or 8"),
        (lambda d: setattr(loader_over(d), "batch_size", 26), "batch_size=24"),
        (lambda d: clone(loader_over(d), batch_size=7), "batch_size=6 or 8"),
    ],
)
def test_errors_name_what_would_work(make, message):
    with pytest.raises(ValueError, match=message):
        make(table(LABELS))


@pytest.mark.parametrize(("make", "workers"), [(table, 0), (table, 2), (Handwritten, 2)])
def test_new_pseudo_labels_each_epoch(make, workers):
    count = len(LABELS)
    loader = loader_over(make(LABELS), num_workers=workers, persistent_workers=workers > 0)
    for clusters in (5, 20):
        pseudo = (torch.arange(count) % clusters).tolist()
        loader.relabel(range(count), pseudo)
        length, batches = len(loader), list(loader)
        check_epoch(items(batches), pseudo, 8, 2)
        assert length == len(batches)
        assert all(y.tolist() == [pseudo[i] for i in x] for x, y in batches)
    loader.relabel(range(10), -1)
    assert set(flat(loader)) == set(range(10, count))
    loader.revert(range(count))
    check_epoch(items(loader), LABELS, 8, 2)


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["next", "next", "resize", "relabel", "replace", "exclude", "resume"]),
        st.integers(0, len(LABELS) - 1),
    ),
    max_size=14,
)


@given(STEPS, st.sampled_from([None, 5]), st.booleans())
@settings(max_examples=60)
def test_any_changes_keep_every_guarantee_and_resume_exactly(steps, seed, cameras):
    def new(size, workers):
        options = {"generator": torch.Generator(), "cameras": CAMERAS if cameras else None}
        return loader_over(table(LABELS), size, 2, options, seed=seed, num_workers=workers)

    labels, usable, seen = list(LABELS), set(range(len(LABELS))), set()
    steady, resumed = new(8, 2), new(8, 0)
    iterators = [iter(steady), iter(resumed)]

    def advance():
        left = len(steady) - len(delivered)
        batches = [next(iterator, None) for iterator in iterators]
        assert (batches[0] is None) == (left == 0)
        if batches[0] is not None:
            assert items(batches)[0] == items(batches)[1]
            delivered.append(batch := items(batches)[0])
            check_batch(batch, labels, steady.batch_size, 2, usable)
            assert usable.issuperset(batch)
            seen.update(batch)
        return left

    delivered = []
    advance()
    for step, index in steps:
        if step == "next" and advance() <= 1:
            break
        if step in ("relabel", "replace"):
            labels[index] = index % 14
        elif step == "exclude":
            usable.discard(index)
        for loader in (steady, resumed):
            if step == "resize":
                loader.batch_size = 2 + 2 * (index % 4)
            elif step == "relabel":
                loader.relabel(index, labels[index])
            elif step == "replace":
                loader.replace(index, (index, labels[index]))
            elif step == "exclude":
                loader.exclude(index)
        if step == "resume" and len(delivered) < len(steady):
            state, resumed = through_a_file(resumed.state_dict()), new(steady.batch_size, 0)
            resumed.load_state_dict(state)
            iterators[1] = iter(resumed)
    else:
        due = [labels[index] for index in usable - seen]
        assert not due or len(steady) - len(delivered) >= fewest(due, steady.batch_size, 2)
        while advance():
            pass
    assert seen >= usable
    assert items(steady) == items(resumed)


def test_a_state_as_of_a_batch_before_a_resize():
    loader = loader_over(table(LABELS), with_info=True, seed=0)
    iterator = iter(loader)
    (first, _), info = next(iterator)
    next(iterator)
    loader.batch_size = 6
    next(iterator)
    resumed = loader_over(table(LABELS), 6)
    resumed.load_state_dict(loader.state_dict(after=info))
    rest = items(resumed)
    for batch in rest:
        check_batch(batch, LABELS, 6, 2)
    assert {*first.tolist(), *itertools.chain(*rest)} == set(range(len(LABELS)))


def test_batches_out_of_turn_and_a_resize():
    class Slow(Handwritten):
        def __getitem__(self, index):
            time.sleep(0 if torch.utils.data.get_worker_info().id else 0.02)
            return super().__getitem__(index)

    labels = people(30)
    loader, seen = loader_over(Slow(labels), num_workers=2, in_order=False), []
    for step, (batch, _) in enumerate(loader):
        check_batch(batch.tolist(), labels, loader.batch_size, 2)
        seen += batch.tolist()
        loader.batch_size = [8, 8, 8, 6, 6, 6, 10][step % 7]
    assert set(seen) == set(range(len(labels)))


def test_a_fixed_number_of_batches_survives_changes():
    loader, sizes = loader_over(table(LABELS), sampler={"num_batches": 4}), []
    for batch, _ in loader:
        loader.batch_size = 4
        loader.exclude(batch[:1])
        sizes.append(len(batch))
    assert sizes == [8, 4, 4, 4]


def test_too_few_identities_is_an_error_until_it_is_put_right():
    loader = loader_over(table(LABELS), num_workers=2)
    iterator = iter(loader)
    next(iterator)
    loader.relabel(range(len(LABELS)), torch.arange(len(LABELS)) % 2)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"only 2\. Use batch_size=4"):
            next(iterator)
    loader.batch_size = 4
    assert all(sorted(y.tolist()) == [0, 0, 1, 1] for _, y in iterator)


def test_labels_that_the_samples_do_not_hold_are_not_mixed_with_theirs():
    names = [f"person {label}" for label in LABELS]
    loader = loader_over(table(LABELS), sampler={"labels": names})
    loader.replace(0, 0, field=0)
    check_epoch(items(loader), names, 8, 2)
    loader.relabel(0, 3)
    with pytest.raises(ValueError, match="such as index 1"):
        iter(loader)
    pseudo = [index % 6 for index in range(len(names))]
    loader.relabel(range(len(names)), pseudo)
    check_epoch(items(loader), pseudo, 8, 2)


def test_a_column_other_than_the_label_follows_its_own_edits():
    count = len(LABELS)
    dataset = StackDataset(index=range(count), who=LABELS, label=[0] * count)
    loader = loader_over(dataset, sampler={"labels": "who"})
    loader.relabel(range(count), 1)
    loader.replace([0, 1], [77, 77], field="who")
    check_epoch([batch["index"].tolist() for batch in loader], [77, 77, *LABELS[2:]], 8, 2)


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
def test_labels_changed_in_the_dataset_show_in_the_next_epoch(kind):
    dataset = Handwritten(LABELS)
    loader = kind(dataset, 8, sampler=RandomIdentitySampler(dataset, 8, 2))
    list(loader)
    dataset.targets = [index % 5 for index in range(len(LABELS))]
    check_epoch(items(loader), dataset.targets, 8, 2)


def test_copies_and_resizes_leave_the_users_sampler_alone():
    dataset = table(LABELS)
    sampler = RandomIdentitySampler(dataset, 8, 2)
    theirs = TorchLoader(dataset, 8, sampler=sampler)
    resized = upgrade(theirs)
    resized.batch_size = 12
    copies = copy.deepcopy(resized), pickle.loads(pickle.dumps(resized))
    for loader in (clone(theirs, batch_size=12), clone(upgrade(theirs), batch_size=12), *copies):
        check_epoch(items(loader), LABELS, 12, 2)
        assert len(loader.sampler) == 12 * len(loader)
    check_epoch(items(theirs), LABELS, 8, 2)


def test_a_subclass_that_iterates_itself_is_a_foreign_sampler():
    class Backwards(RandomIdentitySampler):
        def __iter__(self):
            return iter([3, 2, 1, 0])

    dataset = table(LABELS)
    assert items(DataLoader(dataset, 4, sampler=Backwards(dataset, 4, 2))) == [[3, 2, 1, 0]]


def test_several_labels_can_be_ignored():
    labels = [0, -1, 1, 1, 2, 2, 0]
    for ignored in ([-1, 0], {-1, 0}):
        assert sorted(RandomIdentitySampler(table(labels), 4, 2, ignore_label=ignored)) == [
            2,
            3,
            4,
            5,
        ]


def test_identities_are_those_after_the_target_transform():
    fine = [*range(8), -1]
    coarse = TransformedDataset(table(fine), target_transform=lambda y: abs(y) // 2)
    groups = cut(RandomIdentitySampler(coarse, 8, 2), 2)
    assert sorted(map(sorted, groups)) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    for unusable in (lambda y: y.float(), lambda y: torch.randint(2, ()).item()):
        dataset = TransformedDataset(table(LABELS), target_transform=unusable)
        check_epoch(cut(RandomIdentitySampler(dataset, 8, 2), 8), LABELS, 8, 2)


def test_an_image_folder_goes_by_its_samples_and_not_by_stale_targets(tmp_path):
    from torchvision.datasets import ImageFolder

    (tmp_path / "one").mkdir()
    for number in range(8):
        (tmp_path / "one" / f"{number}.png").touch()
    dataset, labels = ImageFolder(tmp_path), [0, 1] * 4
    dataset.samples = [(path, y) for (path, _), y in zip(dataset.samples, labels, strict=True)]
    check_epoch(cut(RandomIdentitySampler(dataset, 4, 2), 4), labels, 4, 2)


def test_a_sampler_made_for_another_dataset_is_refused():
    dataset = table(LABELS)
    with pytest.raises(ValueError, match=f"made for {len(LABELS)} samples.*has 20"):
        DataLoader(Subset(dataset, range(20)), 8, sampler=RandomIdentitySampler(dataset, 8, 2))


def test_the_users_sampler_still_steers_after_a_resize():
    dataset = table(LABELS)
    sampler = RandomIdentitySampler(dataset, 8, 2)
    loader = DataLoader(dataset, 8, sampler=sampler)
    loader.batch_size = 4
    loader.batch_size = 6
    sampler.labels = [index % 5 for index in range(len(LABELS))]
    check_epoch(items(loader), sampler.labels, 6, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_substitute_keeps_its_group_of_one_identity(workers):
    dataset, labels = Numbers(24, bad=(0, 5, 6, 20, 21, 22, 23)), [i // 4 for i in range(24)]
    sampler = RandomIdentitySampler(dataset, 8, 4, labels=labels)
    loader = DataLoader(dataset, 8, sampler=sampler, on_error="substitute", num_workers=workers)
    groups = cut(flat(loader), 4)
    assert [len({labels[index] for index in group}) for group in groups] == [1] * 6
