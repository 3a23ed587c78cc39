"""Monitored sessions, triggers and the built-in hooks."""

import logging
import pickle
import re
import time
from dataclasses import dataclass

import numpy as np
import pytest
from support import classifier

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from numflow.hooks import (
    Hook,
    NoHookTrigger,
    SessionRunArgs,
    StepHookTrigger,
    StopAtStep,
    TensorLogger,
    TimeHookTrigger,
    TriggeredHook,
)


class Recorder(TriggeredHook):
    def __init__(self, trigger, fetches=None, trigger_at_end=True):
        super().__init__(trigger, trigger_at_end)
        self.fetches, self.steps, self.values, self.elapsed, self.firsts = fetches, [], [], [], []

    def on_first_trigger(self, run_context):
        self.firsts.append(run_context.step)

    def on_trigger(self, step, elapsed, run_result, session):
        self.steps.append(step)
        self.values.append(run_result.values)
        self.elapsed.append(elapsed)


class Diary(Hook):
    """Writes each call to `events`, and raises in the one called `fails`."""

    def __init__(self, name, events, fails=None, args=None):
        self.name, self.events, self.fails, self.args = name, events, fails, args

    def note(self, event, *details):
        self.events.append((self.name, event, *details))
        if event == self.fails:
            raise RuntimeError(f"{self.name} failed")

    def begin(self):
        self.note("begin")

    def after_session_creation(self):
        self.note("created")

    def before_session_run(self, run_context):
        self.note("before", run_context.step)
        return self.args

    def after_session_run(self, run_result):
        self.note("after", run_result.values)

    def on_metrics(self, step, metrics):
        self.note("metrics", step, metrics)

    def end(self):
        self.note("end")

    def on_error(self, error):
        self.note("error", str(error))


@pytest.fixture
def tick(graph):
    return graph.global_step.assign_add(1)


def test_lifecycle_in_list_order_with_each_hooks_own_values(graph, tick):
    x, events = nf.placeholder("float32", [], "x"), []
    a = Diary("a", events, args=SessionRunArgs(fetches={"twice": x * 2}, feeds={"x": 4}))
    with nf.MonitoredSession(graph, [a, Diary("b", events)]) as session:
        assert session.run([tick, x]) == [1, 4]
        session.report({"accuracy": 1})
    assert events == [
        *[(name, event) for event in ("begin", "created") for name in "ab"],
        ("a", "before", 0),
        ("b", "before", 0),
        ("a", "after", {"twice": 8}),
        ("b", "after", None),
        *[(name, "metrics", 1, {"accuracy": 1}) for name in "ab"],
        *[(name, "end") for name in "ab"],
    ]


def test_an_error_goes_to_on_error_and_every_hook_is_closed(graph, tick):
    events = []
    hooks = [Diary("a", events, "error"), Diary("b", events, "after")]
    with (
        pytest.raises(RuntimeError, match="b failed") as caught,
        nf.MonitoredSession(graph, hooks) as session,
    ):
        session.loop(tick)
    assert events[-2:] == [("a", "error", "b failed"), ("b", "error", "b failed")]
    assert "after_session_run of the hook Diary" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="a failed"):
        nf.MonitoredSession(graph, [Diary("a", events, "end"), Diary("b", events)]).close()
    assert events[-2:] == [("a", "end"), ("b", "end")]


def test_two_feeds_for_one_tensor_are_refused(graph):
    x = nf.placeholder("float32", [], "x")
    with nf.MonitoredSession(graph, [Diary("a", [], args=SessionRunArgs(feeds={x: 1}))]) as session:
        assert session.run(x) == 1
        with pytest.raises(InvalidArgumentError, match="both the caller and the hook Diary"):
            session.run(x, {x: 2})


def test_marked_methods_work_without_the_base_class_and_equal_hooks_both_run(graph, tick):
    @dataclass
    class Counter:
        runs: int = 0

        @nf.hookimpl
        def after_session_run(self):
            self.runs += 1

    hooks = [Counter(), Counter()]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(tick, 3)
    assert hooks == [Counter(3), Counter(3)]


