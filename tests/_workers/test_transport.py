"""A batch from a worker process is the caller's, though its memory is shared and reused."""

import io
import os
import threading

import numpy as np
import pytest
import torch
from helpers import TorchLoader, assert_same
from torch.utils.data import Dataset, default_collate

from liveloader import DataLoader
from liveloader._loader import worker_setup
from liveloader._workers import channel
from liveloader._workers import worker_main as child


class Rows(Dataset):
    def __init__(self, count=240):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"row": torch.full((9000,), float(index)), "array": np.full(9000, index), "i": index}


def intact(batch):
    return all((batch[name] == batch["i"][:, None]).all() for name in ("row", "array"))


@pytest.fixture(params=["memfd", "temporary files", "socket only"])
def transport(request, monkeypatch):
    """What Linux uses, and what is left on systems that have less."""
    if request.param == "temporary files":
        monkeypatch.setattr("liveloader._workers.shared_memory.has_memory_files", lambda: False)
    if request.param == "socket only":
        monkeypatch.setattr(child, "PASSES_FILES", False)
        monkeypatch.setattr(channel, "PASSES_FILES", False)


def test_kept_batches_and_views_stay_intact(transport):
    loader = DataLoader(Rows(), 2, num_workers=2, persistent_workers=True)
    views = [batch["row"][1, :5] for batch in loader]
    kept = list(loader)
    for batch in loader:
        batch["row"].zero_()
    loader.close()
    assert_same(kept, list(TorchLoader(Rows(), 2)))
    assert [view[0].item() for view in views] == list(range(1, 240, 2))


def test_memory_is_shared_and_reused(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    addresses = {batch["row"].data_ptr() for batch in DataLoader(Rows(), 2, num_workers=1)}
    with open("/proc/self/maps") as maps:
        batch = next(iter(DataLoader(Rows(), 2, num_workers=1)))
        mapped = [line for line in maps if line.startswith(f"{batch['row'].data_ptr():x}-")]
    assert len(addresses) <= 12
    assert "memfd:liveloader" in mapped[0]


def test_a_batch_that_collate_fn_keeps_is_not_overwritten():
    kept = []

    def with_an_old_one(samples):
        kept.append(default_collate(samples))
        return kept[-1], kept[len(kept) // 2]

    for new, old in DataLoader(Rows(60), 2, num_workers=1, collate_fn=with_an_old_one):
        assert intact(new) and intact(old)


def test_a_batch_that_a_forked_child_can_see_is_not_overwritten():
    iterator = iter(DataLoader(Rows(), 2, num_workers=1))
    batch = next(iterator)
    wait, go = os.pipe()
    if not (pid := os.fork()):
        os.read(wait, 1)
        os._exit(0 if (batch["row"].numpy() == [[0], [1]]).all() else 1)
    del batch
    assert all(map(intact, iterator))
    os.write(go, b"x")
    os.close(wait), os.close(go)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_batch_can_be_saved_and_sent_on():
    batch = next(iter(DataLoader(Rows(), 2, num_workers=1)))
    file = io.BytesIO()
    torch.save(batch, file)
    assert file.tell() < 2 * 9000 * 12 + 5000
    file.seek(0)
    assert intact(torch.load(file))
    batch["row"].share_memory_()
    assert intact(batch)


def test_huge_tasks_and_results_do_not_block_each_other(transport):
    class Echo(Dataset):
        def __getitem__(self, key):
            return key

    keys = [str(i) * 400_000 for i in range(12)]
    loader = DataLoader(Echo(), None, sampler=keys, num_workers=2, prefetch_factor=4)
    assert list(loader) == keys


def test_a_very_deep_prefetch():
    loader = DataLoader(["x" * 5000] * 3000, num_workers=1, prefetch_factor=2000)
    assert len(list(loader)) == 3000


def test_batches_are_finished_off_the_callers_thread_when_pinning(monkeypatch):
    """The thread that pins, with a stand-in for the device that the machine may not have."""

    def pin(made):
        if made.batch["i"][0] == 6:
            raise MemoryError("no pinned memory")
        return made._replace(batch={**made.batch, "thread": threading.current_thread().name})

    monkeypatch.setattr(worker_setup, "choose_pinning", lambda *options: pin)
    threads = set(threading.enumerate())
    loader = DataLoader(Rows(), 2, num_workers=2, pin_memory=True)
    iterator = iter(loader)
    batches = [next(iterator) for _ in range(3)]
    with pytest.raises(MemoryError):
        next(iterator)
    loader.batch_size = 5
    batches += iterator
    assert all(intact(batch) and batch["thread"] == "liveloader-pin" for batch in batches)
    assert torch.cat([batch["i"] for batch in batches]).tolist() == [*range(6), *range(8, 240)]
    assert "liveloader-pin" not in [thread.name for thread in set(threading.enumerate()) - threads]


def files_of(loader):
    """The inodes of the shared memory in which an epoch's rows arrive."""
    inodes = set()
    for batch in loader:
        assert intact(batch)
        with open("/proc/self/maps") as maps:
            start = f"{batch['row'].data_ptr():x}-"
            inodes.update(line.split()[4] for line in maps if line.startswith(start))
    return inodes


def test_new_workers_take_over_the_memory_of_the_last():
    loader = DataLoader(Rows(40), 2, num_workers=2)
    first = files_of(loader)
    assert first & files_of(loader)
    loader.close()
    assert not first & files_of(loader)


def test_a_batch_that_is_kept_from_an_earlier_epoch_is_not_taken_over():
    loader = DataLoader(Rows(40), 2, shuffle=True, num_workers=2)
    kept = [batch for _ in range(4) for number, batch in enumerate(loader) if number % 7 == 5]
    assert all(map(intact, kept))


def test_memory_that_a_forked_child_can_see_is_not_taken_over():
    loader = DataLoader(Rows(8), 2, shuffle=True, num_workers=1)
    batches = list(loader)
    wait, go = os.pipe()
    if not (pid := os.fork()):
        os.read(wait, 1)
        os._exit(0 if all((b["i"].numpy() == b["row"].numpy().T).all() for b in batches) else 1)
    del batches
    assert all(intact(batch) for _ in range(3) for batch in loader)
    os.write(go, b"x")
    os.close(wait), os.close(go)
    assert os.waitpid(pid, 0)[1] == 0
