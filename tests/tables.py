"""A small table for the command line's tests, and running the command."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from numflow.cli import arguments
from numflow.cli.main import main
from numflow.tabular.examples import read_examples
from numflow.tabular.settings import ReadingSettings

HEADER = ["id", "Size (cm)", "weight", "town", "zip", "day", "unit", "kind"]


def plants(rows=80, seed=0):
    """`kind` follows from the size and the town. Some weights are missing."""
    random, table = np.random.default_rng(seed), [list(HEADER)]
    for i in range(rows):
        town, is_tall = ["Oslo", "São Paulo", "Zürich, ZH"][i % 3], random.random() < 0.5
        size = f"{random.normal(90 if is_tall else 30, 5):.1f}"
        weight = "NA" if i % 7 == 3 else str(random.integers(1000, 9000))
        kind = "=tree" if is_tall else "fern" if town == "Oslo" else "moss"
        code, day = random.choice(["01234", "94110"]), f"2024-03-{random.integers(1, 29):02}"
        table.append([str(100 + i), size, weight, town, str(code), day, "g", kind])
    return table


def text_of(table, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(table)
    return text.getvalue()


def write(path, content):
    content = text_of(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def changed(table, name, change, rows=None):
    """`change` is a cell's new text, or a function of the old. The header is row 1."""
    table, place = [list(row) for row in table], table[0].index(name)
    for row in rows or range(2, len(table) + 1):
        old = table[row - 1][place]
        table[row - 1][place] = change(old) if callable(change) else change
    return table


def read(path, *flags, target="kind"):
    named = ["--target", target] if target else []
    options = arguments.parse(["train", str(path), *named, "--out", "unused", *flags])
    return read_examples(options.data, arguments.settings(ReadingSettings, options))


def succeed(capsys, *words):
    status, output = main([*map(str, words)]), capsys.readouterr()
    assert status == 0, output.err
    return output


def refusal(capsys, *words):
    assert main([*map(str, words)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def idx(array):
    code = {"uint8": 8, "float32": 13}[array.dtype.name]
    header = bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def assert_same(actual, expected):
    assert actual.preprocessing.target.classes == expected.preprocessing.target.classes
    for a, b in (actual.training, expected.training), (actual.held_out, expected.held_out):
        assert a.keys() == b.keys()
        for name in a:
            np.testing.assert_array_equal(a[name], b[name])


def npz(**named):
    np.savez(file := io.BytesIO(), **named)
    return file.getvalue()


def parquet(**named):
    pq.write_table(pa.table(named), file := io.BytesIO(), row_group_size=30)
    return file.getvalue()


def clinic():
    """A table that each version of the run format reads differently. `goldens` has runs on it."""
    random, table = np.random.default_rng(0), [["patient_id", "email", "grade", "dose", "visits"]]
    for i in range(80):
        who, grade = i % 10, ["a", "A", "EU", "NA"][i % 4]
        table.append([who, f"p{who}@example.org", grade, int(random.integers(99)), who % 5 * 3])
    return [*table, ["", "", "", *(sum(row[i] for row in table[1:]) for i in (3, 4))]]
