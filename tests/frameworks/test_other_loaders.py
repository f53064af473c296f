"""Cloning and diagnosing the loaders of other libraries, each against the library itself."""

import os

import datasets
import numpy as np
import pytest
import torch
import torch_geometric.loader as pyg
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from helpers import Stream, TorchLoader, assert_same, flat, items, numbers, rows, through_a_file
from monai import data as monai_data
from monai import transforms as monai_transforms
from opacus.data_loader import DPDataLoader
from pytorch_metric_learning.samplers import MPerClassSampler
from timm.data.loader import MultiEpochsDataLoader, PrefetchLoader, fast_collate
from torch_geometric.data import Data, TemporalData
from torch_geometric.sampler import NeighborSampler, SamplerOutput
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler as StatefulRandomSampler

from liveloader import CannotClone, DataLoader, TransformedDataset, clone, diagnose, upgrade


def sizes(loader):
    return [len(batch) for batch in items(loader)]


def ring(count=1200):
    nodes = torch.arange(count)
    edges = torch.stack([nodes.repeat(3), torch.cat([(nodes + k) % count for k in (1, 2, 3)])])
    return Data(x=nodes.float()[:, None], edge_index=edges)


class PlainNeighbors(NeighborSampler):
    """PyG's sampler with its one compiled routine, which needs a separate build, in Python."""

    def _sample(self, seed, seed_time=None, **options):
        nodes, sources, targets, edges = {n: i for i, n in enumerate(seed.tolist())}, [], [], []
        for place, node in enumerate(seed.tolist()):
            start, stop = self.colptr[node : node + 2].tolist()
            for edge in (
                start + torch.randperm(stop - start)[: self.num_neighbors.values[0]]
            ).tolist():
                sources.append(nodes.setdefault(self.row[edge].item(), len(nodes)))
                targets.append(place)
                edges.append(edge)
        return SamplerOutput(*map(torch.tensor, (list(nodes), sources, targets, edges)))


def described(loader):
    torch.manual_seed(0)
    return [batch.to_dict() for batch in loader]


@pytest.mark.filterwarnings("ignore:Using '.*' without a 'pyg-lib'")
@pytest.mark.parametrize("filter_per_worker", [True, False])
@pytest.mark.parametrize("kind", [pyg.NeighborLoader, pyg.LinkNeighborLoader, pyg.LinkLoader])
def test_pyg_neighbor_loaders(kind, filter_per_worker):
    def make(size):
        graph = ring()
        sampler = PlainNeighbors(graph, [2])
        options = {"batch_size": size, "shuffle": True, "filter_per_worker": filter_per_worker}
        if kind is not pyg.NeighborLoader:
            options.update(edge_label_index=graph.edge_index[:, :900], edge_label=torch.arange(900))
        if kind is pyg.LinkLoader:
            return kind(graph, sampler, **options)
        return kind(graph, [2], neighbor_sampler=sampler, **options)

    loader = make(128)
    iterator = iter(loader)
    next(iterator)
    twin = clone(loader, batch_size=512)
    assert type(twin) is kind
    assert_same(described(twin), described(make(512)))
    assert (loader.batch_size, len(list(iterator))) == (128, len(make(128)) - 1)
    with pytest.raises(CannotClone):
        upgrade(loader)


def test_pyg_data_loader():
    loader = pyg.DataLoader([ring(4)] * 5, batch_size=1)
    for twin in (clone(loader, batch_size=3), upgrade(loader, batch_size=3)):
        assert [batch.num_graphs for batch in twin] == [3, 2]


