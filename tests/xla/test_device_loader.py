"""Behind PyTorch/XLA's `MpDeviceLoader`, which reads ahead on a thread of its own."""

import itertools
import threading
import time

import numpy as np
import pytest
import torch
import torch_xla
from helpers import Drawing, Numbers, assert_same, flat, numbers, rows, through_a_file
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torch_xla.debug import metrics
from torchvision import transforms

from liveloader import (
    BatchInfo,
    DataLoader,
    FileDataset,
    Negatives,
    RandomIdentitySampler,
    TransformedDataset,
)

FILES, ROWS_EACH, WIDTH, CLASSES = 30, 23, 8, 5
ROWS = FILES * ROWS_EACH

# Each queue's size, and what the thread that fills it has in hand.
READ_AHEAD = (16 + 1) + (8 + 8)
SHORT_QUEUES = {"loader_prefetch_size": 1, "device_prefetch_size": 1}
SHORT_READ_AHEAD = (1 + 1) + (1 + 1)


@pytest.fixture
def shards(tmp_path):
    """Each file holds one class, so a row's negatives are all in other files."""
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(CLASSES, WIDTH))
    for file in range(FILES):
        x = centres[file % CLASSES] + generator.normal(scale=0.3, size=(ROWS_EACH, WIDTH))
        np.savez(
            tmp_path / f"part-{file}.npz",
            row=np.arange(ROWS_EACH) + file * ROWS_EACH,
            x=x.astype(np.float32),
            label=np.full(ROWS_EACH, file % CLASSES),
        )
    return FileDataset(tmp_path / "*.npz")


def with_negatives(dataset, batch_size=64, **options):
    options = {"pad_last": True, "with_info": True, "seed": 0, **options}
    return DataLoader(dataset, batch_size, True, negatives=Negatives(3, differ="label"), **options)


def on_cpu(batch):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, batch)


def indices(batches):
    """The real rows of batches that end in their info."""
    return [index for *_, info in batches for index in info.indices[info.mask].tolist()]


def wait_until_ahead(loader, batches):
    """Until XLA's thread has taken so many batches from the loader."""
    deadline = time.monotonic() + 30
    while (taken := loader._session.stats.batches) < batches:
        assert time.monotonic() < deadline, f"XLA took only {taken} batches"
        time.sleep(0.005)


def compilations():
    return metrics.counter_value("UncachedCompile") or 0


# Training


def train(wrapper, epochs, hidden):
    """Each step's loss and compilations. A new `hidden` keeps earlier tests out of XLA's cache."""
    device = torch_xla.device()
    model = torch.nn.Linear(WIDTH, hidden).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    torch_xla.sync()
    losses, compiled = [], []
    for _ in range(epochs):
        for batch, negatives, info in wrapper:
            before, mask = compilations(), info.mask.to(device)
            alike = (model(batch["x"])[:, None] * model(negatives["x"])).sum(2)
            loss = (torch.nn.functional.softplus(alike).mean(1) * mask).sum() / mask.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            losses.append(loss.item())
            compiled.append(compilations() - before)
    return losses, compiled


def test_a_padded_last_batch_is_not_compiled_again(shards, on_device):
    losses, compiled = train(on_device(with_negatives(shards, num_workers=2)), epochs=2, hidden=4)
    assert len(losses) == 2 * 11
    assert compiled[0] and not any(compiled[1:])
    assert losses[-1] < 0.9 * losses[0]


def test_a_short_last_batch_is(shards, on_device):
    _, compiled = train(on_device(with_negatives(shards, pad_last=False)), epochs=1, hidden=5)
    assert [step for step, count in enumerate(compiled) if count] == [0, 10]


def test_masked_padding_leaves_the_losses_as_they_were(shards, on_device):
    losses = []
    for pad_last in (True, False):
        torch.manual_seed(0)
        losses.append(train(on_device(with_negatives(shards, pad_last=pad_last)), 2, hidden=6)[0])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


