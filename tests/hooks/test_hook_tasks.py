"""Hooks in a graph with several tasks, at the end of data, and under Ctrl-C."""

import re
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import numflow as nf
from numflow import hooks
from numflow.errors import NonFiniteError, OutOfRangeError
from numflow.hooks import StepHookTrigger
from numflow.runtime.executable import Executable

EVERY_STEP = StepHookTrigger(1)


def task(optimizer=None, **options):
    """The loss is the value that is fed."""
    x, w = nf.placeholder("float32", []), nf.Variable(1.0)
    optimizer, loss = optimizer or nf.optimizers.SGD(0.0), w * x
    train = optimizer.minimize(loss, **options)
    return SimpleNamespace(x=x, w=w, loss=loss, optimizer=optimizer, train=train)


def logged(caplog):
    return [re.sub(r" \(.*\)", "", line) for line in caplog.messages]


@pytest.mark.parametrize("kind", ["default", "given", "shared optimizer", "fed by a hook"])
def test_each_run_logs_the_loss_that_it_minimises(graph, caplog, kind):
    a = task()
    b = task(a.optimizer if kind == "shared optimizer" else None)
    logger = hooks.LossLogger(StepHookTrigger(3))
    if kind == "given":
        logger = hooks.TensorLogger({"loss/0": a.loss, "loss/1": b.loss}, StepHookTrigger(3))
    feeder = [hooks.FeedFn(lambda: {a.x: 5, b.x: 7})] * (kind == "fed by a hook")
    with nf.MonitoredSession(graph, [logger, *feeder]) as session:
        for one, value in [(a, 5), (b, 7)] * 4:
            session.run(one.train, None if feeder else {one.x: value})
    lines = ["loss/1 = 7", "loss/0 = 5"]
    assert logged(caplog) == [f"step {step} {lines[step % 2]}" for step in (3, 4, 6, 7, 8)]


@pytest.mark.parametrize("natively", [True, False])
def test_each_task_that_trains_is_logged_in_each_period(graph, caplog, natively):
    a, b = task(), task()
    feeds, logger = {a.x: 5, b.x: 7}, hooks.LossLogger(StepHookTrigger(4), trigger_at_end=False)
    with nf.MonitoredSession(graph, [logger]) as session:
        if natively:
            session.loop(nf.cycle(a.train, b.train), 10, feeds)
        for one in [] if natively else [a, b] * 5:
            session.run(one.train, feeds)
        session.loop(b.train, 7, feeds)
        assert logger.next_due(17) == 20  # It has given up waiting for the task that has ended.
    steps = [int(line.split()[1]) for line in logged(caplog) if "loss/0" in line]
    assert (steps, len(caplog.messages)) == ([5, 9], 6)


def test_a_hook_on_one_task_waits_for_that_tasks_run(graph, caplog):
    a, b = task(), task()
    with nf.MonitoredSession(graph, [hooks.LossLogger(StepHookTrigger(2), loss=a.loss)]) as session:
        for one in a, b, a, b:
            session.run(one.train, {one.x: 5})
    assert logged(caplog) == ["step 3 loss = 5"]


def test_an_update_that_leaves_the_step_alone_is_logged_with_the_next(graph, caplog):
    critic, actor = task(advance_step=False), task()
    with nf.MonitoredSession(graph, [hooks.LossLogger(EVERY_STEP)]) as session:
        session.loop(nf.cycle(critic.train, actor.train), 1, {critic.x: 5, actor.x: 7})
    assert logged(caplog) == ["step 1 loss/0 = 5, loss/1 = 7"]


def test_the_context_names_the_optimizers_and_a_flush_needs_no_feeds(graph):
    a, b = task(), task(nf.optimizers.Accumulate(nf.optimizers.SGD(0.0), 2))
    seen = []

    class Spy(hooks.Hook):
        def after_session_run(self, run_context):
            seen.append(run_context.optimizers)

    with nf.MonitoredSession(graph, [Spy(), hooks.LossLogger(EVERY_STEP)]) as session:
        for fetch in a.train, a.loss, [a.train, b.train]:
            session.run(fetch, {a.x: 1, b.x: 1})
        session.run(b.optimizer.flush)
    assert seen == [[a.optimizer], [], [a.optimizer, b.optimizer], [b.optimizer]]


def test_the_guard_checks_each_loss_of_a_shared_optimizer(graph):
    x, optimizer = nf.placeholder("float32", []), nf.optimizers.SGD(0.0)
    first = optimizer.minimize(nf.Variable(1.0) + x)
    task(optimizer)
    with nf.MonitoredSession(graph, ["nan_guard"]) as session, pytest.raises(NonFiniteError):
        session.run(first, {x: np.nan})


