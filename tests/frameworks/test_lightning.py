"""Real runs of Lightning's Trainer and Fabric. Nothing here names our callback."""

import itertools
import pickle
import shutil
import sys
import warnings

import lightning
import pytest
import pytorch_lightning
import torch
from helpers import Stream, TorchLoader, run_ranks, run_script
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import SubsetRandomSampler
from trainers import QUIET, Recording, labelled

from liveloader import DataLoader, TransformedDataset

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|already|not empty)", "error:.*liveloader (knows|relies)"
)


class Model(Recording, lightning.LightningModule):
    pass


def fit(model, loader, validation=None, resume=None, **options):
    options = {**QUIET, "enable_checkpointing": "callbacks" in options, **options}
    trainer = lightning.Trainer(**options)
    trainer.fit(model, loader, validation, ckpt_path=resume)
    return trainer


def shuffled(size=10, **options):
    return DataLoader(labelled(100), size, True, seed=0, **options)


def orders(count, size=10):
    loader = shuffled(size)
    return [[n for x, _ in loader for n in x.tolist()] for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_batch_size_for_each_epoch(hook, workers):
    loader, model = shuffled(num_workers=workers), Model()
    sizes = iter([10, 20, 5, 1][hook.endswith("end") :])
    setattr(model, hook, lambda: setattr(loader, "batch_size", next(sizes)))
    fit(model, loader, DataLoader(labelled(4), 4), max_epochs=3)
    assert model.steps() == [10, 5, 20]
    assert model.epochs() == orders(3)
    assert model.validated == [(10, 4), (15, 4), (35, 4)]
    assert model.lr_schedulers().last_epoch == 3


def test_the_other_distribution():
    class Model(Recording, pytorch_lightning.LightningModule):
        def on_train_epoch_start(self):
            loader.batch_size = [10, 20, 5][self.current_epoch]

    loader = shuffled()
    trainer = pytorch_lightning.Trainer(**QUIET, enable_checkpointing=False, max_epochs=3)
    trainer.fit(model := Model(), loader)
    assert model.steps() == [10, 5, 20]
    assert type(pickle.loads(pickle.dumps(trainer.callbacks[-1]))).__name__ == "LiveLoaderCallback"


@pytest.mark.parametrize(("size", "steps"), [(5, [18, 20]), (40, [4, 3]), (1000, [3, 1])])
def test_a_resize_within_an_epoch(size, steps):
    loader = shuffled()
    model = Model({1: lambda: setattr(loader, "batch_size", size)})
    fit(model, loader, DataLoader(labelled(4), 4), max_epochs=2)
    assert (model.steps(), model.epochs()) == (steps, orders(2))
    assert [step for step, _ in model.validated] == list(itertools.accumulate(steps))
    assert model.lr_schedulers().last_epoch == 2


@pytest.mark.parametrize("step", [1, 9])
def test_a_batch_that_is_put_back_costs_the_epoch_no_sample(step):
    loader = shuffled()
    model = Model({step: loader.put_back})
    fit(model, loader, DataLoader(labelled(4), 4), max_epochs=2)
    first, second = orders(2)
    assert model.epochs() == [first[: 10 * step + 10] + first[10 * step :], second]
    assert [step for step, _ in model.validated] == [11, 21]


def test_a_new_sampler_within_an_epoch():
    loader = shuffled()
    model = Model({8: lambda: loader.set_sampler(range(30))})
    fit(model, loader, DataLoader(labelled(4), 4), max_epochs=2)
    assert model.epochs() == [orders(1)[0][:90] + list(range(30)), list(range(30))]
    assert (model.validated, model.lr_schedulers().last_epoch) == ([(12, 4), (15, 4)], 2)


@pytest.mark.parametrize("sampler", [None, SubsetRandomSampler(range(100))])
@pytest.mark.parametrize("kept", [20, 45])
def test_exclusions_end_an_epoch_with_its_validation(kept, sampler):
    def exclude():
        rest = sorted(set(range(100)) - set(model.epochs()[0]))
        loader.exclude(rest[kept - 20 :])

    loader, model = DataLoader(labelled(100), 10, sampler=sampler), Model({1: exclude})
    fit(model, loader, DataLoader(labelled(4), 4), max_epochs=2)
    assert [len(epoch) for epoch in model.epochs()] == [kept, kept]
    assert (len(model.validated), model.lr_schedulers().last_epoch) == (2, 2)


def test_a_smaller_validation_batch_still_covers_everything():
    validation = DataLoader(labelled(12), 6)
    model = Model()
    sizes = iter([6, 2])
    model.on_validation_epoch_start = lambda: setattr(validation, "batch_size", next(sizes))
    fit(model, shuffled(), validation, max_epochs=2)
    assert model.validated == [(10, 6)] * 2 + [(20, 2)] * 6


def stream(count, size, sized=False):
    kind = type("Sized", (Stream,), {"__len__": lambda self: self.count}) if sized else Stream
    return DataLoader(kind(count), size, collate_fn=lambda rows: [torch.tensor(rows)[:, 0]] * 2)


def test_streams_with_limits_and_with_a_length():
    limits = {"limit_train_batches": 2, "limit_val_batches": 2, "max_epochs": 1}
    fit(model := Model(), stream(50, 5), stream(50, 5), **limits)
    assert (model.steps(), len(model.validated)) == ([2], 2)
    loader = stream(12, 3, sized=True)
    fit(model := Model({0: lambda: setattr(loader, "batch_size", 6)}), loader, max_epochs=1)
    assert model.epochs() == [list(range(12))]


def test_a_last_batch_that_is_all_bad_leaves_validation_and_the_scheduler():
    dataset = TransformedDataset(labelled(10), lambda x: x + 0 // (9 - int(x)))
    loader = DataLoader(dataset, 3, on_error="skip")
    fit(model := Model(), loader, DataLoader(labelled(4), 4), max_epochs=2)
    assert (model.validated, model.lr_schedulers().last_epoch) == ([(3, 4), (6, 4)], 2)


def test_a_resume_with_a_larger_batch_than_the_steps_so_far(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7)
    fit(Model(), shuffled(), callbacks=[saver], max_epochs=1)
    path, validation = tmp_path / "step=7.ckpt", DataLoader(labelled(4), 4)
    fit(model := Model(), shuffled(20), validation, resume=path, max_epochs=1)
    assert (model.epochs(), model.validated) == ([orders(1)[0][70:]], [(9, 4)])


def test_checkpoints_reach_only_the_fit_that_resumes_them(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}")
    trainer = fit(model := Model(), shuffled(), callbacks=[saver], max_epochs=1)
    path = shutil.copy(saver.best_model_path, tmp_path / "first.ckpt")
    trainer.validate(model, DataLoader(labelled(4), 4), path, verbose=False)
    (loader := shuffled()).exclude(range(90))
    trainer.fit_loop.max_epochs, model.batches = 2, []
    trainer.fit(model, loader)
    assert sorted(model.epochs()[0]) == list(range(90, 100))
    fit(other := Model(), DataLoader(labelled(6), 3), resume=path, max_epochs=2)
    assert other.epochs()[-1] == list(range(6))


def test_an_interval_longer_than_the_epoch_warns():
    loader = shuffled()
    model = Model({0: lambda: setattr(loader, "batch_size", 50)})
    with pytest.warns(UserWarning, match="has no validation"):
        fit(model, loader, DataLoader(labelled(4), 4), max_epochs=1, val_check_interval=8)


def test_limits_hold_after_a_resize():
    for limit, steps in ((3, [3, 3]), (0.5, [10, 10])):
        loader = shuffled()
        model = Model({0: lambda loader=loader: setattr(loader, "batch_size", 5)})
        fit(model, loader, max_epochs=2, limit_train_batches=limit)
        assert model.steps() == [steps[0] - (limit == 0.5), steps[1]]


@pytest.mark.parametrize("anew", [False, True])
def test_reloading_goes_through_the_same_epochs(anew):
    loader, model = shuffled(), Model()
    model.train_dataloader = shuffled if anew else lambda: loader
    fit(model, None, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert model.epochs() == orders(3)


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("bound", [{"max_epochs": 3}, {"max_steps": 30}])
@pytest.mark.parametrize(
    ("saving", "step"),
    [
        ({"every_n_train_steps": 13}, 13),
        ({"every_n_train_steps": 10}, 10),
        ({"every_n_epochs": 1}, 10),
        ({"every_n_epochs": 1, "save_on_train_epoch_end": False}, 10),
    ],
)
def test_a_checkpoint_resumes_with_the_rest_and_the_edits(tmp_path, saving, step, bound, validates):
    validates |= saving.get("save_on_train_epoch_end") is False
    validation = DataLoader(labelled(4), 4) if validates else None
    loader = shuffled(num_workers=2)
    whole = Model({2: lambda: loader.relabel([7], 1)})
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    fit(whole, loader, validation, callbacks=[saver], **bound)
    path = tmp_path / f"step={step}.ckpt"
    fit(resumed := Model(), shuffled(num_workers=2), validation, resume=path, **bound)
    assert resumed.batches == whole.batches[step:]
    assert (7, 1) in resumed.rows() and whole.epochs() == orders(3)
    assert resumed.lr_schedulers().last_epoch == whole.lr_schedulers().last_epoch


@pytest.mark.parametrize("bound", [{"max_epochs": 2}, {"max_steps": 6}])
def test_an_epoch_that_was_cut_short_is_not_taken_up_again(tmp_path, bound):
    options = {"limit_train_batches": 3, **bound}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    fit(whole := Model(), shuffled(), callbacks=[saver], **options)
    fit(resumed := Model(), shuffled(), resume=tmp_path / "step=3.ckpt", **options)
    assert resumed.rows() == whole.rows()[30:]


@pytest.mark.filterwarnings("ignore:.*gave no state_dict")
def test_the_batch_that_lightning_reads_ahead_of_a_stream_is_not_lost(tmp_path):
    def resumed(path):
        fit(model := Model(), stream(50, 10), resume=path, max_epochs=1)
        return model.epochs()

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    fit(Model(), stream(50, 10), callbacks=[saver], max_epochs=1)
    fit(Model(), stream(50, 10), max_steps=2).save_checkpoint(tmp_path / "after.ckpt")
    saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        fit(Model({2: lambda: 1 / 0}), stream(50, 10), callbacks=[saver])
    for path in (tmp_path / "step=2.ckpt", saver.ckpt_path):
        assert resumed(path) == [list(range(20, 50))]
    after = torch.load(tmp_path / "after.ckpt")["loops"]["fit_loop"]["state_dict"]
    assert after["combined_loader"][0]["position"] == 20


def test_a_step_that_failed_is_done_again(tmp_path):
    saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        fit(Model({4: lambda: 1 / 0}), shuffled(), callbacks=[saver], default_root_dir=tmp_path)
    fit(resumed := Model(), shuffled(), resume=saver.ckpt_path, max_epochs=1)
    assert resumed.epochs() == [orders(1)[0][40:]]


@pytest.mark.parametrize("anew", [False, True])
def test_the_batch_size_finder(tmp_path, anew):
    def train_dataloader():
        kept.batch_size = model.batch_size
        return shuffled(model.batch_size) if anew else kept

    kept, model = shuffled(), Model()
    model.batch_size, model.train_dataloader = 2, train_dataloader
    options = {"enable_checkpointing": False, "default_root_dir": tmp_path, "max_epochs": 1}
    model.val_dataloader = lambda: DataLoader(labelled(4), 4)
    trainer = lightning.Trainer(**QUIET, **options)
    found = Tuner(trainer).scale_batch_size(model, max_trials=4)
    assert {len(batch) for _, batch in model.batches} >= {2, 4, 8, 16}
    model.batches.clear()
    trainer.fit(model)
    assert len(model.batches[0][1]) == found and sorted(model.epochs()[0]) == list(range(100))


def test_a_sanity_check_a_resize_and_a_test_in_one_trainer():
    loader, testing = shuffled(), DataLoader(labelled(12), 6)
    model = Model({1: lambda: setattr(loader, "batch_size", 5)})
    trainer = fit(model, loader, DataLoader(labelled(4), 4), max_epochs=1, num_sanity_val_steps=1)
    model.test_step = lambda batch: model.validation_step(batch)
    model.on_test_epoch_start = lambda: setattr(testing, "batch_size", 4)
    trainer.test(model, testing, verbose=False)
    assert model.validated == [(0, 4)] + [(18, 4)] * 4


@pytest.mark.parametrize("pad_last", [False, True])
def test_predictions_see_edits_made_in_a_hook(pad_last):
    def predict_dataloader():
        loader = DataLoader(labelled(5), batch_size=2, pad_last=pad_last)
        loader.relabel([3], 1)
        return loader

    model = Model()
    model.predict_dataloader = predict_dataloader
    labels = torch.cat(lightning.Trainer(**QUIET, enable_checkpointing=False).predict(model))
    assert labels.tolist() == [0, 0, 0, 1, 0] + [0] * pad_last


def test_seeding_workers_keeps_the_threads(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    fit(Model(), loader := shuffled(num_workers=2), max_epochs=1)
    assert loader.worker_init_fn is not None and "fused, on 2 threads" in loader.report()


def test_torchs_loader_is_left_alone():
    fit(model := Model(), TorchLoader(labelled(20), 5), max_epochs=2)
    assert model.epochs() == [list(range(20))] * 2


_BYSTANDER = """
    import importlib, logging, pickle, sys, warnings
    from torch.utils.data import DataLoader as TorchLoader
    from trainers import QUIET, Recording, labelled

    warnings.simplefilter("ignore")
    logging.disable()
    packages = [importlib.import_module(n) for n in ("lightning.pytorch", "pytorch_lightning")]
"""


def test_a_program_without_our_loader_is_untouched(tmp_path):
    script = """
    for package in packages:
        class Model(Recording, package.LightningModule):
            def on_train_epoch_end(self):
                assert "_prepare_dataloader" not in vars(self.trainer._data_connector)

        trainer = package.Trainer(**QUIET, enable_checkpointing=False, max_epochs=2)
        trainer.fit(model := Model(), TorchLoader(labelled(20), 5), TorchLoader(labelled(4), 4))
        assert trainer.callbacks == [] and model.epochs() == [list(range(20))] * 2
    assert "liveloader" in sys.modules, "the entry points are not installed"
    assert "liveloader._loader.session" not in sys.modules
    """
    run_script(tmp_path, _BYSTANDER + script)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_first_loader_that_is_made_in_a_running_trainer(tmp_path, pickled):
    loader, saver = shuffled(), ModelCheckpoint(tmp_path, "{step}")
    fit(Model({0: lambda: loader.relabel([7], 1)}), loader, callbacks=[saver], max_epochs=1)
    script = f"""
    class Model(Recording, packages[0].LightningModule):
        def train_dataloader(self):
            from liveloader import DataLoader
            self.loader = DataLoader(labelled(100), 10, True, seed=0)
            return self.loader

    options = dict(QUIET, max_epochs=2)
    idle = packages[1].Trainer(**options, enable_checkpointing=False)
    trainer = packages[0].Trainer(**options)
    if {pickled}:  # as for a process that ddp_spawn starts
        trainer = pickle.loads(pickle.dumps(trainer))
    model = Model({{10: lambda: setattr(model.loader, "batch_size", 5)}})
    trainer.fit(model, ckpt_path="../step=10.ckpt")
    assert (model.steps(), model.epochs()) == ([19], {orders(2)[1:]}) and (7, 1) in model.rows()
    names = [type(each).__name__ for each in (*idle.callbacks, *trainer.callbacks)]
    assert names == ["LiveLoaderCallback", "LiveLoaderCallback", "ModelCheckpoint"]
    """
    (folder := tmp_path / "resumed").mkdir()
    run_script(folder, _BYSTANDER + script)


def _rename_the_mode(monkeypatch):
    """As if Lightning had renamed it: the name is gone for all code but its own."""

    def read(self):
        if sys._getframe(1).f_globals["__name__"].startswith("liveloader"):
            raise AttributeError("_mode")
        return self.renamed

    renamed = property(read, lambda self, mode: setattr(self, "renamed", mode))
    monkeypatch.setattr(CombinedLoader, "_mode", renamed, raising=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.setattr(lightning, "__version__", "3.0.0rc1"), "this is 3.0.0rc1"),
        (lambda patch: patch.setattr(lightning, "__version__", "2.3.3"), "from 2.4"),
        (_rename_the_mode, "has no _combined_loader._mode"),
    ],
)
def test_an_unknown_lightning_warns_once_and_only_those_it_concerns(monkeypatch, change, message):
    change(monkeypatch)
    for kind, count in ((DataLoader, 1), (TorchLoader, 0)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(model := Model(), kind(labelled(20), 5), kind(labelled(4), 4), max_epochs=2)
        ours = [str(each.message) for each in caught if "liveloader" in str(each.message)]
        assert len(ours) == count and all(message in each for each in ours)
        assert (model.epochs(), len(model.validated)) == ([list(range(20))] * 2, 2)


def test_the_ranks_of_a_model_replica_get_the_same_batches(tmp_path):
    script = """
        import os, lightning, torch
        from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
        from lightning.pytorch.strategies import ModelParallelStrategy
        from helpers import Drawing, rows
        from liveloader import DataLoader, clone
        from trainers import QUIET, Recording, everyones

        def check(own):
            a, b, c, d = everyones([own])
            assert a == b and c == d, (a, b, c, d)
            assert sorted(row[0] for row in a + c) == [n for n in range(13) if n != 5]
            assert len({row[-1] for row in a + c}) == 12

        def make(workers):
            loader = DataLoader(Drawing(13), 2, True, num_workers=workers, distributed=True)
            if rank == 1:
                loader.exclude([5])
            return loader

        class Model(Recording, lightning.LightningModule):
            def configure_model(self):
                pass

            def training_step(self, batch):
                self.batches.append(batch)
                return self.net(torch.ones(1))

        lightning.seed_everything(rank := int(os.environ["RANK"]), workers=True)
        sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2}
        for workers in (0, 1):
            strategy = ModelParallelStrategy(**sizes)
            options = {**QUIET, "enable_checkpointing": False, "max_epochs": 1}
            trainer = lightning.Trainer(**options, devices=4, strategy=strategy)
            trainer.fit(model := Model(), loader := make(workers))
            check(rows(model.batches))
        check(rows(clone(loader)))

        strategy = FabricStrategy(lambda module, mesh: module, **sizes)
        fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
        fabric.launch()
        wrapped = fabric.setup_dataloaders(loader := make(1), use_distributed_sampler=False)
        loader.sync()
        assert len(wrapped) == 3
        check(rows(wrapped))
    """
    run_ranks(tmp_path, script, world_size=4)


def test_two_processes(tmp_path):
    script = """
        import os, pickle, lightning, pytest, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from torchvision import transforms
        from liveloader import DataLoader, RandomIdentitySampler, TransformedDataset
        from trainers import QUIET, Recording, everyones, labelled

        class Model(Recording, lightning.LightningModule):
            pass

        def fit(model, loader, resume=None, epochs=2, **options):
            options = {**QUIET, "enable_checkpointing": "callbacks" in options, **options}
            trainer = lightning.Trainer(**options, devices=2, strategy="ddp", max_epochs=epochs)
            trainer.fit(model, loader, ckpt_path=resume)
            return [sorted(everyones(epoch)) for epoch in model.epochs()]

        def change():
            loader.batch_size = 10
            loader.relabel([torch.distributed.get_rank()], 1)
            loader.sync()

        folder, everything = os.environ["SHARED"], list(range(100))
        (loader := DataLoader(labelled(100), 5, True, distributed=True)).relabel([9], 1)
        loader = pickle.loads(pickle.dumps(loader))  # as ddp_spawn does
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3)
        assert fit(whole := Model({1: change}), loader, callbacks=[saver]) == [everything] * 2
        assert whole.steps() == [6, 5] and {(0, 1), (1, 1)} <= set(everyones(whole.rows()))
        assert (9, 0) not in everyones(whole.rows())
        loader = DataLoader(labelled(100), 10, True, distributed=True)
        fit(resumed := Model(), loader, f"{folder}/step=3.ckpt")
        assert resumed.batches == whole.batches[3:]

        # With one changed import, Lightning adds its sampler to a copy.
        def train_dataloader():
            model.loader = DataLoader(labelled(100), batch_size=5, shuffle=True)
            model.loader.relabel([3], 1)
            return model.loader

        def resize():
            with pytest.warns(UserWarning, match="runs on a copy"):
                model.loader.batch_size = 10

        model = Model({0: resize})
        model.train_dataloader = train_dataloader
        assert fit(model, None) == [everything] * 2 and (3, 1) in everyones(model.rows())
        assert model.epochs()[0] != model.epochs()[1]

        (loader := DataLoader(labelled(100), 5)).exclude([0])
        with pytest.raises(RuntimeError, match="unequal numbers of steps"):
            fit(Model(), loader)
        sampler = RandomIdentitySampler(dataset := labelled(8), 4, 2, labels=[0, 0, 1, 1] * 2)
        with pytest.raises(ValueError, match="tear the identity"):
            fit(Model(), DataLoader(dataset, 4, sampler=sampler))

        lightning.seed_everything(0, workers=True)
        crop = transforms.RandomCrop(4, padding=4)
        images = TransformedDataset(torch.arange(16, dtype=torch.uint8).expand(8, 1, 16, 16), crop)
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        first, second = everyones([next(iter(fabric.setup_dataloaders(DataLoader(images, 4))))])
        assert not torch.equal(first, second)

        fabric.setup_dataloaders(loader := DataLoader(labelled(100), 5))
        with pytest.warns(UserWarning, match="runs on a copy"):
            loader.state_dict()
        (loader := DataLoader(labelled(100), 5)).exclude([0])
        with pytest.warns(UserWarning, match="unequal numbers of steps"):
            list(fabric.setup_dataloaders(loader))

        loader, seen = DataLoader(labelled(100), 5, True, distributed=True), []
        net = torch.nn.Linear(1, 1)
        net, optimiser = fabric.setup(net, torch.optim.SGD(net.parameters(), 1e-6))
        wrapped = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
        for step, (x, y) in enumerate(wrapped):
            fabric.backward(net(x[:, None].float()).mean())
            optimiser.step()
            seen.append(x.tolist())
            loader.batch_size = 15
            if step == 1:
                fabric.save(f"{folder}/fabric.ckpt", {"net": net, "loader": loader})
        assert [len(x) for x in seen] == [5, 15, 15, 15]
        assert sorted(everyones(sum(seen, []))) == everything
        loader = DataLoader(labelled(100), 15, True, distributed=True)
        fabric.load(f"{folder}/fabric.ckpt", {"net": net, "loader": loader})
        assert [x.tolist() for x, _ in loader] == seen[2:]
    """
    run_ranks(tmp_path, script)
