"""Columns of sequences in Hugging Face datasets and in files: lengths, slices and padding."""

import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from helpers import TorchLoader, assert_same
from torch.utils.data import ConcatDataset, Subset

from benchmarks.sequences.padding import transformers_collator
from liveloader import DataLoader, FileDataset, PadCollate, TransformedDataset, TransformersMixin
from liveloader._tree import slices
from liveloader._tree.identify import Unrecognised
from liveloader._tree.sequences import lengths_of, sequence_column


def table_of(rows, kind, length=None):
    rng = np.random.default_rng(rows)
    ids = [rng.integers(0, 100, length or rng.integers(9)).tolist() for _ in range(rows)]
    pairs = pa.array([[[n, -n] for n in row] for row in ids], pa.list_(pa.list_(pa.float32(), 2)))
    return pa.table({"input_ids": pa.array(ids, kind), "pairs": pairs, "label": range(rows)})


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("columns"), []
    for number, (kind, length) in enumerate([("uint16", None), ("int8", None), ("int64", 3)]):
        table = table_of(20 + number, pa.list_(pa.type_for_alias(kind)), length)
        for half in range(2):
            pq.write_table(table[half * 9 :], folder / f"{number}-{half}.parquet")
        found.append(FileDataset(folder / f"{number}-*", cache_dir=folder / "cache"))
    for kind in (pa.list_(pa.int32()), pa.large_list(pa.uint32()), pa.list_(pa.int16(), 4)):
        table = table_of(30, kind, getattr(kind, "list_size", None))
        found.append(datasets.Dataset(pa.concat_tables([table[3:11], table[:0], table[14:]])))
    return [*found, found[3].shuffle(0).select(range(2, 20)), found[4].with_format("torch")]


@pytest.mark.usefixtures("either_copy")
@pytest.mark.parametrize("field", [None, "pairs"])
def test_lengths_and_slices_equal_those_of_the_samples(parts, field):
    rng, whole = np.random.default_rng(0), ConcatDataset(parts)
    for dataset in [*parts, whole, Subset(whole, [-1, *rng.permutation(len(whole)).tolist()])]:
        values = [np.asarray(dataset[n][field or "input_ids"]) for n in range(len(dataset))]
        column = pickle.loads(pickle.dumps(sequence_column(dataset, field)))
        lengths = lengths_of(dataset, field)
        assert lengths.tolist() == column.lengths().tolist() == list(map(len, values))
        rows = rng.integers(0, len(dataset), 50)
        starts = rng.integers(0, lengths[rows] + 1)
        counts = rng.integers(0, lengths[rows] - starts + 1)
        expected = [
            x
            for r, s, c in zip(rows, starts, counts, strict=True)
            for x in values[r][s : s + c].tolist()
        ]
        for kind in (column.array_type, np.float64):
            out = np.empty((counts.sum(), *column.item_shape), kind)
            column.gather(rows, starts, counts, np.cumsum(counts) - counts, out)
            assert out.tolist() == expected


def test_nothing_is_read_or_written_out_of_bounds(parts):
    column, zero = sequence_column(parts[2]), np.zeros(1, np.int64)
    with pytest.raises(IndexError, match="out of range"):
        column.locate([len(column)])
    with pytest.raises(IndexError, match="shorter"):
        column.gather(zero, zero + 1, zero + 3, zero, np.empty(9))
    with pytest.raises(ValueError, match="do not fit"):
        slices.copy_slices(column.locate([0]).table, zero + 1, np.empty(3))


def test_a_transform_hides_the_values_but_not_the_stored_lengths(parts):
    for inner, outer in [
        (parts[0], TransformedDataset(parts[0], joint=dict)),
        (parts[3], parts[3].with_transform(dict)),
    ]:
        assert lengths_of(outer).tolist() == lengths_of(inner).tolist()
        with pytest.raises(Unrecognised):
            sequence_column(outer)


def test_a_column_that_holds_no_sequences_is_refused(parts):
    for dataset in (parts[0], parts[3]):
        with pytest.raises(ValueError, match=r"named 'label'\. It has 'input_ids', 'pairs'"):
            lengths_of(dataset, "label")
    with pytest.raises(Unrecognised, match="list is neither"):
        lengths_of([[1]])
    with pytest.raises(Unrecognised, match="missing values"):
        sequence_column(datasets.Dataset.from_dict({"x": [[1], None]}))


