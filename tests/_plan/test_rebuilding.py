"""A user's sampler at another batch size, and its groups. The samplers copy well-known habits."""

import copy
import random
import threading
import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from helpers import TorchLoader, items, numbers, seed_all, through_a_file
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, TensorDataset

from liveloader import CannotClone, DataLoader, clone

COUNT, PEOPLE, K = 96, 12, 4
LABELS = [index % PEOPLE for index in range(COUNT)]
RECORDS = [(f"{index}.jpg", label, 0) for index, label in enumerate(LABELS)]


def members_of(labels):
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    return members


def arrange(members, identities, k, rng=random):
    """Batches of so many identities with k samples each, until too few identities are left."""
    left = {label: rng.sample(list(own), len(own)) for label, own in members.items()}
    while len(ready := [label for label in left if len(left[label]) >= k]) >= identities:
        yield [int(left[label].pop()) for label in rng.sample(ready, identities) for _ in range(k)]


def joined(batches):
    return iter([index for batch in batches for index in batch])


class Reid(Sampler):
    """Like torchreid's: it keeps every argument, and derives the number of identities."""

    def __init__(self, data_source, batch_size, num_instances):
        self.data_source, self.batch_size = data_source, batch_size
        self.num_instances = num_instances
        self.people = batch_size // num_instances
        self.members = members_of(record[1] for record in data_source)
        self.length = len(data_source)
        assert self.people <= len(self.members), "too few people"

    def __iter__(self):
        return joined(arrange(self.members, self.people, self.num_instances))

    def __len__(self):
        return self.length


class Recounting(Reid):
    """Like reid-strong-baseline's: each pass corrects the length."""

    def __iter__(self):
        order = list(super().__iter__())[self.batch_size :]
        self.length = len(order)
        return iter(order)


class Endless(Sampler):
    """Like fast-reid's: other names, a seed that it draws, and seeding of the global generators."""

    def __init__(self, data_source, mini_batch_size, num_instances, seed=None):
        self.data_source, self.num_instances = data_source, num_instances
        self.people = mini_batch_size // self.num_instances
        self._world_size = 1
        self.batch_size = mini_batch_size * self._world_size
        self.members = members_of(record[1] for record in data_source)
        self._seed = int(np.random.randint(2**31) if seed is None else seed)

    def __iter__(self):
        random.seed(self._seed)
        while True:
            yield from joined(arrange(self.members, self.people, self.num_instances))


class Forgetful(Sampler):
    """It keeps neither its labels nor its batch size, and renames the rest."""

    def __init__(self, labels, batch_size, instances, seed=0):
        self.k = int(instances)
        self.people = batch_size // instances
        self.members = {label: np.array(own) for label, own in members_of(labels).items()}
        self.rng = random.Random(seed)

    def __iter__(self):
        return joined(arrange(self.members, self.people, self.k, self.rng))


class Drawing(Reid):
    """Its constructor picks the people to train on, and passes its arguments on."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        chosen = torch.randperm(PEOPLE)[:9].tolist()
        self.members = {label: self.members[label] for label in chosen}


class Numbered(Reid):
    def __init__(self, data_source, batch_size, num_instances):
        super().__init__(data_source, batch_size, num_instances)
        self.round, self.cached = 0, None

    def set_epoch(self, number):
        self.round = number

    def __iter__(self):
        rng = random.Random(self.round)
        self.cached = list(arrange(self.members, self.people, self.num_instances, rng))
        return joined(self.cached)


class Wrapper(Sampler):
    def __init__(self, inner):
        self.inner, self.total = inner, len(inner)

    def __iter__(self):
        return iter(self.inner)


class Batches:
    """A batch sampler with a derived attribute, which counts its passes."""

    def __init__(self, labels, batch_size, k):
        self.labels, self.batch_size, self.samples_per_class = labels, batch_size, k
        self.identities, self.passes = batch_size // k, 0

    def __iter__(self):
        members = members_of(self.labels.tolist())
        yield from arrange(members, self.identities, self.samples_per_class)
        self.passes += 1


class PerBatch:
    def __init__(self, labels, classes_per_batch, samples_per_class):
        self.p, self.k, self.members = classes_per_batch, samples_per_class, members_of(labels)

    def __iter__(self):
        return arrange(self.members, self.p, self.k)


class Cached(Batches):
    """It arranges its batches once, at the first pass."""

    def __iter__(self):
        if not hasattr(self, "batches"):
            self.batches = list(super().__iter__())
        return iter(self.batches)


class Stacked(BatchSampler):
    """A subclass of torch's class, around a sampler that holds the size too."""


