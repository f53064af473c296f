"""`upgrade` after `prepare`, and the Transformers Trainer, which is built on that."""

import inspect

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from accelerate.state import GradientState
from helpers import Stream, TorchLoader, flat, items, numbers, rows, run_ranks
from hugging import train
from opacus.data_loader import DPDataLoader
from trainers import labelled

from liveloader import CannotClone, DataLoader, TransformersMixin, clone, upgrade

pytestmark = pytest.mark.filterwarnings("ignore:.*no accelerator is found")


def prepared(accelerator, loader):
    with pytest.warns(UserWarning, match="Accelerate replaces this loader.*upgrade"):
        return accelerator.prepare(loader)


def test_upgrade_brings_back_the_engine_the_options_and_the_edits():
    def make():
        loader = DataLoader(labelled(10), 4, True, seed=3, num_workers=2, pad_last=True)
        loader.relabel([3], 1)
        loader.exclude([4])
        return loader

    accelerator = Accelerator(cpu=True)
    loader, plain = upgrade(prepared(accelerator, make())), make()
    assert [rows(loader) for _ in range(2)] == [rows(plain) for _ in range(2)]
    assert loader.report().path == "fused" and accelerator.prepare(loader) is loader
    assert sum(len(accelerator.gather_for_metrics(x)) for x, _ in loader) == 9
    assert type(clone(loader, batch_size=3)) is type(loader)


def test_changes_show_in_the_next_batch_and_the_last_is_signalled():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader, seen = upgrade(accelerator.prepare(TorchLoader(labelled(10), 2, num_workers=2))), []
    for x, y in loader:
        with accelerator.accumulate():
            seen.append((y.tolist(), accelerator.sync_gradients))
        loader.batch_size = 4
        loader.relabel([min(9, x[-1] + 1)], 1)
    assert seen == [([0, 0], False), ([1, 0, 0, 0], True), ([1, 0, 0, 0], True)]
    assert not accelerator.gradient_state.in_dataloader


def test_a_state_loaded_before_prepare_holds():
    first, second = (DataLoader(numbers(10), 2, True, seed=0) for _ in range(2))
    next(iterator := iter(first))
    second.load_state_dict(first.state_dict())
    assert items(upgrade(prepared(Accelerator(cpu=True), second))) == items(iterator)


@pytest.mark.parametrize("stateful", [False, True])
def test_save_state_holds_the_place(tmp_path, stateful):
    def make():
        configuration = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        loader = upgrade(accelerator.prepare(TorchLoader(numbers(10), 2, True)), seed=0)
        if not stateful:
            accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = make()
    next(iterator := iter(loader))
    accelerator.save_state(tmp_path)
    rest = items(iterator)
    accelerator, loader = make()
    accelerator.load_state(tmp_path)
    assert items(loader) == rest and len(rest) == 4


def test_streams_and_foreign_batches():
    accelerator = Accelerator(cpu=True)
    assert flat(upgrade(prepared(accelerator, DataLoader(Stream(5), 2)))) == list(range(5))
    groups = torch.utils.data.BatchSampler(range(5), 3, False)
    loader = upgrade(accelerator.prepare(TorchLoader(numbers(5), batch_sampler=list(groups))))
    assert [accelerator.gather_for_metrics(x).tolist() for (x,) in loader] == [[0, 1, 2], [3, 4]]