def test_what_is_not_a_hook_is_refused(graph):
    class WrongArgument(Hook):
        def end(self, sess):
            pass

    for hook, cause in (WrongArgument(), "sess"), (StopAtStep, "instance"), (print, "not a hook"):
        with pytest.raises(InvalidArgumentError, match=cause):
            nf.MonitoredSession(graph, [hook])
    with pytest.raises(InvalidArgumentError, match="steps must be at least 1"):
        StepHookTrigger(0)
    with pytest.raises(InvalidArgumentError, match="StepHookTrigger"):
        TensorLogger({}, 100)


def test_every_3_over_8_runs_fires_at_3_6_and_the_end(graph, tick):
    hook, only_end = Recorder(StepHookTrigger(3), graph.global_step), Recorder(NoHookTrigger())
    with nf.MonitoredSession(graph, [hook, only_end, StopAtStep(8)]) as session:
        assert session.loop(tick) == 8
    assert (hook.steps, only_end.steps, hook.firsts) == ([3, 6, 8], [8], [2])
    assert hook.values == [2, 5, 8]  # What each run began with.
    assert [elapsed and elapsed[1] for elapsed in hook.elapsed] == [None, 3, 2]


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_step_that_jumps_fires_when_it_passes_a_multiple(graph, is_constant):
    jump = graph.global_step.assign_add(4 if is_constant else nf.Variable(4))
    hook = Recorder(StepHookTrigger(10))
    with nf.MonitoredSession(graph, [hook, StopAtStep(30)]) as session:
        assert session.loop(jump) == 8
    assert hook.steps == [12, 20, 32]


def test_hooks_in_a_cycle_join_the_run_that_advances_the_step(graph, tick):
    ds = nf.Variable(0)
    hook = Recorder(StepHookTrigger(4), ds)
    with nf.MonitoredSession(graph, [hook, StopAtStep(9)]) as session:
        d = ds.assign_add(1)
        assert session.loop(nf.cycle(d, d, tick, d)) == 9
    assert (hook.steps, hook.values) == ([4, 8, 9], [11, 23, 26])


def test_a_time_trigger_fires_at_first_and_then_after_its_time(graph, tick):
    class Stopping(Recorder):
        def on_trigger(self, step, elapsed, run_result, session):
            super().on_trigger(step, elapsed, run_result, session)
            if len(self.steps) == 3:
                session.request_stop()

    hook = Stopping(TimeHookTrigger(0.02))
    with nf.MonitoredSession(graph, [hook]) as session:
        session.loop(tick)
    assert (hook.steps[0], len(hook.steps)) == (1, 3)
    assert all(seconds >= 0.02 for seconds, _ in hook.elapsed[1:])


def test_a_deadline_makes_a_hook_due_in_a_loop_that_does_not_train(graph):
    class Timer(Hook):
        deadline = time.monotonic() + 0.05

        def next_due(self):
            return self.deadline

        def after_session_run(self, run_context):
            run_context.request_stop()

    with nf.MonitoredSession(graph, [Timer()]) as session:
        assert session.loop(nf.random.normal([2])) > 0
    assert time.monotonic() >= Timer.deadline


def test_the_last_firing_uses_the_last_batch_and_feeds_and_writes_nothing(graph, tick):
    x, scale = nf.data.Dataset(np.arange(5)).batch(2).next(), nf.placeholder("int64", [])
    total = nf.Variable(0)
    train = nf.group(total.assign_add(nf.sum(x) * scale), tick)
    hooks = [Recorder(NoHookTrigger(), [nf.sum(x) * scale, total, train]) for _ in range(2)]
    with nf.MonitoredSession(graph, hooks) as session:
        while not session.should_stop:
            session.run(train, {scale: 10})
    assert [hook.values for hook in hooks] == [[[40, 100, None]]] * 2


