"""How `numflow train` reads files."""

import csv
import gzip
import io
import zipfile
from datetime import date

import numpy as np
import pyarrow as pa
import pytest
from tables import HEADER, assert_same, changed, idx, npz, parquet, plants, read, text_of, write

from numflow.errors import NumflowError
from numflow.tabular.columns import features
from numflow.tabular.formats import arrays, delimited, whole_columns
from numflow.tabular.formats.opening import open_table

TABLE = plants()
TEXT = text_of(TABLE)
LINES = TEXT.splitlines(keepends=True)
NO_FRACTIONS = changed(TABLE, "Size (cm)", lambda x: x[:-2])


def comma(number):
    return number.replace(".", ",")


def grouped(mark):
    return lambda x: x if x == "NA" else f"{x[0]}{mark}{x[1:]}"


def day_first(day):
    return "/".join(day.split("-")[::-1])


@pytest.fixture
def load(tmp_path):
    return lambda content, *flags, **target: read(write(tmp_path / "t", content), *flags, **target)


def test_it_says_how_each_column_is_used(load):
    assert load(TABLE).notes[1:] == [
        "  'Size (cm)': number, standardised",
        "  'weight': number, standardised; missing cells get the mean and a flag",
        "  'town': 3 categories",
        "  'zip': 2 categories",
        "  'day': date, as days, standardised",
        "  'id': left out: identifier",
        "  'unit': left out: constant",
    ]


def test_years_are_not_an_identifier_though_they_count_the_rows(load):
    counted = [["Year", "line", "kind"], *([1900 + i, i, i % 2] for i in range(80))]
    assert load(counted).notes[1:] == [
        "  'Year': number, standardised",
        "  'line': left out: identifier",
    ]


def test_flags_overrule_what_was_inferred(load):
    flags = "--numeric", "id", "--numeric", "ZIP", "--ignore", "day", "--categorical", "size_cm"
    chosen = load(TABLE, *flags).preprocessing
    assert [x.name for x in chosen.numbers] == ["id", "weight", "zip"]
    assert [x.name for x in chosen.categories] == ["Size (cm)", "town"]


def test_only_training_rows_decide_the_encoding(load):
    numbered = load(TABLE, "--numeric", "id")
    column = numbered.preprocessing.numbers[1]
    held = np.rint(numbered.held_out["numbers"][:, 1] * column.scale + column.mean).astype(int) - 98
    other = changed(changed(TABLE, "weight", "1e9", list(held)), "town", "Lima", list(held))
    examples = load(other)
    assert examples.preprocessing == load(TABLE).preprocessing
    assert not examples.held_out["categories"][:, 0].any()
    assert np.allclose(np.nanmean(examples.training["numbers"], 0), 0, atol=1e-6)
    assert np.allclose(np.nanstd(examples.training["numbers"], 0), 1)
    shares = [np.bincount(x["target"]) for x in (examples.training, examples.held_out)]
    assert np.abs(shares[1] - 0.2 * sum(shares)).max() <= 0.5


