"""S3 as moto serves it on the loopback interface, and files that other libraries wrote."""

import io
import multiprocessing
import re
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest
import s3fs
import torch
from files import column, write_parts
from helpers import printed
from moto.server import create_backend_app
from torchdata.stateful_dataloader import StatefulDataLoader
from werkzeug.serving import make_server

from liveloader import BlockShuffleSampler, DataLoader, FileDataset
from liveloader._files import remote
from liveloader._files.finding import find_files


class Bucket:
    """Lists three keys to a page, and fails as many downloads as `failures` says."""

    def __init__(self, name):
        self.name, self.failures, self.pages, self.downloads = name, [], 0, 0
        self.requests = self.listing_failures = 0
        self._moto = create_backend_app("s3")

    def __call__(self, environ, respond):
        query = urllib.parse.parse_qs(environ["QUERY_STRING"])
        self.requests += 1
        if "continuation-token" in query and self.listing_failures:
            self.listing_failures -= 1
            respond("502 Bad Gateway", [("Content-Type", "application/xml")])
            return [b"<Error><Code>BadGateway</Code><Message>No</Message></Error>"]
        if "list-type" in query and "max-keys" not in query:
            environ["QUERY_STRING"] += "&max-keys=3"
            environ["RAW_URI"] += "&max-keys=3"
            self.pages += "continuation-token" in query
        elif environ["REQUEST_METHOD"] == "GET" and "part-" in environ["PATH_INFO"]:
            self.downloads += 1
            if self.failures:
                status, code = self.failures.pop()
                respond(status, [("Content-Type", "application/xml")])
                return [f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()]
        return self._moto(environ, respond)


@pytest.fixture
def bucket(tmp_path, request, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    bucket = Bucket(re.sub("[^a-z0-9]", "-", request.node.name)[:40].strip("-"))
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    bucket.options = {
        "key": "test",
        "secret": "test",
        "endpoint_url": f"http://127.0.0.1:{server.port}",
        # So that a failure reaches us, and is not made good by the client.
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }
    bucket.system = s3fs.S3FileSystem(**bucket.options)
    bucket.system.mkdir(bucket.name)
    for path in write_parts(tmp_path, [5] * 11).iterdir():
        bucket.system.put_file(str(path), f"{bucket.name}/rows/{path.name}")
    bucket.system.pipe(f"{bucket.name}/rows/_SUCCESS", b"")
    bucket.open = lambda path, **options: FileDataset(
        f"s3://{bucket.name}/{path}", storage_options=bucket.options, **options
    )
    yield bucket
    server.shutdown()


def test_paged_listing_and_transient_failures(bucket):
    bucket.failures = [("503 Slow Down", "SlowDown"), ("502 Bad Gateway", "BadGateway")]
    dataset = bucket.open("rows/*.parquet")
    assert bucket.pages >= 3 and not bucket.failures
    assert dataset.locate(54) == (f"s3://{bucket.name}/rows/part-10.parquet", 4)
    downloads = bucket.downloads
    for place in ("rows", "rows/", "**/*.parquet"):
        loader = DataLoader(bucket.open(place), 8, num_workers=2, worker_init_fn=int)
        assert torch.cat([batch["id"] for batch in loader]).tolist() == list(range(55))
    assert len(bucket.open("rows/part-3.parquet")) == 5
    assert bucket.downloads == downloads


def test_a_changed_object_is_fetched_again(bucket, tmp_path):
    bucket.open("rows")
    write_parts(tmp_path, [2])
    bucket.system.put_file(str(tmp_path / "part-0.parquet"), f"{bucket.name}/rows/part-0.parquet")
    assert column(bucket.open("rows"), "id") == [0, 1, *range(5, 55)]


def test_lasting_failures_name_the_url(bucket):
    with pytest.raises(FileNotFoundError, match=r"No file matches 's3://.*\*\.csv"):
        bucket.open("rows/*.csv")
    bucket.failures = [("403 Forbidden", "AccessDenied")] * 100
    with pytest.raises(PermissionError) as caught:
        bucket.open("rows/part-1.parquet")
    assert f"s3://{bucket.name}/rows/part-1.parquet" in printed(caught.value)


def test_a_reader_gets_a_local_copy(bucket, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    bucket.system.put_file(str(tmp_path / "a.npy"), f"{bucket.name}/a.npy")
    assert list(bucket.open("a.npy", reader=np.load)) == list(bucket.open("a.npy")) == [0, 1, 2]


def test_what_hugging_face_saves(tmp_path):
    rows = [{"text": f"row {n}", "tokens": list(range(n % 4))} for n in range(3000)]
    saved = datasets.Dataset.from_list(rows)
    saved.save_to_disk(tmp_path / "arrow", num_shards=2)
    saved.to_parquet(tmp_path / "parquet" / "a.parquet")
    saved.to_json(tmp_path / "json" / "a.jsonl")
    for folder in ("arrow", "parquet", "json"):
        dataset = FileDataset(tmp_path / folder)
        assert [{**row, "tokens": row["tokens"].tolist()} for row in dataset] == rows


@pytest.mark.parametrize("workers", [0, 2])
def test_block_shuffling_resumes_in_torchdata(tmp_path, workers):
    dataset = FileDataset(write_parts(tmp_path, [10] * 6))

    def loader():
        sampler = BlockShuffleSampler(dataset, blocks_open=2)
        return StatefulDataLoader(dataset, 8, sampler=sampler, num_workers=workers)

    first, second = loader(), loader()
    next(iterator := iter(first))
    second.load_state_dict(first.state_dict())
    assert [b["id"].tolist() for b in second] == [b["id"].tolist() for b in iterator]


def test_ranges_of_an_object(bucket):
    data, key = np.random.default_rng(0).bytes(3 << 20), f"{bucket.name}/part-large.bin"
    bucket.system.pipe(key, data)
    (file,) = find_files(f"s3://{key}", bool, bucket.options)
    ranges = [(start, start + 1000) for start in range(0, len(data), 1 << 18)]

    def check():
        for wanted in (ranges, [(0, len(data))]):
            remote.fetch(file, wanted, stream := io.BytesIO(), bucket.options)
            assert stream.getvalue() == b"".join(data[start:stop] for start, stop in wanted)

    requests = bucket.requests
    assert remote.read(file, 5, 50, bucket.options) == data[5:50]
    assert bucket.requests == requests + 1
    bucket.failures = [("503 Slow Down", "SlowDown"), ("502 Bad Gateway", "BadGateway")]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(check)
        (child := multiprocessing.Process(target=check, daemon=True)).start()
        child.join(60)
        assert (child.exitcode, beside.exception()) == (0, None)
    for other in (bytes(len(data)), b"short"):
        bucket.system.pipe(key, other)
        with pytest.raises(RuntimeError, match=r"part-large\.bin has changed"):
            remote.read(file, 1000, 2000, bucket.options)
    bucket.system.rm_file(key)
    with pytest.raises(RuntimeError, match=r"part-large\.bin was removed"):
        check()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "fuse": False}])
