"""A sample that raises."""

import errno
import gc
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from helpers import Numbers, flat, items, numbers, printed
from torch.utils.data import IterableDataset, Subset, SubsetRandomSampler
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from vision import cifar, photo_folder, recipe

from liveloader import DataLoader, Negatives

workers = pytest.mark.parametrize("workers", [0, 2])


class Raises(Numbers):
    def __init__(self, make_error):
        super().__init__(12)
        self.make_error = make_error

    def __getitem__(self, index):
        if index == 7:
            raise self.make_error()
        return super().__getitem__(index)


class TwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


class Unpicklable(Exception):
    def __init__(self):
        self.lock = threading.Lock()


class WithCode(Exception):
    code = None


def with_code():
    error = WithCode("coded")
    error.code = 42
    return error


def local_error():
    class Local(LookupError):
        pass

    return Local


@workers
@pytest.mark.parametrize(
    "make_error",
    [
        lambda: ValueError("broken"),
        lambda: KeyError("key"),
        lambda: FileNotFoundError(errno.ENOENT, "missing", "a.jpg"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        lambda: TwoArguments(3, "reason"),
        Unpicklable,
        local_error(),
    ],
)
def test_an_error_keeps_its_type_names_its_sample_and_the_epoch_goes_on(make_error, workers):
    iterator = iter(DataLoader(Subset(Raises(make_error), range(12)), 4, num_workers=workers))
    next(iterator)
    with pytest.raises(Exception) as caught:
        next(iterator)
    assert caught.type is type(make_error())
    assert "sample at index 7" in printed(caught.value)
    assert "raise self.make_error()" in printed(caught.value)
    assert ("in DataLoader worker process 1" in printed(caught.value)) == bool(workers)
    assert items(iterator) == [[8, 9, 10, 11]]


def test_an_error_keeps_its_attributes():
    with pytest.raises(WithCode) as caught:
        list(DataLoader(Raises(with_code), num_workers=1))
    assert caught.value.code == 42


def test_an_error_of_a_class_that_only_the_worker_has_arrives_as_its_base():
    def make_error():
        return type("OnlyThere", (LookupError,), {})("rare")

    with pytest.raises(LookupError, match="OnlyThere: rare"):
        list(DataLoader(Raises(make_error), num_workers=1))


@workers
def test_stop_iteration_ends_the_loop_as_in_torch(workers):
    assert flat(DataLoader(Raises(StopIteration), 3, num_workers=workers)) == list(range(6))


@workers
def test_an_error_in_collation_names_the_batch(workers):
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader([torch.ones(1), torch.ones(2)], 2, num_workers=workers))
    assert "collating the samples [0, 1]" in printed(caught.value)


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="pickling a batch"):
        list(DataLoader([threading.Lock()], collate_fn=list, num_workers=1))


def test_an_error_in_worker_init_fn_takes_the_place_of_a_batch():
    iterator = iter(DataLoader(Numbers(4), num_workers=2, worker_init_fn=lambda w: 1 / (1 - w)))
    assert items([next(iterator)]) == [[0]]
    with pytest.raises(ZeroDivisionError):
        next(iterator)


@workers
def test_an_error_in_the_sampler_comes_after_the_batches_before_it(workers):
    def sampler():
        yield from range(4)
        raise OSError("no more")

    iterator = iter(DataLoader(Numbers(9), 2, sampler=sampler(), num_workers=workers))
    assert items([next(iterator), next(iterator)]) == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="no more"):
        next(iterator)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_stream_survives_a_resize(workers):
    class Breaks(IterableDataset):
        def __iter__(self):
            yield from zip(range(5))
            raise OSError("cut off")

    loader = DataLoader(Breaks(), 3, num_workers=workers)
    iterator = iter(loader)
    next(iterator)
    loader.batch_size = 1
    assert items([next(iterator), next(iterator)]) == [[3], [4]]
    with pytest.raises(OSError, match="cut off") as caught:
        next(iterator)
    assert "sample 5" in printed(caught.value)
    assert list(iterator) == []


class Together(Numbers):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


def partly_fused(count, bad):
    dataset = cifar(v1.ToTensor(), lambda label: Numbers(count, bad)[label][0], count=count)
    dataset.targets = list(range(count))
    return dataset


kinds = pytest.mark.parametrize("kind", [Numbers, Together, partly_fused])


@workers
@kinds
def test_skip(kind, workers):
    loader = DataLoader(kind(100, [37]), 10, num_workers=workers, on_error="skip", with_info=True)
    batches = list(loader)
    wanted = [index for index in range(100) if index != 37]
    assert torch.cat([batch[-1] for batch, _ in batches]).tolist() == wanted
    assert torch.cat([info.indices for _, info in batches]).tolist() == wanted
    assert loader.report().bad_samples == [(37, "ValueError: a broken sample")]
    assert "index 37: ValueError: a broken sample" in loader.report()


