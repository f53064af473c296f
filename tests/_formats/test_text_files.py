"""Text files as people save them."""

import csv
import io
import math
import re

import pytest
import torch
from files import column
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

from liveloader import DataLoader, FileDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'id,name,price\n1,Zoë,1.5\n2,"two\nlines, ""quoted""",20\n3,null,-0.25\n'
ROWS = [
    {"id": 1, "name": "Zoë", "price": 1.5},
    {"id": 2, "name": 'two\nlines, "quoted"', "price": 20.0},
    {"id": 3, "name": "null", "price": -0.25},
]
EUROPEAN = 'id;name;price\n1;Zoë;1,5\n2;"two\nlines, ""quoted""";20\n3;null;-0,25\n'


@pytest.fixture(params=["whole", "line by line"])
def read(request, tmp_path, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr("liveloader._formats.lines._BLOCK", 1)

    def opened(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return FileDataset(tmp_path / name, **options)

    return opened


def cells(read, *values, **options):
    text = "n,v\n" + "".join(f'{n},"{value}"\n' for n, value in enumerate(values))
    return column(read(text, **options), "v")


SAVED = {
    "clean": CLEAN,
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line feed": CLEAN.rstrip(),
    "semicolons": EUROPEAN,
    "semicolons with points": EUROPEAN.replace("1,5", "1.5").replace("0,25", "0.25"),
    "tabs": EUROPEAN.replace("1,5", "1.5").replace("0,25", "0.25").replace(";", "\t"),
    "excel's hint": "sep=;\n" + EUROPEAN,
    "title": "Prices for 2024\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "title with a comma": "Prices, in euros\n" + EUROPEAN,
    "metadata": "Report\nExported,2024-01-02\n\n" + CLEAN,
    "empty rows": "\n\n" + CLEAN.replace("\n1", "\n\n,,\n1").replace("\n3", "\n  \n3") + "\n\n",
    "spaces in the header": CLEAN.replace("id,name,price", " id , name,price\xa0"),
    "spaces after commas": re.sub(",(?! )", ", ", CLEAN),
    "spaces except before quotes": re.sub(',(?![ "])', ", ", CLEAN),
    "spaces around numbers": CLEAN.replace("1.5", " 1.5 "),
    "trailing commas": re.sub("(?<!two)\n", ",\n", CLEAN),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("how", SAVED)
def test_it_reads_like_a_clean_one(read, how):
    assert_same(list(read(SAVED[how], "A.CSV")), ROWS)


SETTLED = [
    (CLEAN.encode("cp1252"), r'line 2: .*0xeb.*encoding="cp1252"', {"encoding": "cp1252"}),
    (CLEAN.encode("utf-16-le"), 'encoding="utf-16-le"', {"encoding": "utf-16-le"}),
    (CLEAN.partition("\n")[2], "line 1: .*names=", {"names": ["id", "name", "price"]}),
    ("Exported,today\n" + CLEAN, "line 1: .*skip_lines=", {"skip_lines": 1}),
]


@pytest.mark.parametrize(("content", "message", "options"), SETTLED)
def test_an_ambiguous_file_names_the_option(read, content, message, options):
    with pytest.raises(ValueError, match=rf"a\.csv.*{message}"):
        read(content)
    assert_same(list(read(content, **options)), ROWS)


@pytest.mark.parametrize(
    "text",
    [
        "genres\nAction|Comedy\nDrama|Romance\nWar|Crime\n",
        "name,,\nbob,red,tall\nann,blue,short\n",
        "Glossary, March\n\nword,meaning\ncat,pet\n",
        ",Sales report\nname,qty\na,1\nb,2\n",
        "name,price\n,EUR\na,1\nb,2\n",
        "a.jpg,true\nb.jpg,false\n",
        "2024-01-01,bob\n2024-01-02,ann\n",
        "1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n",
        "bob,1990\nann,1985\ncid,7\n",
        "bob,1990,1995\nann,1985,1999\n",
        "bob,1990\n",
        "apple,12\npear,1990\n",
        "Report,2024\nname,price\na,1\n",
    ],
)
def test_a_doubtful_header_is_never_guessed(read, text):
    with pytest.raises(ValueError, match=r"line 1: .*skip_lines=.*names=.*delimiter="):
        read(text)


WITH_YEARS = [
    "region,2018\nNorth,up\nSouth,down\n",
    "country,2018\nChad,54.2\nPeru,76.5\n",
    "id,2018\n1,20\n2,30\n",
    "country,2018,2019\nChad,1950,2001\nPeru,7,8\n" + "Mali,2000,5\n" * 9,
    "2020,2015,2010\n1,2,3\n4,5,6\n",
    "city,2020-01-31,2020-02-29\nOslo,1,2\n",
    "name,name,name.1,name,Name\na,b,c,d,e\n",
]


@pytest.mark.parametrize("text", WITH_YEARS)
def test_a_header_may_hold_years_and_repeats_as_in_pandas(read, text):
    pandas = pytest.importorskip("pandas")
    assert list(read(text)) == pandas.read_csv(io.StringIO(text)).to_dict("records")


@pytest.mark.parametrize("title", ["GDP\n", "GDP\n\n", "Source,World Bank,2024 edition\n\n"])
def test_a_title_above_years(read, title):
    dataset = read(title + "country,2018,2019\nChad,1,2\nPeru,3,4\n")
    assert [*dataset[0].items(), len(dataset)] == [("country", "Chad"), ("2018", 1), ("2019", 2), 2]


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_data_that_looks_like_years_stays_data(read, gap):
    dataset = read(gap.join(["name,x,y", "a,2000,2005", "b,1,2", "c,3,4", "d,5,6"]))
    assert column(dataset, "x") == [2000, 1, 3, 5]


def test_a_failed_number_in_the_first_row_is_no_second_header(read):
    assert column(read("name,v\na,inf\nb,1\nc,2\n"), "v") == [math.inf, 1, 2]
    assert column(read("name,v\na,#DIV/0!\nb,1\nc,2\n", missing=["#DIV/0!"]), "v")[1:] == [1, 2]


def test_one_year_above_integers_could_be_data(read):
    text = "apple,2000\npear,350\n"
    with pytest.warns(UserWarning, match=r"a\.csv: the row .*'2000'.*skip_lines=0.*names="):
        assert list(read(text)) == [{"apple": "pear", "2000": 350}]
    assert len(read(text, skip_lines=0)) == 1
    assert len(read(text, names=["fruit", "price"])) == 2


@pytest.mark.parametrize(
    "text",
    [
        'path\tsentence\na.mp3\t"Come in\nb.mp3\tIt rains, still\nc.mp3\tNot now."\nd.mp3\tBye\n',
        'text\tlabel\n"Come in\t1\nIt rains\t0\nNot now."\t1\nBye\t0\n',
        'n,size,m\n1,"tall,1\n2,short,\n3,6 feet 2",3\n4,wide,4\n',
    ],
)
def test_quotes_that_swallow_rows_are_pointed_out(read, text):
    for _ in ("decoded", "from the cache"):
        with pytest.warns(UserWarning, match=r"a\.csv: quotes join lines 2 to 4.*quoted=False"):
            assert len(read(text)) == 2
    assert len(read(text, quoted=False)) == 4


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "cell",
    [
        "Dear Bob,\nhello, and welcome.\nYes, really.",
        "1 Main St\nSpringfield,IL",
        "def f():\n\tx = 1\n\treturn x",
        'He said "no"\n2\t"yes"',
        "one\n\ntwo\n",
    ],
)
def test_cells_of_several_lines_are_no_doubt(read, cell, delimiter):
    for rows in ([["n", "v"], [1, cell], [2, "x"]], [["v", "n"], [cell, 1], ["x", 2]]):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
        assert column(read(text.getvalue()), "v") == [cell, "x"]


def test_one_encoding_serves_a_mixed_folder(read, tmp_path):
    read(CLEAN, "1.csv")
    (tmp_path / "2.csv").write_bytes(CLEAN.encode("cp1252"))
    assert list(FileDataset(tmp_path, encoding="cp1252")) == ROWS * 2


def test_a_thousand_is_never_guessed(read):
    for mark in ",.":
        text = f"a;b\n1;1{mark}234\n"
        with pytest.raises(ValueError, match=f"line 2: '1{mark}234'.*decimal=.*thousands="):
            read(text)
        assert read(text, decimal=mark)[0]["b"] == 1.234
        assert read(text, thousands=mark)[0]["b"] == 1234
    assert list(read("a;b\n0,5;1,234\n")) == [{"a": 0.5, "b": 1.234}]
    with pytest.warns(UserWarning, match="'1.234' on line 2.*thousands="):
        assert list(read("a;b\n0,5;1.234\n")) == [{"a": 0.5, "b": "1.234"}]
    assert cells(read, "1,234,567.5", "12", thousands=",") == [1234567.5, 12]
    with pytest.raises(ValueError, match="delimiter="):
        read("price, EUR;n\n1,5;3\n")


@pytest.mark.parametrize(
    "values",
    [
        ["007", "12"],
        ["12", "007", ""],
        ["null", "None", "word", "NA", ""],
        ["NA", "NA"],
        ["2024-01-02", "2024-01-03T10:00:00"],
        ["01/02/2024", "12:30"],
        ["+15551234567", "+15551234568"],
        ["0x1F", "1_000", "12e345"],
        [" padded ", "word"],
    ],
)
def test_text_stays_text(read, values):
    assert cells(read, *values) == values


def test_numbers_are_exact(read):
    assert_same(cells(read, 1234567890123456789, "-1", "+2"), [1234567890123456789, -1, 2])
    assert_same(cells(read, "1", ".5", "1e3", "-inf", "0.1"), [1.0, 0.5, 1000.0, -math.inf, 0.1])
    assert_same(cells(read, "TRUE", "false"), [True, False])
    assert (
        repr(cells(read, "", "1", "NA", "null", "?", missing=["?"])) == "[nan, 1.0, nan, nan, nan]"
    )
    (batch,) = DataLoader(read(CLEAN), 3)
    assert (batch["id"].dtype, batch["price"].dtype) == (torch.int64, torch.float64)


@pytest.mark.parametrize("other", ["", "0.50", "9999999999999999999"])
def test_integers_that_a_float_would_round_become_text(read, other):
    values = ["1234567890123456789", other]
    with pytest.warns(UserWarning, match=r"'v' is text.*a\.csv.*lose digits"):
        assert cells(read, *values) == values
    assert cells(read, *values, text_columns=["V"]) == values


def test_a_stray_word_among_numbers_is_pointed_out(read):
    for _ in ("decoded", "from the cache"):
        with pytest.warns(UserWarning, match=r"a\.csv has 'oops' on line 4.*missing="):
            assert cells(read, "1.50", "2", "oops") == ["1.50", "2", "oops"]


def test_codes_keep_their_spelling_in_all_files(read, tmp_path):
    read("zip,n\n10115,1\n,2\n", "1.csv")
    read("zip,n\n01067,1\n", "2.csv")
    assert column(FileDataset(tmp_path), "zip") == ["10115", "", "01067"]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("4,short", "2 cells"),
        ("4,long,1,2", "4 cells"),
        ('4,x,"open\n5,y,1', "never closed"),
        ('4,"Hello" he said,1', "quoted=False"),
        ('4,"open,1\n5,x,shut"', "2 cells.*Quotes join 2 lines.*quoted=False"),
        ("4,stray\rreturn,1\n5,x,1", "2 cells.*carriage return"),
    ],
)
def test_a_malformed_line_has_its_number(read, last, message):
    with pytest.raises(ValueError, match=rf"a\.csv, line 8: .*{message}"):
        read(f"Title\n{CLEAN}\n{last}\n")


