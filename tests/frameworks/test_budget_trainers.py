"""`BudgetSampler` under Lightning, Accelerate and the Transformers Trainer."""

import datasets
import lightning
import numpy as np
import pytest
from budgets import Recorder, Tokens, cost, indices, text_lengths, train_on_budget
from helpers import run_ranks
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import SGD
from torch.utils.data import Subset
from trainers import QUIET

from liveloader import BudgetSampler, DataLoader, PadCollate

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|not empty|no accelerator is found)"
)
LENGTHS = text_lengths(80, 100)
ALL = list(range(80))


def test_lengths_come_from_a_hugging_face_column():
    columns = {"input_ids": [[1] * n for n in LENGTHS], "duration": LENGTHS / 10}
    dataset = Subset(datasets.Dataset.from_dict(columns).select(ALL[::-1]), ALL[::2])
    for column, scale in ("input_ids", 1), ("duration", 10):
        named, given = (
            BudgetSampler(dataset, 200 / scale, lengths=lengths, shuffle=False)
            for lengths in (column, LENGTHS[::-2] / scale)
        )
        assert list(named) == list(given)


def test_lightning_follows_the_budget_and_resumes(tmp_path):
    class Model(Recorder, lightning.LightningModule):
        def training_step(self, batch):
            if self.global_step == 2:
                self.trainer.train_dataloader.budget = 100
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.1)

    def fit(budget, resume=None):
        sampler = BudgetSampler(dataset := Tokens(LENGTHS), budget, lengths=LENGTHS)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate(), seed=0)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
        trainer = lightning.Trainer(**QUIET, callbacks=[saver], max_epochs=2)
        trainer.fit(model := Model(), loader, ckpt_path=resume)
        return model.batches

    whole = fit(200)
    assert sorted(indices(whole)[:80]) == sorted(indices(whole)[80:]) == ALL
    assert max(map(cost, whole[3:])) <= 100 < min(map(cost, whole[:3]))
    assert fit(100, tmp_path / "step=5.ckpt") == whole[5:]


def test_the_transformers_trainer_takes_a_higher_budget_and_resumes(tmp_path):
    whole = train_on_budget(tmp_path, LENGTHS, 200, num_shapes=3)
    assert sorted(indices(whole)[:80]) == sorted(indices(whole)[80:]) == ALL
    assert len({(len(batch), batch[0][1]) for batch in whole}) <= 3
    assert train_on_budget(tmp_path, LENGTHS, 200, resume=3, num_shapes=3) == whole[3:]
    with pytest.warns(UserWarning, match="fewer batches"):
        raised = train_on_budget(tmp_path, LENGTHS, 100, later=400)
    assert np.bincount(indices(raised)).tolist() == [2] * 80
    assert max(map(cost, raised[:2])) <= 100 < max(map(cost, raised)) <= 400
    with pytest.raises(RuntimeError, match=r"samples would be lost.*budget"):
        train_on_budget(tmp_path, LENGTHS, 200, later=100)


def test_two_processes(tmp_path):
    script = """
        import os, pytest, torch
        from accelerate import Accelerator
        from budgets import Recorder, Tokens, cost, indices, text_lengths, train_on_budget
        from helpers import TorchLoader
        from liveloader import BudgetSampler, PadCollate, upgrade
        from trainers import everyones

        lengths, accelerator = text_lengths(81, 100), Accelerator(cpu=True)
        torch.manual_seed(rank := accelerator.process_index)
        sampler = BudgetSampler(dataset := Tokens(lengths), 300, lengths=lengths)
        loader = TorchLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate())
        optimiser = torch.optim.SGD((model := Recorder()).parameters(), 0.1)
        net, optimiser, loader = accelerator.prepare(model, optimiser, loader)
        loader, gathered = upgrade(loader), []
        for batch in loader:
            accelerator.backward(net(**batch)["loss"])
            optimiser.step()
            loader.budget = 120
            rows = accelerator.pad_across_processes(batch["index"], pad_index=-1)
            gathered += [n for n in accelerator.gather_for_metrics(rows).tolist() if n >= 0]
        assert sorted(gathered) == list(range(81)) and max(map(cost, model.batches[1:])) <= 120
        loader.budget = 120 + rank
        with pytest.raises(RuntimeError, match="ranks differ in budget"):
            loader.sync()

        batches = train_on_budget(os.environ["SHARED"], lengths, 200, ddp_backend="gloo")
        assert sorted(everyones(indices(batches))) == sorted(2 * list(range(81)))
    """
    run_ranks(tmp_path, script)
