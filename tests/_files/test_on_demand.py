"""`cache_size=` gives the rows of an unbounded cache, and the folder stays within its limit."""

import bz2
import contextlib
import errno
import gzip
import lzma
import math
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import threading
import time
from concurrent.futures.thread import _threads_queues

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from files import ARRAYS, TABLES, write, write_parts, write_tar
from servers import FileServer
from torch.utils.data import ConcatDataset, Subset, default_collate

from liveloader import BlockShuffleSampler, BudgetSampler, DataLoader, FileDataset, PadCollate
from liveloader._files.index_command import write_index
from liveloader._files.on_demand import folder
from liveloader._files.storage import retries
from liveloader._formats import outlines

SHARDS, ROWS, WIDTH = 200, 250, 32
SHARD_BYTES = ROWS * (8 + 4 * WIDTH)
TENTH = SHARDS // 10 * SHARD_BYTES
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def rows_of(start, stop):
    ids = np.arange(start, stop)
    x = np.sin(ids[:, None] * WIDTH + np.arange(WIDTH)).astype(np.float32)
    return ids, x


def write_shard(path, start, stop):
    ids, x = rows_of(start, stop)
    table = pa.table({"id": ids, "x": pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)})
    pq.write_table(table, path, use_dictionary=False, store_schema=True)


def write_shards(place, count):
    place.mkdir(exist_ok=True)
    for number in range(count):
        write_shard(place / f"part-{number}.parquet", number * ROWS, (number + 1) * ROWS)
    return place


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), SHARDS)


@pytest.fixture
def server(shards):
    with FileServer(shards) as running:
        yield running


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "_RETRY_DELAYS", (0.0, 0.0, 0.0))


@pytest.fixture
def downloads_on_disk(monkeypatch):
    """As for blocks that are too large to download into memory."""
    monkeypatch.setattr("liveloader._files.on_demand.downloads._MOST_IN_MEMORY", 0)


def opened(server, count=40, **options):
    urls = f"{server.url}/part-{{0..{count - 1}}}.parquet"
    return FileDataset(urls, **{"cache_size": TENTH, **options})


def in_blocks(dataset, batch_size=100, blocks_open=8, **options):
    sampler = BlockShuffleSampler(dataset, blocks_open=blocks_open)
    return DataLoader(dataset, batch_size, sampler=sampler, **options)


def ids_of(loader):
    """The ids of an epoch, whose other column is checked against them."""
    batches = [(batch["id"].clone(), batch["x"].clone()) for batch in loader]
    ids, x = (torch.cat(parts).numpy() for parts in zip(*batches, strict=True))
    assert np.array_equal(x, rows_of(0, ids.max() + 1)[1][ids])
    return ids.tolist()


def size_of(place):
    """Return the bytes in a folder. Renames meanwhile do not make a file count twice."""
    sizes = {}
    for parent, _, names in os.walk(place):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(parent, name))
                sizes[status.st_ino] = path, status.st_size
    return sum(size for path, size in sizes.values() if os.path.exists(path))


@contextlib.contextmanager
def staying_within(place, limit):
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.append(size_of(place))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert 0 < max([*sizes, size_of(place)]) <= limit


def plain(sample):
    if isinstance(sample, dict):
        return {key: plain(value) for key, value in sample.items()}
    values = sample.tolist() if hasattr(sample, "tolist") else sample
    return type(sample), getattr(sample, "dtype", None), repr(values)


def assert_same_rows(dataset, reference):
    assert len(dataset) == len(reference) > 0
    indices = np.random.default_rng(0).permutation(len(reference)).tolist()
    expected = [plain(reference[index]) for index in indices]
    assert [plain(sample) for sample in dataset.__getitems__(indices)] == expected
    assert [plain(dataset[index]) for index in indices] == expected
    assert [dataset.locate(index)[1] for index in indices] == [
        reference.locate(i)[1] for i in indices
    ]


@pytest.mark.parametrize("extension", [*ARRAYS, *TABLES])
def test_every_format_gives_the_rows_of_an_unbounded_cache(tmp_path, extension):
    write_parts(tmp_path, [7, 0, 30, 1], extension)
    assert_same_rows(FileDataset(tmp_path, cache_size="1MB"), FileDataset(tmp_path))


