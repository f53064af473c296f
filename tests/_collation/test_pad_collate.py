"""`PadCollate` pads as torch's own functions do, and its fused path gives the same batches."""

import collections
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import TorchLoader, assert_same
from reference import padded_by_hand
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from liveloader import DataLoader, FileDataset, Negatives, PadCollate, TransformedDataset
from liveloader._fetch.buffers import BufferPool
from liveloader._fetch.spec import FetchSpec
from liveloader._types import Task

Pair = collections.namedtuple("Pair", "x y")
LENGTHS = (3, 0, 5, 1)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("holder", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize(("dtype", "item"), [(torch.int64, ()), (torch.float32, (2,))])
def test_sequences_are_padded_in_every_container(side, holder, dtype, item):
    rows = [torch.randint(1, 99, (length, *item)).to(dtype) for length in LENGTHS]
    collate = pickle.loads(pickle.dumps(PadCollate(-7, multiple_of=4, side=side)))
    wanted, labels = padded_by_hand(rows, -7, 4, side == "left"), torch.tensor(LENGTHS)
    rows = list(map(holder, rows))
    assert_same(collate(rows), wanted)
    assert_same(collate([(row, len(row), "a") for row in rows]), [wanted, labels, ("a",) * 4])
    assert_same(collate([[row, len(row)] for row in rows]), [wanted, labels])
    assert_same(collate([Pair(row, len(row)) for row in rows]), Pair(wanted, labels))
    assert_same(
        collate([{"a": {"b": row}, "words": ["w"] * len(row), "name": "n"} for row in rows]),
        {"a": {"b": wanted}, "words": [["w"] * n for n in LENGTHS], "name": ["n"] * 4},
    )


def listed(batch):
    return {key: value.tolist() for key, value in batch.items()}


def test_values_and_masks():
    samples = [
        {"labels": [9], "input_ids": [1, 2], "x": [0.5]},
        {"labels": [8, 7], "input_ids": [3], "x": [1]},
    ]
    values = {"labels": -100, "x": None}
    assert listed(PadCollate(values, multiple_of=3, mask="keep", side="left")(samples)) == {
        "labels": [[-100, -100, 9], [-100, 8, 7]],
        "input_ids": [[0, 1, 2], [0, 0, 3]],
        "x": [[0.5], [1.0]],
        "keep": [[0, 1, 1], [0, 0, 1]],
    }
    masked = [{"ids": [4, 5], "attention_mask": [0, 1]}, {"ids": [6], "attention_mask": [1]}]
    for collate in (PadCollate(9), PadCollate({"ids": 9, "labels": -1}, mask="attention_mask")):
        assert listed(collate(masked)) == {
            "ids": [[4, 5], [6, 9]],
            "attention_mask": [[0, 1], [1, 0]],
        }
    big = 2**62 + 1
    assert [b.tolist() for b in PadCollate((big, 2))([([1], []), ([], [1])])] == [
        [[1], [big]],
        [[2], [1]],
    ]


def test_gradients_pass_through():
    rows = [torch.ones(length, requires_grad=True) for length in (1, 2)]
    (3 * PadCollate()(rows)).sum().backward()
    assert [row.grad.tolist() for row in rows] == [[3], [3, 3]]


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({"side": "up"}, [], "side='up'"),
        ({"multiple_of": 0}, [], "multiple_of=0"),
        ({"mask": True}, [], "mask=True"),
        ({"value": None}, [], "no pad token"),
        ({"value": {"a": "b"}}, [], "but got 'b'"),
        ({}, [], "one sample or more"),
        (
            {"value": -1},
            [{"a": np.ones(2, "uint16")}],
            r"field 'a', which is torch\.uint16, with -1",
        ),
        ({"value": 0.5}, [[1]], "with 0.5"),
        ({"value": {"lables": -100}}, [{"labels": [1]}], "'lables'.*'labels'"),
        ({"value": {"a": None}}, [{"a": [1]}, {"a": [1, 2]}], "'a' is None.*from 1 to 2"),
        ({"mask": "m"}, [([1], 2)], "needs samples that are dicts"),
        ({}, [{"a": torch.ones(2, 3)}, {"a": torch.ones(2, 4)}], r"\(2, 3\) and \(2, 4\).*'a'"),
        ({}, [{"a": (1, 2)}, {"a": (1,)}], "A tuple holds fields"),
        ({"value": [{"a": [1]}]}, [], r"collate_fn=PadCollate\(\)"),
        ({}, [{"a": [1]}, {"a": None}], "'a', but row 1 of the batch is None"),
        ({}, [{"a": [1, None]}], r"'a', but row 0 of the batch is \[1, None\]"),
        ({}, [{"a": [[1], [1, 2]]}], "equally long"),
        ({}, [{"a": [1]}, {"b": [1]}], r"row 1 has \['b'\]"),
    ],
)
def test_bad_input_is_explained(options, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PadCollate(**options)(samples)


@pytest.mark.filterwarnings("error:PadCollate pads")
@pytest.mark.parametrize("fuse", [True, False])
def test_a_token_id_does_not_silently_pad_labels_and_masks(tmp_path, fuse):
    zeros = ["decoder_attention_mask", "token_type_ids", "position_ids"]
    keys = ["input_ids", "labels", "loss_mask", *zeros]
    pq.write_table(pa.table({key: [[1, 1], [1]] * 2 for key in keys}), tmp_path / "a.parquet")

    def padding(value):
        dataset = FileDataset(tmp_path / "a.parquet")
        _, batch = DataLoader(dataset, 2, collate_fn=PadCollate(value), fuse=fuse)
        return [int(batch[key][1, 1]) for key in keys]

    with pytest.warns(UserWarning, match="PadCollate pads") as caught:
        assert padding(7) == [7, 7, 7, 0, 0, 0]
    labels, mask = (str(warning.message) for warning in caught)
    assert "{'input_ids': 7, 'labels': -100}" in labels and "'loss_mask': 0" in mask
    with pytest.warns(UserWarning, match="'labels' with 0"):
        padding({"input_ids": 7})
    assert padding({"input_ids": 7, "labels": -100, "position_ids": 3}) == [7, -100, 0, 0, 0, 3]
    assert padding({"labels": 0}) == [0] * 6


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("padding"), np.random.default_rng(0)
    for number in range(3):
        ids = [rng.integers(1, 99, rng.integers(12)).tolist() for _ in range(20)]
        frames = [[[n, n / 2] for n in row[::2]] for row in ids]
        table = {
            "frames": pa.array(frames, pa.list_(pa.list_(pa.float32(), 2))),
            "input_ids": pa.array(ids, pa.list_(pa.int32())),
            "label": pa.array(range(20), pa.int16()),
            "more": [{"flags": [n > 50 for n in row], "name": str(row)} for row in ids],
            "fixed": pa.array([[number, n, 1] for n in range(20)], pa.list_(pa.int8())),
        }
        pq.write_table(pa.table(table), folder / f"{number}.parquet")
    return FileDataset(folder / "*.parquet", cache_dir=folder / "cache")


COLLATES = [
    PadCollate(),
    PadCollate({"input_ids": -3, "frames": 0.25, "flags": True, "fixed": None}, mask="mask"),
    PadCollate(1, multiple_of=8, side="left", mask="attention_mask"),
]


@pytest.mark.usefixtures("either_copy")
@pytest.mark.parametrize("collate", COLLATES, ids=range(3))
@pytest.mark.parametrize(("size", "workers"), [(1, 0), (7, 0), (2, 2)])
def test_the_fused_path_gives_what_torchs_loader_does(files, collate, size, workers):
    for dataset in (
        files,
        Subset(ConcatDataset([files, Subset(files, [5, -1])]), range(61, 20, -1)),
    ):
        loader = DataLoader(dataset, size, num_workers=workers, collate_fn=collate)
        assert_same(list(loader), list(TorchLoader(dataset, size, collate_fn=collate)))
        assert loader.report().path == "fused"


def test_edits_pad_last_and_bad_samples(files, monkeypatch):
    options = {"collate_fn": COLLATES[1], "pad_last": True, "label_field": "label"}
    loaders = [
        DataLoader(files, 8, fuse=fuse, num_workers=fuse, **options) for fuse in (True, False)
    ]
    for loader in loaders:
        loader.replace([2, 59], [list(range(40)), [5]], field="input_ids")
        loader.replace([9], [files[30]])
        loader.relabel([3], [77])
        loader.exclude([4])
    wanted = list(loaders[1])
    with monkeypatch.context() as patch:
        patch.setattr(PadCollate, "__call__", None)  # the edits stay on the fused path
        assert_same(list(loaders[0]), wanted)
    assert wanted[0]["input_ids"][2].tolist() == list(range(40))
    assert wanted[-1]["mask"].sum(1).tolist()[-5:] == [1] * 5

    options = {"sampler": [0, 1, 600, 3, 4, 5], "collate_fn": COLLATES[2], "with_info": True}
    for on_error in ("skip", "substitute"):
        for batch, info in DataLoader(files, 3, on_error=on_error, num_workers=1, **options):
            assert_same(batch, COLLATES[2]([files[index] for index in info.indices.tolist()]))
    with pytest.raises(IndexError, match="600"):
        list(DataLoader(files, 3, **options))


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_task_may_ask_for_a_length(files, is_wrapped):
    collate = PadCollate(mask="m")
    wrapper = (lambda samples: collate(list(map(dict, samples)))) if is_wrapped else collate
    spec = FetchSpec(files, wrapper, True, False, True, "raise", (0, 0))
    task = Task(0, 2, range(2), [0, 1], 0, pad_lengths={("input_ids",): 30})
    batch = spec.prepare(BufferPool()).fetcher(task).batch
    assert_same(
        batch["input_ids"], padded_by_hand([files[n]["input_ids"] for n in (0, 1)], least=30)
    )
    assert (batch["m"].shape, batch["fixed"].shape) == ((2, 30), (2, 3))
    assert collate([files[0]])["m"].shape[1] < 30


def test_worker_processes_pad_too(files):
    options = {"batch_size": 30, "collate_fn": PadCollate(multiple_of=512, mask="m")}
    loader = DataLoader(files, num_workers=1, worker_init_fn=abs, **options)
    assert_same(list(loader), list(TorchLoader(files, **options)))
    assert loader.report().path == "fused"


def test_what_is_not_fused_is_padded_all_the_same(files):
    class Own(PadCollate):
        def __call__(self, samples):
            return super().__call__(samples)["input_ids"]

    for dataset, collate, reason in [
        (TransformedDataset(files, dict), PadCollate(), "it has a transform"),
        (files, Own(), "your own code"),
    ]:
        loader = DataLoader(dataset, 9, collate_fn=collate)
        assert_same(list(loader), list(TorchLoader(dataset, 9, collate_fn=collate)))
        assert f"given a list of samples: {reason}" in " ".join(loader.report().split())
    with pytest.raises(ValueError, match=r"'flags'.*with 7"):
        next(iter(DataLoader(files, 2, collate_fn=PadCollate(7))))


def test_negatives_are_padded(files):
    loader = DataLoader(files, 4, collate_fn=PadCollate(), negatives=Negatives(3), with_info=True)
    _, negatives, info = next(iter(loader))
    rows = [files[index]["input_ids"] for index in info.negative_indices.flatten().tolist()]
    assert_same(negatives["input_ids"], padded_by_hand(rows).unflatten(0, (4, 3)))


class Stream(IterableDataset):
    def __iter__(self):
        return iter([{"frames": [1]}, {"frames": [1, 2]}])


def test_without_it_the_error_names_the_column(files):
    for dataset, workers in [(files, 0), (files, 1), (list(Stream()), 0), (Stream(), 0)]:
        with pytest.raises(RuntimeError) as caught:
            list(DataLoader(dataset, 8, num_workers=workers))
        assert "field 'frames' differ" in str(caught.value)
        assert "collate_fn=liveloader.PadCollate()" in str(caught.value)


def test_a_length_may_be_replaced_though_nearly_all_are_equal(tmp_path):
    rows = {"ids": [[1, 2]] * 98 + [[1], [1, 2]], "fixed": [[1, 2]] * 100}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    loader = DataLoader(FileDataset(tmp_path / "a.parquet"), 2, collate_fn=PadCollate())
    loader.replace([0], [[7, 8, 9]], field="ids")
    loader.replace([1], [{"ids": [5], "fixed": [3, 4]}])
    assert next(iter(loader))["ids"].tolist() == [[7, 8, 9], [5, 0, 0]]
    with pytest.raises(ValueError, match="has the shape"):
        loader.replace([0], [[7, 8, 9]], field="fixed")


@pytest.mark.parametrize("wide", [torch.int32, torch.uint32, torch.int64])
def test_corpora_of_uint16_and_of_wider_tokens_share_a_batch(wide):
    rows = [torch.tensor([65_535], dtype=torch.uint16), torch.tensor([70_000, 1], dtype=wide)]
    assert_same(PadCollate(7)(rows), torch.tensor([[65_535, 7], [70_000, 1]]))
