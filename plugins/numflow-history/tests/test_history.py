import contextlib
import csv
import json
import math
import pickle
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.image
import numpy as np
import pytest
from numflow_history import History

import numflow as nf
from numflow.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from numflow.testing import check_hook

both_formats = pytest.mark.parametrize("format", ["csv", "jsonl"])


@pytest.fixture
def job():
    """The loss of step n is 101 - n."""
    with nf.Graph(seed=0) as graph:
        w = nf.Variable(100.0, name="w")
        vector = nf.Variable([1.0, 2.0, 2.0, 4.0], name="vector", trainable=False)
        train = nf.optimizers.SGD(1.0).minimize(w)
    return SimpleNamespace(graph=graph, w=w, vector=vector, train=train)


def crash_at(job, hook, step, checkpoints):
    """Trains up to `step` from the newest checkpoint, which are 20 steps apart, and fails."""
    saver = nf.hooks.CheckpointSaver(checkpoints, nf.hooks.StepHookTrigger(20))
    session = nf.MonitoredSession(job.graph, [saver, hook])
    start = int(session.get(job.graph.global_step))
    session.report({"started": step})
    session.loop(job.train, step - start)
    with pytest.raises(KeyError), session:
        raise KeyError


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def rows_in(path):
    with path.open(newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            rows = list(csv.DictReader(file))
        else:
            rows = [json.loads(line, parse_constant=pytest.fail) for line in file]
    return [(int(row["step"]), row["tag"], float(row["value"])) for row in rows]


def losses(*steps):
    return [(step, "loss", 101 - step) for step in steps]


def train(job, history, steps, start=None, metrics=None):
    """`start` is a checkpoint, which is then replaced by the last state."""
    with nf.MonitoredSession(job.graph, [history]) as session:
        if start and start.exists():
            session.restore(start)
        session.loop(job.train, steps)
        session.report(metrics or {})
        if start:
            session.save(start)
        return session.job.id


@both_formats
def test_rows_can_be_read_as_they_come(job, tmp_path, format):
    history = History(tmp_path / "new", every=10, format=format, plot=False)
    path = tmp_path / "new" / f"history.{format}"
    with nf.MonitoredSession(job.graph, [history]) as session:
        session.loop(job.train, 25)
        session.report({"accuracy": np.float32(0.1), "loss": 3})
        expected = [*losses(10, 20), (25, "accuracy", 0.1), (25, "reported/loss", 3)]
        assert rows_in(path) == expected
        assert history.next_due(25) == 30
    assert rows_in(path) == [*expected, (25, "loss", 75)]
    assert not path.with_suffix(".png").exists()


def test_given_tensors_replace_the_loss(job, tmp_path):
    tensors = {"twice": 2 * job.w, "step": "global_step"}
    train(job, History(tmp_path, trigger=nf.hooks.NoHookTrigger(), tensors=tensors, plot=False), 4)
    assert rows_in(tmp_path / "history.csv") == [(4, "twice", 192), (4, "step", 4)]


@both_formats
def test_restarts_neither_repeat_nor_lose_a_row(job, tmp_path, format):
    for step in (35, 38, 55, 70):
        history = History(tmp_path, every=10, format=format, plot=False)
        crash_at(job, history, step, tmp_path / "checkpoints")
    assert rows_in(tmp_path / f"history.{format}") == [
        (0, "started", 35),
        *losses(10, 20),
        (20, "started", 55),
        *losses(30, 40),
        (40, "started", 70),
        *losses(50, 60, 70),
    ]


def test_going_back_sets_later_rows_aside_only_when_training_goes_on(job, tmp_path):
    history = History(tmp_path, every=10, plot=False)
    with nf.MonitoredSession(job.graph, [history]) as session:
        session.loop(job.train, 40)
        for step in 30, 10:
            session.set({job.graph.global_step: step, job.w: 100 - step})
            session.report({"test": 1})
        tested = [*losses(10), (10, "test", 1), *losses(20, 30), (30, "test", 1), *losses(40)]
        assert rows_in(history.path) == tested
        session.loop(job.train, 10)
        aside = tmp_path / f"history.{session.job.id}.abandoned.csv"
    assert (rows_in(history.path), rows_in(aside)) == (tested[:3], tested[2:])


class RollBackOnce(nf.hooks.Hook):
    """Goes back from step 40 to step 20, inside the loop."""

    snapshot = None
    steps = (20, 40)

    def next_due(self, step):
        return self.steps[0] if self.steps else None

    def after_session_run(self, run_context):
        session, self.steps = run_context.session, self.steps[1:]
        if self.steps:
            self.snapshot = session.snapshot()
        else:
            session.restore(self.snapshot)


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_a_rollback_writes_no_step_twice(job, tmp_path, order):
    with nf.MonitoredSession(
        job.graph, [History(tmp_path, every=10, plot=False), RollBackOnce()][::order]
    ) as session:
        session.loop(job.train, 50)
    assert rows_in(tmp_path / "history.csv") == losses(10, 20, 30, 40, 50)


@both_formats
def test_jobs_that_share_the_folder_keep_their_own_rows(job, tmp_path, format):
    history = History(tmp_path, every=10, format=format, plot=False)
    first = train(job, history, 20, tmp_path / "a")
    history.path.chmod(0o600)
    second = train(job, history, 50)
    train(job, history, 10, tmp_path / "a")
    assert history.path == tmp_path / f"history.1.{format}"
    assert rows_in(history.path) == losses(10, 20, 30)
    assert rows_in(tmp_path / f"history.{format}") == losses(10, 20, 30, 40, 50)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("history*")} == {0o600}
    owners = json.loads((tmp_path / ".history.jobs").read_text())
    assert owners == {history.path.name: first, f"history.{format}": second}


