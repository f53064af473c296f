"""A real run of the Transformers Trainer, on a model that records what it is given."""

import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset
from trainers import Record, labelled
from transformers import Trainer, TrainerCallback, TrainingArguments

from liveloader import DataLoader, MixtureSampler, TransformersMixin


class LiveTrainer(TransformersMixin, Trainer):
    pass


class Model(Record, torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.batches, self.epoch = torch.nn.Linear(1, 1), [], 0

    def forward(self, x, labels):
        self.batches.append((self.epoch, list(zip(x.tolist(), labels.tolist(), strict=True))))
        return {"loss": (self.net(x[:, None].float())[:, 0] - labels).square().mean()}


def train(folder, actions=(), resume=None, count=40, mixed_in=True, loader_options=None, **options):
    """Two epochs. `actions` get the loader, after the steps of their numbers.

    `mixture=` gives the weights of two sources: the first 30 samples, and the rest.
    """
    weights = options.pop("mixture", None)

    class Mixing(LiveTrainer):
        def _get_train_sampler(self, dataset=None):
            return MixtureSampler(self.train_dataset, weights)

    class Acting(TrainerCallback):
        def on_epoch_begin(self, args, state, control, train_dataloader, **unused):
            is_ours = isinstance(train_dataloader, DataLoader)
            model.epoch = (
                train_dataloader._session.epochs.next_epoch if is_ours else int(state.epoch)
            )

        def on_step_end(self, args, state, control, train_dataloader, **unused):
            dict(actions).get(state.global_step, lambda _: None)(train_dataloader)

    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=2,
        save_strategy="no" if resume else "steps",
        save_steps=1,
        disable_tqdm=True,
        report_to="none",
        **{"per_device_train_batch_size": 4, **options},
    )
    model, (x, labels) = Model(), labelled(count).tensors
    parts = {"train_dataset": StackDataset(x=x, labels=labels), "callbacks": [Acting()]}
    if weights:
        sources = [Subset(parts["train_dataset"], rows) for rows in (range(30), range(30, count))]
        parts["train_dataset"] = ConcatDataset(sources)
    if mixed_in:
        trainer = (Mixing if weights else LiveTrainer)(
            model, arguments, loader_options=loader_options, **parts
        )
    else:
        trainer = Trainer(model, arguments, **parts)
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    return model
