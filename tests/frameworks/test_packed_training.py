"""Packs in a real Transformers model, from Hugging Face datasets, and under the three trainers."""

import datasets
import lightning
import pytest
import torch
from accelerate import Accelerator
from helpers import TorchLoader, assert_same
from hugging import LiveTrainer
from lightning.pytorch.callbacks import ModelCheckpoint
from packs import EOS, packs_in, packs_of, stored, uneven
from trainers import QUIET
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from liveloader import DataLoader, PackedDataset, TransformedDataset, upgrade

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|no accelerator is found|already|not empty)"
)
ROWS = [[token % 97 + 2 for token in row] for row in uneven(30, 11)]


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes, **options))


def labelled(pack):
    return {**pack, "labels": pack["input_ids"].masked_fill(pack["position_ids"] == 0, -100)}


def recorded(model):
    """The list to which each of the model's calls adds its packs."""
    seen = []

    def record(module, args, given):
        seen.extend(packs_in([{key: given[key] for key in ("input_ids", "position_ids")}]))

    model.register_forward_pre_hook(record, with_kwargs=True)
    return seen


def assert_two_epochs(seen):
    packed = PackedDataset(ROWS, 16, eos=EOS)
    for epoch, packs in enumerate([seen[: len(packed)], seen[len(packed) :]]):
        packed.set_epoch(epoch)
        assert sorted(packs) == sorted(packs_of(packed))


@pytest.fixture
def packed(tmp_path):
    return PackedDataset(stored(tmp_path / "rows", ROWS), 16, eos=EOS)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_model_treats_packed_documents_as_if_each_were_alone(attention):
    model = llama(attn_implementation=attention, initializer_range=0.5)
    (batch,) = DataLoader(PackedDataset(ROWS, 24, eos=EOS, split=False), 100)
    alone = [torch.tensor([[*row, EOS]]) for row in ROWS if row]
    losses = [model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in alone]
    wanted = (sum(losses) / sum(ids.numel() - 1 for ids in alone)).item()
    assert model(**labelled(batch), use_cache=False).loss.item() == pytest.approx(wanted, rel=1e-5)
    # What the manual warns of.
    for spoiler in ({"use_cache": True}, {"attention_mask": batch["input_ids"] >= 0}):
        loss = model(**labelled(batch), **{"use_cache": False, **spoiler}).loss
        assert loss.item() != pytest.approx(wanted, rel=1e-4)


def test_hugging_face_datasets_are_fused_unless_transformed():
    table = datasets.Dataset.from_dict({"input_ids": ROWS, "mask": ROWS}).shuffle(seed=0)
    wanted = list(TorchLoader(PackedDataset(list(table), 16), 4))
    for rows, path in [(table, "fused"), (table.with_transform(dict), "as written")]:
        loader = DataLoader(PackedDataset(rows, 16), 4)
        assert_same(list(loader), wanted)
        assert loader.report().path == path


@pytest.mark.parametrize("kind", [LiveTrainer, Trainer])
def test_the_transformers_trainer(tmp_path, packed, kind):
    def train(checkpoint=None):
        options = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_steps": 5}
        arguments = TrainingArguments(
            str(tmp_path), num_train_epochs=2, per_device_train_batch_size=4, **options
        )
        seen, packs = recorded(model := llama()), PackedDataset(packed.dataset, 16, eos=EOS)

        class Repacking(TrainerCallback):
            def on_epoch_begin(self, args, state, control, **unused):
                packs.set_epoch(int(state.epoch))

        callbacks = [] if kind is LiveTrainer else [Repacking()]
        dataset = TransformedDataset(packs, labelled)
        kind(model, arguments, train_dataset=dataset, callbacks=callbacks).train(checkpoint)
        assert not model.config.use_cache
        return seen

    assert_two_epochs(seen := train())
    assert train(f"{tmp_path}/checkpoint-5") == seen[13 + 4 :] and len(packed) == 13


def test_accelerate(packed):
    accelerator, seen = Accelerator(cpu=True), recorded(model := llama(use_cache=False))
    optimiser = torch.optim.AdamW(model.parameters())
    model, optimiser, loader = accelerator.prepare(model, optimiser, TorchLoader(packed, 4, True))
    loader = upgrade(loader)
    for _ in range(2):
        for batch in loader:
            accelerator.backward(model(**labelled(batch)).loss)
            optimiser.step()
    assert_two_epochs(seen)
    assert loader.report().path == "fused"


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = llama(use_cache=False)
        self.seen = recorded(self.net)

    def training_step(self, batch):
        return self.net(**labelled(batch)).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_lightning_which_calls_no_set_epoch(tmp_path, packed):
    def fit(checkpoint=None):
        loader = DataLoader(PackedDataset(packed.dataset, 16, eos=EOS), 4, True, seed=0)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5)
        trainer = lightning.Trainer(max_epochs=2, callbacks=[saver], **QUIET)
        trainer.fit(model := LanguageModel(), loader, ckpt_path=checkpoint)
        return model.seen

    assert_two_epochs(seen := fit())
    assert fit(tmp_path / "step=5.ckpt") == seen[13 + 4 :]