@pytest.mark.parametrize("start", [20, 30])
def test_the_first_releases_file_and_pickle_go_on(job, tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    old = Path(shutil.copytree(Path(__file__).with_name("first_release"), "logs"))
    history = pickle.loads((old / "hook.pickle").read_bytes())
    train(job, history, 40 - start, old / f"step-{start}.safetensors")
    assert rows_in(old / "history.csv") == losses(10, 20, 30, 40)
    kept = [rows_in(path) for path in old.glob("history.1.csv")]
    assert kept == [losses(10, 20, 30)] * (start == 20)


@both_formats
@pytest.mark.parametrize(
    "tag", ["x" * 140_000, "\n" * 99_999, "\udc80", "a\0b", "a\rb\x85"], ids=len
)
def test_an_odd_tag_reads_back_or_is_refused_when_written(job, tmp_path, format, tag):
    history = History(tmp_path, every=10, format=format, plot=False)
    try:
        train(job, history, 10, tmp_path / "a", {f"t{tag}": 1})
    except InvalidArgumentError:
        assert (format, rows_in(history.path)) == ("csv", losses(10))
    else:
        train(job, history, 10, tmp_path / "a")
        assert rows_in(history.path) == [*losses(10), (10, f"t{tag}", 1), *losses(20)]


def test_an_older_file_with_a_very_long_tag_is_read(job, tmp_path):
    (tmp_path / "history.csv").write_text(f'step,time,tag,value\n1,2,"{"x" * 140_000}",3\n')
    train(job, History(tmp_path, every=10, plot=False), 10)
    assert rows_in(tmp_path / "history.csv") == losses(10)


def test_it_does_not_delay_the_refusal_of_an_unreported_metric(tmp_path):
    with nf.Graph() as graph:
        train = nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0))
    hooks = [History(tmp_path, plot=False), nf.hooks.EarlyStopping("loss"), nf.hooks.StopAtStep(9)]
    refusal = pytest.raises(nf.errors.InvalidArgumentError, match="nothing reports")
    with refusal, nf.MonitoredSession(graph, hooks) as session:
        session.loop(train)
    assert hooks[0].path is None  # Nothing was trained.


