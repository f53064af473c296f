"""`BlockShuffleSampler(by_rank=True)` under Lightning and Accelerate, in two processes."""

from helpers import run_ranks

_FILES = """
        import os, numpy as np, torch
        from helpers import TorchLoader
        from liveloader import BlockShuffleSampler, DataLoader, FileDataset, upgrade
        from liveloader import TransformedDataset
        from trainers import QUIET, Recording, everyones

        os.mkdir("data")
        for number, rows in enumerate(np.split(np.arange(103), range(10, 103, 10))):
            np.save(f"data/{number}.npy", rows)
        dataset = TransformedDataset(FileDataset("data"), lambda row: (row, 0))

        def sampler():
            return BlockShuffleSampler(dataset, blocks_open=2, by_rank=True)
"""


def test_lightning_resumes(tmp_path):
    script = """
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint

        class Model(Recording, lightning.LightningModule):
            pass

        def fit(resume=None):
            saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3)
            options = {"devices": 2, "strategy": "ddp", "max_epochs": 2, "callbacks": [saver]}
            loader = DataLoader(dataset, 5, sampler=sampler(), distributed=True)
            lightning.Trainer(**QUIET, **options).fit(model := Model(), loader, ckpt_path=resume)
            return model

        folder = os.environ["SHARED"]
        for epoch in (whole := fit()).epochs():
            assert set(everyones(epoch)) == set(range(103)) and len(epoch) == 52
            assert len({row // 10 for row in epoch}) <= 7
        assert fit(f"{folder}/step=3.ckpt").batches == whole.batches[3:]
    """
    run_ranks(tmp_path, _FILES + script)


def test_upgrade_after_accelerate(tmp_path):
    script = """
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        for options in {}, {"pad_last": True}:
            loader = accelerator.prepare(TorchLoader(dataset, 8, sampler=sampler()))
            loader, own, gathered = upgrade(loader, **options), [], []
            for rows, _ in loader:
                own += rows.tolist()
                gathered += accelerator.gather_for_metrics(rows).tolist()
                loader.batch_size = 6
            assert sorted(gathered) == list(range(103)) and len({row // 10 for row in own}) <= 7
    """
    run_ranks(tmp_path, _FILES + script)