SAMPLERS = {
    "torchreid": lambda size: Reid(RECORDS, size, K),
    "recounting": lambda size: Recounting(RECORDS, size, K),
    "endless": lambda size: Endless(RECORDS, size, K),
    "forgetful": lambda size: Forgetful(LABELS, size, K, seed=5),
    "drawing": lambda size: Drawing(RECORDS, size, K),
    "numbered": lambda size: Numbered(RECORDS, size, K),
    "wrapped": lambda size: Wrapper(Reid(RECORDS, size, K)),
}
BATCH_SAMPLERS = {
    "batches": lambda size: Batches(torch.tensor(LABELS), size, K),
    "per batch": lambda size: PerBatch(LABELS, size // K, K),
    "cached": lambda size: Cached(np.array(LABELS), size, K),
    "stacked": lambda size: Stacked(Reid(RECORDS, size, K), size, True),
}
every_sampler = pytest.mark.parametrize("name", [*SAMPLERS, *BATCH_SAMPLERS])


def make(name, size, kind=DataLoader, **options):
    seed_all(1)
    if name in SAMPLERS:
        return kind(numbers(COUNT), size, sampler=SAMPLERS[name](size), **options)
    return kind(numbers(COUNT), batch_sampler=BATCH_SAMPLERS[name](size), **options)


def epoch(loader, seed=2):
    """An epoch, or the first batches of an endless one, after which it is abandoned."""
    if seed is not None:
        seed_all(seed)
    return items(batch for batch, _ in zip(loader, range(20), strict=False))


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.fixture(autouse=True)
def _lengths_are_estimates():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Epoch . ended after")
        yield


@every_sampler
@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("how", ["clone torch's", "clone", "assign"])
def test_from_8_to_24(name, is_used, how):
    loader = make(name, 8, TorchLoader if how == "clone torch's" else DataLoader)
    if is_used:
        epoch(loader)
    original = loader.sampler if name in SAMPLERS else loader.batch_sampler
    untouched, states = copy.deepcopy(original), global_states()
    if how == "assign":
        loader.batch_size = 24
    else:
        loader = clone(loader, batch_size=24)
    assert global_states() == states

    batches = epoch(loader)
    assert batches
    for batch in batches:
        labels = np.array(LABELS)[batch].reshape(6, K)
        assert (labels == labels[:, :1]).all() and len(set(labels[:, 0])) == 6
    if name != "forgetful" or not is_used:  # whose generator has moved on
        assert batches == epoch(make(name, 24, TorchLoader))
    if (name, how) != ("forgetful", "assign"):  # the loader goes on drawing from that generator
        assert epoch_of_sampler(original) == epoch_of_sampler(untouched)


def epoch_of_sampler(sampler):
    seed_all(3)
    return [keys for keys, _ in zip(sampler, range(100), strict=False)]


@every_sampler
@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("taken", [0, 1])
def test_a_state_from_after_a_resize_resumes(name, seed, taken):
    loader = make(name, 8, seed=seed)
    next(iter(loader))
    loader.batch_size = 16
    iterator = iter(loader) if taken else loader
    for _ in range(taken):
        next(iterator)
    state = through_a_file(loader.state_dict())
    wanted = epoch(iterator, None if taken else 2)

    made, resized = make(name, 16), make(name, 8)
    resized.batch_size = 16
    for resumed in (made, resized):
        resumed.load_state_dict(state)
        assert epoch(resumed) == wanted


def test_a_state_in_mid_epoch_needs_its_size():
    loader = make("torchreid", 24)
    next(iterator := iter(loader))
    with pytest.raises(ValueError, match=r"batch size of 24.*has 8.*loader\.batch_size"):
        make("torchreid", 8).load_state_dict(loader.state_dict())
    (resumed := make("torchreid", 24)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="middle of an epoch"):
        resumed.batch_size = 8
    assert items(resumed) == items(iterator)


@pytest.mark.parametrize("name", ["torchreid", "forgetful", "batches"])
def test_in_mid_epoch_the_remedy_is_set_sampler(name):
    wanted, loader = epoch(make(name, 8)), make(name, 8)
    seed_all(2)
    first = next(iterator := iter(loader))
    loader.batch_size = 8
    with pytest.raises(ValueError, match=r"middle of an epoch.*loader\.set_sampler\("):
        loader.batch_size = 16
    assert items([first, *iterator]) == wanted


@pytest.mark.parametrize("name", ["torchreid", "recounting", "numbered", "wrapped", "batches"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"distributed": (1, 2)}])
def test_an_epochs_first_batch_can_be_put_back_and_halved(name, options):
    loader, wanted = make(name, 32, seed=0, **options), epoch(make(name, 8, seed=0, **options))
    kept = []
    for batch in loader:
        if len(batch[0]) > 8:
            loader.put_back()
            loader.batch_size = len(batch[0]) // 2
        elif kept.append(batch) or len(kept) == 1:
            state = through_a_file(loader.state_dict())
    assert items(kept) == wanted
    (resumed := make(name, 8, seed=0, **options)).load_state_dict(state)
    assert items(resumed) == wanted[1:]


