"""An outline and its blocks give what reading the whole file gives, from few bytes."""

import decimal
import functools
import itertools
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from liveloader._formats import outlines
from liveloader._formats.column_types import RAGGED, joined
from liveloader._formats.outlines import Block, outline_of, read_block, rows_between
from liveloader._formats.readers import format_of, read_chunks
from liveloader._formats.source import Malformed, Parsing, SourceFile


class Served:
    """A file, with the ranges that were asked of it."""

    def __init__(self, path, block_bytes=outlines.BLOCK_BYTES, **options):
        self.path, self.data, self.requests = path, path.read_bytes(), []
        self.format, self.parsing = format_of(path.name), Parsing(**options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outlines, "BLOCK_BYTES", block_bytes)
            self.outline = outline_of(self.format, self._read, len(self.data), self.parsing)

    def _read(self, start, stop):
        assert 0 <= start < stop <= len(self.data)
        self.requests.append(stop - start)
        return self.data[start:stop]

    def _source(self, path, data):
        return SourceFile(path, np.frombuffer(data, np.uint8), self.parsing, 1 << 30, [])

    def whole(self):
        return list(read_chunks(self.format, self._source(str(self.path), self.data)))

    def part(self, block):
        ends = list(itertools.chain(*block.ranges))
        assert ends == sorted(set(ends)) and ends[-1] <= len(self.data)
        data = b"".join(self.data[start:stop] for start, stop in block.ranges)
        block = Block(*json.loads(json.dumps(block)))
        chunks = list(read_block(self.format, block, self._source("", data)))
        assert sum(next(iter(chunk.values())).rows for chunk in chunks) == block.rows > 0
        return chunks

    def check(self):
        whole = self.whole()
        parts = [chunk for block in self.outline.blocks for chunk in self.part(block)]
        assert repr(values_of(parts)) == repr(values_of(whole))
        wanted = types_of(whole)
        assert list(self.outline.types) == list(wanted)
        for name, kind in self.outline.types.items():
            if name in self.outline.guessed:
                kind = joined(kind, wanted[name])
                assert kind.resolved()[:2] == wanted[name].resolved()[:2]
            else:
                assert kind._replace(outlier="") == wanted[name]._replace(outlier="")


def values_of(chunks):
    return {
        name: [v for chunk in chunks for v in chunk[name].listed()] for name in types_of(chunks)
    }


def types_of(chunks):
    names = chunks[0] if chunks else ()
    return {name: functools.reduce(joined, (c[name].type for c in chunks)) for name in names}


_SMALL, _HUGE = st.integers(0, 9), st.sampled_from([0, 2**53, 2**53 + 1])
_PAIRS = st.lists(_SMALL, min_size=2, max_size=2)
_GRID = pa.fixed_shape_tensor(pa.int16(), (2, 1), permutation=[1, 0])
_COLUMNS = [
    *((kind, _SMALL) for kind in (pa.int8(), pa.uint16(), pa.float32(), pa.duration("ms"))),
    *((kind, _SMALL) for kind in (pa.date32(), pa.timestamp("us", "UTC"), pa.decimal128(5, 0))),
    (pa.int64(), _HUGE | _HUGE.map(int.__neg__)),
    (pa.uint64(), _HUGE | st.just(2**64 - 1)),
    (pa.bool_(), st.booleans()),
    (pa.null(), st.none()),
    (pa.decimal128(9, 2), _SMALL.map(lambda n: decimal.Decimal(n) / 4)),
    (pa.decimal128(20, 0), _HUGE),
    (pa.string(), st.sampled_from(["", "a", "é" * 50])),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("ab")),
    (pa.binary(2), st.binary(min_size=2, max_size=2)),
    (pa.list_(pa.int64()), st.lists(_HUGE, max_size=3)),
    (pa.list_(pa.int32()), st.lists(_SMALL | st.none(), min_size=1, max_size=3)),
    (pa.large_list(pa.float32()), _PAIRS),
    (pa.list_(pa.list_(pa.uint8(), 2)), st.lists(_PAIRS, min_size=1, max_size=2)),
    (pa.list_(pa.string()), st.lists(st.sampled_from("ab"), max_size=2)),
    (pa.map_(pa.string(), pa.int8()), st.lists(st.tuples(st.just("k"), _SMALL), max_size=1)),
    (
        pa.struct([("n", pa.int32()), ("in", pa.struct([("bytes", pa.binary())]))]),
        st.fixed_dictionaries({"n": _SMALL, "in": st.just({"bytes": b"\xff"}) | st.none()}),
    ),
]


