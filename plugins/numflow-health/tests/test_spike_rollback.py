import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numflow_health import LossSpikeError, SpikeRollback

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.testing import check_hook


def job_with(bad, window=1, offset=0.0):
    """A weight that follows its targets, which are near 1 except in the batches `bad`."""
    targets = 1 + np.resize(np.float32([0.1, -0.1]), 400)
    targets[list(bad)] = list(bad.values())
    with nf.Graph(seed=0) as graph:
        y = nf.data.Dataset(targets).batch(1).next()
        w = nf.Variable(0.0, name="w")
        optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.05, 0.5), window)
        train = optimizer.minimize(nf.mean(nf.square(w - y)) + offset)
    return SimpleNamespace(graph=graph, w=w, train=train, scale=optimizer.lr_scale)


class Course(nf.hooks.Recorder):
    """The steps from which training went on, and the reported metrics."""

    def begin(self, graph):
        super().begin(graph)
        self.starts, self.reports = [], []

    def train_from(self, session, step):
        self.starts.append(step)

    def on_metrics(self, step, metrics):
        self.reports.append((step, metrics))


@pytest.mark.parametrize(
    ("value", "step", "back"), [(1e4, 35, 20), (math.inf, 40, 20), (1e4, 3, 0), (math.nan, 1, 0)]
)
@pytest.mark.parametrize("window", [1, 2])
def test_a_spike_is_undone_and_its_batches_are_passed_over(value, step, back, window):
    job, hook = job_with({step * window - 1: value}, window), SpikeRollback(every=10)
    with nf.MonitoredSession(job.graph, [hook, course := Course()]) as session:
        assert session.loop(job.train, 80) == 80
        assert session.get(job.w) == pytest.approx(1, abs=0.05)
        assert session.get(job.scale) == 1
    assert course.starts[-1] == back
    assert course.reports == [(back, {"rollbacks": 1})]


def test_the_snapshot_after_a_checks_own_bad_update_is_not_trusted():
    """The loss of step 30 is sound, and its gradient is not."""
    with nf.Graph() as graph:
        kick = nf.data.Dataset(np.float32(np.arange(1, 99) == 30)).batch(1).next()
        w = nf.Variable(1.0)
        train = nf.optimizers.SGD(1.0).apply_gradients([(-100 * nf.mean(kick), w)])
    with nf.MonitoredSession(graph, [hook := SpikeRollback(every=10, loss=w)]) as session:
        session.loop(train, 50)
        assert (session.get(w), hook.rollbacks) == (1, 1)


@pytest.mark.parametrize("offset", [0, -1, -50])
def test_sound_training_is_left_alone(offset):
    job = job_with({}, offset=offset)
    with nf.MonitoredSession(job.graph, [hook := SpikeRollback(every=3)]) as session:
        session.loop(job.train)
        watched = session.get(job.w)
    with nf.Session(job.graph) as session:
        session.loop(job.train)
        assert (session.get(job.w), hook.rollbacks) == (watched, 0)


@pytest.mark.parametrize(
    ("losses", "rollbacks"),
    [([9] * 4, 0), ([9] * 5, 1), ([9, 9, 1e-6, 9, 9, 9], 0), ([0.005] * 9, 0), ([0.02] * 9, 1)],
)
def test_hard_batches_and_noise_near_zero_are_no_spike(losses, rollbacks):
    """The first loss is 1, and `losses` start at the check of step 300."""
    values = np.float32([1] + [1e-6] * 298 + losses + [1e-6] * 99)
    with nf.Graph() as graph:
        x = nf.data.Dataset(values).batch(1).next()
        train = nf.optimizers.SGD(0.0).minimize(nf.mean(x * nf.Variable(1.0)))
    with nf.MonitoredSession(graph, [hook := SpikeRollback(every=10)]) as session:
        session.loop(train, 320)
        assert (hook.rollbacks, hook.next_due(320)) == (rollbacks, 330)


def diverging(rate):
    with nf.Graph() as graph:
        w = nf.Variable(5.0, name="w")
        return graph, nf.optimizers.SGD(rate).minimize(w * w)