def test_only_the_end_of_a_loops_own_data_stops_it(graph, tick):
    own, other = nf.data.Dataset(np.arange(3)), nf.data.Dataset(np.arange(2))
    train = nf.group(nf.Variable(0).assign_add(own.next()), tick)
    with nf.MonitoredSession(graph) as session:
        assert (session.loop(train), session.should_stop) == (3, True)
        session.rewind(own)
        assert not session.should_stop
    hook = Recorder(StepHookTrigger(1), other.next())
    with pytest.raises(OutOfRangeError, match="dataset_1"), nf.MonitoredSession(graph, [hook]) as s:
        s.loop(train)


def test_a_finished_job_trains_nothing_but_still_evaluates(graph, tick):
    for last_step, restored in (0, None), (5, 5):
        hook = Recorder(StepHookTrigger(1))
        with nf.MonitoredSession(graph, [StopAtStep(last_step), hook]) as session:
            if restored:
                session.set({"global_step": restored})
            assert (session.loop(tick), session.should_stop) == (0, True)
            with pytest.raises(FailedPreconditionError, match="should_stop"):
                session.run(tick)
            assert session.run(graph.global_step + 0) == last_step
        assert hook.steps == []


def test_tensor_logger(graph, tick, caplog):
    nf.multiply(graph.global_step, 0.5, name="half")
    plain = TensorLogger({"half": "half", "many": nf.constant(np.arange(8))}, StepHookTrigger(2))
    custom = TensorLogger({"h": "half"}, StepHookTrigger(3), False, lambda v: f"%s {v['h']}")
    with nf.MonitoredSession(graph, [plain, custom]) as session:
        session.loop(tick, 3)
    assert {(record.name, record.levelno) for record in caplog.records} == {
        ("numflow", logging.INFO)
    }
    first, second, last = caplog.messages
    assert first == "step 2 (    N/A    ) half = 0.5, many = [0, 1, 2, ..., 5, 6, 7]"
    assert second == "%s 1.0"
    assert re.match(r"step 3 \( +\d+\.\d{3} s\) half = 1.5,", last)


def test_built_in_hooks_pickle_after_use(graph, tick, caplog):
    hooks = [TensorLogger({"step": graph.global_step}, StepHookTrigger(9)), StopAtStep(2)]
    for _ in range(2):
        with nf.MonitoredSession(graph, hooks) as session:
            session.loop(tick)
        hooks = pickle.loads(pickle.dumps(hooks))
    assert caplog.messages == ["step 2 (    N/A    ) step = 2"] * 2


def evaluation(graph):
    """Training, and a pass over other data that keeps its total in a variable."""
    data, total = nf.data.Dataset(np.arange(4)).batch(2), nf.Variable(0)
    train = nf.optimizers.SGD(1).minimize(nf.Variable(1.0))
    return train, data, total, total.assign_add(nf.sum(data.next()))


@pytest.mark.parametrize("last_step", [6, 7])
def test_a_hook_can_still_evaluate_after_the_stop(graph, last_step):
    train, data, total, add = evaluation(graph)

    class Evaluating(Recorder):
        def on_trigger(self, step, elapsed, run_result, session):
            session.rewind(data)
            session.set({total: 0})
            self.values.append((session.loop(add), session.get(total)))

    hook = Evaluating(StepHookTrigger(6))
    with nf.MonitoredSession(graph, [StopAtStep(last_step), hook]) as session:
        session.loop(train)
    assert hook.values == [(2, 6)] * (last_step - 5)


def test_the_end_of_an_evaluations_data_does_not_stop_training(graph):
    train, _, _, add = evaluation(graph)
    with nf.MonitoredSession(graph, [StopAtStep(3)]) as session:
        assert session.loop(add) == 2
        while not session.should_stop:
            session.run(train)
        assert session.get("global_step") == 3


def test_the_last_firing_is_not_misled_by_a_rewind_a_reused_array_or_an_earlier_session(
    graph, tick
):
    data, fed = nf.data.Dataset(np.arange(5)).batch(2), nf.placeholder("float64", [1])
    train = nf.group(nf.Variable(0).assign_add(nf.sum(data.next())), tick)
    hook = Recorder(NoHookTrigger(), [data.next()[0], fed[0]])
    for _ in range(2):
        with nf.MonitoredSession(graph, [hook]) as session:
            session.loop(train, feeds={fed: (array := np.ones(1))})
            session.rewind(data)
            array[:] = 99
    assert hook.values == [[4, 1]] * 2