def test_fetching_on_demand(bucket, cache_folder, options):
    dataset = bucket.open("rows", cache_size=4000)
    bucket.failures = [("503 Slow Down", "SlowDown")]
    loader = DataLoader(dataset, 4, sampler=BlockShuffleSampler(dataset, blocks_open=2), **options)
    assert sorted(torch.cat([batch["id"] for batch in loader]).tolist()) == list(range(55))
    assert 0 < sum(path.stat().st_size for path in cache_folder.rglob("*.block")) < 4000


def test_a_listing_that_fails_once(bucket):
    for place in ("rows", "*/*.parquet", "rows/part-*", "rows/*.parquet"):
        bucket.listing_failures = 1
        assert len(bucket.open(place)) == 55 and not bucket.listing_failures


def test_braces_and_folder_markers(bucket):
    bucket.system.call_s3("put_object", Bucket=bucket.name, Key="rows/", Body=b"")
    assert column(bucket.open("rows/part-{9..10}.parquet"), "id") == list(range(45, 55))
    assert len(bucket.open("rows", format="parquet")) == len(bucket.open("rows/*")) == 55
    with pytest.raises(FileNotFoundError, match=r"No file matches 's3://.*part-11\.parquet'"):
        bucket.open("rows/part-{9..11}.parquet")


def test_partitions_and_tables(bucket):
    for year in (2023, 2024):
        bucket.system.copy(
            f"{bucket.name}/rows/part-0.parquet", f"{bucket.name}/t/y={year}/a.parquet"
        )
    assert column(bucket.open("t", partitioning="hive"), "y") == [2023] * 5 + [2024] * 5
    bucket.system.pipe(f"{bucket.name}/t/_delta_log/0.json", b"{}")
    for place in ("t", "", "t/y=2024", "t/y=*/*.parquet", "t/*/a.parquet"):
        with pytest.raises(ValueError, match="a Delta table"):
            bucket.open(place)


def test_presigned_urls(bucket, cache_folder):
    for seconds in (100, 200):
        keys = [f"{bucket.name}/rows/part-{number}.parquet" for number in range(3)]
        dataset = FileDataset([bucket.system.sign(key, seconds) for key in keys])
        assert dataset.files == tuple(f"{bucket.options['endpoint_url']}/{key}" for key in keys)
        assert column(dataset, "id") == list(range(15))
    assert len(list(cache_folder.rglob("*.rows"))) == 3


def test_several_splits_that_hugging_face_saves(tmp_path):
    rows = datasets.Dataset.from_dict({"x": [1, 2]})
    datasets.DatasetDict({"easy": rows, "hard": rows}).save_to_disk(tmp_path)
    with pytest.warns(UserWarning, match="several splits, with easy/") as caught:
        assert len(FileDataset(tmp_path)) == 4 and len(FileDataset(tmp_path / "easy")) == 2
    assert len(caught) == 1
