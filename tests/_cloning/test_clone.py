"""Cloning and upgrading torch's loaders and ours. Other libraries' are in tests/frameworks."""

import pytest
import torch
from helpers import Numbers, Stream, TorchLoader, assert_same, flat, items, numbers
from torch.utils import data

from liveloader import CannotClone, DataLoader, clone, register_loader, upgrade

both = pytest.mark.parametrize("kind", [TorchLoader, DataLoader])


def sizes(loader):
    return [len(batch) for batch in items(loader)]


@both
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_the_original_is_unchanged_even_mid_epoch(kind, workers):
    def make():
        return kind(Numbers(12), 4, True, generator=torch.Generator().manual_seed(1), **workers)

    loader, undisturbed = make(), make()
    iterator = iter(loader)
    first = next(iterator)
    twin = clone(loader, batch_size=5)
    assert (type(twin), twin.batch_size, len(twin), sizes(twin)) == (kind, 5, 3, [5, 5, 2])
    assert twin.dataset is loader.dataset
    assert twin.sampler.generator is twin.generator is not loader.generator
    assert [items([first, *iterator]), items(loader)] == [items(undisturbed), items(undisturbed)]


@pytest.mark.slow
@both
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"shuffle": False},
        {"shuffle": True, "batch_size": 2},
        {"num_workers": 0},
        {"num_workers": 1, "prefetch_factor": 1},
        {"drop_last": True},
        {"collate_fn": list},
        {"sampler": [3, 1, 2]},
        {"dataset": numbers(7)},
        {"batch_sampler": [[1], [0, 2]]},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_clone_equals_a_loader_made_that_way(kind, changes, shuffle):
    options = {"dataset": numbers(10), "batch_size": 4, "shuffle": shuffle, "num_workers": 2}
    merged = {**options, **changes}
    if "sampler" in changes or "batch_sampler" in changes:
        merged.update(shuffle=None, batch_size=4 if "sampler" in changes else 1)
    epochs = []
    for loader in (clone(kind(**options), **changes), TorchLoader(**merged)):
        torch.manual_seed(0)
        epochs.append((list(loader), len(loader), loader.batch_size, loader.num_workers))
    assert_same(*epochs)


@both
def test_other_kinds_of_sampling(kind):
    stock = data.BatchSampler([5, 4, 3], 2, False)
    assert items(clone(kind(numbers(6), batch_sampler=stock), batch_size=3)) == [[5, 4, 3]]
    assert sizes(clone(kind(Stream(7), 2), batch_size=3, drop_last=True)) == [3, 3]
    assert items(clone(kind(numbers(3), batch_sampler=[[2], [1]]), num_workers=1)) == [[2], [1]]
    assert items(clone(kind(numbers(2), None), num_workers=1)) == [0, 1]
    assert flat(clone(kind(numbers(3), sampler=[0]), sampler=None)) == [0, 1, 2]
    sharded = kind(numbers(8), 2, sampler=data.DistributedSampler(range(8), 2, 1))
    assert flat(clone(sharded, shuffle=False, dataset=numbers(6))) == [1, 3, 5]


class InPlace(data.Sampler):
    def __init__(self, dataset):
        self.dataset, self.order = dataset, list(range(len(dataset)))

    def __iter__(self):
        self.order.reverse()
        return iter(self.order)


def test_a_sampler_with_state_is_copied_without_its_dataset():
    dataset = numbers(4)
    loader = TorchLoader(dataset, sampler=InPlace(dataset))
    iterator = iter(loader)
    next(iterator)
    twin = clone(loader)
    list(twin)
    assert flat(iterator) == [2, 1, 0]
    assert twin.sampler.dataset is dataset


class NeverSeen(TorchLoader):
    def __init__(self, count, *, offset, per_step):
        self.offset = offset
        super().__init__(range(count), per_step, collate_fn=self.join)

    def join(self, keys):
        return [key + self.offset for key in keys], self.batch_size


def test_a_subclass_that_we_have_never_seen():
    twin = clone(NeverSeen(4, offset=10, per_step=1), batch_size=3)
    assert (type(twin), list(twin)) == (NeverSeen, [([10, 11, 12], 3), ([13], 3)])


def test_our_options_are_kept_and_our_edits_copied():
    loader = DataLoader(numbers(6), 4, shuffle=True, seed=1, pad_last=True)
    loader.exclude([0])
    list(loader)
    twin = clone(loader, batch_size=5)
    assert flat(twin) == flat(loader)[:5]
    twin.exclude([1])
    assert set(flat(loader)) == {1, 2, 3, 4, 5}
    assert set(flat(clone(loader, dataset=numbers(2)))) == {0, 1}
    assert clone(loader, edits=loader.edits, fuse=False).edits is loader.edits
    with pytest.raises(ValueError, match="pad_last"):
        clone(loader, batch_sampler=[[0]])


