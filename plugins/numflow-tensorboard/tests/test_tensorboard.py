import contextlib
import pickle
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numflow_tensorboard import TensorBoard
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.testing import check_hook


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


def shown(directory):
    """For each tag, the (step, value) pairs that TensorBoard's server would load."""
    run = plugin_event_accumulator.EventAccumulator(str(directory)).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in run.Tensors(tag)]
        for tag in run.Tags()["tensors"]
        if tag != "__run_graph__"
    }


def histograms(directory, tag):
    with np.errstate(all="ignore"):
        run = event_accumulator.EventAccumulator(str(directory), {"histograms": 0}).Reload()
    return [event.histogram_value for event in run.Histograms(tag)]


def losses(*steps):
    return [(step, 101 - step) for step in steps]


def train(job, board, steps, start=None, metrics=None):
    """`start` is a checkpoint, which is then replaced by the last state."""
    with nf.MonitoredSession(job.graph, [board]) as session:
        if start and start.exists():
            session.restore(start)
        session.loop(job.train, steps)
        session.report(metrics or {})
        if start:
            session.save(start)
        return session.job.id


def test_scalars_can_be_read_as_they_come(job, tmp_path):
    board = TensorBoard(tmp_path / "new", every=10)
    with nf.MonitoredSession(job.graph, [board]) as session:
        session.loop(job.train, 25)
        session.report({"accuracy": 0.5, "loss": 3})
        assert shown(tmp_path / "new") == {
            "loss": losses(10, 20),
            "accuracy": [(25, 0.5)],
            "reported/loss": [(25, 3)],
        }
        assert board.next_due(25) == 30
    assert shown(tmp_path / "new")["loss"][2:] == [(25, 75)]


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
        job.graph, [TensorBoard(tmp_path, every=10), RollBackOnce()][::order]
    ) as session:
        session.loop(job.train, 50)
    assert shown(tmp_path)["loss"] == losses(10, 20, 30, 40, 50)


def test_given_tensors_replace_the_loss_and_arrays_are_histograms(job, tmp_path):
    train(job, TensorBoard(tmp_path, tensors={"v": "vector", "twice": 2 * job.w}), 4)
    run = shown(tmp_path)
    assert (list(run), run["twice"]) == (["v", "twice"], [(4, 192)])
    filled = [bucket for bucket in run["v"][0][1] if bucket[2]]
    np.testing.assert_allclose(filled, [[1, 1.1, 1], [1.9, 2, 2], [3.9, 4, 1]], rtol=1e-6)
    [v] = histograms(tmp_path, "v")
    assert (v.min, v.max, v.num, v.sum, v.sum_squares) == (1, 4, 4, 9, 25)


def test_histograms_are_of_the_trainable_variables(tmp_path):
    with nf.Graph(seed=0) as graph:
        layer = nf.nn.Dense(3)
        step = nf.optimizers.Adam(0.1).minimize(nf.sum(layer(nf.ones((2, 5)))))
    with nf.MonitoredSession(graph, [TensorBoard(tmp_path, every=2, histograms=True)]) as session:
        session.loop(step, 4)
    tags = [f"variables/{variable.name}" for variable in layer.variables]
    assert list(shown(tmp_path)) == [*tags, "loss"]
    assert [[h.num for h in histograms(tmp_path, tag)] for tag in tags] == [[15, 15], [3, 3]]


def test_a_batch_of_one_row_is_still_a_histogram(tmp_path):
    with nf.Graph() as graph:
        x = nf.data.Dataset(np.ones(3, np.float32)).batch(2).next()
        step = nf.optimizers.SGD(0.1).minimize(nf.sum(x * nf.Variable(1.0)))
    with nf.MonitoredSession(graph, [TensorBoard(tmp_path, every=1, tensors={"x": x})]) as session:
        session.loop(step)
    assert [histogram.num for histogram in histograms(tmp_path, "x")] == [2, 1]