def test_others_who_replace_our_loader_are_announced():
    accelerator, loader = Accelerator(cpu=True), DataLoader(numbers(10), 2)
    with pytest.warns(UserWarning, match="Opacus replaces"):
        DPDataLoader.from_data_loader(loader)
    with pytest.warns(UserWarning, match="use the loader's state_dict"):
        accelerator.skip_first_batches(loader, 1)
    with pytest.raises(CannotClone, match="skip_first_batches"):
        upgrade(accelerator.skip_first_batches(accelerator.prepare(TorchLoader(numbers(4))), 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.setattr(accelerate, "__version__", "2.0.0"), "this is 2.0.0"),
        (lambda patch: patch.delattr(GradientState, "_remove_dataloader"), "no _remove_dataloader"),
    ],
)
def test_an_unknown_accelerate_keeps_its_own_loader(monkeypatch, change, message):
    loader = Accelerator(cpu=True).prepare(TorchLoader(numbers(4), 2))
    change(monkeypatch)
    with pytest.warns(UserWarning, match=message) as caught:
        assert upgrade(loader) is upgrade(loader) is loader
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("library", "version", "message"),
    [
        ("transformers", "6.0.0", "this is 6.0.0"),
        ("transformers", "4.57.1", "from 5.3"),
        ("accelerate", "2.1.0", "this is 2.1.0"),
    ],
)
def test_an_unknown_trainer_runs_as_without_the_mixin(
    tmp_path, monkeypatch, library, version, message
):
    plain = train(tmp_path, mixed_in=False)
    monkeypatch.setattr(f"{library}.__version__", version)
    with pytest.warns(UserWarning, match=message):
        assert train(tmp_path).batches == plain.batches
    assert train(tmp_path, resume=3).rows() == plain.rows()[12:]
    assert not list(tmp_path.glob("*/liveloader_state.pt"))


@pytest.mark.skipif(
    "torch_device_mesh" not in inspect.signature(prepare_data_loader).parameters,
    reason="this Accelerate has no tensor parallelism",
)
def test_tensor_parallel_processes_count_as_one(tmp_path):
    script = """
        from accelerate import Accelerator
        from accelerate.data_loader import prepare_data_loader
        from torch.distributed.device_mesh import init_device_mesh
        from helpers import TorchLoader, items, numbers
        from liveloader import upgrade

        accelerator = Accelerator(cpu=True)
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        theirs = prepare_data_loader(TorchLoader(numbers(10), 4), torch_device_mesh=mesh)

        def run(loader):
            gathered = [accelerator.gather_for_metrics(x).tolist() for (x,) in loader]
            return loader.total_batch_size, items(loader), gathered

        assert run(upgrade(theirs)) == run(upgrade(theirs, distributed=True)) == run(theirs)
        assert items(theirs) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """
    run_ranks(tmp_path, script)


def test_two_processes(tmp_path):
    script = """
        import os, warnings, pytest, torch
        from accelerate import Accelerator, DataLoaderConfiguration
        from helpers import Stream, TorchLoader, items
        from hugging import train
        from liveloader import CannotClone, DataLoader, upgrade
        from trainers import everyones, labelled

        def make(loader, **configuration):
            configured = DataLoaderConfiguration(**configuration)
            accelerator = Accelerator(cpu=True, dataloader_config=configured)
            return accelerator, accelerator.prepare(loader)

        def gathered(accelerator, loader):
            return [n for x, *_ in loader for n in accelerator.gather_for_metrics(x).tolist()]

        rank = int(os.environ["RANK"])
        torch.manual_seed(rank)
        for count in (1, 2, 7, 12, 13, 14, 23):
            for options in ({}, {"pad_last": True}, {"shuffle": True}, {"on_error": "skip"}):
                accelerator, loader = make(DataLoader(labelled(count), 4, **options))
                assert sorted(gathered(accelerator, upgrade(loader))) == list(range(count)), options

        original = DataLoader(labelled(23), 2, True, seed=0, num_workers=1)
        original.exclude([5])
        accelerator, loader = make(original)
        net = torch.nn.Linear(1, 1)
        net, optimiser = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1e-6))
        loader, seen = upgrade(loader), []
        for x, y in loader:
            accelerator.backward(net(x[:, None].float()).mean())
            optimiser.step()
            seen += accelerator.gather_for_metrics(x).tolist()
            loader.batch_size = 3
        (plain := DataLoader(labelled(23), 23, True, seed=0)).exclude([5])
        assert [seen] == items(plain) and loader.report().path == "fused"
        with pytest.raises(RuntimeError, match="every process all of the data"):
            accelerator.skip_first_batches(loader, 1)

        _, loader = make(TorchLoader(labelled(12), 6), split_batches=True)
        assert items(upgrade(loader)) == items(loader)
        _, loader = make(TorchLoader(labelled(13), 2), even_batches=False)
        assert items(upgrade(loader)) == items(loader)
        groups = [[0, 1, 2], [3], [4, 5], [6], [7, 8], [9, 10, 11], [12]]
        own = TorchLoader(labelled(13), batch_sampler=groups)
        _, loader = make(own, even_batches=False)
        loader, seen = upgrade(loader, distributed=True, with_info=True), []
        for (x, _), info in loader:
            seen.append(x[info.mask].tolist())
        assert seen == [*groups, [], []][rank::3] and loader.batch_sampler is groups
        _, loader = make(TorchLoader(Stream(13), 2), dispatch_batches=False)
        assert items(ours := upgrade(loader)) == items(loader)
        with pytest.raises(ValueError, match="before prepare"):
            ours.batch_size = 3
        with pytest.raises(CannotClone, match="dispatch_batches=False"):
            upgrade(make(TorchLoader(Stream(13), 2))[1])

        def relabel(loader):
            loader.relabel([rank], 1)
            loader.sync()

        # Transformers 5.3 loads its optimiser onto "cpu:0", which torch does not know.
        torch.serialization.register_package(
            99, lambda storage: None, lambda storage, tag: storage if tag == "cpu:0" else None
        )
        folder = os.environ["SHARED"]
        whole = train(folder, {2: relabel}, count=60, ddp_backend="gloo")
        assert [sorted(everyones(epoch)) for epoch in whole.epochs()] == [list(range(60))] * 2
        resumed = train(folder, resume=3, count=60, ddp_backend="gloo")
        assert resumed.batches == whole.batches[3:]
        assert {(0, 1), (1, 1), (2, 1)}.issuperset(r for r in resumed.rows() if r[1])
        assert (1, 1) in everyones(resumed.rows())
    """
    run_ranks(tmp_path, script, world_size=3)