@pytest.fixture(scope="module")
def tokenised():
    table = table_of(40, pa.list_(pa.int32()))
    ids = table["input_ids"].to_pylist()
    for name, column in {
        "attention_mask": pa.array([[1] * len(row) for row in ids], pa.list_(pa.int8())),
        "audio": pa.array([[n / 3 for n in row] for row in ids], pa.large_list(pa.float64())),
        "score": pa.array(np.linspace(0, 1, 40), pa.float32()),
        "text": pa.array(list(map(str, ids))),
        "is_long": pa.array([len(row) > 4 for row in ids]),
    }.items():
        table = table.append_column(name, column)
    return datasets.Dataset(pa.concat_tables([table[3:11], table[14:]]))


@pytest.mark.usefixtures("either_copy")
@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_fused_padding_gives_what_torchs_loader_does(tokenised, form):
    columns = ["label", "audio", "input_ids", "score"] if form == "numpy" else None
    plain = tokenised.with_format(form, columns)
    collate = PadCollate(7, multiple_of=4, side="left", mask="attention_mask")
    for dataset in (plain, plain.shuffle(0), ConcatDataset([plain.select(range(5, 9)), plain])):
        loaders = [DataLoader(dataset, 5, num_workers=2, collate_fn=collate)]
        assert_same(list(loaders[0]), list(TorchLoader(dataset, 5, collate_fn=collate)))
        assert loaders[0].report().path == "fused"
    loaders.append(DataLoader(dataset, 5, collate_fn=collate, fuse=False))
    for loader in loaders:
        loader.replace([1, 7], [list(range(30)), [4]], field="input_ids", before_transform=False)
        loader.replace([12], [[0.5]], field="audio", before_transform=False)
        loader.relabel([2], [99])
    assert_same(*map(list, loaders))


def test_what_cannot_be_fused_says_why(tokenised):
    for dataset, reason in [
        (tokenised.with_transform(dict), "it has a transform"),
        (tokenised.with_format("torch", ["audio"], dtype=torch.float64), "with options"),
        (tokenised.add_column("words", [["a"]] * len(tokenised)), "'words' holds list"),
    ]:
        loader = DataLoader(dataset, 5, collate_fn=PadCollate())
        assert_same(list(loader), list(TorchLoader(dataset, 5, collate_fn=PadCollate())))
        assert reason in " ".join(loader.report().split())
    with pytest.raises(RuntimeError, match=r"'input_ids' differ.*PadCollate"):
        list(DataLoader(tokenised, 8))


@pytest.mark.parametrize("side", ["right", "left"])
def test_batches_equal_those_of_the_transformers_collator(tokenised, side):
    dataset = tokenised.select_columns(["input_ids"])
    theirs = transformers_collator(5, padding_side=side, pad_to_multiple_of=8)
    ours = PadCollate(5, multiple_of=8, side=side, mask="attention_mask")
    wanted = [dict(batch) for batch in TorchLoader(dataset, 6, collate_fn=theirs)]
    assert_same(list(DataLoader(dataset, 6, collate_fn=ours)), wanted)


@pytest.mark.parametrize("in_files", [False, True])
def test_the_transformers_trainer_gets_fused_batches(tokenised, tmp_path, in_files):
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, input_ids, attention_mask, label=None):
            seen.extend(r[m == 1].tolist() for r, m in zip(input_ids, attention_mask, strict=True))
            return {"loss": self.weight.sum() * attention_mask.sum()}

    class Trainer(TransformersMixin, transformers.Trainer):
        pass

    dataset, rows = tokenised, list(tokenised["input_ids"])
    if in_files:
        pq.write_table(pa.table({"input_ids": rows}), tmp_path / "a.parquet")
        dataset = FileDataset(tmp_path / "a.parquet")
    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=not in_files,
    )
    trainer = Trainer(Model(1, 1), arguments, PadCollate(7, mask="attention_mask"), dataset)
    trainer.train()
    assert sorted(seen) == sorted(rows)
    assert trainer.train_loader.report().path == "fused"