def test_loaders_that_keep_their_size_elsewhere_are_refused():
    events = TemporalData(src=torch.arange(8), dst=torch.arange(8), t=torch.arange(8))
    with pytest.raises(CannotClone, match="Construct a new one"):
        clone(pyg.TemporalDataLoader(events, batch_size=2), batch_size=4)
    private = DPDataLoader.from_data_loader(TorchLoader(numbers(8), 2))
    with pytest.raises(CannotClone, match="make_private"):
        clone(private, batch_size=4)
    with pytest.raises(CannotClone, match="privacy"):
        upgrade(private)


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
@pytest.mark.parametrize("length", [{}, {"length_before_new_iter": 50}])
def test_m_per_class_is_rebuilt(kind, length):
    labels = torch.arange(48) % 6
    loader = kind(numbers(48), 8, sampler=MPerClassSampler(labels, 2, 8, **length))
    if length:
        list(loader)  # which shuffles its list of labels
    twin = clone(loader, batch_size=12)
    assert len(twin.sampler) == len(MPerClassSampler(labels, 2, 12, **length))
    if length:
        for (batch,) in twin:
            assert labels[batch].unique(return_counts=True)[1].tolist() == [2] * 6
    with pytest.raises(CannotClone, match="multiple of 2"):
        clone(loader, batch_size=9)
    with pytest.raises(CannotClone, match="number of unique labels"):
        clone(loader, batch_size=14)


def test_m_per_class_without_a_size_needs_no_rebuilding():
    sampler = MPerClassSampler(torch.arange(48) % 6, 2, length_before_new_iter=48)
    next(iterator := iter(loader := DataLoader(numbers(48), 4, sampler=sampler)))
    loader.batch_size = 12
    assert sizes(iterator) == [12, 12, 12, 8] and loader.sampler is sampler
    with pytest.warns(UserWarning, match="m_per_class=2"):
        loader.exclude([0])


@pytest.mark.parametrize("accumulated", [1, 2])
def test_length_grouping_is_rebuilt(accumulated):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    texts = [{"input_ids": [i] * (1 + i * 7 % 23)} for i in range(900)]

    def make(kind, size):
        generator = torch.Generator().manual_seed(3)
        sampler = LengthGroupedSampler(size * accumulated, dataset=texts, generator=generator)
        return kind(texts, size, sampler=sampler, collate_fn=list)

    loader, wanted = make(DataLoader, 2), list(make(TorchLoader, 3))
    assert list(clone(loader, batch_size=3)) == wanted
    loader.batch_size = 3
    assert list(loader) == wanted


@pytest.mark.filterwarnings("ignore:.set_vital")
def test_torchdata():
    loader = StatefulDataLoader(numbers(10), 2, shuffle=True)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    twin = clone(loader, batch_size=4)
    assert (type(twin), sizes(twin)) == (StatefulDataLoader, [4, 4, 2])
    assert type(twin.batch_sampler) is type(loader.batch_sampler)
    assert len(flat(loader)) == 8

    fresh = StatefulDataLoader(numbers(10), 2)
    fresh.state_dict()
    twin = clone(fresh, batch_size=4)
    next(iter(twin))
    twin.load_state_dict(twin.state_dict())
    assert flat(twin) == [4, 5, 6, 7, 8, 9]


def test_a_sampler_of_torchdatas_resumes_through_its_iterator():
    def make():
        return DataLoader(numbers(20), 3, sampler=StatefulRandomSampler(range(20)), num_workers=2)

    loader, resumed = make(), make()
    iterator = iter(loader)
    next(iterator)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert flat(resumed) == flat(iterator)


def test_accelerate_in_one_process():
    prepared = Accelerator(cpu=True).prepare(TorchLoader(numbers(10), 2))
    twin = clone(prepared, batch_size=4)
    assert type(twin) is type(prepared)
    assert (sizes(twin), sizes(prepared), twin.total_batch_size) == ([4, 4, 2], [2] * 5, 4)