class OwnIteration(TorchLoader):
    def __iter__(self):
        return iter([1])


class OwnSize(TorchLoader):
    def __init__(self):
        self.events_per_batch = 4
        super().__init__(range(0, 8, 4))


class Grouping(data.Sampler):
    def __init__(self):
        self.batch_size = 2

    def __iter__(self):
        return iter(range(4))


class OwnBatchSampler(data.BatchSampler):
    def __init__(self):
        super().__init__(range(4), 2, False)


@pytest.mark.parametrize(
    ("loader", "changes", "named"),
    [
        (OwnIteration(numbers(4)), {}, "OwnIteration.*register_loader"),
        ([1, 2], {}, "list.*register_loader"),
        (OwnSize(), {"batch_size": 2}, "events_per_batch"),
        (NeverSeen(4, offset=0, per_step=1), {"collate_fn": list}, "collate_fn"),
        (TorchLoader(numbers(4), None), {"batch_size": 2}, "batch_size=None"),
        (
            TorchLoader(numbers(4), 2, sampler=Grouping()),
            {"batch_size": 4},
            "Grouping.*new sampler",
        ),
        (TorchLoader(numbers(4), sampler=iter(range(4))), {}, "one-shot"),
        (TorchLoader(numbers(4), sampler=[1]), {"shuffle": True}, "new sampler"),
        (TorchLoader(numbers(4), sampler=[1]), {"dataset": numbers(1)}, "new sampler"),
        (TorchLoader(numbers(4)), {"dataset": Stream(4)}, "iterable"),
        (
            TorchLoader(numbers(4), batch_sampler=OwnBatchSampler()),
            {"batch_size": 4},
            "OwnBatchSampler.*new batch_sampler",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(loader, changes, named):
    with pytest.raises(CannotClone, match=named):
        clone(loader, **changes)


def test_bad_arguments():
    loader = TorchLoader(numbers(4))
    with pytest.raises(TypeError, match="batchsize"):
        clone(loader, batchsize=2)
    with pytest.raises(TypeError, match="upgrade"):
        clone(loader, seed=2)
    for changes in ({"batch_size": 0}, {"num_workers": -1}, {"sampler": [0], "shuffle": True}):
        with pytest.raises(ValueError):
            clone(loader, **changes)


def test_register_loader():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

    class Special(Wrapper):
        pass

    register_loader(Wrapper, lambda old, **changes: type(old)(clone(old.inner, **changes)))
    assert sizes(clone(Special(TorchLoader(numbers(4))), batch_size=3).inner) == [3, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: TorchLoader(numbers(10), 3, True, num_workers=1, drop_last=True),
        lambda: TorchLoader(numbers(10), batch_sampler=[[1, 2], [0]]),
        lambda: TorchLoader(numbers(3), None),
        lambda: TorchLoader(Stream(7), 2),
        lambda: NeverSeen(4, offset=1, per_step=2),
    ],
)
def test_upgrade_gives_the_same_batches_on_our_engine(make):
    epochs = []
    for loader in (upgrade(make()), make()):
        torch.manual_seed(0)
        epochs.append(list(loader))
    assert_same(*epochs)
    assert type(upgrade(make())) is DataLoader


def test_upgrade_takes_options_and_live_changes():
    original = TorchLoader(numbers(5), 2)
    loader = upgrade(original, pad_last=True, num_workers=1)
    loader.batch_size = 3
    assert (items(loader), sizes(original)) == ([[0, 1, 2], [3, 4, 4]], [2, 2, 1])
    assert upgrade(loader, pad_last=False).edits is loader.edits
    with pytest.raises(CannotClone, match="OwnIteration"):
        upgrade(OwnIteration(numbers(4)))


def test_a_samplers_own_settings_are_copied():
    sharded = DataLoader(numbers(8), sampler=data.DistributedSampler(range(8), 2, 0))
    clone(sharded).set_epoch(5)
    assert sharded.sampler.epoch == 0
    sampler = data.RandomSampler(range(8), generator=torch.Generator())
    loader = TorchLoader(numbers(8), sampler=sampler)
    assert flat(clone(loader, dataset=numbers(8))) == flat(loader)


def test_a_batch_sampler_can_give_way_to_a_batch_size():
    loader = TorchLoader(numbers(5), batch_sampler=[[0]])
    assert sizes(clone(loader, batch_sampler=None, batch_size=3, shuffle=True)) == [3, 2]


def test_a_length_that_would_not_follow_is_refused():
    class Counted(TorchLoader):
        def __len__(self):
            return 2

    loader = Counted(numbers(8), 4)
    assert len(clone(loader, num_workers=1)) == 2
    for attempt in (lambda: clone(loader, batch_size=2), lambda: upgrade(loader)):
        with pytest.raises(CannotClone):
            attempt()