SAME = {
    "tabs": text_of(TABLE, delimiter="\t"),
    "decimal commas": text_of(changed(TABLE, "Size (cm)", comma), delimiter=";"),
    "quoted decimal commas": changed(TABLE, "Size (cm)", comma),
    "thousands": changed(TABLE, "weight", grouped(",")),
    "thousands with points": text_of(
        changed(changed(TABLE, "weight", grouped(".")), "Size (cm)", comma), delimiter=";"
    ),
    "thousands with spaces": changed(TABLE, "weight", grouped("\N{NARROW NO-BREAK SPACE}")),
    "bom": "\ufeff" + TEXT,
    "crlf": text_of(TABLE, lineterminator="\r\n"),
    "cr": text_of(TABLE, lineterminator="\r"),
    "quotes": text_of(TABLE, quoting=csv.QUOTE_ALL),
    "spaces after commas": text_of(TABLE, delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "empty rows": "".join([*LINES[:5], "\n", "  \n", ",,,,,,,\n", *LINES[5:], "\n"]),
    "title": "Plants; by kind\n\n" + TEXT,
    "padded title": "Target,kind,,,,,,\n,,,,,,,\n" + TEXT,
    "sep": "sep=;\n" + text_of(TABLE, delimiter=";"),
    "header case": [[f" {name.upper()} " for name in HEADER], *TABLE[1:]],
    "column order": [row[::-1] for row in TABLE],
    "trailing separator": [[*row, ""] for row in TABLE],
    "unnamed index": [[str(i or ""), *row] for i, row in enumerate(TABLE)],
    "category case": changed(TABLE, "town", lambda x: f" {x.upper()} ", [2, 3, 4]),
    "label case": changed(TABLE, "kind", lambda x: f"{x.upper()} ", [2, 3, 4]),
    "decomposed": TEXT.replace("ü", "u\u0308", 2),
    "compact times": changed(TABLE, "day", lambda x: f"{x.replace('-', '')}T000000"),
    "index after concat": [
        [str(i % 50) if i else "Unnamed: 0", *row] for i, row in enumerate(TABLE)
    ],
    "id with a repeat": changed(TABLE, "id", "100", [3]),
    "zip as a number": changed(TABLE, "zip", int),
    "gzip": gzip.compress(TEXT.encode()),
    **{
        f"missing {x}": TEXT.replace("NA", x) for x in ("", "n/a", "NULL", "#N/A", "?", "-", "None")
    },
}


@pytest.mark.parametrize("name", SAME)
def test_a_variant_reads_as_the_clean_file_does(load, name):
    assert_same(load(SAME[name]), load(TABLE))


@pytest.mark.parametrize(
    ("content", "clean", "cause", "flags"),
    [
        (TEXT.encode("cp1252"), TABLE, "--encoding", ["--encoding", "cp1252"]),
        (TEXT.encode("utf-16"), TABLE, "--encoding", ["--encoding", "utf-16"]),
        (TEXT.replace("NA", "#REF!"), TABLE, "row 5, .*'#REF!'", ["--missing", "#ref!"]),
        (changed(TABLE, "day", day_first), TABLE, "--date-format", ["--date-format", "%d/%m/%Y"]),
        (
            changed(TABLE, "day", lambda x: f"{day_first(x).replace('/', '.')} 00:00"),
            TABLE,
            "--date-format '%d.%m.%Y %H:%M'",
            ["--date-format", "%d.%m.%Y %H:%M"],
        ),
        (changed(NO_FRACTIONS, "weight", grouped(",")), NO_FRACTIONS, "--decimal", ["--decimal=."]),
        (
            text_of(changed(NO_FRACTIONS, "weight", grouped(".")), delimiter=";"),
            NO_FRACTIONS,
            "row 2, column 'weight'.*--decimal",
            ["--decimal", "comma"],
        ),
    ],
    ids=range(7),
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(load, content, clean, cause, flags):
    with pytest.raises(NumflowError, match=cause):
        load(content)
    assert_same(load(content, *flags), load(clean))


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return file.getvalue()


REFUSED = {
    "row 9, column 'weight': 'heavy' is not": changed(TABLE, "weight", "heavy", [9]),
    "row 12, column 'weight'": "Title\n\n"
    + text_of(changed(TABLE, "weight", "x", [9])).replace("\n", "\n\n", 1),
    "row 9, .* decimal mark": changed(TABLE, "Size (cm)", "1,5", [9]),
    "row 2, .* is not a plain number": changed(TABLE, "Size (cm)", lambda x: f"{x} cm"),
    "row 9, .*'inf' is too large": changed(TABLE, "weight", "inf", [9]),
    "row 9, .*'2024-02-31' is not a date": changed(TABLE, "day", "2024-02-31", [9]),
    "row 82 has 7 cells, and the header has 8": [*TABLE, TABLE[1][1:]],
    "row 82 repeats the header": TABLE + TABLE,
    "row 2, .*'unknown' is not": changed(TABLE, "weight", "unknown", range(2, 50)),
    "row 82 has 9 cells": [*TABLE, [*TABLE[1], ""]],
    "row 82, .* totals": [*TABLE, ["Total", "9000.5", "", "", "", "", "", "moss"]],
    "row 80: a quote is not closed": "".join(
        [*LINES[:79], '1,1,1,a,1,,g,"moss\n', "1,1,1,a,1,,g,moss\n"]
    ),
    "Columns 2 and 3 .* both named": TEXT.replace("Size (cm)", "weight"),
    "no column 'kind'; did you mean 'kinds'": TEXT.replace("kind", "kinds"),
    "no column 'kind'; its header names '100'": TABLE[1:],
    "spaces do not separate columns": "x kind\n1 a\n2 b\n",
    "only one class, 'moss'": changed(TABLE, "kind", "moss"),
    "missing in every row": changed(TABLE, "kind", ""),
    "no rows": TABLE[:1],
    "has no rows": npz(x=np.zeros((0, 2)), kind=np.zeros(0)),
    "has no rows of": parquet(x=pa.array([], "int8"), kind=pa.array([], "utf8")),
    "is empty": "\n",
    "none can be held out": "x,kind\n1,a\n2,b\n",
    "no column to learn from.*identifier": [[row[0], row[-1]] for row in TABLE],
    "over 1,000 classes": [["x", "kind"], *([i % 5, f"k{i}"] for i in range(1001))],
    "limit is 10,000": [["kind", *map(str, range(10_000))]],
    "line of over": "x" * (delimited.MAX_LINE + 1),
    "limit is 200,000": npz(x=np.zeros((2, 200_001), "uint8"), kind=[0, 1]),
    "several values in a row": npz(x=np.ones(4), kind=np.eye(4)),
    "Pickled objects are never loaded": npz(x=np.array([{}, {}]), kind=[0, 1]),
    "is not CSV, TSV": workbook(),
    "cut short": gzip.compress(TEXT.encode())[:-20],
    "damaged or cut short": parquet(x=[1, 2], kind=[0, 1])[:-9],
    "is damaged or": npz(x=[1, 2], kind=[0, 1])[:-30],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_the_cause(load, cause):
    with pytest.raises(NumflowError, match=cause) as raised:
        load(REFUSED[cause])
    assert "\n" not in str(raised.value)


def test_a_row_of_data_is_not_taken_for_the_header(load):
    with pytest.raises(NumflowError, match="no column 'moss'; its header names 'id'"):
        load(TABLE, target="moss")


def test_typed_formats_read_as_csv_does(load):
    columns = {name: [row[i] for row in TABLE[1:]] for i, name in enumerate(HEADER)}
    columns["id"], columns["Size (cm)"] = range(80), [float(x) for x in columns["Size (cm)"]]
    weights = [None if x == "NA" else int(x) for x in columns["weight"]]
    days = [date.fromisoformat(day) for day in columns["day"]]
    towns = pa.array(columns["town"]).dictionary_encode()
    typed = columns | {"weight": weights, "day": days, "town": towns, "tags": [["a"]] * 80}
    assert_same(examples := load(parquet(**typed)), load(TABLE))
    assert "neither numbers nor text: 'tags'" in examples.notes[1]
    typed = columns | {"weight": np.array(weights, ">f4"), "day": np.array(days, "M8[D]")}
    assert_same(examples := load(npz(**typed, version=1, x_test=np.ones(3))), load(TABLE))
    assert "another number of rows: 'version', 'x_test'" in examples.notes[1]


def test_one_column_does_not_stand_in_for_two(tmp_path):
    with open_table(write(tmp_path / "t", "x_1,y\n1,2\n"), ["x_1"]) as table:
        assert table.find_each(["Y", "x1"]) == {"Y": 1, "x1": 0}
        with pytest.raises(NumflowError, match="one column for 'x1', 'x_1'"):
            table.find_each(["x1", "x_1"])


def test_the_size_of_chunks_changes_nothing(load, monkeypatch, rng):
    x = rng.normal(5, [1, 100, 0], (80, 3))
    files = SAME["empty rows"], npz(x=x, kind=x[:, 0] > 5), npz(x=x.T.copy().T, kind=x[:, 0] > 5)
    whole = [load(file) for file in files]
    assert_same(*whole[1:])
    assert np.allclose(whole[1].training["numbers"].std(0), [1, 1, 0])
    for module in delimited, arrays:
        monkeypatch.setattr(module, "CHUNK_CELLS", 17)
    monkeypatch.setattr(whole_columns, "_IN_MEMORY", 100)
    for file, expected in zip(files, whole, strict=True):
        assert_same(load(file), expected)


def test_idx_labels_are_found_by_name_or_given(tmp_path, rng):
    images, labels = (
        rng.integers(256, size=(60, 4, 5), dtype="uint8"),
        np.arange(60, dtype="u1") % 30,
    )
    file = write(tmp_path / "a-images-idx3-ubyte.gz", gzip.compress(idx(images)))
    with pytest.raises(NumflowError, match=r"no labels .*a-labels-idx1-ubyte\.gz.*--target"):
        read(file, target=None)
    write(tmp_path / "a-labels-idx1-ubyte.gz", gzip.compress(idx(labels)))
    examples = read(file, target=None)
    assert examples.preprocessing.target.classes == [str(i) for i in range(30)]
    [pixels] = examples.preprocessing.numbers
    assert (pixels.shape, pixels.mean) == ([4, 5], [pytest.approx(127, abs=9)])
    other = write(tmp_path / "floats", idx(images.astype("float32")))
    assert_same(read(other, target=str(write(tmp_path / "y", idx(labels)))), examples)
    for content, cause in (idx(labels[1:]), "has 59"), (idx(labels)[:-1], "cut short"):
        with pytest.raises(NumflowError, match=cause):
            read(file, target=str(write(tmp_path / "y", content)))


@pytest.mark.parametrize(
    ("labels", "flags", "classes"),
    [
        (["10", "2", "1.0"], [], ["1.0", "2", "10"]),
        (["01", "02", "1"], [], ["1", "01", "02"]),
        (["0.50", "1.5"], [], ["0.50", "1.5"]),
        (["1.1", "1.10", "2.5"], ["--task", "classification"], ["1.1", "1.10", "2.5"]),
        (["1.1", "1.2", "2.5"], [], []),
        (["1", "2", "3"], ["--task", "regression"], []),
        (["None", "mild", "NA"], [], ["mild", "None"]),
        (["EU", "NA"], ["--missing", ""], ["EU", "NA"]),
        (["oak", "Oak", "elm"], [], ["elm", "oak"]),
        (["oak", "Oak", "elm"], ["--match-case"], ["Oak", "elm", "oak"]),
    ],
)
def test_labels_keep_their_spelling(load, labels, flags, classes):
    table = [["x", "kind"], *([i * i, labels[i % len(labels)]] for i in range(30))]
    assert load(table, *flags).preprocessing.target.classes == classes


def test_a_column_keeps_its_commonest_categories(load, monkeypatch):
    monkeypatch.setattr(features, "MAX_CATEGORIES", 2)
    towns = ["a", "a", "a", "b", "b", "c"]
    examples = load(
        [["town", "note", "kind"], *([towns[i % 6], f"n{i}x", i % 2] for i in range(90))]
    )
    assert examples.preprocessing.categories[0].ids == {"a": 1, "b": 2}
    assert examples.notes[1:] == [
        "  'town': 2 categories; 1 too rare to learn",
        "  'note': left out: identifier or free text",
    ]


def test_a_list_in_a_cell_does_not_turn_fractions_into_thousands(load):
    rows = "".join(f'{"ab"[i % 2]},"1,{i % 3}",5.{100 + i}\n' for i in range(40))
    with pytest.raises(NumflowError, match=r"row 2: '5\.100' may be a fraction"):
        load("kind,tags,size\n" + rows)
    assert load("kind,tags,size\n" + rows, "--decimal", "point", "--ignore", "tags")


@pytest.mark.parametrize("content", [b'[\n {"kind": 1}]', b'{"kind": 1}\n', b"ARROW1\0\0\xff"])
def test_another_format_is_not_taken_for_a_bad_csv_file(load, content):
    with pytest.raises(NumflowError, match=arrays.UNKNOWN_FORMAT[:20]):
        load(content)