# What arrives


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "fuse": False}])
def test_batches_and_infos_are_the_bare_loaders(shards, on_device, options):
    wrapper, bare = on_device(with_negatives(shards, **options)), with_negatives(shards)
    for epoch in range(2):
        got = list(wrapper)
        assert len(got) == len(wrapper)
        assert sorted(indices(got)) == list(range(ROWS))
        for (*tensors, info), (*wanted, wanted_info) in zip(got, bare, strict=True):
            assert {tensor.device.type for tensor in tree_leaves(tensors)} == {"xla"}
            assert_same(on_cpu(tensors), wanted, strides=False)
            assert type(info) is BatchInfo
            assert (info.epoch, info.position) == (epoch, wanted_info.position)
            for name in ("indices", "mask", "negative_indices", "negative_log_q", "negative_mask"):
                assert_same(getattr(info, name), getattr(wanted_info, name))


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 2, "fuse": False}])
def test_reused_memory_does_not_reach_batches_on_the_device(on_device, options):
    images = torch.rand(60 * 8, 3, 32, 32)
    dataset = TransformedDataset(TensorDataset(images), transforms.RandomCrop(32, padding=4))
    got = list(on_device(DataLoader(dataset, 8, True, seed=0, **options), **SHORT_QUEUES))
    wanted = list(DataLoader(dataset, 8, True, seed=0, **options))
    assert_same(on_cpu(got), wanted, strides=False)