@pytest.mark.parametrize(
    ("values", "count"),
    [
        ([0.1] * 3, 3),
        ([1.0, np.nextafter(1, 2)], 2),
        ([-1.7e308, -1.7e308, 1.7e308], 3),
        ([np.nan, -np.inf, 2.0], 1),
        ([np.nan], 0),
        ([], 0),
        ([True, False], 2),
    ],
)
def test_a_histogram_counts_each_finite_value(job, tmp_path, values, count):
    train(job, TensorBoard(tmp_path), 0, metrics={"x": np.array(values)})
    [histogram] = histograms(tmp_path, "x")
    assert histogram.num == sum(histogram.bucket) == count
    assert histogram.bucket_limit == sorted(set(histogram.bucket_limit))


def test_restarts_neither_repeat_nor_lose_a_point(job, tmp_path):
    for step in (35, 38, 55, 70):
        crash_at(job, TensorBoard(tmp_path, every=10), step, tmp_path / "checkpoints")
    assert shown(tmp_path) == {
        "started": [(0, 35), (20, 55), (40, 70)],
        "loss": losses(10, 20, 30, 40, 50, 60, 70),
    }


def test_a_restart_reads_past_a_file_that_was_cut_short(job, tmp_path):
    train(job, TensorBoard(tmp_path, every=10), 30, tmp_path / "saved")
    [path] = tmp_path.glob("events*")
    path.write_bytes(path.read_bytes()[:-7])
    train(job, TensorBoard(tmp_path, every=10), 0, tmp_path / "saved", metrics={"accuracy": 1})
    assert shown(tmp_path) == {"loss": losses(10, 20), "accuracy": [(30, 1)]}


def test_going_back_sets_later_points_aside_only_when_training_goes_on(job, tmp_path):
    with nf.MonitoredSession(job.graph, [TensorBoard(tmp_path, every=10)]) as session:
        session.loop(job.train, 40)
        for step in 30, 10:
            session.set({job.graph.global_step: step, job.w: 100 - step})
            session.report({"test": 1})
        assert shown(tmp_path) == {"loss": losses(10, 20, 30, 40), "test": [(10, 1), (30, 1)]}
        session.loop(job.train, 10)
    assert shown(tmp_path) == {"loss": losses(10, 20), "test": [(10, 1)]}
    assert shown(tmp_path / "abandoned-1") == {"loss": losses(20, 30, 40), "test": [(30, 1)]}


def test_jobs_that_share_the_directory_are_runs_of_their_own(job, tmp_path):
    board = TensorBoard(tmp_path, every=10)
    for name, steps in ("a", 20), ("b", 30), ("a", 10), ("b", 10):
        last = train(job, board, steps, tmp_path / name)
    assert board.path == tmp_path / last
    assert shown(tmp_path) == {"loss": losses(10, 20, 30)}
    assert shown(board.path) == {"loss": losses(10, 20, 30, 40)}


