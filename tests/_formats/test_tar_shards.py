"""Tar shards: their headers as `tarfile` reads them, WebDataset's rules, and cutting them."""

import io
import tarfile

import numpy as np
import pytest
from files import write_tar
from hypothesis import given
from hypothesis import strategies as st

from liveloader import DataLoader, FileDataset
from liveloader._formats import outlines, shards
from liveloader._formats.source import Malformed, Parsing, SourceFile
from liveloader._formats.tar_headers import FILE, members_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])


def packed(members, **options):
    """A tar of members, each a name, a size and further attributes."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, size, attributes in members:
            info = tarfile.TarInfo(name)
            for key, value in {"size": size, **attributes}.items():
                setattr(info, key, value)
            archive.addfile(info, io.BytesIO(np.random.bytes(size)))
    return file.getvalue()


def named(*names):
    return [(name, name.encode()) for name in names]


_NAMES = st.lists(
    st.sampled_from(["a", "é.b", "\udcff", "x" * 60, " path=y"]), min_size=1, max_size=3
)
_ATTRIBUTES = st.sampled_from(
    [
        {},
        {"mtime": 0.5},
        {"type": tarfile.AREGTYPE},
        {"type": tarfile.CONTTYPE},
        {"type": b"V"},
        {"type": tarfile.DIRTYPE, "size": 0},
        {"type": tarfile.SYMTYPE, "size": 0, "linkname": "z" * 100},
    ]
)
_MEMBERS = st.tuples(_NAMES.map("/".join), st.sampled_from([0, 1, 512, 513]), _ATTRIBUTES)


@given(st.lists(_MEMBERS, max_size=4), FORMATS, st.sampled_from([{}, {"comment": "git"}]))
def test_headers_are_read_as_tarfile_reads_them(members, format, shared):
    if format == tarfile.USTAR_FORMAT:
        members = [(name, *rest) for name, *rest in members if len(name) < 160]
        members = [(n, size, {**more, "mtime": 0}) for n, size, more in members]
    data = packed(members, format=format, pax_headers=shared)
    if shared and format == tarfile.PAX_FORMAT and not members:
        return  # tarfile refuses what it wrote
    *ours, _ = members_of(memoryview(data))
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        wanted = [(m.name, m.isreg(), m.offset_data, m.offset_data + m.size) for m in archive]
    assert [(name.rstrip("/"), kind == FILE, a, b) for name, kind, _, a, b in ours] == wanted


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_of_over_8_gib(format):
    info = tarfile.TarInfo("a.mp4")
    info.size = 1 << 34
    members = members_of(memoryview(info.tobuf(format)))
    *_, start, stop = next(members)
    assert stop - start == 1 << 34
    with pytest.raises(Malformed, match="truncated"):
        next(members)


@given(st.integers(0, 511), st.integers(1, 255))
def test_damage_to_a_header_is_noticed(place, change):
    data = bytearray(packed([("a.x", 3, {}), ("b.x", 3, {})]))
    data[1024 + place] ^= change
    if not 148 <= place < 156:  # the sum has several spellings
        with pytest.raises(Malformed, match="damaged at byte 1,024"):
            list(members_of(memoryview(data)))


@pytest.mark.parametrize("name", ["a.tar", "b.tar.gz"])
def test_a_sample_is_a_run_of_members_with_one_name(tmp_path, name):
    members = named("./a/._1.jpg", "./a/1.JPG", "./a/1.seg.png", "__meta__/info.json", "./a/2.jpg")
    members += named("../../escape.jpg", "./a/1.jpg", "bad.jpg", "bad.__bad__")
    dataset = FileDataset(write_tar(tmp_path / name, members))
    assert list(dataset) == [
        {"__key__": "./a/1", "jpg": b"./a/1.JPG", "seg.png": b"./a/1.seg.png"},
        {"__key__": "./a/2", "jpg": b"./a/2.jpg"},
        {"__key__": "../../escape", "jpg": b"../../escape.jpg"},
        {"__key__": "./a/1", "jpg": b"./a/1.jpg"},
    ]
    assert next(iter(DataLoader(dataset, 4, collate_fn=list))) == list(dataset)
    assert not list(tmp_path.parent.parent.rglob("escape*"))


def test_a_sample_cannot_have_a_member_twice(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tar: .*'0.JPG' twice"):
        FileDataset(write_tar(tmp_path / "a.tar", named("0.jpg", "0.JPG")))


@pytest.mark.parametrize(
    ("names", "rows", "warning"),
    [
        (["clip 1.5s.wav", "clip 1.7s.wav", "x.wav"], 2, "'5s.wav', '7s.wav' in 'clip 1'"),
        (["a.rf.1f.jpg", "b.rf.e3.jpg"], 2, "'rf.1f.jpg' in 'a'"),
        ([f"img.{n}.jpg" for n in range(9)], 1, "'2.jpg' and 6 more in 'img'"),
        (["0.jpg", "1.jpg", "1.txt", "0.txt"], 3, "not next to each other.*'0'.*--sort=name"),
        (["README", "0.jpg"], 1, "without an extension.*'README'"),
    ],
)
def test_odd_names_are_named(tmp_path, names, rows, warning):
    with pytest.warns(UserWarning, match=rf"a\.tar: .*{warning}"):
        assert len(FileDataset(write_tar(tmp_path / "a.tar", named(*names)))) == rows


def test_usual_keys_with_dots_get_no_warning(tmp_path):
    names = named("0.rgb.png", "0.depth.png", "1.rgb.png", "2.rgb.png")
    assert len(FileDataset(write_tar(tmp_path / "a.tar", names))) == 3


def test_what_is_left_out_is_named(tmp_path):
    link = {"type": tarfile.LNKTYPE, "linkname": "0.jpg"}
    (tmp_path / "a.tar").write_bytes(packed([("0.jpg", 1, {}), ("1.jpg", 0, link)]))
    with pytest.warns(UserWarning, match="links.*'1.jpg'.*--hard-dereference"):
        assert len(FileDataset(tmp_path / "a.tar")) == 1
    (tmp_path / "b.tar").write_bytes(packed([("0.jpg", 1, {})]) * 2)
    with pytest.warns(UserWarning, match="after the end of the tar.*--concatenate"):
        assert len(FileDataset(tmp_path / "b.tar")) == 1
    sparse = {"pax_headers": {"GNU.sparse.major": "1", "GNU.sparse.name": "0.bin"}}
    (tmp_path / "c.tar").write_bytes(packed([("GNUSparseFile.1/0.bin", 1, sparse)]))
    with pytest.raises(ValueError, match=r"'0\.bin' is sparse"):
        FileDataset(tmp_path / "c.tar")


def source_of(data, **options):
    return SourceFile("", np.frombuffer(data, np.uint8), Parsing(**options), 1 << 30, [])


def samples_of(chunks):
    samples = []
    for chunk in chunks:
        own = [{} for _ in range(next(iter(chunk.values())).rows)]
        for (name,), cells in chunk.items():
            data, spans = cells.packed(cells.type.resolved())
            for sample, (start, stop) in zip(own, spans, strict=True):
                if start >= 0:
                    sample[name] = data[start:stop].tobytes()
        samples += own
    return samples


_SAMPLES = st.tuples(
    st.sampled_from(["a", "b", "c" * 120, "__m__/d"]),
    st.lists(st.sampled_from(["x", "y", "z.x"]), min_size=1, unique=True),
    st.integers(0, 600),
)


@given(st.lists(_SAMPLES, max_size=6), st.booleans(), st.integers(1, 6000), st.integers(1, 9))
def test_blocks_are_tars_with_the_same_rows(samples, is_gnu, size, spans):
    members = [
        (f"{key}{number % 2}.{extension}", length, {"mtime": 0 if is_gnu else 0.5})
        for number, (key, extensions, length) in enumerate(samples)
        for extension in extensions
        if key[0] != "_" or number == 0
    ]
    members = list({name: (name, *rest) for name, *rest in members}.values())
    data = packed(members, format=tarfile.GNU_FORMAT if is_gnu else tarfile.PAX_FORMAT)
    wanted = samples_of(shards.read_tar(source_of(data)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outlines, "BLOCK_BYTES", size)
        patch.setattr(shards, "_CHUNK_SPANS", spans)
        cuts, found, chosen = shards.cut_points(source_of(data)), [], []
        for rows, start, stop in cuts:
            own = samples_of(shards.read_tar(source_of(data[start:stop] + bytes(1024))))
            assert len(own) == rows > 0 and (rows == 1 or stop - start <= size)
            found += own
            block, source = outlines.Block(rows, (), 0), source_of(data[start:stop], columns=("Y",))
            chosen += samples_of(outlines.read_block("tar", block, source))
    assert found == wanted
    assert chosen == [{name: row[name] for name in row if name == "y"} for row in wanted]


def test_a_header_that_holds_for_all_members_keeps_them_in_one_block(monkeypatch):
    monkeypatch.setattr(outlines, "BLOCK_BYTES", 1)
    members = [(f"{n}.x", 5, {}) for n in range(3)]
    for shared, rows in [({"comment": "git"}, [1, 1, 1]), ({"size": "2"}, [3])]:
        cuts = shards.cut_points(source_of(packed(members, pax_headers=shared)))
        assert [cut[0] for cut in cuts] == rows
