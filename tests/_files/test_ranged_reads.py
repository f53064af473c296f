"""Reading ranges of a file's bytes from a server, a file system or the disk, through failures."""

import gzip
import io
import math
import multiprocessing
import os
import random
import ssl
import subprocess
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from servers import FileServer, ServerProcess

from liveloader._files import remote
from liveloader._files.finding import find_files

DATA = random.Random(0).randbytes(300_000)
SCATTERED = [(start, start + 1000) for start in range(0, len(DATA), 10_000)]
AIOHTTP = {"client_kwargs": {"trust_env": False}}
either_client = pytest.mark.parametrize("options", [{}, AIOHTTP], ids=["sockets", "aiohttp"])


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("liveloader._files.storage.retries._RETRY_DELAYS", (0, 0, 0))


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    with FileServer(tmp_path) as server:
        yield server


def found(place, options=()):
    (file,) = find_files(place, lambda name: True, dict(options))
    return file


def served(server, name="a.bin", options=()):
    file = found(f"{server.url}/{name}", options)
    server.reset_counts()
    return file


def fetched(file, ranges=None, options=()):
    remote.fetch(file, ranges, stream := io.BytesIO(), dict(options))
    return stream.getvalue()


def joined(ranges):
    return b"".join(DATA[start:stop] for start, stop in ranges)


def replace(path, data):
    path.with_suffix(".new").write_bytes(data)
    os.replace(path.with_suffix(".new"), path)


class Calling(io.BytesIO):
    """Calls a function at its first write."""

    def __init__(self, action):
        self.actions = [action]

    def write(self, data):
        while self.actions:
            self.actions.pop()()
        return super().write(data)


def test_any_ranges_from_any_storage(server, tmp_path):
    fsspec.filesystem("memory").pipe("/ranged/a.bin", DATA)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.bin", DATA)
    draws, ends = random.Random(0), [0, 1, 1000, 1100, 70_000, 200_000, len(DATA) - 1, len(DATA)]
    with FileServer(tmp_path, ranges=False) as plain:
        places = [tmp_path / "a.bin", "memory://ranged/a.bin", f"zip://a.bin::{tmp_path}/a.zip"]
        files = [*map(found, places), served(server), served(plain)]
        for count in [*range(6)] * 2:
            ranges = [sorted(draws.choices(ends, k=2)) for _ in range(count)]
            assert all(fetched(file, ranges) == joined(ranges) for file in files)
            assert fetched(files[3], ranges, AIOHTTP) == joined(ranges)
        for file in files:
            assert fetched(file) == DATA
            assert remote.read(file, len(DATA) - 8, len(DATA) + 8, {}) == DATA[-8:]
            with pytest.raises(ValueError, match="bytes 5 to 300,001"):
                fetched(file, [(5, len(DATA) + 1)])


@either_client
def test_a_range_or_a_file_is_one_request_on_one_connection(server, options):
    file = served(server, options=options)
    assert remote.read(file, 10, 30, options) == DATA[10:30]
    assert fetched(file, None, options) == DATA
    assert fetched(file, [(0, 9), (9, 50), (60, 70)], options) == DATA[:50] + DATA[60:70]
    assert (server.requests, server.sent) == ({"a.bin": 3}, {"a.bin": 20 + len(DATA) + 70})
    assert server.connections == 0


def test_scattered_ranges_are_asked_for_together(server):
    file, server.latency = served(server), 0.02
    server.hold(4, lambda request: request is not server.log[0])  # which shows that ranges work
    assert fetched(file, SCATTERED) == joined(SCATTERED)
    assert server.sent.total() == 30_000 and 4 <= server.most_at_once <= 18


def test_a_server_that_ignores_ranges_sends_the_file_once(server):
    server.ranges = False
    file = served(server)
    remote.read(file, 0, 1, {})
    assert fetched(file, SCATTERED) == joined(SCATTERED) and server.requests.total() == 2


@pytest.mark.slow
def test_memory_is_bounded(server, tmp_path):
    with open(tmp_path / "large.bin", "wb") as large:
        large.truncate(size := 80 << 20)
    file = served(server, "large.bin")
    megabytes = [(start, start + (1 << 20)) for start in range(0, size, 2 << 20)]
    tracemalloc.start()
    try:
        with open(os.devnull, "wb") as nowhere:
            remote.fetch(file, None, nowhere, {})
            remote.fetch(file, megabytes, nowhere, {})
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert server.sent.total() == 120 << 20


