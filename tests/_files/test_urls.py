"""Listing URLs: no file goes missing, and no secret is shown."""

import base64
import glob
import gzip
import math
import pickle
import warnings

import fsspec
import pytest
from files import column, write
from fsspec.implementations.memory import MemoryFileSystem
from servers import FileServer

from liveloader import FileDataset
from liveloader._files.finding import find_files
from liveloader._files.storage.secrets import public_url

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TREE = [
    "a/1.jsonl",
    "a/2.jsonl",
    "a/deep/3.jsonl",
    "b c/4 é#.jsonl",
    "b c/10.JSONL",
    "top.jsonl",
]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("liveloader._files.storage.retries._RETRY_DELAYS", (0, 0, 0))
    for number, name in enumerate(TREE):
        write(tmp_path / "tree" / name.lower(), {"id": [number]}).rename(tmp_path / "tree" / name)
    write(tmp_path / "tree" / "_temporary" / "1.jsonl", {"id": [-1]})
    with FileServer(tmp_path) as server:
        yield server


def ids(place, **options):
    return column(FileDataset(place, **options), "id")


def listed(place):
    return find_files(place, lambda name: True, {})


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "",
            "/",
            "/a",
            "/*",
            "/*/*",
            "/**",
            "/*/*.jsonl",
            "/**/*.jsonl",
            "/**/deep",
            "/a/[12].jsonl",
        ),
        *("/b c/*", "/_t*/*", "/{a,b c}", "/a/{1..2}.jsonl", "/*/**/3.*", "/top.jsonl"),
    ],
)
def test_a_url_gives_what_the_local_path_does(server, tmp_path, pattern):
    memory = fsspec.filesystem("memory")
    for path in glob.glob("tree/**/*.*", root_dir=tmp_path, recursive=True):
        memory.pipe(f"/{path}", (tmp_path / path).read_bytes())
    wanted = ids(f"{tmp_path}/tree{pattern}")
    assert wanted and ids(f"{server.url}/tree{pattern}") == ids(f"memory://tree{pattern}") == wanted


def test_a_glob_lists_only_where_it_may_match(server):
    assert ids(f"{server.url}/tree/a*/*.jsonl") == [0, 1]
    assert {path for path in server.requests if path.endswith("/")} == {"tree/", "tree/a/"}


def test_a_cache_of_fsspecs_is_passed_over(server, tmp_path):
    options = {"simplecache": {"cache_storage": str(tmp_path / "unused")}}
    dataset = FileDataset(f"simplecache::{server.url}/tree/a/*.jsonl", storage_options=options)
    assert dataset.files == tuple(f"{server.url}/tree/{name}" for name in TREE[:2])
    assert column(dataset, "id") == [0, 1] and not (tmp_path / "unused").exists()


def test_the_links_of_a_page(server, tmp_path):
    page = (
        f"<A class=x HREF='/page/a.jsonl'>, <a href=b.jsonl#top> {server.url}/page/sub/c.jsonl "
        '<a href="a.jsonl?download=1"> <a href="d.jsonl?x=1&amp;y=2"> <a href="../tree/top.jsonl">'
    )
    for number, name in enumerate(["a", "b", "d", "sub/c"]):
        write(tmp_path / "page" / f"{name}.jsonl", {"id": [number]})
    server.pages["page/"] = page
    dataset = FileDataset(f"{server.url}/page")
    assert column(dataset, "id") == [0, 1, 2, 3] and dataset.files[2].endswith("d.jsonl?x=1&y=2")
    (tmp_path / "page" / "b.jsonl").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.jsonl is listed in its folder, but"):
        FileDataset(f"{server.url}/page")


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {"trust_env": False}}])
@pytest.mark.parametrize("kind, after", [(503, None), ("reset", None), ("close", 60)])
def test_a_listing_that_fails_loses_no_file(server, kind, after, options):
    for place in ("tree", "tree/**/*.jsonl"):
        faults = [server.fail(path, kind, 2, after=after) for path in ("tree/", "tree/a/deep/")]
        server.fail("tree/top.jsonl", 503, 2, method="HEAD")
        assert ids(f"{server.url}/{place}", storage_options=options) == list(range(6))
        assert not any(fault.times for fault in faults)
    server.fail("tree/a/deep/", kind, math.inf, after=after)
    with pytest.raises(OSError, match=f"list {server.url}/tree/a/deep in 4 attempts"):
        FileDataset(f"{server.url}/tree", storage_options=options)


