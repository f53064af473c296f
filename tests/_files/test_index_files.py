"""`python -m liveloader index`, and `FileDataset(index=)`."""

import json
import shutil
import sys

import pytest
from files import column, write, write_parts, write_tar
from servers import FileServer

from liveloader import FileDataset
from liveloader.__main__ import main
from liveloader._formats import outlines

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Runs the command with a cache of its own, as on another machine."""

    def run(*words, output=tmp_path / "index.json", code=0):
        cache = "--cache-dir", tmp_path / "other-cache"
        arguments = "liveloader", "index", *words, "-o", output, *cache
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        assert main() == code
        return output

    return run


@pytest.fixture
def data(tmp_path):
    return write_parts(tmp_path / "data", [3, 0, 4, 5], "jsonl.gz")


def test_an_index_of_a_local_copy_spares_all_downloads(data, index, capsys):
    index(data, output=data / "index.json")
    assert capsys.readouterr().out == "Indexed 12 rows in 4 files.\n"
    assert str(data) not in (data / "index.json").read_text()
    with FileServer(data) as server:
        dataset = FileDataset(f"{server.url}/", index=f"{server.url}/index.json", columns=["id"])
        assert not any(server.sent[path] for path in server.sent if "part" in path)
        assert dataset[8] == {"id": 8}
        assert [path for path in +server.sent if "part" in path] == ["part-3.jsonl.gz"]


def test_without_one_remote_files_are_read_once_with_a_warning(data):
    with FileServer(data) as server:
        for _ in range(2):
            server.reset_counts()
            with pytest.warns(match="python -m liveloader index"):
                assert len(FileDataset(f"{server.url}/", cache_size="1MB")) == 12
        assert not any(server.sent[path] for path in server.sent if "part" in path)


def test_a_stale_index_is_noticed(data, index):
    path = index(data)
    write(data / "part-2.jsonl.gz", {"id": [70], "label": [0], "x": [[0.0, 1.0]]})
    write(data / "part-9.jsonl.gz", {"id": [90], "label": [0], "x": [[0.0, 1.0]]})
    with pytest.warns(match=r"stale: 2 files .*part-2.jsonl.gz"):
        assert column(FileDataset(data, index=path), "id") == [0, 1, 2, 70, 7, 8, 9, 10, 11, 90]
    path = index(data)
    (data / "part-2.jsonl.gz").unlink()
    with pytest.warns(match=r"lists 1 files that are not in this dataset, such as part-2"):
        FileDataset(data, index=path)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ("x\n1\n2\n3\n", "3 rows were read where 2"),
        ("x\n1.5\n2\n", "float64"),
        ("y\n11\n22\n", "'y'"),
    ],
)
def test_a_copy_of_the_same_size_is_checked_when_it_is_fetched(tmp_path, index, changed, cause):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "0.csv").write_text("x\n11\n22\n")
    path, copy = index(tmp_path / "a"), shutil.copytree(tmp_path / "a", tmp_path / "b")
    (copy / "0.csv").write_text(changed)
    with pytest.raises(ValueError, match=rf"0.csv: .*{cause}.*liveloader index"):
        FileDataset(copy, index=path)[0]


def test_a_large_tar_is_fetched_in_parts(tmp_path, index, monkeypatch):
    monkeypatch.setattr(outlines, "BLOCK_BYTES", 8192)
    (data := tmp_path / "data").mkdir()
    members = {f"{n}.{kind}": b"%d" % n * 300 for n in range(40) for kind in ("a", "b")}
    write_tar(data / "0.tar", {**members, "39.c": b"rare"})
    dataset = FileDataset(data, index=index(data), cache_size=40_000)
    assert (data / "0.tar").stat().st_size > 80_000
    assert list(dataset) == list(FileDataset(data))
    dataset = FileDataset(data, index=index(data), cache_size=40_000, columns=["a", "c"])
    assert list(dataset) == list(FileDataset(data, columns=["a", "c"]))


def test_an_index_gives_the_types_that_footers_do_not_tell(tmp_path, index):
    write(tmp_path / "data" / "0.parquet", {"x": [[1, 2], [3, 4]]})
    write(tmp_path / "data" / "1.parquet", {"x": [[1], [2, 3, 4]]})
    with pytest.raises(ValueError, match=r"1.parquet: column 'x'.*liveloader index"):
        FileDataset(tmp_path / "data", cache_size="1MB")[2]
    dataset = FileDataset(tmp_path / "data", index=index(tmp_path / "data"))
    assert column(dataset, "x") == [[1, 2], [3, 4], [1], [2, 3, 4]]


def test_options_must_be_the_same(tmp_path, index):
    (tmp_path / "a.csv").write_text("1|007\n2|008\n")
    path = index(tmp_path / "a.csv", "--names", "n", "code", "--delimiter", "|")
    options = {"names": ["n", "code"], "delimiter": "|"}
    assert FileDataset(tmp_path / "a.csv", index=path, **options)[1] == {"n": 2, "code": "008"}
    with pytest.raises(ValueError, match=r"written with delimiter='\|'.*made without delimiter="):
        FileDataset(tmp_path / "a.csv", index=path, names=["n", "code"])
    with pytest.raises(ValueError, match="no column 'm'"):
        FileDataset(tmp_path / "a.csv", index=path, columns=["n", "m"], **options)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "not whole JSON"),
        (lambda text: '{"chunks": []}', "not an index"),
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "Upgrade"),
        (lambda text: text.replace('"rows": 3', '"rows": -3'), "damaged: -3 is no count"),
        (lambda text: text.replace('"int64"', '"object"'), "damaged"),
        (lambda text: text.replace('"cuts"', '"x"'), "lacks 'cuts'"),
        (lambda text: text.replace("part-", "shard-"), "of other files"),
    ],
)
def test_a_bad_index_is_refused(data, index, damage, cause):
    path = index(data)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        FileDataset(data, index=path)


def test_the_command_explains_a_failure_and_overwrites_no_data(data, index, tmp_path, capsys):
    assert not index(tmp_path / "none", code=2).exists()
    assert "No file matches" in capsys.readouterr().err
    before = (data / "part-0.jsonl.gz").read_bytes()
    assert index(data, output=data / "part-0.jsonl.gz", code=2).read_bytes() == before
    with pytest.raises(FileNotFoundError, match="index= names no file"):
        FileDataset(data, index=tmp_path / "none.json")


def test_names_that_a_link_escapes(tmp_path, index):
    for number, name in enumerate(["year=1/a b.jsonl", "year=2/é%20.jsonl"]):
        write(tmp_path / "data" / name, {"id": [number]})
    options = {"partitioning": "hive"}
    with FileServer(tmp_path / "data") as server:
        places = tmp_path / "data", f"{server.url}/"
        for written, read in (places, places[::-1]):
            path = index(written, "--partitioning", "hive")
            rows = list(FileDataset(read, index=path, **options))
            assert rows == [{"id": 0, "year": 1}, {"id": 1, "year": 2}]