def test_the_first_releases_run_and_pickle_go_on(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = Path(shutil.copytree(Path(__file__).with_name("first_release"), "logs"))
    [events] = old.glob("events*")
    events.rename(old / "events.out.tfevents.1.0.1")  # Before now, whatever the clock says.
    board = pickle.loads((old / "hook.pickle").read_bytes())
    train(job, board, 20, old / "step-20.safetensors")
    assert shown(old) == {"loss": losses(10, 20, 30, 40)}


def test_no_source_line_is_written(job, tmp_path):
    train(job, TensorBoard(tmp_path, every=1, trace=True), 1)
    [content] = [path.read_bytes() for path in tmp_path.iterdir()]
    assert (b"test_tensorboard.py:" in content, b"nf.Variable(" in content) == (True, False)


def test_each_run_records_the_loss_of_its_own_optimizer(tmp_path):
    with nf.Graph() as graph:
        inputs = [nf.placeholder("float32", []) for _ in range(2)]
        steps = [nf.optimizers.SGD(0.0).minimize(x * nf.Variable(1.0)) for x in inputs]
    with nf.MonitoredSession(graph, [TensorBoard(tmp_path, every=3)]) as session:
        for task in (0, 1) * 4:
            session.run(steps[task], {inputs[task]: 5 + task})
    assert shown(tmp_path) == {"loss/0": [(3, 5), (7, 5)], "loss/1": [(4, 6), (6, 6), (8, 6)]}


def test_a_full_disk_is_an_error_and_tears_nothing(job, tmp_path):
    with nf.MonitoredSession(job.graph, [TensorBoard(tmp_path, every=10)]) as session:
        session.loop(job.train, 10)
        [path] = tmp_path.iterdir()
        full = pytest.raises(nf.errors.ResourceExhaustedError, match=tmp_path.name)
        with full, files_limited_to(path.stat().st_size + 5):
            session.report({"accuracy": 1})
        session.loop(job.train, 10)
    assert shown(tmp_path) == {"loss": losses(10, 20)}


def test_an_error_leaves_no_file_open(job, tmp_path):
    board = TensorBoard(tmp_path)
    crash_at(job, board, 5, tmp_path / "checkpoints")
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_tags_stay_text_and_other_things_become_text(job, tmp_path):
    tags = ["../../up", "a\nb", "損失", "<b>"]
    metrics = dict.fromkeys(tags, 1) | {"\udc80": 1e300, "x": "text", "y": [[1], [2, 3]]}
    train(job, TensorBoard(tmp_path / "run"), 0, metrics=metrics)
    others = {r"\udc80": [(0, np.inf)], "x": [(0, b"text")], "y": [(0, b"[[1], [2, 3]]")]}
    assert shown(tmp_path / "run") == {tag: [(0, 1)] for tag in tags} | others
    assert len(list(tmp_path.rglob("*"))) == 2


def test_what_a_later_hook_reports_at_the_end_is_kept(job, tmp_path):
    class Final(nf.hooks.Hook):
        def end(self, session):
            session.report({"final": 1})

    with nf.MonitoredSession(job.graph, [TensorBoard(tmp_path, every=10), Final()]) as session:
        session.loop(job.train, 10)
    assert shown(tmp_path) == {"loss": losses(10), "final": [(10, 1)]}


def test_it_pickles_while_it_writes(job, tmp_path):
    board = TensorBoard(tmp_path, every=10, tensors={"loss": job.w})
    with nf.MonitoredSession(job.graph, [board]) as session:
        session.loop(job.train, 10)
        copy = pickle.loads(pickle.dumps(board))
        session.save(tmp_path / "saved")
    train(job, copy, 10, tmp_path / "saved")
    assert shown(tmp_path) == {"loss": losses(10, 20)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directory": None}, "directory must be a path"),
        ({"directory": "gs://bucket/run"}, "local directory"),
        ({"every": 0.5}, "every must be"),
        ({"histograms": "no"}, "histograms must be True or False"),
        ({"trigger": 100}, "Expected a trigger"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        TensorBoard(**{"directory": tmp_path} | options)


def test_it_is_a_sound_hook(tmp_path):
    check_hook(lambda: TensorBoard(tmp_path, every=2, histograms=True))


def test_importing_it_imports_no_heavy_library():
    code = "import sys, numflow_tensorboard; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numflow_tensorboard" in modules
    assert not {"google_crc32c", "tensorboard"} & set(modules)


def test_the_readmes_example_runs_with_the_installed_plugin(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS", raising=False)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_the_graph_is_written_and_traces_name_its_nodes(tmp_path):
    with nf.Graph(seed=0) as graph:
        y = nf.nn.Dense(3)(nf.constant(np.ones((2, 5), "float32")))
        step = nf.optimizers.SGD(0.1).minimize(nf.sum(y, name="loss"))
    with nf.MonitoredSession(graph, [TensorBoard(tmp_path, every=2, trace=True)]) as session:
        session.loop(step, 5)
    run = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    nodes = {node.name: node for node in run.Graph().node}
    assert all(name.lstrip("^") in nodes for node in nodes.values() for name in node.input)
    assert run.Tags()["run_metadata"] == ["step_2", "step_4"]
    [device] = run.RunMetadata("step_4").step_stats.dev_stats
    timed = {nodes[x.node_name].op for x in device.node_stats if "/part" not in x.node_name}
    assert {"matmul", "sum"} <= timed
    assert [point.step for point in run.Scalars("loss")] == [2, 4, 5]


def test_a_new_run_still_shows_a_graph(job, tmp_path):
    for _ in range(2):
        train(job, TensorBoard(tmp_path), 1)
    run = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert len(run.Tensors("__run_graph__")) == 1


def test_nothing_is_traced_unasked(job, tmp_path):
    train(job, TensorBoard(tmp_path, every=2), 4)
    tags = event_accumulator.EventAccumulator(str(tmp_path)).Reload().Tags()
    assert (tags["graph"], tags["run_metadata"]) == (True, [])