def test_small_and_odd_tables(read):
    assert len(read("")) == len(read("\n\n")) == len(read("a,b\n")) == 0
    assert column(read('a\n"x, y"\n""\n\nz\n'), "a") == ["x, y", "", "z"]
    assert list(read(",a\n0,x\n")) == [{"column_0": 0, "a": "x"}]
    assert list(read("0,1,2\n5,6,7\n")) == [{"0": 5, "1": 6, "2": 7}]
    assert list(read("x,X\n1,2\n")) == [{"x": 1, "X": 2}]
    assert list(read("name,2024\nx,2\n", skip_lines=0)) == [{"name": "x", "2024": 2}]
    assert read('a\tb\n"Hi" he said\t1\n', "a.tsv", quoted=False)[0]["a"] == '"Hi" he said'
    assert list(read("1  2\n", "u.data", format="csv", delimiter=" ", names=["a", "b"])) == [
        {"a": 1, "b": 2}
    ]
    assert list(read("Sales, March\n\nname,n\nx,2\n")) == [{"name": "x", "n": 2}]
    assert read('a,b\n"say \\"hi\\"",1\n', escape="\\")[0]["a"] == 'say "hi"'
    assert list(read("a,a \n1,2\n")) == [{"a": 1, "a.1": 2}]
    assert list(read(",column_0\n1,2\n", columns=["column_0.1"])) == [{"column_0.1": 2}]
    with pytest.raises(ValueError, match="two columns are named 'a'"):
        read("1,2\n", names=["a", "a"])
    with pytest.raises(ValueError, match=r"blank lines\. Pass skip_lines="):
        read("\n" * 70_000 + CLEAN)