@pytest.mark.parametrize("options", [{}, {"loader_options": {"seed": 1}}])
@pytest.mark.parametrize(("step", "window"), [(3, 1), (10, 1), (13, 1), (2, 3), (4, 3)])
def test_the_trainer_resumes_with_the_rest_and_the_edits(tmp_path, step, window, options):
    options = {"gradient_accumulation_steps": window, **options}
    whole = train(tmp_path, {1: lambda loader: loader.relabel([7], 1)}, **options)
    assert [sorted(epoch) for epoch in whole.epochs()] == [list(range(40))] * 2
    assert whole.epochs()[0] != whole.epochs()[1]
    resumed = train(tmp_path, resume=step, **options)
    assert resumed.batches == whole.batches[min(step * window, 10) if step < 10 else step :]
    assert (7, 1) in whole.rows() and (7, 0) not in resumed.rows()


def test_the_trainer_follows_shorter_epochs_and_refuses_longer_ones(tmp_path):
    with pytest.warns(UserWarning, match="fewer batches"):
        whole = train(tmp_path, {1: lambda loader: loader.exclude(range(20))})
        resumed = train(tmp_path, resume=8)
    assert whole.steps()[1] == 5 and resumed.batches == whole.batches[8:]
    with pytest.raises(RuntimeError, match="samples would be lost"):
        train(tmp_path, {1: lambda loader: setattr(loader, "batch_size", 2)})


@pytest.mark.parametrize("step", [1, 4])
def test_the_trainer_refuses_a_batch_that_is_put_back(tmp_path, step):
    with pytest.raises(RuntimeError, match=r"now has 5 batches.* the 4 .*put no batch back"):
        train(tmp_path, {step: lambda loader: loader.put_back()}, count=16)


def test_the_trainer_resumes_a_checkpoint_from_before_the_switch(tmp_path):
    whole = train(tmp_path, mixed_in=False)
    with pytest.warns(UserWarning, match="torch's loader finishes this epoch"):
        assert train(tmp_path, resume=3).rows() == whole.rows()[12:]
    with pytest.raises(TypeError, match="order of the bases"):
        TransformersMixin()


@pytest.mark.filterwarnings("error:The loader now has")
@pytest.mark.parametrize("size", [2, 10])
def test_the_trainer_resumes_with_another_batch_size(tmp_path, size):
    whole = train(tmp_path)
    resumed = train(tmp_path, resume=6, per_device_train_batch_size=size)
    assert resumed.rows()[:16] == whole.rows()[24:40]