@workers
@kinds
@pytest.mark.parametrize("size", [1, 10])
def test_substitute(kind, size, workers):
    options = {"num_workers": workers, "on_error": "substitute", "with_info": True}
    batches = list(DataLoader(kind(100, [0, 37]), size, **options))
    assert [len(batch[-1]) for batch, _ in batches] == [size] * (100 // size)
    assert all(torch.equal(batch[-1], info.indices) for batch, info in batches)
    assert set(torch.cat([info.indices for _, info in batches]).tolist()) == {*range(100)} - {0, 37}


def test_a_substitute_is_one_that_the_sampler_gave():
    training = range(0, 200, 2)
    sampler = SubsetRandomSampler(training)
    loader = DataLoader(Numbers(200, range(100)), 4, sampler=sampler, on_error="substitute")
    delivered = flat(loader)
    assert len(delivered) == 100
    assert set(delivered) == set(training[50:])


def test_with_nothing_to_substitute_the_error_is_raised():
    with pytest.raises(ValueError, match="broken") as caught:
        list(DataLoader(Numbers(5, range(5)), 2, on_error="substitute"))
    assert "no sample tried in its place" in printed(caught.value)


@workers
def test_a_batch_of_only_bad_samples_is_left_out_and_reported(workers):
    loader = DataLoader(Numbers(6, [2, 3]), 2, num_workers=workers, on_error="skip")
    assert items(loader) == [[0, 1], [4, 5]]
    assert "ended short" in loader.report()


def test_skip_keeps_the_shape_under_pad_last():
    loader = DataLoader(Numbers(4, [1]), 4, on_error="skip", pad_last=True, with_info=True)
    (((batch,), info),) = loader
    assert (batch.tolist(), info.mask.tolist()) == ([0, 2, 3, 3], [True, True, True, False])


def test_skip_covers_an_index_out_of_range_on_the_fused_path():
    loader = DataLoader(numbers(4), 3, sampler=[0, 9, 2], on_error="skip", num_workers=1)
    assert items(loader) == [[0, 2]]


@workers
@pytest.mark.parametrize("on_error", ["skip", "substitute"])
def test_past_max_errors_it_raises(on_error, workers):
    options = {"num_workers": workers, "on_error": on_error}
    loader = DataLoader(Numbers(40, [3, 13, 23]), 5, max_errors=3, **options)
    list(loader), list(loader)  # the budget is an epoch's
    with pytest.raises(RuntimeError, match=r"max_errors=2.*index 23"):
        list(DataLoader(Numbers(40, [3, 13, 23]), 5, max_errors=2, **options))


@workers
def test_substitutes_do_not_run_out(workers):
    options = {"num_workers": workers, "on_error": "substitute"}
    first_are_bad = DataLoader(Numbers(400, range(90)), 8, sampler=range(400), **options)
    delivered = flat(first_are_bad)
    assert (len(delivered), min(delivered)) == (400, 90)

    few_are_left = DataLoader(Numbers(100_000, [5]), **options)
    few_are_left.exclude(set(range(100_000)) - {5, 77_777})
    assert flat(few_are_left) == [77_777] * 2


def test_spare_negatives_do_not_run_out():
    negatives = Negatives(2, source=Numbers(10, range(8)))
    batches = list(DataLoader(numbers(50), 25, on_error="skip", negatives=negatives, seed=0))
    assert {n for _, (other,) in batches for n in other.flatten().tolist()} == {8, 9}


@pytest.mark.parametrize("on_error", ["skip", "substitute"])
def test_a_bad_file_leaves_its_neighbours_and_the_global_generator_alone(tmp_path, on_error):
    steps = [v1.RandomCrop(8), v1.PILToTensor()]
    dataset = ImageFolder(photo_folder(tmp_path, [(32, 32)] * 4, "png"), v1.Compose(steps))
    image = dataset.loader(dataset.samples[0][0])

    def first_three(size, workers):
        before = torch.manual_seed(size + workers).get_state()
        loader = DataLoader(dataset, size, seed=0, on_error=on_error, num_workers=workers)
        loader.replace([1], [image], field=0, before_transform=True)
        images = torch.cat([x for x, _ in loader])[:3]
        assert torch.equal(before, torch.get_rng_state())
        return images

    wanted = first_three(4, 0)
    Path(dataset.samples[3][0]).write_text("broken")
    for size, workers in [(4, 0), (4, 1), (2, 2)]:
        assert torch.equal(first_three(size, workers), wanted)


@workers
def test_an_index_out_of_range_leaves_its_neighbours_augmentation_alone(workers):
    def images(keys):
        options = {"seed": 0, "on_error": "skip", "num_workers": workers}
        return next(iter(DataLoader(cifar(recipe()), 3, sampler=keys, **options)))[0][:2]

    assert torch.equal(images([0, 1, 99]), images([0, 1, 2]))


def test_keys_that_only_the_dataset_can_read_are_seeded_on_threads_too():
    class Key:
        def __index__(self):
            return 1

    def images(workers):
        before = torch.manual_seed(workers).get_state()
        options = {"seed": 0, "num_workers": workers, "sampler": [0, Key()]}
        ((images, _),) = DataLoader(cifar(recipe()), 2, **options)
        assert torch.equal(before, torch.get_rng_state())
        return images

    assert torch.equal(images(0), images(2))


class KeepsItsErrors(Numbers):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except ValueError as error:
            self.latest = error, sys._getframe()
            raise


@pytest.mark.parametrize("negatives", [None, Negatives(1, differ=0)])
@pytest.mark.filterwarnings("ignore:.*could not be read")
def test_a_bad_sample_does_not_keep_the_iterator_alive(negatives):
    loader = DataLoader(KeepsItsErrors(12, [0]), 4, on_error="skip", negatives=negatives)
    gc.disable()
    try:
        iterator = iter(loader)
        alive = weakref.ref(iterator)
        next(iterator)
        del iterator
        assert alive() is None
    finally:
        gc.enable()
