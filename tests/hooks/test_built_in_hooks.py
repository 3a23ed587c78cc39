"""The built-in hooks, but for CheckpointSaver."""

import errno
import itertools
import json
import pickle
import re
import time

import numpy as np
import pytest
from support import assert_identical, classifier, hook_scripts, state_of

import numflow as nf
from numflow import hooks
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NonFiniteError
from numflow.hooks import NoHookTrigger, StepHookTrigger, StopAtStep
from numflow.runtime.executable import Executable
from numflow.testing import check_hook
from numflow.testing.hooks import run_scripts


class Reporter(hooks.TriggeredHook):
    """Reports `values[step]` as "m"."""

    def __init__(self, *values):
        super().__init__(StepHookTrigger(1))
        self.values = (None, *values)

    def on_trigger(self, step, elapsed, run_result, session):
        session.report({"m": self.values[step]})


class Listener(hooks.Hook):
    def __init__(self):
        self.heard, self.is_closed = [], False

    def on_metrics(self, step, metrics):
        assert not self.is_closed
        self.heard.append((step, metrics))

    def end(self):
        self.is_closed = True


@pytest.fixture
def descent(graph):
    """w is minus the step."""
    return nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0, "w"))


def test_loss_and_step_rate_loggers(graph, descent, caplog):
    listener = Listener()
    loggers = [hooks.LossLogger(StepHookTrigger(4)), hooks.StepRateLogger(StepHookTrigger(4))]
    with nf.MonitoredSession(graph, [listener, *loggers]) as session:
        session.loop(descent, 9)
    losses = [re.sub(r" \(.*\)", "", line) for line in caplog.messages if "loss" in line]
    assert losses == ["step 4 loss = -3", "step 8 loss = -7", "step 9 loss = -9"]
    assert [step for step, x in listener.heard if x.get("steps_per_second", 0) > 0] == [8, 9]
    assert [x["loss"] for _, x in listener.heard if "loss" in x] == [-3, -7, -9]
    nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0))
    with pytest.raises(FailedPreconditionError, match=r"needs loss=.* 2 losses"):
        nf.MonitoredSession(graph, [hooks.StopOnLossChange()])


@pytest.mark.parametrize("natively", [True, False])
def test_stop_after_seconds(graph, descent, natively):
    start = time.monotonic()
    with nf.MonitoredSession(graph, [hooks.StopAfterSeconds(0.2)]) as session:
        while not session.should_stop:
            session.loop(descent) if natively else session.run(descent)
    assert time.monotonic() - start >= 0.2


def test_stop_on_loss_change_compares_with_the_previous_loss(graph):
    losses = nf.constant([9, 5, 5, 4, 4.05, 4.1, 4.15, 0])
    hook = hooks.StopOnLossChange(StepHookTrigger(1), absolute=0.1, patience=3, loss="loss")
    nf.take(losses, graph.global_step, name="loss")
    with nf.MonitoredSession(graph, [hook]) as session:
        assert session.loop(graph.global_step.assign_add(1)) == 7


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stopping_restores_the_best_weights_at_once(graph, descent, mode, sign):
    values = sign * np.array([np.nan, 5, 3, 4, 2, 1.95, np.nan, 7, 0])
    hook = hooks.EarlyStopping("m", patience=3, mode=mode, min_delta=0.1)
    with nf.MonitoredSession(graph, [hook, Reporter(*values)]) as session:
        assert session.loop(descent) == 8
        assert session.get(["w", "global_step"]) == [-5, 8]
    assert (hook.best, hook.best_step) == (sign * 2, 5)


def test_early_stopping_restores_at_any_other_end(graph, descent):
    final = hooks.FinalOps("w")
    with nf.MonitoredSession(
        graph, [Reporter(2, 1, 3), hooks.EarlyStopping("m", mode="min"), final]
    ) as s:
        s.loop(descent, 3)
    assert final.values == -2


def test_reduce_on_plateau(graph, descent):
    hook = hooks.ReduceOnPlateau("m", mode="min", factor=0.5, patience=2, min_scale=0.2)
    with nf.MonitoredSession(graph, [Reporter(*[1] * 10), hook]) as session:
        session.loop(descent, 10)
        assert session.get("w") == pytest.approx(-(3 + 2 * 0.5 + 2 * 0.25 + 3 * 0.2))


