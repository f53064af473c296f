"""The additions to torch's class: info, padding, report, close."""

import copy
import gc
import inspect
import pickle
import threading

import pytest
import torch
from helpers import Noisy, Numbers, Stream, TorchLoader, flat, items, numbers, run_script
from torch.utils.data import Subset, TensorDataset

from liveloader import DataLoader, TransformedDataset


def test_pad_last(counting):
    batches = list(counting(9, 4, pad_last=True, with_info=True))
    assert items(batch for batch, _ in batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 8, 8, 8]]
    assert [info.mask.tolist() for _, info in batches] == [[True] * 4] * 2 + [
        [True, False, False, False]
    ]
    assert batches[-1][1].indices.tolist() == [8, 8, 8, 8]
    assert [info.position for _, info in batches] == [4, 8, 9]


def test_padding_repeats_a_row_with_its_augmentation():
    last = list(DataLoader(Noisy(), 5, pad_last=True))[-1]
    assert last["key"].tolist() == [20, 21, 22, 22, 22]
    assert len(last["draws"][1].unique()) == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_dataset_is_padded_too(workers):
    loader = DataLoader(Stream(5), 3, num_workers=workers, pad_last=True, with_info=True)
    batch, info = list(loader)[-1]
    assert (batch[0].tolist(), info.mask.tolist()) == ([3, 4, 4], [True, True, False])


def test_info_names_the_samples(counting):
    loader = counting(30, 7, shuffle=True, with_info=True)
    for epoch in range(2):
        for (batch,), info in loader:
            assert torch.equal(info.indices, batch)
            assert (info.indices.dtype, info.mask.dtype) == (torch.int64, torch.bool)
            assert info.epoch == epoch
            assert info.mask.all()


def test_writing_into_indices_leaves_the_epoch_alone():
    loader = DataLoader(numbers(6), 2, shuffle=True, with_info=True, pad_last=True)
    seen = []
    for (batch,), info in loader:
        info.indices.zero_()
        seen += batch.tolist()
    assert sorted(seen) == list(range(6))


def test_keys_that_are_not_integers_come_as_a_list():
    loader = DataLoader(Noisy(), 2, sampler=["a", "b", "c"], with_info=True, pad_last=True)
    assert [info.indices for _, info in loader] == [["a", "b"], ["c", "c"]]


@pytest.mark.parametrize(
    "options",
    [
        {"fuse": "no"},
        {"with_info": None},
        {"pad_last": True, "batch_size": None},
        {"pad_last": True, "batch_sampler": [[0]]},
        {"on_error": "ignore"},
        {"max_errors": -1},
        {"max_errors": 1.5},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DataLoader(numbers(4), **options)


def test_report_tells_the_path_and_why():
    assert DataLoader(numbers(4), num_workers=2).report().startswith("Path: fused, on 2 threads")
    assert "as written: fuse=False" in DataLoader(numbers(4), fuse=False).report()
    loader = DataLoader(Subset(Numbers(9), range(8)), 3)
    list(loader)
    assert "Numbers  as written: its __getitem__" in loader.report()
    assert "8 samples in 3 batches, over 1 epoch" in loader.report()


def test_close_stops_the_workers_and_the_loader_can_go_on(counting):
    threads = set(threading.enumerate())  # those of earlier tests may end meanwhile
    loader = counting(40, 4)
    iterator = iter(loader)
    first, processes = next(iterator), iterator._workers
    loader.close()
    loader.close()
    assert set(threading.enumerate()) <= threads
    assert not any(process.is_alive() for process in processes)
    assert (items([first]), list(iterator)) == ([[0, 1, 2, 3]], [])
    assert flat(loader) == list(range(40))


def test_dropping_an_iterator_stops_its_threads_without_a_collection():
    threads = set(threading.enumerate())
    gc.disable()
    try:
        next(iter(DataLoader(numbers(40), 4, num_workers=2)))
        assert set(threading.enumerate()) <= threads
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_has_the_options_and_not_the_epoch(counting, duplicate):
    loader = counting(10, 4, pad_last=True)
    iterator = iter(loader)
    next(iterator)
    twin = duplicate(loader)
    twin.batch_size = 6
    assert items(twin) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 9, 9]]
    assert items(iterator) == [[4, 5, 6, 7], [8, 9, 9, 9]]


def test_a_loader_can_be_rebuilt_from_its_attributes_as_trainers_do():
    loader = DataLoader(numbers(5), 4, pad_last=True, fuse=False)
    loader.batch_size = 3
    names = inspect.signature(DataLoader.__init__).parameters
    arguments = {name: value for name, value in vars(loader).items() if name in names}
    rebuilt = DataLoader(**{**arguments, "batch_sampler": None})
    assert items(rebuilt) == [[0, 1, 2], [3, 4, 4]]


def test_transformed_dataset_in_torchs_loader():
    pairs = TensorDataset(torch.arange(4), torch.arange(4) * 10, torch.ones(4))
    dataset = TransformedDataset(
        pairs, lambda x: x + 1, lambda y: -y, joint=lambda x, y, weight: (y, x, weight)
    )
    (batch,) = TorchLoader(dataset, 4)
    assert [field.tolist() for field in batch] == [[1, 11, 21, 31], [0, -1, -2, -3], [1] * 4]
    assert TransformedDataset([{"a": 1}], lambda sample: sample["a"])[0] == 1
    with pytest.raises(TypeError, match=r"target_transform needs.*dict"):
        TransformedDataset([{"a": 1}], target_transform=abs)[0]
    with pytest.raises(TypeError, match="Compose"):
        TransformedDataset(pairs, [abs])
    with pytest.raises(TypeError, match="indexed"):
        TransformedDataset(Stream(3))


@pytest.mark.slow
def test_tables_need_neither_numba_nor_torchvision(tmp_path):
    script = """
        import sys, torch, liveloader
        loader = liveloader.DataLoader(torch.utils.data.TensorDataset(torch.ones(8, 3)), 4)
        list(loader)
        print(loader.report().path, {"numba", "torchvision", "PIL"} & set(sys.modules))
    """
    assert run_script(tmp_path, script) == "fused set()\n"


def test_an_assigned_option_is_checked_and_applies_to_the_next_epoch():
    loader = DataLoader(numbers(3), 2)
    loader.pad_last = True
    assert (loader.pad_last, items(loader)) == (True, [[0, 1], [2, 2]])
    with pytest.raises(ValueError, match="on_error"):
        loader.on_error = "ignore"