def test_a_last_batch_cannot_be_put_back_once_its_sampler_is_rebuilt():
    loader, count = make("recounting", 16, seed=0), len(epoch(make("recounting", 16, seed=0)))
    iterator = iter(loader)
    for _ in range(count):
        next(iterator)
    loader.batch_size = 8
    with pytest.raises(ValueError, match=r"arranged for the old batch size.*set_sampler"):
        loader.put_back()
    assert not list(iterator) and set(map(len, epoch(loader))) == {8}


def test_set_sampler_does_not_split_groups():
    loader = DataLoader(numbers(COUNT), 6)
    for size, arguments in ((6, {}), (10, {"batch_size": 10})):
        with pytest.raises(ValueError, match=rf"batch_size={size}.*groups.*multiple of 4"):
            loader.set_sampler(Reid(RECORDS, size, K), **arguments)
    assert epoch(loader)[0] == list(range(6))


def test_a_sampler_that_has_the_new_size_is_kept():
    sampler = Reid(RECORDS, 24, K)
    loader = DataLoader(numbers(COUNT), 8, sampler=sampler)
    assert clone(loader, batch_size=24).sampler.batch_size == 24
    loader.batch_size = 24
    assert loader.sampler is sampler


def test_set_epoch_on_the_old_sampler_still_counts():
    loader, wanted = make("numbered", 8), make("numbered", 24, TorchLoader)
    sampler = loader.sampler
    sampler.set_epoch(3)
    loader.batch_size = 16
    loader.batch_size = 24
    for number in (3, 4):
        for each in (sampler, wanted.sampler):
            each.set_epoch(number)
        assert items(loader) == items(wanted)
    assert sampler.batch_size == 8


@pytest.mark.parametrize("make_copy", [clone, copy.deepcopy])
def test_set_epoch_on_the_old_sampler_reaches_a_copy(make_copy):
    loader, wanted = make("numbered", 8), make("numbered", 24, TorchLoader)
    sampler = loader.sampler
    loader.batch_size = 24
    for each in (sampler, wanted.sampler):
        each.set_epoch(2)
    assert items(make_copy(loader)) == items(wanted)


class Offset(Numbered):
    def set_epoch(self, number):
        self.round = 100 + number


def test_set_epoch_is_passed_on_if_the_sampler_keeps_a_sum():
    sampler, wanted = Offset(RECORDS, 8, K), Offset(RECORDS, 24, K)
    loader = DataLoader(numbers(COUNT), 8, sampler=sampler)
    loader.batch_size = 24
    for number in (0, 1):
        for each in (sampler, wanted):
            each.set_epoch(number)
        assert items(loader) == list(BatchSampler(wanted, 24, False))


def test_an_inner_sampler_without_a_size_stays_the_users():
    shard = DistributedSampler(range(COUNT), 2, 0)
    loader = DataLoader(numbers(COUNT), batch_sampler=Stacked(shard, 8, False))
    loader.batch_size = 5
    shard.set_epoch(2)
    assert items(loader) == list(BatchSampler(shard, 5, False))
    assert loader.batch_size is None


class Configured:
    def __init__(self, config):
        self.batch_size = config["size"]

    def __iter__(self):
        return iter(torch.arange(COUNT).view(-1, self.batch_size).tolist())


class Halved(Configured):
    """Both 3 and 4 for k would give its attributes, and they differ at the next size."""

    def __init__(self, labels, batch_size, k):
        self.labels, self.batch_size, self.identities = labels, batch_size, batch_size // k