@pytest.mark.parametrize("extension", ["parquet", "jsonl", "arrow"])
def test_types_are_those_of_all_files(tmp_path, extension):
    first = {"n": [1, 2], "tokens": [[1, 2, 3], [4]], "text": ["é", ""], "s": [{"a": 1}, {"a": 2}]}
    second = {"tokens": [[], [5, 6]], "N": [None, 4], "text": [None, "b"], "s": [{"a": 3}] * 2}
    write(tmp_path / f"0.{extension}", first)
    write(tmp_path / f"1.{extension}", second)
    assert_same_rows(FileDataset(tmp_path, cache_size="1MB"), FileDataset(tmp_path))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("size", [None, "1MB"])
def test_a_tar_that_is_compressed_without_saying_so(tmp_path, compress, size):
    path = write_tar(tmp_path / "0.tar", {"a.txt": b"1"})
    path.write_bytes(compress(path.read_bytes()))
    assert list(FileDataset(path, cache_size=size)) == [{"__key__": "a", "txt": b"1"}]


def test_tars_and_partitions(tmp_path):
    for year in (2023, 2024):
        (tmp_path / f"year={year}").mkdir()
        members = {
            "a.txt": b"1",
            "a.cls": b"%d" % year,
            "b.txt": b"",
            "c.cls": b"3",
            "c.txt": b"33",
        }
        write_tar(tmp_path / f"year={year}" / "0.tar", members)
    for columns in (None, ["year", "cls"]):
        options = {"partitioning": "hive", "columns": columns}
        assert_same_rows(
            FileDataset(tmp_path, cache_size="1MB", **options), FileDataset(tmp_path, **options)
        )


@pytest.mark.parametrize(("window", "stride"), [(9, 8), (5, 5), (3, 50), (400, 1)])
def test_windows_of_tokens_reach_across_blocks(tmp_path, monkeypatch, window, stride):
    monkeypatch.setattr(outlines, "BLOCK_BYTES", 300)
    for number, count in enumerate((601, 2, 450)):
        np.arange(count, dtype="uint16").tofile(tmp_path / f"{number}.bin")
    options = {"dtype": "uint16", "window": window, "stride": stride}
    dataset = FileDataset(tmp_path, cache_size=4000, **options)
    assert len(dataset._block_sizes()) > 3
    assert_same_rows(dataset, FileDataset(tmp_path, **options))


def test_a_file_larger_than_the_cache_is_read_by_blocks(tmp_path, monkeypatch, cache_folder):
    monkeypatch.setattr(outlines, "BLOCK_BYTES", 20_000)
    np.save(tmp_path / "a.npy", x := rows_of(0, 5000)[1])
    with staying_within(cache_folder, 100_000):
        batches = list(DataLoader(FileDataset(tmp_path, cache_size=100_000), 500))
    assert np.array_equal(torch.cat(batches), x)


