"""Each library's loader, shuffled, as its documentation shows it."""

from __future__ import annotations

import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from liveloader import BlockShuffleSampler, DataLoader, FileDataset

from ..harness import TorchLoader
from .corpus import KINDS, TOKENS, Corpus

BATCH = 64
MIXED_SHARDS = 8
"""`BlockShuffleSampler`'s default. The others' buffers hold as many rows, in all workers."""


@dataclass(frozen=True)
class Setting:
    corpus: Corpus
    origin: str
    """The server's URL, or the corpus's own folder."""
    workers: int = 0
    is_bounded: bool = True
    rank: tuple[int, int] | None = None

    def glob(self, format: str) -> str:
        return f"{self.origin}/{format}/*.{format}"

    @property
    def buffer_rows(self) -> int:
        return MIXED_SHARDS * self.corpus.shard_rows // max(1, self.workers)


@dataclass(frozen=True)
class Contender:
    library: str
    format: str
    loader: Callable[[Setting, Path], Iterable[Any]]
    """A function of the setting and an empty cache folder."""
    workers: tuple[int, ...] = (0, 2, 4, 8, 16)
    """The counts to try."""
    kinds: tuple[str, ...] = tuple(KINDS)

    @property
    def is_ours(self) -> bool:
        return self.library == "liveloader"

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None

    @property
    def name(self) -> str:
        version = "" if self.is_ours else f" {metadata.version(self.library)}"
        return f"{self.library}{version}, {self.format}"


def go_offline() -> None:
    """Keep the libraries from asking any host but the server. Call it before importing them."""
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        LITDATA_DISABLE_VERSION_CHECK="1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )


def _from_members(samples: list[dict[str, Any]]) -> Any:
    """A batch of a tar's samples. It is quicker than WebDataset's decoders, so both use it."""
    if "jpg" in samples[0]:
        labels = torch.tensor([int(sample["cls"]) for sample in samples])
        return {"image": [sample["jpg"] for sample in samples], "label": labels}
    data = bytearray().join(sample["bin"] for sample in samples)
    return torch.from_numpy(np.frombuffer(data, np.uint16).reshape(-1, TOKENS))


def _ours(
    setting: Setting, cache: Path, format: str, index: str | None = None, collate: Any = None
) -> DataLoader:
    bounded = {"cache_size": setting.corpus.cache_size, "index": index}
    options = bounded if setting.is_bounded else {}
    dataset = FileDataset(setting.glob(format), cache_dir=cache, **options)
    usual = {"batch_size": BATCH, "num_workers": setting.workers, "collate_fn": collate}
    if setting.rank is None:
        return DataLoader(dataset, sampler=BlockShuffleSampler(dataset), **usual)
    sampler = BlockShuffleSampler(dataset, by_rank=True)
    return DataLoader(dataset, sampler=sampler, distributed=setting.rank, seed=0, **usual)


def _our_parquet(setting: Setting, cache: Path) -> DataLoader:
    return _ours(setting, cache, "parquet")


def _our_npy(setting: Setting, cache: Path) -> DataLoader:
    return _ours(setting, cache, "npy")


def _our_tar(setting: Setting, cache: Path) -> DataLoader:
    return _ours(setting, cache, "tar", f"{setting.origin}/tar/index.json", _from_members)


def _webdataset(setting: Setting, cache: Path) -> Iterable[Any]:
    import webdataset as wds

    urls = [f"{setting.origin}/{name}" for name in setting.corpus.files("tar")]
    shards = wds.WebDataset(urls, shardshuffle=len(urls))
    batches = shards.shuffle(setting.buffer_rows).batched(BATCH, _from_members)
    return wds.WebLoader(batches, batch_size=None, num_workers=setting.workers)


def _from_columns(batch: dict[str, Any]) -> Any:
    if "image" in batch:
        return {"image": batch["image"], "label": torch.tensor(batch["label"])}
    return torch.from_numpy(batch["tokens"])


def _datasets(setting: Setting, cache: Path) -> Iterable[Any]:
    import datasets

    datasets.disable_progress_bars()
    # It would sleep for 5 s before an epoch's last rows, which a larger data set would hide.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    rows = datasets.load_dataset(
        "parquet",
        data_files=setting.glob("parquet"),  # given a list of URLs, it fetches each twice
        split="train",
        streaming=True,
        cache_dir=str(cache),
    )
    rows = rows.shuffle(seed=0, buffer_size=setting.buffer_rows)
    # Its own batches are quicker than collated rows. NumPy would cut trailing zeros off bytes.
    batches = rows.with_format("numpy" if setting.corpus.kind == "tokens" else None).batch(BATCH)
    return TorchLoader(batches, None, num_workers=setting.workers, collate_fn=_from_columns)


def _holding(lock: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def locked(*arguments: Any) -> Any:
        with lock:
            return function(*arguments)

    return locked


def _litdata(setting: Setting, cache: Path) -> Iterable[Any]:
    import litdata

    logging.getLogger("litdata").setLevel(logging.ERROR)  # it would like a cache of 25 GB
    # Its reader and its eviction both unmap a chunk of tokens, and a KeyError ends their race.
    tokens, lock = litdata.TokensLoader, threading.RLock()
    tokens.close, tokens.delete = _holding(lock, tokens.close), _holding(lock, tokens.delete)
    # It has no http:// scheme, but to its S3 client the server's folders are buckets. That client
    # needs obstore's option for an endpoint without TLS, which litdata does not pass on.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    rows = litdata.StreamingDataset(
        "s3://litdata",
        cache_dir=str(cache),
        item_loader=tokens(TOKENS) if setting.corpus.kind == "tokens" else None,
        shuffle=True,
        max_cache_size=setting.corpus.cache_size,
        max_pre_download=16,  # which it lowers to what the cache holds
        storage_options={
            "endpoint_url": setting.origin,
            "aws_access_key_id": "unused",
            "aws_secret_access_key": "unused",
            "region_name": "us-east-1",
        },
    )
    return litdata.StreamingDataLoader(rows, batch_size=BATCH, num_workers=setting.workers)


CONTENDERS = [
    Contender("liveloader", "parquet", _our_parquet, (0, 2)),
    Contender("liveloader", "npy", _our_npy, (0, 2), kinds=("tokens",)),
    Contender("liveloader", "tar", _our_tar, (0, 2)),
    Contender("webdataset", "tar", _webdataset),
    Contender("datasets", "parquet", _datasets),
    Contender("litdata", "litdata", _litdata),
]
