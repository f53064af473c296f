"""Changing samples and labels while training."""

import collections
import copy
import threading

import numpy as np
import pytest
import torch
from helpers import Numbers, Stream, TorchLoader, assert_same, flat, items, numbers, through_a_file
from PIL import Image
from torch.utils.data import BatchSampler, Dataset, StackDataset, Subset, TensorDataset
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from vision import cifar, mnist, recipe

from liveloader import DataLoader, TransformedDataset


def pairs(count=12):
    return [(torch.full((2,), float(i)), i) for i in range(count)]


def values(loader):
    return [(x.tolist(), y.item()) for xs, ys in loader for x, y in zip(xs, ys, strict=True)]


def from_a_thread(function, *args, **options):
    thread = threading.Thread(target=function, args=args, kwargs=options)
    thread.start()
    thread.join()


@pytest.mark.parametrize("call", [lambda f, *args, **kw: f(*args, **kw), from_a_thread])
def test_an_edit_shows_in_the_very_next_batch_and_lasts_until_reverted(counting, call):
    loader = counting(40, 4)
    iterator = iter(loader)
    next(iterator)
    call(loader.replace, [5, 30], torch.tensor([-5, -30]), field=0)
    edited = [-i if i in (5, 30) else i for i in range(40)]
    assert flat(iterator) == edited[4:]
    assert flat(loader) == flat(loader) == edited
    iterator = iter(loader)
    next(iterator)
    call(loader.revert, [5, 30])
    assert flat(iterator) == list(range(4, 40))


def test_exclusion_mid_epoch(counting):
    loader = counting(100, 8, shuffle=True)
    iterator = iter(loader)
    batches = [next(iterator), next(iterator)]
    excluded = sorted(set(range(100)) - set(flat(batches)))[::17]
    loader.exclude([*excluded, flat(batches)[0]])
    promised = len(loader)
    batches += iterator
    assert len(excluded) == 5
    assert sorted(flat(batches)) == sorted(set(range(100)) - set(excluded))
    assert [len(batch) for batch in items(batches)] == [8] * 11 + [7]
    assert promised == 12
    assert len(loader) == len(list(loader)) == 12


def test_nearly_or_wholly_excluded():
    loader = DataLoader(numbers(100_000), 2, shuffle=True)
    loader.exclude(range(3, 100_000))
    assert sorted(flat(loader)) == [0, 1, 2]
    loader.exclude([0, 1, 2])
    assert (len(loader), list(loader)) == (0, [])


def test_exclusions_shorten_the_groups_of_a_foreign_batch_sampler():
    loader = DataLoader(Numbers(6), batch_sampler=[[0, 1], [2, -3], [4, 5]], num_workers=1)
    loader.exclude([1, 2, 3])
    assert items(loader) == [[0], [4, 5]]


def test_only_the_spoiled_job_is_made_again():
    reads = torch.zeros(40, dtype=torch.int64).share_memory_()

    class Counted(Numbers):
        def __getitem__(self, index):
            reads[index] += 1
            return super().__getitem__(index)

    loader = DataLoader(Counted(40), 2, num_workers=2, prefetch_factor=4, with_info=True)
    for _, info in loader:
        loader.replace(info.indices, [0, 0], field=0)
        loader.exclude(info.indices)
        if info.position == 10:
            loader.replace([15], [0], field=0)
    assert set(reads.ne(1).nonzero().flatten().tolist()) <= {0, 14, 15}  # 0 was the template


@pytest.mark.parametrize("workers", [0, 2])
def test_relabelled_cifar_is_still_fused_and_augmented_afresh(workers):
    dataset = cifar(recipe())
    loader = DataLoader(dataset, 20, num_workers=workers)
    loader.relabel(torch.arange(10), torch.full((10,), 3))
    ((first, labels),), ((second, _),) = loader, loader
    assert labels.tolist() == [3] * 10 + list(range(10))
    assert not torch.equal(first[:10], second[:10])
    assert loader.report().path == "fused"
    assert "labels=10" in loader.report()
    assert dataset.targets == list(range(10)) * 2


