"""Memory that the user frees or moves in mid-epoch. A crash must not end the test run, so the
dangerous cases run in a process of their own."""

import gc
import mmap
import weakref

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same, run_script
from torch.utils.data import Subset, TensorDataset, WeightedRandomSampler
from vision import cifar, recipe

from liveloader import DataLoader
from liveloader._compat import torch_storage as ownership

# glibc then unmaps each freed block of any size that matters, so a late read is a sure crash.
UNMAPPING = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_PERTURB_": "165"}
PRELUDE = """
        import itertools, mmap, os, sys
        import numpy as np, torch
        from torch.utils.data import ConcatDataset, Subset, TensorDataset
        from torchvision import transforms as t
        from liveloader import DataLoader, TransformedDataset
        from vision import cifar, mnist
        torch.set_num_threads(1)
        torch.manual_seed(0)

        def epoch(dataset, change, workers):
            '''The values that were delivered, and the type of the error that ended the epoch.'''
            loader = DataLoader(dataset, 100, shuffle=True, num_workers=workers)
            assert loader.report().path == "fused", loader.report()
            seen, count = set(), len(loader)
            try:
                for step, batch in enumerate(loader):
                    images = batch[0] if isinstance(batch, list) else batch
                    seen |= {int(images.min()), int(images.max())}
                    if step == 1:
                        change()
            except (RuntimeError, ValueError, BufferError) as error:
                return seen, type(error)
            assert step + 1 == count
            return seen, None
"""


@pytest.mark.slow
def test_a_tensor_that_is_swapped_moved_or_freed_gives_old_or_new_values_or_an_error(tmp_path):
    script = """
        def other(x):
            return torch.full_like(x, 9)

        CHANGES = {
            "data": lambda x: setattr(x, "data", other(x)),
            "set_": lambda x: x.set_(other(x)),
            "grown": lambda x: x.resize_(2 * len(x), *x.shape[1:]),
            "shared": lambda x: x.share_memory_(),
            "freed": lambda x: x.untyped_storage().resize_(0),
            "shrunk": lambda x: x.untyped_storage().resize_(x.numel() // 2),
        }

        def digits(x):
            dataset = mnist(t.PILToTensor(), count=len(x))
            dataset.data = x[:, 0]
            return dataset

        DATASETS = {
            "plain": TensorDataset,
            "sweep": lambda x: TransformedDataset(TensorDataset(x), t.RandomHorizontalFlip()),
            "resampled": lambda x: TransformedDataset(TensorDataset(x), t.Resize(20)),
            "joined": lambda x: ConcatDataset([TensorDataset(x), TensorDataset(x[5:])]),
            "digits": digits,
        }
        for case in itertools.product(CHANGES, DATASETS, [0, 2], [False, True]):
            change, kind, workers, is_shared = case
            if is_shared and (change in ("grown", "shared") or kind != "plain"):
                continue
            x = torch.full((3000, 1, 28, 28), 7, dtype=torch.uint8)
            x = x.share_memory_() if is_shared else x
            seen, error = epoch(DATASETS[kind](x), lambda: CHANGES[change](x), workers)
            assert seen <= ({7, 9} if change in ("data", "set_") else {7}), (case, seen)
            must_fail = change in ("freed", "shrunk") and (is_shared or not workers)
            assert error is (RuntimeError if must_fail else None), (case, error)
        print("done")
    """
    assert run_script(tmp_path, PRELUDE + script, env=UNMAPPING) == "done\n"


@pytest.mark.slow
def test_changes_that_never_pause_while_threads_read(tmp_path):
    script = """
        for trial in range(12):
            x = torch.full((2000, 3, 64, 64), 7, dtype=torch.uint8)
            indices = torch.randperm(2000).repeat(2)
            loader = DataLoader(Subset(TensorDataset(x), indices), 500, num_workers=2)
            for step, (batch,) in enumerate(loader):
                assert batch.min() == 7 == batch.max()
                for tensor in (x, indices):
                    if trial % 3 == 0:
                        tensor.untyped_storage().resize_(0)
                    elif trial % 3 == 1:
                        tensor.data = tensor.clone()
                        loader.refresh()
                    else:
                        tensor.share_memory_()
            assert step == 7
        print("done")
    """
    assert run_script(tmp_path, PRELUDE + script, env=UNMAPPING) == "done\n"


@pytest.mark.slow
def test_an_array_that_is_resized_closed_or_truncated_gives_old_values_or_an_error(tmp_path):
    script = """
        SHAPE, PATH = (6000, 32, 32, 3), sys.argv[0] + ".npy"

        def in_memory():
            array = np.full(SHAPE, 7, np.uint8)
            return array, lambda: array.resize((10, *SHAPE[1:]), refcheck=False)

        def grown():
            array = np.full(SHAPE, 7, np.uint8)
            return array[::2], lambda: array.resize((60000, *SHAPE[1:]), refcheck=False)

        def mapped():
            np.save(PATH, np.full(SHAPE, 7, np.uint8))
            return np.load(PATH, mmap_mode="r")

        def closed():
            array = mapped()
            return array, array._mmap.close

        def truncated():
            return mapped(), lambda: os.truncate(PATH, 5000)

        def in_a_buffer():
            buffer = bytearray(b"\\7") * int(np.prod(SHAPE))
            return np.ndarray(SHAPE, np.uint8, buffer), buffer.clear

        def of_a_tensor():
            tensor = torch.full(SHAPE, 7, dtype=torch.uint8)
            return tensor.numpy(), tensor.share_memory_

        makers = [in_memory, grown, closed, truncated, in_a_buffer, of_a_tensor]
        for case in itertools.product(makers, [0, 2], [False, True]):
            make, workers, has_steps = case
            if make is truncated and workers:
                continue
            array, change = make()
            dataset = cifar(t.PILToTensor(), data=array) if has_steps else array
            seen, error = epoch(dataset, change, workers)
            assert seen == {7}, (case, seen)
            if make not in (grown, of_a_tensor) and not workers:
                assert error is RuntimeError, (case, error)
        print("done")
    """
    assert run_script(tmp_path, PRELUDE + script, env=UNMAPPING) == "done\n"