@pytest.mark.parametrize("kind", ["reset", "close", "stall"])
def test_a_download_goes_on_where_it_stopped(tmp_path, kind, monkeypatch):
    if kind == "stall":  # a busy machine may keep the server silent for a shorter time
        monkeypatch.setattr("liveloader._files.storage.connections.STALL_SECONDS", 1)
    (tmp_path / "a.bin").write_bytes(DATA)
    with FileServer(tmp_path) as server:
        file = served(server)
        # More failures than there are attempts, but each after some progress.
        fault = server.fail("a.bin", kind, 2 if kind == "stall" else 7, after=40_000)
        assert fetched(file) == DATA and not fault.times
        # A reset may take bytes with it that had arrived.
        assert server.sent.total() <= len(DATA) * (1.5 if kind == "reset" else 1.2)


@either_client
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "kind, after", [(503, None), (429, None), ("reset", None), ("close", 500), ("reset", 500)]
)
def test_passing_failures(server, kind, after, ranges, options):
    file, server.ranges = served(server), ranges
    for wanted in ([(0, len(DATA))], SCATTERED):
        fault = server.fail("a.bin", kind, 2, after=after)
        assert fetched(file, wanted, options) == joined(wanted) and not fault.times


@pytest.mark.slow
@either_client
def test_a_stall_is_retried_but_a_slow_download_is_not(server, monkeypatch, options):
    monkeypatch.setattr("liveloader._files.storage.connections.STALL_SECONDS", 1)
    monkeypatch.setattr("servers._PACED_PIECE", 4000)
    file, server.bandwidth = served(server, options=options), len(DATA) / 1.5
    server.drop_connections()
    server.fail("a.bin", "stall")
    assert fetched(file, None, options) == DATA and server.requests.total() == 2


@either_client
@pytest.mark.parametrize(
    "kind, error, words, requests",
    [
        (503, OSError, "in 4 attempts: the server answered 503", 4),
        (403, PermissionError, "403 Forbidden.*storage_options", 1),
        (400, OSError, "400 Bad Request", 1),
        (404, RuntimeError, "was removed", 1),
    ],
)
def test_a_lasting_failure_names_the_file(server, kind, error, words, requests, options):
    file = served(server)
    server.fail("a.bin", kind, math.inf)
    with pytest.raises(error, match=f"{server.url}/a.bin.*{words}"):
        fetched(file, None, options)
    assert server.requests.total() == requests


def test_connections_that_the_server_closed_cost_no_attempt(server, monkeypatch):
    file = served(server)
    fetched(file, SCATTERED)
    server.drop_connections()
    monkeypatch.setattr("liveloader._files.storage.retries._RETRY_DELAYS", ())
    assert fetched(file) == DATA


@pytest.mark.parametrize("place", ["etag", "time", "size", "local", "memory"])
def test_two_versions_never_mix(server, tmp_path, place):
    server.etag, server.last_modified = place == "etag", place == "time"
    path, memory = tmp_path / "a.bin", fsspec.filesystem("memory")
    path.write_bytes(DATA[:60_000])
    os.utime(path, (0, 0))
    memory.pipe("/mixed/a.bin", DATA)
    file = found(
        {"local": path, "memory": "memory://mixed/a.bin"}.get(place, f"{server.url}/a.bin")
    )

    def change():
        replace(path, bytes(60_000 + (place == "size")))
        memory.pipe("/mixed/a.bin", bytes(len(DATA)))

    server.fail("a.bin", "stall", after=100)
    with pytest.raises(RuntimeError, match=r"a\.bin has changed"):
        remote.fetch(file, None, Calling(lambda: (change(), server.drop_connections())), {})
    with pytest.raises(RuntimeError, match=r"a\.bin has changed"):
        remote.read(file, 0, 10, {})


def test_a_file_that_has_become_shorter_than_the_range(server, tmp_path):
    files = served(server), found(tmp_path / "a.bin")
    replace(tmp_path / "a.bin", b"short")
    for file in files:
        with pytest.raises(RuntimeError, match="has changed"):
            remote.read(file, 1000, 2000, {})