def test_a_spike_that_returns_lowers_the_rate():
    graph, train = diverging(3.0)
    with nf.MonitoredSession(graph, [hook := SpikeRollback(every=10)]) as session:
        session.loop(train, 50)
        assert (hook.rollbacks, session.get(graph.optimizers[0].lr_scale)) == (3, 0.25)
        assert abs(session.get("w")) < 1e-6


def test_it_gives_up_with_the_weights_that_the_script_loaded():
    graph, train = diverging(100.0)
    with nf.MonitoredSession(graph, [SpikeRollback(every=10, attempts=2)]) as session:
        session.set({"w": 7})
        with pytest.raises(LossSpikeError, match=r"loss spiked .* after 2 rollbacks"):
            session.loop(train, 50)
        assert session.get(["w", "global_step"]) == [7, 0]


def test_spikes_far_apart_each_get_all_attempts():
    job = job_with(dict.fromkeys([35, 135, 235], 1e4))
    with nf.MonitoredSession(job.graph, [hook := SpikeRollback(every=10, attempts=1)]) as session:
        session.loop(job.train)
    assert hook.rollbacks == 3


def test_each_of_several_tasks_is_watched():
    with nf.Graph() as graph:
        x = nf.data.Dataset(np.float32(np.arange(99) == 12)).batch(1).next()
        a, b = nf.Variable(1.0), nf.Variable(1.0)
        first = nf.optimizers.SGD(1.0).minimize(nf.square(a - 1) + a * nf.mean(x) * 9 + 1)
        second = nf.optimizers.SGD(0.0).minimize(b)
    with nf.MonitoredSession(graph, [hook := SpikeRollback(every=10)]) as session:
        session.loop(nf.cycle(first, second), 60)
        assert (session.get(a), hook.rollbacks) == (1, 1)


@pytest.mark.parametrize("pause", [33, 38, 42])
def test_a_resumed_job_rolls_back_as_an_unbroken_one_does(tmp_path, pause):
    job, ends = job_with({34: 1e4}), []
    for folder, stops in ("whole", [60]), ("broken", [pause, 60]):
        hook = SpikeRollback(every=10)
        for stop in stops:
            saver = nf.hooks.CheckpointSaver(tmp_path / folder, nf.hooks.StepHookTrigger(10))
            with nf.MonitoredSession(
                job.graph, [saver, hook, nf.hooks.StopAtStep(stop)]
            ) as session:
                session.loop(job.train)
                end = session.get([job.w, "global_step"]), hook.rollbacks
                hook = pickle.loads(pickle.dumps(hook))
        ends.append(end)
    assert ends[0] == ends[1]
    assert ends[0][1] == 1


def test_a_restore_from_elsewhere_is_never_undone():
    job = job_with({104: 1e4})
    with nf.Session(job.graph) as other:
        other.loop(job.train, 100)
        later = other.snapshot()
    with nf.MonitoredSession(job.graph, [SpikeRollback(every=10), course := Course()]) as session:
        session.loop(job.train, 30)
        session.restore(later)
        session.loop(job.train, 30)
    assert course.starts == [0, 100, 100]


@pytest.mark.parametrize(
    "options",
    [{"every": 0}, {"factor": 1}, {"factor": math.nan}, {"attempts": 0}, {"slowdown": "half"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} must be"):
        SpikeRollback(**options)


def test_a_graph_with_no_loss_is_refused():
    with pytest.raises(FailedPreconditionError, match="needs loss="):
        nf.MonitoredSession(nf.Graph(), [SpikeRollback()])


def test_it_is_a_sound_hook():
    check_hook(lambda: SpikeRollback(every=2), changes_training=True, examples=5)


@pytest.mark.parametrize("bad", [{}, dict.fromkeys(range(33, 233), math.nan)])
def test_weights_that_make_nan_guard_skip_every_batch_are_rolled_back(bad):
    """Large weights make the loss infinite between two checks. Bad data costs one rollback."""
    job, hook = job_with(bad), SpikeRollback(every=10)

    class Spoiler(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            if not (bad or hook.rollbacks):
                session.set({job.w: 1e30})

    hooks = [hook, nf.hooks.NanGuard(skip=True), Spoiler(nf.hooks.StepHookTrigger(33), False)]
    with nf.MonitoredSession(job.graph, hooks) as session:
        assert (session.loop(job.train, 80), hook.rollbacks) == (80, 1)
        assert session.get(job.w) == pytest.approx(1, abs=0.05)