_WORDS = st.text('ab é,;|\t"\n', max_size=4).map("w{}".format)


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(_WORDS, st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), _WORDS),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_what_python_writes_comes_back(tmp_path_factory, rows, delimiter):
    text, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "a.csv"
    csv.writer(text, delimiter=delimiter).writerows([list("abcd"), *rows])
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.values()) for row in FileDataset(path, decimal=".")] == rows


def test_lines(read):
    text = "\ufeffone\r\n\r\n 007 \u2028x\nlast"
    assert list(read(text, "a.txt")) == ["one", " 007 \u2028x", "last"]
    kept = read(text.encode("utf-16-le"), "a.txt", keep_blank_lines=True)
    assert list(DataLoader(kept, 4)) == [["one", "", " 007 \u2028x", "last"]]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
def test_a_stray_carriage_return_keeps_parallel_lines_in_step(read, ending):
    lines = ["one", "two", "", "four"]
    assert list(read(ending.join(lines), "a.txt", keep_blank_lines=True)) == lines
    lines[1] = "two\rmore"
    with pytest.warns(UserWarning, match=r"a\.txt: a carriage return inside line 2 is kept"):
        assert list(read(ending.join(lines), "a.txt", keep_blank_lines=True)) == lines


def test_carriage_returns_end_lines_where_they_are_the_rule(read):
    assert list(read("title\rone\rtwo\r", "a.txt", skip_lines=1)) == ["one", "two"]
    with pytest.warns(UserWarning, match="carriage return alone"):
        assert list(read("one\rtwo\rthree\n", "a.txt")) == ["one", "two", "three"]
    with pytest.warns(UserWarning, match="carriage return alone"):
        assert column(read("text\none\rmore\ntwo\n"), "text") == ["one", "more", "two"]


