"""Other libraries' loaders and trainers under `install()`, against themselves without it."""

import gc
import pickle
import weakref

import lightning
import pytest
import torch_geometric.loader as pyg
from accelerate import Accelerator
from helpers import Noisy, Numbers, TorchLoader, assert_same, items, numbers, run_ranks, seed_all
from hugging import train
from monai import data as monai_data
from opacus.data_loader import DPDataLoader
from test_other_loaders import PlainNeighbors, ring
from timm.data.loader import MultiEpochsDataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from trainers import QUIET, Recording, labelled

from liveloader import DataLoader, clone, install, uninstall, upgrade

pytestmark = [
    pytest.mark.usefixtures("uninstalled_after"),
    pytest.mark.filterwarnings("ignore:Using '.*' without a 'pyg-lib'"),
    pytest.mark.filterwarnings("ignore:cache= keeps nothing"),
    pytest.mark.filterwarnings("error:.*replaces this loader"),
]


def neighbors(**options):
    graph = ring(12)
    return pyg.NeighborLoader(graph, [2], neighbor_sampler=PlainNeighbors(graph, [2]), **options)


LOADERS = {
    "timm": (True, lambda **options: MultiEpochsDataLoader(Noisy(), **options)),
    "pyg": (True, lambda **options: pyg.DataLoader([ring(n) for n in range(4, 12)], **options)),
    "pyg neighbors": (True, lambda **options: neighbors(filter_per_worker=False, **options)),
    "monai": (True, lambda **options: monai_data.DataLoader(Noisy(), **options)),
    "monai thread": (True, lambda **options: monai_data.ThreadDataLoader(Numbers(10), **options)),
    "torchdata": (False, lambda **options: StatefulDataLoader(Noisy(), **options)),
    "opacus": (False, lambda **o: DPDataLoader.from_data_loader(TorchLoader(numbers(10), **o))),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_a_librarys_loader_gives_its_own_batches(name, workers):
    def run():
        seed_all()
        loader = make(batch_size=4, shuffle=True, num_workers=workers)
        batches = [batch for _ in range(2) for batch in loader]
        return loader, [each.to_dict() if hasattr(each, "to_dict") else each for each in batches]

    is_live, make = LOADERS[name]
    plain, wanted = run()
    install()
    loader, got = run()
    assert isinstance(loader, DataLoader) == is_live and isinstance(loader, type(plain))
    assert_same(got, wanted)
    install(seed=0, cache="1MB")
    assert len(run()[1]) == len(wanted)
    if is_live:
        assert len(list(clone(loader, batch_size=100))) == 1


def test_accelerates_loader_keeps_edits_and_can_be_pickled_cloned_and_upgraded():
    install(on_error="skip")
    loader = TorchLoader(Numbers(8, bad=[1]), 4)
    loader.exclude([0])
    prepared = Accelerator(cpu=True).prepare(loader)
    wanted = [[2, 3, 4], [5, 6, 7]]
    assert items(prepared) == items(pickle.loads(pickle.dumps(prepared))) == wanted
    assert items(upgrade(prepared)) == wanted and "Delivered: 6" in prepared.report()
    assert items(clone(prepared, batch_size=8)) == [[2, 3, 4, 5, 6, 7]]


def test_accelerates_loader_puts_a_batch_back_only_once_upgraded():
    install()
    prepared = Accelerator(cpu=True).prepare(TorchLoader(numbers(4), 2))
    next(iterator := iter(prepared))
    with pytest.raises(ValueError, match=r"one batch ahead.*upgrade"):
        prepared.put_back()
    assert items(iterator) == [[2, 3]]
    next(iterator := iter(loader := upgrade(prepared)))
    loader.put_back()
    assert items(iterator) == [[0, 1], [2, 3]]


def test_the_transformers_mixin_still_resumes(tmp_path):
    install(seed=0)
    whole = train(tmp_path, count=16)
    assert train(tmp_path, count=16, resume=2).rows() == whole.rows()[8:]


class Model(Recording, lightning.LightningModule):
    pass


def test_lightning_resumes_and_predicts_though_the_program_holds_a_peek(tmp_path):
    def fit(checkpoint=None):
        install(seed=0)
        loader = TorchLoader(labelled(12), 2, shuffle=True)
        next(peek := iter(loader))
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1
        )
        trainer = lightning.Trainer(max_epochs=2, callbacks=[saver], **QUIET)
        trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
        assert len(trainer.predict(model, TorchLoader(labelled(12), 4))) == 3
        del peek
        return model.rows()

    assert fit()[4:] == fit(tmp_path / "step=2.ckpt")
    assert fit()[12:] == fit(tmp_path / "step=6.ckpt")


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended")
@pytest.mark.parametrize("step", [2, 6])
@pytest.mark.parametrize("is_saved_live", [True, False])
def test_lightnings_checkpoints_serve_with_and_without_it(tmp_path, step, is_saved_live):
    def fit(is_live, checkpoint=None):
        install() if is_live else uninstall()
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, f"{is_live}-{{step}}", every_n_train_steps=2, save_top_k=-1
        )
        trainer = lightning.Trainer(max_epochs=2, callbacks=[saver], **QUIET)
        path = None if checkpoint is None else tmp_path / f"{checkpoint}-step={step}.ckpt"
        trainer.fit(model := Model(), TorchLoader(labelled(12), 2), ckpt_path=path)
        return model.batches

    assert fit(True) == fit(False)
    assert fit(not is_saved_live, is_saved_live) == fit(False, False) != []


def test_install_inside_a_lightning_hook_outlasts_lightnings_patch():
    class Installing(Model):
        def train_dataloader(self):
            install()
            return TorchLoader(labelled(4), 2)

    trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(Installing())
    assert isinstance(trainer.train_dataloader, DataLoader)
    assert isinstance(TorchLoader(numbers(1)), DataLoader)
    uninstall()
    assert type(TorchLoader(numbers(1))) is TorchLoader


def test_looking_for_a_trainer_keeps_no_loader_alive():
    install()
    TorchLoader(numbers(1))  # the imports at the first loader may leave cycles
    gc.disable()
    try:
        reference = weakref.ref(TorchLoader(numbers(1)))
        assert reference() is None
    finally:
        gc.enable()


def test_two_ranks_share_an_epoch_out_under_a_seed(tmp_path):
    run_ranks(
        tmp_path,
        """
        import lightning
        from accelerate import Accelerator
        from helpers import Noisy, TorchLoader
        from trainers import everyones

        import liveloader

        class Own(TorchLoader):
            def __init__(self, size, **options):
                super().__init__(Noisy(), size, **options)

        def check(loader):
            assert isinstance(loader, liveloader.DataLoader) and loader.seed is not None

        def shares(batches):
            columns = [(batch["key"].tolist(), batch["draws"][1].tolist()) for batch in batches]
            rows = everyones([row for keys, draws in columns for row in zip(keys, draws)])
            assert len(rows) == 24 and len(dict(rows)) == 23 and len({d for _, d in rows}) == 24

        def program(fabric):
            loader = fabric.setup_dataloaders(Own(4, shuffle=True))
            check(loader._dataloader)
            shares(loader)
            prepared = Accelerator(cpu=True).prepare(Own(4, shuffle=True))
            check(prepared.base_dataloader)
            shares(prepared)

        liveloader.install(seed=0)
        lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp").launch(program)
        """,
    )