TIERS = {
    "fused": {"num_workers": 2},
    "partly fused": {"collate_fn": lambda samples: torch.utils.data.default_collate(samples)},
    "as written": {"fuse": False, "num_workers": 2},
}


@pytest.mark.parametrize("options", TIERS.values(), ids=TIERS)
@pytest.mark.parametrize("make", [cifar, mnist])
@pytest.mark.parametrize("whole", [False, True])
def test_a_replacement_before_the_transform_is_treated_as_a_stored_image(make, whole, options):
    def dataset():
        # Partly fused, a replaced sample takes its random numbers from another stream.
        crop = v1.CenterCrop(30) if "collate_fn" in options else v1.RandomCrop(30, 4)
        steps = v1.Compose([crop, v1.RandomHorizontalFlip(1), v1.ToTensor()])
        leaf = make(steps)
        return leaf, make(steps) + Subset(leaf, range(19, -1, -1))

    (leaf, changed), (_, original) = dataset(), dataset()
    loader = DataLoader(original, 7, shuffle=True, seed=0, pad_last=True, **options)
    donors = loader.fetch([2, 3], before_transform=True)
    if whole:
        loader.replace([39, 20], donors, before_transform=True)
        leaf.targets[0], leaf.targets[19] = 2, 3
    else:
        loader.replace([39, 20], [image for image, _ in donors], field=0, before_transform=True)
    leaf.data[[0, 19]] = leaf.data[[2, 3]]
    wanted = DataLoader(changed, 7, shuffle=True, seed=0, pad_last=True, **options)
    assert_same([list(loader), list(loader)], [list(wanted), list(wanted)])


@pytest.mark.parametrize("options", TIERS.values(), ids=TIERS)
def test_a_replacement_after_the_transform_is_delivered_as_given(options):
    loader = DataLoader(cifar(recipe(), lambda label: label + 100), 20, **options)
    given = torch.rand(2, 3, 32, 32)
    loader.replace([4, 9], given, field=0, before_transform=False)
    loader.relabel([4], [7])
    ((images, labels),) = loader
    assert torch.equal(images[[4, 9]], given)
    assert labels[3:6].tolist() == [103, 7, 105]


def test_images_may_be_given_as_tensors_or_arrays():
    dataset = cifar(v1.PILToTensor())
    loader = DataLoader(dataset, 20)
    ((images, _),) = loader
    loader.replace([0], images[5:6], field=0, before_transform=True)
    loader.replace([1], dataset.data[6:7], field=0, before_transform=True)
    assert torch.equal(next(iter(loader))[0][:2], images[5:7])


def test_photos_of_any_size_and_a_broken_file_can_be_replaced(tmp_path):
    (tmp_path / "a").mkdir()
    for size in range(5, 9):
        Image.new("RGB", (size, size)).save(tmp_path / "a" / f"{size}.png")
    (tmp_path / "a" / "5.png").write_bytes(b"broken")
    steps = v1.Compose([v1.Resize((4, 4)), v1.PILToTensor()])
    loader = DataLoader(datasets.ImageFolder(tmp_path, steps), 4, num_workers=1)
    new = [(Image.new("RGB", (size, 20), (9, 9, 9)), 1) for size in (30, 40)]
    loader.replace([0, 2], new, before_transform=True)
    loader.load_state_dict(through_a_file(loader.state_dict()))
    ((images, labels),) = loader
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([9, 0, 9, 0], [1, 0, 1, 0])


class Hidden(Dataset):
    def __init__(self):
        self.transform = recipe()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (32, 32))), index


@pytest.mark.parametrize(
    "dataset",
    [cifar(recipe()), Hidden(), TransformedDataset(pairs(), lambda x: x + np.random.rand())],
)
def test_a_random_transform_leaves_no_default(dataset):
    loader = DataLoader(dataset)
    with pytest.raises(ValueError, match="before_transform"):
        loader.replace([0], [dataset[0][0]], field=0)
    loader.replace([0], [5], field=1)


def test_a_hidden_transform_points_to_transformed_dataset():
    with pytest.raises(TypeError, match="TransformedDataset"):
        DataLoader(Hidden()).replace([0], [None], field=0, before_transform=True)
    with pytest.raises(TypeError, match="TransformedDataset"):
        DataLoader(Hidden()).fetch([0], before_transform=True)