class Unreliable(MemoryFileSystem):
    """Lists as fsspec's base class does, and tells versions as Hugging Face's hub does."""

    protocol, failures, reads = "unreliable", [], []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unreliable://"))

    def ls(self, path, detail=True):
        if path.endswith("b") and self.failures:
            raise self.failures.pop()
        return [self.info(name) for name in super().ls(path, detail=False)]

    def info(self, path):
        info = super().info(path)
        return {**info, "blob_id": str(info.pop("created", None)), "created": None}

    def cat_file(self, path, **span):
        self.reads.append(path)
        return super().cat_file(path, **span)


def test_other_file_systems_are_retried_and_shared(server):
    fsspec.register_implementation("unreliable", Unreliable, clobber=True)
    Unreliable().pipe({f"/shaky/{name}/x.csv": b"id\n1\n" for name in "ab"})
    for pattern in ("", "/*/*.csv"):
        Unreliable.failures[:] = [ConnectionResetError(), TimeoutError()]
        assert ids(f"unreliable://shaky{pattern}") == [1, 1] and not Unreliable.failures
    assert len(Unreliable.reads) == 2


@pytest.mark.parametrize(
    "place", ["tree/top.jsonl", "tree", "tree/*/*.jsonl", "tree/a/{1,2}.jsonl"]
)
def test_forbidden_is_not_missing(server, place):
    server.allows = lambda request: False
    with pytest.raises(PermissionError, match=f"{server.url}/tree.*403 Forbidden"):
        FileDataset(f"{server.url}/{place}")


def test_every_member_must_exist(server, tmp_path):
    for root in (tmp_path, server.url):
        for given in (f"{root}/tree/a/{{1..4}}.jsonl", [f"{root}/tree/a/{n}.jsonl" for n in "134"]):
            with pytest.raises(FileNotFoundError, match=r"No file matches '.*/a/3\.jsonl'"):
                FileDataset(given)
        with pytest.raises(FileNotFoundError, match=r"No file matches '.*/none/\*'"):
            FileDataset(f"{root}/none/*")
    write(tmp_path / "{x,y}.jsonl", {"id": [7]})
    assert ids(f"{server.url}/{{x,y}}.jsonl") == ids(tmp_path / "{x,y}.jsonl") == [7]


@pytest.mark.parametrize("form", ["list", "braces", "glob", "folder"])
def test_many_urls_are_asked_for_together(server, tmp_path, form):
    for number in range(64):
        (tmp_path / "many" / str(number)).mkdir(parents=True)
        (tmp_path / "many" / str(number) / "a.csv").touch()
    urls, server.latency = [f"{server.url}/many/{number}/a.csv" for number in range(64)], 0.02
    patterns = {"braces": "/{0..63}/a.csv", "glob": "/*/*.csv", "folder": "/"}
    server.hold(8, lambda request: request.path.endswith(".csv"))
    files = listed(urls if form == "list" else f"{server.url}/many{patterns[form]}")
    assert [file.path for file in files] == urls and server.most_at_once >= 8
    assert all(server.requests[f"many/{number}/a.csv"] == 1 for number in range(64))


def test_a_server_that_refuses_head(server, tmp_path):
    server.head = False
    (tmp_path / "tree" / "empty.jsonl").touch()
    for server.ranges in (True, False):
        assert ids(f"{server.url}/tree") == list(range(6))


def test_gzip_as_a_content_encoding(server, tmp_path):
    server.headers["packed/*"] = {"Content-Encoding": "gzip"}
    write(tmp_path / "packed" / "a.jsonl.gz", {"id": [1]})
    (tmp_path / "packed" / "b.jsonl").write_bytes(gzip.compress(b'{"id": 2}\n'))
    assert ids(f"{server.url}/packed") == [1, 2]


def test_files_with_no_version_are_shared_and_not_stale(server, tmp_path, cache_folder):
    server.etag = server.last_modified = False
    url = f"{server.url}/tree/top.jsonl"
    for value in (1, 1, 1, 2):
        write(tmp_path / "tree" / "top.jsonl", {"id": [value]})
        assert ids(url) == [value]
        assert FileDataset(url, reader=lambda path: open(path).readlines())[0][-3] == str(value)  # noqa: SIM115
    assert len(list(cache_folder.rglob("*.jsonl"))) == 1  # the new copy has replaced the old
    large = write(tmp_path / "large.jsonl", {"id": list(range(30_000))}).stat().st_size
    for _ in range(3):
        with pytest.warns(UserWarning, match=r"No ETag .*large\.jsonl"):
            assert len(FileDataset(f"{server.url}/large.jsonl")) == 30_000
    assert server.sent["large.jsonl"] == large + 3 * 65_536