def test_the_evaluator_weighs_a_short_batch_rightly_and_moves_nothing(rng):
    job, listener = classifier(), Listener()
    features, labels = rng.standard_normal((37, 8), np.float32), rng.integers(0, 3, 37)
    with job.graph:
        x, y = nf.data.Dataset((features, labels)).shuffle().repeat().batch(16).next()
        each = nf.nn.softmax_cross_entropy(job.model(x, training=False), y)
        metrics = {"each": each, "mean": nf.mean(each), "ones": (each, y == 1)}
        noisy = nf.mean(job.model(x, training=True))
    evaluator = hooks.Evaluator(metrics | {"noisy": noisy}, StepHookTrigger(4))
    with nf.MonitoredSession(job.graph, [listener, evaluator]) as session:
        session.run(each)
        session.loop(job.train, 9)
        state, losses = state_of(session), session.run(each, {x: features, y: labels})
    with nf.Session(job.graph) as plain:
        plain.run(each)
        plain.loop(job.train, 9)
        assert_identical(state_of(plain), state)
    assert [step for step, _ in listener.heard] == [4, 8, 9]
    expected = [losses.mean(), losses.mean(), losses[labels == 1].mean()]
    assert [evaluator.values[name] for name in metrics] == pytest.approx(expected)


def test_the_evaluator_takes_feeds_and_refuses_training_data():
    job = classifier()
    feeds = {job.x: job.features, job.y: job.labels}
    evaluator = hooks.Evaluator({"right": job.y >= 0}, NoHookTrigger(), feeds=feeds)
    with nf.MonitoredSession(job.graph, [evaluator]) as session:
        session.run(job.train)
    assert evaluator.values == {"right": 1}
    with pytest.raises(InvalidArgumentError, match="training data"):
        nf.MonitoredSession(job.graph, [hooks.Evaluator({"loss": job.loss}, NoHookTrigger())])


@pytest.mark.parametrize(
    ("make_loss", "culprit"),
    [
        (lambda w, x: nf.multiply(w, 1 / x, name="loss"), "The loss 'loss'"),
        (lambda w, x: nf.add(w * x, nf.log(x), name="loss"), "The loss 'loss'"),
        (lambda w, x: nf.sqrt(w - nf.stop_gradient(w) + x), "The gradient of 'w'"),
    ],
)
def test_the_nan_guard_stops_before_the_bad_update(graph, make_loss, culprit):
    x = nf.data.Dataset(np.float32([1] * 6 + [0, 1])).next()
    train = nf.optimizers.Adam(0.1).minimize(make_loss(nf.Variable(1.0, "w"), x))
    with nf.Session(graph) as plain, nf.MonitoredSession(graph, [hooks.NanGuard()]) as session:
        with pytest.raises(
            NonFiniteError, match=f"{culprit} is NaN or infinite at step 7;"
        ) as info:
            session.loop(train)
        assert "test_built_in_hooks.py" in str(info.value)
        plain.loop(train, 6)
        assert_identical(state_of(session), state_of(plain))
        assert plain.loop(train) == 2  # Another session of the graph is not guarded.


def test_the_nan_guard_covers_late_optimizers_plain_writes_and_fed_gradients(graph):
    w, x = nf.Variable(1.0, "w"), nf.placeholder("float32", [])
    with nf.MonitoredSession(graph, [hooks.NanGuard()]) as session:
        with pytest.raises(NonFiniteError, match="new value of 'w'"):
            session.run(w.assign(x), {x: np.inf})
        optimizer = nf.optimizers.SGD(1.0)
        train = optimizer.apply_gradients(pairs := optimizer.compute_gradients(w * x))
        session.run(train, {pairs[0][0]: 3})  # The loss would need a feed.
        with pytest.raises(NonFiniteError, match=r"gradient of 'w' .* step 2"):
            session.run(train, {pairs[0][0]: np.nan})
        assert session.get(w) == -2


def test_hooks_that_are_not_due_do_not_leave_the_native_loop(monkeypatch, tmp_path):
    job, launches, launch = classifier(rows=96), [], Executable.launch
    monkeypatch.setattr(Executable, "launch", lambda *a: launches.append(1) or launch(*a))
    trigger = StepHookTrigger(1000)
    idle = [hooks.NanGuard(), hooks.LossLogger(trigger), hooks.CheckpointSaver(tmp_path, trigger)]
    with nf.MonitoredSession(job.graph, [*idle, hooks.StopAfterSeconds(999)]) as session:
        launches.clear()
        session.loop(job.train, 3000)
        guarded = state_of(session)
    assert len(launches) < 60
    with nf.Session(job.graph) as plain:
        plain.loop(job.train, 3000)
        assert_identical(state_of(plain), guarded)


def test_feed_fn_is_used_up_only_by_training_and_may_end_it(graph):
    x = nf.placeholder("int64", [], "x")
    train, numbers = nf.Variable(0, "total").assign_add(x), iter([1, 20, 300])
    final = hooks.FinalOps({"sum": "total"})
    with nf.MonitoredSession(graph, [hooks.FeedFn(lambda: {"x": next(numbers)}), final]) as session:
        assert [session.run(fetch) for fetch in (x, x, train, x)] == [1, 1, 1, 1]
        assert session.run(x, {x: 7}) == 7
        assert (session.loop(train), session.should_stop) == (2, True)
    assert final.values == {"sum": 321}


