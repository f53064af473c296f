"""What the tests of trainers share, also with the processes that they start."""

import itertools

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def labelled(count):
    """Sample i is (i, 0)."""
    return TensorDataset(torch.arange(count), torch.zeros(count, dtype=torch.int64))


def everyones(own):
    """The lists of all ranks, joined."""
    dist.all_gather_object(lists := [None] * dist.get_world_size(), own)
    return [item for each in lists for item in each]


class Record:
    """The batches that a model was trained on, each with its epoch."""

    batches: list

    def rows(self):
        return [row for _, batch in self.batches for row in batch]

    def _by_epoch(self):
        groups = itertools.groupby(self.batches, key=lambda entry: entry[0])
        return [[batch for _, batch in entries] for _, entries in groups]

    def steps(self):
        return [len(batches) for batches in self._by_epoch()]

    def epochs(self):
        return [[row[0] for batch in batches for row in batch] for batches in self._by_epoch()]


class Recording(Record):
    """The body of a LightningModule. `actions` are run within the steps of their numbers."""

    def __init__(self, actions=()):
        super().__init__()
        self.net, self.actions = torch.nn.Linear(1, 1), dict(actions)
        self.batches, self.validated = [], []

    def training_step(self, batch):
        x, y = batch
        self.batches.append((self.current_epoch, list(zip(x.tolist(), y.tolist(), strict=True))))
        self.actions.get(self.global_step, lambda: None)()
        return (self.net(x[:, None].float())[:, 0] - y).square().mean()

    def validation_step(self, batch):
        self.validated.append((self.global_step, len(batch[0])))

    def predict_step(self, batch):
        return batch[1]

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), 1e-6)
        return [optimiser], [torch.optim.lr_scheduler.StepLR(optimiser, 1)]
