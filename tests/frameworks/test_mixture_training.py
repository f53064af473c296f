"""A mixture that changes while it is trained on, and is resumed."""

import lightning
import pytest
from helpers import flat, run_ranks
from hugging import train
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader
from trainers import QUIET, Recording, labelled

from liveloader import DataLoader, MixtureSampler

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|not empty|no accelerator)")


def mixed(kind=DataLoader, **options):
    """Sources of the indices below 30 and of the rest, as `hugging.train` has them."""
    dataset = ConcatDataset([Subset(labelled(40), rows) for rows in (range(30), range(30, 40))])
    return kind(dataset, 4, sampler=MixtureSampler(dataset, [3, 1]), **options)


def check(model, first_shares):
    """The second source has had these rows a step and then 2, and no row has come too soon."""
    shares = [sum(index >= 30 for index, _ in batch) for _, batch in model.batches]
    assert shares == first_shares + [2] * (20 - len(first_shares))
    indices = [index for index, _ in model.rows()]
    assert sorted([index for index in indices if index < 30][:30]) == list(range(30))
    assert sorted([index for index in indices if index >= 30][20:30]) == list(range(30, 40))


@pytest.mark.parametrize("seed", [0, None])
def test_lightning(tmp_path, seed):
    class Model(Recording, lightning.LightningModule):
        pass

    def fit(resume=None):
        loader = mixed(seed=seed, num_workers=2)
        model = Model({2: lambda: loader.remix([1, 1])})
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
        trainer = lightning.Trainer(**QUIET, max_epochs=2, callbacks=[saver])
        trainer.fit(model, loader, ckpt_path=resume and tmp_path / f"step={resume}.ckpt")
        return model

    check(whole := fit(), [1] * 3)
    for step in (5, 10, 13):
        assert fit(step).batches == whole.batches[step:]


def test_the_transformers_trainer(tmp_path):
    whole = train(tmp_path, {3: lambda loader: loader.remix([1, 1])}, mixture=[3, 1])
    check(whole, [1] * 3)
    for step in (5, 10, 13):
        assert train(tmp_path, resume=step, mixture=[3, 1]).batches == whole.batches[step:]


def test_torchdata_resumes_the_sampler():
    loader, resumed = mixed(StatefulDataLoader), mixed(StatefulDataLoader)
    flat(loader)
    next(iterator := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) + flat(resumed) == flat(iterator) + flat(loader)


def test_two_processes(tmp_path):
    script = """
        import os, pytest, torch
        from accelerate import Accelerator
        from helpers import TorchLoader, flat, numbers
        from torch.utils.data import ConcatDataset, Subset
        from trainers import everyones
        from liveloader import DataLoader, MixtureSampler, upgrade

        accelerator, rank = Accelerator(cpu=True), int(os.environ["RANK"])
        torch.manual_seed(rank)
        dataset = ConcatDataset([Subset(numbers(40), r) for r in (range(30), range(30, 40))])
        theirs = TorchLoader(dataset, 4, sampler=MixtureSampler(dataset, [3, 1]))
        loader, steps = upgrade(accelerator.prepare(theirs)), []
        for epoch in range(2):
            for (batch,) in loader:
                steps.append(everyones(batch.tolist()))
                if len(steps) == 1 and rank == 1:
                    loader.remix([1, 1])
                if len(steps) == 2:
                    loader.sync()
                    state = loader.state_dict()
        assert [sum(index >= 30 for index in step) for step in steps] == [2, 2] + [4] * 8
        assert sorted([i for step in steps for i in step if i < 30][:30]) == list(range(30))

        alone = DataLoader(dataset, 8, sampler=MixtureSampler(dataset, [3, 1]))
        alone.load_state_dict(state)
        assert flat(alone) + flat(alone) == [index for step in steps[2:] for index in step]

        unequal = MixtureSampler(dataset, [1, 1 + rank * 1e-3])
        with pytest.raises(RuntimeError, match="ranks differ in the sources' weights"):
            iter(DataLoader(dataset, 4, sampler=unequal, distributed=True))
    """
    run_ranks(tmp_path, script)