@pytest.mark.parametrize("reader", ["run", "metric", "total", "training data"])
def test_only_the_end_of_the_training_data_is_quiet(graph, reader):
    x = nf.data.Dataset(np.ones(6, np.float32)).next()
    train = nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0) * x)
    y = nf.data.Dataset(np.ones(2, np.float32)).next()
    other = {"run": y, "training data": x, "total": nf.Variable(0.0, trainable=False).assign_add(y)}
    fetch = nf.nn.metrics.Mean(y).update if reader == "metric" else other[reader]
    with pytest.raises(OutOfRangeError), nf.MonitoredSession(graph) as session:
        [session.run(fetch) for _ in range(9)]
    with nf.MonitoredSession(graph) as session:
        [session.run(train) for _ in range(9)]


def test_a_hooks_data_that_ends_in_an_evaluation_is_not_quiet(graph):
    task()
    y, values = nf.placeholder("float32", []), iter([1])

    class Feeder(hooks.Hook):
        def before_session_run(self):
            return hooks.SessionRunArgs(feeds={y: next(values)})

    with pytest.raises(OutOfRangeError), nf.MonitoredSession(graph, [Feeder()]) as session:
        [session.run(y) for _ in range(2)]


@pytest.mark.parametrize(("drops", "expected"), [(False, (2, 1 - 1 - 3)), (True, (1, 1 - 1))])
def test_a_short_window_is_applied_when_a_feed_fn_ends(graph, caplog, drops, expected):
    one = task(nf.optimizers.Accumulate(nf.optimizers.SGD(1.0), 4, drop_remainder=drops))
    batches = iter([{one.x: value} for value in (1, 1, 1, 1, 2, 3, 4)])
    logger = hooks.TensorLogger({"x": one.x}, EVERY_STEP, trigger_at_end=False)
    with nf.MonitoredSession(graph, [logger, hooks.FeedFn(batches.__next__)]) as session:
        assert (session.loop(one.train), session.get(one.w)) == expected
    assert logged(caplog) == ["step 1 x = 1", "step 2 x = 4"][: expected[0]]


class Counter(hooks.Hook):
    """Counts the runs that it sees, and is interrupted in one."""

    def __init__(self, interrupted=None):
        self.interrupted, self.count = interrupted, 0

    def after_session_run(self):
        if self.count == self.interrupted:
            signal.raise_signal(signal.SIGINT)
        self.count += 1

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


@pytest.fixture
def ctrl_c_at(monkeypatch):
    """Sends SIGINT as the native call that reaches a given step returns."""
    launch, steps = Executable.launch, []

    def interrupted(self, *arguments):
        result = launch(self, *arguments)
        if steps and self._device.step >= steps[0]:
            steps.clear()
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(Executable, "launch", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield steps.append
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(("place", "saved"), [("step", 3), ("hook", 0)])
def test_ctrl_c_saves_unless_a_hook_was_cut_off(graph, tmp_path, ctrl_c_at, place, saved):
    tick = graph.global_step.assign_add(1)
    saver = hooks.CheckpointSaver(tmp_path, hooks.NoHookTrigger())
    counter = Counter(2 if place == "hook" else None)
    ctrl_c_at(3 if place == "step" else 99)
    with pytest.raises(KeyboardInterrupt), nf.MonitoredSession(graph, [saver, counter]) as session:
        session.loop(tick, 9)
    with nf.MonitoredSession(graph, [saver, counter := Counter()]) as session:
        assert session.get("global_step") == counter.count == saved


@pytest.mark.usefixtures("ctrl_c_at")
def test_ctrl_c_lets_a_logger_finish_and_saves(graph, tmp_path):
    tick = graph.global_step.assign_add(1)
    saver = hooks.CheckpointSaver(tmp_path, hooks.NoHookTrigger())
    logger = hooks.TensorLogger(
        {"step": "global_step"},
        StepHookTrigger(3),
        formatter=lambda _: str(signal.raise_signal(signal.SIGINT)),
    )
    with pytest.raises(KeyboardInterrupt), nf.MonitoredSession(graph, [saver, logger]) as session:
        session.loop(tick, 9)
    with nf.MonitoredSession(graph, [saver]) as session:
        assert session.get("global_step") == 3


def test_ctrl_c_keeps_the_place_in_a_cycle(graph, tmp_path, ctrl_c_at):
    w = nf.Variable(1)
    turns = nf.cycle(graph.global_step.assign_add(1), w.assign(w * 2), w.assign_add(1))
    listed = [hooks.CheckpointSaver(tmp_path, hooks.NoHookTrigger()), hooks.StopAtStep(4)]
    ctrl_c_at(2)
    with pytest.raises(KeyboardInterrupt), nf.MonitoredSession(graph, listed) as session:
        session.loop(turns)
    with nf.MonitoredSession(graph, listed) as session:
        assert (session.loop(turns), session.get(w)) == (1, 15)