@pytest.mark.parametrize(
    "url, public",
    [
        ("https://me:PW@h/a.csv", "https://h/a.csv"),
        ("https://TOKEN@h:8/a@b.csv", "https://h:8/a@b.csv"),
        ("https://me:P/W#@h/a.csv", "https://h/a.csv"),
        ("sftp://me:P@W@h/a.csv", "sftp://me@h/a.csv"),
        ("zip://a.csv::https://me:PW@h/a.zip?sig=S", "zip://a.csv::https://h/a.zip"),
        ("https://h/a?X-Amz-Date=1&versionId=2&X-Amz-Signature=S", "https://h/a?versionId=2"),
        ("https://h/a?AWSAccessKeyId=K&Expires=1&Signature=S", "https://h/a"),
        (
            "https://h/a?X-Goog-Credential=K&X-Goog-Signature=S&generation=1",
            "https://h/a?generation=1",
        ),
        ("https://h/a?Policy=P&Key-Pair-Id=K&Signature=S", "https://h/a"),
        ("https://h/a?sv=1&se=2&sp=r&skoid=3&sig=S&snapshot=4", "https://h/a?snapshot=4"),
        ("https://h/a.csv?token=T&download=true", "https://h/a.csv?download=true"),
        ("https://h/get?id=3&api_key=K&access_token=T", "https://h/get?id=3"),
        ("https://h/get?se=2&shard=1", None),
        ("abfs://container@account.dfs.core.windows.net/a.csv", None),
        ("github://owner:repository@main/a.csv", None),
        ("hf://datasets/a/b@main/a?.csv", None),
    ],
)
def test_what_is_secret_in_a_url(url, public):
    assert public_url(url) == (public or url)


def everything_said(error):
    while error:
        yield from (repr(error), str(error), repr(vars(error)))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {"trust_env": False}}])
def test_secrets_are_used_and_never_shown(server, tmp_path, cache_folder, options):
    login = "Basic " + base64.b64encode(b"me:DUMMY/PW").decode()
    server.allows = lambda r: r.headers["Authorization"] == login and "sig=DUMMY" in r.query

    def signed(path, signature="DUMMYSIG"):
        return f"{server.url.replace('://', '://me:DUMMY%2FPW@')}/{path}?sig={signature}"

    for signature in ("DUMMY1", "DUMMY2"):
        dataset = FileDataset(signed("tree/a", signature), storage_options=options)
        assert dataset.files == tuple(f"{server.url}/tree/{name}" for name in TREE[:3])
        assert dataset.locate(0) == (f"{server.url}/tree/a/1.jsonl", 0)
    assert len(list(cache_folder.rglob("*.rows"))) == 3
    assert not any(b"DUMMY" in path.read_bytes() for path in cache_folder.rglob("*.*"))
    for entry in cache_folder.rglob("*.rows"):
        entry.unlink()
    assert column(pickle.loads(pickle.dumps(dataset)), "id") == [0, 1, 2]

    for name in ("bad.jsonl", "bad.zip", "busy.jsonl", "odd/a.xlsx"):
        write(tmp_path / name, {"id": [1]})
    (tmp_path / "bad.jsonl").write_text("{")
    server.fail("busy.*", 503, math.inf)
    places = ["bad.jsonl", "busy.jsonl", "none.csv", "{a,b}.csv", "*.csv", "odd", "odd/a.xlsx"]
    urls = [*map(signed, places), signed("bad.jsonl", "WRONG-DUMMY"), signed("{0..9999999}")]
    urls += [f"zip://a.csv::{signed(name)}" for name in ("bad.zip", "busy.zip", "none.zip")]
    said = [repr(dataset), repr(find_files(signed("tree/a"), bool, options))]
    for url in urls:
        with pytest.raises((OSError, ValueError), match=server.url) as caught:
            FileDataset(url, storage_options={} if "::" in url else options)
        said += everything_said(caught.value)
    for name in ("odd/train/k=1/a.jsonl", "odd/test/k=2/a.jsonl"):
        write(tmp_path / name, {"id": [1]})
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        FileDataset(signed("odd"), storage_options=options)
    said += (own := [str(w.message) for w in warned if w.category is UserWarning])
    assert len(own) == 3 and [text for text in said if "DUMMY" in text] == []


@pytest.mark.parametrize("name, parameter", [("get", "id"), ("get", "key"), ("a.jsonl", "token")])
def test_a_query_may_tell_files_apart(server, name, parameter):
    for value, target in (("file-9", "a/1"), ("file-10", "a/2")):
        server.redirects[f"{name}?{parameter}={value}"] = f"/tree/{target}.jsonl"
    dataset = FileDataset(f"{server.url}/{name}?{parameter}=file-{{9..10}}", format="jsonl")
    assert column(dataset, "id") == [0, 1] and len(set(dataset.files)) == 2
    assert ("file-9" in dataset.files[0]) == (parameter == "id")


def test_one_file_with_two_signatures_is_taken_once(server):
    assert ids([f"{server.url}/tree/top.jsonl?sig={signature}" for signature in "ab"]) == [5]
