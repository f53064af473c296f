"""What the tests of `BudgetSampler` share."""

import numpy as np
import torch
from torch.utils.data import Dataset

from liveloader import BudgetSampler, DataLoader, PadCollate


def text_lengths(count, longest=1000, seed=0):
    """Lengths with a long tail, as those of text."""
    lengths = np.random.default_rng(seed).lognormal(np.log(longest / 12), 0.9, count)
    return np.clip(lengths, 1, longest).astype(np.int64)


class Tokens(Dataset):
    """Sample i is a dict of i, and of `lengths[i]` tokens that are all i + 1."""

    def __init__(self, lengths, bad=()):
        self.lengths, self.bad = lengths, bad

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError("a broken sample")
        return {"index": index, "input_ids": torch.full([int(self.lengths[index])], index + 1)}


def measured(samples):
    """A collate_fn that gives each sample's index and length."""
    return [(sample["index"], len(sample["input_ids"])) for sample in samples]


def cost(batch):
    return len(batch) * max(length for _, length in batch)


def indices(batches):
    return [index for batch in batches for index, _ in batch]


def budgeted(lengths, budget, sampling=(), bad=(), **options):
    dataset = Tokens(lengths, bad)
    sampler = BudgetSampler(dataset, budget, lengths=lengths, **dict(sampling))
    return DataLoader(dataset, batch_sampler=sampler, **{"collate_fn": measured, **options})


class Recorder(torch.nn.Module):
    """A tiny model that records each padded batch as its rows' indices and lengths."""

    def __init__(self):
        super().__init__()
        self.embedding, self.batches = torch.nn.Embedding(100, 2), []

    def forward(self, index, input_ids):
        self.batches.append([(each, input_ids.shape[1]) for each in index.tolist()])
        return {"loss": self.embedding(input_ids).square().mean()}


def train_on_budget(folder, lengths, budget, later=None, resume=None, num_shapes=None, **options):
    """The batches of two epochs of the Transformers Trainer. `later` is the budget after two."""
    from hugging import LiveTrainer
    from transformers import TrainerCallback, TrainingArguments

    class Raising(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **unused):
            if later and state.global_step == 2:
                train_dataloader.budget = later

    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    arguments = TrainingArguments(str(folder), num_train_epochs=2, save_steps=3, **quiet, **options)
    sampler = BudgetSampler(lengths, budget, lengths=lengths, num_shapes=num_shapes)
    trainer = LiveTrainer(
        model := Recorder(),
        arguments,
        data_collator=PadCollate(),
        train_dataset=Tokens(lengths),
        callbacks=[Raising()],
        loader_options={"batch_sampler": sampler, "seed": 0},
    )
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    return model.batches