@pytest.mark.parametrize(
    ("edit", "error", "named"),
    [
        (lambda loader: loader.relabel([0, 12], [1, 1]), IndexError, "12"),
        (lambda loader: loader.exclude([0, -1]), IndexError, "-1"),
        (lambda loader: loader.revert([0, 99]), IndexError, "99"),
        (lambda loader: loader.fetch([12]), IndexError, "12"),
        (lambda loader: loader.exclude([0.5]), TypeError, "integer"),
        (lambda loader: loader.exclude(torch.ones(12, dtype=torch.bool)), TypeError, "mask"),
        (lambda loader: loader.exclude([[0, 1]]), TypeError, "flat"),
        (lambda loader: loader.relabel([0, 1], [1, 2.5]), ValueError, "2.5.*int64"),
        (lambda loader: loader.relabel([0, 1], [1, float("nan")]), ValueError, "nan"),
        (lambda loader: loader.relabel([0, 1], [1, "cat"]), TypeError, "cat"),
        (lambda loader: loader.relabel([0, 1], [1]), ValueError, "2 indices but 1"),
        (lambda loader: loader.relabel([], [1]), ValueError, "0 indices but 1"),
        (lambda loader: loader.relabel([0], torch.ones(1, 3)), ValueError, r"shape \(3,\)"),
        (lambda loader: loader.replace([0], torch.ones(1, 3), 0), ValueError, r"\(3,\).*\(2,\)"),
        (lambda loader: loader.replace([0, 1], [[1, 2], [1]], 0), ValueError, "index 1"),
        (lambda loader: loader.replace([0], [[1e300, 0]], 0), ValueError, "float32"),
        (lambda loader: loader.replace([0], torch.ones(1, 2), 2), ValueError, "field=2"),
        (lambda loader: loader.replace([0], torch.ones(1, 2)), TypeError, "field="),
        (lambda loader: loader.replace([0], [([1, 2], 0.5)]), ValueError, r"values\[1\]"),
        (lambda loader: loader.revert([0], "label"), ValueError, "labels"),
    ],
)
def test_a_bad_edit_says_what_is_wrong_and_applies_nothing(edit, error, named):
    loader = DataLoader(pairs(), 4)
    loader.relabel([0], [9])
    before = values(loader)
    with pytest.raises(error, match=named):
        edit(loader)
    assert values(loader) == before


def test_values_are_copied_and_brought_to_the_datasets_types():
    loader = DataLoader(pairs(4), 4)
    given = torch.tensor([[0.1, 2], [3, 4], [5, 6]], dtype=torch.float64, requires_grad=True)
    loader.replace(np.array([1, 2, 2], np.int16), given, field=0)
    loader.relabel({3}, np.array([7.0]))
    loader.relabel(torch.tensor(0), torch.tensor(True))
    loader.exclude([]), loader.relabel([], []), loader.replace(torch.empty(0), torch.empty(0, 2), 0)
    given.data.zero_()
    wanted = [torch.tensor([[0, 0], [0.1, 2], [5, 6], [3, 3]]), torch.tensor([1, 1, 2, 7])]
    for _ in range(2):
        (batch,) = loader
        assert_same(batch, wanted)
        batch[0].zero_()
    assert type(loader.fetch([3])[0][1]) is int


def test_the_latest_edit_wins_and_each_kind_reverts_alone():
    loader = DataLoader(pairs(2), 2)
    loader.relabel([0, 1], 5)
    loader.replace([0], [([8, 8], 6)])
    assert values(loader) == [([8, 8], 6), ([1, 1], 5)]
    loader.replace([0], [[9, 9]], field=0)
    loader.relabel([0], [7])
    loader.exclude([1])
    assert values(loader) == [([9, 9], 7)]
    loader.revert([0, 1], "values")
    assert values(loader) == [([0, 0], 7)]
    loader.revert([0, 1], "exclusion")
    assert values(loader) == [([0, 0], 7), ([1, 1], 5)]
    loader.revert([0, 1], "labels")
    assert values(loader) == [([0, 0], 0), ([1, 1], 1)]