def test_feed_fn_is_called_for_each_run_if_nothing_trains_on_it(graph):
    x, numbers = nf.placeholder("int64", []), itertools.count()
    with nf.MonitoredSession(graph, [hooks.FeedFn(lambda: {x: next(numbers)})]) as session:
        assert [session.run(x) for _ in range(3)] == [0, 1, 2]


EVERY_3 = StepHookTrigger(3)
FACTORIES = {
    "tensors": lambda: hooks.TensorLogger({"loss": "loss"}, EVERY_3),
    "loss": lambda: hooks.LossLogger(EVERY_3),
    "rate": lambda: hooks.StepRateLogger(EVERY_3),
    "step": lambda: StopAtStep(7),
    "seconds": lambda: hooks.StopAfterSeconds(0),
    "change": lambda: hooks.StopOnLossChange(EVERY_3, relative=0.9, patience=2),
    "evaluator": lambda: hooks.Evaluator({"val_loss": "val_loss"}, EVERY_3),
    "guard": hooks.NanGuard,
    "average": lambda: hooks.AverageWeights(0.8, start_step=2),
    "feed": lambda: hooks.FeedFn(dict),
    "final": lambda: hooks.FinalOps("loss"),
    "early": lambda: hooks.EarlyStopping("val_loss", patience=1),
    "plateau": lambda: hooks.ReduceOnPlateau("val_loss", patience=1),
}


@pytest.mark.hypothesis
@pytest.mark.parametrize("name", FACTORIES)
def test_each_passes_check_hook_and_pickles_after_use(name):
    made = []

    def factory():
        made.append(pickle.loads(pickle.dumps(made[-1])) if made else FACTORIES[name]())
        return made[-1]

    # A hook with no state has little to lose in a resume, so only `tox -e fuzz` compares those.
    is_stateless = name in ("tensors", "step", "seconds", "feed", "final")
    check = run_scripts if is_stateless and hook_scripts() == 1 else check_hook
    check(factory, changes_training=name in ("early", "plateau"), examples=hook_scripts())
    assert len(made) > 6


def test_tensors_pickle_as_their_names():
    job = classifier()
    given = [
        hooks.LossLogger(loss=job.loss),
        hooks.StopOnLossChange(loss=job.loss),
        hooks.Evaluator({"l": job.loss}, EVERY_3, feeds={job.x: job.features, job.y: job.labels}),
        hooks.FinalOps([job.loss], {job.x: job.features, job.y: job.labels}),
    ]
    copies, other = pickle.loads(pickle.dumps(given)), classifier()
    with nf.MonitoredSession(other.graph, copies) as session:
        session.loop(other.train, 3)
    assert copies[3].values == [pytest.approx(copies[2].values["l"])]


def test_the_profiler_writes_what_it_has_when_training_fails(graph, descent, tmp_path):
    profiler = hooks.Profiler(tmp_path, StepHookTrigger(1), steps=20)
    with pytest.raises(KeyError), nf.MonitoredSession(graph, [profiler]) as session:
        {}[session.loop(descent, 3)]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["trace-1.json", "trace-1.pb"]


def test_each_job_keeps_its_traces_and_none_quotes_the_source(graph, descent, tmp_path):
    jobs = []
    for _ in range(2):
        with nf.MonitoredSession(graph, [hooks.Profiler(tmp_path, StepHookTrigger(1))]) as session:
            session.run(descent)
            jobs.append(session.job.id)
    traces = [(tmp_path / name).read_text() for name in ("trace-1.1.json", "trace-1.json")]
    assert [json.loads(text)["otherData"]["job"] for text in traces] == jobs
    for content in (path.read_bytes() for path in tmp_path.iterdir()):
        assert (b"test_built_in_hooks.py:" in content, b".minimize(" in content) == (True, False)


def test_a_full_disk_is_a_clear_error_in_the_profiler(graph, descent, tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with nf.MonitoredSession(graph, [hooks.Profiler(tmp_path, StepHookTrigger(2))]) as session:
        session.run(descent)
        monkeypatch.setattr("numflow._files.os.fsync", refuse)
        with pytest.raises(nf.errors.ResourceExhaustedError, match="write a trace"):
            session.run(descent)
    assert not list(tmp_path.iterdir())


def test_a_restore_ends_a_trace_and_restarts_the_step_rate(graph, descent, tmp_path):
    with nf.Session(graph) as session:
        session.loop(descent, 100)
        later = session.snapshot()
    every, listener = StepHookTrigger(2), Listener()
    listed = [listener, hooks.StepRateLogger(every), hooks.Profiler(tmp_path, every, steps=9)]
    with nf.MonitoredSession(graph, listed) as session:
        session.loop(descent, 2)
        session.restore(later)
        session.loop(descent, 4)
    assert [step for step, _ in listener.heard] == [104]
    assert {path.stem for path in tmp_path.iterdir()} == {"trace-2", "trace-102"}