@pytest.mark.parametrize("ranges", [None, SCATTERED])
def test_an_error_of_the_stream_is_not_retried(server, tmp_path, ranges):
    def fail():
        raise error

    for file in (served(server), found(tmp_path / "a.bin")):
        error = ConnectionResetError("the stream's own")
        with pytest.raises(ConnectionResetError) as caught:
            remote.fetch(file, ranges, Calling(fail), {})
        assert caught.value is error and not hasattr(error, "__notes__")
    asked = [request.headers["Range"] for request in server.log]
    assert len(asked) == len(set(asked))


@either_client
def test_content_encoding(server, tmp_path, options):
    server.headers["b.*"] = {"Content-Encoding": "gzip"}
    for name in ("b.bin", "b.bin.gz"):
        (tmp_path / name).write_bytes(packed := gzip.compress(DATA, 1))
    assert fetched(served(server, "b.bin.gz", options), None, options) == packed
    file = served(server, "b.bin", options)
    server.fail("b.bin", "close", after=100_000)
    assert fetched(file, None, options) == DATA
    assert fetched(file, SCATTERED, options) == joined(SCATTERED) and server.requests.total() == 3


def test_credentials_go_only_where_they_belong(server, tmp_path):
    with FileServer(tmp_path) as other:
        server.redirects["moved.bin"] = f"{other.url}/a.bin"
        options = {"headers": {"Authorization": "Bearer DUMMY", "X-Job": "1"}}
        assert fetched(served(server, "moved.bin", options), None, options) == DATA
        assert server.log[-1].headers["Authorization"] == "Bearer DUMMY"
        assert [other.log[-1].headers[name] for name in options["headers"]] == [None, "1"]
    with pytest.raises(ValueError, match=r"a\.bin: .*Authorization .* line break") as caught:
        served(server, options={"headers": {"Authorization": "Bearer DUMMY\n"}})
    assert "DUMMY" not in str(caught.value)


def test_redirects(server):
    server.redirects["login.bin"], server.headers["login.bin"] = (
        "a.bin",
        {"Set-Cookie": "a=1; Path=/"},
    )
    server.allows = lambda request: request.path != "a.bin" or request.headers["Cookie"] == "a=1"
    assert fetched(served(server, "login.bin"), SCATTERED) == joined(SCATTERED)
    server.redirects["circle.bin"] = "/circle.bin"
    with pytest.raises(ValueError, match=r"circle\.bin: .*redirected more than 10 times"):
        served(server, "circle.bin")


def test_https(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    try:
        arguments = [*command.split(), *names, "-keyout", key, "-out", certificate]
        subprocess.run(arguments, check=True, capture_output=True)
    except FileNotFoundError:
        pytest.skip("openssl is not installed")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    (tmp_path / "a.bin").write_bytes(DATA)
    with FileServer(tmp_path, context=context) as server:
        with pytest.raises(ValueError, match=r"a\.bin: .*certificate verify failed"):
            served(server)
        trusting = ssl.create_default_context(cafile=certificate)
        monkeypatch.setattr(
            "liveloader._files.storage.connections._tls_context", lambda _: trusting
        )
        file = served(server)
        server.fail("a.bin", "reset", after=100_000)
        assert fetched(file) == DATA and fetched(file, SCATTERED) == joined(SCATTERED)


@pytest.mark.slow
@either_client
def test_forking_while_threads_fetch(tmp_path, options):
    (tmp_path / "a.bin").write_bytes(DATA)
    done = threading.Event()

    def check():
        assert fetched(file, SCATTERED[:9], options) == joined(SCATTERED[:9])

    def repeat():
        while not done.is_set():
            check()

    with ServerProcess(tmp_path, latency=0.002) as server, ThreadPoolExecutor(3) as pool:
        file = served(server, options=options)
        threads = [pool.submit(repeat) for _ in range(3)]
        try:
            children = [multiprocessing.Process(target=check, daemon=True) for _ in range(3)]
            for child in children:
                child.start()
            for child in children:
                child.join(60)
        finally:
            done.set()
        assert [child.exitcode for child in children] == [0] * 3
        assert [thread.exception() for thread in threads] == [None] * 3
        assert server.sent["a.bin"] >= 3 * 9000