def test_a_fetched_input_can_be_put_back_without_losing_its_label():
    loader = DataLoader(cifar(recipe()), 20)
    loader.relabel([2], [8])
    loader.replace([2], loader.fetch([2], before_transform=True), before_transform=True)
    assert next(iter(loader))[1][2] == 8
    assert loader.fetch([2], edited=False)[0][1] == 2


def test_fetched_samples_are_the_callers():
    dataset = TensorDataset(torch.ones(3, 2))
    for before in (False, True):
        DataLoader(dataset).fetch([0], before)[0][0].zero_()
    assert dataset.tensors[0].all()


Record = collections.namedtuple("Record", "tokens extras")


def records():
    return [
        collections.OrderedDict(
            label=f"class {i}",
            record=Record(list(range(i + 1)), {"weight": np.float32(i), "note": None}),
            mask=tv_tensors.Mask(torch.full((2, 2), i, dtype=torch.uint8)),
            half=torch.full((2,), i, dtype=torch.bfloat16),
            boxes=[{"x": i}] * i,
        )
        for i in range(6)
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_of_any_structure_can_be_replaced_saved_and_loaded(workers):
    data = records()
    loader = DataLoader(data, 6, collate_fn=list, num_workers=workers)
    loader.replace([1, 2], [data[5], data[3]])
    loader.replace([0], [data[4]["record"]], field="record")
    loader.relabel([2], ["other"])
    wanted = [*records()[:1], data[5], copy.copy(data[3]), *data[3:]]
    wanted[0]["record"], wanted[2]["label"] = data[4]["record"], "other"
    other = DataLoader(data, 6, collate_fn=list)
    other.load_state_dict(through_a_file(loader.state_dict()))
    assert_same([list(loader), list(other)], [[wanted]] * 2)
    assert_same(data, records())


def test_an_object_of_ones_own_can_be_a_sample_but_not_be_saved():
    loader = DataLoader([collections.deque([1])] * 2, 2, collate_fn=list)
    loader.replace([1], [collections.deque([2])])
    assert list(loader) == [[collections.deque([1]), collections.deque([2])]]
    with pytest.raises(TypeError, match=r"deque.*edits=False"):
        loader.state_dict()
    assert loader.state_dict(edits=False)["edits"] is None


def test_the_label_is_never_guessed():
    triples = TensorDataset(torch.zeros(2), torch.zeros(2), torch.zeros(2))
    for dataset in (triples, [{"label": 0, "target": 0}], [{"y": 0}], [0]):
        with pytest.raises(ValueError, match="label_field="):
            DataLoader(dataset).relabel([0], [1])
    loader = DataLoader(triples, 2, label_field=-1)
    loader.relabel([0], [1])
    assert [field.tolist() for field in next(iter(loader))] == [[0, 0], [0, 0], [1, 0]]
    with pytest.raises(ValueError, match="label_field='y'"):
        DataLoader(triples, label_field="y").relabel([0], [1])


def test_a_nested_field_on_the_fused_path():
    loader = DataLoader(StackDataset(a=numbers(3), b=TensorDataset(*torch.zeros(2, 3))), 3)
    loader.replace([1], [(4, 5)], field="b")
    (batch,) = loader
    assert [part.tolist() for part in batch["b"]] == [[0, 4, 0], [0, 5, 0]]
    assert loader.report().path == "fused"


def test_edits_reach_getitems_unbatched_samples_and_substitutes():
    class Together(Numbers):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    for loader, wanted in [
        (DataLoader(Together(3), 3), [[0, 9, 2]]),
        (DataLoader(Numbers(3), None), [0, 9, 2]),
        (DataLoader(Numbers(2, [0]), 2, on_error="substitute"), [[9, 9]]),
    ]:
        loader.replace([1], [9], field=0)
        assert items(loader) == wanted


def test_edits_that_cannot_be_applied_are_refused():
    with pytest.raises(TypeError, match="map-style"):
        DataLoader(Stream(4)).exclude([0])
    loader = DataLoader(numbers(4), None, sampler=BatchSampler(range(4), 2, False))
    loader.exclude([0])
    with pytest.raises(TypeError, match="integer index"):
        list(loader)
    loader.revert([0])
    assert flat(loader) == [0, 1, 2, 3]


def test_shared_edits(counting):
    first = counting(8, 2)
    second = counting(8, 4, edits=first.edits)
    iterator = iter(second)
    first.exclude([1])
    second.replace([2], [-2], field=0)
    assert flat(iterator) == flat(first) == [0, -2, 3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match="dataset of 8"):
        counting(4, edits=first.edits)


def test_a_dataset_that_grows_can_be_edited_at_its_new_end():
    dataset = pairs(2)
    loader = DataLoader(dataset, 4)
    loader.relabel([1], [7])
    dataset += pairs(2)
    assert [label for _, label in values(loader)] == [0, 7, 0, 1]
    loader.relabel([3], [8])
    assert [label for _, label in values(loader)] == [0, 7, 0, 8]


@pytest.mark.parametrize("length", [5000, 10**12])
def test_many_edits_equal_a_dict(length):
    class Huge:
        def __len__(self):
            return length

        def __getitem__(self, index):
            return 0, -1

    rng, wanted = np.random.default_rng(0), {}
    population = rng.integers(length, size=5000)
    loader = DataLoader(Huge(), 5000, sampler=population.tolist())
    for step in range(300):
        indices = rng.choice(population, rng.integers(1, 3000 if step % 50 == 0 else 60))
        if step % 4 == 3:
            loader.revert(indices)
            wanted = {i: v for i, v in wanted.items() if i not in indices}
        else:
            labels = rng.integers(1000, size=len(indices))
            loader.relabel(indices, labels)
            wanted.update(zip(indices.tolist(), labels.tolist(), strict=True))
    assert next(iter(loader))[1].tolist() == [wanted.get(i, -1) for i in population.tolist()]


def test_an_edit_leaves_the_random_states_alone():
    loader = DataLoader(cifar(recipe()))
    before = torch.get_rng_state()
    loader.relabel([0], [1])
    assert torch.equal(torch.get_rng_state(), before)


# Changes made to the dataset itself


class Scaled(Numbers):
    factor = 1

    def set_epoch(self, epoch):
        self.factor = epoch

    def __getitem__(self, index):
        return (super().__getitem__(index)[0] * self.factor,)


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS)
def test_refresh(workers):
    dataset = Scaled(8)
    loader = DataLoader(dataset, 2, **workers)
    iterator = iter(loader)
    next(iterator)
    dataset.factor = 10
    loader.refresh()
    assert flat(iterator) == [20, 30, 40, 50, 60, 70]
    dataset.factor = -1
    loader.refresh()
    assert flat(loader) == list(range(0, -8, -1))