@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_take_equal_steps_and_share_no_row(shards, on_device, world_size):
    ranks = [
        list(on_device(with_negatives(shards, 32, distributed=(rank, world_size))))
        for rank in range(world_size)
    ]
    assert {len(batches) for batches in ranks} == {-(-ROWS // (32 * world_size))}
    batches = list(itertools.chain(*ranks))
    assert {negatives["x"].shape for _, negatives, _ in batches} == {(32, 3, WIDTH)}
    real = torch.cat([batch["row"].cpu()[info.mask] for batch, _, info in batches])
    assert sorted(real.tolist()) == list(range(ROWS))


# Saving


@pytest.mark.parametrize("used", [3, 60, 87], ids=["early", "read to the end", "last"])
def test_a_state_after_an_info_resumes_with_what_was_not_used(shards, on_device, used):
    bare = with_negatives(shards, 8)
    wanted = list(bare)[used:] or list(bare)
    loader = with_negatives(shards, 8, num_workers=2)
    *_, (_, _, info) = itertools.islice(on_device(loader), used)
    wait_until_ahead(loader, min(used + 16, 87))

    resumed = with_negatives(shards, 8, seed=None)
    resumed.load_state_dict(through_a_file(loader.state_dict(after=info)))
    got = list(on_device(resumed))
    assert indices(got) == indices(wanted)
    assert_same(on_cpu([b[:2] for b in got]), [list(b[:2]) for b in wanted], strides=False)


def rest_and_resumed(on_device, make_loader):
    """The rest of an epoch after three steps, and what a state saved there resumes with."""
    loader, resumed = make_loader(), make_loader()
    batches = iter(on_device(loader))
    *_, (_, info) = itertools.islice(batches, 3)
    wait_until_ahead(loader, 20)
    resumed.load_state_dict(through_a_file(loader.state_dict(after=info)))
    return indices(batches), indices(on_device(resumed))


LABELLED = TensorDataset(torch.arange(800), torch.arange(800) % 40)
WEIGHTS = torch.arange(1.0, 801)
ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "identities": lambda: {"sampler": RandomIdentitySampler(LABELLED, 8, 2)},
    "seeded subset": lambda: {"sampler": SubsetRandomSampler(range(0, 800, 2)), "seed": 0},
    "seeded weights": lambda: {"sampler": WeightedRandomSampler(WEIGHTS, 400), "seed": 0},
    "weights with a generator": lambda: {
        "sampler": WeightedRandomSampler(WEIGHTS, 400, generator=torch.Generator())
    },
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_other_orders_resume_too(on_device, order):
    rest, resumed = rest_and_resumed(
        on_device, lambda: DataLoader(LABELLED, 8, with_info=True, **order())
    )
    assert rest and resumed == rest


@pytest.mark.filterwarnings("ignore:Off the main thread")
def test_an_order_from_the_global_generator_is_refused_at_a_resume(on_device):
    def make_loader():
        return DataLoader(LABELLED, 8, sampler=WeightedRandomSampler(WEIGHTS, 400), with_info=True)

    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="did not repeat the order"):
        rest_and_resumed(on_device, make_loader)


def test_a_state_without_an_info_warns_that_it_is_ahead(on_device):
    loader = DataLoader(numbers(1000), 4)
    next(iter(on_device(loader)))
    wait_until_ahead(loader, READ_AHEAD)
    with pytest.warns(UserWarning, match="after=info"):
        assert loader.state_dict()["position"] == READ_AHEAD * 4


def test_a_state_warns_even_if_xla_has_read_the_whole_epoch(on_device):
    loader = DataLoader(numbers(40), 4)
    next(iter(on_device(loader)))
    wait_until_ahead(loader, 10)
    with pytest.warns(UserWarning, match="after=info"):
        assert loader.state_dict()["finished"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_state_between_epochs_needs_no_info(on_device):
    loader, resumed = (DataLoader(numbers(40), 4, True, seed=0) for _ in range(2))
    wrapper = on_device(loader)
    list(wrapper)
    resumed.load_state_dict(loader.state_dict())
    assert flat(on_device(resumed)) == flat(wrapper)


# Live changes


@pytest.mark.parametrize(
    ("queues", "read_ahead"), [({}, READ_AHEAD), (SHORT_QUEUES, SHORT_READ_AHEAD)]
)
def test_changes_show_right_after_the_read_ahead(counting, on_device, queues, read_ahead):
    loader = counting(400, 4)
    batches = iter(on_device(loader, **queues))
    used = list(itertools.islice(batches, 8))
    wait_until_ahead(loader, 8 + read_ahead)
    loader.batch_size = 7
    loader.exclude(range(0, 400, 2))
    loader.replace(range(400), -torch.arange(400), field=0)

    got, unchanged = [*used, *batches], 4 * (8 + read_ahead)
    assert flat(got) == [*range(unchanged), *range(-unchanged - 1, -400, -2)]
    assert {len(items) for (items,) in got[8 + read_ahead : -1]} == {7}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "fuse": False}])
def test_changes_at_every_step_lose_and_double_nothing(shards, on_device, options):
    loader = with_negatives(shards, 4, **options)
    seen, excluded_at, sizes = {}, {}, []
    for step, (batch, _, info) in enumerate(on_device(loader, **SHORT_QUEUES)):
        assert batch["row"].tolist() == info.indices.tolist()
        for row in info.indices[info.mask].tolist():
            assert row not in seen
            seen[row] = step
        # A batch shows the changes of one of the last few steps.
        if step > SHORT_READ_AHEAD:
            recent = range(step - SHORT_READ_AHEAD - 1, step)
            assert len(info.mask) in [sizes[earlier] for earlier in recent]
            assert set(batch["x"].cpu()[:, 0].tolist()) <= set(recent)

        sizes.append(2 + step % 11)
        loader.batch_size = sizes[-1]
        loader.replace(range(ROWS), torch.full((ROWS, WIDTH), float(step)), field="x")
        loader.exclude([step])
        excluded_at[step] = step

    assert set(range(ROWS)) - set(excluded_at) <= set(seen)
    assert set(excluded_at) - set(seen)
    for row, step in excluded_at.items():
        assert seen.get(row, step) <= step + SHORT_READ_AHEAD