@pytest.mark.parametrize("split_batches", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_accelerate_keeps_its_sharding(rank, split_batches):
    def make(size, dataset):
        loader = TorchLoader(dataset, size)
        return prepare_data_loader(loader, None, 2, rank, split_batches, dispatch_batches=False)

    Accelerator(cpu=True)
    assert items(clone(make(4, numbers(32)), batch_size=2)) == items(make(2, numbers(32)))
    with pytest.raises(CannotClone, match="before prepare"):
        clone(make(4, Stream(32)), batch_size=2)
    with pytest.raises(CannotClone, match="before prepare"):
        clone(make(4, numbers(32)), shuffle=True)


def test_timm():
    loader = MultiEpochsDataLoader(numbers(10), 2)
    iterator = iter(loader)
    next(iterator)
    twin = clone(loader, batch_size=4)
    assert (type(twin), sizes(twin), sizes(twin)) == (type(loader), [4, 4, 2], [4, 4, 2])
    assert flat(iterator) == list(range(2, 10))
    for workers in (0, 1):
        twin = clone(
            clone(MultiEpochsDataLoader(numbers(10), 2), num_workers=workers), batch_size=5
        )
        assert (sizes(twin), flat(twin)) == ([5, 5], list(range(10)))

    images = [(np.full((3, 4, 4), i, np.uint8), i) for i in range(6)]
    inner = TorchLoader(images, 2, collate_fn=fast_collate)
    prefetcher = PrefetchLoader(inner, device=torch.device("cpu"))
    twin = clone(prefetcher, batch_size=4)
    assert (type(twin), sizes(twin), sizes(prefetcher)) == (PrefetchLoader, [4, 2], [2, 2, 2])
    assert rows(twin) == rows(prefetcher)


def test_an_unknown_version_warns_and_a_missing_name_is_refused(monkeypatch):
    loader = StatefulDataLoader(numbers(10), 2)
    monkeypatch.setattr("torchdata.__version__", "1.0")
    with pytest.warns(UserWarning, match="torchdata before 1, and this is 1.0"):
        assert sizes(clone(loader, batch_size=5)) == [5, 5]
    del loader._initial_iter_for_state_dict
    with pytest.raises(CannotClone, match="has no _initial_iter_for_state_dict"):
        clone(loader)


@pytest.mark.parametrize("kind", [monai_data.DataLoader, monai_data.ThreadDataLoader])
def test_monai(kind):
    loader = kind(numbers(10), batch_size=2)
    torch.rand(5)
    before = torch.get_rng_state()
    twin = clone(loader, batch_size=4)
    assert torch.equal(torch.get_rng_state(), before)
    assert (type(twin), sizes(twin)) == (kind, [4, 4, 2])


def albumentations_noise():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    steps = albumentations.Compose([albumentations.RandomCrop(2, 2), albumentations.GaussNoise()])
    return lambda image: steps(image=image)["image"]


def monai_noise():
    return monai_transforms.Compose([monai_transforms.RandGaussianNoise(1.0), np.asarray])


@pytest.mark.parametrize("make", [albumentations_noise, monai_noise])
def test_seed_reaches_private_generators(make):
    def epoch(size, workers):
        images = [(np.arange(192, dtype=np.uint8).reshape(8, 8, 3),)] * 8
        return rows(
            DataLoader(TransformedDataset(images, make()), size, num_workers=workers, seed=0)
        )

    assert epoch(2, 0) == epoch(3, 2)
    assert len(set(map(tuple, epoch(2, 0)))) > 5


def test_diagnose_on_other_libraries():
    table = datasets.Dataset.from_dict({"x": [0.5] * 40, "label": [0] * 20 + [1] * 20})
    (stream := table.to_iterable_dataset(2)).set_epoch(17)
    graphs = [Data(x=torch.rand(3, 2), y=torch.tensor([n // 20])) for n in range(40)]
    loaders = {
        TorchLoader(table, 4, True): [],
        TorchLoader(stream, 4, num_workers=2): ["sorted-labels"],
        pyg.DataLoader(graphs, 4): ["sorted-labels"],
        Accelerator(cpu=True).prepare(TorchLoader(table, 4, True)): [],
    }
    for loader, kinds in loaders.items():
        diagnosis = diagnose(loader, training=True)
        assert ([each.kind for each in diagnosis.findings], diagnosis.unfinished) == (kinds, [])
    assert stream.epoch == 17