def test_refresh_can_change_the_path():
    dataset = cifar(v1.ToTensor())
    loader = DataLoader(dataset, 5, num_workers=2)
    iterator = iter(loader)
    next(iterator)
    dataset.transform = v1.Compose([v1.Resize(8), v1.ToTensor()])
    loader.refresh()
    assert_same(list(iterator), list(TorchLoader(dataset, 5))[1:])


def test_refresh_refuses_a_stream_in_mid_epoch():
    loader = DataLoader(Stream(8))
    for _ in loader:
        with pytest.raises(RuntimeError, match="between epochs"):
            loader.refresh()
    loader.refresh()


@pytest.mark.parametrize("workers", WORKERS)
def test_set_epoch_reaches_nested_datasets_and_samplers(workers):
    sampler = torch.utils.data.DistributedSampler(range(4), 1, 0, shuffle=False)
    nested = Subset(TransformedDataset(Scaled(2)) + Scaled(3), range(5))
    loader = DataLoader(nested, 1, sampler=sampler, with_info=True, **workers)
    assert flat(batch for batch, _ in loader) == [0, 1, 0, 1]
    pids = [worker.pid for worker in loader._iterator._workers] if loader._iterator else []
    loader.set_epoch(3)
    iterator = iter(loader)
    assert next(iterator)[1].epoch == sampler.epoch == 3
    assert next(iterator)[0][0] == 3
    loader.set_epoch(5)
    assert flat(batch for batch, _ in iterator) == [0, 5]
    assert not pids or pids == [worker.pid for worker in iterator._workers]


