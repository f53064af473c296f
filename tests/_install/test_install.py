"""`install()`, against what torch's loader does without it."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from deferring import counts
from helpers import Noisy, Numbers, Stream, TorchLoader, assert_same, flat, items, numbers, seed_all
from PIL import Image
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler
from torch.utils.data import dataloader as torchs_module
from vision import photo_folder

import liveloader
from liveloader import DataLoader, clone, install, uninstall, upgrade
from liveloader._diagnostics.target import Target
from liveloader._install.subclasses import why_unsafe

pytestmark = pytest.mark.usefixtures("uninstalled_after")


class Named(TorchLoader):
    """It has attributes with the names of our options, from before and after torch's part."""

    def __init__(self, dataset, size, seed=None, **options):
        self.seed, self.cache = seed, {}
        super().__init__(dataset, size, **options)
        self.device = "elsewhere"


class Doubling(TorchLoader):
    def __iter__(self):
        return ([2 * x] for (x,) in super().__iter__())


class Explicit(TorchLoader):
    def __init__(self, *args, **options):
        TorchLoader.__init__(self, *args, **options)

    def __iter__(self):
        yield from TorchLoader.__iter__(self)


class Wrapping(TorchLoader):
    def _get_iterator(self):
        return super()._get_iterator()


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(TorchLoader):
    """One iterator for all epochs, as detection code bases have it."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


def epochs(loader):
    seed_all()
    return [list(loader), list(loader)]


def test_every_spelling_gives_a_live_loader():
    before = TorchLoader(numbers(4))
    install()
    from torch.utils.data import DataLoader as Later

    class Derived(Later):
        pass

    for kind in (TorchLoader, Later, torchs_module.DataLoader, TorchLoader[int], Derived):
        loader = kind(numbers(6), 2)
        assert isinstance(loader, DataLoader) and isinstance(loader, TorchLoader)
        assert type(loader).__name__ == kind.__name__
        first = next(iterator := iter(loader))
        loader.batch_size = 4
        assert items([first, *iterator]) == [[0, 1], [2, 3, 4, 5]]
        assert loader.report().path == "fused"
    assert isinstance(loader, Derived) and not isinstance(TorchLoader(numbers(1)), Derived)
    assert isinstance(DataLoader(numbers(1)), Later) and isinstance(before, Later)
    assert not isinstance(before, DataLoader)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("kind", [TorchLoader, Named, Doubling, Explicit, Wrapping, Endless])
def test_batches_are_torchs(kind, workers):
    def run():
        seed_all()
        loader = kind(Numbers(10) if kind is Doubling else Noisy(), 4, shuffle=True, **workers)
        return isinstance(loader, DataLoader), epochs(loader), len(loader)

    _, *wanted = run()
    install()
    is_live, *got = run()
    assert is_live
    assert_same(got, wanted)


@pytest.mark.filterwarnings("ignore:cache= keeps nothing")
def test_a_loaders_attributes_stay_the_programs():
    install(seed=3, cache="1MB")
    loader = Named(Noisy(), 4, shuffle=True)
    assert (loader.seed, loader.cache, loader.device) == (None, {}, "elsewhere")
    assert_same(list(loader), list(DataLoader(Noisy(), 4, True, seed=3)))
    plain = TorchLoader(numbers(4), 4)
    assert not hasattr(plain, "device") and plain.cache.size == 10**6 and plain.edits.is_empty()
    public = {name: value for name, value in vars(plain).items() if not name.startswith("_")}
    assert len(type(plain)(**{**public, "batch_sampler": None})) == 1  # as Ignite rebuilds one
    plain.distributed, plain.device = True, "elsewhere"
    assert items(plain) == [[0, 1, 2, 3]]


def test_a_subclass_that_passes_its_own_type_to_super_stays_torchs():
    class ByType(TorchLoader):
        def __iter__(self):
            return super(type(self), self).__iter__()

    class ByAttribute(TorchLoader):
        def __len__(self):
            return super(self.__class__, self).__len__()

    class Harmless(TorchLoader):
        def __init__(self, *args):
            super(self.__class__, self).__init__(*args)

        def __iter__(self):
            return super().__iter__() if self.__class__.__name__ else type(self)

    install()
    for kind in (ByType, ByAttribute, Harmless):
        loader = kind(numbers(4), 2)
        assert (items(loader), len(loader)) == ([[0, 1], [2, 3]], 2)
        assert isinstance(loader, DataLoader) == (kind is Harmless)


def test_torchs_refusals_and_signature_stay():
    signature = inspect.signature(TorchLoader)
    install()
    loader = TorchLoader(numbers(4))
    assert inspect.signature(TorchLoader) == inspect.signature(type(loader)) == signature
    with pytest.raises(ValueError, match="sampler attribute should not be set"):
        loader.sampler = [0]
    with pytest.raises(ValueError, match="mutually exclusive"):
        TorchLoader(numbers(4), shuffle=True, sampler=[0])
    with pytest.raises(TypeError, match="seed"):
        TorchLoader(numbers(4), seed=0)


class OwnIterator(TorchLoader):
    def _get_iterator(self):
        return torchs_module._SingleProcessDataLoaderIter(self)


class Peeking(TorchLoader):
    def __iter__(self):
        iterator = super().__iter__()
        return (iterator._dataset_fetcher.fetch(keys) for keys in self.batch_sampler)


class ByHand(TorchLoader):
    def __iter__(self):
        return (self.dataset[keys] for keys in self.batch_sampler)


class Clashing(TorchLoader):
    def __init__(self, *args):
        super().__init__(*args)
        self._session = "of a database"


class Saving(TorchLoader):
    def state_dict(self):
        return {}


class Pickling(TorchLoader):
    def __getstate__(self):
        return vars(self)


class Closing:
    def close(self):
        pass


class MixedIn(TorchLoader, Closing):
    pass


class Registering(TorchLoader):
    def __init_subclass__(cls):
        raise AssertionError


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        (OwnIterator, "OwnIterator uses _SingleProcessDataLoaderIter"),
        (Peeking, "Peeking uses _dataset_fetcher"),
        (ByHand, "ByHand iterates in its own way"),
        (Clashing, "_session, a name that a live loader needs"),
        (Saving, "its own state_dict"),
        (Pickling, "__getstate__ of its own"),
        (MixedIn, "Closing has a close"),
        (Registering, "__init_subclass__"),
    ],
)
def test_a_subclass_that_needs_torchs_engine_keeps_it(kind, why):
    install(seed=0)
    loader = kind(numbers(4), 2)
    assert type(loader) is kind and why in why_unsafe(loader)
    assert items(loader) == [[0, 1], [2, 3]]


def test_a_loader_that_cannot_become_live_is_left_as_it_was():
    class Late(TorchLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.groups = [[1, 0]]

        _index_sampler = property(lambda self: vars(self)["groups"])

    names = vars(Late(numbers(2))).keys()
    install()
    loader = Late(numbers(2))
    assert type(loader) is Late and vars(loader).keys() == names and items(loader) == [[1, 0]]


@pytest.mark.parametrize("kind", [TorchLoader, Named, Doubling])
def test_copies_are_live_and_keep_options_and_edits(kind):
    install(seed=1)
    loader = kind(numbers(9), 4, shuffle=True)
    loader.exclude([3])
    uninstall()
    twins = [pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), copy.copy(loader)]
    twins += [] if kind is Doubling else [clone(loader)]
    wanted = items(loader)
    assert len(flat(kind(numbers(9), 4))) == 9 and sum(map(len, wanted)) == 8
    assert [(type(twin), items(twin)) for twin in twins] == [(type(loader), wanted)] * len(twins)


@pytest.mark.parametrize("kind", [TorchLoader, Explicit])
def test_calling_a_live_loaders_class_is_calling_the_one_written(kind):
    install(on_error="skip")
    live = type(kind(numbers(1)))
    assert items(live(Numbers(3, bad=[1]), 3)) == [[0, 2]]
    uninstall()
    assert live(numbers(3), 3).report().path == "fused"


def test_upgrade_keeps_the_options_and_shares_the_sampler():
    install(on_error="skip")
    sampler = DistributedSampler(range(8), 1, 0)
    loader = upgrade(TorchLoader(Numbers(8, bad=[2]), 8, sampler=sampler), with_info=True)
    sampler.set_epoch(5)
    (((x,), info),) = loader
    assert x.tolist() == info.indices.tolist() == [n for n in sampler if n != 2]


def test_uninstall_leaves_torch_as_it_was_and_live_loaders_running():
    members = dict(vars(TorchLoader))
    uninstall()
    install(seed=0)
    install(on_error="skip")
    loader = TorchLoader(Numbers(6, bad=[5]), 2, num_workers=1)
    next(iterator := iter(loader))
    uninstall()
    assert dict(vars(TorchLoader)) == members and type(TorchLoader(numbers(1))) is TorchLoader
    loader.batch_size = 4
    assert items(iterator) == [[2, 3, 4]] and loader.state_dict()["seed"] is None


def test_uninstall_works_under_another_librarys_patch(monkeypatch):
    original = TorchLoader.__init__
    monkeypatch.setattr(TorchLoader, "__init__", original)
    install()
    ours = TorchLoader.__init__
    TorchLoader.__init__ = lambda self, *args: ours(self, *args)
    assert isinstance(TorchLoader(numbers(1)), DataLoader)
    uninstall()
    assert type(TorchLoader(numbers(1))) is TorchLoader
    install()
    assert isinstance(TorchLoader(numbers(1)), DataLoader)
    uninstall()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache": "plenty"}, ValueError, "8GB"),
        ({"seed": 1.5}, ValueError, "seed should be"),
        ({"on_error": "ignore"}, ValueError, "on_error should be"),
        ({"device": "nowhere"}, ValueError, "device should be"),
        ({"batch_size": 2}, TypeError, "no option 'batch_size'.*cache"),
        ({"distributed": True}, ValueError, r"upgrade\(loader, distributed="),
        ({"edits": None}, ValueError, "one dataset"),
    ],
)
def test_a_bad_option_is_refused_and_changes_nothing(options, error, message):
    with pytest.raises(error, match=message):
        install(**options)
    assert type(TorchLoader(numbers(1))) is TorchLoader
    install(seed=4)
    with pytest.raises(error, match=message):
        install(**options)
    assert TorchLoader(numbers(1)).seed == 4


def test_a_streams_images_are_cached(tmp_path, image_kernels):
    class Opened(torch.utils.data.IterableDataset):
        def __iter__(self):
            for path in sorted(tmp_path.rglob("*.jpg")):
                yield np.array(Image.open(path).convert("RGB"))

    photo_folder(tmp_path, [(30, 40)] * 4)
    wanted = list(TorchLoader(Opened(), 2))
    install(cache="1MB")
    loader = TorchLoader(Opened(), 2)
    assert_same([*loader, *loader], 2 * wanted)
    assert counts(loader)["cached"] == 4


@pytest.mark.filterwarnings("error")
def test_options_apply_where_they_can():
    wanted = items(TorchLoader(Stream(4), 2))
    install(cache="1MB", on_error="skip")
    with pytest.warns(UserWarning, match="cache= keeps nothing, since no image file"):
        assert items(TorchLoader(Stream(4), 2)) == wanted
    install(pad_last=True, with_info=True)
    assert items(Doubling(numbers(3), 2)) == [[0, 2], [4, 4]]
    (((x,), info),) = TorchLoader(numbers(3), batch_sampler=[[2, 0]])
    assert x.tolist() == info.indices.tolist() == [2, 0]
    assert items(DataLoader(numbers(3), 2)) == [[0, 1], [2]]  # it has options of its own


def test_a_seed_repeats_the_program_but_no_loader_repeats_another():
    def program():
        install(seed=0)
        return [flat(TorchLoader(numbers(count), 8, True))[:30] for count in (40, 40, 40, 41, 42)]

    orders = program()
    assert orders == program()
    assert orders[0] == flat(DataLoader(numbers(40), 8, True, seed=0))[:30]
    for number, order in enumerate(orders):
        for other in orders[:number]:
            assert sum(a == b for a, b in zip(order, other, strict=True)) < 8


def test_a_seed_leaves_loaders_aligned_by_their_generators():
    def orders():
        data, one, other = numbers(20), *(torch.Generator().manual_seed(1) for _ in range(2))
        groups = BatchSampler(RandomSampler(data, generator=other), 4, False)
        loaders = TorchLoader(data, 4, True, generator=one), TorchLoader(data, batch_sampler=groups)
        return list(map(flat, loaders))

    wanted = orders()
    install(seed=0)
    assert orders() == wanted


def test_among_ranks_a_seed_is_only_for_loaders_that_shard(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seeds = []
    for rank in range(2):
        install(seed=0)
        if rank == 0:
            TorchLoader(numbers(5))  # for validation
        data = numbers(8)
        seeds.append(TorchLoader(data, sampler=DistributedSampler(data, 2, rank)).seed)
        assert TorchLoader(data, shuffle=True).state_dict()["seed"] is None
    assert seeds[0] == seeds[1] is not None


def test_a_state_is_the_newest_iterators():
    install()
    loader = TorchLoader(numbers(8), 2, sampler=SequentialSampler(range(8)))
    peek, training = iter(loader), iter(loader)
    next(peek), next(training), next(training)
    resumed = TorchLoader(numbers(8), 2)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == [4, 5, 6, 7]


class Inquiring(Numbers):
    """Its samples say whether a loader made in the worker is live, and has the options."""

    def __getitem__(self, index):
        loader = TorchLoader(Numbers(2, bad=[0]), 2)
        return isinstance(loader, liveloader.DataLoader) and items(loader) == [[1]]


@pytest.mark.slow
def test_a_spawned_process_is_installed_too():
    install(on_error="skip", seed=0)
    loader = TorchLoader(Inquiring(1), num_workers=1, multiprocessing_context="spawn")
    assert [batch.item() for batch in loader] == [True]


def test_the_loader_that_diagnose_compares_with_stays_torchs():
    target = Target(TorchLoader(numbers(6), 2), training=False)
    install()
    assert type(target.reader([0], None)) is TorchLoader
