"""Given only torch's arguments, we deliver what torch's loader does, bit for bit."""

import inspect
import itertools
import pickle
import warnings
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from helpers import (
    Noisy,
    Numbers,
    Stream,
    TorchLoader,
    assert_same,
    draws,
    items,
    numbers,
    seed_all,
)
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from liveloader import DataLoader


def history(kind, make_dataset, make_options, workers, steps=None, epochs=3):
    """The batches of some epochs, among the random numbers that training would draw."""
    seed_all()
    options = make_options()
    loader = kind(make_dataset(), **options, **workers)
    seen = []
    for _ in range(epochs):
        iterator = iter(loader)
        seen.append(draws())
        seen += [(batch, draws()) for batch in itertools.islice(iterator, steps)]
        del iterator
    generator = options.get("generator")
    return [*seen, generator and generator.get_state()]


def assert_like_torch(*args, **options):
    assert_same(history(DataLoader, *args, **options), history(TorchLoader, *args, **options))


class Eager:
    """Draws as soon as it is opened, so that every iter() shows."""

    def __init__(self, grouped):
        self.grouped = grouped

    def __iter__(self):
        order = torch.randperm(23).tolist()
        return iter([order[:3], order[3:4], order[4:15], order[15:]] if self.grouped else order[:6])


class Lazy:
    """Draws for every key, so that the moment of every pull shows."""

    def __iter__(self):
        return (int(torch.randint(23, ())) for _ in range(22))


def seeded():
    return torch.Generator().manual_seed(5)


def noisy_collate(samples):
    return data.default_collate(samples), draws()


def tag(worker):
    data.get_worker_info().dataset.tag = f"{worker} {torch.initial_seed()} {draws()}"


SAMPLING = {
    "sequential": lambda: {"batch_size": 4},
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": seeded()},
    "one batch": lambda: {"batch_size": 23, "shuffle": True, "generator": seeded()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "unbatched eager": lambda: {"batch_size": None, "sampler": Eager(False)},
    "eager": lambda: {"batch_size": 4, "sampler": Eager(False)},
    "lazy": lambda: {"batch_size": 3, "sampler": Lazy()},
    "batch_sampler": lambda: {"batch_sampler": Eager(True)},
    "stock batch_sampler": lambda: {"batch_sampler": data.BatchSampler(Lazy(), 4, True)},
    "replacement": lambda: {"batch_size": 9, "sampler": data.RandomSampler(range(23), True, 40)},
    "weighted": lambda: {"batch_size": 5, "sampler": data.WeightedRandomSampler(range(23), 12)},
    "subset": lambda: {"batch_size": 5, "sampler": data.SubsetRandomSampler(np.arange(3, 20))},
    "distributed": lambda: {"batch_size": 5, "sampler": data.DistributedSampler(range(23), 2, 1)},
    "tensor keys": lambda: {"batch_size": 5, "sampler": torch.randperm(23)},
    "negative keys": lambda: {"batch_size": 2, "sampler": [-1, 3, -23]},
    "collate_fn": lambda: {"batch_size": 4, "shuffle": True, "collate_fn": noisy_collate},
}
WORKERS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
}
on_all_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


@on_all_workers
@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
@pytest.mark.parametrize("dataset", [Noisy, lambda: numbers(23)], ids=["as written", "fused"])
def test_sampling(dataset, sampling, workers):
    assert_like_torch(dataset, sampling, workers)