@st.composite
def tables(draw):
    rows, columns = draw(st.integers(0, 8)), {}
    for number, (kind, values) in enumerate(draw(st.lists(st.sampled_from(_COLUMNS), max_size=4))):
        values = values | st.none() if draw(st.booleans()) else values
        columns[f"c{number}"] = pa.array(draw(st.lists(values, min_size=rows, max_size=rows)), kind)
    pairs = pa.array([[row, 1] for row in range(rows)], pa.list_(pa.int16(), 2))
    return pa.table(columns | {"pair": pairs, "grid": pa.ExtensionArray.from_storage(_GRID, pairs)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("outlines")


@given(tables(), st.data())
def test_parquet(folder, table, data):
    pq.write_table(
        table,
        folder / "a.parquet",
        row_group_size=data.draw(st.sampled_from([2, 3, 100])),
        use_dictionary=data.draw(st.booleans()),
        write_page_index=data.draw(st.booleans()),
    )
    names = st.lists(st.sampled_from(table.column_names), min_size=1, unique=True).map(tuple)
    size, columns = data.draw(st.sampled_from([1, 1000, 10**6])), data.draw(st.none() | names)
    file = Served(folder / "a.parquet", size, columns=columns)
    if file.outline is None:  # only lists leave a doubt, and only with a gap in them
        lists = [c for c in table.columns if pa.types.is_nested(c.type)]
        assert any("None" in repr(c.to_pylist()) for c in lists)
    else:
        file.check()


@pytest.mark.parametrize(
    ("lengths", "shape", "is_guess"),
    [
        ([2, 2, 2, 2], (2,), True),
        ([1, 3, 1, 3], (2,), True),
        ([1, 1, 3, 3], (RAGGED,), False),
        ([1, 2, 2, 2], (RAGGED,), False),
        ([0, 1, 1, 1], (RAGGED,), True),
    ],
)
def test_what_a_footer_tells_of_lists(tmp_path, lengths, shape, is_guess):
    table = pa.table({" x": [[1] * length for length in lengths]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    types, _, guessed = Served(tmp_path / "a.parquet").outline
    assert (types["x",].resolved()[:3], guessed) == (
        ("number", "int64", shape),
        (("x",),) * is_guess,
    )


def test_a_file_whose_types_are_not_told_has_no_outline(tmp_path):
    pq.write_table(pa.table({"n": [1], "x": [0.5]}), tmp_path / "a.parquet", write_statistics=False)
    assert Served(tmp_path / "a.parquet").outline is None
    Served(tmp_path / "a.parquet", columns=("x",)).check()
    pq.write_table(pa.table({"x": [[[1], [2]]]}), tmp_path / "b.parquet")
    np.save(tmp_path / "a.npy", np.zeros((2, 3), order="F"))
    np.save(tmp_path / "b.npy", np.zeros((2, 0)))
    (tmp_path / "a.csv").write_text("a\n1\n")
    for name in ("b.parquet", "a.npy", "b.npy", "a.csv"):
        assert Served(tmp_path / name).outline is None


def test_only_the_footer_and_the_chosen_columns_are_fetched(tmp_path):
    texts = [np.random.bytes(250).hex() for _ in range(2000)]
    table = pa.table({"text": texts, "x": np.random.rand(2000), "same": ["word" * 25] * 2000})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=500, compression="none")
    file = Served(tmp_path / "a.parquet", 700_000)
    assert len(file.requests) <= 2 and sum(file.requests) <= len(file.data) / 100
    assert [(block.rows, len(block.ranges)) for block in file.outline.blocks] == [
        (1000, 2),
        (1000, 1),
    ]
    assert file.outline.blocks[0].heap_bytes == pytest.approx(1000 * (500 + 100), rel=0.05)
    (block,) = Served(tmp_path / "a.parquet", columns=("x",)).outline.blocks
    assert sum(stop - start for start, stop in block.ranges) < len(file.data) / 30
    pq.write_table(table[:20], tmp_path / "a.parquet")
    assert len(requests := Served(tmp_path / "a.parquet").requests) <= 2 and sum(requests) < 4000


_DTYPES = ["u1", ">i4", "f2", "?", "c8", "U3", "S2", "M8[D]", [("n", "i2"), ("v", "f4", (2,))]]
_ROW_SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)


@settings(max_examples=50)
@given(st.sampled_from(_DTYPES), st.integers(0, 9), _ROW_SHAPES, st.integers(1, 100), st.data())
def test_npy(folder, dtype, rows, shape, size, data):
    values = np.arange(rows * np.prod(shape, dtype=int)).astype(dtype).reshape(rows, *shape)
    np.save(folder / "a.npy", values)
    columns = data.draw(st.sampled_from([None, ("v",)])) if values.dtype.names else None
    file = Served(folder / "a.npy", size, columns=columns)
    file.check()
    assert len(file.requests) == 1
    if rows:
        start = data.draw(st.integers(0, rows - 1))
        stop = data.draw(st.integers(start + 1, rows))
        found = values_of(file.part(rows_between(file.outline, start, stop)))
        assert repr(found) == repr({k: v[start:stop] for k, v in values_of(file.whole()).items()})


@pytest.mark.parametrize("header", [b"", struct.pack("<iii", 20240520, 1, 1000).ljust(1024, b"\0")])
def test_tokens_are_cut_anywhere(tmp_path, header):
    (tmp_path / "a.bin").write_bytes(header + np.arange(1000, dtype="<u2").tobytes())
    file = Served(tmp_path / "a.bin", 801, dtype="<u2")
    file.check()
    assert [block.rows for block in file.outline.blocks] == [400, 400, 200]
    assert values_of(file.part(rows_between(file.outline, 399, 402))) == {(): [399, 400, 401]}


_TENSORS = st.tuples(
    st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64]),
    _ROW_SHAPES,
)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from("abcdefghij"), _TENSORS, min_size=1), st.data())
def test_safetensors(folder, kinds, data):
    rows = data.draw(st.integers(0, 9))
    tensors = {k: (torch.rand(rows, *shape) * 9).to(dtype) for k, (dtype, shape) in kinds.items()}
    safetensors.torch.save_file(tensors | {"step": torch.tensor(3)}, folder / "a.safetensors")
    names = st.lists(st.sampled_from(sorted(kinds)), min_size=1, unique=True).map(tuple)
    columns = data.draw(st.none() | names)
    file = Served(folder / "a.safetensors", data.draw(st.integers(1, 500)), columns=columns)
    file.check()
    fetched = sum(stop - start for block in file.outline.blocks for start, stop in block.ranges)
    assert fetched == sum(tensors[name].nbytes for name in columns or tensors)
    assert len(file.requests) <= 2


@pytest.mark.parametrize("extension", ["npy", "safetensors", "parquet"])
def test_a_truncated_file_has_no_blocks(tmp_path, extension):
    path, values = tmp_path / f"a.{extension}", np.random.rand(1000)
    np.save(tmp_path / "a.npy", values)
    safetensors.torch.save_file({"x": torch.tensor(values)}, tmp_path / "a.safetensors")
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Malformed, match="truncated"):
        Served(path)
