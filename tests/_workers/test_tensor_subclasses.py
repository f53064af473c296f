"""A tensor's class, attributes and slots survive every way that it takes through the loader."""

import copyreg
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from helpers import TorchLoader, assert_same, through_a_file
from torchvision import tv_tensors

from liveloader import DataLoader, TransformedDataset


class Slotted(torch.Tensor):
    __slots__ = ("lengths", "unset")


class Mixed(Slotted):
    """It has inherited slots, and attributes too."""


class Stateful(torch.Tensor):
    def __getstate__(self):
        return "/".join(map(str, self.lengths))

    def __setstate__(self, state):
        self.lengths, self.restored = [int(each) for each in state.split("/")], True


def packed(kind, size=3, lengths=(1, 2)):
    tensor = torch.arange(float(size)).as_subclass(kind)
    tensor.lengths = list(lengths)
    if kind is Mixed:
        tensor.tag = "mixed"
    return tensor


def described(tensor):
    names = ("lengths", "unset", "tag", "restored")
    return type(tensor), tensor.shape, [getattr(tensor, name, None) for name in names]


def same(value):
    return value


each_kind = pytest.mark.parametrize("kind", [Slotted, Mixed, Stateful])


@each_kind
@pytest.mark.parametrize("size", [3, 50_000])
def test_from_a_worker_as_in_torch(kind, size):
    options = {"batch_size": None, "num_workers": 1, "collate_fn": lambda _: packed(kind, size)}
    (ours,), (theirs,) = DataLoader([0], **options), TorchLoader([0], **options)
    assert described(ours) == described(theirs) and ours.lengths == [1, 2]
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("table", ["copyreg", "multiprocessing"])
def test_a_registered_reduction_is_used_as_in_torch(table, monkeypatch):
    reducers = copyreg.dispatch_table if table == "copyreg" else ForkingPickler._extra_reducers
    monkeypatch.setitem(reducers, Slotted, lambda tensor: (list, (tensor.lengths,)))
    options = {"batch_size": None, "num_workers": 1, "collate_fn": same}
    data = [packed(Slotted)]
    assert list(DataLoader(data, **options)) == list(TorchLoader(data, **options)) == [[1, 2]]


@each_kind
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("listed", [False, True])
def test_through_edits(kind, workers, listed):
    def sample(tensor):
        return ([tensor] if listed else tensor), 0

    def tensor_of(sample):
        return sample[0][0] if listed else sample[0]

    data = [sample(packed(kind))] * 2
    loader = DataLoader(data, None, num_workers=workers, collate_fn=same)
    given = packed(kind, lengths=[3])
    loader.replace([1], [sample(given)[0]], field=0)
    given.lengths.append(4)
    for samples in (list(loader), loader.fetch([0, 1]), list(loader)):
        old, new = map(tensor_of, samples)
        assert (type(new), old.lengths, new.lengths) == (kind, [1, 2], [3])
        assert new.tolist() == [0, 1, 2]
        new.lengths.clear()  # it is the caller's


def test_a_state_refuses_slots_and_loads_one_that_holds_only_the_numbers():
    empty = torch.zeros(3).as_subclass(Slotted)
    saver = DataLoader([(empty, 0)], None, collate_fn=same)
    saver.replace([0], torch.ones(1, 3), field=0)
    loader = DataLoader([(packed(Slotted), 0)], None, collate_fn=same)
    loader.load_state_dict(through_a_file(saver.state_dict()))
    assert_same(next(iter(loader))[0], torch.ones(3).as_subclass(Slotted))
    loader.replace([0], [packed(Slotted)], field=0)
    with pytest.raises(TypeError, match="there is a Slotted"):
        loader.state_dict()


@pytest.mark.parametrize("kind", [Slotted, Stateful, torch.Tensor, tv_tensors.Mask])
def test_the_cache_declines_what_it_cannot_hold_whole(kind):
    dataset = TransformedDataset([0, 1], lambda _: packed(kind), deterministic=True)
    loader = DataLoader(dataset, None, collate_fn=same, cache="1MB")
    with pytest.warns(UserWarning, match=f"not cached, because a sample holds a {kind.__name__}"):
        samples = [*loader, *loader]
    assert [described(each) for each in samples] == [described(packed(kind))] * 4


def test_the_cache_sees_a_change_to_a_slot():
    table = packed(Slotted)
    dataset = TransformedDataset([0], lambda _: torch.tensor(table.lengths), deterministic=True)
    loader = DataLoader(dataset, None, cache="1MB")
    assert [each.tolist() for each in loader] == [[1, 2]]
    table.lengths = [3]
    assert [each.tolist() for each in loader] == [[3]]


@each_kind
def test_onto_a_device(kind):
    (batch,) = DataLoader([packed(kind)], None, collate_fn=same, device="meta")
    assert batch.is_meta and type(batch) is kind and batch.lengths == [1, 2]