@on_all_workers
@pytest.mark.parametrize("steps", [1, 3, 6])
def test_epochs_left_early(steps, workers):
    assert_like_torch(Noisy, SAMPLING["generator"], workers, steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_methods_and_worker_init_fn(method):
    workers = {"num_workers": 2, "multiprocessing_context": method, "worker_init_fn": tag}
    workers["persistent_workers"] = True
    ours = history(DataLoader, Noisy, SAMPLING["shuffle"], workers)
    workers["multiprocessing_context"] = "fork"  # torch's gives the same, and starts sooner
    assert_same(ours, history(TorchLoader, Noisy, SAMPLING["shuffle"], workers))


class Together(Noisy):
    def __getitems__(self, keys):
        return {"keys": torch.tensor(keys), "draws": draws()}


Point = namedtuple("Point", "x y")


class Custom:
    def __init__(self, samples):
        self.values = torch.tensor([sample["key"] for sample in samples])

    def __eq__(self, other):
        return torch.equal(self.values, other.values)


class Assorted(data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        large = torch.rand(3, 64, 64)
        return OrderedDict(
            large=large,
            nested=[Point(large.permute(2, 1, 0), index), (np.random.rand(70, 70), np.int8(index))],
            types=[large.to(kind) for kind in (torch.bfloat16, torch.bool, torch.complex64)],
            many=[large + i for i in range(20)],
            empty=torch.empty(0, 3),
            text="é" * 9000 * index,
            mixed=torch.ones(2, dtype=torch.float64 if index % 2 else torch.float32),
        )


class Awkward(data.Dataset):
    """What only a collate_fn of the user's own can put into a batch."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        from torchvision import tv_tensors

        return {
            "ragged": torch.rand(index * 5000),
            "channels last": torch.rand(80, 80, 3).permute(2, 0, 1),
            "sparse": torch.eye(3).to_sparse(),
            "with grad": torch.rand(3, requires_grad=True),
            "subclass": tv_tensors.Mask(torch.rand(100, 100)),
            "array": np.asfortranarray(np.random.rand(100, 90)),
            "objects": np.array([None, "a"], dtype=object),
            "scalar": torch.tensor(index),
        }


def identity(samples):
    return samples


def shuffled_pipe():
    return IterableWrapper(range(30)).shuffle().sharding_filter()


DATASETS = {
    "__getitems__": (Together, {"collate_fn": identity}),
    "subset of __getitems__": (
        lambda: data.Subset(Together(), [3, 1, 2]),
        {"collate_fn": identity},
    ),
    "random_split": (lambda: data.random_split(Noisy(), [15, 8])[0], {"shuffle": True}),
    "stack": (lambda: data.StackDataset(a=Noisy(), b=Noisy()), {}),
    "string keys": (Noisy, {"sampler": ["a", "b", "c", "d"]}),
    "tuple keys": (Noisy, {"sampler": [(1, 2), (3, 4)]}),
    "list keys": (lambda: numbers(9), {"sampler": [[1, 2], [3, 4]], "batch_size": None}),
    "list keys in batches": (lambda: numbers(9), {"sampler": [[1, 2], [3, 4]]}),
    "plain list": (lambda: [(i, "x", 0.5) for i in range(8)], {}),
    "no columns": (lambda: data.TensorDataset(torch.rand(9, 0)), {}),
    "empty": (lambda: numbers(0), {}),
    "assorted": (Assorted, {}),
    "awkward": (Awkward, {"collate_fn": identity}),
    "custom batch": (Noisy, {"collate_fn": Custom}),
    "None batch": (Noisy, {"collate_fn": lambda samples: None}),
    "iterable": (lambda: Stream(41, noisy=True), {}),
    "iterable drop_last": (lambda: Stream(41, noisy=True), {"drop_last": True}),
    "iterable unbatched": (lambda: Stream(11, noisy=True), {"batch_size": None}),
    "iterable empty": (lambda: Stream(0), {}),
    "chain": (lambda: Stream(7) + Stream(9), {}),
    "IterDataPipe": (shuffled_pipe, {"shuffle": True}),
    "MapDataPipe": (lambda: SequenceWrapper(list(range(10))), {"shuffle": True}),
}


@on_all_workers
@pytest.mark.parametrize(("dataset", "options"), DATASETS.values(), ids=DATASETS)
def test_kinds_of_dataset(dataset, options, workers):
    assert_like_torch(dataset, lambda: {"batch_size": 3, **options}, workers)


@on_all_workers
def test_an_iterable_epoch_left_early(workers):
    assert_like_torch(lambda: Stream(90, noisy=True), SAMPLING["sequential"], workers, steps=2)


@on_all_workers
def test_an_empty_group_reaches_collate_fn(workers):
    options = {"batch_sampler": [[1], [], [], [2, 3]], "collate_fn": len}
    assert_like_torch(Noisy, lambda: options, workers)


def test_out_of_order_delivery_has_torchs_batches():
    options = {"batch_size": 4, "num_workers": 2, "in_order": False}
    assert sorted(items(DataLoader(Numbers(30), **options))) == items(TorchLoader(Numbers(30), 4))


def test_the_signature_begins_as_torchs():
    ours, theirs = (
        inspect.signature(kind.__init__).parameters for kind in (DataLoader, TorchLoader)
    )
    shape = [(p.name, p.default, p.kind) for p in ours.values()]
    assert shape[: len(theirs)] == [(p.name, p.default, p.kind) for p in theirs.values()]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "spoon", "num_workers": 1},
        {"multiprocessing_context": 3, "num_workers": 1},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"batch_size": True},
        {"drop_last": 1},
        {"dataset": Stream(3), "shuffle": True},
        {"dataset": [], "shuffle": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_mistakes_are_rejected_as_torch_rejects_them(options):
    options = {"dataset": numbers(4), **options}
    with pytest.raises((ValueError, TypeError, AssertionError)) as theirs:
        iter(TorchLoader(**options))
    with pytest.raises(theirs.type):
        iter(DataLoader(**options))


def test_no_prefetch_is_an_assertion_error_as_in_torch():
    with pytest.raises(AssertionError, match="prefetch_factor"):
        iter(DataLoader(numbers(4), num_workers=1, prefetch_factor=0))


@pytest.mark.parametrize("name", ["sampler", "batch_sampler", "drop_last", "dataset"])
def test_the_guard_stays(name):
    with pytest.raises(ValueError, match=name):
        setattr(DataLoader(numbers(4)), name, None)


def test_an_assigned_attribute_applies_to_the_next_iterator():
    loader = DataLoader(numbers(4), 2)
    list(loader)
    loader.collate_fn = len
    assert list(loader) == [2, 2]


def test_length_follows_a_dataset_that_grows():
    dataset = [1, 2, 3]
    loader = DataLoader(dataset, 2, shuffle=True)
    list(loader)
    dataset += [4, 5]
    assert len(loader) == len(iter(loader)) == len(list(loader)) == 3


def test_length_needs_a_sampler_that_has_one():
    loader = DataLoader(numbers(23), sampler=Lazy())
    for _ in loader:
        with pytest.raises(TypeError):
            len(loader)


def test_iterators_are_independent_unless_workers_persist(counting):
    loader = counting(4, 2)
    first = iter(loader)
    next(first)
    second = iter(loader)
    assert (first is second) == loader.persistent_workers
    assert len(items(second)) == 2
    assert len(items(first)) == (0 if loader.persistent_workers else 1)
    with pytest.raises(NotImplementedError):
        pickle.dumps(first)


def test_an_iterable_longer_than_it_said_warns():
    class Modest(Stream):
        def __len__(self):
            return 2

    loader = DataLoader(Modest(3))
    assert len(loader) == len(iter(loader)) == 2
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        list(loader)


def test_too_many_workers_warn_in_torchs_words():
    with pytest.warns(UserWarning, match="This DataLoader will create 999 worker"):
        DataLoader(numbers(4), num_workers=999)


def test_pin_memory_pins_or_warns_as_torch_does(counting):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(counting(8, 4, pin_memory=True))
    pins = torch.cuda.is_available()
    assert [batch[0].is_pinned() for batch in batches] == [pins] * 2
    assert any("'pin_memory' argument is set" in str(w.message) for w in caught) != pins


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


def endless(base):
    """The pattern by which detection libraries keep workers alive."""

    class Endless(base):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
            self.iterator = super().__iter__()

        def __iter__(self):
            return itertools.islice(self.iterator, len(self.batch_sampler.sampler))

    return Endless


def overriding(base):
    index_sampler = property(lambda self: data.BatchSampler(range(9), 2, False))
    return type("Overriding", (base,), {"_index_sampler": index_sampler})


def with_own_attributes(base):
    class Own(base):
        max_errors = None

        def __init__(self, *args, **options):
            self.seed, self.pad_last = 3, True
            super().__init__(*args, **options)
            self.with_info, self.on_error, self.edits = True, print, []
            assert (self.seed, self.max_errors) == (3, None)

    return Own


@on_all_workers
@pytest.mark.parametrize("subclass", [endless, overriding, with_own_attributes])
def test_subclasses_written_for_torch(subclass, workers):
    args = Noisy, SAMPLING["shuffle"], workers
    assert_same(history(subclass(DataLoader), *args), history(subclass(TorchLoader), *args))


def test_an_iterator_can_be_reset(counting):
    loader = counting(4, 2)
    iterator = iter(loader)
    list(iterator)
    iterator._reset(loader)
    assert items(iterator) == [[0, 1], [2, 3]]


def test_rare_values_from_a_worker():
    samples = [(torch.empty(0, dtype=torch.uint16), np.frombuffer(bytes(16), np.uint8))]
    (((empty, array),),) = DataLoader(samples, num_workers=1, collate_fn=identity)
    array += 1
    assert (empty.shape, empty.dtype, array.sum()) == ((0,), torch.uint16, 16)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("role", ["sampler", "batch_sampler"])
def test_a_sampler_that_is_its_own_iterator_is_not_begun_again(role, workers):
    class Rewinding:
        def __iter__(self):
            self.left = [[0, 1], [2, 3], [4]]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop(0)

    options = {role: Rewinding(), "batch_size": None if role == "sampler" else 1}
    batches = itertools.islice(DataLoader(numbers(5), num_workers=workers, **options), 9)
    assert items(batches) == [[0, 1], [2, 3], [4]]