def test_edits_take_tensors_from_the_device(on_device):
    dataset = TensorDataset(torch.arange(20), torch.zeros(20, dtype=torch.int64))
    loader = DataLoader(dataset, 20)
    wrapper = on_device(loader)
    [(items, labels)] = wrapper
    loader.relabel(items, labels + 2 * items)
    loader.exclude(items[10:])
    [(items, labels)] = wrapper
    assert labels.tolist() == list(range(0, 20, 2))


# Leaving an epoch


def test_after_a_break_the_next_epoch_is_whole(counting, on_device):
    loader = counting(400, 4, True, generator=torch.Generator().manual_seed(0), with_info=True)
    wrapper = on_device(loader)
    for _ in wrapper:
        break
    second = list(wrapper)
    assert {info.epoch for _, info in second} == {1}
    assert sorted(flat(batch for batch, _ in second)) == list(range(400))
    state = loader.state_dict()
    assert (state["epoch"], state["position"]) == (2, 0)


def test_after_a_break_an_info_still_gives_the_place(counting, on_device):
    loader = counting(400, 4, with_info=True)
    wrapper = on_device(loader)
    *_, (_, info) = itertools.islice(wrapper, 5)
    wait_until_ahead(loader, READ_AHEAD)
    loader.load_state_dict(loader.state_dict(after=info))
    assert indices(wrapper) == list(range(20, 400))


def test_a_wrapper_that_was_left_takes_nothing_from_the_next(on_device):
    class Slow(Numbers):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)

    loader = DataLoader(Slow(100), num_workers=2, persistent_workers=True)
    next(iter(on_device(loader)))
    assert flat(on_device(loader)) == list(range(100))


# Errors

# XLA's thread dies of the loader's error, which pytest would report a second time.
thread_dies = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def test_seeded_user_code_runs_in_workers(on_device):
    got = on_cpu(list(on_device(DataLoader(Drawing(20), 4, True, num_workers=2, seed=0))))
    assert rows(got) == rows(DataLoader(Drawing(20), 4, True, seed=0))


def test_bad_samples_can_be_substituted_at_a_fixed_shape(on_device):
    loader = DataLoader(Numbers(42, bad={5, 6}), 4, on_error="substitute", pad_last=True)
    got = list(on_device(loader))
    assert [len(items) for (items,) in got] == [4] * 11
    assert set(flat(got)) == set(range(42)) - {5, 6}


@thread_dies
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_bad_sample_raises_in_the_training_loop(on_device, num_workers):
    got = []
    with pytest.raises(ValueError, match="a broken sample"):
        for batch in on_device(DataLoader(Numbers(100, bad={50}), 4, num_workers=num_workers)):
            got.append(batch)
    assert flat(got) == list(range(48))


@thread_dies
def test_seeded_user_code_without_workers_raises_in_the_training_loop(on_device):
    with pytest.raises(RuntimeError, match="num_workers > 0"):
        list(on_device(DataLoader(Numbers(100), 4, seed=0)))


@thread_dies
def test_an_epoch_that_cannot_begin_raises_in_the_training_loop(on_device):
    wrapper = on_device(DataLoader(numbers(100), 4, timeout=5))
    # Left to itself, XLA waits forever here.
    release = threading.Timer(5, lambda: wrapper._parallel_loader.close())
    release.start()
    try:
        with pytest.raises(AssertionError, match="needs workers"):
            list(wrapper)
        assert release.is_alive()
    finally:
        release.cancel()


def test_an_unknown_xla_warns_and_still_gets_its_batches(on_device, monkeypatch):
    monkeypatch.setattr(torch_xla, "__version__", "3.0.0")
    loader = DataLoader(numbers(6), 2)
    with pytest.warns(UserWarning, match="this is 3.0.0") as caught:
        assert [x.tolist() for (x,) in on_device(loader)] == [[0, 1], [2, 3], [4, 5]]
        assert loader.state_dict()["finished"]
    assert len(caught) == 1
