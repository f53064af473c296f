"""S3 as moto serves it on the loopback interface, and files that other libraries wrote."""

import threading
import urllib.parse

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


class Bucket:
    """Lists three keys to a page, and fails as many downloads as `failures` says."""

    def __init__(self, name):
        self.name, self.failures, self.pages, self.downloads = name, [], 0, 0
        self._moto = create_backend_app("s3")

    def __call__(self, environ, respond):
        query = urllib.parse.parse_qs(environ["QUERY_STRING"])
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
    bucket = Bucket(request.node.name.replace("_", "-")[:40].strip("-"))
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
