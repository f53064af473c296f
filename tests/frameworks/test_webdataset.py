"""A tar shard's samples are those that WebDataset gives."""

import io
import tarfile

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from liveloader import FileDataset


def theirs(path):
    shard = webdataset.WebDataset(str(path), shardshuffle=False, empty_check=False)
    return [{k: v for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in shard]


_FOLDERS = ["", "./", "a/", "a.b/", "__meta__/", "a/__meta__/", "é" * 60 + "/"]
_STEMS = ["0", "1", "clip 1", "__x"]
_ENDINGS = ["", ".", ".jpg", ".JPG", ".txt", ".5s.wav", ".x__", ".__bad__", ".__key__"]
_KINDS = [tarfile.REGTYPE] * 6 + [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
_MEMBERS = st.tuples(st.sampled_from(_ENDINGS), st.sampled_from(_KINDS), st.binary(max_size=2))
_RUNS = st.tuples(
    st.sampled_from(_FOLDERS),
    st.sampled_from(_STEMS),
    st.lists(_MEMBERS, max_size=3, unique_by=lambda member: member[0]),
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(_RUNS, max_size=5), st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_any_names(tmp_path_factory, runs, format):
    path = tmp_path_factory.mktemp("shard") / "a.tar"
    with tarfile.open(path, "w", format=format) as archive:
        for folder, stem, members in runs:
            for ending, kind, data in members:
                info = tarfile.TarInfo(folder + stem + ending)
                info.type, info.size = kind, len(data) * (kind == tarfile.REGTYPE)
                archive.addfile(info, io.BytesIO(data))
    try:
        wanted = theirs(path)
    except ValueError as error:
        assert "duplicate file name" in str(error)
        with pytest.raises(ValueError, match="twice"):
            FileDataset(path)
    else:
        assert list(FileDataset(path)) == wanted


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("compress", [False, True])
def test_shards_that_webdataset_wrote(tmp_path, compress):
    with webdataset.TarWriter(str(tmp_path / "a.tar"), compress=compress) as writer:
        for number in range(20):
            sample = {"cls": number, "json": {"n": number}, "left.txt": "é" * number}
            writer.write({"__key__": f"part/{number % 10}", **sample})
    assert list(FileDataset(tmp_path / "a.tar")) == theirs(tmp_path / "a.tar")
    assert len(FileDataset(tmp_path / "a.tar")) == 20
