"""Padded batches from Parquet, and rows of flat token files."""

from __future__ import annotations

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from liveloader import DataLoader, FileDataset, PadCollate

from ..files import Mapped
from ..harness import WORKERS, Options, TorchLoader, epoch_of, race, show
from .corpus import PAD, documents, write_parquet

_BATCH, _LONGEST, _DOCUMENTS, _WINDOW, _READS = 32, 1024, 6000, 1025, 20_000


def transformers_collator(pad: int, padding_side: str = "right", **options: Any) -> Any:
    """`DataCollatorWithPadding`, with a tokenizer that only knows its pad token."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(n): n for n in range(pad + 1)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token=str(pad), padding_side=padding_side
    )
    return transformers.DataCollatorWithPadding(tokenizer, **options)


def padding(options: Options) -> None:
    if not all(map(importlib.util.find_spec, ["datasets", "transformers"])):
        print("\npadding needs datasets and transformers, from requirements-frameworks.txt")
        return
    import datasets

    datasets.disable_progress_bars()
    rows = documents(_LONGEST)[:_DOCUMENTS]
    ours, theirs = PadCollate(PAD, mask="attention_mask"), transformers_collator(PAD)
    with tempfile.TemporaryDirectory() as name:
        paths = write_parquet(Path(name), rows)
        files = FileDataset(paths, cache_dir=f"{name}/ours")
        table = datasets.Dataset.from_parquet(paths, cache_dir=f"{name}/theirs")
        contenders = {
            "torch, datasets, their collator": (TorchLoader, table, theirs),
            "liveloader, FileDataset": (DataLoader, files, ours),
            "liveloader, datasets": (DataLoader, table, ours),
        }
        runs = {
            f"{title}, {count} workers": epoch_of(
                kind(dataset, _BATCH, True, num_workers=count, collate_fn=collate)
            )
            for title, (kind, dataset, collate) in contenders.items()
            for count in (0, WORKERS)
        }
        for title, run in runs.items():
            if title.startswith("liveloader"):
                run(), run()  # which load the kernels
        runs["torch, FileDataset, PadCollate"] = epoch_of(
            TorchLoader(files, _BATCH, True, collate_fn=ours)
        )
        seconds = race(runs, options.rounds)
    best = min((title for title in seconds if "their" in title), key=seconds.__getitem__)
    title = f"Padded batches of {_BATCH} from Parquet, shuffled (a sample is one real token)"
    show(title, seconds, best, sum(map(len, rows)))


class MappedTokens(Dataset):
    """The usual way."""

    def __init__(self, path: str) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // (_WINDOW - 1)

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * (_WINDOW - 1)
        return torch.from_numpy(self.tokens[start : start + _WINDOW].astype(np.int64))


def _reads(dataset: Any) -> Any:
    indices = np.random.default_rng(0).integers(0, len(dataset), _READS).tolist()

    def run() -> None:
        for index in indices:
            dataset[index]

    return run


def tokens(options: Options) -> None:
    with tempfile.TemporaryDirectory() as name:
        path, rows, cache = f"{name}/tokens.bin", f"{name}/rows.npy", f"{name}/cache"
        np.concatenate(documents()).astype(np.uint16).tofile(path)
        np.save(rows, np.random.default_rng(0).random((100_000, 32), np.float32))
        ours = FileDataset(
            path, dtype="uint16", window=_WINDOW, stride=_WINDOW - 1, cache_dir=cache
        )
        theirs = MappedTokens(path)
        for what, mapped, files in [
            (f"{_WINDOW:,} tokens", theirs, ours),
            ("32 floats", Mapped(rows), FileDataset(rows, cache_dir=cache)),
        ]:
            reads = {"np.memmap": _reads(mapped), "FileDataset": _reads(files)}
            show(
                f"dataset[i], a tensor of {what}", race(reads, options.rounds), "np.memmap", _READS
            )
        runs = {
            "torch, np.memmap": epoch_of(TorchLoader(theirs, _BATCH, True)),
            "liveloader, FileDataset": epoch_of(DataLoader(ours, _BATCH, True)),
        }
        for run in [*runs.values()] * 2:
            run()
        title = f"Windows of {_WINDOW:,} tokens, shuffled, batch {_BATCH}"
        show(title, race(runs, options.rounds), "torch, np.memmap", len(ours))