@pytest.mark.parametrize("name", ["after_sesion_run", "after_run", "beign", "on_end"])
def test_a_misspelt_method_is_refused(graph, name):
    hook = type("Typo", (Hook,), {name: lambda self: None})()
    with pytest.raises(InvalidArgumentError, match=r"did you mean (after_session_run|begin|end)"):
        nf.MonitoredSession(graph, [hook])


def test_options_are_merged_and_only_those_who_ask_get_metadata(graph, tick):
    class Asking(Hook):
        def __init__(self, **args):
            self.args = SessionRunArgs(**args)

        def before_session_run(self):
            return self.args

        def after_session_run(self, run_result):
            self.result = run_result

    own = nf.RunOptions(timeout_in_ms=50_000)
    hooks = [Asking(want_metadata=True), Asking(options=nf.RunOptions(timeout_in_ms=9000))]
    with nf.MonitoredSession(graph, hooks) as session:
        session.run(tick, options=own)
        with pytest.raises(InvalidArgumentError, match=r"nf.RunOptions"):
            session.run(tick, options={"trace_level": 3})
    assert own == nf.RunOptions(timeout_in_ms=50_000)
    assert hooks[1].result.options == nf.RunOptions(trace_level="FULL_TRACE", timeout_in_ms=9000)
    assert [type(hook.result.run_metadata) for hook in hooks] == [nf.RunMetadata, type(None)]


@pytest.mark.parametrize(
    ("epochs", "steps", "stop", "expected"),
    [(None, None, 9, 9), (None, 5, 9, 7), (2, 50, 99, 14), (2, None, 99, 14)],
)
def test_the_context_knows_where_training_will_end(epochs, steps, stop, expected):
    class Forecasts(Hook):
        def after_session_run(self, run_context):
            seen.append(run_context.last_step)

    job, seen = classifier(epochs=epochs), []
    with nf.MonitoredSession(job.graph, [Forecasts(), StopAtStep(stop)]) as s:
        s.loop(job.train, 2)
        assert s.loop(job.train, steps) == expected - 2
    assert seen == [2, 2, *[expected] * (expected - 2)]


def test_a_hook_that_repeats_its_fetch_may_change_its_feeds(graph, tick):
    x, events = nf.placeholder("int64", []), []

    class Feeding(Diary):
        def before_session_run(self, run_context):
            return SessionRunArgs(x, {x: run_context.step * 2})

    with nf.MonitoredSession(graph, [Feeding("a", events)]) as session:
        session.loop(tick, 3)
    assert [event[2] for event in events if event[1] == "after"] == [0, 2, 4]


def test_the_context_says_whether_a_run_trains_and_how_it_moves_the_step(graph):
    w, step = nf.Variable(1.0), graph.global_step
    train, mean = nf.optimizers.SGD(0.1).minimize(w * w), nf.nn.metrics.Mean(w)
    accumulate = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 2).minimize(w * w)
    expected = [  # The run, `trains`, `max_advance` and the step after the run.
        (train, True, 1, 1),
        (w, False, 0, 1),
        (mean.update, False, 0, 1),
        (w.assign(2.0), True, 0, 1),
        (accumulate, True, 1, 1),
        (accumulate, True, 1, 2),
        (step.assign_add(3), True, 3, 5),
        (step.assign_add(step), True, None, 10),
    ]
    seen = []

    class Asking(Hook):
        def before_session_run(self, run_context):
            assert run_context.current_step == run_context.step

        def after_session_run(self, run_context):
            seen.append((run_context.trains, run_context.max_advance, run_context.current_step))

    with nf.MonitoredSession(graph, [Asking()]) as session:
        for node, *_ in expected:
            session.run(node)
        session.loop(train, 1)
    assert seen == [*(row[1:] for row in expected), (True, 1, 11)]