def test_each_run_records_the_loss_of_its_own_optimizer(tmp_path):
    with nf.Graph() as graph:
        inputs = [nf.placeholder("float32", []) for _ in range(2)]
        steps = [nf.optimizers.SGD(0.0).minimize(x * nf.Variable(1.0)) for x in inputs]
    with nf.MonitoredSession(graph, [History(tmp_path, every=3, plot=False)]) as session:
        for task in (0, 1) * 4:
            session.run(steps[task], {inputs[task]: 5 + task})
    assert rows_in(tmp_path / "history.csv") == [
        (3, "loss/0", 5),
        (4, "loss/1", 6),
        (6, "loss/1", 6),
        (7, "loss/0", 5),
        (8, "loss/1", 6),
    ]


def test_a_new_run_keeps_the_old_ones_and_an_idle_session_changes_nothing(job, tmp_path):
    for steps in (30, 20, 10, 0):
        train(job, History(tmp_path, every=10, plot=False), steps)
    names = ["history.1.csv", "history.2.csv", "history.csv"]
    assert [len(rows_in(tmp_path / name)) for name in names] == [3, 2, 1]


@both_formats
def test_a_row_cut_short_anywhere_is_dropped(job, tmp_path, format):
    path = tmp_path / f"history.{format}"
    history = History(tmp_path, every=10, format=format, plot=False)
    train(job, history, 10, saved := tmp_path / "saved")
    sound, checkpoint = path.stat().st_size, saved.read_bytes()
    train(job, history, 0, saved, metrics={'a\n"é"': 1.5})
    whole = path.read_bytes()
    for size in range(sound, len(whole)):
        path.write_bytes(whole[:size])
        saved.write_bytes(checkpoint)
        train(job, history, 10, saved)
        assert rows_in(path) == losses(10, 20)


@pytest.mark.parametrize(
    ("format", "content", "line"),
    [
        ("csv", "epoch,loss\n1,2\n", 1),
        ("csv", 'step,time,tag,value\n1,2,"a",3\nnonsense\n', 3),
        ("csv", 'step,time,tag,value\n1,2,"a,3\n2,2,"a",3\n', 2),
        ("jsonl", '{"epoch": 1}\n', 1),
        ("jsonl", "my notes", 1),
    ],
)
def test_a_damaged_or_foreign_file_is_left_alone(job, tmp_path, format, content, line):
    path = tmp_path / f"history.{format}"
    path.write_text(content)
    with pytest.raises(DataLossError, match=f"Line {line} of .*{path.name}"):
        train(job, History(tmp_path, format=format), 1)
    assert path.read_text() == content


def test_a_second_writer_is_refused(job, tmp_path):
    with (
        nf.MonitoredSession(job.graph, [History(tmp_path)]),
        pytest.raises(FailedPreconditionError, match="Another History is writing"),
    ):
        train(job, History(tmp_path), 1)


@pytest.mark.parametrize("start", [0, 10], ids=["appending", "rewriting"])
def test_a_full_disk_is_an_error_and_tears_nothing(job, tmp_path, start):
    path, history = tmp_path / "history.csv", History(tmp_path, every=10, plot=False)
    train(job, history, 10, tmp_path / "saved")
    with nf.MonitoredSession(job.graph, [history]) as session:
        if start:
            session.restore(tmp_path / "saved")
        session.loop(job.train, 10 - start)
        full = pytest.raises(nf.errors.ResourceExhaustedError, match=path.name)
        with full, files_limited_to(path.stat().st_size + 5):
            session.report({"accuracy": 1})
    assert rows_in(path) == losses(10)
    assert path.read_text().endswith("\n")
    assert not list(tmp_path.glob("*.part"))


