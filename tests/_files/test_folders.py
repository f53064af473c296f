"""What a folder or a pattern stands for, and what is said about it."""

import os
import shutil
import subprocess
import warnings

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from files import column, write
from servers import FileServer

from liveloader import FileDataset
from liveloader._files.braces import expand_braces
from liveloader._files.finding import find_files
from liveloader._formats.readers import format_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["local", "HTTP"])
def root(request, tmp_path):
    if request.param == "local":
        yield str(tmp_path)
    else:
        with FileServer(tmp_path) as server:
            yield server.url


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found(root, *patterns):
    """The names that are found, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        places = [f"{root}/{pattern}" for pattern in patterns or [""]]
        files = find_files(places, lambda name: format_of(name) not in (None, "bin"), {})
    names = " ".join(file.path.removeprefix(f"{root}/") for file in files)
    return names, [str(w.message) for w in caught if w.category is UserWarning]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the reference")
def test_braces_expand_as_in_bash():
    patterns = (
        "s-{000..011}.tar {8..11} {08..100} {3..1} {-2..2} {-02..2} {0..10..5} {9..0..4} {a..d} "
        "{a,b}{1..2} x{,y} {a,{b,c{1..2}}}z {a} {} {a,b a,b} {{a,b} {x{1,2}} {1..a} {1..} {0..0}"
    )
    patterns = patterns.split()
    script = "\n".join(f"echo {pattern}" for pattern in patterns)
    wanted = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout
    assert [" ".join(expand_braces(pattern)) for pattern in patterns] == wanted.splitlines()


@pytest.mark.parametrize("pattern", ["{0..99999999999}", "{0..999}" * 3, "{a,b}" * 30])
def test_braces_have_a_limit(tmp_path, pattern):
    with pytest.raises(ValueError, match="more than 1,000,000 names"):
        FileDataset(tmp_path / pattern)


def test_braces_with_globs_and_within_names(tmp_path):
    touch(tmp_path, "s-08.tar s-09.tar s-10.tar a.csv b.tsv {a,b}/c.csv")
    assert found(tmp_path, "s-{09..10}.tar", "*.{csv,tsv}") == ("a.csv b.tsv s-09.tar s-10.tar", [])
    assert found(tmp_path, "{a,b}/*.csv") == ("{a,b}/c.csv", [])
    with pytest.raises(FileNotFoundError, match=r"s-11\.tar', which is among the 4 of .*\.\.11\}"):
        found(tmp_path, "s-{08..11}.tar")


SIDE_FILES = (
    "README.md LICENSE LICENSE.txt SHA256SUMS a.tar.md5 _SUCCESS .a.crc dataset_info.json "
    "index.json config.json tokenizer_config.json model.safetensors pytorch_model.bin make.py "
    "model-00001-of-00002.safetensors model.safetensors.index.json adapter_model.safetensors"
)


@pytest.mark.parametrize(
    "data, quiet, left_out",
    [
        ("a.csv", "state.json 00000_stats.json", ""),
        ("a.csv.gz", "", "b.json"),
        ("sub/a.parquet", "", "b.json.gz b.jsonl.zst b.safetensors"),
        ("a.npy", "", "_b.npy b.jpg"),
        ("a.tar", "", "b.tzst tokens.bin"),
        ("a.jsonl.zst b.jsonl.zst", "metadata.json", "labels.json"),
        ("a.safetensors", "state.json", "labels.json"),
        ("a.json b.json.gz verdict.json", "", "state.json"),
    ],
)
def test_what_a_folder_gives(tmp_path, root, data, quiet, left_out):
    touch(tmp_path, f"{data} {quiet} {left_out} {SIDE_FILES}")
    names, said = found(root)
    assert names == data and len(said) == bool(left_out)
    assert all(f"{name} in {root}" in said[0] for name in left_out.split())
    assert not left_out or f"leaves out {len(left_out.split())} file" in said[0]


def test_several_folders_get_one_warning(tmp_path):
    touch(tmp_path, "a/1.csv a/1.xlsx a/2.xlsx b/1.csv b/1.orc b/2.avro")
    (said,) = found(tmp_path, "a", "b")[1]
    assert "4 files" in said and "1 more" in said and "Give a glob" in said


def test_a_glob_or_a_name_gets_what_a_folder_leaves_out(tmp_path):
    touch(tmp_path, "a.csv b.json state.json dataset_info.json only/model.safetensors")
    assert found(tmp_path, "*.json") == ("b.json state.json", [])
    assert found(tmp_path, "dataset_info.json", "only/*")[0] == (
        "dataset_info.json only/model.safetensors"
    )
    with pytest.raises(FileNotFoundError, match=r"only such as model\.safetensors"):
        found(tmp_path, "only")


def test_a_readme_among_text_files_is_read_with_a_warning(tmp_path):
    touch(tmp_path, "a.txt README.txt")
    names, (said,) = found(tmp_path)
    assert names == "a.txt README.txt" and "README.txt as data" in said


def test_a_folder_that_a_glob_may_not_read_is_named(tmp_path, monkeypatch):
    touch(tmp_path, "a/1.csv locked/1.csv")
    locked, scandir, access = str(tmp_path / "locked"), os.scandir, os.access
    # Permissions do not bind root, who often runs tests.
    monkeypatch.setattr(os, "scandir", lambda path: scandir(path + "-no" * (path == locked)))
    monkeypatch.setattr(os, "access", lambda path, mode: path != locked and access(path, mode))
    names, (said,) = found(tmp_path, "*/*.csv")
    assert names == "a/1.csv" and "locked" in said
    with pytest.raises(PermissionError, match="locked may not be listed"):
        found(tmp_path, "l*/*.csv")


@pytest.mark.parametrize(
    "kind, log, folder",
    [
        ("Delta", "_delta_log/00000000000000000000.json", "year=2024"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
        ("Iceberg", "metadata/v1.metadata.json", "data"),
    ],
)
def test_a_table_with_a_log_is_refused(tmp_path, root, kind, log, folder):
    touch(tmp_path / "lake" / "t", f"{log} {folder}/a.parquet")
    touch(tmp_path / "lake", "plain/data/a.parquet plain/metadata/notes.md")
    for pattern in ("", "t", f"t/{folder}", f"t/{folder}/*.parquet", "t/**/*.parquet", "*"):
        with pytest.raises(ValueError, match=f"{kind} table.*Pass a list of its current files"):
            found(root, f"lake/{pattern}")
    for given in (f"lake/t/{folder}/a.parquet", "lake/plain/data"):
        assert found(root, given)[0].startswith(given)


@pytest.mark.parametrize(
    "names, is_split",
    [
        ("train/a.csv test/a.csv", True),
        ("en/train.csv en/Validation.csv", True),
        ("data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet", True),
        ("easy-00000-of-00001.parquet hard-00000-of-00001.parquet", True),
        ("dataset_dict.json easy/data-00000-of-00001.arrow hard/data-00000-of-00001.arrow", True),
        ("train_test_split/mnist_train.npy train_test_split/mnist_val.npy", True),
        ("train/a.csv train/test_tube.csv", False),
        ("en/train-00000-of-00001.parquet de/train-00000-of-00001.parquet", False),
        ("latest.csv values.csv training.csv device.csv", False),
    ],
)
def test_several_splits_warn(tmp_path, root, names, is_split):
    touch(tmp_path, names)
    data = [name for name in names.split() if not name.endswith(".json")]
    for pattern in ("", f"**/*.{data[0].rpartition('.')[2]}"):
        files, said = found(root, pattern)
        assert sorted(files.split()) == sorted(data)
        is_seen = is_split and not (pattern and "dataset_dict" in names)
        assert ["several splits" in text and "train*" in text for text in said] == [True] * is_seen
    assert found(root, *data)[1] == []


def test_hive_columns_are_pyarrows(tmp_path, root):
    columns = {
        "year": [2024, -5, 2024, 7],
        "city": ["a/b=c", "São 100%", None, "12"],
        "x": [0, 1, 2, 3],
    }
    pq.write_to_dataset(pa.table(columns), tmp_path / "t", partition_cols=["year", "city"])
    wanted = pyarrow.dataset.dataset(tmp_path / "t", partitioning="hive").to_table().sort_by("x")
    assert wanted.to_pydict() == columns
    rows = [{**row, "city": row["city"] or ""} for row in wanted.to_pylist()]
    paths = FileDataset(f"{root}/t", partitioning="hive").files
    for given in (f"{root}/t", f"{root}/t/*/*/*.parquet", paths):
        assert sorted(FileDataset(given, partitioning="hive"), key=lambda row: row["x"]) == rows
        with pytest.warns(UserWarning, match="columns 'year', 'city' .*partitioning=.hive."):
            assert list(FileDataset(given)[0]) == ["x"]


def test_the_types_of_hive_columns(tmp_path):
    folder = tmp_path / "lr=0.1" / "runs"
    null = "__HIVE_DEFAULT_PARTITION__"
    for name in ("zip=007/n=1/big=1", f"zip=12/n={null}/big={2**63}", "ZIP=13/extra=x"):
        write(folder / name / "a.csv", {"x": [1]})
    dataset = FileDataset(folder, partitioning="hive")
    assert list(dataset[0]) == ["x", "zip", "n", "big", "extra"]
    assert column(dataset, "zip") == ["007", "12", "13"]
    assert str(column(dataset, "n")) == "[1.0, nan, nan]"
    assert column(dataset, "big") == ["1", str(2**63), ""]
    assert column(dataset, "extra") == ["", "", "x"]
    assert column(FileDataset(folder / "zip=12", partitioning="hive"), "zip") == [12]


def test_folders_that_name_no_column(tmp_path):
    path = write(tmp_path / "lr=0.1" / "a.csv", {"x": [1]})
    assert list(FileDataset(path.parent)) == list(FileDataset(path)) == [{"x": 1}]
    with pytest.raises(ValueError, match=r"no file lies in one, such as .*b\.csv"):
        FileDataset(write(tmp_path / "b.csv", {"x": [1]}), partitioning="hive")
    with pytest.raises(ValueError, match='partitioning should be "hive"'):
        FileDataset(path, partitioning="directory")
