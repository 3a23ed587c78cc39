"""`numflow trace` and Chrome traces. tests/slow/test_trace_page.py opens the page in a browser."""

import html.parser
import itertools
import json
import os

import numpy as np
import pytest
from support import ROOT
from traces import ODD_NAMES, write_odd_trace

import numflow as nf
from numflow.cli.main import main
from numflow.cli.traces import page as trace_page
from numflow.errors import InvalidArgumentError
from numflow.tracing import trace_files

RECORDED = ROOT / "tests" / "goldens" / "tf_run_metadata.pb"


def run(capsys, *arguments):
    assert main(["trace", *map(str, arguments)]) == 0
    return capsys.readouterr().out.splitlines()


def test_the_table_has_rates_and_the_users_line_from_a_plain_trace(graph, tmp_path, capsys):
    x = nf.constant(np.ones((200, 200), "float32"))
    y = nf.matmul(x, x, name="y")
    metadata = nf.RunMetadata()
    with nf.Session(graph, threads=1) as session:
        session.run(y, options=nf.RunOptions(trace_level=1), run_metadata=metadata)
    metadata.step_stats.dev_stats[0].node_stats[0].all_end_rel_nanos = 400_000
    (tmp_path / "t.pb").write_bytes(metadata.SerializeToString())
    summary, _, row = run(capsys, tmp_path / "t.pb")
    assert "took 400.00 us" in summary
    assert row.split()[:6] == ["400.00", "100.0%", "40.0", "1.2", "y", "matmul"]
    assert "test_trace_command.py:" in row


def test_tensorflows_file_is_read(tmp_path, capsys):
    outputs = "--chrome", tmp_path / "t.json", "--html", tmp_path / "t.html"
    summary, _, first, second, rest = run(capsys, RECORDED, "--top", 2, *outputs)
    assert summary.startswith("34 kernels took 38.00 ms")
    assert first.split()[:2] + first.split()[4:6] == [
        "37,214.44",
        "97.9%",
        "hidden/Relu",
        "_FusedMatMul",
    ]
    assert (second.split()[4], rest[:11]) == ("loss", "and 32 more")
    assert first.split()[2] == "0.0"  # Not "-": the product's operations follow from its shapes.
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    assert len(slices) == 34
    for a, b in itertools.pairwise(slices):  # Perfetto drops slices that overlap on a thread.
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-6
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert named == {(e["pid"], e["tid"]) for e in slices}
    [relu] = [e for e in slices if e["name"] == "hidden/Relu"]
    assert (relu["dur"], relu["args"]["outputs"]) == (37214.44, ["float32[5, 8]"])
    assert relu["args"]["inputs"][0] == "_arg_x_0_0"
    assert next(e for e in events if e["ph"] == "C")["args"] == {"bytes": 160}


def test_chrome_trace_takes_an_empty_message_and_refuses_other_things():
    assert nf.timeline.chrome_trace(nf.RunMetadata())["traceEvents"] == []
    with pytest.raises(InvalidArgumentError, match=r"takes an nf.RunMetadata"):
        nf.timeline.chrome_trace(nf.RunMetadata().step_stats)
    with pytest.raises(InvalidArgumentError, match="takes a Graph"):
        nf.timeline.graph_def(None)


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.add(text)


def test_odd_names_stay_text(tmp_path, capsys):
    path = write_odd_trace(tmp_path / "<u>.pb")
    lines = run(capsys, path, "--html", tmp_path / "t.html")
    assert len(lines) == 2 + len(ODD_NAMES)
    assert all(line.isprintable() for line in lines)
    page = Parsed((tmp_path / "t.html").read_text())
    assert (page.tags.count("script"), {"img", "u"} & set(page.tags)) == (1, set())
    assert not {"src", "href", "onmouseover"} & page.attributes
    assert set(ODD_NAMES.values()) <= page.texts


def test_a_long_timeline_is_cut_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trace_page, "MAX_BARS", 3)
    run(capsys, RECORDED, "--html", tmp_path / "t.html")
    page = (tmp_path / "t.html").read_text()
    assert (page.count("<div data-kernel"), page.count("<tr data-kernel")) == (3, 34)
    assert "the 3 longest of 34" in page


def failure(capsys, *arguments):
    assert main(["trace", *map(str, arguments)]) == 1
    out, errors = capsys.readouterr()
    [line] = errors.splitlines()
    assert not out
    return line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (RECORDED.read_bytes()[:1000], "cut short"),
        (RECORDED.read_bytes()[:-1], "cut short"),
        (b'{"traceEvents": []}', "not a serialised RunMetadata"),
        (b"\x89PNG\r\n\x1a\n", "not a serialised RunMetadata"),
        (nf.RunOptions(timeout_in_ms=5).SerializeToString(), "has no timings"),
        (nf.RunMetadata(partition_graphs=[{}]).SerializeToString(), "has no timings"),
    ],
    ids=["empty", "cut", "one byte short", "json", "png", "another message", "untraced"],
)
def test_a_bad_file_gets_one_line_and_writes_nothing(tmp_path, capsys, content, cause):
    (tmp_path / "t.pb").write_bytes(content)
    assert cause in failure(capsys, tmp_path / "t.pb", "--html", tmp_path / "t.html")
    assert os.listdir(tmp_path) == ["t.pb"]


def test_a_bad_path_gets_one_line(tmp_path, capsys, monkeypatch):
    path = write_odd_trace(tmp_path / "t.pb")
    os.mkfifo(tmp_path / "pipe")
    assert "No such file" in failure(capsys, tmp_path / "absent")
    assert "not a regular file" in failure(capsys, tmp_path / "pipe")
    assert "Cannot write" in failure(capsys, path, "--html", tmp_path / "absent" / "t.html")
    assert "Cannot write" in failure(capsys, path, "--html", tmp_path)
    assert "the trace itself" in failure(capsys, path, "--chrome", path)
    monkeypatch.setattr(trace_files, "MAX_BYTES", 10)
    assert "the limit" in failure(capsys, path)


def test_damage_anywhere_gives_a_table_or_one_line(tmp_path, capsys):
    random, path = np.random.default_rng(0), tmp_path / "t.pb"
    statuses = set()
    for _ in range(100):
        content = np.frombuffer(RECORDED.read_bytes(), np.uint8).copy()
        content[random.integers(content.size, size=2)] = random.integers(256, size=2)
        path.write_bytes(content)
        outputs = "--chrome", f"{path}.json", "--html", f"{path}.html"
        statuses.add(status := main(["trace", str(path), *outputs]))
        assert len(capsys.readouterr().err.splitlines()) == status
    assert statuses == {0, 1}