def test_set_epoch_reaches_a_stream_in_persistent_workers():
    class Epochs(Stream):
        def set_epoch(self, epoch):
            self.count = epoch

    loader = DataLoader(Epochs(1), num_workers=1, persistent_workers=True)
    assert flat(loader) == [0]
    loader.set_epoch(3)
    assert flat(loader) == [0, 1, 2]


# Datasets whose samples are not all alike


@pytest.mark.parametrize("fuse", [True, False])
def test_each_part_of_a_concat_dataset_keeps_its_own_types(fuse):
    floats = TensorDataset(torch.rand(2, 3, 32, 32), torch.arange(2))
    stored = TensorDataset(torch.full((2, 3, 32, 32), 200, dtype=torch.uint8), torch.arange(2))
    scaled = TransformedDataset(stored, v1.ConvertImageDtype(torch.float32))
    pictures = cifar(v1.ToTensor(), count=2)
    pictures.targets = torch.arange(2)
    loader = DataLoader(Subset(floats + (scaled + pictures), range(5, -1, -1)), 6, fuse=fuse)
    before = list(loader)
    loader.replace([5, 0, 2], loader.fetch([5, 0, 2], True), before_transform=True)
    assert_same(list(loader), before)

    mixed = DataLoader(floats + cifar(v1.ToTensor(), count=2), 2, fuse=fuse)
    mixed.relabel([0, 2], [7, 8])
    assert [labels.tolist() for _, labels in mixed] == [[7, 1], [8, 1]]
    with pytest.raises(ValueError, match=r"2\.5"):
        mixed.relabel([0, 2], [0, 2.5])
    assert next(iter(mixed))[1][0] == 7


def test_a_value_is_judged_by_its_own_sample_where_types_differ():
    loader = DataLoader([{"label": 0}, {"label": 0.5, "extra": 1}], None)
    loader.relabel([0], [1])
    loader.replace([0, 1], loader.fetch([0, 1]))
    loader.relabel([1], [0.25])
    assert list(loader) == [{"label": 1}, {"label": 0.25, "extra": 1}]


def test_the_fused_path_never_casts_a_replacement_of_an_older_type():
    dataset = cifar(v1.ToTensor())
    loaders = [DataLoader(dataset, 2, fuse=fuse) for fuse in (True, False)]
    for loader in loaders:
        loader.replace([1], torch.full((1, 3, 32, 32), 0.7), 0)
    dataset.transform = v1.PILToTensor()
    assert_same(*map(list, loaders))


def test_a_broken_sample_behind_getitems_can_be_replaced():
    class Together(Numbers):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    loader = DataLoader(Together(3, bad=[1]), 3)
    loader.replace([1], [(9,)])
    assert items(loader) == [[0, 9, 2]]


def test_edits_beyond_a_dataset_that_shrank_can_be_saved_and_reverted():
    dataset = pairs()
    loader = DataLoader(dataset)
    loader.relabel([10], [1])
    del dataset[6:]
    loader.load_state_dict(loader.state_dict())
    loader.revert([10])
    assert "Edits" not in loader.report()


def test_an_edit_of_a_field_that_is_gone_says_so():
    source, loader = DataLoader(pairs()), DataLoader(Numbers(12))
    source.relabel([0], [1])
    loader.load_state_dict(source.state_dict())
    with pytest.raises(TypeError, match="no such field"):
        list(loader)


def test_fetch_under_a_seed_leaves_the_random_states_and_the_images_alone():
    loader = DataLoader(cifar(recipe()), seed=0)
    before = torch.get_rng_state()
    assert not torch.equal(loader.fetch([0])[0][0], loader.fetch([0])[0][0])
    assert torch.equal(torch.get_rng_state(), before)
    images = [Image.new("L", (1, 1))]
    DataLoader(images).fetch([0])[0].putpixel((0, 0), 9)
    assert images[0].getpixel((0, 0)) == 0
