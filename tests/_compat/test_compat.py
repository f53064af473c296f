"""A missing private name of torch or Python gives a warning and plain behaviour, or an error."""

import multiprocessing.heap
import platform
import re
import subprocess
import sys
import threading
import types

import pytest
import torch
from helpers import TorchLoader, assert_same
from torch.utils import data
from torchvision import transforms
from vision import cifar

from liveloader import DataLoader
from liveloader._compat import versions


def test_transforms_run_as_written_if_their_hooks_cannot_be_seen(monkeypatch):
    dataset = cifar(transforms.ToTensor(), count=8)
    assert DataLoader(dataset, 4).report().path == "fused"
    monkeypatch.delattr(torch.nn.modules.module, "_global_forward_pre_hooks")
    with pytest.warns(UserWarning, match="has no _global_forward_pre_hooks") as caught:
        batches = list(loader := DataLoader(dataset, 4))
    assert len(caught) == 1 and loader.report().path != "fused"
    assert_same(batches, list(TorchLoader(dataset, 4)))


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(versions, "_warned", set())


def rows():
    return [torch.full((9000,), float(index)) for index in range(8)]


@pytest.mark.parametrize(
    ("owner", "name", "package"),
    [
        (data._utils.worker, "_worker_info", f"torch {torch.__version__}"),
        (data._utils.worker, "WorkerInfo", f"torch {torch.__version__}"),
        (multiprocessing.heap, "Arena", f"Python {platform.python_version()}"),
    ],
)
def test_workers_refuse_to_start_without_what_they_need(monkeypatch, owner, name, package):
    monkeypatch.delattr(owner, name)
    with pytest.raises(
        RuntimeError, match=rf"{re.escape(package)} has no \S+{name}.*num_workers=0"
    ):
        iter(DataLoader(rows(), 4, num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_torch_collates_if_its_table_cannot_be_seen(monkeypatch, workers):
    dataset = data.TensorDataset(torch.stack(rows()))
    expected = list(TorchLoader(dataset, 4))
    assert DataLoader(dataset, 4).report().path == "fused"
    # torch's own function still reaches the table, as it would after a rename.
    renamed = types.SimpleNamespace(default_collate=data.default_collate)
    monkeypatch.setattr(data._utils, "collate", renamed)
    with pytest.warns(UserWarning, match="has no _utils.collate"):
        batches = list(loader := DataLoader(dataset, 4, num_workers=workers))
    assert loader.report().path != "fused"
    assert_same(batches, expected)


def test_nothing_is_pinned_without_the_function_that_pins(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.delattr(data._utils.pin_memory, "pin_memory")
    with pytest.warns(UserWarning, match="has no _utils.pin_memory.*pins nothing"):
        batches = list(DataLoader(rows(), 4, pin_memory=True))
    assert_same(batches, list(TorchLoader(rows(), 4)))


def test_a_random_sampler_runs_as_written_if_its_length_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(data.RandomSampler, "num_samples", 5)

    def sampler():
        made = data.RandomSampler(range(8), generator=torch.Generator().manual_seed(0))
        del made._num_samples
        return made

    with pytest.warns(UserWarning, match="has no _num_samples"):
        batches = list(DataLoader(range(8), 2, sampler=sampler()))
    assert_same(batches, list(TorchLoader(range(8), 2, sampler=sampler())))


def test_workers_start_if_the_daemon_flag_cannot_be_reached(monkeypatch):
    # multiprocessing itself calls multiprocessing.process.current_process.
    monkeypatch.setattr(multiprocessing, "current_process", object)
    with pytest.warns(UserWarning, match="Python .* has no _config"):
        batches = list(DataLoader(rows(), 4, num_workers=1))
    assert_same(batches, list(TorchLoader(rows(), 4)))


def test_xla_users_are_warned_if_a_thread_hides_its_target(monkeypatch):
    monkeypatch.delattr(threading.current_thread(), "_target")
    assert len(list(DataLoader(range(8), 4))) == 2 and not versions._warned
    monkeypatch.setitem(sys.modules, "torch_xla", types.ModuleType("torch_xla"))
    with pytest.warns(UserWarning, match="has no _target.*MpDeviceLoader"):
        assert len(list(DataLoader(range(8), 4))) == 2


@pytest.mark.slow
def test_the_names_that_are_read_on_import_may_be_missing():
    script = """
import multiprocessing.heap
from multiprocessing.reduction import ForkingPickler
from torch.utils.data import dataloader
del dataloader._BaseDataLoaderIter, ForkingPickler._extra_reducers
from liveloader import DataLoader
loader = DataLoader(range(4), 2, num_workers=1, multiprocessing_context="fork")
print([batch.tolist() for batch in loader])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "[[0, 1], [2, 3]]\n", done.stderr
    assert "has no dataloader._BaseDataLoaderIter" in done.stderr
    assert "has no _extra_reducers" in done.stderr