@pytest.mark.slow
def test_a_tensor_that_was_freed_beforehand_is_refused_wherever_it_is_given(tmp_path):
    script = """
        from torch.utils.data import WeightedRandomSampler
        from liveloader import Negatives

        def freed(tensor):
            tensor.untyped_storage().resize_(8)
            return tensor

        def weighted():
            sampler = WeightedRandomSampler(torch.ones(9000), 10)
            freed(sampler.weights)
            loader = DataLoader(good, sampler=sampler)
            loader.reweight([0], [2.0])

        def digits():
            dataset = mnist(t.ToTensor(), count=900)
            dataset.data = freed(dataset.data.clone())
            list(DataLoader(dataset))

        good = TensorDataset(torch.zeros(9000, 8), torch.arange(9000))
        for use in [
            lambda: list(DataLoader(TensorDataset(freed(torch.ones(9000, 8))), 50)),
            lambda: list(DataLoader(TensorDataset(freed(torch.ones(8, 9000).T)), 50)),
            lambda: list(DataLoader(Subset(good, freed(torch.arange(9000))), 50)),
            lambda: DataLoader(good).exclude(freed(torch.arange(9000))),
            lambda: DataLoader(good).replace(range(9000), freed(torch.ones(9000, 8)), field=0),
            lambda: Negatives(1, weights=freed(torch.ones(9000))),
            weighted,
            digits,
        ]:
            try:
                use()
                print("accepted")
            except RuntimeError as error:
                print("storage was resized to 8" in str(error))
    """
    assert run_script(tmp_path, PRELUDE + script, env=UNMAPPING) == "True\n" * 8


def test_what_the_loader_keeps_of_edits_and_weights_is_its_own():
    dataset = TensorDataset(torch.zeros(50, 4), torch.arange(50))
    indices, values, weights = torch.arange(50), torch.ones(50, 4), torch.ones(50).double()
    loader = DataLoader(dataset, 50, sampler=WeightedRandomSampler(weights, 50, False))
    loader.replace(indices, values, field=0)
    loader.reweight(indices, weights)
    for tensor in (indices, values):
        tensor.zero_().share_memory_()
    [(inputs, labels)] = loader
    assert (inputs == 1).all() and sorted(labels.tolist()) == list(range(50))


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_and_arrays_can_be_resized_between_epochs(workers):
    tensor, array = torch.ones(10, 3), np.ones((10, 3))
    for values, dataset in [(tensor, TensorDataset(tensor)), (array, array)]:
        loader = DataLoader(dataset, 4, num_workers=workers)
        list(loader)
        if values is tensor:
            tensor.resize_(5000, 3)
        else:
            array.resize((5000, 3), refcheck=False)
        values[:] = 2
        assert_same(list(loader), list(TorchLoader(dataset, 4)))


def test_a_map_can_be_closed_after_an_epoch():
    with mmap.mmap(-1, 20 * 32 * 32 * 3) as memory:
        loader = DataLoader(cifar(recipe(), data=np.ndarray((20, 32, 32, 3), "u1", memory)), 5)
        assert len(list(loader)) == 4
    with pytest.raises(RuntimeError, match="memory map was closed"):
        list(loader)


@pytest.mark.parametrize(
    "new", [torch.rand(8, 3), torch.rand(8, 5), torch.rand(8, 3).double(), torch.rand(3, 8).T]
)
def test_without_workers_a_swapped_tensor_is_followed_as_by_torch(new):
    def run(kind):
        values, indices = torch.zeros(8, 3), torch.arange(8)
        iterator = iter(kind(Subset(TensorDataset(values), indices), 2))
        next(iterator)
        values.data, indices.data = new, indices.flip(0)
        return list(iterator)

    assert_same(run(DataLoader), run(TorchLoader), strides=False)


def test_the_dataset_is_neither_copied_nor_taken_out_of_shared_memory():
    own, shared = torch.zeros(100, 3), torch.zeros(100).share_memory_()
    addresses = own.data_ptr(), shared.data_ptr()
    iterator = iter(DataLoader(TensorDataset(own, shared), 50))
    next(iterator)
    own += 1
    shared += 1
    assert (own.data_ptr(), shared.data_ptr()) == addresses and shared.is_shared()
    assert all((field == 1).all() for field in next(iterator))


def test_memory_is_freed_with_its_last_owner():
    array = np.ones(100)
    alive, tensor = weakref.ref(array), torch.from_numpy(array)
    share = ownership.Ownership(tensor)
    del array
    tensor.share_memory_()  # the storage lets go of the array
    assert alive() is not None
    del share
    gc.collect()
    assert alive() is None


def test_where_torch_cannot_share_ownership_threads_follow_a_moved_tensor(monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from liveloader._transforms.dense.borrowed import borrow

    monkeypatch.setattr(ownership, "_sharing_function", lambda: None)
    tensor = torch.zeros(100)
    stored = borrow(tensor)
    tensor.share_memory_().fill_(3)
    with ThreadPoolExecutor(1) as thread:
        assert (thread.submit(stored.current).result()[0].array == 3).all()