@both_formats
def test_tags_stay_text_across_a_restart(job, tmp_path, format):
    formulas = ["=1+1", "+a", "-a", "@SUM(A1)", "\t=a", "\r=a", "'a"]
    others = [r"$\nonsense{$", 'a,"b"\nc;=1', "../../up", "損失", "", "long" * 99]
    history = History(tmp_path / "run", every=10, format=format, plot=False)
    train(job, history, 10, tmp_path / ".saved", metrics=dict.fromkeys(formulas + others, 1))
    train(job, History(tmp_path / "run", every=10, format=format), 10, tmp_path / ".saved")
    quote = "'" if format == "csv" else ""
    tags = [tag for _, tag, _ in rows_in(tmp_path / "run" / f"history.{format}")]
    assert tags == ["loss", *[quote + tag for tag in formulas], *others, "loss"]
    assert {path.name for path in tmp_path.rglob("[!.]*")} == {
        "run",
        f"history.{format}",
        "history.png",
    }


@both_formats
def test_numbers_that_are_not_finite_are_kept_and_so_are_other_things(job, tmp_path, format):
    metrics = {"a": math.nan, "b": -math.inf, "c": 1e308, "d": True, "e": np.ones(2), "f": "text"}
    name = train(job, History(tmp_path, format=format), 0, metrics=metrics)
    others = (tmp_path / f"history.{name}.others.jsonl").read_text().splitlines()
    assert [json.loads(line)["value"] for line in others] == [[1, 1], "text"]
    values = [value for _, _, value in rows_in(tmp_path / f"history.{format}")]
    np.testing.assert_equal(values, [math.nan, -math.inf, 1e308, 1])


def test_the_curve_is_drawn_even_after_an_error(job, tmp_path):
    crash_at(job, History(tmp_path, every=1), 70, tmp_path / "checkpoints")
    image = matplotlib.image.imread(tmp_path / "history.png")
    panel = image[:, image.shape[1] // 2 :]
    down, across = np.nonzero(panel[..., 2] - panel[..., 0] > 0.4)  # The blue pixels.
    assert np.corrcoef(down, across)[0, 1] > 0.99


def test_what_a_later_hook_reports_at_the_end_is_kept(job, tmp_path):
    class Final(nf.hooks.Hook):
        def end(self, session):
            session.report({"final": 1})

    with nf.MonitoredSession(
        job.graph, [History(tmp_path, every=10, plot=False), Final()]
    ) as session:
        session.loop(job.train, 10)
    assert rows_in(tmp_path / "history.csv") == [*losses(10), (10, "final", 1)]
    train(job, History(tmp_path), 0)  # The lock is free again.


def test_it_pickles_while_it_writes(job, tmp_path):
    history = History(tmp_path, every=10, tensors={"loss": job.w}, plot=False)
    with nf.MonitoredSession(job.graph, [history]) as session:
        session.loop(job.train, 10)
        copy = pickle.loads(pickle.dumps(history))
        session.save(tmp_path / "saved")
    train(job, copy, 10, tmp_path / "saved")
    assert rows_in(tmp_path / "history.csv") == losses(10, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directory": None}, "directory must be a path"),
        ({"every": "often"}, "every must be"),
        ({"format": "xlsx"}, "format must be"),
        ({"plot": "no"}, "plot must be True or False"),
        ({"trigger": 100}, "Expected a trigger"),
        ({"tensors": {"v": "vector"}}, "records scalars, but 'v'"),
    ],
)
def test_bad_options_are_refused(job, tmp_path, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        train(job, History(**{"directory": tmp_path} | options), 1)


def test_it_is_a_sound_hook(tmp_path):
    check_hook(lambda: History(tmp_path, every=2, plot=False))


def test_importing_it_imports_no_heavy_library():
    code = "import sys, numflow_history; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numflow_history" in modules
    assert "matplotlib" not in modules


def test_the_readmes_example_runs_with_the_installed_plugin(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS", raising=False)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