def test_json_lines(read):
    text = (
        '\ufeff{"id": 1234567890123456789, "day": "2024-01-02", "code": "007", "v": [1, 2]}\r\n\r\n'
        '{"ID": 2, "code": null, "v": [0.5], "n": 1, "meta": {"tags": ["a"]}}'
    )
    first, second = read(text, "a.jsonl")
    assert math.isnan(first.pop("n"))
    wanted = {"id": 1234567890123456789, "day": "2024-01-02", "code": "007"}
    assert_same(first, {**wanted, "v": torch.tensor([1.0, 2]).double(), "meta": None})
    wanted = {"id": 2, "day": "", "code": "", "v": torch.tensor([0.5]).double(), "n": 1.0}
    assert_same(second, {**wanted, "meta": {"tags": ["a"]}})
    with pytest.warns(UserWarning, match="lose digits"):
        assert column(read(f'{{"a": {2**60 + 1}}}\n{{"a": null}}', "a.jsonl"), "a") == [
            str(2**60 + 1),
            "",
        ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not valid JSON"),
        ("[1]", "holds a list"),
        ("null", "holds null"),
        ('{"a": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
        ("[" * 100_000, "nested more than 64"),
    ],
    ids=["cut", "list", "null", "deep", "deeper"],
)
def test_a_bad_json_line_has_its_number(read, line, message):
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{message}"):
        read('{"a": 1}\n\n' + line, "a.jsonl")


def test_a_line_may_be_long_but_not_endless(tmp_path):
    (tmp_path / "a.csv").write_text('a,b\n1,"' + "x" * 3_000_000 + '"\n')
    assert len(FileDataset(tmp_path / "a.csv")[0]["b"]) == 3_000_000
    (tmp_path / "a.txt").write_text("short\n" + "x" * (65 << 20))
    with pytest.raises(ValueError, match=r"line 2: .*limit of 67,108,864"):
        FileDataset(tmp_path / "a.txt")
    (tmp_path / "a.txt").unlink()