class Tokens(Configured):
    """Its batch size counts something other than samples."""

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        return iter(BatchSampler(range(COUNT), self.batch_size // 8 + 3, False))


class Prepared:
    """It arranges its batches at random, by an argument that it drops and that has a default."""

    def __init__(self, labels, batch_size, k=2):
        self.labels, self.batch_size = labels, batch_size
        self.batches = list(arrange(members_of(labels), batch_size // k, k))

    def __iter__(self):
        return iter(self.batches)


class Subsampled(Prepared):
    """It draws its samples once, and cuts them for the size."""

    def __init__(self, count, batch_size):
        self.count, self.batch_size = count, batch_size
        self.batches = [part.tolist() for part in torch.randperm(count)[:48].split(batch_size)]


def altered(**attributes):
    sampler = Batches(np.array(LABELS), 8, K)
    vars(sampler).update(attributes)
    return sampler


@pytest.mark.parametrize(
    ("sampler", "why"),
    [
        (lambda: Configured({"size": 8}), "calling its constructor again.*TypeError"),
        (lambda: Halved(np.array(LABELS), 8, 3), "does not keep its argument k"),
        (lambda: altered(identities=1), "another identities"),
        (lambda: altered(hard_pairs=[1]), "another hard_pairs"),
        (lambda: Tokens(8), "gives batches of 9"),
        (lambda: Prepared(LABELS, 8, k=8), "batches"),
        (lambda: Subsampled(COUNT, 8), "batches cannot be carried"),
        (lambda: [[0, 1]], "shows no batch size"),
    ],
)
def test_what_cannot_be_recovered_is_refused(sampler, why):
    loader = DataLoader(numbers(COUNT), batch_sampler=sampler())
    before, states = epoch(loader), global_states()
    with pytest.raises(CannotClone, match=f"{why}.*new batch_sampler"):
        clone(loader, batch_size=24)
    with pytest.raises(ValueError, match=f"{why}.*set_sampler"):
        loader.batch_size = 24
    assert global_states() == states and epoch(loader) == before


def test_the_constructors_own_refusal_is_passed_on():
    with pytest.raises(CannotClone, match="too few people"):
        clone(make("torchreid", 8), batch_size=64)


def test_a_constructor_that_shuffles_its_argument_leaves_the_original_alone():
    class Shuffling(Sampler):
        def __init__(self, data_source, batch_size):
            random.shuffle(data_source)
            self.data_source, self.batch_size = data_source, batch_size

        def __iter__(self):
            return iter(self.data_source)

    loader = TorchLoader(numbers(COUNT), 8, sampler=Shuffling(list(range(COUNT)), 8))
    before = list(loader.sampler)
    assert list(clone(loader, batch_size=6).sampler) == before == list(loader.sampler)


def test_another_thread_is_refused():
    loader, errors = make("torchreid", 8), []

    def resize():
        with pytest.raises(ValueError, match="main thread") as caught:
            loader.batch_size = 16
        errors.append(caught.value)

    (thread := threading.Thread(target=resize)).start()
    thread.join()
    assert errors and loader.batch_size == 8


# Groups


class Gallery(Sampler):
    """Like cluster-contrast's: groups with no batch size, which leave out the label -1."""

    def __init__(self, labels, num_instances=K):
        self.num_instances, self.members = num_instances, members_of(labels)
        self.members.pop(-1, None)

    def __iter__(self):
        return joined(own[: self.num_instances] for own in self.members.values())


def labelled(sampler, size=8, **options):
    dataset = TensorDataset(torch.arange(COUNT), torch.tensor(LABELS))
    return DataLoader(dataset, size, sampler=sampler, **options)


@pytest.mark.parametrize(
    "sampler", [Gallery(LABELS), Reid(RECORDS, 8, K), Wrapper(Reid(RECORDS, 8, K))]
)
def test_a_size_that_splits_groups_is_refused(sampler):
    loader = labelled(sampler)
    with pytest.raises(CannotClone, match=r"num_instances=4.*8 or 12"):
        clone(loader, batch_size=10)
    with pytest.raises(ValueError, match=r"num_instances=4.*such as 4\."):
        loader.batch_size = 3


def test_groups_without_a_batch_size_resize_in_mid_epoch():
    loader = labelled(Gallery(LABELS))
    next(iterator := iter(loader))
    loader.batch_size = 20
    assert [set(Counter(y.tolist()).values()) for _, y in iterator] == [{K}, {K}]


@pytest.mark.parametrize(("method", "arguments"), [("exclude", ()), ("relabel", (5,))])
def test_an_edit_that_the_sampler_misses_warns_once(method, arguments):
    loader = labelled(Gallery(LABELS))
    with pytest.warns(
        UserWarning, match=f"{method}.*num_instances=4.*RandomIdentitySampler"
    ) as seen:
        for index in (0, 1):
            getattr(loader, method)([index], *arguments)
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.filterwarnings("error")
def test_edits_that_the_sampler_knows_of_do_not_warn():
    pseudo = torch.arange(COUNT) // 8 - 1
    loader = labelled(Gallery(pseudo.tolist()))
    loader.relabel(range(COUNT), pseudo)
    loader.exclude(range(8))
    assert all(y.view(-1, K).diff().eq(0).all() for _, y in loader)


def test_ranks_get_whole_groups_in_the_last_step_too():
    sampler = Gallery([label - 1 for label in LABELS])
    loaders = [labelled(sampler, 8, seed=0, distributed=(r, 2), with_info=True) for r in range(2)]
    groups = [
        Counter(y[info.mask].tolist())
        for step in zip(*loaders, strict=True)
        for (_, y), info in step
    ]
    assert [list(each.values()) for each in groups] == [[K, K]] * 5 + [[K]]