@pytest.mark.slow
def test_200_shards_through_a_cache_of_a_tenth(server, shards, cache_folder):
    total = size_of(shards)
    with staying_within(cache_folder, TENTH):
        loader = in_blocks(opened(server, SHARDS), num_workers=2, seed=0)
        next(iter(loader))
        loader.close()
        assert len({path for path in server.sent if server.sent[path] > SHARD_BYTES // 2}) <= 9
        server.reset_counts()
        assert sorted(ids_of(loader)) == list(range(SHARDS * ROWS))
    assert server.sent.total() < 1.2 * total


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fuse": False},
        {"fuse": False, "num_workers": 2},
        {"fuse": False, "num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"fuse": False, "num_workers": 1, "multiprocessing_context": "spawn"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_epochs_are_those_of_local_files(server, shards, cache_folder, tmp_path, options):
    local = FileDataset(shards / "part-{0..23}.parquet", cache_dir=tmp_path)
    expected, limit = in_blocks(local, blocks_open=3, seed=1), 7 * SHARD_BYTES
    with staying_within(cache_folder, limit):
        loader = in_blocks(opened(server, 24, cache_size=limit), blocks_open=3, seed=1, **options)
        for _ in range(2):
            assert ids_of(loader) == ids_of(expected)
    loader.close()


def test_each_rank_fetches_its_own_blocks(server, shards, tmp_path, monkeypatch):
    ids, share = [], size_of(shards) * 40 / SHARDS / 4
    for rank in range(4):
        dataset = opened(server, cache_dir=tmp_path / str(rank), cache_size=6 * SHARD_BYTES)
        sampler = BlockShuffleSampler(dataset, blocks_open=2, by_rank=True)
        server.reset_counts()
        ids += ids_of(DataLoader(dataset, 125, sampler=sampler, distributed=(rank, 4), seed=0))
        assert server.sent.total() < 1.2 * share
    assert sorted(ids) == list(range(40 * ROWS))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ValueError, match=r"8 open blocks.*4 ranks opens 2"):
        iter(DataLoader(dataset, 125, sampler=sampler, distributed=(0, 4), seed=0))


def test_blocks_are_fetched_before_they_are_read(server):
    inner = opened(server)
    dataset = Subset(ConcatDataset([opened(server, 1), inner]), range(ROWS, 30 * ROWS))
    batches = iter(DataLoader(dataset, 10))
    next(batches), next(batches)
    deadline = time.monotonic() + 30
    while server.sent["part-5.parquet"] < SHARD_BYTES and time.monotonic() < deadline:
        time.sleep(0.01)
    assert server.sent["part-5.parquet"] >= SHARD_BYTES > server.sent["part-25.parquet"]


def test_closing_the_loader_ends_the_fetching(server, cache_folder):
    batches = iter(loader := in_blocks(opened(server)))
    next(batches), next(batches)
    assert list(cache_folder.rglob("*.ahead"))
    loader.close()
    assert not list(cache_folder.rglob("*.ahead"))


def test_only_the_columns_asked_for_are_fetched(server):
    dataset = opened(server, 10, columns=["id"])
    assert torch.cat([b["id"] for b in DataLoader(dataset, 500)]).tolist() == list(range(10 * ROWS))
    assert server.sent.total() < 10 * SHARD_BYTES / 3


def test_a_column_of_labels_is_fetched_alone_and_once(server):
    dataset = opened(server, 10)
    for _ in range(2):
        assert dataset._stored_values("id", None).tolist() == list(range(10 * ROWS))
    assert server.sent.total() < 10 * SHARD_BYTES / 2


def test_padded_batches_by_budget(tmp_path):
    for number in range(6):
        tokens = [list(range(number, number + 1 + row % 7)) for row in range(200)]
        write(tmp_path / f"{number}.parquet", {"input_ids": tokens})

    def epoch(**options):
        dataset = FileDataset(tmp_path, **options)
        sampler = BudgetSampler(dataset, 600, lengths="input_ids")
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate(), seed=0)
        return [batch["input_ids"].tolist() for batch in loader]

    assert epoch(cache_size="1MB") == epoch()


def test_a_limit_that_is_too_small_is_refused_with_one_that_works(server):
    with pytest.raises(ValueError, match=r"too small to fetch and decode .*part-\d+.parquet"):
        opened(server, cache_size=SHARD_BYTES)
    dataset = opened(server, 16, cache_size=4 * SHARD_BYTES)
    server.reset_counts()
    with pytest.raises(ValueError, match=r"8 open blocks.*blocks_open") as raised:
        BlockShuffleSampler(dataset)
    assert not server.requests
    needed = re.search(r'cache_size="(\w+)"', str(raised.value))[1]
    assert sorted(ids_of(in_blocks(opened(server, 16, cache_size=needed)))) == list(
        range(16 * ROWS)
    )


@pytest.mark.parametrize("size", ["big", 0, -1, True, math.nan])
def test_what_is_no_size_is_refused(shards, size):
    with pytest.raises(ValueError, match="cache_size should be bytes"):
        FileDataset(shards, cache_size=size)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_shuffle_over_more_than_the_cache_warns_and_is_right(server, cache_folder, workers):
    limit = 4 * SHARD_BYTES
    dataset = opened(server, 10, cache_size=limit)
    loader = DataLoader(dataset, 1250, True, num_workers=workers, fuse=not workers)
    with staying_within(cache_folder, limit), pytest.warns(match="BlockShuffleSampler"):
        assert sorted(ids_of(loader)) == list(range(10 * ROWS))


def test_a_full_shuffle_that_fits_is_fetched_once(server):
    loader = DataLoader(opened(server, 10), 100, True)
    assert sorted(ids_of(loader)) == list(range(10 * ROWS))
    server.reset_counts()
    assert sorted(ids_of(loader)) == list(range(10 * ROWS))
    assert not server.requests


def test_torchs_loader_and_pickling(server):
    dataset = opened(server, 6, cache_size=4 * SHARD_BYTES)
    dataset[0]
    dataset = pickle.loads(pickle.dumps(dataset))
    sampler = BlockShuffleSampler(dataset, blocks_open=2)
    loader = torch.utils.data.DataLoader(dataset, 250, sampler=sampler, num_workers=2)
    assert sorted(ids_of(loader)) == list(range(6 * ROWS))


def test_values_that_outgrow_their_estimate(tmp_path, cache_folder):
    """A dictionary makes the footer's sizes far too small."""
    for number in range(6):
        write(tmp_path / f"{number}.parquet", {"text": ["x" * 1000] * 100})
    with staying_within(cache_folder, 250_000):
        dataset = FileDataset(tmp_path, cache_size=250_000)
        assert [len(batch["text"]) for batch in DataLoader(dataset, 150)] == [150] * 4
    with pytest.raises(ValueError, match=r"too small to fetch and decode .*0.parquet"):
        FileDataset(tmp_path, cache_size=50_000, cache_dir=tmp_path / "_cache")[0]


def test_a_smaller_limit_shrinks_the_folder_and_no_source_is_deleted(tmp_path, cache_folder):
    data = write_shards(tmp_path / "data", 8)
    process = multiprocessing.Process(
        target=lambda: ids_of(DataLoader(FileDataset(data, cache_size="1GB"), 500))
    )
    process.start(), process.join()
    assert size_of(cache_folder) > 8 * SHARD_BYTES
    FileDataset(data, cache_size=3 * SHARD_BYTES)[0]
    assert size_of(cache_folder) <= 3 * SHARD_BYTES
    assert len(list(data.iterdir())) == 8


def test_the_folder_may_be_deleted_or_damaged(server, cache_folder):
    ids = []
    for step, batch in enumerate(in_blocks(opened(server, 24), 500, blocks_open=2)):
        ids += batch["id"].tolist()
        if step % 3 == 0:
            shutil.rmtree(cache_folder, ignore_errors=True)
    assert sorted(ids) == list(range(24 * ROWS))
    opened(server, 2)[0]
    for path in [*cache_folder.rglob("*.block"), *cache_folder.rglob("*.summary")]:
        (damaged := path.with_suffix(".new")).write_bytes(path.read_bytes()[:-9])
        damaged.replace(path)
    assert ids_of(DataLoader(opened(server, 2), 100)) == list(range(2 * ROWS))


@pytest.mark.usefixtures("downloads_on_disk")
def test_two_jobs_share_one_cache(server, cache_folder):
    def job(seed):
        loader = in_blocks(opened(server, 30, cache_size=limit), 250, blocks_open=3, seed=seed)
        assert sorted(ids_of(loader)) == list(range(30 * ROWS))

    limit = 10 * SHARD_BYTES
    jobs = [multiprocessing.Process(target=job, args=(seed,)) for seed in range(2)]
    for process in jobs:
        process.start()
    with staying_within(cache_folder, limit):
        for process in jobs:
            process.join()
    assert [process.exitcode for process in jobs] == [0, 0]


@pytest.mark.usefixtures("downloads_on_disk")
def test_a_kill_in_mid_fetch_leaves_nothing_in_the_way(server, cache_folder):
    dataset = opened(server, 4, cache_size=3 * SHARD_BYTES)
    fault = server.fail("part-0.*", "stall", after=SHARD_BYTES // 2)
    (process := multiprocessing.Process(target=dataset.__getitem__, args=(0,))).start()
    while fault.times:
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    assert list(cache_folder.rglob("*.claim"))
    assert ids_of(DataLoader(dataset, 100)) == list(range(4 * ROWS))
    assert not list(cache_folder.rglob("*.claim"))


def test_a_full_disk_names_the_file_and_loses_nothing(server, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    dataset = opened(server, 3)
    with monkeypatch.context() as patch:
        patch.setattr(folder._CountedFile, "write", full)
        with pytest.raises(OSError, match=r"No space.*part-0.parquet.*cache_dir="):
            ids_of(DataLoader(dataset, 100))
    assert ids_of(DataLoader(dataset, 100)) == list(range(3 * ROWS))


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_shard_that_is_replaced_at_the_source(tmp_path, is_remote):
    with FileServer(data := write_shards(tmp_path / "data", 2)) as server:
        place = f"{server.url}/" if is_remote else data
        dataset = FileDataset(place, cache_size=TENTH)
        assert dataset[0]["id"] == 0
        for number in range(2):
            write_shard(tmp_path / "new", 9000, 9000 + ROWS)
            os.replace(tmp_path / "new", data / f"part-{number}.parquet")
        assert dataset[1]["id"] == 1
        with pytest.raises(RuntimeError, match=r"part-1.parquet has changed"):
            dataset[ROWS]
        assert FileDataset(place, cache_size=TENTH)[1]["id"] == 9001


def test_passing_faults_are_retried_and_a_lasting_one_names_the_file(server):
    dataset = opened(server, 6)
    server.fail("part-1.*", 503, 2), server.fail("part-2.*", "reset", 2, after=5000)
    lasting = server.fail("part-4.*", 503, math.inf)
    loader, ids = DataLoader(dataset, ROWS), []
    with pytest.raises(OSError, match=r"part-4.parquet"):
        for batch in loader:
            ids += batch["id"].tolist()
    assert ids == list(range(4 * ROWS))
    lasting.times = 0
    assert ids_of(DataLoader(dataset, ROWS)) == list(range(6 * ROWS))


@pytest.mark.parametrize("on_error", ["skip", "substitute"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"fuse": False}, {"collate_fn": lambda rows: default_collate(rows)}],
    ids=["fused", "threads", "as written", "partly fused"],
)
def test_a_lost_block_is_bad_samples_on_every_path(server, monkeypatch, on_error, options):
    monkeypatch.setattr(retries, "_RETRY_DELAYS", (0.0, 0.0, 0.05))
    dataset, lost = opened(server, 4), range(ROWS, 2 * ROWS)
    server.fail("part-1.*", 503, math.inf)
    loader = DataLoader(dataset, 100, True, seed=0, on_error=on_error, max_errors=ROWS, **options)
    ids = ids_of(loader)
    assert set(ids) == set(range(4 * ROWS)) - set(lost)
    assert len(ids) == (3 if on_error == "skip" else 4) * ROWS
    bad = dict(loader.report().bad_samples)
    assert sorted(bad) == list(lost) and all("part-1.parquet" in why for why in bad.values())
    assert 0 < server.requests["part-1.parquet"] < 2 * ROWS  # and not four for each row


@pytest.mark.parametrize("fuse", [True, False])
def test_a_damaged_block_is_skipped_in_padded_batches(tmp_path, fuse):
    for number in range(3):
        tokens = [[number] * (1 + row % 5) for row in range(20)]
        write(tmp_path / f"{number}.parquet", {"input_ids": tokens})
    with open(tmp_path / "1.parquet", "r+b") as file:
        file.seek(4), file.write(b"\xff" * 40)  # the footer stays whole
    dataset = FileDataset(tmp_path, cache_size="1MB")
    loader = DataLoader(dataset, 15, collate_fn=PadCollate(), on_error="skip", fuse=fuse)
    assert [n for batch in loader for n in batch["input_ids"][:, 0].tolist()] == [0] * 20 + [2] * 20
    assert (loader.report().path == "fused") == fuse


def test_a_dataset_without_a_limit_neither_lifts_another_nor_is_evicted(server, tmp_path):
    cache, limit = tmp_path / "cache", 4 * SHARD_BYTES
    write_index([small := write_parts(tmp_path / "small", [5], "jsonl")], f"{tmp_path}/index.json")
    assert FileDataset(small, index=tmp_path / "index.json", cache_dir=cache)[0]["id"] == 0
    kept, before = list(cache.rglob("*.block")), size_of(cache)
    ids_of(DataLoader(opened(server, 10, cache_size=limit, cache_dir=cache), 500))
    assert size_of(cache) <= before + limit
    assert [path.exists() for path in kept] == [True]


def test_datasets_on_one_cache_are_judged_together(shards):
    paths = [shards / f"part-{number}.parquet" for number in range(8)]
    dataset = ConcatDataset([FileDataset(path, cache_size=4 * SHARD_BYTES) for path in paths])
    with pytest.raises(ValueError, match="8 open blocks"):
        BlockShuffleSampler(dataset)
    with pytest.warns(match="BlockShuffleSampler"):
        next(iter(DataLoader(dataset, 50, True, seed=0)))
    for loader in (DataLoader(dataset, 300), in_blocks(dataset, 300, blocks_open=2)):
        assert sorted(ids_of(loader)) == list(range(8 * ROWS))


def test_an_epoch_that_rests_gives_up_the_blocks_that_it_expected(server, cache_folder):
    def expected():
        return {path.name for path in cache_folder.rglob("*.ahead")}

    training = iter(DataLoader(opened(server, 6), 10))
    next(training), next(training)
    assert len(own := expected()) == 6
    other = FileDataset(f"{server.url}/part-{{10..12}}.parquet", cache_size=TENTH)
    validation = iter(DataLoader(other, 10))
    next(validation), next(validation)
    assert len(expected()) == 3
    for _ in range(8):
        next(training), next(validation)
        assert len(expected()) == 9
    for _ in range(8):
        next(training)
    assert expected() == own


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
@pytest.mark.usefixtures("downloads_on_disk")
def test_a_child_that_is_forked_in_mid_fetch_keeps_no_download_on_the_disk(server, cache_folder):
    def held():
        paths = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
        return [path for path in paths if path.startswith(str(cache_folder)) and ".copy" in path]

    dataset = opened(server, 1)
    fault = server.fail("part-0.*", "stall", after=SHARD_BYTES // 2)
    (thread := threading.Thread(target=dataset.__getitem__, args=(0,))).start()
    while fault.times:
        time.sleep(0.01)
    assert held()
    (child := multiprocessing.Process(target=lambda: os._exit(len(held())))).start()
    child.join(), server.drop_connections(), thread.join()
    assert child.exitcode == 0
    assert ids_of(DataLoader(dataset, 100)) == list(range(ROWS))


@pytest.mark.parametrize("step", ["mark", "claim", "finish"])
def test_ctrl_c_leaks_no_claim_and_no_pin(server, cache_folder, monkeypatch, step):
    def interrupting(self, *arguments):
        if self is not dataset._rows._blocks.settings.folder:  # an earlier test's download
            return original(self, *arguments)
        monkeypatch.setattr(folder.BoundedFolder, step, original)
        if step != "finish":
            result = original(self, *arguments)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return original(self, *arguments) if step == "finish" else result

    monkeypatch.setattr(folder, "_PATIENCE_SECONDS", 10.0)
    dataset = opened(server, 4, cache_size=5 * SHARD_BYTES // 2)
    original = getattr(folder.BoundedFolder, step)
    monkeypatch.setattr(folder.BoundedFolder, step, interrupting)
    with pytest.raises(KeyboardInterrupt):
        dataset[0]
        time.sleep(10)
    assert [dataset[row]["id"] for row in range(0, 4 * ROWS, ROWS)] == [0, 250, 500, 750]
    assert not list(cache_folder.rglob("*.claim"))


def test_a_stalled_range_does_not_keep_the_process_from_exiting(tmp_path):
    columns = {name: np.random.default_rng(0).random(20_000) for name in "abc"}
    pq.write_table(pa.table(columns), tmp_path / "0.parquet", row_group_size=10_000)
    with FileServer(tmp_path) as server:
        dataset = FileDataset(f"{server.url}/0.parquet", cache_size="9MB", columns=["a", "c"])
        before, fault = set(threading.enumerate()), server.fail("*", "stall", 2, after=1000)
        (reading := threading.Thread(target=dataset.__getitem__, args=(0,), daemon=True)).start()
        while fault.times:
            time.sleep(0.01)
        started = [each for each in threading.enumerate() if each not in before]
        server.drop_connections(), reading.join()
    assert any("ranges" in each.name for each in started)
    # Python joins an executor's threads at exit, even if they are daemons.
    assert all(each.daemon and each not in _threads_queues for each in started)
