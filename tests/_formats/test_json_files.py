"""JSON files in each layout, and shards whose keys differ."""

import gzip
import itertools
import json
import math
import tracemalloc
import warnings

import pytest
from files import column, write
from hypothesis import given, settings
from hypothesis import strategies as st

from liveloader import FileDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = [
    {"id": 1, "text": 'a "b" \\ ]}, \U0001f600', "meta": {"tags": ["x"], "low": -math.inf}},
    {"id": 2, "text": "Zoë\n", "meta": None},
    {"id": 3, "text": "", "meta": {"ok": False, "at": 1.5e-10}},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def opened(text, name="a.json", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return FileDataset(tmp_path / name, **options)

    return opened


LAYOUTS = {
    "lines": lines(ROWS),
    "lines without a last ending": lines(ROWS).rstrip(),
    "array": json.dumps(ROWS),
    "indented array": "\n " + json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "from Windows": json.dumps(ROWS, indent=1).replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_rows(read, monkeypatch, layout, size):
    for name in ("json_files._READ", "lines._BLOCK"):
        monkeypatch.setattr(f"liveloader._formats.{name}", size)
    assert list(read(LAYOUTS[layout])) == ROWS


def test_compressed_named_otherwise_or_small(read):
    assert list(read(gzip.compress(json.dumps(ROWS).encode()), "a.json.gz")) == ROWS
    assert list(read(lines(ROWS), "part-0", format="json")) == ROWS
    assert list(read("# note\n" + json.dumps(ROWS), skip_lines=1)) == ROWS
    assert list(read(lines(ROWS[:1]))) == ROWS[:1]
    assert len(read("")) == len(read(" [ ]\n")) == len(read("\n")) == 0


COCO = {"info": {}, "images": [{"id": 1}], "annotations": [{"id": 1}, {"id": 2}]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(COCO), r"single JSON object.*'info'.*reader=.*\['annotations'\]"),
        (json.dumps(COCO, indent=1) + "\n", r"single JSON object.*\['annotations'\]"),
        (json.dumps({"rate": 0.1}, indent=2), "single JSON object.*'rate'.*narrow the glob"),
        ('{"a":{"0":1},"b":{"0":2}}', 'single JSON object.*orient="records"'),
        ('["a", "b"]', "line 1: it holds a string where an object should be.*reader="),
        ('[{"a": 1},\n{"a": 2}', "line 2: it is not valid JSON .*at the end of the file"),
        ('[{"a": 1},\n{"a": "cut', "line 2: it is not valid JSON .Unterminated string"),
        ('[{"a": 1},\n {"a": oops}, {"a": 100000}]', "line 2: it is not valid JSON .*column 8"),
        ('[{"a": 1},]', "line 1: it is not valid JSON .*column 11"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows the end of its array"),
        ('{"a": 1}\n{"a": \n{"a": 3}', "line 2: it is not valid JSON"),
        ('[\n{"a": ' + "[" * 70 + "]" * 70 + "}]", "line 2: .*nested more than 64"),
        (b'[\n{"a":\n"Zo\xeb"}]', "line 3: the byte 0xeb.*cp1252"),
        ("[{}, {}]", "all of its objects are empty"),
        ('// note\n[{"a": 1}]', "line 1: it is not valid JSON.*skip_lines="),
    ],
)
@pytest.mark.parametrize("size", [3, 1000])
def test_what_is_no_table_gets_its_cause(read, monkeypatch, text, message, size):
    monkeypatch.setattr("liveloader._formats.json_files._READ", size)
    with pytest.raises(ValueError, match=rf"a\.json.*{message}"):
        read(text)


@pytest.mark.parametrize("text", ['{"rate": 0.1}', json.dumps(COCO) + "\n"])
def test_one_object_on_one_line_may_be_a_row_or_not(read, text):
    with pytest.warns(UserWarning, match='single JSON object.*format="jsonl".*reader='):
        assert len(read(text)) == 1
    assert len(read(text, format="jsonl")) == 1


def test_an_array_named_as_lines_is_told_its_format(read):
    for indent in (None, 2):
        with pytest.raises(ValueError, match=r'line 1: .*format="json"'):
            read(json.dumps(ROWS, indent=indent), "a.jsonl")


def test_an_array_is_never_held_whole(read, tmp_path, monkeypatch):
    monkeypatch.setattr("liveloader._formats.lines._BLOCK", 100_000)
    read(json.dumps(ROWS))
    (tmp_path / "b.json").write_text(json.dumps([{"text": "x" * 10_000}] * 2000))
    tracemalloc.start()
    try:
        assert len(FileDataset(tmp_path / "b.json")) == 2000
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def shards(folder, *parts, extension="jsonl"):
    for number, rows in enumerate(parts):
        text = json.dumps(rows) if extension == "json" else lines(rows)
        (folder / f"{number}.{extension}").write_text(text)
    return folder


def described(dataset):
    return [sorted((key, repr(value)) for key, value in row.items()) for row in dataset]


_OPTIONAL = {
    "n": st.integers(0, 9),
    "flag": st.booleans(),
    "word": st.sampled_from("ab"),
    "tokens": st.lists(st.integers(0, 9), max_size=2),
    "meta": st.fixed_dictionaries({}, optional={"a": st.just(1), "b": st.just("x")}),
}
_SHARD = st.lists(st.fixed_dictionaries({"id": st.just(1)}, optional=_OPTIONAL), max_size=2)


@settings(max_examples=25)
@given(st.lists(_SHARD, min_size=2, max_size=3), st.sampled_from(["json", "jsonl"]), st.data())
def test_a_key_that_a_shard_lacks_is_as_one_that_rows_lack(tmp_path_factory, parts, kind, data):
    rows = list(itertools.chain(*parts))
    keys = sorted({"id"}.union(*rows))
    columns = data.draw(st.none() | st.lists(st.sampled_from(keys), min_size=1, unique=True))
    filled = [{key: row.get(key) for key in keys} for row in rows]
    whole = FileDataset(shards(tmp_path_factory.mktemp("whole"), filled), columns=columns)
    folder = shards(tmp_path_factory.mktemp("cut"), *parts, extension=kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(lacks is read as missing|has none of columns=)")
        cut = FileDataset(folder, columns=columns)
    assert len(cut) == len(rows) and described(cut) == described(whole)


@pytest.mark.parametrize("cache_size", [None, "100MB"])
@pytest.mark.parametrize("step", [1, -1])
def test_the_missing_values_of_an_optional_key(tmp_path, step, cache_size):
    parts = [{"id": 1}], [{"id": 2, "N": 5, "s": "x", "v": [1], "meta": {"a": 1}}]
    shards(tmp_path, *parts[::step])
    for options in ({}, {"columns": ["id", "n", "s", "v", "meta"], "text_columns": ["s"]}):
        lacking, having = list(FileDataset(tmp_path, cache_size=cache_size, **options))[::step]
        assert math.isnan(lacking.pop("N")) and lacking.pop("v").tolist() == []
        assert lacking == {"id": 1, "s": "", "meta": None}
        assert (having["N"], having["s"], having["meta"]) == (5, "x", {"a": 1})


def test_rows_before_the_first_with_a_chosen_key_are_kept(read, monkeypatch):
    monkeypatch.setattr("liveloader._formats.lines._BLOCK", 1)
    text = lines([{}, {"id": 1}, {"id": 2, "Late": "x"}])
    assert list(read(text, columns=["late"])) == [{"Late": ""}, {"Late": ""}, {"Late": "x"}]
    assert column(read(text), "Late") == ["", "", "x"]


def test_shards_of_other_data_are_no_shards_with_optional_keys(tmp_path):
    shards(tmp_path, [{"id": 1, "text": "a"}], [{"id": 2, "content": "b"}])
    with pytest.warns(UserWarning, match=r"0\.jsonl has .*'text'.*1\.jsonl has 'content'"):
        assert column(FileDataset(tmp_path), "text") == ["a", ""]
    assert column(FileDataset(tmp_path, columns=["id", "text"]), "text") == ["a", ""]
    with pytest.warns(UserWarning, match=r"1\.jsonl has none of columns=.*'content'"):
        assert column(FileDataset(tmp_path, columns=["text"]), "text") == ["a", ""]
    with pytest.raises(ValueError, match=r"0\.jsonl: it has no column 'txt'.*'id', 'text'"):
        FileDataset(tmp_path, columns=["id", "txt"])
    with pytest.raises(ValueError, match=r"0\.jsonl: it has no column 'txt'"):
        FileDataset(tmp_path, columns=["id", "txt"], text_columns=["txt"])
    with pytest.warns(UserWarning, match=r"0\.jsonl: it has none of columns=.*'id', 'text'"):
        FileDataset(tmp_path, columns=["txt"], text_columns=["txt"])

    shards(tmp_path, [{"id": 1, "text": "a"}], [{"rate": 0.1}])
    with pytest.raises(ValueError, match=r"1\.jsonl has no column 'id'.*'rate'.*glob"):
        FileDataset(tmp_path)


@pytest.mark.parametrize("name", ["+.csv", "z.csv", "z.parquet"])
def test_only_json_may_lack_a_column(tmp_path, name):
    shards(tmp_path, [{"id": 1, "text": "a"}])
    path = write(tmp_path / name, {"id": [2]})
    with pytest.raises(ValueError, match=rf"\{path.suffix} has no column 'text'"):
        FileDataset(tmp_path)
    write(path, {"id": [2], "text": ["b"], "more": ["c"]})
    assert sorted(column(FileDataset(tmp_path), "more")) == ["", "c"]


@pytest.mark.parametrize("size", [None, "1MB"])
def test_a_key_is_optional_also_where_format_names_the_files(tmp_path, size):
    (tmp_path / "0.log").write_text('{"a": 1, "b": "x"}\n')
    (tmp_path / "1.log").write_text('{"a": 2}\n')
    assert FileDataset(tmp_path, format="jsonl", cache_size=size)[1] == {"a": 2, "b": ""}
